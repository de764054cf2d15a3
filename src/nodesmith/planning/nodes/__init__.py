"""Decisions about one node's life: startup, drift, repair and drain."""
