"""Reading a CSV file of pods, with their sizes and lifetimes."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from nodesmith.api.core.duration import parse_duration
from nodesmith.api.core.quantity import CPU, MEMORY, Resources, parse_quantity
from nodesmith.files.errors import InputError
from nodesmith.sim.scenario.schema import Replay, TraceColumns

GPU = "nvidia.com/gpu"
MOST_BYTES = 256 * 2**20
_LINES_ABOVE_HEADER = 20
_NUMBER = re.compile(r"[0-9]*\.?[0-9]+([eE][+-]?[0-9]{1,2})?")
_GROUPED = re.compile(r"[0-9]+([,.' \N{NO-BREAK SPACE}][0-9]+)+")
_MOST_CORES, _LEAST_BYTES = 1000, 2**20


@dataclass(frozen=True, slots=True)
class TracedPod:
    """One row of a trace: a pod's size and lifetime."""

    name: str
    start: float
    """Seconds from the start of the replay. It is negative for a pod that began in the skipped part."""
    end: float
    requests: Resources


def read_trace(path: Path, replay: Replay) -> list[TracedPod]:
    """The pods that live beyond the skipped part, in the order of their starts. Raises InputError."""
    pods, dated = [], None
    for line, cells in _records(path, replay.columns):
        try:
            pod, is_dated = _pod(cells, replay)
            if dated not in (None, is_dated):
                raise ValueError("timestamps and offsets cannot be mixed in one trace")
        except ValueError as error:
            raise InputError(f"{path}:{line}: {error}") from None
        dated = is_dated
        pods.append(pod)
    if not pods:
        raise InputError(f"{path}: there are no rows below the header")
    zero = replay.skip + (min(pod.start for pod in pods) if dated else 0)
    shifted = (replace(p, start=p.start - zero, end=p.end - zero) for p in pods if p.end > max(zero, p.start))
    return sorted(shifted, key=lambda pod: pod.start)


def _records(path: Path, columns: TraceColumns) -> Iterator[tuple[int, dict[str, str]]]:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path}: larger than the limit of {MOST_BYTES:,} bytes")
        lines = io.StringIO(path.read_text("utf-8-sig")).readlines()
        above, delimiter, places = _find_header(path, lines, columns)
        reader = csv.reader(lines[above:], delimiter=delimiter, skipinitialspace=True)
        width = len(next(reader))
        for row in reader:
            line, cells = above + reader.line_num, [cell.strip() for cell in row]
            if any(cells[width:]):
                raise InputError(f"{path}:{line}: the row has more cells than the header")
            if any(cells[1:]) or (cells and cells[0][:1] not in ("", "#")):  # neither blank nor a comment
                yield line, {name: cells[place] if place < len(cells) else "" for name, place in places.items()}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path}: not a CSV file in UTF-8: {error}") from None


def _find_header(path: Path, lines: Sequence[str], columns: TraceColumns) -> tuple[int, str, dict[str, int]]:
    """How many lines precede it, its delimiter, and where each of our columns is."""
    given = {name: getattr(columns, name).strip().lower() for name in columns.__struct_fields__}
    required = [header for header in given.values() if header]
    candidates = [
        (number, delimiter, [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))])
        for number, line in enumerate(lines[:_LINES_ABOVE_HEADER])
        for delimiter in ",;\t|"
    ]
    best = max(candidates, key=lambda c: (sum(header in c[2] for header in required), len(c[2])), default=(0, ",", []))
    number, delimiter, headers = best
    if missing := [header for header in required if header not in headers]:
        raise InputError(
            f"{path}:{number + 1}: there is no column {', '.join(missing)} among {', '.join(headers[:20]) or 'none'};"
            " name the trace's own under the step's `columns`"
        )
    wanted = {name: header or name for name, header in given.items()}
    if twice := [header for header in wanted.values() if headers.count(header) > 1]:
        raise InputError(f"{path}:{number + 1}: there are two columns named {twice[0]}")
    return number, delimiter, {name: headers.index(header) for name, header in wanted.items() if header in headers}


def _pod(cells: Mapping[str, str], replay: Replay) -> tuple[TracedPod, bool]:
    """Reads a row, and says whether its times are timestamps."""

    def cell(name: str, parse: Callable[[str], float], default: float | None = None) -> float:
        text = cells.get(name, "")
        try:
            if not text and default is None:
                raise ValueError("it is empty")
            if _GROUPED.fullmatch(text) and not _NUMBER.fullmatch(text):
                raise ValueError(f"{text!r} is ambiguous; write numbers with a decimal point and no separators")
            return parse(text) if text or default is None else default
        except ValueError as error:
            raise ValueError(f"column {getattr(replay.columns, name) or name}: {error}") from None

    if cells.get("name", "").lower() in ("total", "grand total", "sum"):
        raise ValueError("this looks like a row of totals; remove it, or rename the pod")
    start, end = cell("start", _moment), cell("end", _moment, math.inf)
    if cells.get("end") and _is_timestamp(cells["end"]) != _is_timestamp(cells["start"]):
        raise ValueError("timestamps and offsets cannot be mixed in one trace")
    if end < start:
        raise ValueError(f"the pod ends ({cells['end']}) before it starts ({cells['start']})")
    amounts = {
        CPU: cell("cpu", lambda text: _amount(text, CPU, replay.units.cpu)),
        MEMORY: cell("memory", lambda text: _amount(text, MEMORY, replay.units.memory)),
        GPU: cell("gpu", lambda text: _amount(text, GPU, ""), 0),
    }
    requests = {resource: int(amount) for resource, amount in amounts.items() if amount}
    return TracedPod(cells.get("name", ""), start, end, requests), _is_timestamp(cells["start"])


def _is_timestamp(text: str) -> bool:
    return bool(re.match(r"[0-9]{4}-[0-9]{2}-", text))


def _moment(text: str) -> float:
    try:
        if _is_timestamp(text):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if (seconds := float(text) if _NUMBER.fullmatch(text) else parse_duration(text).total_seconds()) >= 0:
            return seconds
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not a time, such as 90, 1m30s or 2026-01-06T12:00:00Z")


def _amount(text: str, resource: str, unit: str) -> int:
    bare = _NUMBER.fullmatch(text)
    amount = parse_quantity(f"{float(text):f}{unit}" if bare else text, resource)
    if amount < 0:
        raise ValueError(f"{text!r} is negative")
    absurd = amount >= 1000 * _MOST_CORES if resource == CPU else resource == MEMORY and 0 < amount < _LEAST_BYTES
    if bare and not unit and absurd:
        read_as, likely = ("cores", "m") if resource == CPU else ("bytes", "Mi")
        raise ValueError(f"{text} would be {read_as}; give the step `units: {{{resource}: {likely}}}` or the like")
    return amount
