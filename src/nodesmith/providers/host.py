"""What a provider is handed: its flags, the cluster, and a way to reach the controllers above it."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from random import Random
from typing import TYPE_CHECKING, Protocol

from nodesmith.api.karpenter import NodeClaim, NodeClass
from nodesmith.api.kinds import Kind, T
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.providers.offline import OfflineProvider

if TYPE_CHECKING:  # the commands that only read import every factory, and these are slow to import
    from prometheus_client import Counter, Gauge, Histogram
    from structlog.typing import FilteringBoundLogger

    from nodesmith.kube.clock import Clock
    from nodesmith.kube.port import KubeApi
    from nodesmith.kube.store import Store
    from nodesmith.providers.port import Provider


@dataclass(frozen=True)
class Flags:
    """The flags of `run` that are for providers, under their own names. Each provider reads those that it knows."""

    canary: bool = False
    dry_run: bool = False
    """Nothing may be changed, in the cluster or in the cloud, and no queue may be read."""
    instance_types: Sequence[InstanceType] | None = None
    """As read from --instance-types-file-path."""
    cluster_name: str = ""
    cluster_endpoint: str = ""
    cluster_ca_bundle: str = ""
    """In base64. Without the flag, it is the CA by which the API server is trusted, if there is one."""
    interruption_queue: str = ""
    vm_memory_overhead_percent: float = 0.075
    reserved_enis: int = 0
    ami_refresh_interval: timedelta = timedelta(minutes=1)
    subnet_refresh_interval: timedelta = timedelta(minutes=1)
    isolated_vpc: bool = False
    eks_control_plane: bool = False
    disable_dry_run: bool = False
    """About the cloud's own dry runs, by which a class is validated."""
    enable_zonal_shift: bool = False
    reserved_capacity: bool = True
    """The feature gate."""


class EventRecorder(Protocol):
    """Records Kubernetes events. Each method returns False for a repeat, which is held back."""

    def normal(self, kind: Kind[T], obj: T, reason: str, message: str) -> bool: ...

    def warning(self, kind: Kind[T], obj: T, reason: str, message: str) -> bool: ...


class Instruments(Protocol):
    """Creates a provider's metrics. Asked again for a name, each method gives the same instrument."""

    def counter(self, name: str, meaning: str, labels: Sequence[str] = ()) -> Counter: ...

    def gauge(self, name: str, meaning: str, labels: Sequence[str] = ()) -> Gauge: ...

    def histogram(
        self, name: str, meaning: str, labels: Sequence[str] = (), buckets: Sequence[float] = ...
    ) -> Histogram: ...


class Queue(Protocol):
    """A work queue of keys, with retries."""

    def add(self, key: str) -> None: ...

    def add_after(self, key: str, delay: timedelta) -> None: ...

    async def run(self) -> None: ...


class Controllers(Protocol):
    """What a provider may ask of the controllers."""

    async def interrupt(self, claim: NodeClaim, reason: str, why: str, *, force: bool = False) -> None:
        """Deletes the claim, whatever the budgets say. Its pods get new places while its node drains.

        `reason` is the metric's label, such as `spot_interrupted`. With `force` the drain's deadline is now.
        It is safe to repeat, and raises ApiError.
        """

    def unavailable(self, offerings: Iterable[OfferingKey]) -> None:
        """Plans and launches avoid these for the next three minutes."""

    def refreshed(self) -> None:
        """Says that `instance_types` or `drift` would now answer differently."""

    def queue(self, name: str, reconcile: Callable[[str], Awaitable[timedelta | None]], workers: int = 16) -> Queue:
        """Returns a work queue, for the provider to run. `reconcile` takes a key, and returns when to look again.

        It is called only while the store is current, never twice at once for a key, and again after an exception.
        """


@dataclass(frozen=True)
class Host:
    """All that a provider is built from."""

    flags: Flags
    class_kind: Kind[NodeClass]
    """The kind to serve: the factory's `canary_kind` for a canary, and else its `class_kind`."""
    api: KubeApi
    """Its replies go into the store. In a dry run it refuses every write."""
    store: Store
    """It is empty at first, and holds the kinds in `WATCHED` and `class_kind`."""
    clock: Clock
    random: Random
    log: FilteringBoundLogger
    metrics: Instruments
    events: EventRecorder
    controllers: Controllers
    kubernetes_version: Callable[[], Awaitable[str]]
    """Asks the API server, and gives such as `1.34`. It raises ApiError."""


@dataclass(frozen=True)
class ProviderFactory:
    """What an entry point in the group `nodesmith.providers` names."""

    build: Callable[[Host], Provider]
    """It calls no server, since a standby builds its provider too. For bad flags it raises InputError."""
    class_kind: Kind[NodeClass]
    canary_kind: Kind[NodeClass] | None = None
    """The same schema under `nodesmith.dev`, which Karpenter leaves alone."""
    offline: OfflineProvider | None = None
    """With it, `plan`, `explain` and `simulate` know the provider's classes and catalogue."""
    imports: tuple[str, ...] = ()
    """Modules that only `build` imports, such as the cloud's SDK. `run` says at once if one is missing."""
