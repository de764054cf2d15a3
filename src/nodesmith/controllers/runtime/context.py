"""Everything that a controller is handed. It reaches the world through nothing else."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import timedelta
from random import Random
from typing import Any, Protocol, TypeVar

import msgspec
from structlog.typing import FilteringBoundLogger

from nodesmith.api.history import MESSAGE, HistoryRecord
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.kinds import NODE_POOL
from nodesmith.api.reasons import Reason
from nodesmith.api.unsupported import pool_refusal
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.nodepool.health import RegistrationHealth
from nodesmith.controllers.provisioning.launch_failures import LaunchFailures
from nodesmith.controllers.runtime.events import EventWriter
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import KubeApi
from nodesmith.kube.store import Store
from nodesmith.planning.policy import Policy
from nodesmith.providers.port import Provider


@dataclass(frozen=True)
class Settings:
    """The controllers' settings, from the flags of `run`."""

    batch_idle: timedelta = timedelta(seconds=1)
    batch_max: timedelta = timedelta(seconds=10)
    policy: Policy = field(default_factory=Policy)
    object_gauges: bool = True
    """Whether each pod, node, claim and pool has its own gauges, and nodes their events of state."""


Result = TypeVar("Result")


class PlannerExecutor(Protocol):
    """A function that runs a planner, and gives its result."""

    def __call__(self, planner: Callable[[], Result], /) -> Awaitable[Result]: ...


@dataclass(frozen=True)
class BaseContext:
    """The part of the controllers' context that exists before the provider is built."""

    api: KubeApi  # its replies go into the store, so a controller always sees its own writes
    store: Store
    clock: Clock
    random: Random
    settings: Settings
    events: EventWriter
    metrics: Metrics
    launch_failures: LaunchFailures
    log: FilteringBoundLogger
    offload: PlannerExecutor
    """Calls a planner: on a worker thread in production, inline in a simulation."""
    on_refresh: list[Callable[[], None]]
    """Each is called when the provider's catalogue, or what it counts as drift, has changed."""
    pool_health: RegistrationHealth = field(default_factory=RegistrationHealth, kw_only=True)

    @property
    def current(self) -> bool:
        """Whether every watch is up."""
        return self.store.current

    def record(self, kind: str, cause: str, outcome: str, **facts: Any) -> None:
        """Logs one record of what the controller did. `facts` are fields of `HistoryRecord`."""
        self.log.info(MESSAGE, **msgspec.to_builtins(HistoryRecord(1, kind, cause, outcome, **facts)))


@dataclass(frozen=True)
class Context(BaseContext):
    """The controllers' context: the API, the watch cache, the clock, the settings and the provider."""

    provider: Provider

    def manages(self, obj: NodePool | NodeClaim) -> bool:
        return self.provider.class_kind.is_named_by(obj.class_ref)

    def refusal_of(self, pool_name: str) -> Reason | None:
        """Why a pool cannot be used, if it or its class has fields that cannot be applied."""
        if (pool := self.store.get(NODE_POOL, pool_name)) is None:
            return None
        return pool_refusal(pool, self.store.get(self.provider.class_kind, pool.class_ref.name))
