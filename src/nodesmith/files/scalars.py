"""Unquoted YAML scalars, as kubectl reads them: neither YAML 1.1 nor 1.2, and unlike any stock Python loader."""

import math
import re
from functools import lru_cache

Scalar = str | int | float | bool | None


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
