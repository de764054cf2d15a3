"""Drafts: the new nodes of a plan that is still being made."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.offerings import Floats
from nodesmith.cluster.state import NodeShape, NodeState, PodClass
from nodesmith.planning.launch.offering_groups import OfferingGroup, zone_loads
from nodesmith.planning.launch.options import LaunchOptions


@dataclass(eq=False)
class NodeDraft:
    """A node that the plan may launch. It can still grow or shrink within its offering group."""

    offerings: OfferingGroup
    position: int
    """Which of the `offerings` it would be."""
    node: NodeState
    asked_for: dict[PodClass, Constraints] = field(default_factory=dict)
    """What each class asked for when it got its first place here. A fallback type must keep all of it."""
    reserved: Floats | float = 0
    """What it sets aside of the limits, for the types that minValues makes it keep."""
    least_load: Floats | None = None
    """It keeps room for this much, whichever pods it has."""

    @property
    def price(self) -> float:
        return float(self.offerings.price[self.position])

    @property
    def load(self) -> Floats:
        node, offerings = self.node, self.offerings
        requested = [node.requested.get(r, 0) - offerings.overhead.get(r, 0) for r in offerings.requestable]
        volumes = [sum(attachment.driver == driver for attachment in node.attachments) for driver in offerings.drivers]
        load = np.array(requested + volumes, dtype=np.float64)
        return load if self.least_load is None else np.maximum(load, self.least_load)

    def note(self, asked: Mapping[PodClass, Constraints]) -> None:
        """Records what the classes on this node asked for, unless that is already known."""
        for cls in self.node.classes:
            if cls in asked:
                self.asked_for.setdefault(cls, asked[cls])


class NodeDrafts:
    """The drafts of one plan, with which it keeps the model and the pools' limits in step."""

    def __init__(self, options: LaunchOptions, strict_min_values: bool = False) -> None:
        self._options, self.strict_min_values = options, strict_min_values
        self._drafts: dict[NodeState, NodeDraft] = {}
        self._opened = 0

    def __iter__(self) -> Iterator[NodeDraft]:
        return iter(list(self._drafts.values()))

    @cached_property
    def zone_loads(self) -> defaultdict[str, Counter[str]]:
        """The CPU of each pool in each zone. Each draft is added as it becomes a launch."""
        return zone_loads(self._options.cluster)

    def open(self, offerings: OfferingGroup, position: int) -> NodeDraft:
        self._opened += 1
        cluster = self._options.cluster
        node = offerings.stand_in(f"(new node {len(cluster.nodes)}.{self._opened})")
        draft = self._drafts[node] = NodeDraft(offerings, position, node)
        node.shape = self._shape(draft)
        cluster.add_node(node)
        offerings.add_daemons(cluster, node)
        self._options.limits.left -= self.draw(draft)
        return draft

    def discard(self, draft: NodeDraft) -> None:
        del self._drafts[draft.node]
        self._options.cluster.remove_node(draft.node)
        self._options.limits.left += self.draw(draft)

    def resize(self, draft: NodeDraft, position: int) -> None:
        self._options.limits.left += self.draw(draft)
        draft.position = position
        self._options.limits.left -= self.draw(draft)
        draft.node.shape = self._shape(draft)

    def shrink(self, draft: NodeDraft) -> None:
        """Resizes the draft to the cheapest offering that holds its load."""
        self.resize(draft, int(self._options.fitting(draft.offerings, draft.load, self.draw(draft)).argmax()))

    def saved(self) -> Callable[[], None]:
        """Returns what takes the drafts and the limits back to how they are now. A trial does that for the model."""
        left = self._options.limits.left.copy()
        copies = [(replace(draft, asked_for=dict(draft.asked_for)), draft.node.shape) for draft in self]

        def restore() -> None:
            self._options.limits.left, self._drafts = left, {draft.node: draft for draft, _ in copies}
            for draft, shape in copies:
                draft.node.shape = shape

        return restore

    def draw(self, draft: NodeDraft) -> Floats:
        return np.asarray(np.maximum(self._options.limits.draw(draft.offerings)[draft.position], draft.reserved))

    def must_keep_variety(self, offerings: OfferingGroup) -> bool:
        """Whether a node of these offerings may be launched only if its claim meets minValues."""
        return self.strict_min_values and bool(offerings.template.min_values)

    def reserve_for_min_values(self, draft: NodeDraft) -> None:
        """Sets aside enough of the limits for the draft's claim to list as many types as minValues asks for."""
        if self.must_keep_variety(draft.offerings) and self._options.limits.apply_to(draft.offerings):
            options, before = self._options, self.draw(draft)
            draft.reserved = options.reserve(options.alternatives(draft.offerings, draft.asked_for), draft.load, before)
            options.limits.left -= self.draw(draft) - before

    def _shape(self, draft: NodeDraft) -> NodeShape:
        offerings = draft.offerings
        room = map(int, offerings.room[draft.position].tolist())
        size = {resource: next(room) + offerings.overhead.get(resource, 0) for resource in offerings.requestable}
        limits = dict(zip(offerings.drivers, room, strict=True))
        return replace(draft.node.shape, allocatable=size, attach_limits=limits, starting=True)
