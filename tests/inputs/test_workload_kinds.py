"""Autoscalers, admission, and the kinds that are not Kubernetes' own, as `plan` loads them."""

from collections import Counter

import pytest

from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.api import kinds
from nodesmith.api.core.autoscalers import PAUSED, PAUSED_REPLICAS
from nodesmith.api.unstructured import merged
from nodesmith.inputs import load
from tests.support import manifests as m
from tests.support.inputs.sources import plan_of, saved, told
from tests.support.sim.simulating import write_small_catalogue

BASE = m.node_class(), m.pool()
TEMPLATE = m.pod_template("app")


@pytest.fixture
def read(tmp_path):
    def run(*objects, then=()):
        paths = [saved(tmp_path, *BASE, *objects), *([saved(tmp_path, *then)] if then else [])]
        return load(paths, catalogue=write_small_catalogue(tmp_path))

    return run


def pods_by_owner(source):
    return Counter(f"{pod.controller.kind}/{pod.controller.name}" for pod in source.all(kinds.POD))


def annotated(manifest, **annotations):
    return merged(manifest, {"metadata": {"annotations": annotations}})


def dumped(manifest, owner=None):
    references = owner and [{"kind": owner[0], "name": owner[1], "uid": "owner", "controller": True}]
    return merged(manifest, {"metadata": {"uid": manifest["metadata"]["name"], "ownerReferences": references}})


DAYTIME, NIGHT = m.cron_trigger("0 9 * * *", "0 17 * * *", 6), m.cron_trigger("0 22 * * *", "0 6 * * *", 9)


@pytest.mark.parametrize(
    ("written", "scalers", "pods"),
    [
        (None, [m.hpa("web", 20)], 20),
        (None, [m.hpa("web", 20) | {"apiVersion": "autoscaling/v1"}], 20),
        (None, [m.hpa("web", 20) | {"apiVersion": "autoscaling/v2beta1"}], 20),
        (7, [m.hpa("web", 2, 10)], 7),
        (70, [m.hpa("web", 2, 10)], 10),
        (0, [m.hpa("web", 2)], 0),
        (1, [m.hpa("web", 5, kind="StatefulSet")], 1),
        (1, [merged(m.hpa("web", 5), {"metadata": {"namespace": "other"}})], 1),
        (0, [m.scaled_object("web", minReplicaCount=3)], 3),
        (0, [m.scaled_object("web", minReplicaCount=3, idleReplicaCount=0)], 0),
        (1, [m.scaled_object("web", minReplicaCount=3), m.hpa("web", 9)], 3),
        (1, [annotated(m.scaled_object("web", minReplicaCount=3), **{PAUSED_REPLICAS: "8"})], 8),
        (1, [annotated(m.scaled_object("web", minReplicaCount=3), **{PAUSED: "true"})], 1),
        (1, [m.scaled_object("web", DAYTIME, NIGHT)], 6),  # manifests are judged at noon
        (1, [m.scaled_object("web", DAYTIME, maxReplicaCount=4)], 4),
        (2, [m.scaled_object("web", NIGHT)], 0),
        (2, [m.scaled_object("web", NIGHT, {"type": "cpu"})], 2),
        (2, [m.scaled_object("web", m.cron_trigger("0 22 * * *", "0 6 * * *", 9, "Pacific/Auckland"))], 9),
    ],
)
def test_an_autoscaler_sets_the_replicas(read, written, scalers, pods):
    assert len(read(m.deployment("web", written), *scalers).all(kinds.POD)) == pods


def test_an_autoscaler_that_is_tried_on_a_dump_adds_to_its_pods(read):
    dump = dumped(m.deployment("web", 2)), *(dumped(m.pod(f"web-{n}"), ("ReplicaSet", "web-1")) for n in "ab")
    assert len(read(*dump, then=[m.hpa("web", 5)]).all(kinds.POD)) == 5
    assert told(read(m.hpa("web", 5)), "their autoscalers have no effect: deployment/default/web")


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (m.hpa("web", 9, 3), "spec.minReplicas: it must be from 0 to the maximum, which is 3"),
        (m.scaled_object("web", m.cron_trigger("9am", "0 6 * * *", 2)), "spec.triggers[0].metadata: '9am' is not"),
        (m.cron_job("a", "0 0 * *"), "CronJob a: spec.schedule: '0 0 * *' is not five cron fields"),
        (m.cron_job("a", "@daily", timeZone="Mars"), "spec.timeZone: 'Mars' is not a time zone"),
        (m.cron_job("a", "@daily", m.job("a", cpu="x")), "spec.jobTemplate.spec.template.spec.containers[0]"),
        (m.limit_range(default={"cpu": "x"}), "spec.limits[0].default.cpu"),
        (m.rollout("a", "10"), "Rollout a: spec.replicas: expected a whole number, not text"),
        (m.rollout("a", 1, "lots"), "Rollout a: spec.template.spec.containers[0].resources.requests.cpu"),
        (m.custom("a.io/v1", "Farm", "a", groups=[{"template": m.pod_template("a", "x")}]), "spec.groups[0].template"),
        (m.custom("apps/v1", "Deployment", "web", replicas=5), "containers: it is required"),
    ],
)
def test_a_bad_object_is_named_as_it_was_written_and_stops_no_other(read, bad, words):
    source = read(m.deployment("web", 2), bad)
    assert (told(source, words), len(source.all(kinds.POD))) == (True, 2)


