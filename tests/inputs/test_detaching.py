"""Whether a successor can start first is the same in a dump and in its snapshots, also under other names."""

import json

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import DETACHED, FAILED_SUCCESSORS
from nodesmith.api.core.pods import TEMPLATE_HASH, workload_of
from nodesmith.api.unstructured import merged
from nodesmith.inputs import load
from nodesmith.inputs.gates import ALL_GATES_ON, add_gated_objects
from nodesmith.planning.rules.eviction import verdict_on
from nodesmith.planning.rules.successor_first import SuccessorFirstRules, after_failure
from tests.analysis.snapshot.test_snapshot import snapshot
from tests.support import manifests as m
from tests.support.analysis import services as s
from tests.support.cluster import model
from tests.support.inputs.sources import loaded, saved, told
from tests.support.sim.simulating import run, write_small_catalogue

APP = "acme-web"
BY_HASH = {TEMPLATE_HASH: s.HASH}
RECREATED = s.deployment(APP, strategy={"type": "Recreate"})
FAILURE = after_failure(m.typed(kinds.NODE_POOL, m.pool()), f"deployment/default/{APP}", s.HASH, model.NOW)


def other(kind, spec, **more):
    meta = {"name": "acme-other", "namespace": "default", "labels": {"SECRET": "SECRET"}}
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": meta, "spec": spec, **more}


def peers(*labels):
    return other(kinds.NETWORK_POLICY, {"egress": [{"to": [{"podSelector": {"matchLabels": one}} for one in labels]}]})


CASES = {
    "nothing": ([], ""),
    "recreate": ([RECREATED], "strategy is Recreate"),
    "no surge": ([s.deployment(APP, strategy={"rollingUpdate": {"maxSurge": "0%"}})], "maxSurge is 0"),
    "rolling": ([s.deployment(APP) | {"status": {"replicas": 2, "updatedReplicas": 1}}], "is rolling out"),
    "buffer": ([RECREATED, m.buffer("acme", deployment=APP, replicas=1)], "strategy is Recreate"),
    "plain service": ([other(kinds.SERVICE, {"selector": {"SECRET": APP}})], ""),
    "service": ([other(kinds.SERVICE, {"selector": BY_HASH | {"app": APP}})], "selects on its"),
    "service of another": ([other(kinds.SERVICE, {"selector": BY_HASH | {"app": "acme-db"}})], ""),
    "policy": ([peers({"app": "SECRET"}, BY_HASH)], "selects on its"),
    "plain policy": ([peers({"app": "SECRET"})], ""),
    "quota": ([other(kinds.QUOTA, {"hard": {"requests.cpu": "1500m", "count/SECRET": 1}})], "too little requests.cpu"),
    "wide quota": ([other(kinds.QUOTA, {"hard": {"cpu": 2, "pods": 2}})], ""),
    "raised quota": (
        [other(kinds.QUOTA, {"hard": {"pods": 8}}, status={"hard": {"pods": 7}, "used": {"pods": 7}})],
        "",
    ),
    "failure": ([model.with_metadata(m.pool(), annotations=FAILED_SUCCESSORS.entry(FAILURE))], "an earlier successor"),
    "unused Deployment": ([s.deployment("SECRET", 0)], ""),
}


def dump(folder, *manifests, pods=None):
    node = model.ready_node("acme-node", "s4", pods=pods or [s.replica(APP)])
    objects = {(o["kind"], o["metadata"]["name"]): o for o in model.flat([m.pool(), node, manifests])}
    return loaded(folder, *objects.values(), catalogue=write_small_catalogue(folder))


def versions(folder, source):
    yield source
    for anonymize in (False, True):
        path = snapshot(source, folder, anonymize=anonymize)
        assert "SECRET" not in path.read_text()
        assert ("acme" in path.read_text()) != anonymize
        yield load([path])


@pytest.mark.parametrize("case", CASES)
def test_the_obstacle_is_the_same(tmp_path, case):
    manifests, expected = CASES[case]
    for source in versions(tmp_path, dump(tmp_path, s.deployment(APP), *manifests)):
        cluster, (pod,) = source.cluster, source.all(kinds.POD)
        obstacle = SuccessorFirstRules(cluster, cluster.now).obstacle(verdict_on(cluster, pod))
        assert expected in obstacle if expected else not obstacle
        assert not source.rejected
        assert not told(source, "Deployments are not in the input")
        add_gated_objects(cluster, source.objects, ALL_GATES_ON)
        assert len(cluster.pods.placeholders) == (case == "buffer")


