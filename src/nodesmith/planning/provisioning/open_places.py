"""The places that kube-scheduler could give to pending pods at this moment, if our rules are the same as its own."""

from collections.abc import Iterable
from typing import NamedTuple

from nodesmith.api.core.pods import Pod
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import PodState
from nodesmith.planning.provisioning.pending_pods import ProvisioningPlan
from nodesmith.scheduling.rules import refusal


class OpenPlace(NamedTuple):
    pod: Pod
    node_name: str


def open_places(cluster: Cluster, plan: ProvisioningPlan) -> list[OpenPlace]:
    """Call it outside any trial, so that a place which waits for another pod to come or go is not open."""
    awaited = [*(launch.pods for launch in plan.launches), *(p for node, p in plan.held.items() if node.shape.starting)]
    # A gang, or a spread with minDomains, is refused as a whole until its last node is there.
    incomplete = {owner for pods in awaited for owner in _owners(pods)}
    return [
        OpenPlace(state.pod, node.name)
        for node, pods in plan.held.items()
        if not node.shape.starting
        for state in pods
        if state.pod.unschedulable and not state.volumes.selected_node  # or the condition is older than its choice
        if incomplete.isdisjoint(_owners([state])) and not refusal(cluster, state, node)
    ]


def _owners(pods: Iterable[PodState]) -> list[str]:
    return [owner.uid for state in pods if (owner := state.pod.controller)]
