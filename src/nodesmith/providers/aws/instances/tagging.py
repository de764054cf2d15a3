"""Gives an instance its node's name as a tag, once there is a node, and notes that on the claim as Karpenter does."""

import asyncio

from nodesmith.api.aws import ec2
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.providers.aws.classes.template import tag_list
from nodesmith.providers.aws.client.calls import AwsClient
from nodesmith.providers.aws.instances.instance import instance_id
from nodesmith.providers.aws.instances.inventory import InstanceInventory
from nodesmith.providers.aws.instances.ownership import OwnershipTags
from nodesmith.providers.host import Host
from nodesmith.providers.port import ProviderError

TAGGED = "karpenter.k8s.aws/tagged"
SECONDS_APART = 1  # names can wait, and the account's allowance of CreateTags is shared


class NameTagger:
    """The controller that gives instances their `Name` tag."""

    def __init__(self, aws: AwsClient, host: Host, inventory: InstanceInventory, ownership: OwnershipTags) -> None:
        self._aws, self._host, self._inventory, self._ownership = aws, host, inventory, ownership
        self._queue = host.controllers.queue("nodeclaim.tagging", self._name, 1)

    async def run(self) -> None:
        self._host.store.subscribe(NODE_CLAIM, self._notice)
        await self._queue.run()

    def _notice(self, _: NodeClaim | None, claim: NodeClaim | None) -> None:
        if claim and self._is_due(claim):
            self._queue.add(claim.name)

    def _is_due(self, claim: NodeClaim) -> bool:
        waiting = claim.status.node_name and TAGGED not in claim.metadata.annotations and not claim.deleting
        return bool(waiting) and self._host.class_kind.is_named_by(claim.class_ref)

    async def _name(self, claim_name: str) -> None:
        claim = self._host.store.get(NODE_CLAIM, claim_name)
        if claim is None or not self._is_due(claim):
            return
        instance = await self._inventory.look_up(instance_id(claim.status.provider_id))
        if instance is None:
            raise ProviderError(f"EC2 does not show {claim.status.provider_id} yet")
        wanted = {"Name": claim.status.node_name, ec2.CLAIM_TAG: claim.name, ec2.CLUSTER_TAG: self._ownership.cluster}
        missing = {key: value for key, value in wanted.items() if key not in instance.tags}
        if missing and self._ownership.may_own(instance.tags):
            await self._aws.call("ec2", "create_tags", Resources=[instance.id], Tags=tag_list(missing))
        done = {"metadata": {"uid": claim.metadata.uid, "annotations": {TAGGED: "true"}}}
        await self._host.api.patch(NODE_CLAIM, claim.name, done)
        await asyncio.sleep(SECONDS_APART)
