"""Choosing the nodes to buy for pods that have no place."""
