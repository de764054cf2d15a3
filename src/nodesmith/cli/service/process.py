"""Wires the operator to the real world: the API server, the lease, two ports, a worker thread and signals."""

import asyncio
import base64
import gc
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from random import Random
from typing import Protocol, TypeVar

from prometheus_client.core import GaugeMetricFamily, Metric
from structlog.typing import FilteringBoundLogger

from nodesmith.cli.service.election import LeaseChoice, election_for
from nodesmith.cli.service.endpoints import listening, metrics_app, probes_app
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.metrics.requests import RequestMetrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.hosting import assemble
from nodesmith.controllers.runtime.operator import Operator
from nodesmith.files.errors import InputError
from nodesmith.kube.client import HttpApi, connect
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.credentials import authority_of
from nodesmith.kube.errors import KubeconfigError
from nodesmith.kube.guard import WriteGuard
from nodesmith.kube.informer import WarmStandby
from nodesmith.kube.kubeconfig import in_pod
from nodesmith.kube.lease import LeaderElection, LeadershipLost
from nodesmith.kube.rivals import RivalDetector
from nodesmith.kube.store import Store
from nodesmith.providers.loading import ProviderChoice

TIDY_UP_SECONDS = 5.0
_Result = TypeVar("_Result")


class _Service(Protocol):
    store: Store

    async def run(self) -> None: ...


@dataclass(frozen=True)
class ServiceOptions:
    """Everything that the controller's process is started with."""

    kubeconfig: Path | None
    context: str | None
    qps: int
    burst: int
    provider: ProviderChoice
    settings: Settings
    lease: LeaseChoice | None
    bind_address: str | None
    metrics_port: int
    health_probe_port: int
    without_effect: Mapping[str, str]
    """Flags that were set to no purpose, each with the reason."""
    warm_standby: bool = False
    profiling: bool = False


def collect_less_often() -> None:
    """Raises the garbage collector's threshold. A large plan would set off full collections, which stop all threads."""
    gc.set_threshold(10_000)


def serve(options: ServiceOptions, log: FilteringBoundLogger) -> int:
    """Runs until a signal or a failure, and gives the exit status."""
    collect_less_often()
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


async def _until_signalled(options: ServiceOptions, log: FilteringBoundLogger) -> None:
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


async def _run(options: ServiceOptions, log: FilteringBoundLogger, signalled: asyncio.Event) -> None:
    async with AsyncExitStack() as stack:
        metrics = Metrics()
        note = RequestMetrics(metrics).note
        connection = connect(options.kubeconfig, options.context, options.qps, options.burst, log=log, observer=note)
        api = await stack.enter_async_context(connection)
        worker = stack.enter_context(ThreadPoolExecutor(1, "planner"))
        election, rivals, lease = election_for(api, options.lease, log) if options.lease else (None, None, {})
        operator = _operator(api, election, options, metrics, worker, log)

        def ready() -> bool:
            return operator.store.listed or (election is not None and election.standing_by)

        address = options.bind_address or (None if in_pod() else "127.0.0.1")
        scrapes = listening(
            metrics_app(metrics, profiling=options.profiling), address, options.metrics_port, "--metrics-port"
        )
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
        standby = None
        if election and rivals and options.lease:
            log.info("waiting for the lease", **lease)
            metrics.sources.append(partial(_leadership, election, rivals, options.lease.name))
            if options.warm_standby:
                standby = WarmStandby(api, options.provider.class_kind, options.settings.policy.gated_kinds, log)
                stack.push_async_callback(standby.stop)
        elif options.provider.flags.dry_run:
            log.info("this is a dry run: nothing will be changed")
        work = partial(_work, operator, standby, signalled)
        await (election.lead(work) if election else work())


def _leadership(election: LeaderElection, rivals: RivalDetector, name: str) -> list[Metric]:
    family = GaugeMetricFamily("leader_election_master_status", "1 while this replica leads.", labels=["name"])
    family.add_metric([name], not election.write_blocker())
    return [
        family,
        GaugeMetricFamily("nodesmith_karpenter_pods", "Karpenter's running pods.", len(rivals.pods)),
        GaugeMetricFamily("nodesmith_karpenter_leads", "1 while Karpenter is in control.", election.karpenter_leads),
    ]


async def _work(operator: _Service, standby: WarmStandby | None, signalled: asyncio.Event) -> None:
    try:
        await (operator.run(await standby.stop()) if standby and isinstance(operator, Operator) else operator.run())
    finally:
        if signalled.is_set() and isinstance(operator, Operator):  # one that has lost the Lease may not write
            with suppress(TimeoutError):
                await asyncio.wait_for(operator.tidy_up(), TIDY_UP_SECONDS)


def _warn_of_settings(options: ServiceOptions, log: FilteringBoundLogger) -> None:
    for flag, why in options.without_effect.items():
        log.warning("this setting has no effect", setting=flag, reason=why)
    if not options.settings.policy.ignore_dra_requests:
        log.warning("nodes bought for pods with DRA claims may lack the devices", setting="--ignore-dra-requests=false")


def _operator(
    api: HttpApi,
    election: LeaderElection | None,
    options: ServiceOptions,
    metrics: Metrics,
    worker: ThreadPoolExecutor,
    log: FilteringBoundLogger,
) -> _Service:
    async def offload(plan: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(worker, plan)

    provider, clock, settings = _connected(options.provider, api), SystemClock(), options.settings
    if provider.flags.dry_run:
        from nodesmith.analysis.dry_run.loop import DryRun  # a controller has no use for all that it imports

        reader = WriteGuard(api, lambda: "this is a dry run")
        return DryRun(assemble(reader, provider, clock, Random(), settings, log, metrics, offload))
    writer = WriteGuard(api, election.write_blocker) if election else api
    return Operator(writer, provider, clock, Random(), settings, log, metrics, offload)


def _connected(choice: ProviderChoice, api: HttpApi) -> ProviderChoice:
    bundle = choice.flags.cluster_ca_bundle or base64.b64encode(authority_of(api.target.cluster)).decode()
    return replace(choice, flags=replace(choice.flags, cluster_ca_bundle=bundle), kubernetes_version=api.minor_version)
