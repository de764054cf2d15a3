"""The controller's two ports: metrics on one, probes on the other."""

import asyncio
import errno
import os
import platform
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version

import prometheus_client
from aiohttp import web
from prometheus_client.exposition import choose_encoder

from nodesmith.cli.service.profiling import add_profiling
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.files.errors import InputError

_GO_ARCHES = {"x86_64": "amd64", "aarch64": "arm64"}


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
        add_profiling(app)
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
