"""Manifests as people bring them, on a hand-made node, with the stand-ins and no controller."""

import asyncio
import json
import select
import socket
from ipaddress import ip_address

import pytest

from nodesmith.api import keys
from nodesmith.files.manifests import read_manifests
from nodesmith.sandbox.applying import apply_manifests, create_assumed
from nodesmith.sandbox.running import run_stand_ins
from tests.support.manifests import deployment, pod, pod_template, service, stateful_set
from tests.support.processes.sandbox import eventually, write_manifests

STOP_DELAY = "pod-delete.stage.kwok.x-k8s.io/delay"
NODE = {
    "apiVersion": "v1",
    "kind": "Node",
    "metadata": {"name": "one", "labels": {keys.ZONE: "za"}},
    "status": {"allocatable": {"cpu": "10", "memory": "10Gi", "pods": "110"}},
}


@pytest.fixture
def bring(control_plane, tmp_path):
    def bring(*objects):
        manifests = read_manifests([write_manifests(tmp_path / "in.yaml", *objects)])
        return create_assumed(control_plane, manifests), apply_manifests(control_plane, manifests)

    return bring


@pytest.fixture
def get(control_plane):
    return lambda *what: json.loads(control_plane.kubectl("get", *what, "-o", "json"))


@pytest.fixture
def until(control_plane, tmp_path):
    control_plane.apply(NODE)
    return lambda holds: asyncio.run(asyncio.wait_for(run_stand_ins(control_plane, tmp_path / "log", holds), 90))


def within(namespace, obj):
    return obj | {"metadata": obj["metadata"] | {"namespace": namespace}}


def test_pods_start_on_a_node_with_no_address_and_finish_terminating(control_plane, bring, until, get):
    sidecar = {"name": "proxy", "image": "proxy", "restartPolicy": "Always"}
    options = {"serviceAccountName": "undefined", "initContainers": [{"name": "setup", "image": "setup"}, sidecar]}
    priority = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 9}
    created, rejections = bring(within("team", pod("web", priorityClassName="high", **options)), priority)
    assert ("Namespace team" in created, rejections) == (True, [])
    until(lambda reported: reported.running and not reported.waiting)
    assert control_plane.kubectl("get", "pods", "-n", "team", "--no-headers").split()[:3] == ["web", "2/2", "Running"]
    node = get("node", "one")
    assert "taints" not in node["spec"]
    assert "addresses" not in node["status"]
    control_plane.kubectl("delete", "pod", "web", "-n", "team", "--wait=false")
    until(lambda _: not get("pods", "-n", "team")["items"])


def test_a_service_has_its_pods_as_endpoints(control_plane, bring, until, get):
    def ready():
        slices = get("endpointslices", "-n=served")["items"]
        return [e["addresses"] for one in slices for e in one["endpoints"] or () if e["conditions"]["ready"]]

    bring(within("served", service("web")), *(pod(name, app="web", namespace="served") for name in "ab"))
    until(lambda _: len(ready()) == 2)
    assert all(ip_address(address).is_reserved for [address] in ready())
    control_plane.kubectl("delete", "pods", "--all", "-n=served", "--wait=false")
    until(lambda _: not ready() and not get("pods", "-n=served")["items"])


def test_the_api_server_dials_no_service(control_plane, get):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        here = service("metrics") | {"spec": {"type": "ExternalName", "externalName": "localhost"}}
        target = {"namespace": "default", "name": "metrics", "port": listener.getsockname()[1]}
        spec = {"group": "example.com", "version": "v1", "groupPriorityMinimum": 1, "versionPriority": 1}
        kind = {"apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1.example.com"}}
        control_plane.apply(here, kind | {"spec": spec | {"service": target, "insecureSkipTLSVerify": True}})
        eventually(lambda: "no-network" in str(get("apiservice/v1.example.com")["status"]), seconds=30)
        control_plane.kubectl("delete", "apiservice/v1.example.com")
        assert select.select([listener], [], [], 0)[0] == []


