"""What is raised for input that cannot be used."""


class InputError(Exception):
    """Input that cannot be used. Commands print its message, one clear line, and exit with status 2."""
