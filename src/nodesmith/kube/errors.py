"""What is raised when there is no usable way to sign in to a cluster."""


class KubeconfigError(Exception):
    """Its message is one clear line for the user. Commands print it and exit with status 2."""