REFERRING = m.custom("argoproj.io/v1alpha1", "Rollout", "web", replicas=4)
REF = {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}
ONCE = m.pod_template("app", restartPolicy="Never")
WORKERS = [
    {"groupName": name, "replicas": n, "minReplicas": 0, "template": TEMPLATE} for name, n in (("a", 2), ("b", 0))
]
GROUP = {"size": 3, "leaderTemplate": TEMPLATE, "workerTemplate": TEMPLATE}
SCALED = m.pod_template("app", annotations={"autoscaling.knative.dev/min-scale": "3"})


@pytest.mark.parametrize(
    ("objects", "pods"),
    [
        ([m.custom("a.io/v1", "App", "a", executor={"instances": "4", "template": TEMPLATE})], {"Deployment/a": 4}),
        ([m.rollout("web", 3)], {"Deployment/web": 3}),
        ([m.rollout("web", None), m.hpa("web", 5, kind="Rollout")], {"Deployment/web": 5}),
        ([m.rollout("web", None), m.hpa("web", 5)], {"Deployment/web": 1}),
        (
            [m.deployment("web", 1), merged(REFERRING, {"spec": {"workloadRef": REF}})],
            {"Deployment/web": 1, "Deployment/web-rollout": 4},
        ),
        (
            [m.deployment("web", 1), merged(REFERRING, {"spec": {"workloadRef": REF | {"scaleDown": "onsuccess"}}})],
            {"Deployment/web-rollout": 4},
        ),
        ([m.custom("v1", "ReplicationController", "old", replicas=2, template=TEMPLATE)], {"Deployment/old": 2}),
        ([m.stateful_set("db", 2) | {"apiVersion": "apps.kruise.io/v1beta1"}], {"StatefulSet/db": 2}),
        ([m.custom("serving.knative.dev/v1", "Service", "fn", template=SCALED)], {"Deployment/fn": 3}),
        (
            [m.custom("ray.io/v1", "RayCluster", "r", headGroupSpec={"template": TEMPLATE}, workerGroupSpecs=WORKERS)],
            {"Deployment/r-head": 1, "Deployment/r-a": 2},
        ),
        (
            [m.custom("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", "l", replicas=2, leaderWorkerTemplate=GROUP)],
            {"Deployment/l-leader": 2, "Deployment/l-worker": 4},
        ),
        (
            [m.custom("a.io/v1", "Batch", "b", sets=[{"replicas": 2, "job": {"parallelism": 3, "template": ONCE}}])],
            {"Job/b": 6},
        ),
    ],
)
def test_any_kind_with_a_pod_template_counts(read, objects, pods):
    source = read(*objects)
    assert (pods_by_owner(source), source.rejected) == (pods, [])


def test_an_agent_or_a_schedule_of_another_kind_is_one_here_too(read):
    agent = m.custom("a.io/v1", "ExtendedDaemonSet", "agent", template=TEMPLATE)
    nightly = m.custom("a.io/v1", "AdvancedCronJob", "nightly", schedule="@daily", job={"template": ONCE})
    source = read(agent, nightly)
    assert [obj.name for kind in (kinds.DAEMON_SET, kinds.CRON_JOB) for obj in source.all(kind)] == ["agent", "nightly"]
    assert told(source, "ExtendedDaemonSet agent (a pod on each node)")
    assert told(source, "a plan has no pods of CronJobs")


DATABASE = m.custom("postgresql.cnpg.io/v1", "Cluster", "db", instances=3, resources={"requests": {"memory": "128Gi"}})
HASHED = m.pod("web-1-a", labels={"rollouts-pod-template-hash": "1"})


