"""Refuses input that asks for more pods or nodes than a simulation could make, before it makes any."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

from nodesmith.api import kinds
from nodesmith.api.core.quantity import NODES, parse_resources
from nodesmith.api.core.workloads import Deployment, Job, ReplicaSet, StatefulSet
from nodesmith.api.karpenter import NodePool
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET, Kind
from nodesmith.api.meta import Object
from nodesmith.inputs.workloads import MOST_PODS, count_field
from nodesmith.kube.port import Refused
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.scenario.reading import Scenario
from nodesmith.sim.scenario.trace import TracedPod

MOST_NODES = 10_000  # twice what Kubernetes supports


def check_scenario_size(scenario: Scenario) -> None:
    """Raises InputError for a scenario with too many nodes or traced pods."""
    for index, total in enumerate(accumulate(laid.count for laid in scenario.spec.nodes)):
        if total > MOST_NODES:
            raise scenario.location.at("nodes", index, "count").fault(_too_many(total, MOST_NODES, "nodes"))
    for entry in scenario.entries:
        if (peak := _most_at_once(entry.trace)) > MOST_PODS:
            raise entry.location.at("file").fault(_too_many(peak, MOST_PODS, "pods"))


def limit_counts(server: ApiServer) -> None:
    """Makes a write that passes a limit raise Refused, after which the server is of no further use.

    That covers manifests and every kind of step, since the steps are tried out before anything runs.
    """
    pods, nodes = _Tally(MOST_PODS, "pods"), _Tally(MOST_NODES, "nodes")
    workloads: tuple[Kind[Object], ...] = (DEPLOYMENT, STATEFUL_SET, REPLICA_SET, kinds.JOB)
    for kind in workloads:
        server.subscribe(kind, pods.update)
    server.subscribe(kinds.NODE_POOL, nodes.update)


class _Tally:
    def __init__(self, most: int, unit: str) -> None:
        self._most, self._unit, self._total = most, unit, 0

    def update(self, old: Object | None, new: Object | None) -> None:
        self._total += _own_count(new) - _own_count(old)
        if new and _count(new) > _count(old) and (total := max(self._total, _count(new))) > self._most:
            raise Refused(f"spec.{count_field(new)}: {_too_many(total, self._most, self._unit)}", 422)


def _own_count(obj: Object | None) -> int:
    """Counts an object's pods or nodes, but not those of a ReplicaSet that its Deployment has counted."""
    return 0 if isinstance(obj, ReplicaSet) and obj.controller else _count(obj)


def _count(obj: Object | None) -> int:
    if isinstance(obj, NodePool):
        with suppress(ValueError, KeyError):
            return min(obj.spec.replicas or 0, parse_resources(obj.spec.limits)[NODES])
        return obj.spec.replicas or 0
    if isinstance(obj, Job):
        return max(obj.pods_wanted, 0)
    return obj.spec.replicas if isinstance(obj, Deployment | StatefulSet | ReplicaSet) else 0


def _most_at_once(trace: Sequence[TracedPod]) -> int:
    changes = sorted(change for pod in trace for change in ((pod.start, 1), (pod.end, -1)))
    return max(accumulate(step for _, step in changes), default=0)


def _too_many(total: int, most: int, unit: str) -> str:
    return f"that makes {total:,} {unit} in all, and a simulation takes at most {most:,}"
