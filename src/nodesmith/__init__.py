"""A Kubernetes node autoscaler that settles, explains itself and packs for price."""
