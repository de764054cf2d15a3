"""Which nodes to remove or replace, and why each of the others stays."""
