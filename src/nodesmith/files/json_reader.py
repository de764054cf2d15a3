"""JSON documents: one, several in a row, or one on each line."""

import json
import math
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import msgspec

from nodesmith.files.documents import MAX_DEPTH, TOO_DEEP, Document, ParseError, Step, whole_if_possible

_VALUE = re.compile(r"[^ \t\r\n,:]|\Z")


def read_json(data: bytes) -> list[Document] | None:
    """Parses JSON documents, or returns None if the data does not begin as an object. Raises ParseError."""
    try:
        documents: list[Document] | None = json.loads(data, cls=_Stream)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ParseError(line, f"not {error.encoding.upper()} text: {error.reason}") from error
    return documents


def read_piece(text: bytes, line: int) -> Document:
    """Parses one value of a large dump, which starts on that line. Raises ParseError."""
    try:
        value = msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise ParseError(line, f"in the JSON that starts here, {error}") from error
    match value:
        case {"metadata": {"uid": _} as meta} if not str(value.get("kind")).endswith(("NodePool", "NodeClass")):
            for part, name in ((meta, "managedFields"), (value.get("status"), "images")):
                if isinstance(part, dict):
                    part.pop(name, None)
            if text.count(b"{") + text.count(b"[") > MAX_DEPTH and _too_deep(value):
                raise ParseError(line, TOO_DEEP)
            return Document(value, lambda path: line)
    try:
        [exact] = read_json(text) or [Document(value, lambda path: 1)]
    except ParseError as error:
        raise ParseError(line - 1 + error.line, str(error)) from error
    return Document(exact.value, lambda path: line - 1 + exact.locate(path))


class _Stream(json.JSONDecoder):
    """Decodes a text into documents. Lines are worked out only when they are asked for."""

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=_without_duplicates, parse_float=_number, parse_constant=_number)
        self._text = ""
        self._parts: dict[int, dict[Step, int]] = {}

    def decode(self, s: str, _w: object = None) -> list[Document] | None:
        if not re.match(r"\s*\{", s):
            return None
        self._text = s
        documents = []
        start = self._next_value(0)
        while start < len(s):
            value, end = self._document_at(start)
            documents.append(Document(value, partial(self._locate, start)))
            start = self._next_value(end)
        return documents

    def _document_at(self, start: int) -> tuple[Any, int]:
        try:
            value, end = self.raw_decode(self._text, start)
            msgspec.json.encode(value)  # json lets through text that could never be printed
        except json.JSONDecodeError as error:
            problem = error.msg.removesuffix(" at").removesuffix(" starting")
            raise ParseError(error.lineno, f"not valid JSON: {problem} (column {error.colno})") from error
        except UnicodeEncodeError as error:
            raise ParseError(self._line_at(start), "the JSON that starts here has half of a character") from error
        except RecursionError as error:
            raise ParseError(self._line_at(start), TOO_DEEP) from error
        except ValueError as error:
            raise ParseError(self._line_at(start), f"in the JSON that starts here, {error}") from error
        if _too_deep(value):
            raise ParseError(self._line_at(start), TOO_DEEP)
        return value, end

    def _locate(self, position: int, path: Sequence[Step]) -> int:
        for step in path:
            if position not in self._parts:
                self._parts[position] = self._parts_at(position)
            if step not in self._parts[position]:
                break
            position = self._parts[position][step]
        return self._line_at(position)

    def _parts_at(self, start: int) -> dict[Step, int]:
        """Returns where each value of the object or array at `start` begins."""
        parts: dict[Step, int] = {}
        opener, position = self._text[start], self._next_value(start + 1)
        while opener in "{[" and self._text[position] not in "}]":
            step: Step = len(parts)
            if opener == "{":
                step, end = self.raw_decode(self._text, position)
                position = self._next_value(end)
            parts[step] = position
            position = self._next_value(self.raw_decode(self._text, position)[1])
        return parts

    def _next_value(self, position: int) -> int:
        return next(_VALUE.finditer(self._text, position)).start()

    def _line_at(self, position: int) -> int:
        return bisect_left(self._line_ends, position) + 1

    @cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer("\n", self._text)]


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has the key {key!r} twice")
    return mapping


def _number(text: str) -> int | float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a number that Kubernetes has")
    return whole_if_possible(number)


def _too_deep(value: Any) -> bool:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            part
            for whole in level
            for part in (whole.values() if isinstance(whole, dict) else whole)
            if isinstance(part, dict | list)
        ]
        if not level:
            return False
    return True
