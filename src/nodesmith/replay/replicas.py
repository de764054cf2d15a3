"""The replicas and rollouts that the metrics show."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from nodesmith.api import kinds
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET
from nodesmith.replay.period import Life, Period
from nodesmith.replay.series import COARSE, SPARSE, Run, Series, SeriesReader, values_of
from nodesmith.replay.templates import Owner, Templates

REPLICAS = {DEPLOYMENT.name: "kube_deployment_spec_replicas", STATEFUL_SET.name: "kube_statefulset_replicas"}
SET_REPLICAS = "kube_replicaset_spec_replicas"
SET_OWNER, SET_CREATED = "kube_replicaset_owner", "kube_replicaset_created"
REVISION, GENERATION = "kube_statefulset_status_update_revision", "kube_daemonset_metadata_generation"
POD_INFO = "kube_pod_info"
NO_OWNER = ("", "<none>")  # older releases of kube-state-metrics write the second
_CONTROLLER = ("namespace", "created_by_kind", "created_by_name")
_CREATED_EVERY = 3600  # a workload that is made anew twice within it is taken to have been there in between


@dataclass
class ReplicaHistory:
    """What the workloads with replicas did. Times are seconds since 1970."""

    replicas: dict[Owner, list[tuple[float, int]]] = field(default_factory=dict)
    """The number at the period's start, and each change."""
    rollouts: dict[Owner, list[float]] = field(default_factory=dict)
    set_owners: dict[tuple[str, ...], Owner] = field(default_factory=dict)
    """By a ReplicaSet's namespace and name."""
    other_kinds: dict[Owner, str] = field(default_factory=dict)
    """The real kind of each that only counts as a Deployment."""
    with_pods: list[Owner] = field(default_factory=list)
    """The owners of all pods in the period, whether or not they have replicas."""
    with_holes: list[Owner] = field(default_factory=list)
    appeared: list[Owner] = field(default_factory=list)
    vanished: list[Owner] = field(default_factory=list)

    def owner_of(self, namespace: str, kind: str, name: str) -> Owner:
        """The workload of a pod, given its controller."""
        if kind != REPLICA_SET.name:
            return Owner(kind, namespace, name)
        by_name = Owner(DEPLOYMENT.name, namespace, name.rpartition("-")[0])
        return self.set_owners.get((namespace, name), by_name)


async def read_replicas(reader: SeriesReader) -> dict[str, Series]:
    read = {kind: await reader.read(metric, "namespace", kind.lower()) for kind, metric in REPLICAS.items()}
    return {kind: {key: runs for key, runs in series.items() if all(key)} for kind, series in read.items()}


async def read_replica_history(
    reader: SeriesReader, period: Period, replicas: Mapping[str, Series], templates: Templates
) -> ReplicaHistory:
    history, changes = ReplicaHistory(), defaultdict[Owner, list[tuple[float, int]]](list)

    def add(owner: Owner, lives: Sequence[Life]) -> None:
        changes[owner] += (change for life in lives for change in _changes(life))
        history.with_holes += [owner] * any(life.has_holes for life in lives)

    of_others = await _read_set_owners(reader, history)
    sets = await reader.read(SET_REPLICAS, "namespace", "replicaset", named=("replicaset", (n for _, n in of_others)))
    sets = {key: runs for key, runs in sets.items() if key in of_others}
    pods = await _read_pods(reader, period, history, {**replicas, REPLICA_SET.name: sets})
    shows_pods = reader.found[POD_INFO]

    for kind, series in replicas.items():
        word = kind.lower()
        created = await reader.read(f"kube_{word}_created", "namespace", word, every=_CREATED_EVERY) if series else {}
        latest = max((runs[-1].last for runs in series.values()), default=0)
        for key, runs in series.items():
            owner, last = Owner(kind, *key), runs[-1].last
            # If the whole metric ends with it, that says nothing of the workload. Nor does its end without the pods'.
            unclear = last == latest or not shows_pods
            stays = templates.existed_since(owner, last) or (unclear and templates.has(owner))
            births = values_of(created.get(key, ())) or templates.creation_times(owner)
            if not births and (not shows_pods or templates.existed_since(owner, period.start)):
                births = [period.start]
            add(owner, lives := period.lives(runs, births, stays=stays, pods=pods.get(owner, ())))
            history.appeared += [owner] * (lives[0].begin > period.start)
            history.vanished += [owner] * (lives[-1].end is not None)

    created = await reader.read(SET_CREATED, "namespace", "replicaset", every=SPARSE)
    for key, runs in sets.items():
        own = pods.get(Owner(REPLICA_SET.name, *key), ())
        add(history.set_owners[key], period.lives(runs, values_of(created.get(key, ())), pods=own))

    history.replicas = {owner: _totals(changes[owner], period.start) for owner in sorted(changes)}
    await _read_rollouts(reader, period, history, created)
    return history


