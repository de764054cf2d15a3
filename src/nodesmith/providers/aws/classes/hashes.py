"""The hash annotations that a class and its claims should carry."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from nodesmith.api import keys
from nodesmith.api.annotations import Annotation
from nodesmith.api.aws import ec2
from nodesmith.api.aws.drift_hash import HASH_VERSION, class_hash
from nodesmith.api.karpenter import DRIFTED, READY, NodeClaim
from nodesmith.api.meta import Record


class ClassHashRecord(Record, frozen=True):
    """Kept on the class, to tell a hash that we wrote from one that we found there."""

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
    """Raises ValueError if the spec cannot be hashed.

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
    """Hashes of two versions cannot be compared, so a claim counts as current unless it is known to be drifted."""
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
