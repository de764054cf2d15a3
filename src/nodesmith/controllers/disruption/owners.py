"""What the owners of evicted pods want, and the record of them that outlasts a move."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from itertools import filterfalse, islice
from typing import Any

from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import Owner
from nodesmith.api.core.pods import Pod, owner_of
from nodesmith.api.core.workloads import Job, ReplicaSet, StatefulSet
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.meta import OwnerReference
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.controllers.runtime.requests import edit
from nodesmith.kube.port import ApiError, NotFound
from nodesmith.kube.store import ObjectIndex
from nodesmith.planning.rules.lost_work import job_key
from nodesmith.planning.rules.records import owners_on, owners_text

FIRST_JOB_BACKOFF, LONGEST_JOB_BACKOFF = timedelta(seconds=10), timedelta(minutes=10)
REVIEW_EVERY = timedelta(seconds=30)
_KNOWN = {(kind.api_version, kind.name) for kind in (*kinds.REPLICATED, kinds.JOB)}
_REPLICATED = {kind.name: kind for kind in kinds.REPLICATED}
_WITH_TEMPLATES: dict[str, kinds.Kind[Any]] = {k.name: k for k in (kinds.REPLICA_SET, kinds.STATEFUL_SET, kinds.JOB)}


def stand_in(kind: kinds.Kind[Any], owner: Job | ReplicaSet | StatefulSet, name: str) -> Pod:
    """A pod of the owner's template, in place of one that went while no controller was watching."""
    template, meta = owner.spec.template, owner.metadata
    reference = OwnerReference(kind.api_version, kind.name, owner.name, meta.uid, controller=True)
    own = {"name": name, "uid": f"{meta.uid}/{name}", "owner_references": (reference,)}
    return Pod(replace(template.metadata, namespace=meta.namespace, **own), template.spec)


class OwnerTracker:
    """Knows how many pods each ReplicaSet, StatefulSet and Job has and wants. Of other owners that cannot be known."""

    def __init__(self, ctx: Context, is_source: Callable[[str], bool]) -> None:
        """`is_source` says whether a running move has the node of that name."""
        self._ctx, self._is_source = ctx, is_source
        self._active = ObjectIndex[Pod](lambda pod: "" if pod.deleting or pod.finished else owner_of(pod))
        self._queue = WorkQueue(ctx, "disruption.owners", self._reconcile)
        ctx.store.subscribe(kinds.POD, self._active.update)

    async def run(self) -> None:
        """Takes each owner off the record of a claim that is back in service, once it has its pods again."""
        self._ctx.store.subscribe(kinds.NODE_CLAIM, self._on_claim)
        await self._queue.run()

    def review(self, claim_name: str) -> None:
        self._queue.add(claim_name)

    def record(self, pods: Iterable[Pod]) -> dict[str, str]:
        """The annotation for a source, before these pods of its own are evicted."""
        text = owners_text(filter(None, map(self._owner, {owner_of(pod): pod for pod in pods}.values())))
        return {keys.OWNERS: text} if text else {}

    async def is_wanted(self, pod: Pod) -> bool | None:
        """Whether the owner still wants a successor for the pod, if that can be known."""
        try:
            if (owner := self._owner(pod)) is None or (wanted := await self.wanted(owner)) is None:
                return None
        except ApiError:
            return None
        if owner.kind == "StatefulSet" and (ordinal := pod.name.rpartition("-")[2]).isdecimal():
            return int(ordinal) in wanted
        return len(self._active[owner.uid]) < len(wanted)

    async def stand_ins(self, owner: Owner, stopping: Sequence[Pod]) -> list[Pod]:
        """Pods in place of those that the owner has lost since its record and still wants, beyond the `stopping`."""
        pods = [*self._active[owner.uid], *stopping]
        try:
            if len(pods) >= owner.pods or not (wanted := await self.wanted(owner)):
                return []
            found = await self._ctx.api.get(kind := _WITH_TEMPLATES[owner.kind], owner.key)
        except ApiError:
            return []
        names = filterfalse({pod.name for pod in pods}.__contains__, (f"{found.name}-{n}" for n in wanted))
        return [stand_in(kind, found, name) for name in islice(names, max(min(owner.pods, len(wanted)) - len(pods), 0))]

    def replicas_with(self, pod: Pod) -> int:
        """Returns how many active pods its owner has, counting this one, which has just stopped being active."""
        return len(self._active[owner_of(pod)]) + 1

    def longest_backoff(self, pod: Pod) -> timedelta:
        """How long the owner may wait before it makes a successor. A Job doubles that with each failure."""
        if not (key := job_key(pod)):
            return timedelta(0)
        job = self._ctx.store.get(kinds.JOB, key)
        if job is None or job.spec.pod_failure_policy:  # the failures that it ignores count here, but not in its status
            return LONGEST_JOB_BACKOFF
        backoff: timedelta = FIRST_JOB_BACKOFF * 2 ** min(job.failures, 16)
        return min(backoff, LONGEST_JOB_BACKOFF)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if new is not None and keys.OWNERS in new.metadata.annotations:
            self.review(new.name)

    def _owner(self, pod: Pod) -> Owner | None:
        if (ref := pod.controller) is None or (ref.api_version, ref.kind) not in _KNOWN:
            return None
        return Owner(ref.kind, f"{pod.metadata.namespace}/{ref.name}", ref.uid, len(self._active[ref.uid]))

    async def wanted(self, owner: Owner) -> range | None:
        """The ordinals of the pods that it wants, if it can be read."""
        if owner.kind not in _REPLICATED:
            job = self._ctx.store.get(kinds.JOB, owner.key)
            return None if job is None else range(job.pods_wanted)
        try:
            found = await self._ctx.api.get(_REPLICATED[owner.kind], owner.key)
        except NotFound:
            return range(0)
        except ApiError as error:
            if error.status == 403:
                return None
            raise
        first, gone = found.spec.ordinals.start, found.deleting or found.metadata.uid != owner.uid
        return range(0) if gone else range(first, first + found.spec.replicas)

    async def _reconcile(self, name: str) -> timedelta | None:
        ctx, claim = self._ctx, self._ctx.store.get(kinds.NODE_CLAIM, name)
        if claim is None or claim.deleting or not ctx.manages(claim) or self._is_source(claim.status.node_name):
            return None
        short = []
        for owner in owners_on(claim):
            if len(self._active[owner.uid]) < owner.pods:
                most = min(owner.pods, len(await self.wanted(owner) or ()))
                short += [replace(owner, pods=most)] if len(self._active[owner.uid]) < most else []
        if (text := owners_text(short)) != claim.metadata.annotations.get(keys.OWNERS):
            await edit(ctx, kinds.NODE_CLAIM, claim, annotations={keys.OWNERS: text})
        return REVIEW_EVERY if short else None