def test_a_detached_pod_keeps_its_workload_and_its_replica_set(tmp_path):
    for source in versions(tmp_path, dump(tmp_path, s.deployment(APP), pods=[s.detached(APP), s.replica(APP, 1)])):
        old, new = source.all(kinds.POD)
        record, (owner,) = DETACHED.read(old), source.all(kinds.DEPLOYMENT)
        assert (workload_of(old), old.detached_from.uid) == (workload_of(new), owner.metadata.uid)
        assert (record.replica_set, record.replica_set_uid) == (new.controller.name, new.controller.uid)
        assert record.hash == new.metadata.labels[TEMPLATE_HASH]


def test_a_record_that_cannot_be_read_gives_nothing_away(tmp_path):
    pod = model.with_metadata(s.detached(APP), annotations={keys.DETACHED: "acme"})
    assert all(v.all(kinds.POD)[0].detached_from for v in versions(tmp_path, dump(tmp_path, pods=[pod])))


@pytest.mark.parametrize(("replicas", "pdbs", "warned"), [(1, [], True), (2, [], False), (2, [s.pdb(APP, 2)], True)])
def test_a_missing_deployment_is_named_once_where_it_matters(tmp_path, replicas, pdbs, warned):
    source = dump(tmp_path, *pdbs, pods=[s.replica(APP, number) for number in range(replicas)])
    assert sum(f"cannot be assumed to start first: default/{APP}" in notice for notice in source.notices) == warned


def test_a_buffers_deployment_in_an_older_snapshot_is_not_taken_to_surge(tmp_path):
    path = snapshot(dump(tmp_path, *CASES["buffer"][0]), tmp_path)
    whole = json.loads(path.read_text())
    (spec,) = (obj["spec"] for obj in whole["items"] if obj["kind"] == "Deployment")
    del spec["strategy"], spec["selector"]
    path.write_text(json.dumps(whole))
    source = load([path])
    assert (list(source.cluster.all(kinds.DEPLOYMENT)), told(source, "Deployments are not in")) == ([], True)


def test_a_bad_amount_in_a_quota_is_named(tmp_path):
    assert told(dump(tmp_path, other(kinds.QUOTA, {"hard": {"cpu": "two"}})), "spec.hard.cpu")


def test_a_stand_in_is_no_deployment_in_a_snapshot_either(tmp_path):
    written = loaded(tmp_path, m.pool(), m.rollout(APP, 1), catalogue=write_small_catalogue(tmp_path))
    for source in versions(tmp_path, written):
        cluster, (pod,) = source.cluster, source.all(kinds.POD)
        obstacle = SuccessorFirstRules(cluster, cluster.now).obstacle(verdict_on(cluster, pod))
        assert obstacle == "it is no pod of a Deployment"


def test_an_autoscaler_does_not_resize_an_outline(tmp_path):
    source = load([snapshot(dump(tmp_path, s.deployment(APP)), tmp_path), saved(tmp_path, m.hpa(APP, 5))])
    assert [found.spec.replicas for found in source.all(kinds.DEPLOYMENT)] == [1]
    assert told(source, "their autoscalers have no effect")


@pytest.mark.parametrize("replicas", [2, 3])
def test_a_quota_counts_the_defaults_of_a_limit_range(tmp_path, replicas):
    unsized = {"spec": {"template": {"spec": {"containers": [{"name": "main"}]}}}}
    objects = [m.pool(), merged(m.deployment(APP, replicas), unsized), m.limit_range(defaultRequest={"cpu": "1"})]
    objects.append(other(kinds.QUOTA, {"hard": {"requests.cpu": "2"}}))
    source = loaded(tmp_path, *objects, catalogue=write_small_catalogue(tmp_path))
    assert [str(quota.status.used["requests.cpu"]) for quota in source.all(kinds.QUOTA)] == [str(replicas)]
    assert told(source, "would refuse, as they do in `simulate`: default/acme-other (requests.cpu)") == (replicas > 2)
    outcome = run(tmp_path, *objects, span="2m")
    assert (sum(node.pods for node in outcome.nodes), len(outcome.waiting)) == (2, replicas - 2)
