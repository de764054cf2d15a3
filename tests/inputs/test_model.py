"""What the planners are given for manifests, dumps, edits and mistakes."""

from datetime import timedelta

import pytest

from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.api import keys, kinds
from nodesmith.api.karpenter import DRIFTED
from nodesmith.api.unstructured import merged
from nodesmith.files import json_stream, manifests
from nodesmith.files.errors import InputError
from nodesmith.inputs import load
from tests.support import manifests as m
from tests.support.aws.account import account  # noqa: F401
from tests.support.aws.ec2_classes import ec2_class
from tests.support.inputs import dumps
from tests.support.inputs.sources import as_written, loaded, only, plan_of, saved, small_dump, told, without
from tests.support.sim.simulating import write_small_catalogue

DUMP = small_dump()
[POOL], [CLASS] = (map(as_written, only(kind, DUMP)) for kind in ("NodePool", "EC2NodeClass"))


@pytest.fixture
def small(tmp_path):
    """With four instance types, which is quicker."""
    catalogue = write_small_catalogue(tmp_path)
    return lambda *objects: loaded(tmp_path, *objects, catalogue=catalogue)


def drifts(source):
    return [c.status.condition(DRIFTED).reason for c in source.all(kinds.NODE_CLAIM) if c.status.is_true(DRIFTED)]


def job(name, **spec):
    return m.workload("Job", name, "1", spec) | {"apiVersion": "batch/v1"}


def test_workloads_without_pods_are_pending_pods(small):
    database = m.stateful_set("db", 2, priorityClassName="high")
    database["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}}]
    high = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 7}
    jobs = job("few", parallelism=3, completions=1), job("held", suspend=True)
    source = small(m.pool(), m.deployment("web", 2), m.deployment("off", 0), database, high, *jobs, m.pod("bare"))
    pods = {pod.name: pod for pod in source.all(kinds.POD)}
    assert list(pods) == ["bare", "db-0", "db-1", "few-0", "web-0", "web-1"]
    assert all(pod.unschedulable for pod in pods.values())
    assert (pods["db-1"].claim_keys, pods["db-1"].spec.priority) == (["default/data-db-1"], 7)
    assert sorted(pod for launch in plan_of(source)["launches"] for pod in launch["pods"]) == [
        f"default/{p}" for p in pods
    ]


def test_a_workload_with_pods_adds_only_the_replicas_that_it_lacks(small):
    before = {pod.key for pod in small(*DUMP).all(kinds.POD)}
    have = sum(key.startswith("team-1/") for key in before)
    wanted = merged(m.deployment("service-1", have + 2), {"metadata": {"namespace": "team-1"}})
    added = {pod.key for pod in small(*DUMP, wanted).all(kinds.POD)} - before
    assert added == {"team-1/service-1-0", "team-1/service-1-1"}


def test_a_full_dump_is_judged_at_its_own_time_and_needs_no_warning(tmp_path):
    pinned = merged(m.deployment("service-0", 0), {"metadata": {"namespace": "team-0", "uid": "1"}})
    source = loaded(tmp_path, *DUMP, pinned)
    assert (source.warnings, drifts(source), source.now) == ([], [], dumps.BORN + timedelta(days=7))
    assert [source.cluster.price_of(node) for node in source.cluster.nodes.values()] == [0.386192] * 3


RELABELLED = merged(POOL, {"spec": {"template": {"metadata": {"labels": {"team": "a"}}}}})
ARM = merged(POOL, {"spec": {"template": {"spec": {"requirements": [m.among(keys.ARCH, "arm64")]}}}})


@pytest.mark.parametrize(
    ("edit", "lacking", "reason"),
    [
        (POOL, "", None),
        (CLASS, "", None),
        (merged(POOL, {"spec": {"weight": 5}}), "NodeClaim", None),
        (RELABELLED, "", "NodePoolDrifted"),
        (RELABELLED, "NodeClaim", "NodePoolDrifted"),
        (ARM, "", "RequirementsDrifted"),
        (merged(CLASS, {"spec": {"userData": "echo"}}), "", "NodeClassDrift"),
    ],
)
def test_an_edit_drifts_what_the_controllers_would(small, edit, lacking, reason):
    assert drifts(small(*without(lacking, DUMP), edit)) == ([reason] * 3 if reason else [])


