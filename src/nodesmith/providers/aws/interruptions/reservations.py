"""What becomes of reserved nodes when their reservation ends."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.kube.port import NotFound
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.classes import selection
from nodesmith.providers.aws.client.calls import AwsClient
from nodesmith.providers.aws.instances.inventory import InstanceInventory
from nodesmith.providers.host import Host

_AS_ON_DEMAND = {keys.CAPACITY_TYPE: keys.ON_DEMAND, **dict.fromkeys(sorted(labels.OF_RESERVATIONS))}


async def follow_reservations(aws: AwsClient, host: Host, inventory: InstanceInventory) -> None:
    """Drains nodes whose capacity block is ending, and relabels as on-demand those whose reservation has ended."""
    claims = {
        id_: claim
        for id_, claim in inventory.claims().items()
        if claim.metadata.labels.get(keys.CAPACITY_TYPE) == keys.RESERVED and not claim.deleting
    }
    expiring = await _expiring_blocks(aws, claims.values(), host.clock.now())
    for claim in claims.values():
        if (reservation := claim.metadata.labels.get(ec2.RESERVATION_ID)) in expiring:
            why = f"capacity block {reservation} is about to end"
            await host.controllers.interrupt(claim, "capacity_block_expired", why)
    for id_, instance in (await inventory.describe(list(claims))).items():
        if instance.state == "running" and not instance.reservation_id:
            inventory.known[id_] = instance
            await _relabel(host, claims[id_])


async def _expiring_blocks(aws: AwsClient, claims: Iterable[NodeClaim], now: datetime) -> set[str]:
    """The IDs of the blocks that are about to end. EC2 is asked, since a class may no longer select one."""
    held = (claim.metadata.labels for claim in claims)
    ids = {each.get(ec2.RESERVATION_ID, "") for each in held if each.get(labels.RESERVATION_TYPE) != "default"}
    found = await selection.reservations(aws, [ec2.ReservationTerm(id=id_) for id_ in sorted(ids - {""})], now)
    return {reservation.id for reservation in found if reservation.state == "expiring"}


async def _relabel(host: Host, claim: NodeClaim) -> None:
    with suppress(NotFound):
        # The node first: the claim's label is what brings us back after a crash.
        for node in host.store.nodes_of(claim):
            await host.api.patch(NODE, node.name, {"metadata": {"uid": node.metadata.uid, "labels": _AS_ON_DEMAND}})
        await host.api.patch(NODE_CLAIM, claim.name, {"metadata": {"uid": claim.metadata.uid, "labels": _AS_ON_DEMAND}})
        host.log.info("a reserved node is now on-demand", NodeClaim={"name": claim.name})
