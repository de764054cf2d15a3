"""Wires the operator to the real world: the API server, the lease, two ports, a worker thread and signals."""

import asyncio
import base64
import gc
import re
import signal
import socket
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, TypeVar

from prometheus_client.core import GaugeMetricFamily, Metric
from structlog.typing import FilteringBoundLogger

from nodesmith.admin.handback import MarkRemover
from nodesmith.cli.service.endpoints import listening, metrics_app, probes_app
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.metrics.requests import RequestMetrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.operator import Operator, assemble
from nodesmith.files.errors import InputError
from nodesmith.kube.client import HttpApi, connect
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.credentials import authority_of
from nodesmith.kube.errors import KubeconfigError
from nodesmith.kube.informer import WarmStandby
from nodesmith.kube.kubeconfig import in_pod, own_namespace
from nodesmith.kube.lease import (
    CANARY_LEASE,
    CANARY_SIGNATURE,
    KARPENTER_LEASE,
    LEASE,
    SIGNATURE,
    LeaderElection,
    LeadershipLost,
)
from nodesmith.kube.port import KubeApi
from nodesmith.kube.rivals import RivalDetector, running_karpenters
from nodesmith.kube.wrappers import WriteGuard
from nodesmith.providers.loading import ProviderChoice

if TYPE_CHECKING:
    from nodesmith.analysis.dry_run import DryRun

TIDY_UP_SECONDS = 5.0
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class LeaseChoice:
    """The namespace and name of the Lease that the flags ask for."""

    namespace: str  # empty for the default
    name: str
    usual_name: str = KARPENTER_LEASE
    """The one that a controller of the same pools has unless it is told otherwise."""

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys((self.name, self.usual_name)))


def lease_choice(namespace: str, name: str | None, canary: bool) -> LeaseChoice:
    usual = CANARY_LEASE if canary else KARPENTER_LEASE
    name = usual if name is None else name
    for flag, value in (("namespace", namespace or "default"), ("name", name)):
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", value):
            raise InputError(f"--leader-election-{flag}: {value!r} is not a Kubernetes name")
    if canary and name == KARPENTER_LEASE:
        raise InputError(f"--leader-election-name: a canary runs beside Karpenter, so it cannot hold {KARPENTER_LEASE}")
    return LeaseChoice(namespace, name, usual)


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
        election, rivals, lease = _election_for(api, options.lease, log) if options.lease else (None, None, {})
        operator = _operator(api, election, options, metrics, worker, log)

        def ready() -> bool:
            return operator.store.listed or (election is not None and election.standing_by)

        address = options.bind_address or (None if in_pod() else "127.0.0.1")
        app = metrics_app(metrics, profiling=options.profiling)
        scrapes = listening(app, address, options.metrics_port, "--metrics-port")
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


async def _work(operator: "Operator | DryRun", standby: WarmStandby | None, signalled: asyncio.Event) -> None:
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
) -> "Operator | DryRun":
    async def offload(plan: Callable[[], _Result]) -> _Result:
        return await asyncio.get_running_loop().run_in_executor(worker, plan)

    flags, clock, settings = options.provider.flags, SystemClock(), options.settings
    bundle = flags.cluster_ca_bundle or base64.b64encode(authority_of(api.target.cluster)).decode()
    flags = replace(flags, cluster_ca_bundle=bundle)
    provider = replace(options.provider, flags=flags, kubernetes_version=api.minor_version)
    if flags.dry_run:
        from nodesmith.analysis.dry_run import DryRun  # a controller has no use for all that it imports

        reader = WriteGuard(api, lambda: "this is a dry run")
        return DryRun(assemble(reader, provider, clock, Random(), settings, log, metrics, offload))
    writer = WriteGuard(api, election.write_blocker) if election else api
    return Operator(writer, provider, clock, Random(), settings, log, metrics, offload)


async def _make_way(api: KubeApi, log: FilteringBoundLogger) -> None:
    async for cleaned in MarkRemover(api, karpenter_is_live=True).make_way():
        log.warning("removed marks that Karpenter would leave", object=cleaned.object, marks=cleaned.marks)


def _election_for(
    api: HttpApi, lease: LeaseChoice, log: FilteringBoundLogger
) -> tuple[LeaderElection, RivalDetector, dict[str, str]]:
    """Sets up the election and its rival detector, and gives the log's fields on which Lease was chosen."""
    choices = {
        "--leader-election-namespace": lease.namespace,
        "the pod": own_namespace(),
        "the kubeconfig's context": api.target.namespace,
        "the default": "kube-system",
    }
    origin, namespace = next(choice for choice in choices.items() if choice[1])
    key = f"{namespace}/{lease.name}"
    canary, clock = lease.usual_name == CANARY_LEASE, SystemClock()
    identity = f"{socket.gethostname()}{CANARY_SIGNATURE if canary else SIGNATURE}{uuid.uuid4()}"
    make_way = None if canary else partial(_make_way, api, log)
    api = api.with_own_limit(5, 10)  # a renewal must not queue behind a burst of launches
    karpenters = None if canary else partial(running_karpenters, api, clock)
    rivals = RivalDetector(api, clock, log, key, lease.names, partial(api.namesakes, LEASE), karpenters)
    election = LeaderElection(api, clock, log, key, identity, rivals, make_way)
    return election, rivals, {"lease": key, "namespaceFrom": origin}
