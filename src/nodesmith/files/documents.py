"""What the YAML and JSON readers have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"

Step = str | int
"""A mapping's key or a list's index."""


@dataclass(frozen=True)
class Document:
    """One parsed YAML or JSON document, which can find the line of any of its values."""

    value: Any
    locate: Callable[[Sequence[Step]], int]
    """The line of the value at a path, or of the nearest one above it that exists."""


class ParseError(Exception):
    """A syntax error, with its line."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line
