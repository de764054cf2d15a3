"""The controller's two ports: metrics and profiles on one, probes on the other."""

import asyncio
import errno
import os
import platform
import sys
import threading
import tracemalloc
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from importlib.metadata import version
from traceback import walk_stack
from types import FrameType

import prometheus_client
from aiohttp import web
from prometheus_client.exposition import choose_encoder

from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.files.errors import InputError

_GO_ARCHES = {"x86_64": "amd64", "aarch64": "arm64"}
SAMPLE_EVERY_SECONDS = 0.01
USUAL_SECONDS, MOST_SECONDS = 30, 300
LINES_SHOWN = 100
INDEX = """\
profile?seconds=30  Samples of every thread's stack, folded for a flame graph. Waiting is sampled too.
heap?seconds=30     The memory allocated in that time and still held, by line. The controller is slower meanwhile.
goroutine           Where each thread and each task is now.
"""


def metrics_app(metrics: Metrics, *, profiling: bool = False) -> web.Application:
    prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
    prometheus_client.ProcessCollector(registry=metrics.registry)
    prometheus_client.PlatformCollector(registry=metrics.registry)
    build = {
        "version": version("nodesmith"),
        "goversion": f"python{platform.python_version()}",
        "goarch": _GO_ARCHES.get(platform.machine(), platform.machine()),
        "commit": "unknown",
    }
    metrics.gauge("karpenter_build_info", "Always 1, with the version.", list(build)).labels(**build).set(1)

    async def scrape(_: web.Request) -> web.Response:
        encode, content_type = choose_encoder("text/plain")
        body = await asyncio.to_thread(encode, metrics.snapshot())
        return web.Response(body=body, headers={"Content-Type": content_type})

    app = web.Application()
    app.router.add_get("/metrics", scrape)
    if profiling:
        _add_profiling(app)
    return app


def probes_app(ready: Callable[[], bool]) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readiness(_: web.Request) -> web.Response:
        return await health(_) if ready() else web.Response(status=503, text="the cluster has not been read yet")

    app = web.Application()
    app.router.add_get("/healthz", health)
    app.router.add_get("/readyz", readiness)
    return app


@asynccontextmanager
async def listening(app: web.Application, address: str | None, port: int, flag: str) -> AsyncIterator[int]:
    """Serves on the address, or on all if there is none, and gives the port. Raises InputError."""
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address, port).start()
        except (OSError, UnicodeError) as error:
            code = getattr(error, "errno", None) or 0
            fix = flag if code in (errno.EADDRINUSE, errno.EACCES) else "--bind-address"
            problem = os.strerror(code) if code > 0 else "not an address of this machine"
            raise InputError(f"cannot listen on {address or '*'}:{port}: {problem}; choose another {fix}") from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


def _add_profiling(app: web.Application) -> None:
    """Serves /debug/pprof. The paths are Go's, and the answers are text."""
    busy = asyncio.Lock()

    def timed(measure: Callable[[float], Awaitable[str]]) -> Callable[[web.Request], Awaitable[web.Response]]:
        async def answer(request: web.Request) -> web.Response:
            seconds = _seconds(request.query.get("seconds", str(USUAL_SECONDS)))
            if busy.locked():
                raise web.HTTPConflict(text="another profile is being taken\n")
            async with busy:
                return web.Response(text=await measure(seconds))

        return answer

    async def index(_: web.Request) -> web.Response:
        return web.Response(text=INDEX)

    async def stacks(_: web.Request) -> web.Response:
        return web.Response(text=_folded(Counter([*_thread_stacks(), *map(_task_stack, asyncio.all_tasks())])))

    for path, handler in {"": index, "profile": timed(_profile), "heap": timed(_heap), "goroutine": stacks}.items():
        app.router.add_get(f"/debug/pprof/{path}", handler)


def _seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= MOST_SECONDS:
            return float(text)
    raise web.HTTPBadRequest(text=f"seconds: {text!r} is not a number above 0 and up to {MOST_SECONDS}\n")


async def _profile(seconds: float) -> str:
    samples, over = Counter[str](), threading.Event()

    def sample() -> None:
        samples.update(_thread_stacks(threading.get_ident()))
        while not over.wait(SAMPLE_EVERY_SECONDS):
            samples.update(_thread_stacks(threading.get_ident()))

    sampler = asyncio.get_running_loop().run_in_executor(None, sample)
    try:
        await asyncio.sleep(seconds)
    finally:
        over.set()
    await sampler
    return _folded(samples)


async def _heap(seconds: float) -> str:
    """The memory allocated in this time and still held, or in the process's life with PYTHONTRACEMALLOC set."""
    was_tracing = tracemalloc.is_tracing()
    if not was_tracing:
        tracemalloc.start()
    try:
        await asyncio.sleep(seconds)
        snapshot = tracemalloc.take_snapshot()
    finally:
        if not was_tracing:
            tracemalloc.stop()
    lines = await asyncio.to_thread(snapshot.statistics, "lineno")
    return "".join(f"{line.traceback} {line.size}\n" for line in lines[:LINES_SHOWN])


def _thread_stacks(but: int = 0) -> Iterator[str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, top in sys._current_frames().items():
        if ident != but:
            frames = [_location(frame) for frame, _ in walk_stack(top)]
            yield ";".join((names.get(ident, "thread"), *reversed(frames)))


def _task_stack(task: asyncio.Task[object]) -> str:
    locations, awaited = ["task"], task.get_coro()
    while frame := getattr(awaited, "cr_frame", None):
        locations.append(_location(frame))
        awaited = getattr(awaited, "cr_await")  # noqa: B009
    return ";".join(locations)


def _location(frame: FrameType) -> str:
    return f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"


def _folded(stacks: Counter[str]) -> str:
    return "".join(f"{stack} {count}\n" for stack, count in stacks.most_common())
