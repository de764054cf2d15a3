"""CustomResourceDefinitions that accept, refuse and default what Karpenter v1.14's do."""

from nodesmith.api import kinds
from nodesmith.api.aws.crd import ec2_node_class
from nodesmith.api.aws.ec2 import CANARY_EC2_NODE_CLASS, EC2_NODE_CLASS
from nodesmith.api.crds.definitions import kwok_node_class, node_claim, node_pool
from nodesmith.api.crds.gated import capacity_buffer, node_overlay
from nodesmith.api.meta import Json


def manifests(provider: str | None = None, *, canary: bool = False) -> list[Json]:
    """With the node class of this provider, or of all. A canary needs only its classes: the rest are Karpenter's."""
    classes = {
        "kwok": kwok_node_class(kinds.CANARY_KWOK_NODE_CLASS if canary else kinds.KWOK_NODE_CLASS),
        "aws": ec2_node_class(CANARY_EC2_NODE_CLASS if canary else EC2_NODE_CLASS),
    }
    chosen = [definition for name, definition in classes.items() if provider in (None, name)]
    return chosen if canary else [node_pool(), node_claim(), *chosen, node_overlay(), capacity_buffer()]
