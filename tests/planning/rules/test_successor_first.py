from datetime import timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.annotations import FAILED_SUCCESSORS
from nodesmith.api.core.pods import TEMPLATE_HASH
from nodesmith.api.kinds import NODE_POOL
from nodesmith.planning.disruption.objective import Objective
from nodesmith.planning.disruption.pool_limits import PoolWeights
from nodesmith.planning.rules.eviction import verdict_on
from nodesmith.planning.rules.successor_first import MOST_FAILURES, SuccessorFirstRules, after_failure
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.planning.deployments import closed_pdb, running

ON, OFF = {keys.SUCCESSOR_FIRST: "true"}, {keys.SUCCESSOR_FIRST: "false"}
BY_HASH = {"matchLabels": {TEMPLATE_HASH: "abc"}}
WITHOUT_HASH = {"matchExpressions": [{"key": TEMPLATE_HASH, "operator": "DoesNotExist"}]}
ANOTHER_HASH = {"matchLabels": {TEMPLATE_HASH: "xyz"}}
MOUNTS = {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}


def cluster_with(*others, replicas=1, **options):
    deployment, *pods = running("web", replicas, **options)
    return model.build(deployment, model.ready_node("a", pods=pods), *others)


def ask(cluster, missing_right=""):
    verdict = verdict_on(cluster, cluster.pods.all["default/web-0"].pod)
    return SuccessorFirstRules(cluster, cluster.now, missing_right), verdict


def obstacle(*others, **options):
    rules, verdict = ask(cluster_with(*others, **options))
    return rules.obstacle(verdict)


def made(kind, namespace="default", name="other", **parts):
    return {"kind": kind, "metadata": {"name": name, "namespace": namespace}, **parts}


def volume_claim(mode):
    return made("PersistentVolumeClaim", name="data", spec={"accessModes": [mode]})


def quota(name, hard, used, **spec):
    return made("ResourceQuota", spec=spec, status={"hard": {name: hard}, "used": {name: used}})


def spread(key=keys.ZONE, **options):
    return {"topologySpreadConstraints": [m.spread("web", key, **options)]}


@pytest.mark.parametrize(
    ("others", "options", "words"),
    [
        ([], {"spec": {"strategy": {"type": "Recreate"}}}, "Recreate"),
        ([], {"spec": {"strategy": {"rollingUpdate": {"maxSurge": 0}}}}, "maxSurge is 0"),
        ([], {"spec": {"strategy": {"rollingUpdate": {"maxSurge": "0%"}}}}, "maxSurge is 0"),
        ([], {"spec": {"paused": True}}, "paused"),
        ([], {"status": {"updatedReplicas": 0}}, "rolling out"),
        ([], {"spec": {"selector": m.selects("another")}}, "not known"),
        ([], {"annotations": OFF}, "it has nodesmith.dev/successor-first: false"),
        ([m.pool(settings={"successor-first": "false"})], {"annotations": ON}, "its nodepool has"),
        ([closed_pdb(annotations=OFF, maxUnavailable=1)], {}, "PodDisruptionBudget default/web has"),
        ([], {"annotations": {keys.MOVED_BY_OPERATOR: "true"}}, "operator"),
        ([], {"tolerations": [{"operator": "Exists"}]}, "tolerates"),
        ([volume_claim("ReadWriteOnce")], MOUNTS, "default/data"),
        ([volume_claim("ReadWriteOncePod")], MOUNTS, "default/data"),
        ([], MOUNTS, "default/data"),
        ([], {"volumes": [{"name": "disk", "awsElasticBlockStore": {"volumeID": "vol-1"}}]}, "volume disk"),
        ([made("Service", spec={"selector": {TEMPLATE_HASH: "abc"}})], {}, "Service default/other"),
        ([made("PodDisruptionBudget", spec={"selector": BY_HASH})], {}, "PodDisruptionBudget default/other"),
        ([made("NetworkPolicy", spec={"podSelector": BY_HASH})], {}, "NetworkPolicy default/other"),
        ([made("NetworkPolicy", spec={"podSelector": WITHOUT_HASH})], {}, "NetworkPolicy default/other"),
        ([made("NetworkPolicy", "db", spec={"ingress": [{"from": [{"podSelector": BY_HASH}]}]})], {}, "db/other"),
        ([made("NetworkPolicy", "db", spec={"egress": [{"to": [{"podSelector": BY_HASH}]}]})], {}, "db/other"),
        ([], spread(), "spread over topology.kubernetes.io/zone"),
        ([], {"affinity": m.apart_from("web", keys.ZONE)}, "anti-affinity"),
        ([], {"affinity": m.apart_from("web", keys.ZONE, matchLabelKeys=[TEMPLATE_HASH])}, "anti-affinity"),
        ([], {"affinity": m.near("web")}, "its affinity"),
        ([quota("pods", "3", "3")], {}, "too little pods"),
        ([quota("count/pods", "3", "3")], {}, "too little count/pods"),
        ([quota("requests.cpu", "1", "950m")], {}, "too little requests.cpu"),
        ([quota("memory", "1Gi", "900Mi")], {}, "too little memory"),
        ([quota("limits.cpu", "1", "1")], {"requests": {"cpu": "100m"}}, "too little limits.cpu"),
    ],
)
def test_a_pod_is_not_detached_where_that_is_unsafe(others, options, words):
    assert words in obstacle(*others, **options)


