"""What is raised for input that cannot be used."""


class InputError(Exception):
    """Its message is one clear line for the user. Commands print it and exit with status 2."""
