"""The gated features and the policies on a real control plane. The controller has only the rights that the chart gives.

The tests share one cluster, so each has a pool of its own, and pods that select it.
"""

import asyncio
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.core.duration import format_time
from nodesmith.sandbox.running import run_stand_ins
from tests.support import manifests as m
from tests.support.processes.chart import apply_chart
from tests.support.processes.sandbox import eventually

pytestmark = pytest.mark.control_plane(controllers=["deployment", "replicaset", "garbagecollector"])

FPGA = "example.com/fpga"
SETTINGS = {
    "featureGates": dict.fromkeys(("staticCapacity", "nodeOverlay", "capacityBuffer", "nodeRepair"), True),
    "preferencePolicy": "Ignore",
    "minValuesPolicy": "BestEffort",
    "batchIdleDuration": "200ms",
}


def catalogue():
    """s2 to s16 on demand, and a reservation of one s2."""

    def offering(market, price, **more):
        return {"Price": price, "Requirements": [m.among(keys.ZONE, "za"), m.among(keys.CAPACITY_TYPE, market)], **more}

    reserved = {"s2": [offering(keys.RESERVED, 0.001, ReservationCapacity=1)]}
    return [
        {
            "name": name,
            "architecture": "amd64",
            "operatingSystems": ["linux"],
            "resources": {"cpu": name[1:], "memory": "16Gi"},
            "offerings": [offering(keys.ON_DEMAND, price), *reserved.get(name, ())],
        }
        for name, price in m.PRICES.items()
    ]


class Live:
    def __init__(self, plane):
        self.apply, self.kubectl = plane.apply, plane.kubectl

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "-o=json"))

    def patch(self, name, body, *flags):
        self.kubectl("patch", name, "--type=merge", "-p", json.dumps(body), *flags)

    def of_pool(self, kind, pool):
        return self.get(kind, f"--selector={keys.NODE_POOL}={pool}")["items"]

    def labels(self, pool, key):
        return sorted(claim["metadata"]["labels"].get(key, "") for claim in self.of_pool("nodeclaims", pool))

    def await_condition(self, name, type_, status="True"):
        def found():
            conditions = self.get(name).get("status", {}).get("conditions", ())
            return next((c for c in conditions if (c["type"], c["status"]) == (type_, status)), None)

        return eventually(found)

    def await_running(self, deployment, count):
        eventually(lambda: self.get("deployment", deployment)["status"].get("readyReplicas") == count)

    def await_event(self, words):
        return eventually(lambda: next((e for e in self.get("events")["items"] if words in e["message"]), None))


@pytest.fixture(scope="module")
def log(control_plane):
    """Runs the controller and the stand-in kubelets, and gives the path of the controller's log."""
    plane, stop = control_plane, threading.Event()
    types, path = plane.directory / "types.json", plane.directory / "controller.log"
    types.write_text(json.dumps(catalogue()))
    plane.apply(m.node_class())
    installed = apply_chart(plane, {"provider": "kwok", "settings": SETTINGS})
    command = [*installed.command, "--disable-leader-election", f"--instance-types-file-path={types}"]
    with path.open("w") as output, ThreadPoolExecutor(1) as thread:
        process = subprocess.Popen(command, env=os.environ | installed.environment, stdout=output, stderr=output)
        stand_ins = thread.submit(
            asyncio.run, run_stand_ins(plane, plane.directory / "stand-ins.log", lambda _: stop.is_set())
        )
        try:
            yield path
        finally:
            stop.set()
            process.kill()
            process.wait()
        stand_ins.result()


@pytest.fixture
def live(control_plane, log):
    before = len(log.read_text())
    yield Live(control_plane)
    written = log.read_text()[before:]
    print(written)  # pytest shows it if the test fails
    assert "forbidden" not in written.lower()


def pool(name, *requirements, **options):
    return m.pool(name, m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND), *requirements, after="Never", **options)


def workload(name, replicas=1, cpu="1500m", **options):
    """For the pool of the same name. An s2 holds one such pod."""
    return m.deployment(name, replicas, cpu, nodeSelector={keys.NODE_POOL: name}, **options)


def test_a_static_pool_scales_and_its_drift_waits_at_the_limit(live):
    live.apply(pool("fixed", replicas=1, limits={"nodes": 2}, labels={"version": "1"}))
    live.kubectl("scale", "nodepool/fixed", "--replicas=2")
    eventually(lambda: live.get("nodepool/fixed").get("status", {}).get("nodes") == 2)
    live.patch("nodepool/fixed", {"spec": {"template": {"metadata": {"labels": {"version": "2"}}}}})
    live.await_event("a new node must come before an old one goes")
    assert live.labels("fixed", "version") == ["1", "1"]
    live.kubectl("scale", "nodepool/fixed", "--replicas=1")
    eventually(lambda: live.labels("fixed", "version") == ["2"])


