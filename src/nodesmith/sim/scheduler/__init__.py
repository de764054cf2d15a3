"""A stand-in for kube-scheduler 1.34."""
