"""CustomResourceDefinitions that accept, refuse and default what Karpenter v1.14's do."""

from nodesmith.api.crds.definitions import kwok_node_class, node_claim, node_pool
from nodesmith.api.meta import Json


def manifests() -> list[Json]:
    return [node_pool(), node_claim(), kwok_node_class()]
