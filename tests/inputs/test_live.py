"""Reading a real API server."""

import pytest
import yaml

from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.api import kinds
from nodesmith.api.kinds import DEPLOYMENT
from nodesmith.api.unstructured import merged
from nodesmith.files.errors import InputError
from nodesmith.inputs import load
from nodesmith.inputs.gates import add_gated_objects
from nodesmith.providers import bundled
from nodesmith.replay.templates import LIVE_KINDS, Owner, Templates
from tests.support import manifests as m
from tests.support.controllers.gates import ALL_GATES
from tests.support.inputs.sources import plan_of, told

pytestmark = pytest.mark.control_plane(crds=bundled.manifests(provider="kwok"))


@pytest.fixture(scope="module")
def plane(control_plane):
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "web", "namespace": "default"}}
    control_plane.apply(account, m.node_class(), m.pool(), m.pdb("web", maxUnavailable=1))
    control_plane.apply(*(m.pod(f"web-{n}", "3", app="web", serviceAccountName="web") for n in range(3)))
    control_plane.kubectl("wait", "--for=condition=PodScheduled=false", "pods", "--all")
    return control_plane


def as_user(plane, folder, name, *resources):
    plane.kubectl("create", "clusterrole", name, "--verb=list", f"--resource={','.join(resources)}")
    plane.kubectl("create", "clusterrolebinding", name, f"--clusterrole={name}", f"--user={name}")
    config = yaml.safe_load(plane.kubectl("config", "view", "--raw", "--flatten"))
    config["users"][0]["user"]["as"] = name
    (path := folder / "kubeconfig").write_text(yaml.safe_dump(config))
    return path


def test_live_a_dump_and_a_snapshot_agree(plane, tmp_path):
    live = load(kubeconfig=plane.kubeconfig)
    (snapshot := tmp_path / "snapshot.json").write_bytes(b"".join(snapshot_lines(live)))
    (dump := tmp_path / "dump.yaml").write_text(
        plane.kubectl("get", "-A", "-oyaml", "nodepools,kwoknodeclasses,pdb,pods")
    )
    launches = [plan_of(source)["launches"] for source in (live, load([snapshot]), load([dump]))]
    assert launches[0] == launches[1] == launches[2]
    assert sum(len(launch["pods"]) for launch in launches[0]) == 3
    assert live.warnings == load([snapshot]).warnings == []


def test_list_on_a_few_kinds_is_enough(plane, tmp_path):
    source = load(kubeconfig=as_user(plane, tmp_path, "viewer", "pods", "nodes", "nodepools.karpenter.sh"))
    assert (len(source.all(kinds.POD)), source.all(kinds.PDB)) == (3, [])
    assert told(source, "deployments, services, networkpolicies, resourcequotas")
    assert told(source, "poddisruptionbudgets, nodeclaims, so the cluster is read without them")
    assert told(source, "assumed: KWOKNodeClass default")


def test_without_pods_there_is_nothing_to_plan(plane, tmp_path):
    with pytest.raises(InputError, match=r"cannot list pods at https://.*forbidden"):
        load(kubeconfig=as_user(plane, tmp_path, "stranger", "nodes"))


def test_a_buffer_brings_only_its_own_workload_and_a_missing_crd_is_no_error(plane, tmp_path):
    idle = [merged(m.deployment(name, 4, "1"), {"spec": {"paused": True}}) for name in ("shape", "other")]
    plane.apply(*idle, m.buffer("spare", deployment="shape", percentage=50), m.overlay("o", price="1"))
    live = load(kubeconfig=plane.kubeconfig)
    (snapshot := tmp_path / "snapshot.json").write_bytes(b"".join(snapshot_lines(live)))
    for source in (live, load([snapshot])):
        assert (add_gated_objects(source.cluster, source.objects, ALL_GATES), source.warnings) == ([], [])
        assert [found.name for found in source.all(DEPLOYMENT) if found.spec.template.spec.containers] == ["shape"]
        assert (len(source.all(kinds.POD)), source.cluster.buffers.requests["default/spare"].places) == (3, 2)
        assert list(source.cluster.overlays.objects) == ["o"]
    plane.kubectl("delete", "crd", "nodeoverlays.karpenter.sh", "capacitybuffers.autoscaling.x-k8s.io")
    without = load(kubeconfig=plane.kubeconfig)
    assert (without.warnings, len(without.all(kinds.POD))) == ([], 3)
    assert [found.spec.paused for found in without.cluster.all(DEPLOYMENT)] == [True, True]


def test_jobs_are_read_and_add_no_pods(plane, tmp_path):
    spec = {
        "backoffLimit": 2,
        "managedBy": "example.com/absent",
        "template": m.pod_template("batch", restartPolicy="Never"),
    }
    plane.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "batch"}, "spec": spec})
    live = load(kubeconfig=plane.kubeconfig)
    (snapshot := tmp_path / "snapshot.json").write_bytes(b"".join(snapshot_lines(live)))
    for source in (live, load([snapshot])):
        assert (source.cluster.jobs["default/batch"].spec.backoff_limit, source.warnings) == (2, [])
        assert source.get(kinds.POD, "default/batch-0") is None


def test_a_replay_also_gets_the_workloads_that_have_no_pods_now(plane):
    spec = {"schedule": "@hourly", "suspend": True, "jobTemplate": {"spec": m.job("report", cpu="300m")["spec"]}}
    report = {"apiVersion": "batch/v1", "kind": "CronJob", "metadata": {"name": "report"}, "spec": spec}
    plane.apply(m.deployment("idle", 0, "700m"), report)
    templates = Templates(load(kubeconfig=plane.kubeconfig, also=LIVE_KINDS))
    specs = (
        templates.spec(Owner(kind, "default", name)) for kind, name in (("Deployment", "idle"), ("CronJob", "report"))
    )
    assert [spec.template.spec.containers[0].resources.requests["cpu"] for spec in specs] == ["700m", "300m"]