def test_removing_a_label_from_karpenters_pool_drifts_its_claims(small):
    stamp = {"metadata": {"annotations": only("NodeClaim", DUMP)[0]["metadata"]["annotations"]}}
    bare = merged(POOL, {"spec": {"template": {"metadata": None}}})
    assert drifts(small(*DUMP, merged(only("NodePool", DUMP)[0], stamp), bare)) == ["NodePoolDrifted"] * 3


@pytest.mark.parametrize(("recorded", "left"), [("AMIDrift", ["AMIDrift"] * 3), ("NodePoolDrifted", [])])
def test_only_the_clouds_verdict_on_drift_is_taken_on_trust(small, recorded, left):
    drifted = {"status": {"conditions": [{"type": DRIFTED, "status": "True", "reason": recorded}]}}
    assert drifts(small(*without("NodeClaim", DUMP), *(merged(c, drifted) for c in only("NodeClaim", DUMP)))) == left


def test_an_edited_pdb_gets_the_status_that_it_would_have(small):
    pdb = as_written(only("PodDisruptionBudget", DUMP)[0])
    source = small(*DUMP, merged(pdb, {"spec": {"maxUnavailable": "50%"}}))
    status = source.get(kinds.PDB, "team-0/service-0").status
    assert (status.expected_pods, status.desired_healthy, status.disruptions_allowed) == (5, 2, 3)


@pytest.mark.parametrize(
    ("lacking", "words"),
    [
        ("PodDisruptionBudget", "no PodDisruptionBudgets, so it is assumed that none holds a pod"),
        ("NodeClaim", "no NodeClaims, so they are rebuilt"),
        ("Node", "rebuilt from its NodeClaims"),
        ("Pod", "every node counts as empty"),
        ("DaemonSet", "new nodes will lack the pods of these DaemonSets"),
        ("PersistentVolume", "assumed: PersistentVolume pvc-"),
        ("PersistentVolumeClaim", "assumed: PersistentVolumeClaim team-3/data-service-3-0"),
        ("EC2NodeClass", "assumed: EC2NodeClass general"),
    ],
)
def test_a_dump_that_lacks_a_kind_says_what_is_assumed_and_how_to_get_it(small, lacking, words):
    source = small(*without(lacking, DUMP))
    assert told(source, words)
    assert told(source, "kubectl get -A -o json nodepools,ec2nodeclasses,nodeclaims,")
    nodes = source.cluster.nodes.values()
    assert [source.cluster.price_of(node) > 0 for node in nodes] == [True] * 3  # m5 is not in this catalogue
    assert not any(state.volumes.problem for state in source.cluster.pods.all.values())


def test_a_label_that_the_catalogue_lacks_refuses_no_pod(tmp_path):
    zone_id, group = "topology.k8s.aws/zone-id", "karpenter.k8s.aws/placement-group-id"
    pool = merged(POOL, {"spec": {"template": {"spec": {"requirements": [m.among(group, "pg-1")]}}}})
    source = loaded(tmp_path, pool, m.pod("picky", nodeSelector={zone_id: "use1-az1"}), m.pod("easy"))
    assert told(
        source, f"the catalogue lacks these labels, so they narrow no choice of instance type: {group}, {zone_id}"
    )
    assert plan_of(source)["unschedulable"] == []


def test_an_accounts_catalogue_is_read_and_kept_in_a_snapshot(tmp_path, account):  # noqa: F811
    account.eks_cluster("shop")
    source = loaded(tmp_path, ec2_class("general"), POOL, m.pod("web"), account="aws")
    (path := tmp_path / "snapshot.json").write_bytes(b"".join(snapshot_lines(source)))
    assert "topology.k8s.aws/zone-id" in source.catalogue.of_class("general")[0].offerings[0].labels
    assert plan_of(load([path]))["launches"] == plan_of(source)["launches"] != []
    assert load([path]).catalogue.source == source.catalogue.source


