"""`plan` and `simulate` make the same cluster of the same files."""

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.karpenter import DRIFTED
from nodesmith.api.unstructured import merged
from nodesmith.inputs import load
from nodesmith.sim.run import simulate
from tests.support import manifests as m
from tests.support.inputs.sources import plan_of, saved
from tests.support.sim.simulating import write_small_catalogue

LABELS = {keys.NODE_POOL: "default", keys.INSTANCE_TYPE: "s16", keys.ZONE: m.ZONES[0], keys.CAPACITY_TYPE: "on-demand"}
NODE = {
    "apiVersion": "v1",
    "kind": "Node",
    "metadata": {"name": "big", "labels": LABELS},
    "status": {"allocatable": {"cpu": "16", "memory": "64Gi", "pods": "110"}},
}
VERSIONS = {"Job": "batch/v1", "ReplicaSet": "apps/v1"}


def pod_of(kind, name):
    pod = m.pod(name, app="work", nodeName="big", annotations={keys.SAFE_TO_EVICT: "true"})
    if kind is None:
        return pod
    owner = {"apiVersion": VERSIONS[kind], "kind": kind, "name": "work", "uid": "uid-work", "controller": True}
    return merged(pod, {"metadata": {"ownerReferences": [owner]}})


@pytest.mark.parametrize(
    ("owner", "limit", "allowed"),
    [
        ("Job", {"maxUnavailable": 1}, 0),  # a Job has no scale subresource
        ("Job", {"minAvailable": "50%"}, 0),
        ("Job", {"minAvailable": 1}, 1),  # only a whole number needs no scale
        (None, {"maxUnavailable": 1}, 0),
        (None, {"minAvailable": 1}, 1),
        ("ReplicaSet", {"maxUnavailable": 1}, 1),
        ("ReplicaSet", {"minAvailable": "51%"}, 0),
    ],
)
def test_a_hand_written_pdb_allows_what_the_disruption_controller_would(tmp_path, owner, limit, allowed):
    path = saved(tmp_path, m.pool(), NODE, pod_of(owner, "a"), pod_of(owner, "b"), m.pdb("work", **limit))
    catalogue = write_small_catalogue(tmp_path)
    source, outcome = load([path], catalogue=catalogue), simulate([path], catalogue=catalogue)
    assert [pdb.status.disruptions_allowed for pdb in source.all(kinds.PDB)] == [allowed]
    cost = plan_of(source)["cost"]
    assert (cost["settled"] < cost["before"], outcome.evictions > 0) == (bool(allowed), bool(allowed))
    if owner == "Job" and not allowed:
        assert "SyncFailed" in str(plan_of(source))
        assert "SyncFailed" in str(outcome.staying)


@pytest.mark.parametrize("edited", [False, True])
def test_an_edit_to_a_pool_drifts_the_nodes_that_were_written_without_claims(tmp_path, edited):
    first = saved(tmp_path, m.pool(after="Never"), NODE, pod_of("ReplicaSet", "a"))
    paths = first, saved(tmp_path, m.pool(after="Never", labels={"team": "new"} if edited else None))
    catalogue = write_small_catalogue(tmp_path)
    [claim] = load(paths, catalogue=catalogue).all(kinds.NODE_CLAIM)
    assert claim.status.is_true(DRIFTED) == edited
    assert ("big" not in {node.name for node in simulate(paths, catalogue=catalogue).nodes}) == edited


def test_a_claim_that_was_written_without_the_times_of_its_conditions_can_be_consolidated(tmp_path):
    claim = {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": {"name": "big", "labels": LABELS, "finalizers": [keys.TERMINATION]},
        "spec": m.pool()["spec"]["template"]["spec"],
        "status": NODE["status"] | {"nodeName": "big", "providerID": "sim://big"},
    }
    claim["status"]["conditions"] = [{"type": t, "status": "True"} for t in ("Launched", "Registered", "Initialized")]
    path = saved(tmp_path, m.pool(), claim, pod_of("ReplicaSet", "a"))
    outcome = simulate([path], catalogue=write_small_catalogue(tmp_path))
    assert ([node.instance_type for node in outcome.nodes], outcome.rollbacks) == (["s2"], 0)


ZEROS = dict.fromkeys(("currentHealthy", "desiredHealthy", "disruptionsAllowed", "expectedPods"), 0)


@pytest.mark.parametrize(("earlier", "status"), [(0, ZEROS | {"expectedPods": 2}), (None, ZEROS)])
def test_a_status_that_cannot_be_the_pdbs_own_is_worked_out_again(tmp_path, earlier, status):
    def with_status(most):
        return m.pdb("work", maxUnavailable=most) | {"status": status}

    dumped = [] if earlier is None else [with_status(earlier)]
    first = saved(tmp_path, m.pool(), NODE, pod_of("ReplicaSet", "a"), pod_of("ReplicaSet", "b"), *dumped)
    source = load([first, saved(tmp_path, with_status(1))], catalogue=write_small_catalogue(tmp_path))
    assert [pdb.status.disruptions_allowed for pdb in source.all(kinds.PDB)] == [1]
