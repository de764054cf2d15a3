"""Makes the file that `nodesmith scenario` prints: a cluster as it was, and a Scenario of what happened to it."""

import asyncio
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import msgspec

from nodesmith.api.core.duration import parse_duration
from nodesmith.api.meta import Json
from nodesmith.files.manifests import manifest_without_file
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.inputs.catalogue import InputCatalogue
from nodesmith.inputs.loader import Loader
from nodesmith.inputs.model import LoadedCluster
from nodesmith.inputs.reading import RawInput
from nodesmith.inputs.snapshots import SnapshotHeader, stored_catalogue
from nodesmith.providers.offline import ProviderCatalogue
from nodesmith.replay.client import connect
from nodesmith.replay.endpoint import Endpoint
from nodesmith.replay.fleet import Fleet
from nodesmith.replay.history import History, read_history, span_text, time_text
from nodesmith.replay.notes import Notes, listed
from nodesmith.replay.script import Script
from nodesmith.replay.series import SeriesReader
from nodesmith.replay.surroundings import surroundings
from nodesmith.replay.templates import Templates
from nodesmith.sim.outcome import RecordedSummary
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.recorded import summarize_recorded

_flow = json.JSONEncoder(ensure_ascii=False).encode  # YAML has no surrogate pairs


@dataclass(frozen=True)
class Question:
    """Which history to read."""

    endpoint: Endpoint
    end: datetime
    span: timedelta
    step: timedelta = timedelta(minutes=1)
    matchers: Sequence[str] = ()


@dataclass(frozen=True)
class Replay:
    """All that `simulate` needs to replay a history."""

    objects: Sequence[Json]
    spec: Json
    """The Scenario's."""

    @property
    def real(self) -> RecordedSummary:
        recorded = msgspec.convert(self.spec["recorded"], schema.Recorded, dec_hook=schema.decode)
        return summarize_recorded(recorded, parse_duration(self.spec["duration"]).total_seconds())

    def text(self) -> Iterator[str]:
        """Yields YAML with each step on a line, since there may be a hundred thousand."""
        yield dump_documents([{"apiVersion": schema.API_VERSION, "kind": schema.KIND, "metadata": {"name": "replay"}}])
        yield from _lines({"spec": self.spec}, "")
        yield "---\n" * bool(self.objects) + dump_documents(self.objects)


def make_replay(
    question: Question,
    source: LoadedCluster,
    warn: Callable[[str], None],
    on_progress: Callable[[float], None] = lambda share: None,
) -> Replay:
    """Reads the history of the source's cluster. It runs an event loop of its own, and raises InputError."""
    notes = Notes(warn)

    async def read() -> History:
        step = round(question.step.total_seconds())
        end = int(question.end.timestamp()) // step * step
        start = end - max(1, round(question.span.total_seconds() / step)) * step
        async with connect(question.endpoint, notes.add) as prometheus:
            reader = SeriesReader(prometheus, question.matchers, start, end, step, on_progress)
            return await read_history(reader, templates, source, notes)

    templates = Templates(source)
    history = asyncio.run(read())
    period, gaps = history.period, history.period.gaps()
    if gaps:  # no note, since the record has a field for them
        spans = [f"{span_text(after - before)} from {time_text(before)}" for before, after in gaps]
        shown = listed(spans, "gaps")
        warn(f"the history has gaps, through which workloads keep their replicas and nodes stay: {shown}")
    fixed, script = list(surroundings(source)), Script(history, templates, notes)
    own_prices = None if source.catalogue.built_in else source.catalogue.original
    catalogue = _catalogue([*fixed, *script.objects], own_prices, history)
    fleet = Fleet(history, source, catalogue, notes)
    initial, nodes = fleet.initial(script), fleet.recorded()
    evictions = [{"at": span_text(time - period.start), "count": n} for time, n in (history.evictions or {}).items()]
    recorded = {
        "source": str(question.endpoint.url),
        "prices": catalogue.source,
        "duration": span_text(period.end - period.start),
        "notes": notes.texts,
        "lists": notes.lists,
        "gaps": [{"at": span_text(a - period.start), "until": span_text(b - period.start)} for a, b in gaps],
        "nodes": nodes,
        "evictions": None if history.evictions is None else evictions,
        "replayed": script.replayed,
    }
    spec = {"start": time_text(period.start), "duration": recorded["duration"]}
    start = datetime.fromtimestamp(period.start, UTC)
    prices = [SnapshotHeader(start, catalogue=stored_catalogue(own_prices)).as_object()] if own_prices else []
    return Replay(
        [*fixed, *script.objects, *prices], spec | {"recorded": recorded, "nodes": initial, "steps": script.steps}
    )


def _catalogue(objects: Sequence[Json], given: ProviderCatalogue | None, history: History) -> InputCatalogue:
    """Returns the catalogue that `simulate` will choose for the objects, so that both bills are at the same prices."""
    loader = Loader(RawInput([manifest_without_file(body, "the replay") for body in objects]), lambda warning: None)
    zones = [node.offering.zone for node in history.nodes if node.pool and node.offering.zone]
    return loader.complete(loader.select(loader.manifests), given, zones=zones).catalogue


def _lines(mapping: Json, indent: str) -> Iterator[str]:
    for name, value in mapping.items():
        if isinstance(value, dict):
            yield f"{indent}{name}:\n"
            yield from _lines(value, f"{indent}  ")
        elif isinstance(value, list) and value:
            yield f"{indent}{name}:\n"
            yield from (f"{indent}- {_flow(item)}\n" for item in value)
        elif value is not None:
            yield f"{indent}{name}: {_flow(value)}\n"
