"""A simulation of kube-scheduler 1.34."""
