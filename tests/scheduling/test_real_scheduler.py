"""Our rules against the real kube-scheduler. NODESMITH_SCHEDULER_CASES sets how many cases are put to both.

A case is one pod and one node. The pod asks for a resource that only that node has, so the scheduler's verdict is about
that node alone, while the others still count as topology domains. A pod that is bound stays, for later cases to meet.
"""

import asyncio
import os
from collections import Counter
from random import Random
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from nodesmith.api import kinds
from nodesmith.api.meta import Object
from nodesmith.cluster import needs, pod_needs
from nodesmith.cluster import pod_needs as requests
from nodesmith.cluster.model import Change, Cluster
from nodesmith.kube.client import connect
from nodesmith.scheduling import rules
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster import random_cluster as r

pytestmark = pytest.mark.control_plane(controllers=[], crds=[])

CASES = int(os.environ.get("NODESMITH_SCHEDULER_CASES", 300))
CASES_PER_CLUSTER = 20
RUNTIME_CLASS = kinds.Kind("node.k8s.io/v1", "RuntimeClass", "runtimeclasses", Object)
# The scheduler names the first plugin that refuses. For these codes, no other plugin can have come first.
PHRASES = {
    "HostPortTaken": "free ports",
    "VolumeAttachLimit": "max volume count",
    "TopologySpread": "topology spread",
    "PodAffinity": "pod affinity rules",
    "PodAntiAffinity": "anti-affinity rules",
}
OTHER_CODES = ("Cordoned", "UntoleratedTaint", "NodeAffinity", "InsufficientResources")
VOLUME_CODES = ("VolumeTopology", "VolumeUnusable", "VolumeInUse")


class Case(NamedTuple):
    changes: list[Change]
    """Since the case before, as the API server returned them."""
    pod: str
    node: str
    refusal: str | None


def ticket(node_name):
    return f"only.test/{node_name}"


def aimed_at(pod, node_name):
    resources = pod["spec"]["containers"][0]["resources"]
    resources["limits"] = resources.get("limits", {}) | {ticket(node_name): "1"}
    return pod


class Examiner:
    def __init__(self, api):
        self.api, self.cases, self._changes = api, [], []

    async def prepare(self):
        for name, labels in r.NAMESPACES.items():
            await self._create(r.namespace(name, labels))
        runtime = {"metadata": {"name": "heavy"}, "handler": "vm", "overhead": {"podFixed": {"cpu": "1500m"}}}
        await self.api.create(RUNTIME_CLASS, runtime)

    async def examine(self, seed):
        maker = r.Maker(Random(seed), f"c{seed}")
        late_claim = await self._build(maker, f"c{seed}")
        for number in range(CASES_PER_CLUSTER):
            pod = maker.pod(f"c{seed}-case{number}")
            pod["spec"] |= maker.maybe(runtimeClassName=(0.1, lambda: "heavy"))
            if number == CASES_PER_CLUSTER - 1:  # last, because with no provisioner it stays half bound
                pod = m.pod(pod["metadata"]["name"], namespace="north", volumes=r.mounts(late_claim.name))
            await self._ask(pod, maker.one(*maker.node_names), late_claim)
        for name in (*maker.node_names, f"c{seed}-gate"):  # pods count for nothing without their nodes
            await self._delete(kinds.NODE, name)

    async def _build(self, maker, prefix):
        zones = maker.some(m.ZONES) if maker.chance(0.7) else ()
        mode = "Immediate" if maker.chance(0.1) else "WaitForFirstConsumer"
        await self._create(r.storage_class(prefix, maker.one(*r.DRIVERS), zones, mode))
        late_claim = await self._create(r.volume_claim(f"{prefix}-late", "north", storageClassName=prefix))
        storage = [*map(maker.csi_node, maker.node_names), *map(maker.volume, maker.volume_homes)]
        for manifest in model.flat([storage, r.bound_volume(f"{prefix}-gate")]):
            await self._create(manifest)
        for number in range(maker.one(2, 6, 10)):
            pod = await self._create(model.bound(maker.pod(f"{prefix}-old{number}"), maker.one(*maker.node_names)))
            if maker.chance(0.2):
                await self.api.delete(kinds.POD, pod.key, grace_seconds=36000)
                self._note(kinds.POD, await self.api.get(kinds.POD, pod.key))
            elif maker.chance(0.1):
                self._note(kinds.POD, await self._set_status(kinds.POD, pod, {"phase": "Succeeded"}))
        for name in maker.node_names:
            await self._add_node(maker.node(name))
        await self._await_scheduler(f"{prefix}-gate")
        return late_claim

    async def _await_scheduler(self, name):
        """Once it binds a pod that needs the newest node and the newest volume, it has seen all that came before."""
        await self._add_node(model.with_metadata(model.plain_node(name), labels={}))
        pod = await self._create(aimed_at(m.pod(name, volumes=r.mounts(name)), name))
        async with asyncio.timeout(120):
            while not (pod := await self.api.get(kinds.POD, pod.key)).spec.node_name:
                await asyncio.sleep(0.02)
        self._note(kinds.POD, pod)

    async def _ask(self, manifest, node_name, late_claim):
        pod = await self._create(aimed_at(manifest, node_name))
        changes, self._changes = self._changes, []
        async with asyncio.timeout(120):
            while not (pod.spec.node_name or pod.unschedulable or await self._is_provisioning(pod, late_claim)):
                await asyncio.sleep(0.005)
                pod = await self.api.get(kinds.POD, pod.key)
        refusal = pod.status.condition("PodScheduled").message if pod.unschedulable else None
        self.cases.append(Case(changes, pod.key, node_name, refusal))
        if pod.spec.node_name:
            self._note(kinds.POD, pod)
        else:
            await self._delete(kinds.POD, pod.key)

    async def _is_provisioning(self, pod, claim):
        if claim.key not in pod.claim_keys:
            return False
        claim = await self.api.get(kinds.VOLUME_CLAIM, claim.key)
        return "volume.kubernetes.io/selected-node" in claim.metadata.annotations

    async def _add_node(self, manifest):
        for size in ("capacity", "allocatable"):
            manifest["status"][size][ticket(manifest["metadata"]["name"])] = "100"
        node = await self._create(manifest)
        without_not_ready = {"spec": {"taints": manifest["spec"].get("taints", [])}}
        self._note(kinds.NODE, await self.api.patch(kinds.NODE, node.key, without_not_ready))

    async def _create(self, manifest):
        kind = model.KINDS[manifest["kind"]]
        obj = await self.api.create(kind, manifest)
        if kind is kinds.VOLUME_CLAIM and "status" in manifest:
            obj = await self._set_status(kind, obj, manifest["status"])
        self._note(kind, obj)
        return obj

    async def _set_status(self, kind, obj, status):
        return await self.api.patch(kind, obj.key, {"status": status}, status=True)

    async def _delete(self, kind, key):
        await self.api.delete(kind, key, grace_seconds=0)
        self._changes.append(Change(kind, key, None))

    def _note(self, kind, obj):
        self._changes.append(Change(kind, obj.key, obj))


