"""The workloads that a node's drain would leave without a Ready replica."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, compress

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, until_pods_change
from nodesmith.planning.costs import workload_keys
from nodesmith.planning.rules.departures import serves
from nodesmith.planning.rules.eviction import EvictionVerdict
from nodesmith.planning.rules.successor_first import SuccessorFirstRules


class Downtime:
    """Finds each node's last Ready replicas, for the length of one plan. Any others move one after another."""

    def __init__(self, cluster: Cluster, rules: SuccessorFirstRules) -> None:
        self._cluster, self._rules = cluster, rules

    def last_replicas_on(self, node: NodeState) -> list[Pod]:
        ready = self._ready
        return [pod for workload, pod in zip(*_serving(node), strict=True) if ready[workload] == 1]

    def on(self, node: NodeState) -> list[tuple[Pod, str]]:
        """Returns the node's last Ready replicas that cannot have their successors first, each with why."""
        return [(verdict.pod, why) for verdict in self._verdicts(node) if (why := self._rules.obstacle(verdict))]

    def failures_on(self, node: NodeState) -> Iterator[Reason | None]:
        """Yields the node's pods whose successors are known not to become Ready in time."""
        if self._rules.failures:
            yield from map(self._rules.failure, self._verdicts(node))
            settings = pool_settings(self._cluster.pools.get(node.pool_name))
            one_of_each = dict(zip(workload_keys(node), node.workloads, strict=True))
            yield from (self._rules.slow_start(state.pod, settings) for state in one_of_each.values())

    def _verdicts(self, node: NodeState) -> Iterator[EvictionVerdict]:
        cluster = self._cluster
        settings = pool_settings(cluster.pools.get(node.pool_name))
        return (EvictionVerdict(pod, self._annotated, cluster.now, settings) for pod in self.last_replicas_on(node))

    @cached_property
    def _annotated(self) -> list[PodDisruptionBudget]:
        """The only PDBs that could be an obstacle by what they cover."""
        ours = {keys.SUCCESSOR_FIRST, keys.MOVED_BY_OPERATOR}
        return [pdb for pdb in self._cluster.all(kinds.PDB) if not ours.isdisjoint(pdb.metadata.annotations)]

    @cached_property
    def _ready(self) -> Counter[str]:
        return Counter(chain.from_iterable(_serving(node)[0] for node in self._cluster.nodes.values()))


@until_pods_change
def _serving(node: NodeState) -> tuple[list[str], list[Pod]]:
    serving = [serves(state.pod) for state in node.workloads]
    return list(compress(workload_keys(node), serving)), [state.pod for state in compress(node.workloads, serving)]
