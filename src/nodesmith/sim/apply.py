"""Applying the loader's objects to a simulated cluster."""

from collections.abc import Sequence

from nodesmith.api import kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import NodePool
from nodesmith.files.faults import fault_from
from nodesmith.inputs.claims import claim_of, marks_of_launch
from nodesmith.inputs.items import InputObject
from nodesmith.kube.port import Refused
from nodesmith.sim.apiserver.applying import in_order
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.observer import USER


def apply_items(cluster: SimCluster, items: Sequence[InputObject]) -> None:
    """Applies the objects. Raises InputError for one that the API server refuses."""
    manifests = {id(item.manifest.body): item.manifest for item in items}
    for body in in_order(tuple(item.manifest.body for item in items)):
        try:
            cluster.apply(body)
        except Refused as error:
            raise fault_from(manifests[id(body)], complaint(error)) from None


def complaint(error: Refused) -> str:
    """Returns the server's message, without its naming of the object."""
    return str(error).partition('" is invalid: ')[2] or str(error)


def give_claim(cluster: SimCluster, node: Node, pool: NodePool) -> None:
    """Leaves things as if the pool had launched the node."""
    body = claim_of(node, pool, cluster.clock.now())
    cluster.apply(body)
    claim = cluster.server.all(kinds.NODE_CLAIM)[body["metadata"]["name"]]
    cluster.server.patch(kinds.NODE, node.name, marks_of_launch(node, claim), USER)
