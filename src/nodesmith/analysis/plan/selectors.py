"""Edits to an EC2NodeClass's selectors, whose effect only AWS can tell."""

import hashlib
from collections.abc import Iterator

import msgspec

from nodesmith.analysis.plan.billing import dollars
from nodesmith.api import keys
from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.inputs.model import LoadedCluster
from nodesmith.inputs.snapshots import SPEC_HASH
from nodesmith.planning.nodes.drift import recorded_drift

SELECTOR_HASHES = f"{keys.OWN_PREFIX}selector-hashes"
"""In a snapshot, it stands for the selectors that are left out."""
_FIELDS = ("amiSelectorTerms", "subnetSelectorTerms", "securityGroupSelectorTerms", "capacityReservationSelectorTerms")


def selector_hashes(node_class: Ec2NodeClass) -> str:
    """One for each field, with commas. Empty for a class from a snapshot that has none."""
    annotations, spec = node_class.metadata.annotations, node_class.spec
    if SPEC_HASH in annotations:
        return annotations.get(SELECTOR_HASHES, "")
    written = msgspec.json.decode(msgspec.json.encode(spec))
    fields = (sorted(msgspec.json.encode(term, order="sorted") for term in written.get(name, ())) for name in _FIELDS)
    return ",".join(hashlib.sha256(b"".join(terms)).hexdigest()[:12] for terms in fields)


def selector_notices(source: LoadedCluster) -> Iterator[str]:
    for (kind, name), original in source.contents.originals.items():
        old, new = original.view, source.contents.items[kind, name].view
        if not (isinstance(old, Ec2NodeClass) and isinstance(new, Ec2NodeClass) and (change := _change(old, new))):
            continue
        nodes = [
            node
            for node in source.cluster.nodes.values()
            if node.claim and node.claim.class_ref.name == name and not recorded_drift(node.claim)
        ]
        if nodes:
            cost = dollars(source.cluster.price_of(node) or 0 for node in nodes)
            yield (
                f"{kind.name} {name}: {change}, which may drift {len(nodes)} of its nodes, at ${cost:,.4f} an hour. "
                "Only AWS knows what selectors find, so this is not planned; "
                "to see all of them replaced, add any tag to spec.tags too"
            )


def _change(old: Ec2NodeClass, new: Ec2NodeClass) -> str:
    before, after = selector_hashes(old), selector_hashes(new)
    if not (before and after):
        return "" if before == after else "a later file may change its selectors (the snapshot lacks them)"
    pairs = zip(_FIELDS, before.split(","), after.split(","), strict=False)
    changed = [f"spec.{name}" for name, was, now in pairs if was != now]
    return f"a later file changes {' and '.join(changed)}" if changed else ""
