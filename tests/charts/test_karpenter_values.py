"""Values and rights that users of Karpenter's chart bring with them."""

import json
import shutil

import pytest
import yaml

from nodesmith.sandbox.programs import KubectlError
from tests.support.processes.chart import CHART, apply_chart, container_of, environment_of, helm, only, rendered
from tests.support.processes.sandbox import eventually

pytestmark = pytest.mark.control_plane(controllers=["clusterrole-aggregation"])

NAMED = {"settings": {"clusterName": "shop"}}


@pytest.mark.parametrize(
    "resources",
    [
        {"limits": {"cpu": "500m", "memory": "512Mi"}},
        {"requests": {"memory": "512Mi"}, "limits": {"cpu": 0.5}},
        {"requests": {"cpu": "100m"}},
    ],
)
def test_resources_are_taken_as_they_are_given(resources, control_plane, tmp_path):
    manifests = rendered(NAMED | {"controller": {"resources": resources}}, tmp_path)
    control_plane.kubectl("create", "--dry-run=server", "-f=-", stdin=json.dumps(only(manifests, "Deployment")))
    assert container_of(manifests)["resources"] == resources


@pytest.mark.parametrize("controller", [{}, {"resources": {}}, {"resources": None}])
def test_with_no_resources_the_pod_still_has_requests(controller, tmp_path):
    manifests = rendered(NAMED | {"controller": controller}, tmp_path)
    assert container_of(manifests)["resources"] == {"requests": {"cpu": "1", "memory": "1Gi"}}


def test_an_umbrella_charts_templates_are_expanded(tmp_path):
    shutil.copytree(CHART, tmp_path / "platform" / "charts" / "nodesmith")
    (tmp_path / "platform" / "Chart.yaml").write_text("{apiVersion: v2, name: platform, version: 1.0.0}")
    settings = {
        "clusterName": "{{ .Values.global.name }}",
        "interruptionQueue": "{{ .Release.Name }}-{{ .Values.global.name }}",
        "clusterEndpoint": "{{ .Values.global.missing }}",
        "clusterCABundle": None,
        "batchMaxDuration": "{{ .Values.global.count }}s",
        "reservedENIs": "{{ .Values.global.count }}",
        "isolatedVPC": "{{ .Values.global.private }}",
    }
    values = {"global": {"name": "shop", "count": 2, "private": True}, "nodesmith": {"settings": settings}}
    text = helm("template", "eu", tmp_path / "platform", values=values, home=tmp_path)
    found = environment_of(filter(None, yaml.safe_load_all(text)))
    names = ("CLUSTER_NAME", "INTERRUPTION_QUEUE", "BATCH_MAX_DURATION", "RESERVED_ENIS", "ISOLATED_VPC")
    assert [found[name] for name in names] == ["shop", "eu-shop", "2s", "2", "true"]
    assert not found.keys() & {"CLUSTER_ENDPOINT", "CLUSTER_CA_BUNDLE"}


def test_values_that_were_set_as_text_mean_the_same(tmp_path):
    def values(on, off, one):
        gates = {"nodeOverlay": on, "capacityBuffer": off}
        return {"replicas": one, "settings": {"clusterName": "shop", "isolatedVPC": on, "featureGates": gates}}

    assert rendered(values("true", "false", "1"), tmp_path) == rendered(values(True, False, 1), tmp_path)


def test_the_values_of_older_charts_change_nothing(tmp_path):
    old = {"webhook": {"enabled": False}, "postInstallHook": {"image": {"tag": "1.30"}}, "logConfig": {"enabled": True}}
    assert rendered(NAMED | old, tmp_path) == rendered(NAMED, tmp_path)


def test_a_service_monitor_is_left_out_of_a_cluster_that_has_no_such_kind(control_plane):
    flags = [f"--kubeconfig={control_plane.kubeconfig}", "--dry-run=server"]
    values = NAMED | {"serviceMonitor": {"enabled": True}}
    said = helm("install", "watched", CHART, *flags, values=values, home=control_plane.directory)
    assert ("kind: ServiceMonitor" in said, "No ServiceMonitor was made" in said) == (False, True)


def test_an_admin_may_manage_pools_claims_and_classes(control_plane):
    def may(verb, resource):
        try:
            return control_plane.kubectl("auth", "can-i", verb, resource, "--as=ann").strip() == "yes"
        except KubectlError:
            return False

    control_plane.kubectl("create", "clusterrolebinding", "ann", "--clusterrole=admin", "--user=ann")
    assert not may("list", "nodepools")
    apply_chart(control_plane, NAMED)
    eventually(lambda: may("list", "nodepools"), seconds=30)
    assert (may("delete", "nodeclaims"), may("patch", "ec2nodeclasses"), may("delete", "nodes")) == (True, True, False)
