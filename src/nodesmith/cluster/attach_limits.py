"""How many volumes a new node of each instance type will attach, going by the CSINodes seen so far."""

from collections import Counter
from collections.abc import Mapping, Sequence

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.storage import CsiNode
from nodesmith.cluster.catalogue import InstanceType

ByDriver = Mapping[str, int]
ByType = Mapping[str, ByDriver]


def reported_limits(csi_node: CsiNode | None) -> dict[str, int]:
    drivers = csi_node.spec.drivers or () if csi_node else ()
    return {driver.name: driver.allocatable.count for driver in drivers if driver.allocatable.count is not None}


class SeenLimits:
    """A type attaches as few volumes as the lowest of its nodes reports. That is kept after the last of them goes."""

    def __init__(self) -> None:
        self.by_type: ByType = {}
        """Replaced whenever it changes."""
        self._nodes: dict[str, list[tuple[str, str, int]]] = {}
        self._reports: dict[tuple[str, str], Counter[int]] = {}

    def copy(self) -> "SeenLimits":
        """It knows the limits. Its nodes must be noted again."""
        twin = SeenLimits()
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
    """`reports` are other types' real and listed limits.

    What keeps those below the catalogue, such as a flag of the driver or more network interfaces, holds here too.
    """
    if listed is None:
        return min(real for real, _ in reports)
    return min(listed, *(real if theirs is None else max(real, listed - theirs + real) for real, theirs in reports))
