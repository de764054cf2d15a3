"""The catalogue: the instance types and offerings that a provider can launch."""

import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.core.quantity import CPU, EPHEMERAL_STORAGE, MEMORY, PODS, Resources, parse_resources
from nodesmith.api.core.selectors import Requirement, satisfied
from nodesmith.api.karpenter import NodeClaim

_OFFERING_KEYS = (keys.ZONE, keys.CAPACITY_TYPE)
# Other resources appear some time after a node joins, so their absence teaches nothing.
LEARNED = (CPU, MEMORY, EPHEMERAL_STORAGE, PODS)


class OfferingKey(NamedTuple):
    """What identifies an offering: its instance type, zone and capacity type."""

    instance_type: str
    zone: str
    capacity_type: str

    @classmethod
    def of(cls, labels: Mapping[str, str]) -> "OfferingKey":
        return cls(labels.get(keys.INSTANCE_TYPE, ""), labels.get(keys.ZONE, ""), labels.get(keys.CAPACITY_TYPE, ""))

    def within(self, scope: str) -> "OfferingKey":
        """The key under which it is refused for one part of its zone alone, such as a placement group."""
        return self._replace(zone=f"{self.zone} ({scope})")


class InstanceSurcharges(NamedTuple):
    """Dollars an hour for what the cloud bills with each instance."""

    disks: float = 0.0
    address: float = 0.0


@dataclass(frozen=True)
class Offering:
    """An instance type in one zone and capacity type, with its price."""

    zone: str
    capacity_type: str
    price: float
    """Dollars an hour for the instance alone."""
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
    extras: InstanceSurcharges = InstanceSurcharges()  # noqa: RUF009
    unpriced: bool = False
    """It is unavailable only for want of a price, which a NodeOverlay may give."""
    scopes: tuple[str, ...] = ()
    """The parts of its zone that it needs, each of which can run out while the others have capacity."""

    @property
    def cost(self) -> float:
        """Dollars an hour for a node: the instance and its extras."""
        return round(self.price + self.extras.disks + self.extras.address, 14)


@dataclass(frozen=True, eq=False)
class InstanceType:
    """A type of machine in a provider's catalogue, with its labels, size and offerings."""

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
    generation: int = 0
    """Of two types at one price, the one with the higher number is bought."""
    specialised: bool = False
    """It is slow to start or needs drivers, so it is bought only for pods that no other type will serve."""
    own_labels: frozenset[str] = frozenset()
    """Keys that the provider alone sets. Where it gives no value, a node has none, whatever its pool asks for."""
    nominal_memory: int = 0
    """If the memory in `capacity` is an estimate, the most that a node can turn out to have."""
    revision: str = ""
    """It changes with the image and the class's settings. What nodes have shown of their size then no longer holds."""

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

    def refusal_keys(self, offering: Offering) -> list[OfferingKey]:
        """The keys under which a failed launch rules the offering out."""
        key = self.key(offering)
        return [key, *map(key.within, offering.scopes)]


def canonical(requirements: Iterable[Requirement]) -> tuple[Requirement, ...]:
    """The requirements with deprecated label keys replaced by their stable ones."""
    stable = keys.LABEL_ALIASES.get
    return tuple(Requirement(stable(r.key, r.key), r.operator, r.values, r.min_values) for r in requirements)


def offerings_for(claim: NodeClaim, types: Iterable[InstanceType]) -> list[tuple[InstanceType, Offering]]:
    """The offerings that would satisfy the claim, available or not, cheapest first.

    At one price the newer type comes first, and then the zone that the claim's plan prefers.
    """
    meta = claim.metadata
    planned = meta.annotations.get(keys.ZONE_ORDER, "").split(",")

    @cache
    def rank(zone: str) -> int:
        # Without a plan the UID decides, which spreads launches and survives a restart.
        return planned.index(zone) if zone in planned else len(planned) + zlib.crc32((zone + meta.uid).encode()) % 997

    found = sorted(_compatible(claim, types), key=lambda pair: (pair[1].cost, -pair[0].generation, rank(pair[1].zone)))
    if keys.PRICE_OVERLAID in meta.annotations:
        return [(type_, replace(o, available=True) if o.unpriced else o) for type_, o in found]
    return found


def is_sized_by_its_plan(claim: NodeClaim) -> bool:
    """Whether a planner has listed the claim's types. It knew real nodes' sizes, where a catalogue has estimates."""
    listed = any(r.key == keys.INSTANCE_TYPE and r.operator == "In" for r in claim.spec.requirements)
    return listed and keys.POOL_HASH in claim.metadata.annotations


@lru_cache(maxsize=32)
def _label_keys(types: tuple[InstanceType, ...]) -> frozenset[str]:
    by_offering = (offering.labels for type_ in types for offering in type_.offerings if offering.labels)
    by_type = (*(type_.labels for type_ in types), *{type_.own_labels for type_ in types})
    return keys.WELL_KNOWN_LABELS.union(*by_type, *by_offering) - {keys.NODE_POOL}


def _compatible(claim: NodeClaim, types: Iterable[InstanceType]) -> Iterator[tuple[InstanceType, Offering]]:
    requirements = canonical(claim.spec.requirements)
    on_name = [r for r in requirements if r.key == keys.INSTANCE_TYPE]
    on_offering = [r for r in requirements if r.key in _OFFERING_KEYS]
    requests = parse_resources(claim.spec.resources.requests)
    if is_sized_by_its_plan(claim):
        requests = {resource: amount for resource, amount in requests.items() if resource not in LEARNED}
    types = tuple(types)
    provided = _label_keys(types)
    # Other keys are the user's own: the claim's labels answer for those, whatever is launched.
    on_labels = [r for r in requirements if r.key in provided and r.key not in (keys.INSTANCE_TYPE, *_OFFERING_KEYS)]
    asked = {r.key for r in on_labels}

    @cache
    def is_open(*values: str) -> bool:
        return satisfied(on_offering, dict(zip(_OFFERING_KEYS, values, strict=True)))

    for r in on_name:
        admits = frozenset(r.values).__contains__ if r.operator == "In" else r.admits  # claims list dozens of names
        types = tuple(type_ for type_ in types if admits(type_.name))
    for type_ in types:
        if any(amount > type_.allocatable.get(name, 0) for name, amount in requests.items()):
            continue
        labels = {k: v for k, v in claim.metadata.labels.items() if k not in type_.own_labels} | dict(type_.labels)
        by_type = satisfied(on_labels, labels)
        for offering in type_.offerings:
            fits = by_type if asked.isdisjoint(offering.labels) else satisfied(on_labels, {**labels, **offering.labels})
            if fits and is_open(offering.zone, offering.capacity_type):
                yield type_, offering


def full_reservations(types: Iterable[InstanceType], running: Iterable[OfferingKey]) -> set[OfferingKey]:
    used = Counter(running)
    sizes = ((t.key(o), size) for t in types for o in t.offerings if (size := o.reservation_size) is not None)
    return {key for key, size in sizes if used[key] >= size}
