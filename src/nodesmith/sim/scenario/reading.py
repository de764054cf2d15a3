"""Reading a Scenario and the files that it names: manifests, and CSV traces of pods."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from nodesmith.api.core.duration import parse_duration
from nodesmith.api.core.quantity import CPU, MEMORY, Resources, parse_quantity
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import without_nulls
from nodesmith.files.documents import Step as PathStep
from nodesmith.files.errors import InputError
from nodesmith.files.faults import dissect, fault, suggestion
from nodesmith.files.manifests import Manifest, read_manifests
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.schema import ReplayTraceStep, TraceColumns

MOST_OCCURRENCES = 100_000
_TIMING = ("at", "every", "times")


@dataclass(frozen=True)
class ScenarioLocation:
    """A field in the scenario's file, for error messages to point at."""

    manifest: Manifest
    path: tuple[PathStep, ...] = ()

    def at(self, *path: PathStep) -> "ScenarioLocation":
        return replace(self, path=(*self.path, *path))

    def fault(self, problem: str) -> InputError:
        return fault(self.manifest, self.path, problem)

    @contextmanager
    def blamed_for(self, errors: type[Exception]) -> Iterator[None]:
        """Turns such errors into an InputError that points at this field."""
        try:
            yield
        except errors as error:
            raise self.fault(str(error)) from None


@dataclass(frozen=True, slots=True)
class TracedPod:
    """One row of a trace: a pod's size and lifetime."""

    name: str
    start: float
    """Seconds from the start of the replay. It is negative for a pod that began in the skipped part."""
    end: float
    requests: Resources


@dataclass(frozen=True, eq=False)
class LoadedStep:
    """A scenario's step, with the contents of the files that it names."""

    step: schema.Step
    action: schema.Action
    location: ScenarioLocation
    manifests: Sequence[Manifest] = ()
    trace: Sequence[TracedPod] = ()


@dataclass(frozen=True)
class StepOccurrence:
    """One time at which a step happens."""

    second: float
    entry: LoadedStep
    number: int
    """How often the step has happened before."""


@dataclass(frozen=True)
class Scenario:
    """A Scenario document that has been read, with the files that its steps name."""

    spec: schema.ScenarioSpec
    location: ScenarioLocation  # of the spec
    entries: Sequence[LoadedStep]

    def occurrences(self, seconds: float) -> list[StepOccurrence]:
        """The steps' occurrences before the end of the run, by time and then as written."""
        found = []
        for entry in self.entries:
            step = entry.step
            for number in range(step.times or MOST_OCCURRENCES + 1 if step.every else 1):
                if (second := step.at + number * step.every) >= seconds:
                    break
                if number == MOST_OCCURRENCES:
                    raise entry.location.fault(f"it would happen more than the limit of {MOST_OCCURRENCES:,} times")
                found.append(StepOccurrence(second, entry, number))
        return sorted(found, key=lambda occurrence: occurrence.second)


def is_scenario(manifest: Manifest) -> bool:
    """Whether it is a Scenario, even with a mistaken apiVersion or kind, and not another project's."""
    group = str(manifest.body["apiVersion"]).partition("/")[0]
    return group == schema.GROUP or (manifest.kind == schema.KIND and ("." not in group or "nodesmith" in group))


def read_scenario(manifests: Sequence[Manifest]) -> Scenario | None:
    """The one Scenario among the manifests, if there is any. Raises InputError."""
    found = [manifest for manifest in manifests if is_scenario(manifest)]
    if not found:
        return None
    manifest = found[0]
    if len(found) > 1:
        raise fault(found[1], (), f"a run takes one Scenario, and {manifest.file}:{manifest.line} is one already")
    if (version := manifest.body["apiVersion"]) != schema.API_VERSION:
        raise fault(manifest, ["apiVersion"], f"{version} is unknown; this release reads {schema.API_VERSION}")
    if manifest.kind != schema.KIND:
        raise fault(manifest, ["kind"], f"the only kind in {schema.GROUP} is {schema.KIND}")
    spec, location = _convert(manifest).spec, ScenarioLocation(manifest, ("spec",))
    return Scenario(spec, location, [_entry(step, location.at("steps", i)) for i, step in enumerate(spec.steps)])


