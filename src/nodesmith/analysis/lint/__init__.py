"""Mistakes in pools, node classes and workloads, found without a cluster."""
