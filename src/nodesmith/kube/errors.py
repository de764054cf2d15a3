"""What is raised when there is no usable way to sign in to a cluster."""


class KubeconfigError(Exception):
    """Unusable credentials or kubeconfig. Commands print its one line, and exit with status 2."""
