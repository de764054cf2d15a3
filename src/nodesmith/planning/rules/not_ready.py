"""Nodes that stay NotReady: when they stop using up budgets, and when they go."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cached_property

from nodesmith.api.core.conditions import TRUE
from nodesmith.api.core.duration import format_duration, format_time
from nodesmith.api.karpenter import READY
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.nodes.health import repair_blocker
from nodesmith.planning.rules.drain import keeps_its_name

GOES_AFTER = timedelta(hours=1)


def is_not_ready(node: NodeState) -> bool:
    condition = node.node.status.condition(READY) if node.node else None
    return condition is not None and condition.status != TRUE


class NotReadyNodes:
    """The answers for one plan. No clock runs from before `watching_since`."""

    def __init__(self, cluster: Cluster, watching_since: datetime | None = None) -> None:
        self._cluster, self._watching_since = cluster, watching_since
        self._too_many: dict[str, Reason | None] = {}

    def counts_until(self, node: NodeState) -> datetime:
        """Returns until when the node counts against every budget."""
        return self._since(node) + pool_settings(self._cluster.pools.get(node.pool_name)).drain_timeout

    def has_pods_down(self, node: NodeState) -> bool:
        """Whether some pod of its own has yet to run elsewhere."""
        pods = (state.pod for state in node.workloads)
        return any(
            not pod.deleting or keeps_its_name(pod) or (pod.controller and pod.controller.uid in self._waiting_owners)
            for pod in pods
        )

    def blockers(self, node: NodeState) -> Iterator[Reason]:
        """Yields why the node does not go yet. It may only be cut off, and come back with its pods and its disks."""
        if self._cluster.now < (due := self._since(node) + GOES_AFTER):
            wait = format_duration(GOES_AFTER)
            message = f"it is not Ready, and is given {wait} from {format_time(self._since(node))} to recover"
            yield Reason("NotReady", message, f"node/{node.name}", due, "delete its NodeClaim to remove it now")
        for state in (*node.pods.values(), *self._waiting_for_local_volumes):
            if state.volumes.local and all(own.passes(node.shape.labels) for own in state.volumes.filters):
                message = f"it is not Ready, but has a local volume of pod {state.pod.key}, which would be lost with it"
                yield Reason("LocalVolume", message, f"pod/{state.pod.key}", fix="delete its NodeClaim to remove it")
        if too_many := self._too_many_like(node):
            yield too_many

    def _since(self, node: NodeState) -> datetime:
        assert node.node is not None
        condition, created = node.node.status.condition(READY), node.node.metadata.creation_timestamp
        since = (condition and condition.last_transition_time) or created or self._cluster.now
        return max(since, self._watching_since or since)

    def _too_many_like(self, node: NodeState) -> Reason | None:
        if node.claim and node.pool_name not in self._too_many:
            fleet = ((own.claim, own.node) for own in self._cluster.nodes.values() if own.claim and own.node)
            cluster = self._cluster
            self._too_many[node.pool_name] = repair_blocker(cluster.repair_after, node.claim, fleet, None, cluster.now)
        return self._too_many.get(node.pool_name)

    @cached_property
    def _waiting_owners(self) -> set[str]:
        return {owner.uid for state in self._cluster.unbound if (owner := state.pod.controller)}

    @cached_property
    def _waiting_for_local_volumes(self) -> list[PodState]:
        return [state for state in self._cluster.unbound if state.volumes.local]
