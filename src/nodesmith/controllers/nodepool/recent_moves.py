"""Records on each pool which workloads have had pods evicted from its nodes."""

from collections import defaultdict
from datetime import timedelta

from nodesmith.api.annotations import RECENT_MOVES
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.grouping import grouped
from nodesmith.api.kinds import NODE_POOL, POD
from nodesmith.controllers.disruption.marks import managed_claim
from nodesmith.controllers.disruption.owners import OwnerTracker
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.planning.rules.consolidatable import prices_evictions
from nodesmith.planning.rules.recent_moves import after_moves, recent_moves

GATHER_FOR = timedelta(seconds=5)  # evictions come in waves


class RecentMovesRecorder:
    """Counts each evicted or detached pod against its workload, whoever evicted it."""

    def __init__(self, ctx: Context, owners: OwnerTracker) -> None:
        self._ctx, self._owners = ctx, owners
        self._unwritten: defaultdict[str, list[tuple[str, int]]] = defaultdict(list)
        """By pool, each evicted pod's workload and how many replicas that had."""
        self._queue = WorkQueue(ctx, "nodepool.recent-moves", self._write, workers=1)

    async def run(self) -> None:
        self._ctx.store.subscribe(POD, self._on_pod)
        await self._queue.run()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old is None or old.deleting or not (old.controller and old.is_workload):
            return
        evicted = (new is None or new.deleting) and (new or old).status.is_true("DisruptionTarget")
        if (evicted or (new and new.detached_from)) and (claim := managed_claim(self._ctx, old.spec.node_name)):
            self._unwritten[claim.pool_name].append((workload_of(old), self._owners.replicas_with(old)))
            self._queue.add_after(claim.pool_name, GATHER_FOR)

    async def _write(self, name: str) -> None:
        ctx, evicted = self._ctx, self._unwritten[name][:]
        if evicted and (pool := ctx.store.get(NODE_POOL, name)) and prices_evictions(pool):
            # The first of a wave saw all the replicas, and the last none of the successors.
            by_workload = grouped(evicted, lambda entry: entry[0]).items()
            moved = {workload: (len(own), max(replicas for _, replicas in own)) for workload, own in by_workload}
            record = after_moves(pool, recent_moves(ctx.store.all(NODE_POOL)), moved, ctx.clock.now())
            await ctx.api.patch(NODE_POOL, name, {"metadata": {"annotations": RECENT_MOVES.entry(record)}})
        del self._unwritten[name][: len(evicted)]
