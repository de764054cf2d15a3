"""The work that removing some nodes would lose, given the nodes that are going already."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from nodesmith.api.core.pods import Pod
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, until_pods_change
from nodesmith.planning.rules.lost_work import drift_waits_until, job_key, losses, may_be_lost


class WorkAtRisk:
    """The pods that a move could lose. A Job's retries are shared by all moves, and the first to start has them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._going: Counter[str] | None = None

    def forget(self) -> None:
        """Call it when the plan has accepted a move."""
        self._going = None

    def lost_with(self, sources: Sequence[NodeState]) -> list[Reason]:
        """These hold the nodes against consolidation."""
        return [why for _, _, why in self._losses(sources)]

    def awaited_by_drift(self, sources: Sequence[NodeState]) -> list[Reason]:
        now = self._cluster.now
        ends = (
            (why, node.claim and drift_waits_until(node.claim, pod, now)) for node, pod, why in self._losses(sources)
        )
        return [replace(why, until=until) for why, until in ends if until]

    def keeps(self, node: NodeState) -> bool:
        """Whether drift waits for the node's work, whatever other moves do."""
        claim, now = node.claim, self._cluster.now
        return any(claim and drift_waits_until(claim, pod, now) for _, pod, _ in self._losses([node], alone=True))

    def _losses(self, sources: Sequence[NodeState], *, alone: bool = False) -> Iterator[tuple[NodeState, Pod, Reason]]:
        cluster = self._cluster
        if pods := [pod for node in sources for pod in at_risk_on(node)]:
            going = self._going_by_job() if not alone and any(map(job_key, pods)) else None
            for pod, why in losses(pods, cluster.jobs.get, going):
                node = cluster.nodes[pod.spec.node_name]
                if not pool_settings(cluster.pools.get(node.pool_name)).consolidate_bare_pods:
                    yield node, pod, why

    def _going_by_job(self) -> Counter[str]:
        """A pod that is stopping may be in its Job's status already, or not yet."""
        if self._going is None:
            cluster = self._cluster
            pods: Iterable[Pod] = (pod for n in cluster.nodes.values() if n.shape.leaving for pod in at_risk_on(n))
            self._going = Counter(map(job_key, (*pods, *(state.pod for state in cluster.pods.terminating.values()))))
        return self._going


@until_pods_change
def at_risk_on(node: NodeState) -> list[Pod]:
    """The node's pods that have no controller or run to completion, and are not stopping."""
    return [state.pod for state in node.workloads if may_be_lost(state.pod) and not state.cls.identity.terminating]
