"""Which pods an eviction would lose."""

from datetime import UTC, datetime, timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.core.workloads import INDEX_FAILURES
from nodesmith.api.kinds import JOB, NODE_CLAIM, POD
from nodesmith.planning.rules.lost_work import drift_waits_until, losses
from tests.support import manifests as m

NOON = datetime(2026, 1, 6, 12, tzinfo=UTC)
SAFE = {keys.SAFE_TO_EVICT: "true"}


def pod(owner=("batch/v1", "Job"), restart="Never", name="a", **options):
    made = m.pod(name, restartPolicy=restart, **options)
    if owner:
        made["metadata"]["ownerReferences"] = [
            {"apiVersion": owner[0], "kind": owner[1], "name": "j", "controller": True}
        ]
    return m.typed(POD, made)


def on_disruption(action):
    return {"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}


def on_exit(action, operator, *codes):
    return {"action": action, "onExitCodes": {"operator": operator, "values": list(codes)}}


def policy(*rules):
    return {"podFailurePolicy": {"rules": list(rules)}}


def codes(pods, job=None, going=None):
    return [why.code for _, why in losses(pods, {"default/j": job}.get, going)]


@pytest.mark.parametrize(
    ("made", "expected"),
    [
        (pod(None, "Always"), ["BarePod"]),
        (pod(None, annotations=SAFE), []),
        (pod(None, annotations={keys.SAFE_TO_EVICT: "false"}), ["BarePod"]),
        (pod(("argoproj.io/v1alpha1", "Workflow")), ["WorkWouldBeLost"]),
        (pod(("argoproj.io/v1alpha1", "Workflow"), annotations=SAFE), []),
        (pod(("batch.volcano.sh/v1alpha1", "Job")), ["WorkWouldBeLost"]),
        (pod(("kubeflow.org/v1", "PyTorchJob"), "OnFailure"), []),
        (pod(("apps/v1", "ReplicaSet"), "Always"), []),
        (pod(), ["WorkWouldBeLost"]),  # its Job cannot be read
        (pod(restart="OnFailure"), ["WorkWouldBeLost"]),
    ],
)
def test_a_pod_is_lost_if_nothing_is_known_to_bring_it_back(made, expected):
    assert codes([made]) == expected


@pytest.mark.parametrize(
    ("spec", "status", "pods", "going", "lost"),
    [
        ({}, {}, 6, 0, False),
        ({}, {}, 7, 0, True),
        ({}, {}, 3, 4, True),
        ({}, {"failed": 4, "uncountedTerminatedPods": {"failed": ["x"]}}, 1, 0, False),
        ({}, {"failed": 4, "uncountedTerminatedPods": {"failed": ["x"]}}, 2, 0, True),
        ({"backoffLimit": 0}, {}, 1, 0, True),
        ({"backoffLimit": 0, **policy(on_disruption("Ignore"))}, {}, 9, 0, False),
        ({"backoffLimit": 0, **policy(on_exit("FailJob", "In", 42), on_disruption("Ignore"))}, {}, 1, 0, False),
        ({"backoffLimit": 0, **policy(on_exit("Ignore", "In", 143))}, {}, 1, 0, True),
        (policy(on_exit("FailJob", "NotIn", 42), on_disruption("Ignore")), {}, 1, 0, True),
        (policy(on_disruption("FailJob")), {}, 1, 0, True),
        (policy(on_disruption("Count")), {}, 1, 0, False),
        ({"backoffLimitPerIndex": 2}, {}, 9, 0, False),
        ({"backoffLimitPerIndex": 1}, {}, 1, 0, True),
        ({"activeDeadlineSeconds": 3600}, {}, 1, 0, True),
        ({"activeDeadlineSeconds": 3600, **policy(on_disruption("Ignore"))}, {}, 1, 0, True),
        ({"completions": None}, {}, 1, 0, False),
        ({"completions": None, **policy(on_disruption("Ignore"))}, {"succeeded": 1}, 1, 0, True),
    ],
)
def test_a_job_affords_the_failures_that_it_has_left(spec, status, pods, going, lost):
    job = m.typed(JOB, m.job("j", 9, **spec) | {"status": status})
    own = [pod(name=f"p{number}", annotations={INDEX_FAILURES: "1"}) for number in range(pods)]
    assert codes(own, job, {"default/j": going}) == ["WorkWouldBeLost"] * pods * lost


@pytest.mark.parametrize(
    ("period", "made", "hours_drifted", "hours_left"),
    [
        (None, pod(), 1, 23),
        (None, pod(), 24, None),
        ("3h", pod(), 1, 2),
        ("48h", pod(), 1, 23),
        ("3h", pod(annotations={keys.DO_NOT_DISRUPT: "true"}), 1, None),
        (None, pod(None, "Always"), 1, None),
    ],
)
def test_drift_waits_only_for_work_that_will_end(period, made, hours_drifted, hours_left):
    since = (NOON - timedelta(hours=hours_drifted)).isoformat()
    status = {"conditions": [{"type": "Drifted", "status": "True", "lastTransitionTime": since}]}
    claim = m.typed(
        NODE_CLAIM, {"spec": {"nodeClassRef": m.CLASS_REF, "terminationGracePeriod": period}, "status": status}
    )
    assert drift_waits_until(claim, made, NOON) == (hours_left and NOON + timedelta(hours=hours_left))
