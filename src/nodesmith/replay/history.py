"""Reading all that a replay needs from Prometheus."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from nodesmith.api.core.duration import format_duration, format_time
from nodesmith.api.kinds import DEPLOYMENT
from nodesmith.api.reasons import some
from nodesmith.inputs.model import LoadedCluster
from nodesmith.replay.jobs import PastRun, read_runs
from nodesmith.replay.missing import note_missing
from nodesmith.replay.nodes import EVICTIONS, NODE_INFO, PastNode, read_evictions, read_nodes
from nodesmith.replay.notes import Notes
from nodesmith.replay.period import Period
from nodesmith.replay.pods import PastPod, find_pods, read_first_pods, read_requests
from nodesmith.replay.replicas import REPLICAS, ReplicaHistory, read_replica_history, read_replicas
from nodesmith.replay.series import SPARSE, SeriesReader, own_label
from nodesmith.replay.templates import Owner, Templates

_CLUSTER_LABELS = ("cluster", "cluster_name", "k8s_cluster_name")


@dataclass(frozen=True)
class History:
    """A cluster's past, as the metrics show it."""

    period: Period
    workloads: ReplicaHistory
    runs: Sequence[PastRun]
    jobs: set[Owner]
    """All that the metrics have, even those that ended before the period."""
    nodes: Sequence[PastNode]
    first_pods: Sequence[PastPod]
    evictions: dict[int, int] | None


def time_text(time: float) -> str:
    return format_time(datetime.fromtimestamp(time, UTC))


def span_text(seconds: float) -> str:
    return format_duration(timedelta(seconds=seconds))


async def read_history(reader: SeriesReader, templates: Templates, source: LoadedCluster, notes: Notes) -> History:
    """Reads the history, and gives `templates` the requests of the workloads that it lacks. Raises InputError."""
    await _require_one_cluster(reader)
    replicas = await read_replicas(reader)
    has_deployments = any(owner.kind == DEPLOYMENT.name for owner in (*templates.written, *templates.pods))
    if not replicas[DEPLOYMENT.name] and (has_deployments or not any(replicas.values())):
        missing = " or ".join(reader.selector(REPLICAS[kind]) for kind in REPLICAS if not replicas[kind])
        between = f"from {time_text(reader.start)} to {time_text(reader.end)}"
        raise reader.prometheus.fault(
            f"has no {missing.replace('{}', '')} {between}; it must scrape kube-state-metrics"
        )
    seen_nodes = await reader.read(NODE_INFO, "node")
    period = Period((run for s in (*replicas.values(), seen_nodes) for runs in s.values() for run in runs), reader.step)
    if period.start == period.end:
        raise reader.prometheus.fault(f"has the metrics at {time_text(period.start)} alone, which is no history yet")
    if period.start - reader.start > 2 * reader.step or reader.end - period.end > 2 * reader.step:
        covered = f"from {time_text(period.start)} to {time_text(period.end)}"
        notes.add(f"the metrics cover only the time {covered}, so that is what is replayed")
    reader.start, reader.end = period.start, period.end

    workloads = await read_replica_history(reader, period, replicas, templates)
    given = [owner for owner in (*templates.written, *templates.pods) if owner.kind in REPLICAS]
    if given and workloads.replicas.keys().isdisjoint(given):
        theirs, ours = some(owner.target for owner in workloads.replicas), some(owner.target for owner in given)
        raise reader.prometheus.fault(f"has {theirs}, and none of the input's {ours}; are both of the same cluster?")
    runs, jobs = await read_runs(reader, period)
    unknown = {owner for owner, counts in workloads.replicas.items() if not templates.has(owner) and _ran(counts)}
    samples = await find_pods(reader, workloads, unknown)
    for run in runs:
        if run.pod and not templates.has(run.sized_as):
            samples[run.sized_as] = run.pod
    templates.requests = await read_requests(reader, samples)
    nodes = await read_nodes(reader, period, seen_nodes, source)
    first_pods = await read_first_pods(reader, workloads, period.start)
    await note_missing(reader, (*workloads.with_pods, *workloads.replicas, *templates.written), notes)
    if (evictions := await read_evictions(reader, period, notes)) is None:
        notes.add(f"neither {' nor '.join(EVICTIONS)} has a granted eviction, so the real number is not recorded")
    return History(period, workloads, runs, jobs, nodes, first_pods, evictions)


def _ran(counts: Iterable[tuple[float, int]]) -> bool:
    return any(count for _, count in counts)


async def _require_one_cluster(reader: SeriesReader) -> None:
    """Raises InputError if the series are of several clusters, whose workloads would be taken for duplicates."""
    # Each cluster has a kube-system of its own age, whatever label tells the clusters apart.
    query = f"max_over_time({reader.selector('kube_namespace_created')}[{SPARSE}s])"
    results = await reader.prometheus.instant(query, reader.end)
    systems = {r.values[0][1]: r.metric for r in results if own_label(r.metric, "namespace") == "kube-system"}
    clusters = list(systems.values())
    if len(clusters) < 2:
        series = await reader.read(REPLICAS[DEPLOYMENT.name], *_CLUSTER_LABELS, every=SPARSE)
        clusters = [{name: value for name, value in zip(_CLUSTER_LABELS, key, strict=True) if value} for key in series]
    names = sorted({name for labels in clusters for name in labels}, key=lambda name: ("cluster" not in name, name))
    for name in names:
        if len(values := sorted({labels[name] for labels in clusters if name in labels})) > 1:
            choices = some(f'{name}="{value}"' for value in values)
            raise reader.prometheus.fault(f"has the metrics of several clusters; choose one with --selector: {choices}")
