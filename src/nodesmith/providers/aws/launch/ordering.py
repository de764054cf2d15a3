"""From a claim's options to an order, with a launch template for each sort of machine among them."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.api.core.quantity import PODS
from nodesmith.api.karpenter import NodeClaim
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.classes import template
from nodesmith.providers.aws.classes.images import image_for
from nodesmith.providers.aws.classes.keeper import NodeClasses
from nodesmith.providers.aws.instances.ownership import CLAIM_UID_TAG, CLASS_HASH_TAG, Ownership
from nodesmith.providers.aws.launch.choice import Option
from nodesmith.providers.aws.launch.fleet import Line, Order
from nodesmith.providers.aws.launch.templates import Templates
from nodesmith.providers.port import ProviderError

MOST_TEMPLATES = 50  # CreateFleet's limit


class _Sort(NamedTuple):
    image_id: str
    max_pods: int
    efa_interfaces: int


def gets_efa(claim: NodeClaim, node_class: Ec2NodeClass) -> bool:
    return labels.EFA in claim.spec.resources.requests or bool(node_class.spec.network_interfaces)


class Ordering:
    def __init__(self, classes: NodeClasses, templates: Templates, ownership: Ownership) -> None:
        self._classes, self._templates, self._ownership = classes, templates, ownership

    async def order(
        self, claim: NodeClaim, node_class: Ec2NodeClass, options: Sequence[Option], subnets: Mapping[str, str]
    ) -> Order:
        """`subnets` are IDs by zone."""
        tags = self._ownership.tags(node_class, claim.pool_name)
        sorts = [_sort_of(claim, node_class, option) for option in options]
        distinct = list(dict.fromkeys(sorts))[:MOST_TEMPLATES]
        data = [
            self._classes.template_data(node_class, claim, _machine(node_class, options[0], s, tags)) for s in distinct
        ]
        names = dict(zip(distinct, await asyncio.gather(*(self._templates.ensure(d, tags) for d in data)), strict=True))
        lines = [
            Line(option, subnets[option.offering.zone], sort.image_id, names[sort])
            for option, sort in zip(options, sorts, strict=True)
            if sort in names
        ]
        # These are not on the templates, which claims share.
        own = {ec2.CLAIM_TAG: claim.name, CLAIM_UID_TAG: claim.metadata.uid}
        if class_hash := self._classes.claim_annotations(node_class).get(ec2.CLASS_HASH):
            own[CLASS_HASH_TAG] = class_hash
        return Order(node_class, lines, tags | own)


def _sort_of(claim: NodeClaim, node_class: Ec2NodeClass, option: Option) -> _Sort:
    if (image := image_for(node_class, option.type.labels)) is None:
        raise ProviderError(f"EC2NodeClass {node_class.name} has no image for {option.type.name}")
    capacity = option.type.capacity
    return _Sort(image.id, capacity[PODS], capacity.get(labels.EFA, 0) if gets_efa(claim, node_class) else 0)


def _machine(node_class: Ec2NodeClass, option: Option, sort: _Sort, tags: Mapping[str, str]) -> template.Machine:
    reservations = {reservation.id: reservation for reservation in node_class.status.capacity_reservations}
    return template.Machine(
        image_id=sort.image_id,
        max_pods=sort.max_pods,
        capacity_type=option.offering.capacity_type,
        tags=tags,
        efa_interfaces=sort.efa_interfaces,
        tenancy=option.label(labels.TENANCY),
        reservation=reservations.get(option.reservation_id),
        partition=int(option.label(labels.PARTITION) or 0),
    )
