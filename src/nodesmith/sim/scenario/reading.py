"""Reading a Scenario and the files that it names."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
from msgspec import inspect

from nodesmith.api.meta import Json
from nodesmith.api.unstructured import without_nulls
from nodesmith.files.documents import Step as PathStep
from nodesmith.files.errors import InputError
from nodesmith.files.faults import dissect, fault, suggestion
from nodesmith.files.manifests import Manifest, read_manifests
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.trace import TracedPod, read_trace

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
        return sorted((found for entry in self.entries for found in _repeats(entry, seconds)), key=lambda o: o.second)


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
    if isinstance(action, schema.Replay):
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


def _repeats(entry: LoadedStep, seconds: float) -> Iterator[StepOccurrence]:
    step = entry.step
    for number in range(step.times or MOST_OCCURRENCES + 1 if step.every else 1):
        if (second := step.at + number * step.every) >= seconds:
            return
        if number == MOST_OCCURRENCES:
            raise entry.location.fault(f"it would happen more than the limit of {MOST_OCCURRENCES:,} times")
        yield StepOccurrence(second, entry, number)
