"""Typed Kubernetes objects and the small languages inside them."""
