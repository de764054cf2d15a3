"""`run --dry-run`: the controller's plans for a cluster that another runs, logged and priced but not carried out."""

import asyncio
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from structlog.typing import FilteringBoundLogger

from nodesmith.analysis.plan.planner import make_plan
from nodesmith.analysis.plan.result import Plan, PlannedLaunch, PlannedMove, PoolCost, WaitingNode
from nodesmith.api.core.duration import format_time
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL
from nodesmith.api.meta import Json
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Change, Cluster
from nodesmith.controllers.nodeclaim.drift import DriftDetector
from nodesmith.controllers.runtime.batch import BatchWindow
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import until_current
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.kube.informer import keep_current
from nodesmith.planning.nodes.drift import disputed_hash_warning, recorded_drift, with_drift
from nodesmith.planning.observed import read_observed
from nodesmith.planning.policy import Policy

UNCHANGED_SECONDS = 60.0  # time alone opens budgets and ends protections
LEAST_REST_SECONDS = 5.0
REST_PER_SECOND_OF_WORK = 9  # so it takes a tenth of a core at most
PODS_NAMED = 10


class PlanLogEntry(NamedTuple):
    """One thing that a plan would do, as a log line."""

    message: str
    gist: Hashable
    """What must change for it to be news. Planned nodes have made-up names, which are no part of it."""
    fields: Json
    warning: bool = False


class PlanLog:
    """The dry run's log, which says each thing once for as long as it stands."""

    def __init__(self, log: FilteringBoundLogger) -> None:
        self._log = log
        self._standing: set[Hashable] = set()

    def note(self, entries: Iterable[PlanLogEntry]) -> None:
        standing = {(entry.message, entry.gist): entry for entry in entries}
        for key, entry in standing.items():
            if key not in self._standing:
                (self._log.warning if entry.warning else self._log.info)(entry.message, **entry.fields)
        self._standing = set(standing)


def refusal_entries(plan: Plan) -> Iterator[PlanLogEntry]:
    for why in plan.unsupported:
        fields: Json = {"object": why.object, "why": why.message, "fix": why.fix}
        yield PlanLogEntry("would refuse a pool or class", why.message, fields, warning=True)


def entries_of(plan: Plan) -> Iterator[PlanLogEntry]:
    alike = Counter[Hashable]()  # launches for replicas or buffers have no pods to tell them apart
    for launch in plan.launches:
        gist = _offering(launch), *launch.pods, *launch.buffers.items()
        alike[gist] += 1
        yield PlanLogEntry("would launch a node", (*gist, alike[gist]), _launch(launch))
    for removal in plan.removals:
        removed: Json = {"reason": removal.reason.code, "remove": [removal.node], "why": removal.reason.message}
        yield PlanLogEntry("would delete a node", (removal.node, removal.reason.code), removed)
    yield from map(_move, plan.moves)
    yield from map(_wait, plan.waiting)
    for item in plan.unschedulable:
        fields: Json = {"pod": item.pod, "why": _as_text(item.reasons)}
        yield PlanLogEntry("would launch nothing for a pod", (item.pod, *(why.code for why in item.reasons)), fields)
    for notice in plan.notices:
        yield PlanLogEntry("notice", notice, {"notice": notice})
    for pool in plan.pools:
        bill = {"now": round(pool.before, 4), "planned": round(pool.settled, 4)}
        nodes = {"now": pool.nodes.before, "planned": pool.nodes.settled}
        fields = {"NodePool": {"name": pool.name}, "dollarsPerHour": bill, "nodes": nodes}
        yield PlanLogEntry("the pool's bill", (pool.name, *bill.values(), *nodes.values()), fields)


def _move(move: PlannedMove) -> PlanLogEntry:
    fields: Json = {
        "reason": move.reason,
        "remove": move.remove,
        "launches": [_launch(launch) for launch in move.launches],
        "evictions": move.evictions,
        "evictionCost": round(move.eviction_cost, 4),
        "saving": round(move.saving, 4),
    }
    if move.causes:
        fields["why"] = _as_text(move.causes)
    if move.waits_for:
        fields["waitsFor"] = move.waits_for.code
    gist = move.reason, frozenset(move.remove), tuple(sorted(map(_offering, move.launches)))
    return PlanLogEntry("would replace nodes" if move.launches else "would remove nodes", gist, fields)


def _wait(waiting: WaitingNode) -> PlanLogEntry:
    why = waiting.reason
    fields: Json = {"node": waiting.node, "reason": why.code, "why": why.message}
    if waiting.goes:
        fields["goes"] = format_time(waiting.goes)
    return PlanLogEntry("would wait to remove a node", (waiting.node, why.code), fields)


def _offering(launch: PlannedLaunch) -> tuple[str, ...]:
    return launch.node_pool, launch.instance_type, launch.zone, launch.capacity_type


def _launch(launch: PlannedLaunch) -> Json:
    return {
        "NodePool": {"name": launch.node_pool},
        "offering": "/".join(_offering(launch)[1:]),
        "price": round(launch.price, 6),
        "pods": len(launch.pods),
        "firstPods": launch.pods[:PODS_NAMED],
        **({"static": True} if launch.static else {}),
        **({"buffers": launch.buffers} if launch.buffers else {}),
    }


