"""A Deployment's pods say whether it is rolling out, and for how long that keeps their nodes."""

from datetime import timedelta

import pytest

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.plan.planner import make_plan
from nodesmith.api.core.pods import workload_of
from nodesmith.planning.policy import Policy
from nodesmith.planning.rules.rollouts import rollout_under_way
from tests.analysis.snapshot.test_pod_rules import versions
from tests.support import manifests as m
from tests.support.cluster import model

HASH, ARGO, DAY = "pod-template-hash", "rollouts-pod-template-hash", 1440


def pod(revision, created, ready=None, *, app="web", label=HASH, phase="Running"):
    """A pod that was created, and became Ready, so many minutes ago."""
    made = model.owned(m.pod(f"{app}-{revision}-{created}", "1", app=app), "ReplicaSet", f"{app}-{revision}")
    made = model.with_metadata(made, labels={label: revision}, creationTimestamp=model.stamp(-60 * created))
    since = (
        [] if ready is None else [{"type": "Ready", "status": "True", "lastTransitionTime": model.stamp(-60 * ready)}]
    )
    return made | {"status": {"phase": phase, "conditions": since}}


OLD = pod("a", 9 * DAY, 9 * DAY)


def minutes_left(cluster):
    index = cluster.pods.replica_sets
    found = (rollout_under_way(index, deployment, cluster.now) for deployment in index.mixed)
    return [(rollout.until - cluster.now) / timedelta(minutes=1) for rollout in found if rollout]


@pytest.mark.parametrize(
    ("manifest", "key"),
    [
        (pod("a", 1, app="my-web"), "deployment/default/my-web"),
        (pod("a", 1, label=ARGO), "rollout/default/web"),
        (pod("a", 1, label="version"), "replicaset/default/web-a"),
        (model.with_metadata(pod("a", 1), labels={HASH: "b"}), "replicaset/default/web-a"),
        (pod("123456789", 1, app="x" * 243), f"deployment/default/{'x' * 242}"),
        (pod("1234567890", 1, app="x" * 242), f"deployment/default/{'x' * 242}"),
        (model.owned(m.pod("db-0"), "StatefulSet", "db"), "statefulset/default/db"),
        (m.pod("bare"), "pod/default/bare"),
    ],
)
def test_the_workload_of_a_pod(manifest, key):
    (state,) = model.build(manifest).pods.all.values()
    assert workload_of(state.pod) == key


CASES = {
    "a scale-up": ([OLD, pod("a", 1)], []),
    "another Deployment": ([OLD, pod("b", 1, app="shop")], []),
    "just begun": ([OLD, pod("b", 1, phase="Pending")], [9]),
    "Argo": ([pod("a", DAY, label=ARGO), pod("b", 1, label=ARGO)], [9]),
    "the last old pod is stopping": ([model.deleting(OLD, 20), pod("b", 3, 2)], [12]),
    "the last old pod has failed": ([pod("a", DAY, phase="Failed"), pod("b", 3, 2)], []),
    "long and healthy": ([OLD, pod("b", 180, 179), pod("b", 4)], [10]),
    "slow to start": ([OLD, pod("b", 12, 3)], [8]),
    "undone": ([OLD, pod("b", 60, 59), pod("a", 2)], [10]),
    "a bad image": ([OLD, pod("b", 10)], []),
    "a bad image, scaled up": ([OLD, pod("b", 30), pod("b", 1), pod("a", 2, 1)], []),
    "a bad image, mended": ([OLD, pod("b", 30), pod("c", 1)], [9]),
    "paused": ([OLD, pod("b", 15, 14)], []),
    "paused and scaled up, near the bound": ([OLD, pod("b", 238, 237), pod("b", 1, 1)], [2]),
    "paused for days and scaled up": ([OLD, pod("b", 2 * DAY, 2 * DAY), pod("b", 1, 1)], []),
    "overlapping for days": ([OLD, pod("b", DAY, DAY), pod("c", 1, 1)], []),
}


@pytest.mark.parametrize("case", CASES)
def test_how_long_a_rollout_holds(case):
    pods, left = CASES[case]
    assert minutes_left(model.build(pods)) == left


def test_the_model_follows_changes_that_leave_a_pod_in_its_class():
    cluster = model.build(OLD, pod("b", 5))
    assert minutes_left(cluster) == minutes_left(cluster.copy()) == [5]
    model.apply(cluster, pod("b", 5, 1))
    assert minutes_left(cluster) == [10]
    model.apply(cluster, model.with_metadata(OLD, labels={}))
    assert minutes_left(cluster) == []


def test_a_snapshot_keeps_the_rollout_under_other_names_too(tmp_path):
    pods = [pod("acme1", DAY, app="acme"), pod("acme2", 5, 2, app="acme"), pod("acme3", 1, app="acme-shop")]
    for cluster in versions(tmp_path, pods):
        model.apply(cluster, now=model.NOW)
        assert minutes_left(cluster) == [10]


def mid_rollout():
    return model.build(model.ready_node("a", "s16", pods=[OLD, pod("b", 1)]), model.ready_node("empty"))


def test_explain_names_the_deployment_and_the_end():
    cluster = mid_rollout()
    (item,) = (item for item in make_explanation(cluster, Policy()).items if item.name == "a")
    (why,) = (why for why in item.reasons if why.code == "RollingOut")
    assert (why.object, why.until) == ("deployment/default/web", cluster.now + timedelta(minutes=9))


def test_a_plan_takes_the_node_later_and_an_empty_one_now():
    cluster = mid_rollout()
    plan = make_plan(cluster, Policy())
    assert [move.remove for move in plan.moves] == [["empty"]]
    assert [move.remove for later in plan.later for move in later.moves] == [["a"]]
    assert (plan.blockers, plan.complete, minutes_left(cluster)) == ([], True, [9])