async def _read_set_owners(reader: SeriesReader, history: ReplicaHistory) -> set[tuple[str, ...]]:
    """Returns the ReplicaSets that are no Deployment's."""
    of_others: set[tuple[str, ...]] = set()
    owners = await reader.read(SET_OWNER, "namespace", "replicaset", "owner_kind", "owner_name", every=SPARSE)
    for namespace, name, kind, owner_name in owners:
        bare = kind in NO_OWNER
        owner = Owner(REPLICA_SET.name, namespace, name) if bare else Owner(DEPLOYMENT.name, namespace, owner_name)
        history.set_owners[namespace, name] = owner
        if not bare and kind != DEPLOYMENT.name:
            history.other_kinds[owner] = kind
        if kind != DEPLOYMENT.name:
            of_others.add((namespace, name))
    return of_others


async def _read_pods(
    reader: SeriesReader, period: Period, history: ReplicaHistory, replicas: Mapping[str, Series]
) -> dict[Owner, list[Run]]:
    """Returns when there were pods of each workload or ReplicaSet whose replicas lack some readings."""

    def having(namespace: str, kind: str, name: str) -> set[Owner]:
        return {Owner(kind, namespace, name), history.owner_of(namespace, kind, name)} & patchy

    everyone = {Owner(kind, *key): runs for kind, series in replicas.items() for key, runs in series.items()}
    patchy = {owner for owner, runs in everyone.items() if period.lacks_readings(runs)}
    # The first longer step would reach back to pods that went before the period.
    span = min(period.start + COARSE, period.end), period.end
    controllers = await reader.read(POD_INFO, *_CONTROLLER, every=COARSE, span=span)
    controllers |= await reader.read(POD_INFO, *_CONTROLLER, span=(period.start, span[0]))
    history.with_pods = sorted({history.owner_of(*key) for key in controllers if key[1] not in NO_OWNER})
    named = "created_by_name", (key[2] for key in controllers if having(*key))
    pods = defaultdict[Owner, list[Run]](list)
    for key, runs in (await reader.read(POD_INFO, *_CONTROLLER, named=named)).items():
        for owner in having(*key):
            pods[owner] += runs
    return pods


def _changes(life: Life) -> Iterator[tuple[float, int]]:
    """Yields each time with the replicas that were added then. A value holds until the next is read."""
    yield life.begin, int(life.runs[0].value)
    yield from ((run.first, int(run.value) - int(before.value)) for before, run in pairwise(life.runs))
    if life.end is not None:
        yield life.end + 1, -int(life.runs[-1].value)  # after a change at its last reading


def _totals(changes: Sequence[tuple[float, int]], start: int) -> list[tuple[float, int]]:
    added = defaultdict[float, int](int, {start: 0})
    for time, number in changes:
        added[max(time, start)] += number
    times = sorted(time for time, number in added.items() if number or time == start)
    return list(zip(times, accumulate(added[time] for time in times), strict=True))


async def _read_rollouts(reader: SeriesReader, period: Period, history: ReplicaHistory, created: Series) -> None:
    """A rollout is another revision's coming into use. A generation would also count each change of replicas."""
    revisions = defaultdict[Owner, list[tuple[float, str, int]]](list)
    in_use = await reader.read(SET_REPLICAS, "namespace", "replicaset", every=COARSE, positive=True)
    for (namespace, name), runs in in_use.items():
        births = values_of(created.get((namespace, name), ()))
        for number, (first, last) in enumerate(_uses(runs, period, COARSE)):
            born = max((time for time in births if time <= first), default=0) if number == 0 else 0
            time = born if born > period.start or first < period.start + COARSE else first - COARSE / 2
            revisions[history.owner_of(namespace, REPLICA_SET.name, name)].append((time, name, last))
    for (namespace, name, revision), runs in (
        await reader.read(REVISION, "namespace", "statefulset", "revision")
    ).items():
        uses = _uses(runs, period, period.step) if revision else ()
        revisions[Owner(STATEFUL_SET.name, namespace, name)] += ((first, revision, last) for first, last in uses)
    for owner, found in revisions.items():
        ordered = sorted(found, key=lambda use: (use[0], use[2]))
        history.rollouts[owner] = [
            t for (_, old, _), (t, new, _) in pairwise(ordered) if new != old and t > period.start
        ]
    for key, runs in (await reader.read(GENERATION, "namespace", "daemonset")).items():
        times: list[float] = [run.first for before, run in pairwise(runs) if run.value > before.value]
        history.rollouts[Owner(kinds.DAEMON_SET.name, *key)] = times


def _uses(runs: Sequence[Run], period: Period, every: int) -> list[tuple[int, int]]:
    """Joins the runs into the spans in which a revision was in use. A gap ends none."""
    spans = [(runs[0].first, runs[0].last)]
    for run in runs[1:]:
        if period.steps_between(spans[-1][1], run.first - every + 1):
            spans.append((run.first, run.last))
        else:
            spans[-1] = spans[-1][0], run.last
    return spans
