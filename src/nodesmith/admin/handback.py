"""Takes nodesmith's marks off a cluster, for Karpenter to find it as it would have left it. No controller is needed."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import partial

import msgspec

from nodesmith.admin import Output
from nodesmith.admin.detached_pods import ATTEMPTS, end_detaching
from nodesmith.admin.pause import read_pauses
from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import DISRUPTION_REASON, NodeClaim, NodePool
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL, Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.pause import PAUSED, PauseConfigMap, pause_of
from nodesmith.controllers.disruption.marks import EXCLUDED_BY_US
from nodesmith.controllers.nodeclaim.writes import UNDECLARED_TAINTS
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.lease import LEASE, RESERVED, Lease, controller_leases
from nodesmith.kube.port import ApiError, Conflict, KubeApi, NotFound, Refused, if_unchanged
from nodesmith.kube.rivals import SUCCESSION_SECONDS, being_renewed
from nodesmith.planning.rules.rolls import halt_of
from nodesmith.providers import bundled


@dataclass(frozen=True)
class MarkRemoval:
    """A patch that removes some of our marks from an object, with their names."""

    marks: list[str]
    patch: Json
    status: bool = False


@dataclass(frozen=True)
class CleanedObject:
    """An object's name, and the marks that were removed from it."""

    object: str
    marks: list[str]


async def hand_back(api: KubeApi, out: Output, *, dry_run: bool) -> int | None:
    """Cleans the cluster and releases our Leases. Returns the number of objects, or None if a nodesmith is live.

    Raises ApiError, and does so last if a pod stays detached.
    """
    leases = await controller_leases(api)
    held = [lease for lease in leases if lease.spec.holder]
    for lease in held:
        seconds = lease.spec.lasts + SUCCESSION_SECONDS
        out.warn(f"waiting up to {seconds}s to see whether the lease {lease.key} is renewed")
    live = await being_renewed(api, held)
    if ours := next((lease for lease in live if lease.spec.is_nodesmiths), None):
        out.warn(f"{ours.spec.holder_identity} is live, and would put its marks back: stop it first")
        if not dry_run:
            return None
    karpenter_is_live = not all(lease.spec.is_nodesmiths for lease in live)
    count, left = await _hand_back_pods(api, out, dry_run)
    cleaner = MarkRemover(api, dry_run=dry_run, karpenter_is_live=karpenter_is_live)
    async for cleaned in cleaner.run():
        count += 1
        out.say(f"{cleaned.object}: {'would remove' if dry_run else 'removed'} {', '.join(cleaned.marks)}")
    for lease in leases:  # last, since a Karpenter that stands by starts at once
        if lease.spec.is_nodesmiths:
            if not dry_run:
                await release_lease(api, lease)
            out.say(f"lease/{lease.key}: {'would release it' if dry_run else 'released it'}")
    for notice in cleaner.notices(SystemClock().now()):
        out.warn(notice)
    if left and not dry_run:
        raise ApiError(f"still detached: {', '.join(left)}")
    return count


async def _hand_back_pods(api: KubeApi, out: Output, dry_run: bool) -> tuple[int, list[str]]:
    """Returns how many pods are detached no more, and the names of those that still are."""
    count, left = 0, []
    try:
        async for outcome in end_detaching(api, dry_run=dry_run):
            name = f"pod/{outcome.pod}"
            if outcome.problem:
                left.append(name)
                out.warn(f"{name} stays detached: {outcome.problem}. You can delete it once its successor is Ready")
                continue
            count += 1
            if outcome.evicted:
                why = "since its record cannot be read and its successor is available"
                out.say(f"{name}: {'would evict' if dry_run else 'evicted'} it, {why}")
            else:
                out.say(f"{name}: {'would put' if dry_run else 'put'} it back in its ReplicaSet")
    except Refused as error:
        out.warn(f"could not look for detached pods, which have the annotation {keys.DETACHED}: {error}")
    return count, left


async def release_lease(api: KubeApi, stale: Lease) -> None:
    """Frees for Karpenter a Lease that a nodesmith has left. Raises ApiError."""
    lease = await api.get(LEASE, stale.key)
    if lease.spec.is_nodesmiths:
        if lease.spec.holder_identity != RESERVED and lease.spec != stale.spec:
            raise Conflict(f"{lease.spec.holder} has taken the lease {lease.key} meanwhile", 409)
        await api.patch(LEASE, lease.key, if_unchanged(lease, spec={"holderIdentity": ""}))


