"""What a provider sells."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.quantity import Resources, parse_resources
from nodesmith.api.selectors import Requirement, satisfied

_MARKET_KEYS = (keys.ZONE, keys.CAPACITY_TYPE)


class OfferingKey(NamedTuple):
    instance_type: str
    zone: str
    capacity_type: str

    @classmethod
    def of(cls, labels: Mapping[str, str]) -> "OfferingKey":
        return cls(labels.get(keys.INSTANCE_TYPE, ""), labels.get(keys.ZONE, ""), labels.get(keys.CAPACITY_TYPE, ""))


@dataclass(frozen=True)
class Offering:
    zone: str
    capacity_type: str
    price: float
    """Dollars an hour."""
    available: bool = True
    labels: Mapping[str, str] = field(default_factory=dict)
    """Any labels beyond the zone and capacity type that differ between one type's offerings."""
    guessed: bool = False
    """The price is only an upper bound. It will do for buying, but nothing can be said to save against it."""
    shifted: bool = False
    """Its zone is impaired. Nodes there could be drained but not terminated, so no move takes them."""
    reservation_size: int | None = None
    """The most nodes that the cluster can have of this type, zone and capacity type, counting those that it has."""
    list_price: float | None = None
    """The provider's own price, if a NodeOverlay has replaced it."""


@dataclass(frozen=True, eq=False)
class InstanceType:
    name: str
    labels: Mapping[str, str]
    """The labels that all its nodes get, such as the architecture and operating system."""
    capacity: Resources
    allocatable: Resources
    offerings: tuple[Offering, ...]
    overlaid: bool = False
    """Whether a NodeOverlay has added to its capacity."""
    attach_limits: Mapping[str, int] = field(default_factory=dict)
    """By CSI driver, how many volumes its nodes are expected to attach."""

    def node_labels(self, offering: Offering) -> dict[str, str]:
        return {
            **self.labels,
            **offering.labels,
            keys.INSTANCE_TYPE: self.name,
            keys.ZONE: offering.zone,
            keys.CAPACITY_TYPE: offering.capacity_type,
        }

    def label(self, offering: Offering | None, key: str) -> str | None:
        """One of `node_labels`. Without an offering, as far as the type alone decides it."""
        if key == keys.INSTANCE_TYPE:
            return self.name
        if offering is None:
            return self.labels.get(key)
        if key in (keys.ZONE, keys.CAPACITY_TYPE):
            return offering.zone if key == keys.ZONE else offering.capacity_type
        return offering.labels.get(key, self.labels.get(key))

    def key(self, offering: Offering) -> OfferingKey:
        return OfferingKey(self.name, offering.zone, offering.capacity_type)


def canonical(requirements: Iterable[Requirement]) -> tuple[Requirement, ...]:
    """The requirements with deprecated label keys replaced by their stable ones."""
    return tuple(
        Requirement(keys.LABEL_ALIASES.get(r.key, r.key), r.operator, r.values, r.min_values) for r in requirements
    )


def offerings_for(claim: NodeClaim, types: Iterable[InstanceType]) -> list[tuple[InstanceType, Offering]]:
    """The offerings that would satisfy the claim, available or not, cheapest first."""
    return sorted(_compatible(claim, types), key=lambda pair: pair[1].price)


@lru_cache(maxsize=32)
def _label_keys(types: tuple[InstanceType, ...]) -> frozenset[str]:
    by_offering = (offering.labels for type_ in types for offering in type_.offerings if offering.labels)
    return keys.WELL_KNOWN_LABELS.union(*(type_.labels for type_ in types), *by_offering) - {keys.NODE_POOL}


def _compatible(claim: NodeClaim, types: Iterable[InstanceType]) -> Iterator[tuple[InstanceType, Offering]]:
    requirements = canonical(claim.spec.requirements)
    on_name = [r for r in requirements if r.key == keys.INSTANCE_TYPE]
    on_market = [r for r in requirements if r.key in _MARKET_KEYS]
    requests = parse_resources(claim.spec.resources.requests)
    types = tuple(types)
    sold = _label_keys(types)
    # Other keys are the user's own: the claim's labels answer for those, whatever is launched.
    on_labels = [r for r in requirements if r.key in sold and r.key not in (keys.INSTANCE_TYPE, *_MARKET_KEYS)]
    asked = {r.key for r in on_labels}

    @cache
    def is_open(*market: str) -> bool:
        return satisfied(on_market, dict(zip(_MARKET_KEYS, market, strict=True)))

    for r in on_name:
        admits = frozenset(r.values).__contains__ if r.operator == "In" else r.admits  # claims list dozens of names
        types = tuple(type_ for type_ in types if admits(type_.name))
    for type_ in types:
        if any(amount > type_.allocatable.get(name, 0) for name, amount in requests.items()):
            continue
        labels = {**claim.metadata.labels, **type_.labels}
        by_type = satisfied(on_labels, labels)
        for offering in type_.offerings:
            fits = by_type if asked.isdisjoint(offering.labels) else satisfied(on_labels, {**labels, **offering.labels})
            if fits and is_open(offering.zone, offering.capacity_type):
                yield type_, offering


def full_reservations(types: Iterable[InstanceType], running: Iterable[OfferingKey]) -> set[OfferingKey]:
    used = Counter(running)
    sizes = (
        (type_.key(o), o.reservation_size) for type_ in types for o in type_.offerings if o.reservation_size is not None
    )
    return {key for key, size in sizes if used[key] >= size}
