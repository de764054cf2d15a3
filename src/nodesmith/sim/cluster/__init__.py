"""The simulated cluster around the API server: its controllers, kubelets, volumes and cloud."""
