"""Zones in which every node has stopped being Ready."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.core.conditions import UNKNOWN
from nodesmith.api.core.nodes import Node
from nodesmith.planning.controller_status import OfferingFailure, whole_zone

LEAST_NODES = 2  # one node that fails says nothing about its zone


class ZoneOutages:
    """Tracks the zones in which every node has failed. It goes by the nodes alone, so nothing of it is published."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._ready: dict[str, set[str]] = defaultdict(set)
        self._failed: dict[str, dict[str, datetime]] = defaultdict(dict)
        for node in nodes:
            self.note(None, node)

    def note(self, old: Node | None, new: Node | None) -> None:
        if old and (zone := old.metadata.labels.get(keys.ZONE)):
            self._ready[zone].discard(old.name)
            self._failed[zone].pop(old.name, None)
        if new and (zone := new.metadata.labels.get(keys.ZONE)):
            if new.ready:
                self._ready[zone].add(new.name)
            elif since := _failed_since(new):
                self._failed[zone][new.name] = since

    def failures(self) -> list[OfferingFailure]:
        return [
            OfferingFailure(whole_zone(zone), "the failure of every node", max(failed.values()), 1)
            for zone, failed in self._failed.items()
            if len(failed) >= LEAST_NODES and not self._ready[zone]
        ]


def _failed_since(node: Node) -> datetime | None:
    """When the node stopped being Ready. One that is booting, or being terminated, has not failed."""
    ready = node.status.condition("Ready")
    if ready is None or node.deleting or not (node.initialized or ready.status == UNKNOWN):
        return None
    return ready.last_transition_time
