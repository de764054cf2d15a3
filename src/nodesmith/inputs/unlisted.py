"""Adding what a dump's nodes run on to a catalogue that lacks it.

Left out, such a node would be free and would count as drifted. It gets an estimated price, and no more can be bought.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.quantity import CPU, MEMORY, Resources, parse_resources
from nodesmith.api.karpenter import NodeClaim
from nodesmith.cluster.catalogue import Extras, InstanceType, Offering, OfferingKey
from nodesmith.inputs.items import InputObject, Warn, of_kind

_SIZES_PER_E = 4  # sizes within about an eighth of each other count as alike


def with_unlisted(types: Sequence[InstanceType], items: Sequence[InputObject], warn: Warn) -> Sequence[InstanceType]:
    listed = {type_.key(offering) for type_ in types for offering in type_.offerings}
    sold = {key for type_ in types for key in type_.labels}
    by_name = {type_.name: type_ for type_ in types}
    prices: dict[tuple[str, str], float] = {}
    for holder in _holders(items):
        labels = holder.metadata.labels
        key = OfferingKey(*(labels.get(label, "") for label in (keys.INSTANCE_TYPE, keys.ZONE, keys.CAPACITY_TYPE)))
        if key in listed:
            continue
        listed.add(key)
        capacity = parse_resources(holder.status.capacity or holder.status.allocatable)
        if (sort := (key.instance_type, key.capacity_type)) not in prices:
            prices[sort], model = _estimate(key, capacity, types)
            warn(
                f"{holder.name} ({', '.join(filter(None, key)) or 'unlabelled'}) is not in the catalogue,"
                f" so it is priced like {model}, at ${prices[sort]:.4f} an hour"
            )
        facts = {name: value for name, value in labels.items() if name in sold}
        allocatable = parse_resources(holder.status.allocatable) or capacity
        type_ = by_name.get(key.instance_type) or InstanceType(key.instance_type, facts, capacity, allocatable, ())
        extras = next((offering.extras for other in types for offering in other.offerings), Extras())
        offering = Offering(key.zone, key.capacity_type, prices[sort], available=False, extras=extras)
        by_name[type_.name] = replace(type_, offerings=(*type_.offerings, offering))
    return tuple(by_name.values())


def _holders(items: Sequence[InputObject]) -> Iterator[Node | NodeClaim]:
    yield from (node for _, node in of_kind(items, kinds.NODE) if keys.NODE_POOL in node.metadata.labels)
    yield from (claim for _, claim in of_kind(items, kinds.NODE_CLAIM) if claim.status.provider_id)


def _estimate(key: OfferingKey, size: Resources, types: Sequence[InstanceType]) -> tuple[float, str]:
    """The price and name of the same type as sold elsewhere, or else of the middle one of those nearest in size."""

    def distance(type_: InstanceType) -> tuple[bool, bool, int]:
        ratios = (max(size.get(name, 0), 1) / type_.capacity[name] for name in (CPU, MEMORY))
        apart = round(_SIZES_PER_E * sum(abs(math.log(ratio)) for ratio in ratios))
        return type_.name != key.instance_type, _devices(type_.capacity) != _devices(size), apart

    def price(type_: InstanceType) -> float:
        alike = [offering.price for offering in type_.offerings if offering.capacity_type == key.capacity_type]
        return min(alike, default=max(offering.price for offering in type_.offerings))

    least = min(map(distance, types))
    nearest = sorted((price(type_), type_.name) for type_ in types if distance(type_) == least)
    return nearest[len(nearest) // 2]


def _devices(size: Resources) -> Resources:
    return {name: amount for name, amount in size.items() if amount and name.endswith(("/gpu", "/gaudi", "/neuron"))}
