"""The image, run as the chart's pod. `make check-image` builds it, and runs these in namespaces of their own."""

import errno
import json
import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.aws.account import account  # noqa: F401
from tests.support.aws.ec2_classes import ec2_class
from tests.support.aws.eks import ec2_pool, instances_joining
from tests.support.aws.rig import CLUSTER
from tests.support.manifests import deployment
from tests.support.processes.chart import apply_chart, container_of, only
from tests.support.processes.sandbox import eventually, live_processes

BUILDAH = os.environ.get("NODESMITH_BUILDAH", "").split()
IMAGE = "localhost/nodesmith"
SERVICE_ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"  # /var/run is a link to /run

pytestmark = pytest.mark.skipif(not BUILDAH, reason="run `make check-image`")


def buildah(*args):
    return subprocess.check_output([*BUILDAH, *args], text=True).strip()


class Container:
    """A container of the image."""

    def __init__(self):
        self.name = buildah("from", "--pull-never", IMAGE)
        self.root = Path(buildah("mount", self.name))
        self.config = json.loads(buildah("inspect", "--type=image", IMAGE))["OCIv1"]["config"]

    @contextmanager
    def read_only(self):
        """What starts meanwhile keeps a read-only root. buildah has no such option, and writes there as it ends."""
        (self.root / SERVICE_ACCOUNT.lstrip("/")).mkdir(parents=True)
        for name in ("run/.containerenv", "etc/hosts", "etc/hostname", "etc/resolv.conf"):
            (self.root / name).touch()
        subprocess.run(["mount", "--bind", "--read-only", self.root, self.root], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "--lazy", self.root], check=True)

    def command(self, *argv, flags=()):
        return [*BUILDAH, "run", "--isolation=chroot", *flags, self.name, "--", *argv]


@pytest.fixture(scope="module")
def container():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "the pod would listen on a real network"
    return Container()


def kubelets_flags(installed, plane, folder):
    """What a kubelet makes of the pod's spec: its user, its variables and its service account's files."""
    pod = only(installed.manifests, "Deployment")["spec"]["template"]["spec"]
    context = pod["containers"][0]["securityContext"]
    cluster = json.loads(plane.kubeconfig.read_text())["clusters"][0]["cluster"]
    authority = Path(cluster["certificate-authority"]).read_text()
    folder.mkdir()
    for name, text in {"token": installed.token, "namespace": "kube-system", "ca.crt": authority}.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o640)
        os.chown(folder / name, 0, pod["securityContext"]["fsGroup"])
    server = urlsplit(cluster["server"])
    variables = {"KUBERNETES_SERVICE_HOST": server.hostname, "KUBERNETES_SERVICE_PORT": server.port}
    return [
        f"--user={context['runAsUser']}:{context['runAsGroup']}",
        *(f"--cap-drop={name}" for name in context["capabilities"]["drop"]),
        *(f"--env={name}={value}" for name, value in (variables | installed.environment).items()),
        f"--volume={folder}:{SERVICE_ACCOUNT}:ro",
    ]


def innermost(pid):
    """The process at the end of the chain that `pid` has started."""
    children = [child for child, parent in live_processes().items() if parent == pid]
    return innermost(children[0]) if children else pid


def get(spec, probe):
    """By another address than 127.0.0.1, as a kubelet comes by the pod's."""
    [port] = (port["containerPort"] for port in spec["ports"] if port["name"] == probe["port"])
    connection = HTTPConnection("127.0.0.2", port, timeout=30)
    try:
        connection.request("GET", probe["path"])
        return connection.getresponse().status
    except ConnectionRefusedError:
        return None
    finally:
        connection.close()


def assert_confined(pid, context):
    status = {line.split()[0]: line.split()[1:] for line in Path(f"/proc/{pid}/status").read_text().splitlines()}
    assert (status["Uid:"], status["Gid:"]) == ([str(context["runAsUser"])] * 4, [str(context["runAsGroup"])] * 4)
    assert (int(status["CapEff:"][0], 16), int(status["CapPrm:"][0], 16)) == (0, 0)
    assert context["readOnlyRootFilesystem"]
    for folder in ("", "tmp", "var/tmp", "opt/nodesmith", SERVICE_ACCOUNT):
        with pytest.raises(OSError, match=os.strerror(errno.EROFS)):  # even for root
            Path(f"/proc/{pid}/root/{folder}/written").touch()


