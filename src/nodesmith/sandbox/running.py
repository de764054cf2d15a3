"""What runs on top of the control plane: the controller, the stand-ins and the reports of status."""

import asyncio
import os
import sys
from collections.abc import Callable
from pathlib import Path

import structlog
from structlog.typing import FilteringBoundLogger, Processor

from nodesmith.kube.client import connect
from nodesmith.kube.informer import keep_current
from nodesmith.kube.port import ApiError, KubeApi
from nodesmith.kube.store import Store
from nodesmith.sandbox.control_plane import ControlPlane
from nodesmith.sandbox.processes import free_ports
from nodesmith.sandbox.stand_ins import StandInKubelets, StandInVolumeProvisioner
from nodesmith.sandbox.status import EVENTS, SandboxStatus, list_shortfalls, read_status

SECONDS_BETWEEN_REPORTS = 0.5


def start_controller(plane: ControlPlane, log_file: Path, catalogue: Path | None = None) -> None:
    """Starts nodesmith. Our environment's variables tune it, but it can reach only this control plane."""
    metrics_port, health_port = free_ports(2)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")}
    env = inherited | {
        "KUBECONFIG": str(plane.kubeconfig),
        "DISABLE_LEADER_ELECTION": "true",
        "BIND_ADDRESS": "127.0.0.1",
        "METRICS_PORT": str(metrics_port),
        "HEALTH_PROBE_PORT": str(health_port),
    }
    argv = [sys.executable, "-m", "nodesmith", "run", "--provider", "kwok"]
    if catalogue:
        argv.append(f"--instance-types-file-path={catalogue}")
    plane.processes.start("the controller", argv, env, log_file)


async def run_stand_ins(
    plane: ControlPlane, log_file: Path, finished: Callable[[SandboxStatus], bool], *, keep_startup_taints: bool = False
) -> None:
    """Plays the kubelets and storage drivers, and reports the status until `finished` returns true.

    Raises SandboxError if one of the control plane's processes ends.
    """
    with log_file.open("a", encoding="utf-8") as stream:
        steps: list[Processor] = [structlog.processors.add_log_level, structlog.processors.JSONRenderer()]
        log = structlog.wrap_logger(structlog.WriteLogger(stream), steps).bind(logger="sandbox")
        async with connect(plane.kubeconfig, log=log) as api:
            store = Store(EVENTS)  # in the place of a node class, which the sandbox has no need of
            watched = (*StandInKubelets.WATCHED, *StandInVolumeProvisioner.WATCHED, EVENTS)
            jobs = [
                *(keep_current(api, store, kind, log) for kind in watched),
                StandInKubelets(api, store, log, keep_startup_taints=keep_startup_taints).run(),
                StandInVolumeProvisioner(api, store, log).run(),
                _report_until(plane, api, store, log, finished),
            ]
            tasks = [asyncio.create_task(job) for job in jobs]
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)


async def _report_until(
    plane: ControlPlane,
    api: KubeApi,
    store: Store,
    log: FilteringBoundLogger,
    finished: Callable[[SandboxStatus], bool],
) -> None:
    while True:
        await asyncio.sleep(SECONDS_BETWEEN_REPORTS)
        plane.processes.check()
        try:
            shortfalls = await list_shortfalls(api)
        except ApiError as error:
            log.warning("could not list the workloads", error=str(error))
        else:
            if finished(read_status(store, shortfalls)):
                return
