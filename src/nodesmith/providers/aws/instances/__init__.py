"""Finding, tagging and terminating the cluster's instances."""
