"""The Helm chart: what it renders, what a real API server makes of it, and what `nodesmith run` does."""

import json
import os
import subprocess
import time
from datetime import UTC, datetime, timedelta
from importlib.metadata import version
from itertools import product

import pytest
import yaml

from nodesmith.api.kinds import FOR_DETACHING
from nodesmith.cli.main import app
from nodesmith.cli.service import process as service
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.planning.policy import Policy
from nodesmith.providers import bundled
from nodesmith.providers.host import Flags
from tests.support.aws.account import account  # noqa: F401
from tests.support.aws.ec2_classes import ec2_class
from tests.support.processes.chart import (
    CHART,
    POLICY_API,
    HelmError,
    apply_chart,
    container_of,
    environment_of,
    helm,
    only,
    rendered,
)

pytestmark = pytest.mark.control_plane(controllers=[], crds=[*bundled.manifests(), *bundled.manifests(canary=True)])

NAMED = {"settings": {"clusterName": "shop"}}
READING = {"get", "list", "watch"}


def gated(*gates):
    return NAMED["settings"] | {"featureGates": dict.fromkeys(gates, True)}


def rights(manifests):
    rules = [rule for manifest in manifests for rule in manifest.get("rules", ())]
    return {right for rule in rules for right in product(rule["apiGroups"], rule["resources"], rule["verbs"])}


@pytest.fixture
def render(tmp_path):
    return lambda **values: rendered(NAMED | values, tmp_path, "scaling")


@pytest.fixture
def options_of(monkeypatch):
    served = []
    monkeypatch.setattr(service, "serve", lambda options, log: served.append(options) or 0)

    def parse(manifests):
        for name, value in environment_of(manifests).items():
            monkeypatch.setenv(name, value)
        app(container_of(manifests)["args"], standalone_mode=False)
        return served[-1]

    return parse


def test_the_chart_is_of_this_release():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version("nodesmith")
    stale = "run: nodesmith crds > charts/nodesmith/files/crds.yaml"
    assert (CHART / "files" / "crds.yaml").read_text() == dump_documents(bundled.manifests()), stale


def test_the_defaults_are_those_of_run(render, options_of):
    options = options_of(render())
    assert (options.provider.flags, options.settings.policy) == (Flags(cluster_name="shop"), Policy())
    assert (options.lease.namespace, options.lease.name) == ("scaling", "karpenter-leader-election")
    assert options.without_effect == {}


def test_each_setting_reaches_run(render, options_of):
    settings = {
        "clusterName": 'a: "b" # c',
        "clusterEndpoint": "https://shop.invalid",
        "clusterCABundle": "Y2E=",
        "interruptionQueue": "queue",
        "batchIdleDuration": "2s",
        "batchMaxDuration": "1m",
        "preferencePolicy": "Ignore",
        "minValuesPolicy": "BestEffort",
        "ignoreDRARequests": False,
        "vmMemoryOverheadPercent": 0,
        "reservedENIs": 1,
        "amiRefreshInterval": "2m",
        "subnetRefreshInterval": "3m",
        "featureGates": {"reservedCapacity": False, "spotToSpotConsolidation": True, "nodeRepair": False},
    }
    switches = ("isolatedVPC", "eksControlPlane", "enableZonalShift", "disableDryRun")
    settings |= dict.fromkeys((*switches, "disableClusterStateObservability"), True)
    assert settings.keys() == yaml.safe_load((CHART / "values.yaml").read_text())["settings"].keys()
    controller = {"metrics": {"port": 1}, "env": [{"name": "HEALTH_PROBE_PORT", "value": "2"}]}
    options = options_of(render(settings=settings, controller=controller, canary=True))
    assert options.provider.flags == Flags(
        canary=True,
        cluster_name=settings["clusterName"],
        cluster_endpoint="https://shop.invalid",
        cluster_ca_bundle="Y2E=",
        interruption_queue="queue",
        vm_memory_overhead_percent=0,
        reserved_enis=1,
        ami_refresh_interval=timedelta(minutes=2),
        subnet_refresh_interval=timedelta(minutes=3),
        isolated_vpc=True,
        eks_control_plane=True,
        disable_dry_run=True,
        enable_zonal_shift=True,
        reserved_capacity=False,
    )
    own = options.settings
    assert own.policy == Policy(False, False, False, spot_to_spot=True, canary=True)
    assert (own.batch_idle.seconds, own.batch_max.seconds, own.object_gauges) == (2, 60, False)
    assert (options.metrics_port, options.health_probe_port, options.without_effect) == (1, 2, {})


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"settings": {}}, "settings.clusterName is required"),
        ({"settings": {"clustername": "shop"}}, "clustername"),
        ({"settings": {"clusterName": "{{ .Values.nameOverride }}"}}, "settings.clusterName is required"),
        ({"settings": {"clusterName": "shop", "isolatedVPC": "yes"}}, "isolatedVPC"),
        ({"dryrun": True}, "dryrun"),
        ({"dryRun": "false"}, "dryRun"),
        ({"successorFirst": "no"}, "successorFirst"),
        ({"settings": {"clusterName": "shop", "batchMaxDuration": "10"}}, "batchMaxDuration"),
        ({"controller": {"image": {"repository": "mirror/karpenter/controller"}}}, "still Karpenter's"),
        ({"serviceAccount": {"create": False}}, "serviceAccount.name is required"),
    ],
)
def test_a_bad_value_is_named(render, values, complaint):
    with pytest.raises(HelmError, match=complaint):
        render(**values)


