"""Writes a planned launch as a NodeClaim."""

import asyncio
import itertools
from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Any

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.api.core.quantity import format_resources
from nodesmith.api.drift_hash import HASH_VERSION, pool_hash
from nodesmith.api.history import LAUNCH
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.meta import Json
from nodesmith.cluster.buffers import buffer_of
from nodesmith.controllers.nodeclaim.writes import log_fields
from nodesmith.controllers.runtime.context import Context
from nodesmith.kube.port import DENIED, AlreadyExists, ApiError, Refused
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.placement.planned_for import write_record

FIRST_PAUSE = timedelta(seconds=10)
_NAME_LETTERS = "bcdfghjklmnpqrstvwxz2456789"


def name_claims(ctx: Context, launches: Iterable[Launch]) -> dict[str, Launch]:
    """Gives each launch an unused name. The server does not name it, so that a lost reply can be looked up."""
    named: dict[str, Launch] = {}
    for launch in launches:
        prefix = launch.pool.name[:57].rstrip(".")
        names = (f"{prefix}-{''.join(ctx.random.choices(_NAME_LETTERS, k=5))}" for _ in itertools.count())
        named[next(name for name in names if name not in named and not ctx.store.get(kinds.NODE_CLAIM, name))] = launch
    return named


def pool_is_unchanged(ctx: Context, launch: Launch) -> bool:
    pool, planned = ctx.store.get(kinds.NODE_POOL, launch.pool.name), launch.pool
    return bool(pool and not pool.deleting and (pool.metadata.uid, pool.spec) == (planned.metadata.uid, planned.spec))


async def launch_claim(ctx: Context, name: str, launch: Launch) -> bool:
    """Creates a claim that is part of no move, unless its plan is stale. Returns whether it was made."""
    if not (ctx.store.current and pool_is_unchanged(ctx, launch)):
        return False
    try:
        await create_claim(ctx, launch, name, "provisioned")
    except ApiError as error:
        ctx.log.error("could not create a nodeclaim", NodePool={"name": launch.pool.name}, error=str(error))
        if isinstance(error, Refused) and not isinstance(error, AlreadyExists) and error.status in DENIED:
            ctx.launch_failures.pool_failed(launch.pool.name, f"the API server refused its claim: {error}", FIRST_PAUSE)
        return False
    return True


async def launch_claims(ctx: Context, launches: Iterable[Launch]) -> None:
    await asyncio.gather(*(launch_claim(ctx, name, launch) for name, launch in name_claims(ctx, launches).items()))


async def create_claim(
    ctx: Context,
    launch: Launch,
    name: str,
    reason: str,
    annotations: Mapping[str, str] | None = None,
    saving: float | None = None,
) -> NodeClaim:
    """Creates and reports a claim. `reason` is the metric's label, and `saving` that of the move that it is for."""
    claim = await ctx.api.create(kinds.NODE_CLAIM, claim_manifest(launch, name, annotations or {}))
    ctx.log.info(
        "created nodeclaim",
        **log_fields(claim),
        reason=reason,
        requests=claim.spec.resources.requests,
        offering="/".join(launch.offering),
        price=launch.price,
        pods=len(launch.pods),
    )
    buffers = filter(None, dict.fromkeys(buffer_of(state.pod) for state in launch.pods))
    ctx.record(
        LAUNCH,
        reason,
        "created",
        move=claim.metadata.annotations.get(keys.REPLACES, ""),
        saving=saving,
        pods=tuple(state.pod.key for state in launch.pods if not buffer_of(state.pod)),
        why=", ".join(f"for capacitybuffer {key}" for key in buffers),
        claim=name,
        pool=launch.pool.name,
        offering="/".join(launch.offering),
        price=launch.price,
    )
    ctx.metrics.counter(
        "karpenter_nodeclaims_created_total",
        "NodeClaims that the controller created.",
        ["reason", "nodepool", "min_values_relaxed"],
    ).labels(reason, launch.pool.name, claim.metadata.annotations[keys.MIN_VALUES_RELAXED]).inc()
    return claim


def claim_manifest(launch: Launch, name: str, annotations: Mapping[str, str]) -> Json:
    pool = launch.pool
    template = pool.spec.template
    owner = {"apiVersion": kinds.NODE_POOL.api_version, "kind": kinds.NODE_POOL.name, "name": pool.name}
    return {
        "metadata": {
            "name": name,
            "generateName": f"{pool.name}-",
            "labels": (template.metadata.labels or {}) | launch.labels,
            "annotations": {
                **(template.metadata.annotations or {}),
                **annotations,
                **dict.fromkeys(launch.overlaid, "true"),
                keys.POOL_HASH: pool_hash(pool),
                keys.POOL_HASH_VERSION: HASH_VERSION,
                keys.MIN_VALUES_RELAXED: str(launch.min_values_relaxed).lower(),
                keys.PLANNED_FOR: write_record(launch.pods),
                keys.ZONE_ORDER: ",".join(launch.zone_order),
            },
            "ownerReferences": [owner | {"uid": pool.metadata.uid, "blockOwnerDeletion": True}],
            "finalizers": [keys.TERMINATION],
        },
        "spec": {
            **_as_json(template.spec),
            "expireAfter": template.spec.expire_after,
            "requirements": _as_json(launch.requirements),
            "resources": {"requests": format_resources(launch.requests)},
        },
    }


def _as_json(value: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(value))
