"""What a simulation reports for each workload, and of its nodes' lifetimes."""

import pytest

from nodesmith.api import keys
from nodesmith.sim.outcome import DETACHED_MESSAGE
from tests.support import manifests as m
from tests.support.sim.simulating import keeping_pool, moments, run, scenario

SLOW = {f"{keys.OWN_PREFIX}start-time": "40s"}


def by_name(outcome):
    return {one.workload: one for one in outcome.harm.workloads}


def node(**pods):
    return {"nodePool": "default", "instanceType": "s8", "zone": "za", "capacityType": "spot", "pods": pods}


def test_a_move_is_counted_for_its_workload_and_daemons_apart(tmp_path):
    nodes = [node(**{"statefulset/db": 1}) | {"capacityType": "on-demand"}]
    pool = m.pool("default", m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND))
    outcome = run(
        tmp_path, pool, m.stateful_set("db", 1, annotations=SLOW), m.daemon_set("agent"), scenario(nodes=nodes)
    )
    (db,), (agent,) = outcome.harm.workloads, outcome.harm.daemon_sets
    assert (db.workload, db.moves, db.lost_pods, db.seconds_starting) == ("statefulset/default/db", 1, 0, 0)
    assert 40 <= db.seconds_down < 45
    assert (agent.workload, agent.moves, agent.seconds_down) == ("daemonset/default/agent", 1, None)
    assert (outcome.harm.moves, outcome.harm.daemon_set_evictions, outcome.evictions) == (1, 1, 2)
    (gone,) = moments(outcome, "terminate")
    lifetimes = outcome.node_lifetimes
    assert lifetimes.shortest == lifetimes.longest == pytest.approx(3600 + gone.second, abs=1)
    assert [one.removed for one in lifetimes.nodes] == [True, False]


def test_starts_rollouts_and_scaling_to_zero_are_no_harm(tmp_path):
    steps = scenario(
        {"at": "3m", "rollout": {"target": "deployment/web"}},
        {"at": "6m", "every": "5m", "scale": {"target": "deployment/web", "replicas": [0, 2]}},
    )
    outcome = run(tmp_path, keeping_pool(), m.deployment("web", 2, annotations=SLOW), steps, span="15m")
    (web,) = outcome.harm.workloads
    assert (outcome.harm.harmed, web.workload) == ([], "deployment/default/web")
    assert 2 * 40 < web.seconds_starting < 2 * 40 + 45


def test_a_workload_that_never_starts_is_down_throughout(tmp_path):
    steps = scenario({"refusePods": {"target": "deployment/refused"}})
    outcome = run(tmp_path, keeping_pool(), m.deployment("huge", 2, "99"), m.deployment("refused", 1), steps)
    assert [(one.seconds_down, one.long_waits) for one in outcome.harm.workloads] == [(1200, 2), (1200, 0)]


def test_failed_jobs_come_first_and_count_for_their_cronjob(tmp_path):
    owner = {"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": "u", "controller": True}
    jobs = [m.job("nightly-1", backoffLimit=0), m.job("nightly-2", run_time="1m")]
    for job in jobs:
        job["metadata"]["ownerReferences"] = [owner]
    steps = scenario({"at": "5m", "interrupt": {}})
    once = m.pod("once", restartPolicy="Never")
    outcome = run(tmp_path, keeping_pool(capacity_type=keys.SPOT), m.deployment("api", 1), once, *jobs, steps)
    nightly, lone, api = outcome.harm.workloads
    assert (nightly.workload, nightly.failed_jobs, nightly.completed_jobs) == ("cronjob/default/nightly", 1, 1)
    assert [(job.name, job.reason) for job in nightly.failures] == [("default/nightly-1", "BackoffLimitExceeded")]
    assert (lone.workload, lone.failures[0].reason, lone.seconds_down) == ("pod/default/once", "PodLost", None)
    assert (api.moves + api.lost_pods, outcome.harm.failed_jobs) == (1, 2)


def test_a_pod_on_a_dead_node_is_lost_and_not_moved(tmp_path):
    steps = scenario({"at": "2m", "unhealthy": {"status": "Unknown"}})
    (web,) = run(tmp_path, keeping_pool(), m.deployment("web", 1), steps).harm.workloads
    assert (web.moves, web.lost_pods) == (0, 1)
    assert web.seconds_down > 300  # its toleration of the taint


def alone_on_a_large_node(folder, workload, *others, steps=(), span="6m", **settings):
    """Its move begins at once, and a successor needs 40 seconds."""
    pool = m.pool("default", m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND), settings=m.EVERY_SAVING | settings)
    nodes = [node(**{f"{workload['kind'].lower()}/web": 1}) | {"capacityType": "on-demand"}]
    outcome = run(folder, pool, workload, *others, scenario(*steps, nodes=nodes), span=span)
    assert outcome.violations == []
    return outcome, *outcome.harm.workloads


def detachings(outcome):
    return [moment.second for moment in moments(outcome, "evict") if moment.message == DETACHED_MESSAGE]


def put_back(outcome):
    return [moment for moment in moments(outcome, "step") if "back in its ReplicaSet" in moment.message]


@pytest.fixture(scope="module")
def while_detached(tmp_path_factory):
    """A time at which the pod of `alone_on_a_large_node` is detached."""
    outcome, _ = alone_on_a_large_node(tmp_path_factory.mktemp("run"), m.deployment("web", 1, annotations=SLOW))
    return f"{detachings(outcome)[0] + 10:.0f}s"


def scale(replicas):
    return {"scale": {"target": "deployment/web", "replicas": replicas}}


@pytest.mark.parametrize(
    ("others", "step", "is_put_back", "pods"),
    [
        ([], None, False, 1),
        ([], {"pause": {}}, True, 1),
        ([], {"rollout": {"target": "deployment/web"}}, True, 1),
        ([m.hpa("web", 1, 3)], scale(9), False, 3),
        ([m.hpa("web", 1, 3)], {"patch": {"target": "hpa/web", "merge": {"spec": {"minReplicas": 2}}}}, False, 2),
        ([m.scaled_object("web")], scale(0), True, 0),
    ],
)
def test_a_detached_pod_is_one_move_and_serves_on(tmp_path, while_detached, others, step, is_put_back, pods):
    steps = [{"at": while_detached} | step] if step else []
    outcome, web = alone_on_a_large_node(tmp_path, m.deployment("web", 1, annotations=SLOW), *others, steps=steps)
    assert (web.workload, web.lost_pods, web.seconds_down) == ("deployment/default/web", 0, 0)
    assert web.moves == len(moments(outcome, "evict")) >= len(detachings(outcome)) > 0
    assert (bool(put_back(outcome)), sum(one.pods for one in outcome.nodes)) == (is_put_back, pods)


def test_a_pod_that_was_put_back_is_moved_a_second_time(tmp_path, while_detached):
    steps = [{"at": while_detached, "pause": {}}, {"at": "4m", "resume": {}}]
    outcome, web = alone_on_a_large_node(tmp_path, m.deployment("web", 1, annotations=SLOW), steps=steps, span="20m")
    assert (web.moves, len(detachings(outcome)), len(put_back(outcome))) == (2, 2, 1)


@pytest.mark.parametrize("kind", ["Rollout", "CloneSet"])
def test_a_stand_in_goes_down_as_its_original_would(tmp_path, kind):
    outcome, web = alone_on_a_large_node(tmp_path, m.rollout("web", 1, annotations=SLOW) | {"kind": kind})
    assert (web.workload, web.moves, detachings(outcome)) == (f"{kind.lower()}/default/web", 1, [])
    assert 40 <= web.seconds_down < 45
