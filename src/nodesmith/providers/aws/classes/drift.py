"""Whether an instance is no longer what its class would launch. What was not found is no drift."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

from nodesmith.api.aws import ec2
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.reasons import Reason
from nodesmith.planning.nodes.drift import recorded_drift
from nodesmith.providers.aws.classes.discovered import DiscoveredResources, PlacementGroup
from nodesmith.providers.aws.classes.images import image_for

CLASS_DRIFT = "NodeClassDrift"
_UNREAD = object()


@dataclass(frozen=True)
class ObservedInstance:
    """An instance as EC2 described it at one time."""

    subnet_id: str
    security_group_ids: Collection[str]
    reservation_id: str
    seen_at: datetime


def class_drift(
    claim: NodeClaim,
    node_class: ec2.Ec2NodeClass,
    type_labels: Mapping[str, str] | None,
    observed: ObservedInstance | None,
    discovered: DiscoveredResources | None,
) -> Reason | None:
    """The first reason that applies. What has not been read so far neither starts a drift nor ends one.

    Otherwise each new leader would clear the condition for a moment, and so roll back the moves that are under way.
    """
    recorded = recorded_drift(claim)
    # When a reservation ends its instances run on as on-demand, which only a later look at them shows.
    since = discovered.reservations_changed_at if discovered else None
    recent = observed if observed and since and observed.seen_at >= since else None
    group = discovered.placement_group if discovered else None
    group_is_read = group is not None or not node_class.spec.placement_group_selector
    differences = {
        CLASS_DRIFT: _settings(claim, node_class),
        "AMIDrift": _image(claim, node_class, type_labels) if type_labels else _UNREAD,
        "SecurityGroupDrift": _security_groups(node_class, observed) if observed else _UNREAD,
        "SubnetDrift": _subnet(node_class, observed) if observed else _UNREAD,
        "CapacityReservationDrift": _reservation(node_class, recent) if recent else _UNREAD,
        "PlacementGroupDrift": _placement_group(claim, group) if group_is_read else _UNREAD,
    }
    for code, difference in differences.items():
        if isinstance(difference, str):
            return Reason(code, f"EC2NodeClass {node_class.name} {difference}", f"ec2nodeclass/{node_class.name}")
        if difference is _UNREAD and recorded and recorded.code == code:
            return recorded
    return None


def _settings(claim: NodeClaim, node_class: ec2.Ec2NodeClass) -> str | None:
    had, wanted = claim.metadata.annotations, node_class.metadata.annotations
    if not all(key in stamp for stamp in (had, wanted) for key in (ec2.CLASS_HASH, ec2.CLASS_HASH_VERSION)):
        return None
    if had[ec2.CLASS_HASH_VERSION] == wanted[ec2.CLASS_HASH_VERSION]:
        changed = had[ec2.CLASS_HASH] != wanted[ec2.CLASS_HASH]
    else:  # in the middle of restamping, only the condition keeps a drift from being forgiven
        changed = (recorded := recorded_drift(claim)) is not None and recorded.code == CLASS_DRIFT
    return "has been edited since the launch, or the cluster's CA has changed" if changed else None


def _image(claim: NodeClaim, node_class: ec2.Ec2NodeClass, type_labels: Mapping[str, str]) -> str | None:
    running, wanted = claim.status.image_id, image_for(node_class, type_labels)
    if not (running and node_class.status.amis) or (wanted and wanted.id == running):
        return None
    return f"now selects {wanted.id if wanted else 'no image'} for this instance type, and it runs {running}"


def _security_groups(node_class: ec2.Ec2NodeClass, observed: ObservedInstance) -> str | None:
    had, wanted = sorted(set(observed.security_group_ids)), sorted(g.id for g in node_class.status.security_groups)
    if not (had and wanted) or had == wanted:
        return None
    return f"now selects the security groups {', '.join(wanted)}, and the instance has {', '.join(had)}"


def _subnet(node_class: ec2.Ec2NodeClass, observed: ObservedInstance) -> str | None:
    wanted = [subnet.id for subnet in node_class.status.subnets]
    if not (observed.subnet_id and wanted) or observed.subnet_id in wanted:
        return None
    return f"no longer selects the instance's subnet, {observed.subnet_id}"


def _reservation(node_class: ec2.Ec2NodeClass, observed: ObservedInstance) -> str | None:
    wanted = [reservation.id for reservation in node_class.status.capacity_reservations]
    if not observed.reservation_id or observed.reservation_id in wanted:
        return None
    if node_class.spec.capacity_reservation_selector_terms and not wanted:
        return None
    return f"no longer selects the instance's capacity reservation, {observed.reservation_id}"


def _placement_group(claim: NodeClaim, group: PlacementGroup | None) -> str | None:
    had = claim.metadata.labels.get(ec2.PLACEMENT_GROUP_ID, "")
    if group is None:
        return f"no longer selects the instance's placement group, {had}" if had else None
    return None if had == group.id else f"selects the placement group {group.id}, and the instance is not in it"