@pytest.mark.parametrize(
    ("objects", "words"),
    [
        ([DATABASE], "left out: Cluster.postgresql.cnpg.io db (3 replicas of 128Gi memory)"),
        ([DATABASE | {"metadata": {"name": name}} for name in "abcde"], ", e (3 replicas"),
        ([m.custom("sparkoperator.k8s.io/v1beta2", "SparkApplication", "s")], "may make pods"),
        ([m.custom("emrcontainers.services.k8s.aws/v1alpha1", "JobRun", "j")], "may make pods"),
        ([m.custom("eks.aws.upbound.io/v1beta1", "Addon", "a")], "may make pods"),
        ([m.custom("operator.gatekeeper.sh/v1alpha1", "Gatekeeper", "g")], "may make pods"),
        ([m.custom("metallb.io/v1beta1", "MetalLB", "m")], "may make pods"),
        ([m.custom("s3.services.k8s.aws/v1alpha1", "Bucket", "b")], None),
        ([m.deployment("web", 1) | {"kind": "Deploymnet"}], "left out: Deploymnet.apps default/web"),
        ([m.custom("helm.toolkit.fluxcd.io/v2", "HelmRelease", "h", values={"template": TEMPLATE})], "helm template"),
        ([m.custom("a.io/v1", "RunnerTemplate", "t", template=TEMPLATE)], "left out: RunnerTemplate.a.io t"),
        ([m.custom("a.io/v1", "Bundle", "b", resources=[m.deployment("web", 1)])], "left out: Bundle.a.io b"),
        ([m.custom("gateway.networking.k8s.io/v1", "Gateway", "g")], "may make pods"),
        ([merged(REFERRING, {"spec": {"workloadRef": REF}})], "what their workloadRef names is not in the input"),
        ([m.custom("kyverno.io/v1", "ClusterPolicy", "p", pattern={"template": TEMPLATE})], None),
        ([m.custom("networking.k8s.io/v1", "Ingress", "i"), m.custom("v1", "Secret", "s")], None),
        ([m.custom("monitoring.coreos.com/v1", "ServiceMonitor", "s"), m.custom("v1", "ConfigMap", "c")], None),
        ([dumped(DATABASE), dumped(m.pod("db-1"), ("Cluster", "db"))], None),
        ([dumped(m.rollout("web", 1)), dumped(HASHED, ("ReplicaSet", "web-1"))], None),
        ([m.rollout("web", 9), dumped(HASHED, ("ReplicaSet", "web-1"))], "their manifests are not applied"),
        ([dumped(m.rollout("web", 9)), dumped(m.pod("other"))], "only the dump's count"),
    ],
)
def test_what_may_make_pods_and_is_not_counted_is_named(read, objects, words):
    source = read(*objects)
    assert len(source.all(kinds.POD)) == sum(obj["kind"] == "Pod" for obj in objects)
    assert [words in omission for omission in source.omissions] == ([True] if words else [])


def test_a_claim_that_an_operator_or_a_provisioner_would_see_to_keeps_no_pod_waiting(read):
    def mounting(claim):
        return m.pod_template("app", volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": claim}}])

    storage = {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "nfs"},
        "provisioner": "n",
    }
    claim = m.custom("v1", "PersistentVolumeClaim", "shared", storageClassName="nfs")
    users = (m.custom("a.io/v1", "App", name, template=mounting(name)) for name in ("shared", "own"))
    plan = plan_of(read(storage, claim, *users))
    assert (plan["unschedulable"], sum(len(launch["pods"]) for launch in plan["launches"])) == ([], 2)


def test_an_anonymous_snapshot_does_not_name_what_a_workload_stands_for(read):
    source = read(m.rollout("acme", 1), m.custom("a.io/v1", "ExtendedDaemonSet", "acme", template=TEMPLATE))
    assert b"acme" not in b"".join(snapshot_lines(source, anonymize=True))


def test_admission_sizes_and_steers_what_has_yet_to_pass_it(read):
    bare = {"containers": [{"name": "main"}]}
    kata = m.runtime_class("kata", scheduling={"nodeSelector": {"runtime": "kata"}})
    pods = [m.pod(name, namespace=space) | {"spec": bare} for name, space in (("new", "default"), ("far", "other"))]
    old, web = dumped(m.pod("old") | {"spec": bare}), m.deployment("web", 1, runtimeClassName="kata")
    source = read(m.limit_range(defaultRequest={"cpu": "1"}), kata, *pods, old, web)
    sizes = {pod.name: pod.spec.containers[0].resources.requests.get("cpu") for pod in source.all(kinds.POD)}
    assert sizes == {"new": "1", "far": None, "old": None, "web-0": "100m"}
    assert source.get(kinds.POD, "default/web-0").spec.node_selector == {"runtime": "kata"}
    assert told(read(web), "so assumed: RuntimeClass kata")


def test_no_node_is_planned_for_pods_that_admission_would_refuse(read):
    source = read(m.limit_range(max={"cpu": "1"}), m.deployment("big", 3, "2"), m.deployment("small", 1))
    assert pods_by_owner(source) == {"Deployment/small": 1}
    assert told(source, "Deployment big: spec.template.spec: admission would refuse this pod: under LimitRange limits")
