"""What a later file or a variant changes. It is applied once the first nodes and pods stand, as to a real cluster."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from nodesmith.api import kinds
from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.inputs.items import InputObject, of_kind, ready_class

_OF_PODS: tuple[Kind[Object], ...] = (*kinds.AUTOSCALERS, kinds.LIMIT_RANGE)
_EDITABLE = (kinds.NODE_POOL, kinds.DEPLOYMENT, kinds.STATEFUL_SET, kinds.REPLICA_SET, *_OF_PODS)


class Versions(NamedTuple):
    """An input's objects, as those that its first nodes and pods came from, and those that are applied over them."""

    first: list[InputObject]
    later: list[InputObject]

    def class_edits(self) -> Iterator[tuple[str, NodeClass, NodeClass]]:
        """Yields the name, first version and last version of each node class that is overridden."""
        last = {item.key: item.view for item in self.later if isinstance(item.view, NodeClass)}
        for item in self.first:
            if isinstance(item.view, NodeClass) and item.key in last:
                yield item.key, item.view, last[item.key]


def versions_of(items: Sequence[InputObject], variant: Collection[str]) -> Versions:
    """`variant` are the names of the variant's files, whose new autoscalers and LimitRanges come later too."""
    versions, seen = Versions([], []), set()
    for item in items:
        is_editable = item.kind in _EDITABLE or isinstance(item.view, NodeClass)
        is_added = item.kind in _OF_PODS and item.manifest.file in variant
        is_later = is_added or (is_editable and (item.kind, item.key) in seen)
        (versions.later if is_later else versions.first).append(item)
        seen.add((item.kind, item.key))
    return versions


def classes_assumed_without(
    variant: Collection[str], items: Sequence[InputObject], class_kind: Kind[NodeClass]
) -> Iterator[InputObject]:
    """Yields the node classes that the run without the variant assumes, and that its nodes therefore start with."""
    base = [item for item in items if item.manifest.file not in variant]
    if variant and not any(of_kind(base, class_kind)):
        pools = {pool.class_ref.name: item for item, pool in of_kind(base, kinds.NODE_POOL)}
        for name, item in pools.items() if any(of_kind(items, class_kind)) else ():
            yield ready_class(item.derived(class_kind, {"metadata": {"name": name}}))
