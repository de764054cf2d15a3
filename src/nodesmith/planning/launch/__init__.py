"""Choosing the cheapest new nodes for some pods. Provisioning and disruption both use it."""