def test_a_pod_stops_after_its_delay_or_its_grace_period(control_plane, bring, until, get, tmp_path):
    def left():
        return {item["metadata"]["name"]: item["status"]["phase"] for item in get("pods", "-n=slow")["items"]}

    limits = {"lingers": ("1h", 3600), "brief": ("2s", 3600), "cut-short": ("1h", 2), "mistyped": ("soon", 3600)}
    pods = [
        pod(name, namespace="slow", annotations={STOP_DELAY: delay}, terminationGracePeriodSeconds=grace)
        for name, (delay, grace) in limits.items()
    ]
    bring(*pods)
    until(lambda _: set(left().values()) == {"Running"})
    control_plane.kubectl("delete", "pods", "--all", "-n=slow", "--wait=false")
    until(lambda _: len(left()) <= 1)
    assert left() == {"lingers": "Running"}
    assert "'soon' is not a duration" in (tmp_path / "log").read_text()
    control_plane.kubectl("delete", "pod/lingers", "-n=slow", "--grace-period=1", "--wait=false")
    until(lambda _: not left())


def test_a_pod_labelled_unhealthy_starts_unready(control_plane, bring, until, get):
    bring(pod("ill", labels={"kwok.x-k8s.io/stage": "unhealthy"}))
    until(lambda _: get("pod/ill")["status"]["phase"] != "Pending")
    status = get("pod/ill")["status"]
    assert (status["phase"], [c["status"] for c in status["conditions"] if c["type"] == "Ready"]) == (
        "Unknown",
        ["False"],
    )
    control_plane.kubectl("delete", "pod/ill", "--wait=false")
    until(lambda _: not get("pods", "--selector=app=ill")["items"])


def test_a_pod_starts_and_succeeds_when_its_annotations_say(control_plane, bring, until, get):
    def phases():
        return {item["metadata"]["name"]: item["status"]["phase"] for item in get("pods", "-n=timed")["items"]}

    times = {"stuck": ("Never", "0s"), "slow": ("1h", "0s"), "long": ("1s", "1h"), "short": ("1s", "1s")}
    bring(
        *(
            pod(name, namespace="timed", annotations={keys.START_TIME: start, keys.RUN_TIME: run})
            for name, (start, run) in times.items()
        )
    )
    until(lambda _: phases()["short"] == "Succeeded" and phases()["long"] != "Pending")
    assert phases() == {"stuck": "Pending", "slow": "Pending", "long": "Running", "short": "Succeeded"}
    control_plane.kubectl("delete", "pods", "--all", "-n=timed", "--wait=false")
    until(lambda _: not phases())


def test_a_job_completes(bring, until, get):
    spec = {"template": pod_template("once", restartPolicy="Never")}
    bring({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "once"}, "spec": spec})
    until(lambda reported: get("job", "once")["status"].get("completionTime") and not reported.waiting)
    assert get("job", "once")["status"]["succeeded"] == 1


def test_claims_get_volumes_in_their_node_s_zone(bring, until, get):
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "5Gi"}}}
    database = stateful_set("db", 2)
    database["spec"]["volumeClaimTemplates"] = [
        {"metadata": {"name": "data"}, "spec": claim | {"storageClassName": "gp3"}},
        {"metadata": {"name": "logs"}, "spec": claim},
    ]
    assert bring(database) == (["StorageClass gp3", "StorageClass sandbox"], [])
    until(lambda _: get("statefulset", "db")["status"].get("readyReplicas") == 2)
    terms = [volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"] for volume in get("pv")["items"]]
    assert terms == 4 * [[{"matchExpressions": [{"key": keys.ZONE, "operator": "In", "values": ["za"]}]}]]


def test_each_rejected_object_is_named_and_the_rest_are_applied(bring, get, tmp_path):
    unknown = {"apiVersion": "monitoring.example/v1", "kind": "Monitor", "metadata": {"name": "m"}}
    misspelt = deployment("misspelt", 0, nodeSelectr={"a": "b"})
    dumped = deployment("dumped", 0)
    dumped["metadata"] |= {"uid": "from-elsewhere", "resourceVersion": "12"}
    _, rejections = bring(unknown, deployment("first", 0), misspelt, dumped, deployment("negative", -1))
    assert len(rejections) == 3
    assert rejections[0].startswith(f'{tmp_path / "in.yaml"}:1: Monitor m: no matches for kind "Monitor"')
    assert "Deployment misspelt: " in rejections[1]
    assert 'unknown field "spec.template.spec.nodeSelectr"' in rejections[1]
    assert "spec.replicas" in rejections[2]
    assert [item["metadata"]["name"] for item in get("deployments")["items"]] == ["dumped", "first"]
