"""Nodes that a plan is thinking of buying. One may still grow or shrink within its site."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.offerings import Floats, Mask
from nodesmith.cluster.state import NodeShape, NodeState, PodClass
from nodesmith.planning.launch.domains import zone_loads
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions, wide_keys


@dataclass(eq=False)
class NodeDraft:
    site: OfferingGroup
    position: int
    """The row of the site that it would be."""
    node: NodeState
    promises: dict[PodClass, Constraints] = field(default_factory=dict)
    """What each class asked for when it got its first place here. A fallback type must keep all of it."""
    reserved: Floats | float = 0
    """Of the limits, for the types that minValues makes it keep."""
    least_load: Floats | None = None
    """It keeps room for this much, whichever pods it has."""

    @property
    def price(self) -> float:
        return float(self.site.price[self.position])

    @property
    def load(self) -> Floats:
        node, site = self.node, self.site
        requested = [node.requested.get(r, 0) - site.overhead.get(r, 0) for r in site.requestable]
        volumes = [sum(attachment.driver == driver for attachment in node.attachments) for driver in site.drivers]
        load = np.array(requested + volumes, dtype=np.float64)
        return load if self.least_load is None else np.maximum(load, self.least_load)

    @property
    def pinned_keys(self) -> list[str]:
        return list(
            dict.fromkeys(key for cls, constraints in self.promises.items() for key in wide_keys(cls, [constraints]))
        )

    def note(self, asked: Mapping[PodClass, Constraints]) -> None:
        for cls in self.node.classes:
            if cls in asked:
                self.promises.setdefault(cls, asked[cls])


class NodeDrafts:
    """Keeps the model and the pools' limits in step with the drafts."""

    def __init__(self, store: LaunchOptions) -> None:
        self._store = store
        self._drafts: dict[NodeState, NodeDraft] = {}
        self._opened = 0

    def __iter__(self) -> Iterator[NodeDraft]:
        return iter(list(self._drafts.values()))

    @cached_property
    def zone_loads(self) -> defaultdict[str, Counter[str]]:
        """Each draft is added as it becomes a launch."""
        return zone_loads(self._store.cluster)

    def open(self, site: OfferingGroup, position: int) -> NodeDraft:
        self._opened += 1
        cluster, node = (
            self._store.cluster,
            site.stand_in(f"(new node {len(self._store.cluster.nodes)}.{self._opened})"),
        )
        draft = self._drafts[node] = NodeDraft(site, position, node)
        node.shape = self._shape(draft)
        cluster.add_node(node)
        site.add_daemons(cluster, node)
        self._store.limits.left -= self.draw(draft)
        return draft

    def discard(self, draft: NodeDraft) -> None:
        del self._drafts[draft.node]
        self._store.cluster.remove_node(draft.node)
        self._store.limits.left += self.draw(draft)

    def resize(self, draft: NodeDraft, position: int) -> None:
        self._store.limits.left += self.draw(draft)
        draft.position = position
        self._store.limits.left -= self.draw(draft)
        draft.node.shape = self._shape(draft)

    def shrink(self, draft: NodeDraft) -> None:
        """To the cheapest row that holds its load."""
        self.resize(draft, int(self.could_become(draft, draft.site, draft.load).argmax()))

    def saved(self) -> Callable[[], None]:
        """Returns what takes the drafts and the limits back to how they are now. A trial does that for the model."""
        left = self._store.limits.left.copy()
        copies = [(replace(draft, promises=dict(draft.promises)), draft.node.shape) for draft in self]

        def restore() -> None:
            self._store.limits.left, self._drafts = left, {draft.node: draft for draft, _ in copies}
            for draft, shape in copies:
                draft.node.shape = shape

        return restore

    def draw(self, draft: NodeDraft) -> Floats:
        return np.asarray(np.maximum(self._store.limits.draw(draft.site)[draft.position], draft.reserved))

    def reserve_for_min_values(self, draft: NodeDraft) -> None:
        store, before = self._store, self.draw(draft)
        if draft.site.shelf.min_values and store.limits.apply_to(draft.site):
            draft.reserved = store.reserve(store.alternatives(draft.site, draft.promises), draft.load, before)
            store.limits.left -= self.draw(draft) - before

    def could_become(self, draft: NodeDraft, site: OfferingGroup, load: Floats) -> Mask:
        """The site's rows that would hold this load and can be had in the draft's stead."""
        rows, limits = site.holding(load) & site.available, self._store.limits
        if limits.left.size:
            rows &= limits.affordable(site, self.draw(draft))
        return rows

    def _shape(self, draft: NodeDraft) -> NodeShape:
        site = draft.site
        room = map(int, site.room[draft.position].tolist())
        size = {resource: next(room) + site.overhead.get(resource, 0) for resource in site.requestable}
        limits = dict(zip(site.drivers, room, strict=True))
        return replace(draft.node.shape, allocatable=size, attach_limits=limits, starting=True)
