"""Edits to a node class's selectors, whose effect only the cloud can tell."""

import hashlib
from collections.abc import Iterator

import msgspec

from nodesmith.analysis.plan.billing import dollars
from nodesmith.api import keys
from nodesmith.api.karpenter import NodeClass
from nodesmith.inputs.model import LoadedCluster
from nodesmith.inputs.snapshots import SPEC_HASH
from nodesmith.planning.nodes.drift import recorded_drift
from nodesmith.providers.offline import OfflineProvider

SELECTOR_HASHES = f"{keys.OWN_PREFIX}selector-hashes"
"""In a snapshot, it stands for the selectors that are left out."""


def selector_hashes(node_class: NodeClass, provider: OfflineProvider) -> str:
    """Returns a hash for each selector field, with commas. It is empty for a class from a snapshot that has none."""
    if SPEC_HASH in (annotations := node_class.metadata.annotations):
        return annotations.get(SELECTOR_HASHES, "")
    spec = msgspec.json.decode(msgspec.json.encode(node_class)).get("spec", {})
    fields = (
        sorted(msgspec.json.encode(term, order="sorted") for term in spec.get(name, ()))
        for name in provider.selector_fields
    )
    return ",".join(hashlib.sha256(b"".join(terms)).hexdigest()[:12] for terms in fields)


def selector_notices(source: LoadedCluster) -> Iterator[str]:
    provider = source.given.provider
    for name, old, new in source.given.class_edits():
        if not (provider.selector_fields and (change := _change(old, new, provider))):
            continue
        claims = ((node, node.claim) for node in source.cluster.nodes.values() if node.claim)
        nodes = [node for node, claim in claims if claim.class_ref.name == name and not recorded_drift(claim)]
        if nodes:
            cost = dollars(source.cluster.price_of(node) or 0 for node in nodes)
            yield (
                f"{source.class_kind.name} {name}: {change}, which may drift {len(nodes)} of its nodes, "
                f"at ${cost:,.4f} an hour. " + provider.selector_advice
            )


def _change(old: NodeClass, new: NodeClass, provider: OfflineProvider) -> str:
    before, after = selector_hashes(old, provider), selector_hashes(new, provider)
    if not (before and after):
        return "" if before == after else "a later file may change its selectors (the snapshot lacks them)"
    pairs = zip(provider.selector_fields, before.split(","), after.split(","), strict=False)
    changed = [f"spec.{name}" for name, was, now in pairs if was != now]
    return f"a later file changes {' and '.join(changed)}" if changed else ""
