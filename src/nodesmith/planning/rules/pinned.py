"""Pods that are tied to their node by name, and may not be per-node agents."""

from collections.abc import Iterator

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.pod_index import presumed_agents_key
from nodesmith.cluster.state import NodeState, until_pods_change
from nodesmith.planning.rules.lost_work import WORK_WOULD_BE_LOST


def pinned_holds(cluster: Cluster, node: NodeState) -> Iterator[Reason]:
    """Such a pod could not come back, so it holds its node. Agents are on many nodes."""
    pods = _presumed_agents(node)
    if not pods or pool_settings(cluster.pools.get(node.pool_name)).consolidate_bare_pods:
        return
    for pod in pods:
        siblings = cluster.pods.presumed_agents[presumed_agents_key(pod)].values()
        if all(state.pod.spec.node_name in ("", node.name) for state in siblings):
            message = f"pod {pod.key} is tied to node {node.name} by name, and could not come back on another"
            fix = f"if it is a per-node agent, annotate it {keys.SAFE_TO_EVICT}: true"
            yield Reason(WORK_WOULD_BE_LOST, message, f"pod/{pod.key}", fix=fix)


@until_pods_change
def _presumed_agents(node: NodeState) -> list[Pod]:
    pods = (state.pod for state in node.pods.values() if state.pod.is_presumed_agent and not state.pod.deleting)
    return [pod for pod in pods if pod.metadata.annotations.get(keys.SAFE_TO_EVICT) != "true"]
