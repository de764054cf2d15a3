"""A Kubernetes API server in memory, and its client."""
