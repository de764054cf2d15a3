"""Packing for price, as arithmetic on arrays. It knows nothing of Kubernetes."""
