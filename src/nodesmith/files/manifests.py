"""Kubernetes objects from the files, folders and standard input that `kubectl -f` takes."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from nodesmith.api.core.pods import Pod
from nodesmith.api.meta import Json
from nodesmith.files.documents import Document, ParseError, Step
from nodesmith.files.errors import InputError
from nodesmith.files.json_reader import read_json, read_piece
from nodesmith.files.repositories import unrendered
from nodesmith.files.streams import STDIN, FoundFile, InputStream, files_of, opened
from nodesmith.files.yaml_documents import read_yaml

LARGE_BYTES = 16 * 2**20
"""From this size on, JSON is read a piece at a time."""
MAX_WHOLE_BYTES = 2**30
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"')
_MEANT_AS_OBJECT = re.compile(rb'(^\W{0,3}|[{,]\s*"?)(apiVersion|kind)"? *:', re.MULTILINE)
_OF_OBJECTS = {"apiVersion", "kind", "spec"}
_TEMPLATED = re.compile(r"\{\{-? *(\$?\.[A-Z]|include |template )")
_RENDER = "if this is a Helm template, render it first with `helm template`"
_NOT_DESCRIBE = "this looks like the output of `kubectl describe`; use `kubectl get -o yaml`"
_STRAY_LINE = "this line is a message of kubectl's or Helm's, and no part of an object; remove it"
_OPENINGS = {
    rb"\W*Name: +\S+\s+[A-Z]": _NOT_DESCRIBE,
    rb"\s*```": "remove the Markdown fence",
    rb"\W*(Warning|WARNING|Error from server)\b": _STRAY_LINE,
    rb"\s*/[/*]": "remove the comment; JSON has none, and YAML's start with #",
}
# What libyaml's own message leaves unsaid, by what the line at fault or the one above it holds.
_HINTS = {
    b"{{": _RENDER,
    b"```": "remove the Markdown fence",
    b"\t": "YAML is indented with spaces, not tabs",
    "\N{NO-BREAK SPACE}".encode(): "there is a no-break space here, as from a web page; type a plain one",
}


@dataclass(frozen=True)
class Manifest:
    """One Kubernetes object as it was written, with its place in a file."""

    body: Json
    """Has an `apiVersion` and a `kind`, and its `metadata`, if any, is a mapping whose names are text."""
    file: str
    _document: Document = field(repr=False, compare=False)
    _path: tuple[Step, ...] = field(repr=False, compare=False)

    @property
    def line(self) -> int:
        return self.line_of()

    def line_of(self, *path: Step) -> int:
        """Returns the line at a path, such as `line_of("spec", "steps", 2)`, or else that of its nearest parent."""
        return self._document.locate((*self._path, *path))

    @property
    def kind(self) -> str:
        return str(self.body["kind"])

    @property
    def name(self) -> str:
        return (self.body.get("metadata") or {}).get("name") or ""

    @property
    def namespace(self) -> str:
        """Its namespace, or empty if the manifest names none."""
        return (self.body.get("metadata") or {}).get("namespace") or ""

    def describe(self, *path: Step) -> str:
        """Returns the start of a message about the object or a field of it: `shop.yaml:12: Deployment web`."""
        place = f"{self.file}:{line}" if (line := self.line_of(*path)) else self.file
        return f"{place}: {self.kind} {self.name}".rstrip()

    def as_written(self, path: tuple[Step, ...]) -> tuple["Manifest", tuple[Step, ...]]:
        """Returns the object and the field to name in a message about one of its fields."""
        return self, path

    def nested(self, value: Any, *path: Step) -> list["Manifest"]:
        """Returns the objects in `value`, which this manifest holds at that path. Raises InputError."""
        return list(_objects(value, self.file, self._document, (*self._path, *path)))


def manifest_without_file(body: Json, origin: str) -> Manifest:
    """Returns the manifest of an object that no file holds. Its line is 0."""
    return Manifest(body, origin, Document(body, lambda path: 0), ())


def read_manifests(paths: Sequence[str | Path]) -> list[Manifest]:
    """Returns the objects in order, with Lists opened. Subfolders are left out, as by kubectl. Raises InputError."""
    return [obj if isinstance(obj, Manifest) else manifest_of_pod(obj, file) for file, obj in read_objects(paths)]


def read_objects(
    paths: Sequence[str | Path], skip: Callable[[str, str], None] | None = None
) -> Iterator[tuple[str, Manifest | Pod]]:
    """Yields each object with its file's name. A large JSON dump gives its pods in their typed form.

    With `skip`, a folder may hold other things too. It is given the name of each such file, and the reason.
    """
    empty, files = True, list(files_of(paths))
    left_out = unrendered(files) if skip else {}
    for file in files:
        if skip and file in left_out:
            skip(file, left_out[file])
            continue
        with opened(file) as stream:
            head = stream.read(LARGE_BYTES)
            if len(head) == LARGE_BYTES and _JSON_START.match(head):
                empty = False
                yield from ((stream.name, found) for found in _streamed(head, stream))
                continue
            stream.limit(MAX_WHOLE_BYTES, " for a file that is not JSON in UTF-8; `kubectl get -o json` writes that")
            data = b"".join((head, *iter(partial(stream.read, LARGE_BYTES), b"")))
        try:
            documents = _documents(stream.name, data)
        except InputError as error:
            if not (skip and isinstance(file, FoundFile)) or _MEANT_AS_OBJECT.search(data.replace(b"\0", b"")):
                raise
            cause = str(error).removeprefix(f"{file}:")
            skip(file, f"this is broken (line {cause}) but seems to be no manifest, so it is left out")
            continue
        del data
        for document in documents:
            if skip and isinstance(file, FoundFile) and _is_something_else(document.value):
                skip(file, "these hold something other than Kubernetes objects, which is left out")
            elif document.value is not None:
                empty = False
                yield from ((stream.name, found) for found in _objects(document.value, stream.name, document, ()))
    if paths and empty:
        raise InputError(f"no Kubernetes objects in {', '.join(STDIN if p == '-' else str(p) for p in paths)}")


def manifest_of_pod(pod: Pod, origin: str) -> Manifest:
    body = msgspec.json.decode(msgspec.json.encode(pod))
    return manifest_without_file({"apiVersion": "v1", "kind": "Pod"} | body, origin)


def _streamed(head: bytes, stream: InputStream) -> Iterator[Manifest | Pod]:
    from nodesmith.files.json_stream import JsonStream  # it needs numpy, which is slow to import

    try:
        for found in JsonStream(head, stream):
            if isinstance(found, Pod):
                yield found
            else:
                document = read_piece(found.text, found.line)
                yield from _objects(_with_implied(document.value, found.holder), stream.name, document, ())
    except ParseError as error:
        raise InputError(f"{stream.name}:{error.line}: {error}") from error


def _documents(file: str, data: bytes) -> list[Document]:
    try:
        return _json_or_yaml(file, data)
    except ParseError as error:
        # The signs are ASCII, which UTF-16 only pads.
        nearby = b"".join(data.split(b"\n", error.line)[: error.line][-2:]).replace(b"\0", b"")
        for opening, cause in _OPENINGS.items():
            if re.match(opening, data[:1000].replace(b"\0", b"")):
                raise InputError(f"{file}:1: {cause}") from error
        hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in nearby and not file.endswith(".json")), "")
        raise InputError(f"{file}:{error.line}: {error}{hint}") from error


def _json_or_yaml(file: str, data: bytes) -> list[Document]:
    try:
        documents = read_json(data)
    except ParseError as not_json:
        try:
            return read_yaml(data)  # YAML too may begin with a brace
        except ParseError as not_yaml:
            meant_as_yaml = not file.endswith(".json") and not_yaml.line > not_json.line
            raise (not_yaml if meant_as_yaml else not_json) from None
    return read_yaml(data) if documents is None else documents


def _objects(value: Any, file: str, document: Document, path: tuple[Step, ...]) -> Iterator[Manifest]:
    if fault := _fault_in(value):
        steps, cause = fault
        raise InputError(f"{file}:{document.locate((*path, *steps))}: {cause}")
    if not _is_list(value):
        yield Manifest(value, file, document, path)
        return
    for index, item in enumerate(value["items"] or ()):
        yield from _objects(_with_implied(item, value), file, document, (*path, "items", index))


def _with_implied(item: Any, holder: Json) -> Any:
    """Gives an item its list's kind, which the API server leaves out of the items of a PodList."""
    kind = str(holder.get("kind", ""))
    if not isinstance(item, dict) or kind.removesuffix("List") in ("", kind):
        return item
    return {"apiVersion": holder.get("apiVersion"), "kind": kind.removesuffix("List")} | item


