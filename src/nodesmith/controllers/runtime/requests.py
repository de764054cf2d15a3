"""Requests to the API server that several controllers make."""

import asyncio
from collections.abc import Awaitable, Iterable

import msgspec

from nodesmith.api import keys
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json
from nodesmith.controllers.runtime.context import Context
from nodesmith.kube.port import NotFound, if_unchanged


async def edit(ctx: Context, kind: Kind[T], obj: T, *, spec: Json | None = None, **metadata: object) -> T:
    """Patches the object, provided that it is still as we saw it. Otherwise raises Conflict."""
    patch = if_unchanged(obj, metadata=metadata)
    return await ctx.api.patch(kind, obj.key, msgspec.to_builtins(patch | ({"spec": spec} if spec else {})))


async def remove_finalizer(ctx: Context, kind: Kind[T], obj: T) -> None:
    await edit(ctx, kind, obj, finalizers=[name for name in obj.metadata.finalizers if name != keys.TERMINATION])
    if obj.deleting and obj.metadata.finalizers == (keys.TERMINATION,):
        ctx.store.forget(kind, obj)


async def fetch(ctx: Context, kind: Kind[T], key: str) -> T | None:
    """The object as the server has it, for decisions that a lagging watch must not cause."""
    try:
        return await ctx.api.get(kind, key)
    except NotFound:
        return None


async def all_of(requests: Iterable[Awaitable[None]]) -> None:
    """Lets every request end before it raises the first failure."""
    for outcome in await asyncio.gather(*requests, return_exceptions=True):
        if outcome is not None:
            raise outcome
