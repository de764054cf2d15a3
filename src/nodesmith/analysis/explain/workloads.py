"""Where a workload's pods run, what will happen to them, and which nodes its own rules keep."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from nodesmith.analysis.explain.pods import PodExplainer
from nodesmith.analysis.explain.result import NodeExplanation, PodExplanation, WorkloadExplanation
from nodesmith.analysis.plan.billing import dollars
from nodesmith.analysis.plan.concentration import workload_concentration
from nodesmith.analysis.plan.result import Round, Unschedulable
from nodesmith.analysis.workloads import pods_by_workload
from nodesmith.api.grouping import grouped
from nodesmith.api.reasons import Reason, is_users_rule, with_fix
from nodesmith.cluster.model import Cluster
from nodesmith.planning.costs import dominant_share
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.rules.eviction import covering


class WorkloadExplainer:
    """Explains one workload. It judges the pods as they are, and `item` is called once the round has been played."""

    def __init__(self, cluster: Cluster, observed: ObservedState, name: str) -> None:
        self._name, self._pods = name, sorted(pods_by_workload(cluster).get(name, ()), key=lambda pod: pod.key)
        keys, pdbs = [pod.key for pod in self._pods], cluster.pdbs_in(name.split("/")[1])
        self.hosts = {pod.spec.node_name for pod in self._pods}
        self._objects = {f"pod/{key}" for key in keys}
        self._objects |= {f"pdb/{pdb.key}" for pod in self._pods for pdb in covering(pod, pdbs)}
        # Replicas are alike, so it is enough to ask every node and pool about one that waits.
        asking = [pod.key for pod in self._pods if not pod.spec.node_name][:1]
        self._explainers = (
            PodExplainer(cluster, observed, asking, in_depth=True),
            PodExplainer(cluster, observed, [key for key in keys if key not in asking], in_depth=False),
        )
        self._concentration = list(workload_concentration(cluster, name, self._pods))
        self._cost = dollars(_share_of_price(cluster, key) for key in keys)

    def is_the_cause(self, why: Reason) -> bool:
        """Whether the reason names one of its pods, or a PDB over them."""
        return why.object in self._objects

    def item(
        self, now: Round, unschedulable: Sequence[Unschedulable], nodes: list[NodeExplanation]
    ) -> WorkloadExplanation:
        pods = [pod for explainer in self._explainers for pod in explainer.items(now, unschedulable)]
        ready = sum(pod.ready and not pod.deleting for pod in self._pods)
        own = ((pod.name, why) for pod in pods for why in pod.reasons if why.code != "Bound")
        reasons = [*_merged(own), *self._concentration]
        known = {why.code for why in reasons}
        for why in (why for node in nodes for why in node.reasons if self.is_the_cause(why)):
            if why.code not in known and (is_users_rule(why) or why.until):
                known.add(why.code)
                reasons.append(why)
        pods.sort(key=lambda pod: pod.name)
        detached = sum(bool(pod.detached_from) and not pod.deleting for pod in self._pods)
        ways = list(_merged((pod.name, pod.departure) for pod in pods if pod.departure))
        summary = _summary(pods, ready, detached, nodes)
        return WorkloadExplanation(self._name, summary, reasons, ready, self._cost, pods, nodes, ways)


def _share_of_price(cluster: Cluster, key: str) -> float:
    state = cluster.pods.all[key]
    if (node := cluster.nodes.get(state.pod.spec.node_name)) is None:
        return 0
    return (cluster.price_of(node) or 0) * dominant_share(dict(state.cls.needs.requests), node.shape.allocatable)


def _merged(found: Iterable[tuple[str, Reason]]) -> Iterator[Reason]:
    """Takes pods' keys with their reasons, and yields each reason once, with the number of pods that have it."""
    for alike in grouped(found, lambda pair: (pair[1].code, pair[1].message.replace(pair[0], ""))).values():
        (name, why), others = alike[0], len(alike) - 1
        who = f"pod {name}" + (f" and {others} more" if others else "")
        named = f"{why.message} (and {others} more)" if others else why.message
        yield with_fix(replace(why, message=named if name in why.message else f"{who}: {why.message}"))


def _summary(pods: Sequence[PodExplanation], ready: int, detached: int, nodes: Sequence[NodeExplanation]) -> str:
    if not pods:
        return "has no pod that runs or waits"
    going = {node.name for node in nodes if node.going}
    counts = {
        "Ready": ready,
        "detached": detached,
        "waiting for a node": sum(pod.node is None for pod in pods),
        "to be evicted now": sum(pod.node in going for pod in pods),
    }
    states = ", ".join(f"{count:,} {state}" for state, count in counts.items() if count or state == "Ready")
    return f"has {len(pods):,} pod{'s' * (len(pods) > 1)}: {states}"