class MarkRemover:
    """Removes nodesmith's taints, labels, conditions and annotations from a cluster."""

    def __init__(self, api: KubeApi, *, dry_run: bool = False, karpenter_is_live: bool = False) -> None:
        # A live Karpenter clears the taint and condition that both use, and may have set them itself.
        self._api, self._dry_run, self._undoes_shared_marks = api, dry_run, not karpenter_is_live
        self._claims: list[NodeClaim] = []
        self._pools: list[NodePool] = []
        self._pauses: PauseConfigMap | None = None

    async def run(self) -> AsyncIterator[CleanedObject]:
        """Removes all marks, a move's annotation last so that a second run can finish. Raises ApiError."""
        moving = await self._read()
        with suppress(Refused):  # it only serves a notice
            self._pauses = await read_pauses(self._api)
        for node in (await self._api.list(NODE)).items:
            if cleaned := await self._clean(NODE, node, partial(self._from_node, moving), _annotations):
                yield cleaned
        for claim in self._claims:
            if cleaned := await self._clean(NODE_CLAIM, claim, self._conditions, _annotations):
                yield cleaned
        for pool in self._pools:
            if cleaned := await self._clean(NODE_POOL, pool, _pause, _annotations):
                yield cleaned
        for kind in (factory.class_kind for factory in bundled.FACTORIES.values()):
            with suppress(NotFound):  # only one provider's kind is installed
                for obj in (await self._api.list(kind)).items:
                    if cleaned := await self._clean(kind, obj, _annotations):
                        yield cleaned

    async def make_way(self) -> AsyncIterator[CleanedObject]:
        """Removes only the marks that harm a Karpenter that took control unasked, and none of a canary's."""
        moving = await self._read()
        canary_ids = {claim.status.provider_id for claim in self._claims if claim.class_ref.group == kinds.CANARY_GROUP}
        canary_nodes = set()
        for node in (await self._api.list(NODE)).items:
            if node.spec.provider_id in canary_ids:
                canary_nodes.add(node.name)
            elif cleaned := await self._clean(NODE, node, partial(self._from_node, moving)):
                yield cleaned
        for pool in self._pools:
            if pool.class_ref.group != kinds.CANARY_GROUP and (cleaned := await self._clean(NODE_POOL, pool, _pause)):
                yield cleaned
        async for outcome in end_detaching(self._api, spared_nodes=canary_nodes):
            if not outcome.problem:
                yield CleanedObject(f"pod/{outcome.pod}", [f"annotation {keys.DETACHED}"])

    async def _read(self) -> set[str]:
        """Lists the claims and pools, and returns the provider IDs of the nodes in half-done moves."""
        self._claims = list((await self._api.list(NODE_CLAIM)).items)
        self._pools = list((await self._api.list(NODE_POOL)).items)
        return {claim.status.provider_id for claim in self._claims if _is_half_moved(claim)} - {""}

    def notices(self, now: datetime) -> Iterator[str]:
        """What Karpenter will not take up where nodesmith left off. Call it after `run`."""
        for claim in self._claims:
            if claim.class_ref.group == kinds.CANARY_GROUP:
                yield f"nodeclaim {claim.name} is a canary's, which Karpenter ignores: delete it while the canary runs"
            elif not (claim.status.provider_id or claim.deleting):
                yield f"nodeclaim {claim.name} is not launched yet: Karpenter will launch it afresh"
        for pool in self._pools:
            if blocker := halt_of(pool) or pause_of(self._pauses, pool.name, now):
                fix = f"give nodepool {pool.name} a budget of 0 nodes before it starts"
                yield f"{blocker.message}. Karpenter will disrupt its nodes all the same: {fix}"

    async def _clean(self, kind: Kind[T], obj: T, *steps: Callable[[T], MarkRemoval]) -> CleanedObject | None:
        marks = []
        with suppress(NotFound):
            for step in steps:
                obj, removed = await self._remove(kind, obj, step)
                marks += removed
        return CleanedObject(f"{kind.name.lower()}/{obj.name}", marks) if marks else None

    async def _remove(self, kind: Kind[T], obj: T, step: Callable[[T], MarkRemoval]) -> tuple[T, list[str]]:
        for _ in range(ATTEMPTS):
            removal = step(obj)
            if self._dry_run or not removal.marks:
                return obj, removal.marks
            patch = if_unchanged(obj, **removal.patch)
            with suppress(Conflict):
                return await self._api.patch(kind, obj.key, patch, status=removal.status), removal.marks
            obj = await self._api.get(kind, obj.key)
        raise Conflict(f"{kind.name} {obj.name} keeps changing", 409)

    def _from_node(self, moving: set[str], node: Node) -> MarkRemoval:
        returns = node.spec.provider_id in moving and not node.deleting
        ours = (keys.FENCE, keys.DISRUPTED) if returns and self._undoes_shared_marks else (keys.FENCE,)
        marks = [f"taint {key}" for key in ours if any(taint.key == key for taint in node.spec.taints)]
        patch: Json = {"spec": {"taints": msgspec.to_builtins([t for t in node.spec.taints if t.key not in ours])}}
        if returns and node.metadata.labels.get(keys.EXCLUDE_FROM_LOAD_BALANCERS) == EXCLUDED_BY_US:
            marks.append(f"label {keys.EXCLUDE_FROM_LOAD_BALANCERS}")
            patch["metadata"] = {"labels": {keys.EXCLUDE_FROM_LOAD_BALANCERS: None}}
        return MarkRemoval(marks, patch)

    def _conditions(self, claim: NodeClaim) -> MarkRemoval:
        undone = _is_half_moved(claim) and self._undoes_shared_marks
        ours = (UNDECLARED_TAINTS, DISRUPTION_REASON) if undone else (UNDECLARED_TAINTS,)
        return _without_conditions(claim, *ours)


def _pause(pool: NodePool) -> MarkRemoval:
    return _without_conditions(pool, PAUSED)


def _without_conditions(obj: NodeClaim | NodePool, *types: str) -> MarkRemoval:
    # The CRD requires `message` even when it is empty.
    kept = [{"message": ""} | msgspec.to_builtins(c) for c in obj.status.conditions if c.type not in types]
    marks = [f"condition {type_}" for type_ in types if obj.status.condition(type_)]
    return MarkRemoval(marks, {"status": {"conditions": kept}}, status=True)


def _is_half_moved(claim: NodeClaim) -> bool:
    """Whether a move on the claim can be undone. Karpenter finishes the termination of a deleted one."""
    return keys.MOVE in claim.metadata.annotations and not claim.deleting


def _annotations(obj: Object) -> MarkRemoval:
    ours = [key for key in keys.STATE_ANNOTATIONS if key in obj.metadata.annotations]
    return MarkRemoval([f"annotation {key}" for key in ours], {"metadata": {"annotations": dict.fromkeys(ours)}})
