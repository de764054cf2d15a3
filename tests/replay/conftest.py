"""One Prometheus with the past of several clusters."""

import pytest

from nodesmith.files.yaml_documents import dump_documents
from tests.support import manifests as m
from tests.support.replay.past import WINDOW, Past, at, scenario_command
from tests.support.replay.prometheus import AVAILABLE, fill, serving
from tests.support.sim.simulating import write_small_catalogue

OLD = at(-600)


def two_replicas(minute):
    """Their own labels clash with the objects'. Both are down from 100 to 119, and one comes back under a new name."""
    pods = () if 100 <= minute < 120 else ("ksm-a", "ksm-b" if minute < 100 else "ksm-c")
    return [{"namespace": "monitoring", "pod": pod, "container": "ksm", "instance": pod} for pod in pods]


def busy():
    past = Past("busy", two_replicas)
    past.add("kube_namespace_created", OLD, namespace="kube-system")
    past.deployment("web", {0: 3, 30: 6, 110: 2}, OLD)
    past.deployment("web", 9, OLD, namespace="idle")
    past.deployment("patchy", {0: None, 10: 2, 40: None, 70: 2}, {10: OLD, 40: None, 70: OLD})
    past.deployment("new", {51: 4}, {51: at(50)})
    past.deployment("gone", {0: 1, 61: None}, {0: OLD, 61: None})
    past.deployment("again", {0: 2, 21: None, 141: 5}, {0: OLD, 21: None, 141: at(140)})
    past.replica_set("web-a", {0: 3, 46: 0, 151: 2}, OLD)
    past.replica_set("web-b", {46: 6, 151: 0}, at(45))
    past.replica_set("new-a", {51: 4}, at(50))
    past.replica_set("canary-a", {0: 2, 81: 0}, OLD, "Rollout")
    past.replica_set("canary-b", {81: 2, 90: 3}, at(80), "Rollout")
    past.add("kube_statefulset_replicas", {0: 2, 130: 3}, namespace="default", statefulset="db")
    for revision, values in (("one", {0: 1, 75: None}), ("two", {75: 1})):
        past.add(
            "kube_statefulset_status_update_revision", values, namespace="default", statefulset="db", revision=revision
        )
    past.add("kube_daemonset_metadata_generation", {0: 4, 160: 5}, namespace="default", daemonset="agent")

    past.pod("web-a-1", "ReplicaSet/web-a", (0, 46), "first")
    past.pod("web-a-2", "ReplicaSet/web-a", (0, 46), "second")
    past.pod("web-a-2", "", (46, 49), "second", [("app", "cpu", 0.5)])  # detached
    past.pod("db-1", "StatefulSet/db", node="first")
    past.pod("db-0", "StatefulSet/db", node="second")
    sizes = [("app", "cpu", 0.25), ("proxy", "cpu", 0.1), ("app", "memory", 2**28)]
    past.pod("gone-a-1", "ReplicaSet/gone-a", (0, 61), "second", sizes)
    past.replica_set("gone-a", {0: 1, 61: None}, OLD)
    past.pod("canary-b-1", "ReplicaSet/canary-b", (81, 181), requests=[("app", "cpu", 0.5)])
    past.pod("step", "Workflow/build", (11, 50), requests=[("main", "cpu", 1.5)], ran=(11, 26))

    past.job("report-0", -90, -80, cron_job="report")
    past.job("report-1", -5, 7, cron_job="report")
    past.pod("report-1-a", "Job/report-1", node="first", ran=(-5, 7))
    past.job("report-2", 55, 67, cron_job="report")
    past.pod("report-2-a", "Job/report-2", (56, 181), ran=(57, 67))
    past.job("report-3", 105, 115, cron_job="report", parallelism=2, completions=4)
    past.job("report-4", 125, 135, cron_job="report", failed=True)
    past.job("report-5", 175, cron_job="report")

    past.node("first", "s4", OLD)
    past.node("second", "s4", at(-60), (0, 61), zone="zb")
    past.node("second", "s8", at(130), (131, 181), capacity="spot")
    past.node("brief", "s2", at(30), (31, 105))
    karpenter = Past("busy", lambda minute: [{"instance": "karpenter"}])
    karpenter.add("karpenter_pods_eviction_requests_total", {0: 500, 60: 504, 110: 1, 150: 3}, code="200")
    karpenter.add("karpenter_pods_eviction_requests_total", {0: 7, 60: 90}, code="429")
    return past.lines + karpenter.lines


def bare():
    """Scraped every other minute since minute 60, and without a node's labels, a creation time or a Job."""
    past = Past("bare", lambda minute: [{"instance": "ksm"}] * (minute >= 60 and minute % 2 == 0))
    past.add("kube_namespace_created", at(-9000), namespace="kube-system")
    past.deployment("web", {0: 5, 100: None, 140: 7})
    past.deployment("unknown", 1)
    past.node("first", "", OLD)
    return past.lines