def test_a_dry_run_is_one_replica_that_can_only_read(render, options_of):
    manifests = render(dryRun=True, settings=gated("nodeOverlay", "capacityBuffer"))
    assert {verb for manifest in manifests for rule in manifest.get("rules", ()) for verb in rule["verbs"]} == READING
    assert only(manifests, "Deployment")["spec"]["replicas"] == 1
    assert options_of(manifests).provider.flags.dry_run


@pytest.mark.parametrize("canary", [False, True])
@pytest.mark.parametrize(
    ("gate", "statuses"),
    [
        ("nodeOverlay", ["nodeoverlays"]),
        ("CapacityBuffer", ["capacitybuffers"]),
        ("staticCapacity", []),
        ("nodeRepair", []),
    ],
)
def test_a_gate_brings_only_the_rights_that_its_kinds_need(render, options_of, gate, statuses, canary):
    values = {"canary": canary, "successorFirst": False}  # which would also bring the right to watch Deployments
    on, off = render(settings=gated(gate), **values), render(**values)
    policy = options_of(on).settings.policy
    needed = {(kind.group, kind.plural, verb) for kind in policy.gated_kinds for verb in READING}
    written = [kind for kind in policy.gated_kinds if kind.plural in statuses and not canary]
    needed |= {(kind.group, f"{kind.plural}/status", "patch") for kind in written}
    assert policy != Policy(canary=canary)
    assert rights(on) == rights(off) | needed
    assert all(verb == "get" for _, _, verb in rights(off) & needed)


@pytest.mark.parametrize(
    ("values", "apis", "patches"),
    [
        ({}, [POLICY_API], True),
        ({"canary": True}, [POLICY_API], True),
        ({"successorFirst": None}, [POLICY_API], True),
        ({"dryRun": True}, [POLICY_API], False),
        ({}, [], False),
    ],
)
def test_pods_may_be_patched_only_under_the_policy_and_one_value_withholds_it_all(tmp_path, values, apis, patches):
    def policies(manifests):
        return [manifest["kind"] for manifest in manifests if manifest["kind"].startswith("ValidatingAdmission")]

    on, off = (rendered(NAMED | values | more, tmp_path, apis=apis) for more in ({}, {"successorFirst": False}))
    watches = {(kind.group, kind.plural, verb) for kind in FOR_DETACHING for verb in READING}
    assert rights(on) == rights(off) | watches | ({("", "pods", "patch")} if patches else set())
    assert rights(off) & {*watches, ("", "pods", "patch")} <= {("", "services", "get")}  # of kube-dns alone
    assert (len(policies(on)), policies(off)) == (2 * patches, [])


