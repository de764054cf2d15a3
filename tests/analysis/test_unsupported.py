"""What the commands that only look say of a field that cannot be applied."""

import json
import sys

import pytest

from nodesmith.api.unstructured import merged
from nodesmith.cli.main import main
from nodesmith.files.errors import InputError
from tests.support import manifests as m
from tests.support.aws.ec2_classes import ec2_class
from tests.support.inputs.sources import as_written, only, saved, small_dump
from tests.support.sim import simulating

ROCKET = {
    "amiSelectorTerms": [{"alias": "bottlerocket@latest"}],
    "userData": "[settings.kubernetes]\nmemory-manager-reserved-memory = 'pw9'",
}
EDITS = {
    "spec.kubelet.cpuManagerPolicy": ("EC2NodeClass", {"kubelet": {"cpuManagerPolicy": "pw9"}}),
    "spec.kubelet.maxPods": ("EC2NodeClass", {"kubelet": {"maxPods": "pw9 * 2"}}),
    "spec.userData[settings.kubernetes.memory-manager-reserved-memory]": ("EC2NodeClass", ROCKET),
    "spec.template.spec.novel": ("NodePool", {"template": {"spec": {"novel": "pw9"}}}),
}
WAITING = m.pod("waiting", "15")


@pytest.fixture
def nodesmith(monkeypatch, capfd):
    def call(*args):
        monkeypatch.setattr(sys, "argv", ["nodesmith", *map(str, args)])
        with pytest.raises(SystemExit):
            main()
        return capfd.readouterr()

    return call


def dump_with(path, **more):
    kind, spec = EDITS[path]
    return [merged(obj, {"spec": spec, **more}) if obj["kind"] == kind else obj for obj in small_dump()]


@pytest.mark.parametrize("path", EDITS)
def test_plan_reports_it_first_from_a_dump_and_its_snapshots(nodesmith, tmp_path, path):
    files = [saved(tmp_path, *dump_with(path), WAITING)]
    for flags in ([], ["--anonymize"]):
        files.append(tmp_path / f"snapshot{len(files)}.json")
        files[-1].write_text(snapshot := nodesmith("snapshot", "-f", files[-2], *flags).out)
        assert "pw9" not in snapshot
    for file in files:
        out, err = nodesmith("plan", "-f", file, "-o", "json")
        plan = json.loads(out)
        assert next(iter(plan)) == "unsupported"
        ((why,), (pod,)) = plan["unsupported"], plan["unschedulable"]
        assert why["code"] == pod["reasons"][0]["code"] == "UnsupportedField"
        assert all(path in text for text in (why["message"], pod["reasons"][0]["message"], err.splitlines()[0]))
        assert (plan["launches"], plan["moves"], plan["later"], plan["drift"]) == ([], [], [], [])
        assert [len(b["nodes"]) for b in plan["blockers"] if b["reason"] == why] == [3]
        assert "ignored" not in err
        findings = nodesmith("lint", "-f", file, "-o", "json").out
        assert f'"field": "{path}"' in findings


def test_the_text_and_the_page_open_with_it(nodesmith, tmp_path):
    dump = saved(tmp_path, *dump_with(path := "spec.kubelet.maxPods"))
    title, _, message, *_ = nodesmith("plan", "-f", dump).out.splitlines()
    assert title.startswith("Do not take over yet")
    assert path in message
    header = nodesmith("plan", "-f", dump, "-o", "html").out.partition("<h1>")[2].partition("<dl")[0]
    assert header.startswith("Do not take over yet")
    assert path in header


@pytest.mark.parametrize("path", ["spec.kubelet.maxPods", "spec.template.spec.novel"])
def test_explain_names_it_for_the_pod_the_pool_and_the_node(nodesmith, tmp_path, path):
    dump = saved(tmp_path, *dump_with(path), WAITING)
    for subject in ("pod/waiting", "nodepool/general", f"node/{only('Node', small_dump())[0]['metadata']['name']}"):
        assert path in nodesmith("explain", subject, "-f", dump).out, subject


def test_a_later_file_can_add_the_field_or_take_it_away(nodesmith, tmp_path):
    def plan(*files):
        return json.loads(nodesmith("plan", *(f"-f={file}" for file in files), "-o", "json").out)

    refused = {"conditions": [{"type": "Ready", "status": "False"}]}
    bad, good = dump_with("spec.kubelet.maxPods", status=refused), small_dump()
    bad_edit, good_edit = (saved(tmp_path, as_written(*only("EC2NodeClass", dump))) for dump in (bad, good))
    added = plan(saved(tmp_path, *good, WAITING), bad_edit)
    assert (len(added["unsupported"]), added["launches"], added["drift"]) == (1, [], [])
    removed = plan(saved(tmp_path, *bad, WAITING), good_edit)
    assert (removed["unsupported"], removed["unschedulable"], len(removed["launches"])) == ([], [], 1)


def test_a_slip_in_a_manifest_is_placed(nodesmith, tmp_path):
    err = nodesmith("plan", "-f", saved(tmp_path, m.pool(template={"taint": []}), WAITING)).err
    assert "did you mean taints?" in err
    assert "ignored" not in err


def test_another_providers_pool_is_not_reported(nodesmith, tmp_path):
    ref = {"group": "eks.amazonaws.com", "kind": "NodeClass", "name": "default"}
    theirs = merged(m.pool("auto", template={"nodeClassRef": ref, "novel": 1}), {"metadata": {"uid": "1"}})
    assert (
        json.loads(nodesmith("plan", "-f", saved(tmp_path, *small_dump(), theirs), "-ojson").out)["unsupported"] == []
    )


def test_simulate_warns_and_launches_nothing(nodesmith, tmp_path):
    ref = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
    pools = m.pool(template={"nodeClassRef": ref}), m.pool("fixed", template={"nodeClassRef": ref}, replicas=1)
    file = saved(tmp_path, ec2_class(kubelet={"cpuManagerPolicy": "static"}), *pools, m.deployment("web", 1))
    catalogue = "--instance-types-file-path", simulating.write_small_catalogue(tmp_path)
    out, err = nodesmith("simulate", "-f", file, "-ojson", "--feature-gates=StaticCapacity=true", *catalogue)
    outcome = json.loads(out)
    assert (outcome["nodes"], outcome["violations"]) == ([], [])
    assert "spec.kubelet.cpuManagerPolicy" in err.splitlines()[0]


def test_a_scenarios_patch_may_not_bring_one_unnoticed(tmp_path):
    step = {"at": "1m", "patch": {"target": "nodepool/default", "merge": {"spec": {"weight": "heavy"}}}}
    with pytest.raises(InputError, match=r"spec\.weight"):
        simulating.run(tmp_path, m.pool(), simulating.scenario(step))