@pytest.mark.parametrize(
    ("others", "options"),
    [
        ([], {}),
        ([], {"annotations": {keys.SUCCESSOR_FIRST: "no"}}),
        ([], {"spec": {"strategy": {"rollingUpdate": {"maxSurge": "10%"}}}}),
        ([volume_claim("ReadWriteMany")], MOUNTS),
        ([], {"volumes": [{"name": "scratch", "ephemeral": {}}]}),
        ([made("Service", spec={"selector": {"app": "web"}})], {}),
        ([made("Service", spec={"selector": {TEMPLATE_HASH: "xyz"}})], {}),
        ([made("Service", "db", spec={"selector": {TEMPLATE_HASH: "abc"}})], {}),
        ([made("NetworkPolicy", spec={"podSelector": ANOTHER_HASH})], {}),
        ([made("NetworkPolicy", "db", spec={"podSelector": BY_HASH})], {}),
        ([], spread(matchLabelKeys=[TEMPLATE_HASH])),
        ([], spread(nodeTaintsPolicy="Honor")),
        ([], spread(whenUnsatisfiable="ScheduleAnyway")),
        ([], spread(keys.HOSTNAME)),
        ([], {"affinity": m.apart_from("web")}),
        ([], {"affinity": m.near("cache")}),
        ([], {"affinity": m.apart_from("cache", keys.ZONE)}),
        ([quota("requests.cpu", "1", "900m")], {}),
        ([quota("services", "3", "3")], {}),
        ([quota("pods", "0", "0", scopes=["BestEffort"])], {}),
    ],
)
def test_any_other_is(others, options):
    assert obstacle(*others, **options) == ""


@pytest.mark.parametrize(
    ("owner", "label"), [("StatefulSet", TEMPLATE_HASH), ("ReplicaSet", "rollouts-pod-template-hash")]
)
def test_only_a_deployments_pod_is_detached(owner, label):
    pod = model.owned(m.pod("web-0", app="web", labels={label: "abc"}), owner, "web-abc")
    rules, verdict = ask(model.build(running()[0], model.ready_node("a", pods=[pod])))
    assert rules.obstacle(verdict) == "it is no pod of a Deployment"


def test_a_missing_right_is_named():
    rules, verdict = ask(cluster_with(), "patch pods")
    assert rules.obstacle(verdict) == "nodesmith may not patch pods"