def _as_text(reasons: Sequence[Reason]) -> str:
    return "; ".join(why.message for why in reasons)


class _Meter:
    def __init__(self, name: str, meaning: str) -> None:
        self._name, self._meaning = name, meaning
        self._dollars: dict[str, float] = {}
        self._hourly: dict[str, float] = {}
        self._since = 0.0

    def set_rates(self, hourly: dict[str, float]) -> None:
        now = asyncio.get_running_loop().time()
        self._dollars, self._hourly, self._since = dict.fromkeys(hourly, 0.0) | self._at(now), hourly, now

    def family(self) -> Metric:
        family = CounterMetricFamily(self._name, self._meaning, labels=["nodepool"])
        for pool, dollars in self._at(asyncio.get_running_loop().time()).items():
            family.add_metric([pool], dollars)
        return family

    def _at(self, now: float) -> dict[str, float]:
        hours = (now - self._since) / 3600
        return {pool: dollars + self._hourly.get(pool, 0.0) * hours for pool, dollars in self._dollars.items()}


class CostCounters:
    """The counters of dollars spent and planned. A plan's prices hold until the next plan."""

    def __init__(self) -> None:
        self._spent = _Meter("nodesmith_dry_run_spent_dollars_total", "What the pool's nodes have cost.")
        self._planned = _Meter("nodesmith_dry_run_planned_dollars_total", "What the planned nodes would have cost.")

    def note(self, pools: Sequence[PoolCost]) -> None:
        self._spent.set_rates({pool.name: pool.before for pool in pools})
        self._planned.set_rates({pool.name: pool.settled for pool in pools})

    def families(self) -> list[Metric]:
        return [self._spent.family(), self._planned.family()]


class DryRun:
    """The controller's watches and plans, with no writes."""

    def __init__(self, ctx: Context) -> None:
        """Give it an API that refuses writes. Events are never sent, since nothing here runs their writer."""
        self._ctx, self.store = ctx, ctx.store
        self._model, self._detector = SharedModel(ctx), DriftDetector(ctx)
        self._plan_log, self._counters = PlanLog(ctx.log), CostCounters()
        self._changes = BatchWindow(ctx.settings.batch_idle, ctx.settings.batch_max)
        ctx.metrics.sources.append(self._counters.families)

    async def run(self) -> None:
        ctx = self._ctx
        ctx.on_refresh.append(self._changes.trigger)
        async with asyncio.TaskGroup() as tasks:
            for kind in self.store.kinds:
                self.store.subscribe(kind, lambda old, new: self._changes.trigger())
                tasks.create_task(keep_current(ctx.api, self.store, kind, ctx.log))
            tasks.create_task(ctx.provider.run())
            tasks.create_task(self._keep_planning())

    async def _keep_planning(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self._changes.closed(UNCHANGED_SECONDS)
            await until_current(self._ctx)
            began = loop.time()
            try:
                await self._plan()
            except Exception:
                self._ctx.log.exception("planning crashed", controller="dry-run")
            await asyncio.sleep(max(LEAST_REST_SECONDS, REST_PER_SECOND_OF_WORK * (loop.time() - began)))

    async def _plan(self) -> None:
        self._detector.prune()
        verdicts = {claim.name: self._detector.verdict(claim) for claim in self._detector.launched_claims()}
        disagreements = list(self._disagreements(verdicts))
        plan = await self._model.ask(partial(_plan_with, verdicts, self._ctx.settings.policy))
        self._counters.note(plan.pools)
        self._plan_log.note([*refusal_entries(plan), *disagreements, *entries_of(plan)])

    def _disagreements(self, verdicts: Mapping[str, Reason | None]) -> Iterator[PlanLogEntry]:
        """Yields where a takeover would change which nodes are drifted."""
        for claim in self._detector.launched_claims():
            ours, theirs, fields = verdicts[claim.name], recorded_drift(claim), {"NodeClaim": {"name": claim.name}}
            if ours and not theirs:
                yield PlanLogEntry("would call a node drifted", (claim.name, ours.code), fields | {"why": ours.message})
            elif theirs and not ours:
                yield PlanLogEntry("would not call a node drifted", claim.name, fields | {"recorded": theirs.code})
        for pool in filter(self._ctx.manages, self.store.all(NODE_POOL)):
            if not pool.unsupported and (why := disputed_hash_warning(pool, self.store.claims_in(pool.name))):
                about: Json = {"NodePool": {"name": pool.name}, "why": why.message}
                yield PlanLogEntry("would hold off drift", pool.name, about)


def _plan_with(verdicts: Mapping[str, Reason | None], policy: Policy, cluster: Cluster) -> Plan:
    """Plans with our verdicts on drift in place of the other controller's conditions."""
    changes = [
        Change(NODE_CLAIM, name, with_drift(claim, verdict, cluster.now))
        for name, verdict in verdicts.items()
        if (claim := cluster.claims.get(name)) and recorded_drift(claim) != verdict
    ]
    cluster.catch_up(changes, cluster.now)
    read_observed(cluster).mark_offerings(cluster)
    return make_plan(cluster, policy)
