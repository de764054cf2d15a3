import asyncio
from collections import Counter
from random import Random

import pytest
from structlog.testing import capture_logs

from nodesmith.api import keys
from nodesmith.api.core.quantity import format_resources
from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE, NODE_CLAIM
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.kube.port import ApiError
from nodesmith.providers.kwok.catalogue import builtin_types
from nodesmith.providers.kwok.provider import KwokProvider
from nodesmith.providers.port import InsufficientCapacity, ProviderError
from nodesmith.sim.apiserver.client import SimClient, SimNetwork
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.loop import VirtualClock
from nodesmith.sim.observer import USER
from tests.support.controllers.bench import virtual
from tests.support.manifests import CLASS_REF, ZONES, among, node_class, small_catalogue


class Cloud:
    """The provider alone, with the test in the part of the lifecycle controller."""

    def __init__(self, delay="30s", types=None, network=None):
        self.server = ApiServer(VirtualClock(), Random(1))
        self.node_class = self.server.create(KWOK_NODE_CLASS, node_class(delay=delay), USER)
        self._types, self._network, self._task = types or small_catalogue(), network, None
        self.restart()

    def restart(self):
        if self._task:
            self._task.cancel()
        self.provider = KwokProvider(SimClient(self.server, network=self._network), self.server.clock, self._types)
        self._task = asyncio.create_task(self.provider.run())

    def claim(self, *requirements, name="c", labels=None, cpu="1"):
        meta = {"name": name, "labels": labels or {}, "annotations": {"note": "kept"}, "finalizers": [keys.TERMINATION]}
        spec = {"nodeClassRef": CLASS_REF, "requirements": list(requirements), "resources": {"requests": {"cpu": cpu}}}
        return self.server.create(NODE_CLAIM, {"metadata": meta, "spec": spec}, USER)

    async def launch(self, claim, avoid=(), record=True):
        instance = await self.provider.launch(claim, self.node_class, set(avoid))
        if record:
            self.server.patch(NODE_CLAIM, claim.name, {"metadata": {"labels": dict(instance.labels)}}, USER)
            sizes = {part: format_resources(getattr(instance, part)) for part in ("capacity", "allocatable")}
            launched = [{"type": "Launched", "status": "True"}]
            self.server.set_conditions(NODE_CLAIM, claim.name, launched, USER, providerID=instance.provider_id, **sizes)
        return instance

    async def registered(self):
        instance = await self.launch(self.claim())
        await asyncio.sleep(31)
        (node,) = self.nodes
        self.server.patch(NODE, node.name, {"metadata": {"finalizers": [keys.TERMINATION]}}, USER)
        self.server.patch(NODE_CLAIM, "c", {"status": {"nodeName": node.name}}, USER, status=True)
        return instance, node

    async def listed(self):
        return [(instance.provider_id, instance.claim_uid) for instance in await self.provider.instances()]

    @property
    def nodes(self):
        return list(self.server.all(NODE).values())


@virtual
async def test_the_node_appears_after_the_delay_with_karpenters_labels_and_its_true_size():
    cloud = Cloud(types=builtin_types())
    claim = cloud.claim(among(keys.ZONE, "test-zone-b"), among("team", "a"), labels={keys.NODE_POOL: "p"}, cpu="1")
    instance = await cloud.launch(claim)
    await asyncio.sleep(29)
    assert not cloud.nodes
    assert await cloud.listed() == [(instance.provider_id, claim.metadata.uid)]
    await asyncio.sleep(2)
    (node,) = cloud.nodes
    assert await cloud.listed() == [(f"kwok://{node.name}", claim.metadata.uid)]
    assert node.name.startswith("kwok-c-")
    assert node.metadata.labels == {
        "team": "a",
        keys.NODE_POOL: "p",
        keys.HOSTNAME: "c",
        keys.INSTANCE_TYPE: "c-2x-amd64-linux",
        keys.ARCH: "amd64",
        keys.OS: "linux",
        keys.ZONE: "test-zone-b",
        keys.CAPACITY_TYPE: "spot",
        "karpenter.kwok.sh/kwoknodeclass": "default",
        "karpenter.kwok.sh/instance-cpu": "2",
        "karpenter.kwok.sh/instance-memory": "4Gi",
        "karpenter.kwok.sh/instance-family": "c",
        "karpenter.kwok.sh/instance-size": "2",
        "kwok.x-k8s.io/node": "fake",
        "kwok-partition": "a",
        "beta.kubernetes.io/arch": "amd64",
        "beta.kubernetes.io/os": "linux",
        "beta.kubernetes.io/instance-type": "c-2x-amd64-linux",
        "failure-domain.beta.kubernetes.io/zone": "test-zone-b",
        "eks-node-viewer/instance-price": "0.038006",
    }
    assert node.metadata.annotations.items() >= {"note": "kept", "kwok.x-k8s.io/node": "fake"}.items()
    assert str(node.spec.taints[0]) == "karpenter.sh/unregistered:NoExecute"
    assert node.status.capacity == {"cpu": "2", "memory": "4Gi", "pods": "32", "ephemeral-storage": "20Gi"}
    assert (node.status.allocatable["cpu"], node.status.allocatable["memory"]) == ("1900m", "4086Mi")
    assert "addresses" not in cloud.server.body(NODE, node.name)["status"]


