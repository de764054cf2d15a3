"""Input that asks for too many pods or nodes is refused before any is made."""

import pytest

from nodesmith.files.errors import InputError
from nodesmith.sim import setup
from tests.support import manifests as m
from tests.support.sim.simulating import run, scenario

WEB = m.deployment("web", 1)


def job(**spec):
    template = m.pod_template("batch", restartPolicy="Never")
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "batch"},
        "spec": {"template": template, **spec},
    }


def patch(target, **spec):
    return scenario({"at": "1m", "patch": {"target": target, "merge": {"spec": spec}}})


@pytest.fixture(autouse=True)
def _small_limits(monkeypatch):
    monkeypatch.setattr(setup, "MOST_PODS", 20)
    monkeypatch.setattr(setup, "MOST_NODES", 5)


@pytest.mark.parametrize(
    ("objects", "place"),
    [
        ([m.deployment("web", 21)], "Deployment web: spec.replicas"),
        ([m.deployment("web", 11), m.stateful_set("db", 10)], "StatefulSet db: spec.replicas"),
        ([m.workload("ReplicaSet", "set", "1m", {"replicas": 21})], "ReplicaSet set: spec.replicas"),
        ([job(parallelism=21)], "Job batch: spec.parallelism"),
        ([m.pool("fixed", replicas=6)], "NodePool fixed: spec.replicas"),
        ([scenario({"apply": {"objects": [m.deployment("web", 21)]}})], "Deployment web: spec.replicas"),
        ([WEB, patch("deployment/web", replicas=21)], r"steps\[0\].patch: spec.replicas"),
        ([job(parallelism=21, suspend=True), patch("job/batch", suspend=False)], "patch: spec.parallelism"),
        (
            [WEB, scenario({"every": "1m", "scale": {"target": "deployment/web", "replicas": [2, 21]}})],
            "scale: spec.rep",
        ),
        ([scenario(nodes=[{"nodePool": "default", "instanceType": "s2", "count": 3}] * 2)], r"nodes\[1\].count"),
        ([scenario({"replay": {"file": "trace.csv"}})], "replay.file"),
    ],
)
def test_the_refusal_names_the_file_object_and_field(tmp_path, objects, place):
    (tmp_path / "trace.csv").write_text("start,cpu,memory\n" + "0,1,1Gi\n" * 21)
    with pytest.raises(InputError, match=rf"in.yaml:\d+: .*{place}.*: that makes (21 pods|6 nodes) in all"):
        run(tmp_path, m.pool(), *objects)


def test_only_what_would_exist_at_one_time_counts(tmp_path):
    story = scenario({"at": "2m", "rollout": {"target": "deployment/web"}})
    fixed = m.pool("fixed", replicas=1000, limits={"nodes": "1"})
    outcome = run(tmp_path, m.pool(), fixed, m.deployment("web", 18), job(parallelism=1000, completions=2), story)
    assert sum(node.pods for node in outcome.nodes) >= 18
