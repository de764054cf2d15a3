"""What resolving a class finds, beyond its status."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime

from nodesmith.providers.port import ProviderError


class UnusableClass(ProviderError):
    """An error that keeps a class from launching nodes until someone changes it, or the account."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason  # for its False condition


@dataclass(frozen=True)
class PlacementGroup:
    """An EC2 placement group."""

    id: str
    strategy: str
    partition_count: int = 0


@dataclass
class DiscoveredResources:
    """What a class selects in the account, beyond its status. Each read replaces a mapping whole."""

    free_addresses: Mapping[str, int] = field(default_factory=dict)  # by subnet ID
    public_subnets: frozenset[str] = frozenset()
    """IDs of those in which an instance gets a public address, unless its class says otherwise."""
    free_slots: Mapping[str, int] = field(default_factory=dict)  # by reservation ID
    reservations_changed_at: datetime | None = None
    placement_group: PlacementGroup | None = None
