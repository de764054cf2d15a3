"""What really happened: the nodes that the metrics show, and the evictions."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from nodesmith.api import keys, kinds
from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.inputs.model import LoadedCluster
from nodesmith.replay.notes import Notes
from nodesmith.replay.period import Life, Period
from nodesmith.replay.series import COARSE, SPARSE, Series, SeriesReader, values_of

NODE_INFO, NODE_LABELS = "kube_node_info", "kube_node_labels"
NODE_CREATED, NODE_SIZE = "kube_node_created", "kube_node_status_capacity"
FACTS = (keys.NODE_POOL, keys.INSTANCE_TYPE, keys.ZONE, keys.CAPACITY_TYPE)
EVICTIONS = {
    "karpenter_pods_eviction_requests_total": 'code=~"2.."',
    "apiserver_request_total": 'resource="pods",subresource="eviction",code=~"2..",dry_run=""',
}
_PROCESS_START = "process_start_time_seconds"
_LABELS = (*FACTS, "eks.amazonaws.com/capacityType")  # a managed node group's is ON_DEMAND or SPOT
_KARPENTERS = "karpenter_nodes_allocatable"
_KARPENTERS_LABELS = ("node_name", "nodepool", "instance_type", "zone", "capacity_type")


@dataclass(frozen=True)
class PastNode:
    """A node that the cluster had. What the metrics do not say of its offering is empty."""

    name: str
    life: Life
    pool: str | None
    """It is empty for a node that is known to be no pool's."""
    offering: OfferingKey
    capacity: dict[str, str]


async def read_nodes(reader: SeriesReader, period: Period, seen: Series, source: LoadedCluster) -> list[PastNode]:
    """`seen` is the series of `kube_node_info`. Labels are from kube-state-metrics, Karpenter or the dump."""
    if not seen:
        return []
    created = await reader.read(NODE_CREATED, "node", every=COARSE)
    sizes = await reader.read(NODE_SIZE, "node", "resource", every=SPARSE)
    described = await _read_labels(reader, seen)
    shows_pools = any(facts[0] for readings in described.values() for _, facts in readings)
    latest = max(runs[-1].last for runs in seen.values())
    nodes = []
    for (name,), runs in sorted(seen.items()):
        dumped, last = source.get(kinds.NODE, name), runs[-1].last
        dumped = dumped if dumped and dumped.age_order[0] <= last else None
        born = dumped.age_order[0] if dumped else 0
        births = values_of(created.get((name,), ())) or [born] * bool(born)
        lives = period.lives(runs, births, stays=last == latest or 0 < born <= last < source.now.timestamp())
        capacity = {r: f"{sizes[name, r][-1].value:.0f}" for r in (CPU, MEMORY) if (name, r) in sizes}
        for life in lives:
            readings = [facts for _, facts in sorted(described.get(name, ()), key=lambda d: _apart(d[0], life))]
            if same := dumped if life is lives[-1] else None:
                readings.append([same.metadata.labels.get(key, "") for key in _LABELS])
            pool, type_, zone, capacity_type, of_group = (_first(readings, at) for at in range(len(_LABELS)))
            known = bool(pool or same or (type_ and shows_pools))
            offering = OfferingKey(type_, zone, capacity_type or of_group.lower().replace("_", "-"))
            nodes.append(PastNode(name, life, pool if known else None, offering, capacity))
    return nodes


async def _read_labels(reader: SeriesReader, seen: Series) -> dict[str, list[tuple[int, list[str]]]]:
    """By node, the values of `_LABELS` with a time at which they were read."""
    labels = (f"label_{re.sub('[^a-z]', '_', re.sub('(?=[A-Z])', '_', key).lower())}" for key in _LABELS)
    series = await reader.read(NODE_LABELS, "node", *labels, every=COARSE)
    if {name for (name,) in seen} - {name for name, *facts in series if all(facts[: len(FACTS)])}:
        more = await reader.read(_KARPENTERS, *_KARPENTERS_LABELS, every=COARSE, where='resource_type="cpu"')
        series |= {(*key, ""): runs for key, runs in more.items()}
    described: dict[str, list[tuple[int, list[str]]]] = {}
    for (name, *facts), runs in series.items():
        described.setdefault(name, []).extend((time, facts) for run in runs for time in (run.first, run.last))
    return described


def _first(readings: Iterable[list[str]], at: int) -> str:
    return next(filter(None, (facts[at] for facts in readings)), "")


def _apart(time: int, life: Life) -> int:
    """How far a reading of labels is from the node's life. Names that come from addresses are used again."""
    first, last = (-(-seen // COARSE) * COARSE for seen in (life.runs[0].first, life.runs[-1].last))
    return abs(time - first) + abs(time - last)


async def read_evictions(reader: SeriesReader, period: Period, notes: Notes) -> dict[int, int] | None:
    """Returns the evictions by the time of their reading, from the first counter that there is."""
    for metric, where in EVICTIONS.items():
        if counters := await reader.read(metric, "instance", "pod", "code", where=where):
            break
    else:
        return None
    named = ("instance", (instance for instance, _, _ in counters))
    processes = await reader.read(_PROCESS_START, "instance", "pod", named=named)
    notes.about(
        f"{_PROCESS_START} lacks these, so evictions up to their first readings or around a restart may be missed",
        (pod or instance or metric for instance, pod, _ in counters if (instance, pod) not in processes),
    )
    counts: Counter[int] = Counter()
    for (instance, pod, _), runs in counters.items():
        # A counter appears at its first event, unless it is only the scraping of an older process that begins.
        first, process = runs[0], processes.get((instance, pod))
        older = not process or (process[0].value < period.start and process[0].first >= first.first)
        if first.first > period.start and not older:
            counts[first.first] += int(first.value)
        for before, run in pairwise(runs):
            restarted = run.value < before.value or any(before.last < p.value <= run.first for p in process or ())
            counts[run.first] += int(run.value if restarted else run.value - before.value)
    return {time: count for time, count in sorted(counts.items()) if count and period.start < time <= period.end}
