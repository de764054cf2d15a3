"""What a pod's volumes, owner, tolerations and features mean is the same in a snapshot, also under other names."""

import pytest

from nodesmith.api import keys
from nodesmith.inputs import load
from nodesmith.scheduling.rules import refusal
from tests.analysis.snapshot.test_snapshot import snapshot
from tests.api.core.test_pods import named, required
from tests.cluster.test_features import RESTART_ALL, restarting
from tests.cluster.test_volumes import BY_AGENT, SCRATCH, STATIC, premade, where
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster import random_cluster as r
from tests.support.inputs.sources import loaded

ON_A = {keys.HOSTNAME: "acme-a"}
NODES = [model.plain_node(name, labels={keys.ZONE: "za"}) for name in ("acme-a", "acme-b")]
DATA, USES_DATA = r.volume_claim("acme-data", storageClassName="fast"), m.pod("p", volumes=r.mounts("acme-data"))
CHOSEN = model.with_metadata(DATA, annotations={"volume.kubernetes.io/selected-node": "acme-b"})
SLA = {"key": "acme-sla", "effect": "NoSchedule"}
INLINE = [{"name": "v", "awsElasticBlockStore": {"volumeID": "aws://za/vol-acme"}}]
LOCAL = where(keys.HOSTNAME, "acme-a")
CASES = {
    "scratch": (
        [model.bound(m.pod("p", volumes=SCRATCH), "acme-a"), r.bound_volume("p-v", LOCAL), r.storage_class("fast")],
        [None, None],
    ),
    "scratch whose class is left out": (
        [
            model.with_metadata(model.bound(m.pod("p", volumes=SCRATCH), "acme-a"), uid="u"),
            r.bound_volume("p-v", LOCAL),
        ],
        [None, None],
    ),
    "pending with scratch": (
        [m.pod("p", volumes=SCRATCH), r.bound_volume("p-v", LOCAL), r.storage_class("fast")],
        [None, "VolumeTopology"],
    ),
    "selected node": ([USES_DATA, CHOSEN, r.storage_class("fast")], ["VolumeTopology", None]),
    "reserved volume": (
        [USES_DATA, DATA, STATIC, premade("v", LOCAL, claimRef={"namespace": "default", "name": "acme-data"})],
        [None, "VolumeTopology"],
    ),
    "published disk": ([USES_DATA, DATA, STATIC, premade("v", LOCAL, BY_AGENT)], [None, "VolumeAttachLimit"]),
    "inline": ([m.pod("p", volumes=INLINE), r.csi_node("acme-a", {"ebs.csi.aws.com": 0})], ["VolumeAttachLimit", None]),
    "number": (
        [
            m.pod("p", tolerations=[SLA | {"operator": "Gt", "value": "950"}]),
            [node | {"spec": {"taints": [SLA | {"value": v}]}} for node, v in zip(NODES, ("1000", "96"), strict=True)],
        ],
        [None, "UntoleratedTaint"],
    ),
    "feature": (
        [restarting(), NODES[0] | {"status": NODES[0]["status"] | {"declaredFeatures": [RESTART_ALL]}}],
        [None, "NodeFeature"],
    ),
}


def versions(folder, *manifests):
    objects = {(obj["kind"], obj["metadata"]["name"]): obj for obj in model.flat([NODES, manifests])}
    yield (source := loaded(folder, *objects.values())).cluster
    yield load([snapshot(source, folder)]).cluster
    path = snapshot(source, folder, anonymize=True)
    assert "acme" not in path.read_text()
    yield load([path]).cluster


@pytest.mark.parametrize("case", CASES)
def test_nodes_give_the_same_verdicts(tmp_path, case):
    manifests, expected = CASES[case]
    for cluster in versions(tmp_path, manifests):
        (state,) = cluster.pods.all.values()
        verdicts = (refusal(cluster, state, node) for _, node in sorted(cluster.nodes.items()))
        assert [why and why.code for why in verdicts] == expected


@pytest.mark.parametrize(
    ("owner", "pin", "presumed"),
    [
        ("acmeNodeAgent", {"nodeSelector": ON_A}, False),
        ("acmeAgent", {"nodeSelector": ON_A}, True),
        ("acmeAgent", required(named("acme-a")), False),
        ("acmeNotebook", required(named("acme-a")), True),
    ],
)
def test_an_agent_stays_a_daemon_and_no_more_certain(tmp_path, owner, pin, presumed):
    agent = model.owned(model.bound(m.pod("p", **pin), "acme-a"), owner, "x")
    for cluster in versions(tmp_path, agent):
        assert [(s.pod.is_daemon, s.pod.is_presumed_agent) for s in cluster.pods.all.values()] == [(True, presumed)]


@pytest.mark.parametrize(("owner", "warned"), [("Workflow", True), ("ReplicaSet", False)])
def test_a_snapshot_without_restart_policies_says_so_and_so_does_its_copy(tmp_path, owner, warned):
    def warns(path):
        return any("restartPolicy" in notice for notice in load([path]).notices)

    path = snapshot(loaded(tmp_path, *NODES, model.owned(model.bound(m.pod("p"), "acme-a"), owner, "x")), tmp_path)
    assert not warns(path)
    path.write_text(path.read_text().replace(',"hasRestartPolicies":true', ""))
    assert (warns(path), warns(snapshot(load([path]), tmp_path))) == (warned, warned)