@virtual
async def test_equal_prices_spread_over_zones():
    cloud = Cloud()
    zones = Counter([(await cloud.launch(cloud.claim(name=f"c{n}"))).labels[keys.ZONE] for n in range(90)])
    assert min(zones[zone] for zone in ZONES) >= 20


@virtual
async def test_labels_on_the_claim_and_offerings_to_avoid_narrow_the_choice():
    cloud = Cloud()
    instance = await cloud.launch(cloud.claim(labels={keys.ZONE: "zc"}), [OfferingKey("s2", "zc", "on-demand")])
    assert (instance.labels[keys.INSTANCE_TYPE], instance.labels[keys.ZONE]) == ("s4", "zc")


@pytest.mark.parametrize(("cpu", "cause", "refused"), [("17", "no instance type", 0), ("16", "has capacity", 3)])
@virtual
async def test_nothing_to_launch(cpu, cause, refused):
    cloud = Cloud()
    with pytest.raises(InsufficientCapacity, match=cause) as caught:
        await cloud.launch(cloud.claim(cpu=cpu), [OfferingKey("s16", zone, "on-demand") for zone in ZONES])
    assert len(caught.value.refused) == refused
    assert await cloud.listed() == []


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("wait", [1, 40])
@pytest.mark.parametrize("record", [False, True])
@virtual
async def test_a_second_launch_gives_the_same_instance(restart, wait, record):
    cloud = Cloud()
    await asyncio.sleep(1)  # the claim is newer than the provider
    first = await cloud.launch(cloud.claim(), record=record)
    await asyncio.sleep(wait)
    if restart:
        cloud.restart()
    left_a_trace = record or wait > 30 or not restart
    sold_out = [OfferingKey.of(first.labels)] if left_a_trace else []  # so that choosing afresh would show
    second = await cloud.launch(cloud.server.get(NODE_CLAIM, "c"), sold_out)
    assert (second.provider_id, second.labels, second.capacity) == (first.provider_id, first.labels, first.capacity)
    await asyncio.sleep(60)
    assert len(cloud.nodes) == 1


@virtual
async def test_a_boot_goes_on_across_a_restart():
    cloud = Cloud()
    instance = await cloud.launch(cloud.claim())
    await asyncio.sleep(20)
    cloud.restart()
    assert await cloud.listed() == [(instance.provider_id, instance.claim_uid)]
    await asyncio.sleep(9)
    assert not cloud.nodes
    await asyncio.sleep(2)
    assert [node.metadata.labels for node in cloud.nodes] == [keys.with_aliases(instance.labels)]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("wait", [1, 29.985, 29.992, 29.997, 30.002, 30.007, 40])
@virtual
async def test_a_terminated_instance_has_no_node_whenever_it_was_ended(wait, restart):
    cloud = Cloud()
    instance = await cloud.launch(cloud.claim())
    await asyncio.sleep(wait)
    while not await cloud.provider.terminate(instance.provider_id):
        await asyncio.sleep(1)
    assert not cloud.nodes
    if restart:
        cloud.restart()
    await asyncio.sleep(120)
    assert (cloud.nodes, await cloud.listed()) == ([], [])


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("name_reused", [False, True])
@virtual
async def test_a_deleted_claim_gets_no_node(restart, name_reused):
    cloud = Cloud()
    await cloud.launch(cloud.claim())
    cloud.server.delete(NODE_CLAIM, "c", USER)
    if name_reused:
        cloud.server.patch(NODE_CLAIM, "c", {"metadata": {"finalizers": None}}, USER)
        cloud.claim()
    if restart:
        cloud.restart()
    await asyncio.sleep(120)
    assert (cloud.nodes, await cloud.listed()) == ([], [])


