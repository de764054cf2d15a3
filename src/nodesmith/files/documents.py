"""What the YAML and JSON readers have in common: documents, errors, and scalars as kubectl reads them."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"

Step = str | int
"""A mapping's key or a list's index."""
Scalar = str | int | float | bool | None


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


def _spellings(value: Scalar, *words: str) -> dict[str, Scalar]:
    return {spelling: value for word in words for spelling in (word, word.capitalize(), word.upper())}


_WORDS = (
    _spellings(True, "y", "yes", "on", "true")
    | _spellings(False, "n", "no", "off", "false")
    | _spellings(None, "", "~", "null")
    | dict.fromkeys((".nan", ".NaN", ".NAN"), math.nan)
    | {sign + word: float(sign + "inf") for sign in ("", "+", "-") for word in (".inf", ".Inf", ".INF")}
)
_INTEGER = re.compile(
    r"[-+]?(?:(?P<b16>0[xX][0-9a-fA-F]+)|(?P<b8>0[oO]?[0-7]+)|(?P<b2>0[bB][01]+)|(?P<b10>0|[1-9][0-9]{0,19}))"
)
_FLOAT = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_BASES: dict[str | None, int] = {"b16": 16, "b8": 8, "b2": 2, "b10": 10}


@lru_cache(maxsize=4096)
def read_plain(text: str) -> Scalar:
    """Reads an unquoted YAML scalar as kubectl does: neither as YAML 1.1 nor 1.2, and unlike any stock loader."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    digits = text if text[0] == "." else text.replace("_", "")
    if form := _INTEGER.fullmatch(digits):
        integer = int(digits, _BASES[form.lastgroup])
        if -(2**63) <= integer < 2**64:
            return integer
    if _FLOAT.fullmatch(digits) and math.isfinite(number := float(digits)):
        return whole_if_possible(number)
    return text


def whole_if_possible(number: float) -> int | float:
    """Makes a number whole if it can be, as kubectl sends 1e3 and 2.0 to the server."""
    return int(number) if number.is_integer() and abs(number) < 2**63 else number
