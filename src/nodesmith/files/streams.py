"""Opening the files, folders and standard input that `kubectl -f` takes, gzipped or not."""

import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import cast

from nodesmith.files.errors import InputError

MAX_FILE_BYTES = 16 * 2**30
STDIN = "standard input"
_SUFFIXES = (".json", ".yaml", ".yml", ".jsonl")
_GZIP_MARK = b"\x1f\x8b"


class FoundFile(str):
    """The name of a file that was found in a folder, and so may not be meant as input."""

    folder: str


class InputStream:
    """A file's bytes, unpacked."""

    def __init__(self, name: str, source: io.BufferedIOBase, size: int) -> None:
        self.name, self._source, self._position, self._size = name, source, 0, size
        self.limit(MAX_FILE_BYTES)

    def limit(self, most: int, advice: str = "") -> None:
        """Sets the largest size. InputError is raised as soon as the file is known to be larger."""
        self._most, self._advice = most, advice
        self._check()

    def read(self, count: int) -> bytes:
        data = self._source.read(count)
        self._position += len(data)
        self._check()
        return data

    def _check(self) -> None:
        if max(self._size, self._position) > self._most:
            raise InputError(f"{self.name}: larger than the limit of {self._most:,} bytes{self._advice}")


class CapturedFile(str):
    """The name of a pipe or of standard input, with all that was read from it."""

    data: bytes


def rereadable(paths: Sequence[str | Path]) -> list[str]:
    """Returns the files that the paths name, in a form that other processes can read too. Raises InputError."""
    files = []
    for file in files_of(paths):
        # Another process has its own /dev/stdin and /dev/fd, whatever they lead to in this one.
        if file == "-" or file.startswith(("/dev/", "/proc/")) or not Path(file).is_file():
            with opened(file) as stream:
                file = CapturedFile(stream.name)
                file.data = b"".join(iter(partial(stream.read, 2**24), b""))
        files.append(file)
    return files


def files_of(paths: Sequence[str | Path], *, recursive: bool = False) -> Iterator[str]:
    """Yields the files that the paths name. As in kubectl, commas may join paths. Raises InputError."""
    for path in paths:
        if isinstance(path, CapturedFile | FoundFile):
            yield path
            continue
        given = str(path)
        if re.match("https?://", given):
            raise InputError(f"{given}: URLs are not read; download it, or pipe it to -f -")
        with _explained(given):
            for name in [given] if Path(given).exists() else given.split(","):
                is_folder = name not in ("", "-") and Path(name).is_dir()
                yield from _files_in(Path(name), recursive) if is_folder else [name]


@contextmanager
def opened(file: str) -> Iterator[InputStream]:
    """Opens a file. Raises InputError, also for what goes wrong while it is read."""
    name = STDIN if file == "-" else str(file)
    with _explained(name), ExitStack() as stack:
        if isinstance(file, CapturedFile):
            source, size = io.BufferedReader(cast(io.FileIO, io.BytesIO(file.data))), len(file.data)
        elif file == "-":
            source, size = io.BufferedReader(cast(io.FileIO, sys.stdin.buffer)), 0
            stack.callback(source.detach)
        else:
            source, size = io.BufferedReader(stack.enter_context(io.FileIO(file))), Path(file).stat().st_size
        packed = source.peek(len(_GZIP_MARK)).startswith(_GZIP_MARK)
        yield InputStream(name, stack.enter_context(gzip.GzipFile(fileobj=source)) if packed else source, size)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name}: the gzip data is damaged or cut short: {error}") from error
    except OSError as error:
        raise InputError(f"{error.filename or name}: {error.strerror}") from error


def _files_in(folder: Path, recursive: bool) -> list[FoundFile]:
    entries = folder.rglob("*") if recursive else folder.iterdir()
    wanted = (file for file in entries if file.name.removesuffix(".gz").endswith(_SUFFIXES))
    if not (files := sorted(FoundFile(file) for file in wanted if not file.is_dir())):
        hint = "" if recursive else "; -R reads subfolders too"
        raise InputError(f"{folder}: the folder has no {', '.join(_SUFFIXES)} file{hint}")
    for file in files:
        file.folder = str(folder)
    return files
