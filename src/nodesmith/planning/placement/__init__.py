"""Placing pods on nodes that exist or are on their way."""
