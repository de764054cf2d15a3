"""The Jobs of dumps and snapshots: they say what a pod's loss would mean, and add no pods."""

import json

import pytest
import structlog

from nodesmith.api import keys, kinds
from nodesmith.api.core.workloads import INDEX_FAILURES
from nodesmith.api.unstructured import merged
from nodesmith.inputs import load
from nodesmith.kube.decoding import ObjectDecoder
from nodesmith.planning.rules.lost_work import job_key, losses
from nodesmith.sim.run import simulate
from tests.analysis.snapshot.test_snapshot import snapshot
from tests.support import manifests as m
from tests.support.inputs.sources import as_written, loaded, saved, told

NODE = {
    "apiVersion": "v1",
    "kind": "Node",
    "metadata": {"name": "n"},
    "status": {"allocatable": {"cpu": "8", "memory": "8Gi", "pods": "20"}},
}
POLICY = {
    "rules": [
        {"action": "FailJob", "onExitCodes": {"containerName": "acme", "operator": "In", "values": [42]}},
        {"action": "FailJob", "onPodConditions": [{"type": "acme.example/Broken"}]},
        {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
    ]
}


def job(name, status, **spec):
    template = m.pod_template("acme", restartPolicy="Never", annotations={keys.OWN_PREFIX + "note": "SECRET"})
    template["spec"]["containers"][0]["env"] = [{"name": "SECRET", "value": "SECRET"}]
    meta = {"name": name, "namespace": "default", "uid": f"uid-{name}", "annotations": {"note": "SECRET"}}
    body = {"metadata": meta, "spec": {"template": template, **spec}, "status": status}
    return {"apiVersion": "batch/v1", "kind": "Job", **body}


def pod_of(name, **annotations):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": f"uid-{name}", "controller": True}
    pod = m.pod(f"{name}-x", restartPolicy="Never", nodeName="n", annotations=annotations)
    return merged(pod, {"metadata": {"ownerReferences": [owner]}})


def ended(type_):
    return {"conditions": [{"type": type_, "status": "True", "reason": "SECRET", "message": "SECRET"}]}


IDLE = [
    job("acme-done", ended("Complete")),
    job("acme-failing", ended("FailureTarget")),
    job("acme-suspended", ended("Suspended"), suspend=True),
    job("acme-backing-off", {"failed": 3}),
]
RUNNING = {
    "acme-a-one-shot": (job("acme-a-one-shot", {"active": 1}, backoffLimit=0), {}, True),
    "acme-b-spent": (job("acme-b-spent", {"failed": 5, "uncountedTerminatedPods": {"failed": ["acme"]}}), {}, True),
    "acme-c-index": (job("acme-c-index", {"active": 1}, backoffLimitPerIndex=1), {INDEX_FAILURES: "1"}, True),
    "acme-d-ignoring": (job("acme-d-ignoring", {"active": 1}, backoffLimit=0, podFailurePolicy=POLICY), {}, False),
    "acme-e-safe": (job("acme-e-safe", {"active": 1}, backoffLimit=0), {keys.SAFE_TO_EVICT: "true"}, False),
    "acme-f-partly": (job("acme-f-partly", {"active": 1, "failed": 1}, parallelism=3), {}, False),
}
PODS = [pod_of(name, **annotations) for name, (_, annotations, _) in RUNNING.items()]
DUMP = [m.pool(), NODE, *IDLE, *(body for body, _, _ in RUNNING.values()), *PODS]


@pytest.fixture(params=["dump", "snapshot", "anonymous"])
def path(request, tmp_path):
    if request.param == "dump":
        return saved(tmp_path, *DUMP)
    path = snapshot(loaded(tmp_path, *DUMP), tmp_path, anonymize=request.param == "anonymous")
    assert "SECRET" not in path.read_text()
    assert request.param == "snapshot" or "acme" not in path.read_text()
    return path


def test_each_pod_is_judged_by_its_own_job_and_none_is_added(path):
    source = load([path])
    pods, jobs = source.all(kinds.POD), source.cluster.jobs
    assert [jobs[job_key(pod)].metadata.uid for pod in pods] == [pod.controller.uid for pod in pods]
    assert [any(losses([pod], jobs.get)) for pod in pods] == [lost for _, _, lost in RUNNING.values()]
    assert sum(found.pods_wanted == 0 for found in jobs.values()) == 3


def test_a_simulation_adds_no_pod_either(path):
    outcome = simulate([path])
    assert ([node.pods for node in outcome.nodes], outcome.waiting, outcome.violations) == ([len(PODS)], [], [])
    assert any("fewer pods than they want" in warning for warning in outcome.warnings)


def test_a_manifest_or_a_dump_without_pods_still_gives_pending_pods(tmp_path):
    resumed = merged(as_written(IDLE[2]), {"spec": {"suspend": False}})
    for objects in ([as_written(IDLE[3])], [IDLE[2], resumed], [job("a", {"active": 1})]):
        assert len(list(loaded(tmp_path, m.pool(), *objects).cluster.unbound)) == 1


def test_pods_without_their_jobs_give_a_warning(tmp_path):
    source = loaded(tmp_path, m.pool(), NODE, *PODS)
    assert told(source, "no Jobs, so every pod of a Job holds")
    assert told(source, "daemonsets,jobs,pods")


def test_the_controller_keeps_little_of_a_finished_job():
    decoded = ObjectDecoder(structlog.get_logger()).decode(kinds.JOB, json.dumps(IDLE[0]).encode())
    assert decoded.spec.template.spec.containers == ()
    assert (decoded.metadata.annotations, decoded.pods_wanted) == ({}, 0)
