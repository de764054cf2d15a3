"""One run of `nodesmith sandbox`. It is apart from the command so that `--help` does not load it."""

import asyncio
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path

from rich.console import Console

from nodesmith.api.core.duration import parse_duration
from nodesmith.files.errors import InputError
from nodesmith.files.manifests import Manifest, read_manifests
from nodesmith.providers import bundled
from nodesmith.providers.kwok.catalogue import read_catalogue
from nodesmith.report.live_view import live_view, waiting_line
from nodesmith.report.text import printable
from nodesmith.sandbox.applying import apply_manifests, create_assumed
from nodesmith.sandbox.control_plane import ControlPlane
from nodesmith.sandbox.programs import SandboxError
from nodesmith.sandbox.running import run_stand_ins, start_controller
from nodesmith.sandbox.status import SandboxStatus
from nodesmith.sim.scenario.reading import is_scenario

DEFAULT_TIMEOUT = "5m"
SETTLED_REPORTS = 3  # a DaemonSet's pod for the newest node, or a StatefulSet's next one, comes a moment late


def run_sandbox(
    paths: Sequence[str],
    catalogue: Path | None,
    until_running: bool,
    timeout: str | None,
    keep_startup_taints: bool,
    kubernetes_version: str | None,
) -> int:
    """Runs the sandbox, and returns the exit status. Raises InputError."""
    if timeout is not None and not until_running:
        raise InputError("--timeout needs --until-running")
    seconds = _seconds(timeout or DEFAULT_TIMEOUT) if until_running else None
    manifests = _without_scenarios(read_manifests(paths))
    if catalogue:
        read_catalogue(catalogue)
    try:
        # An install is cut off at once: py-rattler's threads panic if Python shuts down under them.
        _on_stop_signal(signal.SIG_DFL)
        plane = ControlPlane(bundled.manifests(), version=kubernetes_version)
        _on_stop_signal(lambda number, _: sys.exit(128 + number))
        _say("Starting etcd, kube-apiserver, kube-scheduler and kube-controller-manager")
        with plane:
            _apply(plane, manifests, until_running)
            return _run(plane, catalogue, seconds, keep_startup_taints)
    except SandboxError as error:
        _say(*f"nodesmith: {error}".splitlines())
        return 1


def _without_scenarios(manifests: Sequence[Manifest]) -> list[Manifest]:
    for manifest in filter(is_scenario, manifests):
        _say(f"{manifest.describe()}: skipped, as only `nodesmith simulate` plays a Scenario")
    return [manifest for manifest in manifests if not is_scenario(manifest)]


def _seconds(timeout: str) -> float:
    try:
        seconds = parse_duration(timeout).total_seconds()
    except ValueError as error:
        raise InputError(f"--timeout: {error}") from error
    if seconds <= 0:
        raise InputError(f"--timeout: {timeout} leaves no time to wait")
    return seconds


def _apply(plane: ControlPlane, manifests: Sequence[Manifest], all_or_nothing: bool) -> None:
    if created := create_assumed(plane, manifests):
        _say(f"Added, as the files have none: {', '.join(created)}")
    rejections = apply_manifests(plane, manifests)
    _say(*rejections)
    if rejections and all_or_nothing:
        raise InputError(f"the API server rejected {len(rejections)} of {len(manifests)} objects")
    rest = "; going on without the rest" if rejections else ""
    _say(f"Applied {len(manifests) - len(rejections)} of {len(manifests)} objects{rest}")


def _run(plane: ControlPlane, catalogue: Path | None, seconds: float | None, keep_startup_taints: bool) -> int:
    # Outside the sandbox's own folder, so that it can still be read afterwards.
    with tempfile.NamedTemporaryFile(prefix="nodesmith-controller-", suffix=".log", delete=False) as file:
        log_file = Path(file.name)
    start_controller(plane, log_file, catalogue)
    kubectl = [str(plane.programs["kubectl"]), "--kubeconfig", str(plane.kubeconfig), "get", "nodeclaims,pods", "-A"]
    _say(f"Kubeconfig: {plane.kubeconfig}", f"Controller log: {log_file}", f"Try: {shlex.join(kubectl)}")
    _say("Ctrl-C stops the sandbox and discards the cluster")
    unmet: list[str] = []
    settled = 0

    def finished(status: SandboxStatus) -> bool:
        nonlocal unmet, settled
        show(status)
        if deadline is None:
            return False
        unmet = [waiting_line(group) for group in status.waiting]
        settled = 0 if unmet else settled + 1
        return time.monotonic() > deadline if unmet else settled >= SETTLED_REPORTS

    with live_view(Console()) as show:
        deadline = None if seconds is None else time.monotonic() + seconds
        work = run_stand_ins(plane, log_file, finished, keep_startup_taints=keep_startup_taints)
        stopped_by = asyncio.run(_until_signal(work))
    if stopped_by:
        return 128 + stopped_by
    if unmet:
        _say(f"nodesmith: not every pod runs after {seconds:g} s", *unmet)
        return 1
    _say("Every pod runs")
    return 0


async def _until_signal(work: Coroutine[None, None, None]) -> int:
    """Does the work, and returns the signal that cut it short, or 0."""
    task = asyncio.create_task(work)
    received = 0

    def stop(number: int) -> None:
        nonlocal received
        if not received:
            received = number
            task.cancel()

    for number in _stop_signals():
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([task])
    if not received:
        task.result()
    return received


def _on_stop_signal(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in _stop_signals():
        signal.signal(number, handler)


def _stop_signals() -> list[int]:
    """The signals that stop the sandbox, less those that we were told to ignore, as by nohup."""
    stops = [number for number in signal.Signals if number.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    return [number for number in stops if signal.getsignal(number) != signal.SIG_IGN]


def _say(*lines: str) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)
