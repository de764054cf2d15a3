"""Calls to AWS, and how they fail."""
