"""Small pieces of text that every report needs."""


def printable(text: str) -> str:
    """One line, with no control characters for a terminal to obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in " ".join(text.split()))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