def _is_something_else(value: Any) -> bool:
    """Whether it is, say, a chart's values or an IAM policy, as opposed to an object that lacks a field."""
    if not isinstance(value, dict):
        return value is not None
    return not ({"apiVersion", "kind"} <= value.keys() or ("metadata" in value and value.keys() & _OF_OBJECTS))


def _is_list(value: Json) -> bool:
    return isinstance(value.get("items"), list) or (value["kind"].endswith("List") and "items" in value)


def _fault_in(value: Any) -> tuple[tuple[Step, ...], str] | None:
    if not isinstance(value, dict):
        return (), "expected a Kubernetes object, with apiVersion and kind, such as `kubectl get -o yaml` writes"
    if "Name" in value and "kind" not in value:
        return (), _NOT_DESCRIBE
    if "Pulled" in value and "kind" not in value:  # `helm template oci://...`
        return (), _STRAY_LINE
    for key in ("kind", "apiVersion"):
        if not (isinstance(value.get(key), str) and value[key]):
            return (key,), f"not a Kubernetes object: {key} is missing or is not text"
    metadata = value.get("metadata") or {}
    if not isinstance(metadata, dict):
        return ("metadata",), f"{value['kind']}: metadata must be a mapping"
    for key in ("name", "namespace"):
        if not isinstance(metadata.get(key), str | None):
            return ("metadata", key), f"{value['kind']}: metadata.{key} is read as {metadata[key]!r}; put it in quotes"
        if _TEMPLATED.search(metadata.get(key) or ""):
            return ("metadata", key), f"{value['kind']}: metadata.{key} is {metadata[key]!r}; {_RENDER}"
    if _is_list(value) and not isinstance(value["items"], list | None):
        return ("items",), f"{value['kind']}: items must be a list"
    return None
