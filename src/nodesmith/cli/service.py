"""Wires the operator to the real world: the API server, the lease, two ports, a worker thread and signals."""

import asyncio
import re
import signal
import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from random import Random
from typing import TypeVar

from structlog.typing import FilteringBoundLogger

from nodesmith.cli.endpoints import listening, metrics_app, probes_app
from nodesmith.cluster.catalogue import InstanceType
from nodesmith.controllers.metrics import Metrics
from nodesmith.controllers.operator import Operator
from nodesmith.controllers.settings import Settings
from nodesmith.files.errors import InputError
from nodesmith.kube.client import HttpApi, connect
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.errors import KubeconfigError
from nodesmith.kube.kubeconfig import in_pod, own_namespace
from nodesmith.kube.lease import Election, LeadershipLost
from nodesmith.providers.kwok.provider import KwokProvider

TIDY_UP_SECONDS = 5.0
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class LeaseChoice:
    namespace: str
    """Empty for the default."""
    name: str


@dataclass(frozen=True)
class Options:
    kubeconfig: Path | None
    context: str | None
    qps: int
    burst: int
    types: Sequence[InstanceType]
    settings: Settings
    lease: LeaseChoice | None
    bind_address: str | None
    metrics_port: int
    health_probe_port: int
    without_effect: Mapping[str, str]
    """Flags that were set to no purpose, each with the reason."""


def lease_choice(namespace: str, name: str) -> LeaseChoice:
    for flag, value in (("namespace", namespace or "default"), ("name", name)):
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", value):
            raise InputError(f"--leader-election-{flag}: {value!r} is not a Kubernetes name")
    return LeaseChoice(namespace, name)


def serve(options: Options, log: FilteringBoundLogger) -> int:
    """Runs until a signal or a failure, and gives the exit status."""
    try:
        asyncio.run(_until_signalled(options, log))
    except (InputError, KubeconfigError):
        raise
    except LeadershipLost as error:
        log.error("no longer the leader, stopping", error=str(error))
        return 1
    except Exception:
        log.exception("the controller failed")
        return 1
    log.info("stopped")
    return 0


async def _until_signalled(options: Options, log: FilteringBoundLogger) -> None:
    signalled = asyncio.Event()
    task = asyncio.create_task(_run(options, log, signalled))

    def stop() -> None:
        signalled.set()
        task.cancel()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()


async def _run(options: Options, log: FilteringBoundLogger, signalled: asyncio.Event) -> None:
    async with AsyncExitStack() as stack:
        connection = connect(options.kubeconfig, options.context, options.qps, options.burst, log=log)
        api, metrics = await stack.enter_async_context(connection), Metrics()
        worker = stack.enter_context(ThreadPoolExecutor(1, "planner"))
        operator = _operator(api, options, metrics, worker, log)
        election: Election | None = None

        def ready() -> bool:
            return operator.store.listed or (election is not None and election.standing_by)

        address = options.bind_address or (None if in_pod() else "127.0.0.1")
        scrapes = listening(metrics_app(metrics), address, options.metrics_port, "--metrics-port")
        probes = listening(probes_app(ready), address, options.health_probe_port, "--health-probe-port")
        log.info(
            "starting",
            version=version("nodesmith"),
            server=api.target.cluster.server,
            address=address or "*",
            metricsPort=await stack.enter_async_context(scrapes),
            healthProbePort=await stack.enter_async_context(probes),
        )
        _warn_of_settings(options, log)
        election = _election(api, options.lease, log) if options.lease else None
        work = partial(_work, operator, signalled)
        await (election.lead(work) if election else work())


async def _work(operator: Operator, signalled: asyncio.Event) -> None:
    try:
        await operator.run()
    finally:
        if signalled.is_set():  # one that has lost the Lease may not write
            with suppress(TimeoutError):
                await asyncio.wait_for(operator.tidy_up(), TIDY_UP_SECONDS)


def _warn_of_settings(options: Options, log: FilteringBoundLogger) -> None:
    for flag, why in options.without_effect.items():
        log.warning("this setting has no effect", setting=flag, reason=why)
    if not options.settings.policy.ignore_dra_requests:
        log.warning("nodes bought for pods with DRA claims may lack the devices", setting="--ignore-dra-requests=false")


def _operator(
    api: HttpApi, options: Options, metrics: Metrics, worker: ThreadPoolExecutor, log: FilteringBoundLogger
) -> Operator:
    async def offload(plan: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(worker, plan)

    clock = SystemClock()
    return Operator(
        api=api,
        provider=KwokProvider(api, clock, options.types, log),
        clock=clock,
        random=Random(),
        settings=options.settings,
        log=log,
        metrics=metrics,
        offload=offload,
    )


def _election(api: HttpApi, lease: LeaseChoice, log: FilteringBoundLogger) -> Election:
    choices = {
        "--leader-election-namespace": lease.namespace,
        "the pod": own_namespace(),
        "the kubeconfig's context": api.target.namespace,
        "the default": "kube-system",
    }
    origin, namespace = next(choice for choice in choices.items() if choice[1])
    key = f"{namespace}/{lease.name}"
    log.info("waiting for the lease", lease=key, namespaceFrom=origin)
    # A renewal must not queue behind a burst of launches.
    return Election(api.with_own_limit(5, 10), SystemClock(), log, key, f"{socket.gethostname()}_{uuid.uuid4()}")
