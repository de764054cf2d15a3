"""Everything that a controller is handed. It reaches the world through nothing else."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from random import Random
from typing import Protocol, TypeVar

from structlog.typing import FilteringBoundLogger

from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.kinds import NODE_POOL
from nodesmith.api.reason import Reason
from nodesmith.api.unsupported import pool_refusal
from nodesmith.controllers.events import Events
from nodesmith.controllers.metrics import Metrics
from nodesmith.controllers.pool_health import PoolHealth
from nodesmith.controllers.setbacks import Setbacks
from nodesmith.controllers.settings import Settings
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import KubeApi
from nodesmith.kube.store import Store
from nodesmith.providers.port import Provider

Result = TypeVar("Result")


class Offload(Protocol):
    def __call__(self, planner: Callable[[], Result], /) -> Awaitable[Result]: ...


@dataclass(frozen=True)
class Surroundings:
    """All that there is before the provider is built."""

    api: KubeApi
    """Its replies go into the store, so a controller always sees its own writes."""
    store: Store
    clock: Clock
    random: Random
    settings: Settings
    events: Events
    metrics: Metrics
    setbacks: Setbacks
    log: FilteringBoundLogger
    offload: Offload
    """Calls a planner: on a worker thread in production, inline in a simulation."""
    on_refresh: list[Callable[[], None]]
    """Each is called when the provider's catalogue, or what it counts as drift, has changed."""
    pool_health: PoolHealth = field(default_factory=PoolHealth, kw_only=True)


@dataclass(frozen=True)
class Context(Surroundings):
    provider: Provider

    def manages(self, obj: NodePool | NodeClaim) -> bool:
        return self.provider.class_kind.is_named_by(obj.class_ref)

    def refusal_of(self, pool_name: str) -> Reason | None:
        """That the pool, or its class, has fields that cannot be applied."""
        if (pool := self.store.get(NODE_POOL, pool_name)) is None:
            return None
        return pool_refusal(pool, self.store.get(self.provider.class_kind, pool.class_ref.name))