def test_v1beta1_is_converted(tmp_path):
    spec = {
        "disruption": {"consolidationPolicy": "WhenUnderutilized", "expireAfter": "48h"},
        "template": {"spec": {"nodeClassRef": {"name": "general"}, "kubelet": {"maxPods": 9}, "requirements": []}},
    }
    pool = POOL | {"apiVersion": "karpenter.sh/v1beta1", "spec": spec}
    node_class = CLASS | {"apiVersion": "karpenter.k8s.aws/v1beta1", "spec": {"amiFamily": "AL2", "role": "r"}}
    source = loaded(tmp_path, pool, node_class)
    [pool] = source.all(kinds.NODE_POOL)
    assert (pool.spec.disruption.consolidation_policy, pool.spec.template.spec.expire_after) == (
        "WhenEmptyOrUnderutilized",
        "48h",
    )
    assert {type_.capacity["pods"] for type_ in source.cluster.catalogues.table(pool.class_ref).types} == {9}
    assert source.warnings == [
        "converted from v1beta1, which a cluster no longer serves: NodePool general, EC2NodeClass general"
    ]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (m.deployment("bad", 1, "lots"), "spec.template.spec.containers[0].resources.requests.cpu: 'lots' is not"),
        (m.deployment("bad", 1, "-500m"), "requests.cpu: it must not be negative"),
        (m.deployment("bad", "3"), "Deployment bad: spec.replicas: expected a whole number, not text"),
        (m.deployment("bad", 10**9), "workloads may add at most 200,000 pods"),
        (m.pdb("bad", minAvailable="half"), "spec.minAvailable: 'half' is neither"),
        (m.pool("bad", weight="heavy"), "NodePool bad: spec.weight"),
        (m.pool("bad", after="soon"), "NodePool bad: spec.disruption.consolidateAfter"),
        (m.pod("bad") | {"metadata": {}}, "Pod: metadata.name: it is required"),
        (m.pod("bad") | {"status": {"startTime": "2026-01-01T00:00:00"}}, "status.startTime"),
        (m.pod("bad", volumes=[{"name": "v", "ephemeral": {"volumeClaimTemplate": 3}}]), ".volumeClaimTemplate:"),
        (m.deployment("bad", 1) | {"apiVersion": "extensions/v1beta1"}, "use apps/v1"),
    ],
)
def test_one_bad_object_stops_no_other(small, bad, words):
    source = small(bad, m.pool(), m.pod("good"))
    assert told(source, words)
    assert [list(launch["pods"]) for launch in plan_of(source)["launches"]] == [["default/good"]]


def test_an_unreadable_pod_holds_its_node(small):
    pod = merged(only("Pod", DUMP)[-1], {"metadata": {"name": "odd"}, "spec": {"priority": "high"}})
    source = small(*DUMP, pod)
    held = source.cluster.nodes[pod["spec"]["nodeName"]].pods[f"{pod['metadata']['namespace']}/odd"]
    assert held.pod.metadata.annotations == {keys.DO_NOT_DISRUPT: "true"}


def test_input_with_nothing_usable_is_refused_with_the_first_fault(small):
    with pytest.raises(InputError, match=r"json:\d+: NodePool default: spec.weight"):
        small(m.pool(weight="heavy")).require_objects()


def test_a_dump_read_in_pieces_gives_the_same_model(tmp_path, monkeypatch):
    last = only("Pod", DUMP)[-1]
    homeless = merged(last, {"metadata": {"name": "homeless"}, "spec": {"nodeName": "gone"}})
    bad = merged(last, {"metadata": {"name": "bad"}, "spec": {"overhead": {"cpu": "x"}}})
    edit = saved(tmp_path, merged(as_written(last), {"metadata": {"labels": {"new": "yes"}}}))
    paths = saved(tmp_path, *without("PersistentVolumeClaim", DUMP), homeless, bad), edit
    whole = load(paths, catalogue=write_small_catalogue(tmp_path))
    monkeypatch.setattr(manifests, "LARGE_BYTES", 1000)
    monkeypatch.setattr(json_stream, "PIECE_BYTES", 100_000)
    pieces = load(paths, catalogue=write_small_catalogue(tmp_path))
    assert len(pieces.given.pods) > 80
    assert (pieces.now, pieces.notices, plan_of(pieces)) == (whole.now, whole.notices, plan_of(whole))
    assert [error.path for error in pieces.rejected] == [("spec", "overhead", "cpu")]
    assert [pod.metadata for pod in pieces.all(kinds.POD)] == [pod.metadata for pod in whole.all(kinds.POD)]
