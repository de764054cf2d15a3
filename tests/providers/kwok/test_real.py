"""The provider and the pool controller against a real API server, which checks what they write."""

import asyncio
from random import Random

import pytest
import structlog

from nodesmith.api import keys
from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE, NODE_CLAIM, NODE_POOL
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.nodepool.controller import NodePoolController
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.operator import Operator
from nodesmith.kube.client import connect
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.informer import keep_current
from nodesmith.providers.kwok.catalogue import builtin_types
from nodesmith.providers.kwok.provider import KwokProvider
from tests.support.manifests import CLASS_REF, node_class, pool

pytestmark = pytest.mark.control_plane(controllers=[])


async def eventually(look):
    async with asyncio.timeout(60):
        while not (found := look()):
            await asyncio.sleep(0.05)
    return found


async def test_a_pool_counts_a_launched_node_until_it_is_terminated(control_plane):
    control_plane.apply(node_class(), pool())
    async with connect(control_plane.kubeconfig) as api, asyncio.TaskGroup() as group:
        clock, log = SystemClock(), structlog.get_logger()
        provider = KwokProvider(api, clock, builtin_types())
        parts = {"clock": clock, "random": Random(1), "settings": Settings(), "log": log, "metrics": Metrics()}
        ctx = Operator(api=api, provider=provider, offload=None, **parts).context
        loops = [
            provider.run(),
            NodePoolController(ctx).run(),
            *(keep_current(api, ctx.store, k, log) for k in ctx.store.kinds),
        ]
        tasks = [group.create_task(loop) for loop in loops]
        await eventually(lambda: (seen := ctx.store.get(NODE_POOL, "default")) and seen.status.is_true("Ready"))

        meta = {"name": "long-" * 20 + "name", "labels": {keys.NODE_POOL: "default"}}
        claim = await api.create(
            NODE_CLAIM, {"metadata": meta, "spec": {"nodeClassRef": CLASS_REF, "requirements": []}}
        )
        instance = await provider.launch(claim, await api.get(KWOK_NODE_CLASS, "default"), set())
        await api.patch(NODE_CLAIM, claim.name, {"status": {"providerID": instance.provider_id}}, status=True)
        (node,) = await eventually(lambda: list(ctx.store.all(NODE)))
        await eventually(lambda: ctx.store.get(NODE_POOL, "default").status.resources.get("memory") == "2Gi")
        assert [(i.claim_uid, i.allocatable) for i in await provider.instances()] == [
            (claim.metadata.uid, instance.allocatable)
        ]

        await api.patch(NODE, node.name, {"metadata": {"finalizers": [keys.TERMINATION]}})
        assert await provider.terminate(instance.provider_id)
        assert (await api.get(NODE, node.name)).metadata.finalizers == (keys.TERMINATION,)
        assert await KwokProvider(api, clock, builtin_types()).instances() == []
        await eventually(lambda: ctx.store.get(NODE_POOL, "default").status.nodes == 0)
        for task in tasks:
            task.cancel()
