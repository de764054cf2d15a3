"""Parsing the variants and the eviction prices that `simulate` compares."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nodesmith.files.errors import InputError
from nodesmith.sim.outcome import EvictionPrice


def named_variants(texts: Sequence[str]) -> dict[str, list[str]]:
    """Reads each `[NAME=]PATH`. Without a name it is named after its file, or by its path if that would not do."""
    pairs = [_split(text) for text in texts]
    stems = Counter(name or _stem(path) for name, path in pairs)
    named: dict[str, list[str]] = {}
    for given, path in pairs:
        name = given or (_stem(path) if stems[_stem(path)] == 1 else path)
        if name in named:
            raise InputError(f"--variant: two are named {name!r}; give one variant's files as NAME=PATH,PATH")
        named[name] = [path]
    return named


def _split(text: str) -> tuple[str, str]:
    name, path = text.split("=", 1) if "=" in text and not Path(text).exists() else ("", text)
    if not path:
        raise InputError(f"--variant: {text!r} names no file")
    return name.strip(), str(Path(path).expanduser()) if path.startswith("~/") else path  # no shell does after NAME=


def _stem(path: str) -> str:
    name = Path(path.removesuffix(".gz"))
    return (name.name if name.is_dir() else name.stem) or path


def prices_of(lists: Sequence[str], more: Sequence[EvictionPrice] = ()) -> list[EvictionPrice]:
    """Reads lists of dollars, and returns them with `more`, the lowest first and `default` last."""
    prices = {*more, *(_price(word.strip()) for text in lists for word in text.split(","))}
    return sorted(prices, key=lambda price: math.inf if price == "default" else price)


def _price(word: str) -> EvictionPrice:
    if word == "default":
        return "default"
    with suppress(ValueError):
        if 0 <= (price := float(word.removeprefix("$"))) < math.inf:
            return abs(price)
    raise InputError(f"--eviction-price: {word!r} is neither an amount of dollars, such as 0.03, nor default")
