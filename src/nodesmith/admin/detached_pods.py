"""Ends the detaching of pods where no controller is left to do it."""

from collections.abc import AsyncIterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.kinds import DEPLOYMENT, POD
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.port import Conflict, KubeApi, NotFound, Refused, if_unchanged
from nodesmith.planning.rules.detached import has_record, is_made_up_for, putting_back

ATTEMPTS = 8


@dataclass(frozen=True)
class DetachedOutcome:
    """What became of one detached pod. It was put back, unless it was evicted or has a problem."""

    pod: str
    evicted: bool = False
    problem: str = ""
    """Why it is still detached."""


async def end_detaching(
    api: KubeApi, *, dry_run: bool = False, spared_nodes: Set[str] = frozenset()
) -> AsyncIterator[DetachedOutcome]:
    """Puts back every detached pod. One that is refused stops no other. Raises Refused if pods may not be listed."""
    pods = (await api.list(POD)).items
    for pod in (pod for pod in pods if has_record(pod) and pod.spec.node_name not in spared_nodes):
        try:
            outcome = await _end(api, pod, pods, dry_run)
        except NotFound:
            continue
        except Refused as error:
            outcome = DetachedOutcome(pod.key, problem=str(error))
        if outcome:
            yield outcome


async def _end(api: KubeApi, pod: Pod, pods: Sequence[Pod], dry_run: bool) -> DetachedOutcome | None:
    for _ in range(ATTEMPTS):
        metadata = putting_back(pod)
        if metadata is None and pod.controller is None:
            return await _evict_if_replaced(api, pod, pods, dry_run)
        with suppress(Conflict):
            if not dry_run:  # a pod that a ReplicaSet has adopted needs no record
                metadata = msgspec.to_builtins(metadata or {"annotations": {keys.DETACHED: None}})
                await api.patch(POD, pod.key, if_unchanged(pod, metadata=metadata))
            return DetachedOutcome(pod.key)
        if not has_record(pod := await api.get(POD, pod.key)):
            return None
    raise Conflict("it keeps changing", 409)


async def _evict_if_replaced(api: KubeApi, pod: Pod, pods: Sequence[Pod], dry_run: bool) -> DetachedOutcome:
    """For a pod whose record cannot be read, and so does not say where it belongs."""
    deployment = None
    if parent := pod.detached_from:
        with suppress(Refused):  # then any Ready replica will do
            deployment = await api.get(DEPLOYMENT, f"{pod.metadata.namespace}/{parent.name}")
    workload = workload_of(pod)
    siblings = [other for other in pods if other.controller and not other.deleting and workload_of(other) == workload]
    if not is_made_up_for(pod, deployment, siblings, SystemClock().now()):
        problem = f"its annotation {keys.DETACHED} cannot be read, and it has no available successor yet"
        return DetachedOutcome(pod.key, problem=problem)
    await api.evict(pod, dry_run=dry_run)
    return DetachedOutcome(pod.key, evicted=True)
