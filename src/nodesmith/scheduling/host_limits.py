"""How many pods of a class one host may hold, whatever its size. The packer and the drain proof both go by this."""

import math
from collections.abc import Iterator

from nodesmith.cluster.needs import Constraints, DomainCountQuery
from nodesmith.cluster.state import PodClass


def one_per_host(cls: PodClass, constraints: Constraints) -> bool:
    """Whether a host port, or an anti-affinity to themselves, gives each of these pods a host of its own."""
    return bool(cls.needs.ports) or any(q.per_host and q in cls.counted_by for q in constraints.anti_affinity)


def most_per_host(cls: PodClass, constraints: Constraints) -> float:
    """How many of these pods a host may hold while some other host has none. Infinity if no rule limits them."""
    skews = (s.max_skew for s in constraints.spreads if s.query.per_host and s.query in cls.counted_by)
    return 1.0 if one_per_host(cls, constraints) else float(min(skews, default=math.inf))


def conflict_on_host(one: PodClass, other: PodClass) -> bool:
    """Whether an anti-affinity or a host port keeps pods of the two classes from sharing a host."""
    ports = (port.clashes_with(theirs) for port in one.needs.ports for theirs in other.needs.ports)
    return any(query.per_host for query in repelling(one, other)) or any(ports)


def repelling(one: PodClass, other: PodClass) -> Iterator[DomainCountQuery]:
    """The required anti-affinities that keep the two apart, whichever of them states each."""
    for holder, target in ((one, other), (other, one)):
        yield from (query for query in holder.needs.required.anti_affinity if query in target.counted_by)