def test_the_pod_buys_a_node_removes_it_and_stops(container, fresh_control_plane, account, tmp_path):  # noqa: F811
    def shown(what, path):
        return plane.kubectl("get", *what.split(), f"--output=jsonpath={{{path}}}")

    plane, log = fresh_control_plane, tmp_path / "pod.log"
    eks = account.eks_cluster(CLUSTER, plane.minor_version)
    account.add_queue("q")
    aws = [{"name": name, "value": value} for name, value in account.environment.items()]
    values = {"settings": {"clusterName": CLUSTER, "interruptionQueue": "q"}, "controller": {"env": aws}}
    installed = apply_chart(plane, values)
    spec, flags = container_of(installed.manifests), kubelets_flags(installed, plane, tmp_path / "account")
    plane.apply(ec2_class(role=eks.role), ec2_pool(after="0s"), deployment("web", 1, "1"))
    command = container.command(*container.config["Entrypoint"], *spec["args"], flags=flags)
    lease = "--namespace=kube-system lease/karpenter-leader-election", ".spec.holderIdentity"

    with container.read_only(), log.open("w") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        eventually(log.read_text)
    with instances_joining(plane, account):
        try:
            for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                eventually(lambda probe=probe: process.poll() or get(spec, spec[probe]["httpGet"]) == 200)
            assert get(spec, {"port": "http-metrics", "path": "/metrics"}) == 200
            pid = innermost(process.pid)
            assert_confined(pid, spec["securityContext"])

            eventually(lambda: shown("pods", ".items[*].status.phase") == "Running")
            [instance] = account.launched_with
            assert shown("nodeclaims", ".items[*].status.nodeName") == shown("pods", ".items[*].spec.nodeName")
            assert shown("nodeclaims", ".items[*].status.providerID").endswith(instance)

            plane.kubectl("scale", "deployment/web", "--replicas=0")
            eventually(lambda: not shown("nodeclaims,nodes", ".items[*].metadata.name"), seconds=300)
            assert {id_ for call in account.made("TerminateInstances") for id_ in call["InstanceIds"]} == {instance}

            assert (leader := shown(*lease))
            os.kill(pid, signal.SIGTERM)
            assert process.wait(30) == 0  # a pod's grace period
        finally:
            if process.poll() is None:
                os.kill(innermost(process.pid), signal.SIGKILL)
                process.wait()
            print(log.read_text())  # pytest shows it if the test fails

    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert lines[-1]["message"] == "stopped"
    assert [line for line in lines if line["level"].lower() not in ("debug", "info")] == []
    assert shown(*lease) != leader


def test_as_process_1_it_heeds_a_sigterm_that_comes_while_it_starts(container):
    """buildah makes no PID namespace. The pipe holds the start before the controller has its own handlers."""
    pipe, (user, group) = container.root / "tmp" / "types", container.config["User"].split(":")
    os.mkfifo(pipe, 0o644)
    alone = ["unshare", "--pid", "--kill-child", f"--root={container.root}", f"--setuid={user}", f"--setgid={group}"]
    argv = ["/opt/nodesmith/bin/nodesmith", "run", "--provider=kwok", "--instance-types-file-path=/tmp/types"]
    with subprocess.Popen([*alone, *argv]) as process, pipe.open("w"):
        os.kill(innermost(process.pid), signal.SIGTERM)
        assert process.wait(30) == 128 + signal.SIGTERM


def test_every_module_finds_its_libraries(container):
    script = """if True:
        import importlib, pkgutil, nodesmith
        for module in pkgutil.walk_packages(nodesmith.__path__, "nodesmith."):
            if module.name != "nodesmith.__main__":
                print(importlib.import_module(module.name).__file__)
    """
    files = subprocess.check_output(container.command("python", "-c", script), text=True).split()
    assert any(file.endswith("/aws/provider.py") for file in files)
    assert all(file.startswith("/opt/nodesmith/") for file in files)


def test_the_builders_settings_stay_out_of_it(container):
    patterns = ("**/pip.conf", "etc/apt/sources.list", "etc/apt/sources.list.d/*")
    assert [path for pattern in patterns for path in container.root.glob(pattern) if path.stat().st_size] == []
