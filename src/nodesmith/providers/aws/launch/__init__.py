"""Launching one instance for a claim."""
