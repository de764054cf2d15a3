"""YAML as kubectl has it: read from libyaml's events, and written so that kubectl reads it back unchanged."""

import base64
import json
import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import yaml

from nodesmith.files.documents import MAX_DEPTH, TOO_DEEP, Document, ParseError, Scalar, Step, read_plain

MAX_ALIASED_VALUES = 1_000_000
_TAG = "tag:yaml.org,2002:"
_TAGGED_TYPES = {"int": (int,), "float": (int, float), "bool": (bool,), "null": (type(None),)}


class _Node(NamedTuple):
    value: Any
    line: int
    parts: "dict[Step, _Node] | None" = None
    size: int = 1
    height: int = 0


def read_yaml(data: bytes) -> list[Document]:
    """Parses YAML documents. Raises ParseError."""
    try:
        return _Builder(data).documents()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        raise ParseError(line, f"not valid YAML: {error.problem}{context}") from error
    except yaml.reader.ReaderError as error:
        raise ParseError(data.count(b"\n", 0, error.position) + 1, f"not valid YAML: {error.reason}") from error


class _Builder:
    def __init__(self, data: bytes) -> None:
        self._events: Any = yaml.parse(data, yaml.CSafeLoader)
        self._anchors: dict[str, _Node] = {}
        self._aliased_values = 0

    def documents(self) -> list[Document]:
        documents = []
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                self._anchors = {}
                root = self._node(next(self._events), 0)
                # A copy, so that a caller who edits one use of an anchor does not edit the others.
                value = msgspec.to_builtins(root.value) if self._anchors else root.value
                documents.append(Document(value, partial(_locate, root)))
        return documents

    def _node(self, event: Any, depth: int) -> _Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line, depth)
        if isinstance(event, yaml.ScalarEvent):
            node = _Node(_scalar(event, line), line)
        elif depth >= MAX_DEPTH:
            raise ParseError(line, TOO_DEEP)
        elif isinstance(event, yaml.MappingStartEvent):
            parts = self._entries(depth + 1)
            node = _collection({key: part.value for key, part in parts.items()}, line, parts)
        else:
            parts = self._items(depth + 1)
            node = _collection([part.value for part in parts.values()], line, parts)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _alias(self, anchor: str, line: int, depth: int) -> _Node:
        if (node := self._anchors.get(anchor)) is None:
            raise ParseError(line, f"*{anchor} names no anchor that is complete above it in this document")
        self._aliased_values += node.size
        if self._aliased_values > MAX_ALIASED_VALUES:
            raise ParseError(line, f"aliases expand to more than {MAX_ALIASED_VALUES:,} values")
        if depth + node.height > MAX_DEPTH:
            raise ParseError(line, TOO_DEEP)
        return node._replace(line=line)

    def _items(self, depth: int) -> dict[Step, _Node]:
        items: dict[Step, _Node] = {}
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items[len(items)] = self._node(event, depth)
        return items

    def _entries(self, depth: int) -> dict[Step, _Node]:
        entries: dict[Step, _Node] = {}
        written: dict[str, int] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._node(event, depth)
            name = _key_text(key)
            value = self._node(next(self._events), depth)
            if name == "<<" and not getattr(event, "style", None):
                entries |= _merged(value)  # as in kubectl, a merge overrides the keys above it
                continue
            if name in written:
                hint = " (is a --- missing between two objects?)" if depth == 1 else ""
                raise ParseError(key.line, f"the key {name!r} is already on line {written[name]}{hint}")
            written[name] = key.line
            entries[name] = value if value.line == key.line else value._replace(line=key.line)
        return entries


def _collection(value: Any, line: int, parts: dict[Step, _Node]) -> _Node:
    size = 1 + sum(part.size for part in parts.values())
    return _Node(value, line, parts, size, 1 + max((part.height for part in parts.values()), default=0))


def _scalar(event: yaml.ScalarEvent, line: int) -> Scalar:
    tag = event.tag and event.tag.removeprefix(_TAG)
    if tag == "binary":
        try:
            return base64.b64decode(event.value).decode(errors="replace")
        except ValueError as error:
            raise ParseError(line, "the !!binary value is not base64") from error
    if tag not in _TAGGED_TYPES and (tag or event.style):
        return event.value
    value = read_plain(event.value)
    if tag and type(value) not in _TAGGED_TYPES[tag]:
        raise ParseError(line, f"{event.value!r} is not a !!{tag}")
    if isinstance(value, float) and not math.isfinite(value):
        raise ParseError(line, f"Kubernetes has no number {event.value}; put it in quotes if it is text")
    return value


def _key_text(key: _Node) -> str:
    if key.value is None or key.parts is not None:
        raise ParseError(key.line, "a key must be text, a number or a boolean")
    return key.value if isinstance(key.value, str) else json.dumps(key.value)


def _merged(node: _Node) -> dict[Step, _Node]:
    sources = list((node.parts or {}).values()) if isinstance(node.value, list) else [node]
    if not all(isinstance(source.value, dict) for source in sources):
        raise ParseError(node.line, "<< needs a mapping, or a list of mappings")
    return {key: part for source in reversed(sources) for key, part in (source.parts or {}).items()}


def _locate(node: _Node, path: Sequence[Step]) -> int:
    for step in path:
        if node.parts is None or step not in node.parts:
            break
        node = node.parts[step]
    return node.line


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    # PyYAML quotes what it would misread itself, but leaves `y`, `08` and `1e3` bare.
    style = "|" if "\n" in text else None if isinstance(read_plain(text), str) else '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def dump_documents(docs: Iterable[object]) -> str:
    """Returns one YAML document for each, with keys in their given order."""
    return yaml.dump_all(docs, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