@virtual
async def test_a_draining_node_is_an_instance_until_it_is_terminated():
    cloud = Cloud()
    instance, node = await cloud.registered()
    cloud.server.delete(NODE, node.name, USER)
    assert len(await cloud.listed()) == 1
    assert await cloud.provider.terminate(instance.provider_id)
    cloud.restart()
    assert await cloud.listed() == []
    assert await cloud.provider.terminate(instance.provider_id)
    assert [node.metadata.finalizers for node in cloud.nodes] == [(keys.TERMINATION,)]


@virtual
async def test_an_orphan_is_removed_despite_our_finalizer():
    cloud = Cloud()
    instance, _ = await cloud.registered()
    cloud.server.patch(NODE_CLAIM, "c", {"metadata": {"finalizers": None}}, USER)
    cloud.server.delete(NODE_CLAIM, "c", USER)
    assert await cloud.provider.terminate(instance.provider_id)
    assert not cloud.nodes


@virtual
async def test_a_registered_node_that_vanished_is_not_made_again():
    cloud = Cloud()
    _, node = await cloud.registered()
    cloud.server.patch(NODE, node.name, {"metadata": {"finalizers": None}}, USER)
    cloud.server.delete(NODE, node.name, USER)
    cloud.restart()
    await asyncio.sleep(60)
    assert (cloud.nodes, await cloud.listed()) == ([], [])


@pytest.mark.parametrize(
    ("provider_id", "labels"), [("kwok://n", {}), ("aws:///n", {"karpenter.kwok.sh/kwoknodeclass": "default"})]
)
@virtual
async def test_other_nodes_are_neither_listed_nor_removed(provider_id, labels):
    cloud = Cloud()
    cloud.server.create(NODE, {"metadata": {"name": "n", "labels": labels}, "spec": {"providerID": provider_id}}, USER)
    assert await cloud.listed() == []
    await cloud.provider.terminate("kwok://n")
    await cloud.provider.terminate(provider_id)
    assert len(cloud.nodes) == 1


class Outage(SimNetwork):
    down = False

    async def send(self, request, perform):
        if self.down:
            raise ApiError("no route")
        return await super().send(request, perform)


@virtual
async def test_the_first_launch_of_a_new_claim_makes_no_request():
    network = Outage()
    cloud = Cloud(network=network)
    await asyncio.sleep(1)
    network.down = True
    assert (await cloud.launch(cloud.claim())).labels[keys.INSTANCE_TYPE] == "s2"


@pytest.mark.parametrize("joins", [False, True])
@virtual
async def test_an_instance_that_has_ended_is_forgotten(joins):
    network = Outage()
    cloud = Cloud(network=network)
    await asyncio.sleep(1)
    claim = cloud.claim()
    instance = await cloud.launch(claim, record=False)
    if not joins:
        cloud.server.delete(NODE_CLAIM, "c", USER)
    await asyncio.sleep(40)
    if joins:
        assert await cloud.provider.terminate(instance.provider_id)
    network.down = True  # so looking for its node would fail
    assert (await cloud.launch(claim, record=False)).launched_at > instance.launched_at


@virtual
async def test_an_outage_delays_the_node_and_is_never_an_empty_answer():
    network = Outage()
    cloud = Cloud(network=network)
    instance = await cloud.launch(cloud.claim())
    network.down = True
    with capture_logs() as logs:
        await asyncio.sleep(60)
    assert logs[0]["event"] == "could not create a node"
    cloud.restart()
    for call in (cloud.provider.instances(), cloud.provider.terminate(instance.provider_id)):
        with pytest.raises(ProviderError, match="no route"):
            await call
    await asyncio.sleep(10)
    network.down = False
    await asyncio.sleep(31)
    assert len(cloud.nodes) == 1


@virtual
async def test_a_node_that_karpenter_made_is_known_by_its_owner():
    cloud = Cloud()
    uid = cloud.claim().metadata.uid
    cloud.server.patch(NODE_CLAIM, "c", {"status": {"providerID": "kwok://n", "nodeName": "n"}}, USER, status=True)
    owner = {"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "name": "c", "uid": uid}
    meta = {
        "name": "n",
        "labels": {"karpenter.kwok.sh/kwoknodeclass": "default"},
        "ownerReferences": [owner],
        "finalizers": [keys.TERMINATION],
    }
    cloud.server.create(NODE, {"metadata": meta, "spec": {"providerID": "kwok://n"}}, USER)
    assert await cloud.listed() == [("kwok://n", uid)]
    assert await cloud.provider.terminate("kwok://n")
    assert [(node.deleting, node.metadata.finalizers) for node in cloud.nodes] == [(True, (keys.TERMINATION,))]
