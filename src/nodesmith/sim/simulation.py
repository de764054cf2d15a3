"""The production controllers on a simulated cluster."""

import asyncio
import logging
from collections.abc import Callable
from random import Random
from typing import Self, TypeVar

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.operator import Operator, ProviderControllers
from nodesmith.sim.apiserver.client import SimClient, SimNetwork
from nodesmith.sim.cluster.cluster import SimCluster

R = TypeVar("R")


class Simulation:
    """A simulated cluster with an operator on it, which both run within `async with` under `run_virtual`.

    Time passes while the body waits. A crash of either ends the body, with an ExceptionGroup.
    """

    def __init__(
        self, cluster: SimCluster, seed: int = 0, *, settings: Settings | None = None, network: SimNetwork | None = None
    ) -> None:
        self.cluster, self.seed = cluster, seed
        self.errors: list[EventDict] = []
        """What the controllers have logged as errors."""
        self.on_log: Callable[[EventDict], None] = lambda line: None
        """Is given each line of the controllers' log, down to the level `info`."""
        self.client: SimClient = cluster.client(network=network)
        """The operator's way to the API server."""
        self.operator: Operator | None = None  # None while it is down
        self._random, self._settings = Random(f"operator {seed}"), settings or Settings()
        if self._settings.policy.node_overlay:
            cluster.provider.charge_overlaid_prices()
        self._tasks = asyncio.TaskGroup()
        self._running: dict[str, asyncio.Task[None]] = {}

    async def __aenter__(self) -> Self:
        await self._tasks.__aenter__()
        self._running["cluster"] = self._tasks.create_task(self.cluster.run())
        self.start()
        return self

    async def __aexit__(self, *failure: object) -> None:
        for task in self._running.values():
            task.cancel()
        await self._tasks.__aexit__(*failure)  # type: ignore[arg-type]

    def start(self) -> None:
        """Starts an operator with no memory of any before it, unless one is running."""
        if self.operator is None:
            self.operator = Operator(
                api=self.client,
                provider=self.cluster.provider,
                clock=self.cluster.clock,
                random=self._random,
                settings=self._settings,
                log=self._logger(),
                metrics=Metrics(),
                offload=_inline,
            )
            cloud = self.cluster.provider
            cloud.controllers = ProviderControllers(self.operator.context, cloud.class_kind)
            self._running["operator"] = self._tasks.create_task(self.operator.run())

    def kill(self) -> None:
        """Ends the operator as SIGKILL would. It may be called from within one of the operator's own requests."""
        if self.operator is not None:
            self.operator = None
            self._running.pop("operator").cancel()

    def _logger(self) -> FilteringBoundLogger:
        def keep(_: object, level: str, event: EventDict) -> EventDict:
            if level not in ("info", "warning"):
                self.errors.append(event)
            self.on_log(event)
            raise structlog.DropEvent

        wrapper = structlog.make_filtering_bound_logger(logging.INFO)
        processors: list[Processor] = [structlog.processors.format_exc_info, keep]
        log: FilteringBoundLogger = structlog.wrap_logger(structlog.ReturnLogger(), processors, wrapper).bind()
        return log


async def _inline(planner: Callable[[], R]) -> R:
    return planner()
