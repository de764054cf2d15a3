"""Ways in which the sandbox itself can fail."""


class SandboxError(Exception):
    """A program could not be installed, did not start or has stopped. The message is for the user."""


class UnsupportedPlatform(SandboxError):
    """The programs are not on PATH, and there is no build of them to install."""


class KubectlError(SandboxError):
    """The message is what kubectl wrote to stderr."""
