"""Prometheus metrics, under Karpenter's names."""
