"""Whether an instance is no longer what its class would launch, and the hash annotations that show an edit."""

from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from nodesmith.api import keys
from nodesmith.api.annotations import Annotation
from nodesmith.api.aws import ec2
from nodesmith.api.aws.drift_hash import HASH_VERSION, class_hash
from nodesmith.api.karpenter import DRIFTED, READY, NodeClaim
from nodesmith.api.meta import Record
from nodesmith.api.reasons import Reason
from nodesmith.planning.nodes.drift import recorded_drift
from nodesmith.providers.aws.classes.discovered import DiscoveredResources, PlacementGroup
from nodesmith.providers.aws.classes.images import image_for
from nodesmith.providers.aws.instances import Ec2Instance

CLASS_DRIFT = "NodeClassDrift"
_UNREAD = object()


def class_drift(
    claim: NodeClaim,
    node_class: ec2.Ec2NodeClass,
    type_labels: Mapping[str, str] | None,
    instance: Ec2Instance | None,
    discovered: DiscoveredResources | None,
) -> Reason | None:
    """The first reason for drift that applies. What is unread so far neither starts a drift nor ends one.

    Otherwise each new leader would clear the condition for a moment, and so roll back the moves that are under way.
    """
    recorded = recorded_drift(claim)
    # When a reservation ends its instances run on as on-demand, which only a later look at them shows.
    since = discovered.reservations_changed_at if discovered else None
    recent = instance if instance and since and instance.seen_at >= since else None
    group = discovered.placement_group if discovered else None
    group_is_read = group is not None or not node_class.spec.placement_group_selector
    differences = {
        CLASS_DRIFT: _settings(claim, node_class),
        "AMIDrift": _image(claim, node_class, type_labels) if type_labels else _UNREAD,
        "SecurityGroupDrift": _security_groups(node_class, instance) if instance else _UNREAD,
        "SubnetDrift": _subnet(node_class, instance) if instance else _UNREAD,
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


def _security_groups(node_class: ec2.Ec2NodeClass, instance: Ec2Instance) -> str | None:
    had, wanted = sorted(instance.security_groups), sorted(g.id for g in node_class.status.security_groups)
    if not (had and wanted) or had == wanted:
        return None
    return f"now selects the security groups {', '.join(wanted)}, and the instance has {', '.join(had)}"


def _subnet(node_class: ec2.Ec2NodeClass, instance: Ec2Instance) -> str | None:
    wanted = [subnet.id for subnet in node_class.status.subnets]
    if not (instance.subnet_id and wanted) or instance.subnet_id in wanted:
        return None
    return f"no longer selects the instance's subnet, {instance.subnet_id}"


def _reservation(node_class: ec2.Ec2NodeClass, instance: Ec2Instance) -> str | None:
    wanted = [reservation.id for reservation in node_class.status.capacity_reservations]
    if not instance.reservation_id or instance.reservation_id in wanted:
        return None
    if node_class.spec.capacity_reservation_selector_terms and not wanted:
        return None
    return f"no longer selects the instance's capacity reservation, {instance.reservation_id}"


def _placement_group(claim: NodeClaim, group: PlacementGroup | None) -> str | None:
    had = claim.metadata.labels.get(ec2.PLACEMENT_GROUP_ID, "")
    if group is None:
        return f"no longer selects the instance's placement group, {had}" if had else None
    return None if had == group.id else f"selects the placement group {group.id}, and the instance is not in it"


class ClassHashRecord(Record, frozen=True):
    """An annotation on a class that tells a hash that we wrote from one that we found there."""

    version: Literal[1]
    stamp: str
    ours: str = ""
    theirs: str = ""
    """What Karpenter got for the spec that gave us `ours`, where the two disagreed."""

    @property
    def holding(self) -> bool:
        return self.stamp == self.theirs

    @property
    def annotations(self) -> dict[str, str]:
        return {ec2.CLASS_HASH: self.stamp, ec2.CLASS_HASH_VERSION: HASH_VERSION} | _RECORD.entry(self)


_RECORD = Annotation(keys.CLASS_HASH_RECORD, ClassHashRecord)


def hash_record(node_class: ec2.Ec2NodeClass, claims: Sequence[NodeClaim], ca_bundle: str) -> ClassHashRecord:
    """The hash record that a class should carry. Raises ValueError if the spec cannot be hashed.

    Where Karpenter hashed this very spec to another value, its value stays in force until the spec changes.
    Ours would replace every node for no reason that the user gave.
    """
    ours, found = class_hash(node_class.spec, ca_bundle), _stamp_of(node_class)
    last = _RECORD.read(node_class) or ClassHashRecord(1, "")
    foreign = found not in ("", ours, last.stamp)
    if foreign and not _edited_unseen(node_class) and any(_stamp_of(claim) == found for claim in claims):
        return ClassHashRecord(1, found, ours, found)
    if found == ours:
        return ClassHashRecord(1, ours) if last.ours == ours else msgspec.structs.replace(last, stamp=ours)
    return msgspec.structs.replace(last, stamp=last.theirs if ours == last.ours else ours)


def restamped(claim: NodeClaim, stamp: str) -> dict[str, str]:
    """The annotations that move a claim to our hash version. It counts as current unless known to be drifted."""
    if claim.metadata.annotations.get(ec2.CLASS_HASH_VERSION) == HASH_VERSION:
        return {}
    return {ec2.CLASS_HASH_VERSION: HASH_VERSION} | ({} if claim.status.condition(DRIFTED) else {ec2.CLASS_HASH: stamp})


def _stamp_of(obj: ec2.Ec2NodeClass | NodeClaim) -> str:
    annotations = obj.metadata.annotations
    return annotations.get(ec2.CLASS_HASH, "") if annotations.get(ec2.CLASS_HASH_VERSION) == HASH_VERSION else ""


def _edited_unseen(node_class: ec2.Ec2NodeClass) -> bool:
    """Whether the spec has changed since a controller last looked at it."""
    ready = node_class.status.condition(READY)
    return ready is not None and 0 < ready.observed_generation < node_class.metadata.generation
