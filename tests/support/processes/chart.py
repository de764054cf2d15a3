"""The Helm chart: rendered, installed, and its controller's command with no more rights than the chart gives."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import platformdirs
import yaml

from nodesmith.sandbox.programs import install_once

CHART = Path(__file__).parents[3] / "charts" / "nodesmith"
HELM_VERSION = "4.2"
POLICY_API = "admissionregistration.k8s.io/v1/ValidatingAdmissionPolicy"


class HelmError(Exception):
    pass


@cache
def helm_program():
    if found := shutil.which("helm"):
        return found
    prefix = platformdirs.user_cache_path("nodesmith") / f"helm-{HELM_VERSION}"
    with ThreadPoolExecutor(1) as thread:  # the installer runs an event loop, and the test may have one
        thread.submit(install_once, prefix, [f"kubernetes-helm {HELM_VERSION}.*"]).result()
    return prefix / "bin" / "helm"


def helm(*args, home, values=None):
    """It reads nothing of the user's, and reaches a cluster only through a `--kubeconfig` among the arguments."""
    command = [helm_program(), *map(str, args), *(["--values", "-"] if values is not None else [])]
    env = {"HOME": str(home), "KUBECONFIG": str(home / "no-kubeconfig")}
    done = subprocess.run(command, input=json.dumps(values), env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        raise HelmError(done.stderr)
    return done.stdout


def rendered(values, home, namespace="kube-system", release="nodesmith", apis=(POLICY_API,)):
    flags = [f"--namespace={namespace}", *(f"--api-versions={api}" for api in apis)]
    text = helm("template", release, CHART, *flags, values=values, home=home)
    return [manifest for manifest in yaml.load_all(text, yaml.CSafeLoader) if manifest]


def only(manifests, kind):
    [found] = (manifest for manifest in manifests if manifest["kind"] == kind)
    return found


def container_of(manifests):
    return only(manifests, "Deployment")["spec"]["template"]["spec"]["containers"][0]


def environment_of(manifests):
    return {variable["name"]: variable["value"] for variable in container_of(manifests)["env"]}


@dataclass(frozen=True)
class Installed:
    kubeconfig: Path
    """With a token of the chart's service account, and no other credential."""
    command: list[str]
    """The container's, with that kubeconfig, and with free ports on loopback."""
    environment: dict[str, str]
    """The container's."""
    manifests: list[dict]
    token: str


def apply_chart(plane, values, namespace="kube-system", release="nodesmith", apis=(POLICY_API,)):
    """Applies the chart with no replicas, since no container could run. The caller starts `command` in their place."""
    manifests = rendered(values | {"replicas": 0}, plane.directory, namespace, release, apis)
    plane.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}, *manifests)
    account = only(manifests, "ServiceAccount")["metadata"]["name"]
    config = json.loads(plane.kubeconfig.read_text())
    token = plane.kubectl("create", "token", account, "--namespace", namespace).strip()
    config["users"][0]["user"] = {"token": token}
    kubeconfig = plane.directory / f"kubeconfig-{namespace}-{release}"
    kubeconfig.write_text(json.dumps(config))
    local = [f"--kubeconfig={kubeconfig}", "--bind-address=127.0.0.1", "--metrics-port=0", "--health-probe-port=0"]
    command = [sys.executable, "-m", "nodesmith", *container_of(manifests)["args"], *local]
    return Installed(kubeconfig, command, environment_of(manifests), manifests, token)
