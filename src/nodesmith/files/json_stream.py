"""A large JSON dump, a piece at a time. Its pods go straight to their type, which skips most of their bytes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from nodesmith.api.core.pods import Pod
from nodesmith.api.meta import Json
from nodesmith.files.documents import TOO_DEEP, ParseError
from nodesmith.files.streams import InputStream

PIECE_BYTES = 2**19  # small enough to stay in the processor's cache
MAX_OBJECT_BYTES = 64 * 2**20

_GAP = re.compile(rb"(?:[ \t\r\n,]+|---|\xef\xbb\xbf)*+")
_LIST_HEAD = re.compile(rb'\{\s*(?:"\w+"\s*:\s*(?:"[^"\\]*"|\{[^{}]*\})\s*,\s*)*"items"\s*:\s*\[')
_OBJECT_HEAD = re.compile(rb'.{1,200}?"metadata"', re.DOTALL)
_KIND_AND_NAME = [re.compile(rb'"%b"\s*:\s*"([-.\w]+)"' % key) for key in (b"kind", b"name")]
_POSITION = re.compile(r"JSON is malformed: (?P<cause>.*) \(byte (?P<byte>\d+)\)")


class _MaybePod(Pod, frozen=True):
    api_version: str | None = None
    kind: str | None = None


_one_pod, _pod_array = msgspec.json.Decoder(_MaybePod), msgspec.json.Decoder(list[_MaybePod])
_raw = msgspec.json.Decoder(msgspec.Raw)


class UnparsedObject(NamedTuple):
    """The text of any object of a large dump but a pod that a cluster made."""

    text: bytes
    line: int
    holder: Json
    """What the List around it has said of itself so far, if there is one."""


class JsonStream:
    """A reader that takes a large JSON dump an object at a time."""

    def __init__(self, head: bytes, rest: InputStream) -> None:
        self._data, self._at, self._rest, self._line = head, 0, rest, 1

    def __iter__(self) -> Iterator[Pod | UnparsedObject]:
        """Yields the objects. Raises ParseError."""
        while self._gap() is not None:
            if head := _LIST_HEAD.match(self._data, self._at):
                yield from self._list(head[0])
            else:
                yield from self._objects({})

    def _list(self, head: bytes) -> Iterator[Pod | UnparsedObject]:
        try:
            holder = msgspec.json.decode(head + b"]}")
        except ValueError as error:
            raise ParseError(self._line, f"not valid JSON: {error}") from None
        self._take(len(head))
        while self._gap() is not None and not self._data.startswith(b"]", self._at):
            yield from self._objects(holder)
        self._data, self._at = b'{"items":[' + self._data[self._at :], 0
        self._take(self._length())

    def _objects(self, holder: Json) -> Iterator[Pod | UnparsedObject]:
        """Yields the next object and, if it is a pod, the run that follows it.

        To look for each object's end would double the time. So a run is cut where an object seems to start as its
        first one does. Only a cut between objects can give valid JSON, so decoding proves the guess.
        """
        yield (first := self._object(holder))
        if isinstance(first, UnparsedObject):
            return
        gap = self._gap()
        if gap is None or not (head := _OBJECT_HEAD.match(self._data, self._at)) or head[0][:1] != b"{":
            return
        length = self._data.rfind(b"}" + gap + head[0], self._at, self._at + PIECE_BYTES) + 1 - self._at
        if length <= 0:
            return
        run = memoryview(self._data)[self._at : self._at + length]
        if pods := _pods(run, holder):
            self._at += length
            self._line += int(np.count_nonzero(np.frombuffer(run, np.uint8) == ord("\n")))  # quicker than `count`
            yield from pods
            return
        while length > 0 and gap is not None and self._may_be_an_item(holder):
            size = self._length()
            yield self._object(holder, size)
            gap = self._gap()
            length -= size + len(gap or b"")

    def _may_be_an_item(self, holder: Json) -> bool:
        return self._data.startswith(b"{", self._at) and bool(holder or not _LIST_HEAD.match(self._data, self._at))

    def _object(self, holder: Json, length: int = 0) -> Pod | UnparsedObject:
        length = length or self._length()
        line, text = self._line, self._take(length)
        return next(iter(_pods(text, holder)), None) or UnparsedObject(text, line, holder)

    def _length(self) -> int:
        """Returns the length of the value that starts here."""
        if (length := self._measure()) > MAX_OBJECT_BYTES:
            start = self._data[self._at : self._at + 2000]
            named = (found[1].decode() for pattern in _KIND_AND_NAME if (found := pattern.search(start)))
            what = " ".join(named) or "this object"
            raise ParseError(self._line, f"{what} is larger than the limit of {MAX_OBJECT_BYTES:,} bytes")
        return length

    def _measure(self) -> int:
        """Finds a value's length, up to the limit. msgspec tells where one ends only by complaining of what follows."""
        while True:
            try:
                return len(_raw.decode(memoryview(self._data)[self._at :]))
            except RecursionError:
                raise ParseError(self._line, TOO_DEEP) from None
            except msgspec.DecodeError as error:
                if found := _POSITION.fullmatch(str(error)):
                    if found["cause"] == "trailing characters":
                        return len(self._data[self._at : self._at + int(found["byte"]) - 1].rstrip())
                    self._take(int(found["byte"]))
                    raise ParseError(self._line, f"not valid JSON: {found['cause']}") from None
            if (held := len(self._data) - self._at) > MAX_OBJECT_BYTES:
                return held
            if not self._read(min(max(held, PIECE_BYTES), MAX_OBJECT_BYTES + 1 - held)):
                self._take(held)
                raise ParseError(self._line, "not valid JSON: the file ends in the middle of an object")

    def _gap(self) -> bytes | None:
        """Passes what stands between objects. None at the end of the file."""
        while True:
            if len(self._data) - self._at < PIECE_BYTES:
                self._read(PIECE_BYTES)
            gap = self._take(next(_GAP.finditer(self._data, self._at)).end() - self._at)
            if self._at < len(self._data):
                return gap
            if not gap:
                return None

    def _read(self, count: int) -> bool:
        if more := self._rest.read(count):
            self._data, self._at = b"".join((memoryview(self._data)[self._at :], more)), 0
        return bool(more)

    def _take(self, count: int) -> bytes:
        text = self._data[self._at : self._at + count]
        self._at += len(text)
        self._line += text.count(b"\n")
        return text


def _pods(run: bytes | memoryview, holder: Json) -> list[Pod]:
    """Decodes a run of pods. It gives none unless the run is whole objects, and all are pods that a cluster made."""
    try:
        return _proven(_pod_array.decode(b"".join((b"[", run, b"]"))) if holder else _one_pod.decode_lines(run), holder)
    except (ValueError, RecursionError):
        return []


def _proven(found: list[_MaybePod], holder: Json) -> list[Pod]:
    allowed = (("v1", "Pod"), (None, None)) if holder.get("kind") == "PodList" else (("v1", "Pod"),)
    if all((pod.api_version, pod.kind) in allowed and pod.metadata.uid for pod in found):
        return [Pod(pod.metadata, pod.spec, pod.status) for pod in found]
    return []
