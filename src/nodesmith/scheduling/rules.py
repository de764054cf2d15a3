"""May this pod go on that node? None means yes, and a reason means no."""

from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.scheduling.neighbour_rules import Reach, neighbour_refusal
from nodesmith.scheduling.node_rules import attach_refusal, fixed_refusal, port_refusal, resource_refusal


def refusal(cluster: Cluster, pod: PodState, node: NodeState) -> Reason | None:
    """kube-scheduler's verdict."""
    needs = pod.cls.needs
    return (
        refusal_everywhere(cluster, pod)
        or fixed_refusal(needs, needs.required, node.shape)
        or resource_refusal(needs, node)
        or company_refusal(cluster, pod, needs.required, node)
    )


def refusal_everywhere(cluster: Cluster, pod: PodState) -> Reason | None:
    """A refusal that no node would lift."""
    for claim in pod.volumes.exclusive_claims:
        for other in cluster.pods.by_claim.get(claim, {}).values():
            if other is not pod and other.pod.spec.node_name in cluster.nodes:
                message = f"PersistentVolumeClaim {claim} is ReadWriteOncePod, and pod {other.pod.key} has it"
                return Reason("VolumeInUse", message, f"pod/{other.pod.key}")
    return pod.volumes.problem


def company_refusal(
    cluster: Cluster, pod: PodState, constraints: Constraints, node: NodeState, reach: Reach | None = None
) -> Reason | None:
    """A refusal for the sake of other pods, for anything but the resources that they take."""
    return (
        port_refusal(pod.cls.needs, node)
        or attach_refusal(pod.volumes.attachments, node)
        or neighbour_refusal(cluster.topology, pod.cls, constraints, node.shape.labels, reach)
    )
