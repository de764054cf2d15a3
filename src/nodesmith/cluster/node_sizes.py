"""What real nodes have shown of their types' sizes and volume attach limits, which a catalogue can only estimate."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.quantity import MEMORY, Resources
from nodesmith.api.core.storage import CsiNode
from nodesmith.api.karpenter import DRIFTED, NodeClaim
from nodesmith.cluster.catalogue import LEARNED, InstanceType


class SeenSize(NamedTuple):
    """What is known of one type's nodes in one class."""

    allocatable: Resources
    """The least allocatable of the nodes that are what the class would launch now."""
    memory: int = 0
    """The capacity, which belongs to the hardware, and so outlasts a change of the class."""

    def allocatable_of(self, type_: InstanceType) -> Resources:
        more = self.memory - type_.capacity[MEMORY] if type_.nominal_memory and self.memory else 0
        estimate = {MEMORY: max(0, type_.allocatable[MEMORY] + more)} if more else {}
        return type_.allocatable | estimate | self.allocatable

    def most_capacity_of(self, type_: InstanceType) -> Resources:
        """What a new node may come to count against its pool's limits."""
        memory = (self.memory or type_.nominal_memory) if type_.nominal_memory else 0
        return type_.capacity | {MEMORY: memory} if memory else type_.capacity


UNSEEN = SeenSize({})
_DRIFTS_OF_THE_POOL = ("NodePoolDrifted", "RequirementsDrifted", "Expired", "DaemonSetDrifted")


def is_typical(claim: NodeClaim) -> bool:
    """Whether its node's allocatable is what the class's next node of that type will have, in any pool."""
    drifted = claim.status.condition(DRIFTED) if claim.status.is_true(DRIFTED) else None
    overlaid = keys.CAPACITY_OVERLAID in claim.metadata.annotations
    return not overlaid and (drifted is None or drifted.reason in _DRIFTS_OF_THE_POOL)


class SeenSizes:
    """The sizes of one class's nodes. A type is as small as its smallest node, also after the last has gone."""

    def __init__(self) -> None:
        self.by_type: Mapping[str, SeenSize] = {}
        """It is replaced whenever it changes."""
        self._nodes: dict[str, dict[str, SeenSize]] = {}
        self._revisions: dict[str, Hashable] = {}
        self._launched_at: dict[str, Hashable] = {}  # by node, its type's revision when it was first seen

    def copy(self) -> "SeenSizes":
        twin = SeenSizes()
        twin.by_type, twin._revisions = self.by_type, self._revisions
        twin._launched_at = dict(self._launched_at)
        twin._nodes = {name: dict(sizes) for name, sizes in self._nodes.items()}
        return twin

    def revise(self, types: Iterable[InstanceType]) -> None:
        """Forgets the allocatable of the types that the class would now launch in another way."""
        before = self._revisions
        self._revisions = before | {t.name: (t.revision, *map(t.allocatable.get, LEARNED)) for t in types}
        for name in [name for name in self.by_type if before.get(name) not in (None, self._revisions.get(name))]:
            self._nodes[name] = {node: SeenSize({}, size.memory) for node, size in self._nodes[name].items()}
            self._set(name, SeenSize({}, self.by_type[name].memory))

    def note(self, type_name: str, node: str, allocatable: Resources, memory: int) -> None:
        """Records a node's size. One that says nothing about the next, as after a class change, has no allocatable."""
        if (revision := self._revisions.get(type_name)) and self._launched_at.setdefault(node, revision) != revision:
            allocatable = {}
        size = SeenSize({resource: allocatable[resource] for resource in LEARNED if allocatable.get(resource)}, memory)
        nodes = self._nodes.setdefault(type_name, {})
        if nodes.get(node) != size:
            no_news = node not in nodes and next(iter(nodes.values()), None) == size
            withdrawn = not size.allocatable and bool(nodes.get(node, UNSEEN).allocatable)
            nodes[node] = size
            if not no_news:  # or loading a cluster would take time by the square of its nodes
                self._learn(type_name, withdrawn=withdrawn)

    def forget(self, type_name: str, node: str) -> None:
        nodes = self._nodes.get(type_name, {})
        self._launched_at.pop(node, None)
        if nodes.pop(node, None) is not None and nodes:
            self._learn(type_name)

    def _learn(self, type_name: str, *, withdrawn: bool = False) -> None:
        sizes = self._nodes[type_name].values()
        least = {r: min(own) for r in LEARNED if (own := [s.allocatable[r] for s in sizes if r in s.allocatable])}
        earlier = {} if withdrawn else self.by_type.get(type_name, UNSEEN).allocatable
        self._set(type_name, SeenSize(least or earlier, min((s.memory for s in sizes if s.memory), default=0)))

    def _set(self, type_name: str, size: SeenSize) -> None:
        if self.by_type.get(type_name) != size:
            self.by_type = {**self.by_type, type_name: size}


ByType = Mapping[str, Mapping[str, int]]  # then by driver


def reported_limits(csi_node: CsiNode | None) -> dict[str, int]:
    drivers = csi_node.spec.drivers or () if csi_node else ()
    return {driver.name: driver.allocatable.count for driver in drivers if driver.allocatable.count is not None}


class SeenAttachLimits:
    """The volume attach limits that CSINodes have reported. Each type has its lowest, also after its nodes are gone."""

    def __init__(self) -> None:
        self.by_type: ByType = {}
        """Replaced whenever it changes."""
        self._nodes: dict[str, list[tuple[str, str, int]]] = {}
        self._reports: dict[tuple[str, str], Counter[int]] = {}

    def copy(self) -> "SeenAttachLimits":
        """A copy that knows the limits. Its nodes must be noted again."""
        twin = SeenAttachLimits()
        twin.by_type = self.by_type
        return twin

    def note(self, node_name: str, node: Node | None, csi_node: CsiNode | None) -> None:
        type_name = node.metadata.labels.get(keys.INSTANCE_TYPE) if node else None
        before = self._nodes.pop(node_name, [])
        now = [(type_name, *limit) for limit in reported_limits(csi_node).items()] if type_name else []
        if now:
            self._nodes[node_name] = now
        for reports, by in ((now, 1), (before, -1)) if now != before else ():
            for name, driver, count in reports:
                counts = self._reports.setdefault((name, driver), Counter())
                counts[count] += by
                known = self.by_type.get(name, {})
                if (least := min(+counts, default=count)) != known.get(driver):
                    self.by_type = {**self.by_type, name: {**known, driver: least}}


def expected_limits(types: Sequence[InstanceType], seen: ByType) -> ByType:
    """For each type, what its nodes have reported, or else a cautious figure."""
    listed = {type_.name: type_.attach_limits for type_ in types}
    reports: dict[str, set[tuple[int, int | None]]] = {}
    for name, limits in seen.items():
        for driver, count in limits.items():
            if name in listed or not any(driver in own for own in listed.values()):
                reports.setdefault(driver, set()).add((count, listed.get(name, {}).get(driver)))
    return {
        name: {**own, **{d: _estimate(own.get(d), others) for d, others in reports.items()}, **seen.get(name, {})}
        for name, own in listed.items()
    }


def _estimate(listed: int | None, reports: set[tuple[int, int | None]]) -> int:
    """A type's likely limit, given `reports` of other types' real and listed limits.

    What keeps those below the catalogue, such as a flag of the driver or more network interfaces, holds here too.
    """
    if listed is None:
        return min(real for real, _ in reports)
    return min(listed, *(real if theirs is None else max(real, listed - theirs + real) for real, theirs in reports))
