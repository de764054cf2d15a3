"""The tags by which instances and launch templates are known to be this controller's.

Karpenter terminates whatever has its class tag and no claim that it manages. So a canary writes its own class tag
instead, and each controller leaves alone what has only the other's.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import CANARY_EC2_NODE_CLASS, Ec2NodeClass
from nodesmith.api.meta import Json
from nodesmith.providers.aws.client.calls import filters

CLAIM_UID_TAG = keys.OWN_PREFIX + "nodeclaim-uid"
CLASS_HASH_TAG = keys.OWN_PREFIX + "ec2nodeclass-hash"
_CANARY_KEY = keys.class_label(CANARY_EC2_NODE_CLASS.group, CANARY_EC2_NODE_CLASS.name)


@dataclass(frozen=True)
class OwnershipTags:
    """The tags that mark an EC2 resource as this controller's."""

    cluster: str
    class_key: str

    def tags(self, node_class: Ec2NodeClass, pool: str) -> dict[str, str]:
        return (
            (node_class.spec.tags or {}) | self._cluster_tags | {keys.NODE_POOL: pool, self.class_key: node_class.name}
        )

    @property
    def filters(self) -> list[Json]:
        """The filters that narrow a listing to ours. Only `owns` decides."""
        return filters({f"tag:{ec2.CLUSTER_TAG}": [self.cluster], "tag-key": [self.class_key]})

    def owns(self, tags: Mapping[str, str]) -> bool:
        """Whether the tags alone prove that a resource is ours."""
        return self._cluster_tags.items() <= tags.items() and self.class_key in tags and self.may_own(tags)

    def may_own(self, tags: Mapping[str, str]) -> bool:
        """Whether a resource is ours if a claim names it. Old releases of Karpenter wrote fewer tags."""
        class_key = next((key for key in (ec2.CLASS_KEY, _CANARY_KEY) if key in tags), self.class_key)
        in_cluster = tags.get(ec2.OWNER_TAG_PREFIX + self.cluster) == "owned"
        return in_cluster and keys.NODE_POOL in tags and class_key == self.class_key

    @property
    def _cluster_tags(self) -> dict[str, str]:
        return {ec2.OWNER_TAG_PREFIX + self.cluster: "owned", ec2.CLUSTER_TAG: self.cluster}


def tags_of(described: Json) -> dict[str, str]:
    return {tag["Key"]: tag.get("Value", "") for tag in described.get("Tags", ())}