@pytest.fixture(scope="module")
def cases(control_plane):
    async def collect():
        async with connect(control_plane.kubeconfig, qps=10_000, burst=10_000) as api:
            examiner = Examiner(api)
            await examiner.prepare()
            for seed in range(-(-CASES // CASES_PER_CLUSTER)):
                await examiner.examine(seed)
            return examiner.cases

    return asyncio.run(collect())


def our_verdicts(cases):
    cluster = Cluster()
    for case in cases:
        cluster.catch_up(case.changes, model.NOW)
        yield case, rules.refusal(cluster, cluster.pods.all[case.pod], cluster.nodes[case.node])


def disagreements(cases):
    return [
        f"{case.pod} on {case.node}: we say {ours}, and it says {case.refusal}"
        for case, ours in our_verdicts(cases)
        if (ours is None) != (case.refusal is None) or (ours and PHRASES.get(ours.code, "") not in case.refusal)
    ]


@pytest.fixture
def its_faults(control_plane, monkeypatch):
    """Gives our rules the faults of this version of the scheduler, and of no other. Ours must suit them all."""
    if tuple(map(int, control_plane.minor_version.split("."))) < (1, 34):
        ports = pod_needs._host_ports  # it overlooks those of sidecars
        monkeypatch.setattr(pod_needs, "_host_ports", lambda spec, name: ports(replace(spec, init_containers=()), name))
        monkeypatch.setattr(needs.PodSelector, "finds", lambda match, pod: match.matches(pod))
    else:

        def finds(match, pod):  # it also tries a namespace selector on no labels
            return match.matches(pod) or match.matches(replace(pod, namespace_labels=()))

        monkeypatch.setattr(needs.PodSelector, "finds", finds)


def test_we_never_count_on_a_node_that_it_refuses(cases):
    assert [(case.pod, case.refusal) for case, ours in our_verdicts(cases) if case.refusal and not ours] == []


def test_we_agree_on_every_case(cases, its_faults):
    assert not (found := disagreements(cases)), "\n".join(found)


def test_the_cases_have_both_verdicts_and_every_reason(cases):
    codes = Counter(ours.code if ours else "fits" for _, ours in our_verdicts(cases))
    print(f"{len(cases)} cases: {dict(codes.most_common())}")
    assert set(codes) == {"fits", *PHRASES, *OTHER_CODES, *VOLUME_CODES}
    assert 0.25 < codes["fits"] / len(cases) < 0.75


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (rules, "spread_floor", lambda *_: 1),
        (needs.HostPort, "clashes_with", lambda port, other: port.port == other.port),
        (needs.PodSelector, "matches", lambda match, pod: needs.satisfied(match.labels or (), dict(pod.labels))),
        (requests, "is_sidecar", lambda _: True),
        (rules, "attach_refusal", lambda *_: None),
    ],
    ids=["no empty domain", "ports by number", "no namespaces", "init summed", "no attach limit"],
)
def test_a_broken_rule_is_caught(cases, its_faults, monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    assert disagreements(cases)
