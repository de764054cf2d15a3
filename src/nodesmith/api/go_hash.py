"""The values that Go's hashstructure gives, with lists as sets and zero values left out. None marks what is absent."""

from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from functools import reduce
from operator import xor
from typing import TypeVar

T = TypeVar("T")


def record(name: str, /, **fields: int | None) -> int:
    """Hashes a struct. The names are Go's, and the order of the fields matters."""
    state = text(name)
    for field, value in fields.items():
        if value is not None:
            state = _words(state ^ _words(text(field), value))
    return state


def texts(**fields: str) -> dict[str, int]:
    return {field: text(value) for field, value in fields.items() if value}


def unordered(items: Iterable[T] | None, hash_of: Callable[[T], int]) -> int | None:
    return None if items is None else reduce(xor, map(hash_of, items), 0)


def mapping(entries: Mapping[str, str] | None, hash_of: Callable[[str], int]) -> int | None:
    if entries is None:
        return None
    return _words(reduce(xor, (_words(text(key), hash_of(value)) for key, value in entries.items()), 0))


def text_map(entries: Mapping[str, str] | None) -> int | None:
    return mapping(entries, text)


def span(duration: timedelta) -> int:
    return number(duration // timedelta(microseconds=1) * 1000, 8)


def number(value: int, width: int) -> int:
    """Hashes a number whose width is given in bytes. A boolean has one."""
    return fnv1((value % 256**width).to_bytes(width, "little"))


def text(value: str) -> int:
    return fnv1(value.encode())


def fnv1(data: bytes) -> int:
    state = 14695981039346656037
    for byte in data:
        state = (state * 1099511628211 % 2**64) ^ byte
    return state


def _words(*words: int) -> int:
    return fnv1(b"".join(word.to_bytes(8, "little") for word in words))
