"""Cluster-wide choices that planners obey."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from nodesmith.api import kinds
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object

GATES = {
    "SpotToSpotConsolidation": "spot_to_spot",
    "StaticCapacity": "static_capacity",
    "NodeOverlay": "node_overlay",
    "CapacityBuffer": "capacity_buffer",
    "NodeRepair": "node_repair",
}
"""The feature gates, each with its field of `Policy`."""
RESERVED_CAPACITY = "ReservedCapacity"
"""This one is for providers."""


def unknown_gates(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in (*GATES, RESERVED_CAPACITY)]


@dataclass(frozen=True)
class Policy:
    """The controller's flags and feature gates, as far as they bear on plans."""

    respect_preferences: bool = True
    strict_min_values: bool = True
    ignore_dra_requests: bool = True
    spot_to_spot: bool = False
    canary: bool = False
    """Whether Karpenter is live beside us, and launches for the pods that its own pools can host."""
    static_capacity: bool = False
    node_overlay: bool = False
    capacity_buffer: bool = False
    node_repair: bool = False

    def with_gates(self, gates: Mapping[str, bool]) -> "Policy":
        """Gates that are not named stay as they are."""
        return replace(self, **{GATES[name]: on for name, on in gates.items() if name in GATES})

    def with_flags(
        self, preference_policy: str | None, min_values_policy: str | None, ignore_dra_requests: int | None
    ) -> "Policy":
        """Returns the policy with these flags applied. None is a flag that was not given."""
        return replace(
            self,
            respect_preferences=preference_policy == "Respect" if preference_policy else self.respect_preferences,
            strict_min_values=min_values_policy == "Strict" if min_values_policy else self.strict_min_values,
            ignore_dra_requests=self.ignore_dra_requests if ignore_dra_requests is None else bool(ignore_dra_requests),
        )

    @property
    def gated_kinds(self) -> list[Kind[Object]]:
        """What must be read beyond the usual kinds."""
        overlays: list[Kind[Object]] = [kinds.NODE_OVERLAY] if self.node_overlay else []
        return [*overlays, *(kinds.FOR_BUFFERS if self.capacity_buffer else ())]
