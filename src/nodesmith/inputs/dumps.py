"""Making a cluster dump whole, where it lacks kinds or was taken a moment apart."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain

import msgspec

from nodesmith.api import keys, kinds, pause
from nodesmith.api.core.pods import Pod
from nodesmith.api.meta import ConditionedStatus, Object
from nodesmith.api.reasons import some
from nodesmith.inputs.items import InputObject, Warn, check_time, of_kind


def dump_time(items: Sequence[InputObject], pods: Iterable[Pod] = ()) -> datetime | None:
    """Returns the last moment that the objects tell of."""
    of_pods = (_last_moment(pod) for pod in pods if pod.metadata.creation_timestamp)
    return max(chain(of_pods, *map(_moments, items)), default=None)


def read_time(value: object) -> datetime:
    """Parses a time. Raises ValueError unless a clock could run on from it."""
    moment = msgspec.convert(value, datetime)
    check_time(moment)
    return moment.astimezone(UTC)


def _moments(item: InputObject) -> Iterator[datetime]:
    """Yields the times in a dumped object. A heartbeat is the nearest to the dump's own time."""
    if item.view.metadata.creation_timestamp:
        yield _last_moment(item.view)
        conditions = item.manifest.body.get("status", {}).get("conditions", ()) if item.kind is kinds.NODE else ()
        for condition in conditions:
            with suppress(ValueError):
                yield read_time(condition.get("lastHeartbeatTime"))


def _last_moment(obj: Object) -> datetime:
    """Returns the latest time in an object that has a creation time."""
    latest, status = obj.metadata.creation_timestamp, getattr(obj, "status", None)
    assert latest is not None
    for condition in status.conditions if isinstance(status, ConditionedStatus) else ():
        if condition.last_transition_time and condition.last_transition_time > latest:
            latest = condition.last_transition_time
    return latest.astimezone(UTC)


def complete_dump(items: Sequence[InputObject], other_nodes: Collection[str], warn: Warn) -> list[InputObject]:
    """Rebuilds missing Nodes from claims, and unbinds pods whose nodes are neither given nor among `other_nodes`."""
    nodes = {node.name for _, node in of_kind(items, kinds.NODE)}
    rebuilt = [] if nodes else list(_nodes_of_claims(items))
    if rebuilt:
        warn(f"the input has no Nodes, so they are rebuilt from its NodeClaims: {some(item.key for item in rebuilt)}")
    nodes |= {"", *other_nodes, *(item.key for item in rebuilt)}
    kept, unbound = [], []
    for item in items:
        pod = item.view
        if not isinstance(pod, Pod) or pod.spec.node_name in nodes:
            kept.append(item)
        elif pod.is_workload and not pod.deleting:
            unbound.append(item.edited({"spec": {"nodeName": None}, "status": None}))
    if unbound:
        warn(f"these pods start as pending, as their nodes are not in the input: {some(i.key for i in unbound)}")
    _warn_of_daemon_sets(items, warn)
    paused = [pool.name for _, pool in of_kind(items, kinds.NODE_POOL) if pool.status.is_true(pause.PAUSED)]
    if paused and not any(of_kind(items, kinds.PAUSE_CONFIG_MAP)):
        warn(f"the input lacks the ConfigMap {pause.KEY}, so the pause on these pools is ignored: {some(paused)}")
    return [*kept, *rebuilt, *unbound]


def _nodes_of_claims(items: Sequence[InputObject]) -> Iterator[InputObject]:
    for item, claim in of_kind(items, kinds.NODE_CLAIM):
        if claim.status.node_name:
            body = item.manifest.body
            meta = {
                "name": claim.status.node_name,
                "creationTimestamp": body["metadata"].get("creationTimestamp"),
                "labels": claim.metadata.labels | {keys.REGISTERED: "true", keys.INITIALIZED: "true"},
                "finalizers": [keys.TERMINATION],
            }
            spec = {"providerID": claim.status.provider_id, "taints": body.get("spec", {}).get("taints")}
            status = {"capacity": claim.status.capacity, "allocatable": claim.status.allocatable}
            yield item.derived(kinds.NODE, {"metadata": meta, "spec": spec, "status": status})


def _warn_of_daemon_sets(items: Sequence[InputObject], warn: Warn) -> None:
    defined = {item.key for item, _ in of_kind(items, kinds.DAEMON_SET)}
    owners = (
        f"{item.key.partition('/')[0]}/{pod.controller.name}"
        for item, pod in of_kind(items, kinds.POD)
        if pod.is_daemon and pod.controller
    )
    if missing := some(key for key in owners if key not in defined):
        warn(f"new nodes will lack the pods of these DaemonSets, which are not in the input: {missing}")
