"""Pods that went outside a move, and whose successors come late: a StatefulSet's in turn, a Job's after back-off."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import Job
from nodesmith.api.karpenter import UNDERUTILIZED
from nodesmith.api.meta import OwnerReference
from nodesmith.controllers.disruption.debts import LAPSE_AFTER
from nodesmith.controllers.disruption.owners import Owners, owner_of
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue, until_current
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.drain import keeps_its_name
from nodesmith.planning.rules.lost_work import job_key

LONGEST_KEPT = timedelta(minutes=10)  # beyond the owner's back-off, or since its last successor
FIRST_ASKED_AFTER = timedelta(seconds=1)  # a scale-down must not wait


class Absentees:
    def __init__(self, ctx: Context, owners: Owners, on_lapse: Callable[[], None]) -> None:
        self._ctx, self._store, self._owners, self._on_lapse = ctx, ctx.store, owners, on_lapse
        self._seats: dict[str, dict[str, Pod]] = {}  # by what a successor would share with them, then by UID
        self._gone: dict[str, tuple[Pod, datetime]] = {}  # by UID
        self._queue = WorkQueue(ctx, "disruption.successor", self._reconcile)
        ctx.store.subscribe(kinds.POD, self._on_pod)

    async def run(self) -> None:
        await self._queue.run()

    async def recall(self) -> None:
        """Takes up the pods that were in a Job's back-off when the last controller stopped."""
        await until_current(self._ctx)
        active = Counter(job_key(pod) for pod in self._store.all(kinds.POD) if not (pod.deleting or pod.finished))
        for job in self._store.all(kinds.JOB):
            if job.failures or job.spec.pod_failure_policy:
                for pod in (_stand_in(job, number) for number in range(active[job.key], job.pods_wanted)):
                    self._seats.setdefault(_seat(pod), {})[pod.metadata.uid] = pod
                    self._note_gone(pod)

    def beside(self, moves: Sequence[Move]) -> list[Move]:
        """The moves, and one more that owes the successors which none of them does, so that their room is kept."""
        owed = {pod.key for move in moves for pod in move.awaiting_successor}
        awaited = (pod for seat in self._seats.values() for pod in seat.values() if pod.key not in owed)
        pods = tuple(pod for pod in awaited if self._store.get(kinds.POD, pod.key) is None)
        return [
            *moves,
            *([Move(UNDERUTILIZED, id="(absent pods)", evicting=True, awaiting_successor=pods)] if pods else ()),
        ]

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if new is not None and old is None and (seat := self._seats.get(_seat(new))):
            self._note_successor(next(iter(seat.values())))
        if old is None:
            return
        if _calls_for_a_successor(old, new) and (keeps_its_name(old) or self._loses_its_node(old)):
            self._seats.setdefault(_seat(old), {})[old.metadata.uid] = old
        if new is None and old.metadata.uid in self._seats.get(_seat(old), ()):
            self._note_gone(old)

    def _note_successor(self, pod: Pod) -> None:
        """If it has had to wait its turn, the turn of the others is coming."""
        now, owner = self._ctx.clock.now(), owner_of(pod)
        _, gone_at = self._gone.get(pod.metadata.uid, (pod, now))
        self._forget(pod)
        if now - gone_at > FIRST_ASKED_AFTER:
            self._gone |= {uid: (other, now) for uid, (other, _) in self._gone.items() if owner_of(other) == owner}

    def _loses_its_node(self, pod: Pod) -> bool:
        node = self._store.get(kinds.NODE, pod.spec.node_name)
        return bool(pod.spec.node_name) and (node is None or node.deleting)

    def _note_gone(self, pod: Pod) -> None:
        self._gone[pod.metadata.uid] = pod, self._ctx.clock.now()
        self._queue.add_after(pod.metadata.uid, FIRST_ASKED_AFTER)

    async def _reconcile(self, uid: str) -> timedelta | None:
        if uid not in self._gone:
            return None
        pod, gone_at = self._gone[uid]
        wanted = await self._owners.is_wanted(pod)
        patience = self._owners.longest_backoff(pod) + LONGEST_KEPT if wanted else LAPSE_AFTER
        if wanted is not False and self._ctx.clock.now() < gone_at + patience:
            return LAPSE_AFTER
        if uid in self._gone:
            self._forget(pod)
            self._on_lapse()
        return None

    def _forget(self, pod: Pod) -> None:
        self._gone.pop(pod.metadata.uid, None)
        del self._seats[name := _seat(pod)][pod.metadata.uid]
        if not self._seats[name]:
            del self._seats[name]


def _seat(pod: Pod) -> str:
    return pod.key if keeps_its_name(pod) else owner_of(pod)


def _calls_for_a_successor(old: Pod, new: Pod | None) -> bool:
    """A Job may replace a pod while it stops. Its phase counts only until then, since a kubelet finishes every pod."""
    if keeps_its_name(old):
        return new is None
    return not (old.deleting or old.finished) and (new is None or new.deleting) and bool(job_key(old))


def _stand_in(job: Job, number: int) -> Pod:
    template, meta = job.spec.template, job.metadata
    owner = OwnerReference(kinds.JOB.api_version, kinds.JOB.name, job.name, meta.uid, controller=True)
    own = {"name": f"{job.name}-(successor {number})", "uid": f"{meta.uid}/{number}", "owner_references": (owner,)}
    return Pod(replace(template.metadata, namespace=meta.namespace, **own), template.spec)
