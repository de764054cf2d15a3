"""Turns a cluster's history in Prometheus into a Scenario."""
