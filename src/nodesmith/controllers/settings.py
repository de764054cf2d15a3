"""How the controllers are configured."""

from dataclasses import dataclass, field
from datetime import timedelta

from nodesmith.planning.policy import Policy


@dataclass(frozen=True)
class Settings:
    batch_idle: timedelta = timedelta(seconds=1)
    batch_max: timedelta = timedelta(seconds=10)
    policy: Policy = field(default_factory=Policy)
    object_gauges: bool = True
    """Whether each pod, node, claim and pool has its own gauges, and nodes their events of state."""