def test_monitoring_finds_the_pods(render):
    monitor = {"enabled": True, "endpointConfig": {"interval": "15s"}, "additionalLabels": {"release": "p"}}
    manifests = render(serviceMonitor=monitor, grafanaDashboard={"enabled": True})
    monitor, metrics = only(manifests, "ServiceMonitor"), only(manifests, "Service")
    [endpoint], [port] = monitor["spec"]["endpoints"], metrics["spec"]["ports"]
    pod_labels = only(manifests, "Deployment")["spec"]["template"]["metadata"]["labels"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= metrics["metadata"]["labels"].items()
    assert metrics["spec"]["selector"] == pod_labels
    assert (endpoint["port"], endpoint["interval"]) == (port["name"], "15s")
    assert port["targetPort"] in [declared["name"] for declared in container_of(manifests)["ports"]]
    assert json.loads(only(manifests, "ConfigMap")["data"]["nodesmith.json"])["panels"]


@pytest.mark.parametrize(("provider", "canary"), [("aws", False), ("aws", True), ("kwok", True)])
def test_the_definitions_are_those_that_the_command_prints(render, provider, canary):
    manifests = render(provider=provider, canary=canary, crds="always", settings=gated("capacityBuffer"))
    found = [m["spec"] for m in manifests if "versions" in m.get("spec", ())]
    assert found == [crd["spec"] for crd in bundled.manifests(provider, canary=canary)]


def test_the_buffer_s_definition_is_left_to_others_while_its_gate_is_off(render):
    found = {m["spec"]["names"]["kind"] for m in render(crds="always") if "versions" in m.get("spec", ())}
    assert found == {"NodePool", "NodeClaim", "EC2NodeClass", "NodeOverlay"}


def test_the_server_takes_every_option_and_the_pod_is_restricted(render, control_plane):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    control_plane.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "scaling", "labels": labels}})
    deployment = only(render(), "Deployment")
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, "spec": deployment["spec"]["template"]["spec"]}
    control_plane.kubectl("create", "-n=scaling", "--dry-run=server", "-f=-", stdin=json.dumps(pod))
    assert deployment["spec"]["replicas"] == 2
    assert pod["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]

    mount, other = {"name": "v", "mountPath": "/v"}, {"name": "other", "image": "pause"}
    controller = {
        "envFrom": [{"configMapRef": {"name": "c"}}],
        "extraVolumeMounts": [mount],
        "sidecarContainer": [other],
        "securityContext": {"seLinuxOptions": {"level": "s0"}, "appArmorProfile": {}},
    }
    manifests = render(
        controller=controller,
        initContainers=[other | {"name": "first"}],
        extraVolumes=[{"name": "v", "emptyDir": {}}],
        additionalLabels={"team": "1"},
        additionalAnnotations={"note": "a: b"},
        podAnnotations={"scrape": "true"},
        affinity=None,
        terminationGracePeriodSeconds=0,
        podDisruptionBudget={"maxUnavailable": "50%"},
        additionalClusterRoleRules=[{"apiGroups": [""], "resources": ["services"], "verbs": ["list"]}],
        grafanaDashboard={"enabled": True},
    )
    control_plane.kubectl("apply", "--dry-run=server", "-f=-", stdin=dump_documents(manifests))
    assert only(manifests, "Deployment")["spec"]["template"]["spec"]["containers"][1]["volumeMounts"] == [mount]


def test_helm_adds_a_missing_definition_and_never_changes_or_removes_one(control_plane):
    plane, values = control_plane, NAMED | {"replicas": 0}
    plane.kubectl("patch", "crd/nodepools.karpenter.sh", "--type=merge", '-p={"spec":{"names":{"shortNames":["np"]}}}')
    plane.kubectl("delete", "crd/ec2nodeclasses.karpenter.k8s.aws")
    flags = [f"--kubeconfig={plane.kubeconfig}", "--namespace=kube-system"]
    helm("install", "nodesmith", CHART, *flags, values=values, home=plane.directory)
    helm("upgrade", "nodesmith", CHART, *flags, values=values, home=plane.directory)
    owned = helm("get", "manifest", "nodesmith", *flags, home=plane.directory)
    helm("uninstall", "nodesmith", *flags, home=plane.directory)
    assert ("name: ec2nodeclasses.karpenter.k8s.aws" in owned, "name: nodepools.karpenter.sh" in owned) == (True, False)
    assert "kind: ValidatingAdmissionPolicyBinding" in owned
    assert plane.kubectl("get", "np,ec2nc,validatingadmissionpolicies", "--output=name") == ""


@pytest.mark.parametrize("mode", ["canary", "dryRun"])
def test_the_controller_needs_no_more_than_the_chart_grants(control_plane, account, tmp_path, mode):  # noqa: F811
    group = "nodesmith.dev" if mode == "canary" else "karpenter.k8s.aws"
    # Between them, these two get every field of a status.
    block = {"ReservationType": "capacity-block", "EndDate": datetime.now(UTC), "Interruptible": True}
    terms = [{"id": account.add_reservation("m5.large", "us-east-1a", **fields)} for fields in ({}, block)]
    eks = account.eks_cluster("shop", control_plane.minor_version)
    good = ec2_class(role=eks.role, capacityReservationSelectorTerms=terms)
    bad = ec2_class("bad", subnetSelectorTerms=[{"tags": {"no": "such"}}])
    control_plane.apply(*(node_class | {"apiVersion": f"{group}/v1"} for node_class in (good, bad)))
    installed, log = apply_chart(control_plane, NAMED | {mode: True}, mode.lower(), mode.lower()), tmp_path / "log"
    # Each comes only after every kind has been listed. The canary's also needs the Lease, the DNS Service and a status.
    sign = "RunInstances" if mode == "canary" else "DescribeSubnets"
    with log.open("w") as output:
        process = subprocess.Popen(installed.command, env=os.environ | installed.environment, stdout=output)
    try:
        deadline = time.monotonic() + 120
        while not account.made(sign):
            assert (process.poll(), time.monotonic() < deadline) == (None, True), log.read_text()
            time.sleep(0.1)
        if mode == "canary":
            classes = f"ec2nodeclasses.{group}"
            control_plane.kubectl("wait", "--for=condition=Ready", f"{classes}/default")
            control_plane.kubectl("wait", "--for=condition=SubnetsReady=False", f"{classes}/bad")
            status = json.loads(control_plane.kubectl("get", f"{classes}/default", "-o=jsonpath={.status}"))
            assert [found["state"] for found in status["capacityReservations"]] == ["active", "expiring"]
            control_plane.kubectl("delete", classes, "--all", "--timeout=60s")
            assert account.made("DeleteInstanceProfile")
    finally:
        process.terminate()
        process.wait()
    assert "forbidden" not in log.read_text().lower()