def test_overlays_change_a_price_add_a_resource_and_report_a_conflict(live):
    here, s2 = m.among(keys.NODE_POOL, "overlaid"), m.among(keys.INSTANCE_TYPE, "s2")
    live.apply(
        pool("overlaid"),
        m.overlay("cards", here, capacity={FPGA: "1"}),
        m.overlay("cheap", here, s2, price="0.01"),
        m.overlay("dear", here, s2, price="5"),
    )
    assert live.await_condition("nodeoverlay/cheap", "ValidationSucceeded", "False")["reason"] == "Conflict"
    live.await_condition("nodeoverlay/dear", "Ready")
    live.apply(workload("overlaid", requests={FPGA: "1"}))
    live.await_running("overlaid", 1)
    assert live.labels("overlaid", keys.INSTANCE_TYPE) == ["s4"]
    live.kubectl("delete", "nodeoverlay/dear")
    live.await_condition("nodeoverlay/cheap", "Ready")


def test_a_buffer_keeps_room_and_refills_it(live):
    template = m.stored_template("spare", "1500m", nodeSelector={keys.NODE_POOL: "spare"})
    live.apply(pool("spare", m.among(keys.INSTANCE_TYPE, "s2")), template, m.buffer("spare", replicas=1))
    live.await_condition("capacitybuffer/spare", "Provisioning")
    status = live.get("capacitybuffer/spare")["status"]
    assert (status["replicas"], status["podTemplateRef"]) == (1, {"name": "spare"})
    [first] = live.of_pool("nodes", "spare")
    live.apply(workload("spare"))
    eventually(lambda: len(live.of_pool("nodes", "spare")) == 2)
    [pod] = live.get("pods", "--selector=app=spare")["items"]
    assert pod["spec"]["nodeName"] == first["metadata"]["name"]


def test_a_node_that_has_long_been_unready_is_replaced_by_force(live):
    protected = workload("sick", annotations={keys.DO_NOT_DISRUPT: "true"})
    live.apply(pool("sick", budgets=[{"nodes": "0"}]), protected)
    live.await_running("sick", 1)
    [old] = (node["metadata"]["name"] for node in live.of_pool("nodes", "sick"))
    since = format_time(datetime.now(UTC) - timedelta(hours=1))
    unready = {"type": "Ready", "status": "False", "lastTransitionTime": since}
    live.patch(f"node/{old}", {"status": {"conditions": [unready]}}, "--subresource=status")
    eventually(lambda: old not in [node["metadata"]["name"] for node in live.of_pool("nodes", "sick")])
    eventually(lambda: any(p["spec"].get("nodeName", old) != old for p in live.get("pods", "-l=app=sick")["items"]))


def test_a_reservation_is_used_first_and_only_up_to_its_size(live):
    live.apply(m.pool("booked", m.among(keys.INSTANCE_TYPE, "s2"), after="Never"), workload("booked", 2))
    live.await_running("booked", 2)
    assert live.labels("booked", keys.CAPACITY_TYPE) == [keys.ON_DEMAND, keys.RESERVED]


def test_the_policy_ignore_buys_nothing_for_a_preference(live):
    wish = {"weight": 100, "preference": {"matchExpressions": [m.among(keys.INSTANCE_TYPE, "s16")]}}
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
    live.apply(pool("picky"), workload("picky", affinity=affinity))
    live.await_running("picky", 1)
    assert live.labels("picky", keys.INSTANCE_TYPE) == ["s2"]


def test_the_policy_best_effort_relaxes_min_values_and_says_so(live):
    every_type = m.among(keys.INSTANCE_TYPE, *m.PRICES, minValues=len(m.PRICES))
    live.apply(pool("varied", every_type), workload("varied", cpu="6"))
    live.await_running("varied", 1)
    [claim] = live.of_pool("nodeclaims", "varied")
    assert claim["metadata"]["annotations"][keys.MIN_VALUES_RELAXED] == "true"
    assert [r["minValues"] for r in claim["spec"]["requirements"] if "minValues" in r] == [2]


def test_registration_is_healthy_from_the_first_node_until_the_next_edit(live):
    live.apply(pool("tried"))
    live.await_condition("nodepool/tried", "NodeRegistrationHealthy", "Unknown")
    live.apply(workload("tried"))
    live.await_condition("nodepool/tried", "NodeRegistrationHealthy")
    live.patch("nodepool/tried", {"spec": {"weight": 2}})
    live.await_condition("nodepool/tried", "NodeRegistrationHealthy", "Unknown")


def test_nothing_is_bought_for_a_pod_that_claims_a_device(live):
    if "resource.k8s.io/v1" not in live.kubectl("api-versions").split():
        pytest.skip("DRA is off by default before Kubernetes 1.34")
    named = {"apiVersion": "resource.k8s.io/v1", "metadata": {"name": "gpu"}}
    request = {"name": "one", "exactly": {"deviceClassName": "gpu"}}
    live.apply(
        pool("devices"),
        named | {"kind": "DeviceClass", "spec": {}},
        named | {"kind": "ResourceClaim", "spec": {"devices": {"requests": [request]}}},
        workload("devices", resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}]),
    )
    assert live.await_event("Dynamic Resource Allocation")["involvedObject"]["name"].startswith("devices-")
    assert live.of_pool("nodeclaims", "devices") == []