def labelled_by_karpenter():
    past = Past("karpenter")
    past.deployment("web", 1)
    past.node("first", "", OLD)
    past.node("huge", "", OLD)
    for resource, amount in (("cpu", 16), ("memory", 64 * 2**30)):
        past.add("kube_node_status_capacity", amount, node="huge", resource=resource)
    for name, type_ in (("first", "s2"), ("huge", "unlisted")):
        facts = {"instance_type": type_, "nodepool": "default", "zone": "za", "capacity_type": "on-demand"}
        past.add("karpenter_nodes_allocatable", 2, node_name=name, resource_type="cpu", **facts)
    granted = {"resource": "pods", "subresource": "eviction", "code": "201"}
    for instance, started, scraped, counts in (("a", OLD, 0, {20: 3}), ("b", OLD, 90, {90: 900, 95: 902})):
        server = Past("karpenter", lambda minute, instance=instance: [{"instance": instance}])
        server.add("process_start_time_seconds", {scraped: started})
        server.add("apiserver_request_total", counts, **granted)
        past.lines += server.lines
    return past.lines


def awkward():
    """Names that are used again, containers that exit, and holes at the ends. Some metrics are not kept."""
    past = Past("awkward")
    past.deployment("web", 1)
    for name, replicas, pods in (
        ("head", {60: 4}, (0, 181)),
        ("tail", {0: 4, 172: None}, (0, 181)),
        ("middle", {60: 4, 90: None}, (30, 121)),
    ):
        past.deployment(name, replicas)
        past.pod(f"{name}-5d4f8b-1", f"ReplicaSet/{name}-5d4f8b", pods)
    size = [("main", "cpu", 1)]
    past.pod("db-1", "Cluster/db", (0, 61), requests=size, ran=(-90, 59))
    past.pod("db-1", "Cluster/db", (61, 181), requests=size)
    for minutes in ((10, 20), (150, 160)):
        past.pod("backup", "", minutes, requests=size)
    past.add("kube_pod_completion_time", {0: at(-1), 2: None}, **past.pod("crashed", "Cluster/db", requests=size))
    past.add("kube_pod_completion_time", at(-30), **past.pod("half-done", "Cluster/db", requests=size))
    past.add("kube_pod_status_phase", 1, **past.pod("rejected", "Cluster/db", requests=size), phase="Failed")
    for owner in ("StatefulSet/kv", "DaemonSet/agent", "Job/unseen", *(f"ReplicaSet/api{n}-7c9d8f" for n in range(3))):
        past.pod(f"{owner.partition('/')[2]}-0", owner, (100, 103))
    past.job(f"report-{at(30) // 60}", 30, 35)
    past.job(f"report-{at(60) // 60}", 60, 70, failed=True)
    past.job(f"report-{at(90) // 60}", 90, 110)
    past.add("karpenter_pods_eviction_requests_total", {1: 50_000, 120: 50_003}, code="200")
    return [line for line in past.lines if not line.startswith("kube_job_owner")]


def phaseless():
    past = Past("phaseless")
    past.deployment("web", 1)
    size = [("main", "cpu", 1)]
    past.add("kube_pod_completion_time", {0: at(-1), 2: None}, **past.pod("crashed", "Cluster/db", requests=size))
    past.pod("step", "Workflow/build", (11, 50), requests=size, ran=(11, 26))
    return [line for line in past.lines if not line.startswith("kube_pod_status_phase")]


def dumped():
    """The cluster of `dumps.cluster(1)`, whose node's labels only the dump has, beside a node group."""
    past = Past("dumped")
    for service in (0, 1):
        past.deployment(f"service-{service}", {0: 1, 5: 4}, namespace=f"team-{service}")
    past.add("kube_statefulset_replicas", 2, namespace="team-3", statefulset="service-3")
    for name in ("ip-10-0-0-17.ec2.internal", "system"):
        past.add("kube_node_info", 1, node=name)
    return past.lines


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    if not AVAILABLE:
        pytest.skip("prometheus and promtool are not installed")
    folder = tmp_path_factory.mktemp("prometheus")
    fill(folder, [*busy(), *bare(), *labelled_by_karpenter(), *awkward(), *phaseless(), *dumped()])
    return folder


@pytest.fixture(scope="session")
def prometheus(database):
    """Its URL. Its limit is too low for the busy cluster's replicas to be read in one query."""
    with serving(database, "--query.max-samples=900") as url:
        yield url


@pytest.fixture(scope="session")
def ask(prometheus, tmp_path_factory):
    """Runs the command on the manifests, for the whole of a cluster's past."""
    folder = tmp_path_factory.mktemp("input")
    catalogue = write_small_catalogue(folder)

    def call(cluster, *flags, manifests=(), url=prometheus):
        (path := folder / "in.yaml").write_text(dump_documents(manifests or [m.pool(), m.deployment("web", 1)]))
        chosen = ["--selector", f"cluster={cluster}"] if cluster else []
        given = "-f", path, "--instance-types-file-path", catalogue
        return scenario_command("--prometheus", url, *WINDOW, *chosen, *given, *flags)

    return call