@pytest.mark.parametrize("where", ["nowhere", "pool", "pdb", "pod"])
@pytest.mark.parametrize(
    ("limit", "replicas", "pool_is_enough"),
    [
        ({"minAvailable": 1}, 1, True),
        ({"minAvailable": "50%"}, 1, True),
        ({"minAvailable": 2}, 2, False),
        ({"minAvailable": "100%"}, 1, False),
        ({"maxUnavailable": 0}, 1, False),
        ({"maxUnavailable": "0%"}, 3, False),
    ],
)
def test_no_administrator_overrides_a_tenants_never(where, limit, replicas, pool_is_enough):
    pool = m.pool(settings={"successor-first": "true"} if where == "pool" else {})
    pdb = closed_pdb(pods=replicas, annotations=ON if where == "pdb" else {}, **limit)
    rules, verdict = ask(cluster_with(pool, pdb, replicas=replicas, annotations=ON if where == "pod" else {}))
    freed = where in ("pdb", "pod") or (where == "pool" and pool_is_enough)
    assert rules.frees(verdict) == freed
    if why := rules.pdb_blocker(verdict):
        assert keys.SUCCESSOR_FIRST in why.fix
        assert ("NodePool" in why.fix) == pool_is_enough
    assert (why is None) == freed


def test_no_opt_in_passes_a_pdb_that_covers_other_workloads_too():
    pool, pdb = m.pool(settings={"successor-first": "true"}), closed_pdb(pods=2, annotations=ON, minAvailable=2)
    rules, verdict = ask(cluster_with(pool, pdb, annotations=ON))
    assert not rules.frees(verdict)
    assert keys.SUCCESSOR_FIRST not in rules.pdb_blocker(verdict).fix


def test_an_opt_in_that_cannot_work_says_why_and_is_not_offered():
    recreated = {"spec": {"strategy": {"type": "Recreate"}}}
    rules, verdict = ask(cluster_with(closed_pdb(annotations=ON, minAvailable=1), **recreated))
    assert rules.pdb_blocker(verdict).message.endswith("since its Deployment's strategy is Recreate")
    rules, verdict = ask(cluster_with(closed_pdb(minAvailable=1), **recreated))
    assert keys.SUCCESSOR_FIRST not in rules.pdb_blocker(verdict).fix


def test_one_more_pod_does_not_satisfy_a_pdb_that_is_short_already():
    pdb = closed_pdb(annotations=ON, minAvailable=2)
    pdb["status"]["desiredHealthy"] = 2
    rules, verdict = ask(cluster_with(pdb))
    assert not rules.frees(verdict)


@pytest.mark.parametrize(("hash_", "days", "remembered"), [("abc", 6, True), ("abc", 8, False), ("old", 0, False)])
def test_a_failure_is_remembered_for_a_week_or_until_the_template_changes(hash_, days, remembered):
    pool = m.pool("another")
    record = after_failure(m.typed(NODE_POOL, pool), "deployment/default/web", hash_, model.NOW - timedelta(days=days))
    rules, verdict = ask(cluster_with(m.pool(), model.with_metadata(pool, annotations=FAILED_SUCCESSORS.entry(record))))
    assert bool(rules.failure(verdict)) == bool(rules.obstacle(verdict)) == remembered


def test_a_pool_remembers_only_the_latest_failures():
    pool = m.pool()
    for number in range(MOST_FAILURES + 1):
        record = after_failure(m.typed(NODE_POOL, pool), f"deployment/default/{number}", "abc", model.NOW)
        pool["metadata"]["annotations"] = FAILED_SUCCESSORS.entry(record)
    assert list(record.workloads) == [f"deployment/default/{number + 1}" for number in range(MOST_FAILURES)]


@pytest.mark.parametrize(
    ("replicas", "annotations", "missing_right", "dollars"),
    [(1, {}, "", 0.1), (1, OFF, "", 0.3), (1, {}, "patch pods", 0.3), (2, OFF, "", 0.2)],
)
def test_an_eviction_that_takes_a_workload_down_costs_more(replicas, annotations, missing_right, dollars):
    cluster = cluster_with(m.pool(settings={"eviction-price": "0.1"}), replicas=replicas, annotations=annotations)
    objective = Objective(cluster, PoolWeights(cluster), missing_right=missing_right)
    assert objective.eviction_cost(cluster.nodes["a"]) == pytest.approx(dollars)
