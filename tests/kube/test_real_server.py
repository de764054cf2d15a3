import asyncio
from contextlib import aclosing

import pytest
import structlog

from nodesmith.api import kinds
from nodesmith.api.kinds import NODE, NODE_POOL, PDB, POD, Kind
from nodesmith.api.meta import Object
from nodesmith.kube import client, port
from nodesmith.kube.client import connect, path_of
from nodesmith.kube.informer import keep_current
from nodesmith.kube.store import Store
from nodesmith.kube.wrappers import WriteThroughApi
from tests.support import manifests
from tests.support.processes.sandbox import eventually

pytestmark = pytest.mark.control_plane(controllers=["serviceaccount"])

CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps", Object, namespaced=True)


@pytest.fixture
async def api(control_plane):
    eventually(lambda: control_plane.kubectl("get", "serviceaccount/default", "--ignore-not-found"))
    async with connect(control_plane.kubeconfig) as api:
        yield api


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.05)


async def test_any_kind_can_be_created_paged_and_deleted(api, monkeypatch):
    monkeypatch.setattr(client, "PAGE_SIZE", 2)
    made = [await api.create(CONFIG_MAP, {"metadata": {"generateName": "paged-"}}) for _ in range(5)]
    assert {obj.key for obj in (await api.list(CONFIG_MAP)).items} >= {obj.key for obj in made}
    with pytest.raises(port.AlreadyExists):
        await api.create(CONFIG_MAP, {"metadata": {"name": made[0].name}})
    with pytest.raises(port.Conflict):
        await api.delete(CONFIG_MAP, made[0].key, uid=made[1].metadata.uid)
    await api.delete(CONFIG_MAP, made[0].key, uid=made[0].metadata.uid)
    with pytest.raises(port.NotFound):
        await api.get(CONFIG_MAP, made[0].key)
    with pytest.raises(port.NotFound):
        await api.list(Kind("example.com/v1", "Absent", "absents", Object))


async def test_patches_reach_status_and_respect_versions_and_schemas(api):
    pool = await api.create(NODE_POOL, manifests.pool("patched"))
    patched = await api.patch(NODE_POOL, pool.key, {"status": {"resources": {"cpu": "4"}}}, status=True)
    assert patched.status.resources == {"cpu": "4"}
    with pytest.raises(port.Conflict):
        await api.patch(NODE_POOL, pool.key, {"metadata": {"resourceVersion": pool.metadata.resource_version}})
    with pytest.raises(port.Refused, match=r"spec\.weight"):
        await api.patch(NODE_POOL, pool.key, {"spec": {"weight": 1000}})


async def test_evictions(api):
    pod = await api.create(POD, manifests.pod("guarded", schedulerName="nobody"))
    binding = {"metadata": {"name": pod.name}, "target": {"name": "somewhere"}}
    await api.request("POST", path_of(POD, pod.key, "binding"), binding)
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    await api.patch(POD, pod.key, ready, status=True)
    budget = manifests.pdb("guarded", maxUnavailable=0)
    for name, message in (("one", "disruption budget"), ("two", "more than one")):
        await api.create(PDB, budget | {"metadata": {"name": name}})
        with pytest.raises(port.EvictionBlocked, match=message):
            await api.evict(pod)
    for name in ("one", "two"):
        await api.delete(PDB, f"default/{name}")
    await api.evict(pod, dry_run=True)
    with pytest.raises(port.Conflict):
        await api.evict(manifests.typed(POD, {"metadata": {"name": pod.name, "namespace": "default", "uid": "other"}}))
    assert not (await api.get(POD, pod.key)).deleting
    await api.evict(pod)
    assert (await api.get(POD, pod.key)).deleting
    await api.delete(POD, pod.key, grace_seconds=0)
    with pytest.raises(port.NotFound):
        await api.evict(pod)


async def test_the_server_ends_a_quiet_watch_when_asked_and_refuses_an_old_one(api, monkeypatch):
    monkeypatch.setattr(client, "WATCH_SECONDS", 3)
    events = [event async for event in api.watch(kinds.VOLUME, (await api.list(kinds.VOLUME)).version)]
    assert {event.type for event in events} == {"BOOKMARK"}
    async with aclosing(api.watch(NODE_POOL, "1")) as old:
        await anext(old)
        with pytest.raises(port.Expired):
            await anext(old)


async def test_informers_follow_every_kind_across_reconnections(api, monkeypatch):
    monkeypatch.setattr(client, "WATCH_SECONDS", 2)
    store, note = Store(kinds.KWOK_NODE_CLASS), {"note": "one\u0085two"}
    tasks = [asyncio.create_task(keep_current(api, store, kind, structlog.get_logger())) for kind in store.kinds]
    await until(lambda: store.current)
    await asyncio.sleep(2.5)
    await api.create(NODE, {"metadata": {"name": "n", "annotations": note, "finalizers": ["example.com/hold"]}})
    await until(lambda: store.get(NODE, "n"))
    assert store.get(NODE, "n").metadata.annotations == note
    await WriteThroughApi(api, store).delete(NODE, "n")
    assert store.get(NODE, "n").deleting
    await api.patch(NODE, "n", {"metadata": {"finalizers": None}})
    await until(lambda: not store.get(NODE, "n"))
    assert all(task.cancel() for task in tasks)
    await asyncio.wait(tasks)
