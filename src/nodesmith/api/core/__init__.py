"""Kubernetes' own objects and value types, as far as nodesmith reads them."""
