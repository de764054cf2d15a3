"""The commands that only read: plan, explain, lint, snapshot and the dry run."""
