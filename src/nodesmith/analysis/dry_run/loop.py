"""Watches a cluster that another controller runs, and plans again whenever it has changed."""

import asyncio
from collections.abc import Iterator, Mapping
from functools import partial

from nodesmith.analysis.dry_run.reporting import CostCounters, PlanLog, PlanLogEntry, entries_of, refusal_entries
from nodesmith.analysis.plan.planner import make_plan
from nodesmith.analysis.plan.result import Plan
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL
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
                yield PlanLogEntry(
                    "would hold off drift", pool.name, {"NodePool": {"name": pool.name}, "why": why.message}
                )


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
