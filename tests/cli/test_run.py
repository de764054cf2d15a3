"""`nodesmith run` as a process."""

import http.client
import json
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import manifests
from tests.support.mock_api import write_kubeconfig

LEASE = ("-n", "kube-system", "lease/karpenter-leader-election")
MANUAL = Path(__file__).parents[2] / "docs" / "running.md"
CLAIM = {
    "apiVersion": "karpenter.sh/v1",
    "kind": "NodeClaim",
    "metadata": {"name": "by-hand"},
    "spec": {"nodeClassRef": manifests.CLASS_REF, "requirements": []},
}


def eventually(check):
    deadline = time.monotonic() + 90
    while not (result := check()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


class Controller:
    def __init__(self, log, kubeconfig, *flags):
        self._log = log
        command = [sys.executable, "-m", "nodesmith", "run", "--provider=kwok", f"--kubeconfig={kubeconfig}", *flags]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "--metrics-port=0", "--health-probe-port=0"], stdout=output, stderr=output
            )

    def lines(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    def logs(self, message):
        return eventually(lambda: next((line for line in self.lines() if message in line["message"]), None))

    def get(self, path):
        port = self.logs("starting")["metricsPort" if path == "/metrics" else "healthProbePort"]
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("GET", path)
        with connection.getresponse() as response:
            reply = response.status, response.read().decode()
        connection.close()
        return reply

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60), self.lines()[-1]["message"]


@pytest.fixture
def start(tmp_path):
    started = []

    def start_one(*args):
        started.append(Controller(tmp_path / f"{len(started)}.log", *args))
        return started[-1]

    yield start_one
    for controller in started:
        controller.process.kill()
        controller.process.wait()


@pytest.mark.parametrize(
    ("flag", "number"), [("--disable-leader-election", signal.SIGINT), ("--log-level=info", signal.SIGTERM)]
)
def test_an_unreachable_server_is_retried_while_healthy_but_not_ready(start, tmp_path, flag, number):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server = {"server": f"https://127.0.0.1:{deaf.getsockname()[1]}"}
        config = write_kubeconfig(tmp_path / "config", server, namespace="team")
        controller = start(config, flag, "--enable-profiling", "--ignore-dra-requests=false")
        retry = controller.logs("retrying")
        assert retry.get("lease") == (None if "disable" in flag else "team/karpenter-leader-election")
        assert (controller.get("/healthz")[0], controller.get("/readyz")[0]) == (200, 503)
        assert controller.logs("no effect")["setting"] == "--enable-profiling"
        assert controller.logs("DRA claims")["level"] == "WARN"
        assert controller.logs("starting")["address"] == "127.0.0.1"
        assert controller.stop(number) == (0, "stopped")


def test_one_leads_and_the_standby_takes_over(start, control_plane):
    first = start(control_plane.kubeconfig)
    first.logs("became the leader")
    second = start(control_plane.kubeconfig)
    assert second.logs("standing by")["leader"] == first.logs("became the leader")["identity"]
    eventually(lambda: first.get("/readyz")[0] == second.get("/readyz")[0] == 200)
    metrics = first.get("/metrics")[1]
    assert 'karpenter_build_info{version="' in metrics
    assert sys.platform != "linux" or "process_resident_memory_bytes" in metrics

    assert first.stop() == (0, "stopped")
    holder = control_plane.kubectl("get", *LEASE, "-o=jsonpath={.spec.holderIdentity}")
    assert holder in ("", second.logs("became the leader")["identity"])

    control_plane.kubectl("patch", *LEASE, "--type=merge", '--patch={"spec": {"holderIdentity": "another"}}')
    assert second.process.wait(60) == 1
    assert "no longer the leader" in second.lines()[-1]["message"]


def test_the_permissions_in_the_manual_are_enough(start, control_plane, tmp_path):
    config = json.loads(control_plane.kubeconfig.read_text())
    config["users"][0]["user"]["as"] = "system:serviceaccount:kube-system:nodesmith"
    (tmp_path / "config").write_text(json.dumps(config))
    controller = start(tmp_path / "config", "--leader-election-name=permissions")
    assert "forbidden" in controller.logs("could not take or renew")["error"]
    control_plane.kubectl("apply", "-f", "-", stdin=re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1])
    eventually(lambda: controller.get("/readyz")[0] == 200)
    granted = len(controller.lines())

    control_plane.apply(manifests.node_class(), manifests.pool(), CLAIM)
    nodes = ("get", "nodes", "-l", "karpenter.sh/registered=true", "-o=jsonpath={.items[*].metadata.name}")
    node = eventually(lambda: control_plane.kubectl(*nodes))
    control_plane.apply(manifests.pod("web", nodeName=node, terminationGracePeriodSeconds=0))
    control_plane.kubectl("delete", "nodeclaims", "--all", "--timeout=60s")
    assert [line for line in controller.lines()[granted:] if "forbidden" in str(line)] == []
