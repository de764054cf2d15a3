"""The Kubernetes API: its port, the HTTP client, watches and the store."""
