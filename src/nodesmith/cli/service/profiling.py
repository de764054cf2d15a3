"""/debug/pprof, for `--enable-profiling`. The paths are Go's, and the answers are text."""

import asyncio
import sys
import threading
import tracemalloc
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from traceback import walk_stack
from types import FrameType

from aiohttp import web

SAMPLE_EVERY_SECONDS = 0.01
USUAL_SECONDS, MOST_SECONDS = 30, 300
LINES_SHOWN = 100
INDEX = """\
profile?seconds=30  Samples of every thread's stack, folded for a flame graph. Waiting is sampled too.
heap?seconds=30     The memory allocated in that time and still held, by line. The controller is slower meanwhile.
goroutine           Where each thread and each task is now.
"""


def add_profiling(app: web.Application) -> None:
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
    try:
        if 0 < float(text) <= MOST_SECONDS:
            return float(text)
    except ValueError:
        pass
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
