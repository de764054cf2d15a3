"""Which offering a launch takes."""

from collections.abc import Sequence, Set

from nodesmith.api.karpenter import NodeClaim
from nodesmith.cluster.catalogue import InstanceType, Offering, OfferingKey, offerings_for
from nodesmith.providers.port import InsufficientCapacity


def choose_offering(
    claim: NodeClaim, types: Sequence[InstanceType], avoid: Set[OfferingKey]
) -> tuple[InstanceType, Offering]:
    labels = claim.metadata.labels.items()
    allowed = [
        (type_, offering)
        for type_, offering in offerings_for(claim, types)
        if all(type_.label(offering, key) in (value, None) for key, value in labels)
    ]
    if not allowed:
        raise InsufficientCapacity("no instance type meets the claim's requirements, labels and requests")
    usable = [
        (type_, offering) for type_, offering in allowed if offering.available and type_.key(offering) not in avoid
    ]
    if not usable:
        refused = list(dict.fromkeys(type_.key(offering) for type_, offering in allowed))
        raise InsufficientCapacity("no offering that the claim allows has capacity", refused)
    return usable[0]
