"""CustomResourceDefinitions that accept, refuse and default what Karpenter v1.14's do."""