def _convert(manifest: Manifest) -> schema.ScenarioDocument:
    try:
        return msgspec.convert(_without_blanks(manifest.body), schema.ScenarioDocument, dec_hook=schema.decode)
    except msgspec.ValidationError as error:
        path, problem = dissect(manifest, str(error))
    if unknown := re.fullmatch(r"[Oo]bject contains unknown field `(.*)`", problem, re.DOTALL):
        known = _fields_at(path)
        what = "step" if path[-2:-1] == ("steps",) else "field"
        hint = suggestion(unknown[1], known) or f"; the choices are {', '.join(known)}"
        raise fault(manifest, (*path, unknown[1]), f"unknown {what}{hint}")
    raise fault(manifest, path, re.sub(r"[Oo]bject missing required field `(.*)`", r"\1 is required", problem))


def _without_blanks(body: Any) -> Any:
    """Drops fields with no value, but makes such an action empty. Within a patch, null removes a field."""
    cleaned = without_nulls(body)
    steps = body["spec"].get("steps") if isinstance(body.get("spec"), dict) else None
    for index, step in enumerate(steps if isinstance(steps, list) else ()):
        for name, action in step.items() if isinstance(step, dict) else ():
            if name == "patch" or (action is None and name not in _TIMING):
                cleaned["spec"]["steps"][index][name] = action or {}
    return cleaned


def _fields_at(path: Sequence[PathStep]) -> list[str]:
    info: Any = inspect.type_info(schema.ScenarioDocument)
    for step in path:
        info = info.item_type if isinstance(step, int) else next(f.type for f in info.fields if f.encode_name == step)
        info = info.types[0] if isinstance(info, inspect.UnionType) else info
    return [field.encode_name for field in info.fields]


def _entry(step: schema.Step, location: ScenarioLocation) -> LoadedStep:
    if len(step.actions) != 1:
        raise location.fault(f"a step takes exactly one action, and this has {' and '.join(step.actions) or 'none'}")
    if step.times and not step.every:
        raise location.at("times").fault("it needs `every` as well")
    [(name, action)] = step.actions.items()
    entry = LoadedStep(step, action, location.at(name))
    if isinstance(action, schema.Apply):
        return replace(entry, manifests=_applied(action, entry.location))
    if isinstance(action, schema.ReplayTraceStep):
        _check_template(action.template, entry.location.at("template"))
        return replace(entry, trace=read_trace(_beside(entry.location, action.file), action))
    if isinstance(action, schema.Scale) and isinstance(action.replicas, tuple) and not step.every:
        raise entry.location.at("replicas").fault("a list gives one number for each repeat, so the step needs `every`")
    return entry


def _check_template(template: Json, location: ScenarioLocation) -> None:
    for name, part in template.items():
        if name not in ("metadata", "spec"):
            raise location.at(name).fault("unknown field; a pod template has only metadata and spec")
        if not isinstance(part, dict):
            raise location.at(name).fault("expected a mapping")
    if "containers" in template.get("spec", {}):
        raise location.at("spec", "containers").fault("each row of the trace gives the container, so leave this out")


def _applied(action: schema.Apply, location: ScenarioLocation) -> list[Manifest]:
    if not (action.file or action.objects):
        raise location.fault("it needs a file or objects")
    manifests = read_manifests([_beside(location, action.file)]) if action.file else []
    for index, value in enumerate(action.objects):
        manifests += location.manifest.nested(value, *location.path, "objects", index)
    for manifest in filter(is_scenario, manifests):
        raise location.fault(f"a step cannot apply a Scenario, as in {manifest.file}:{manifest.line}")
    return manifests


def _beside(location: ScenarioLocation, name: str) -> Path:
    path = Path(location.manifest.file).parent / name
    if not path.exists():
        raise location.at("file").fault(f"there is no {path}; a relative path starts at the scenario's folder")
    return path.absolute() if str(path) == "-" else path


GPU = "nvidia.com/gpu"
MOST_BYTES = 256 * 2**20
_LINES_ABOVE_HEADER = 20
_NUMBER = re.compile(r"[0-9]*\.?[0-9]+([eE][+-]?[0-9]{1,2})?")
_GROUPED = re.compile(r"[0-9]+([,.' \N{NO-BREAK SPACE}][0-9]+)+")
_MOST_CORES, _LEAST_BYTES = 1000, 2**20


def read_trace(path: Path, replay: ReplayTraceStep) -> list[TracedPod]:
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


def _pod(cells: Mapping[str, str], replay: ReplayTraceStep) -> tuple[TracedPod, bool]:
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
    with suppress(ValueError):
        if _is_timestamp(text):
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if (seconds := float(text) if _NUMBER.fullmatch(text) else parse_duration(text).total_seconds()) >= 0:
            return seconds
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
