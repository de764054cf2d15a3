import json

import pytest

from nodesmith.api import keys
from nodesmith.api.unstructured import merged
from tests.support import manifests as m
from tests.support.sim.simulating import keeping_pool, moments, run, scenario, types_of

BASE = (m.node_class(), keeping_pool())
WEB = "deployment/web"


def web(replicas=1):
    return m.deployment("web", replicas, "1500m")  # one fills an s2


def pods_of(outcome):
    return sum(node.pods for node in outcome.nodes)


def test_the_bill_counts_each_node_from_its_launch(tmp_path):
    outcome = run(tmp_path, *BASE, web(0), scenario({"at": "30m", "scale": {"target": WEB, "replicas": 1}}), span="1h")
    assert (outcome.cost.before, outcome.cost.after, outcome.cost.peak) == (0, 0.1, 0.1)
    assert outcome.cost.total == pytest.approx(0.05, abs=1e-4)
    assert (outcome.launches, outcome.violations, outcome.warnings) == (1, [], [])


@pytest.mark.parametrize(
    ("world", "seconds"),
    [
        ({}, 35),  # joins after 25 s, and the agent needs 10 more
        ({"nodeBoot": "2m", "startupTaints": "0s"}, 120),
        ({"startupTaints": "3m"}, 205),
        ({"startupTaints": "0s", "startupTaintsByKey": {"agent": "1m"}}, 85),
    ],
)
def test_a_pod_is_pending_for_as_long_as_its_node_takes(tmp_path, world, seconds):
    pool = keeping_pool(template={"startupTaints": [{"key": "agent", "effect": "NoSchedule"}]})
    outcome = run(tmp_path, m.node_class(), pool, web(), scenario(world=world))
    assert outcome.time_pending.pods == 1
    assert seconds < outcome.time_pending.longest < seconds + 3


def test_slow_starts_stops_and_terminations(tmp_path):
    slow = scenario(world={"podStart": "1h"})
    assert [w.message for w in run(tmp_path, *BASE, web(), slow).waiting] == ["it has a node, but has not started"]
    nodes = [{"name": "old", "nodePool": "default", "instanceType": "s2", "pods": {WEB: 1}}]
    world = {"podStop": "20s", "nodeTermination": "2m"}
    outcome = run(tmp_path, *BASE, web(), scenario({"delete": {"target": "node/old"}}, nodes=nodes, world=world))
    assert 140 < moments(outcome, "terminate")[0].second < 200


def test_a_node_smaller_than_advertised_is_followed_by_a_larger_one(tmp_path):
    outcome = run(tmp_path, *BASE, web(), scenario(world={"allocatable": {"s2": {"cpu": 1}}}))
    assert [moment.instance_type for moment in moments(outcome, "launch")] == ["s2", "s4"]


def test_apply_takes_a_file_beside_the_scenario_and_inline_objects(tmp_path):
    (tmp_path / "later.json").write_text(json.dumps(web()))
    steps = {"at": "2m", "apply": {"file": "later.json"}}, {"at": "9m", "apply": {"objects": [m.pod("big", "3")]}}
    outcome = run(tmp_path, *BASE, scenario(*steps))
    assert [(int(x.second // 60), x.instance_type) for x in moments(outcome, "launch")] == [(2, "s2"), (9, "s4")]


def test_a_patch_with_null_lifts_a_limit(tmp_path):
    lift = {"at": "5m", "patch": {"target": "nodepool/default", "merge": {"spec": {"limits": None}}}}
    outcome = run(tmp_path, m.node_class(), keeping_pool(limits={"cpu": "0"}), web(), scenario(lift))
    assert [int(moment.second // 60) for moment in moments(outcome, "launch")] == [5]


def test_a_repeating_scale_goes_round_its_list(tmp_path):
    step = {"at": "1m", "every": "4m", "times": 4, "scale": {"target": "deploy/default/web", "replicas": [2, 0, 3]}}
    outcome = run(tmp_path, *BASE, web(0), scenario(step), span="1h")
    assert [(x.second, x.message[-1]) for x in moments(outcome, "step")] == [
        (60, "2"),
        (300, "0"),
        (540, "3"),
        (780, "2"),
    ]
    assert pods_of(outcome) == 2


def test_a_rollout_buys_room_for_its_surge(tmp_path):
    outcome = run(tmp_path, *BASE, web(), scenario({"at": "5m", "rollout": {"target": WEB}}))
    assert (types_of(outcome), [node.pods for node in outcome.nodes]) == (["s2", "s2"], [0, 1])


def test_deleting_a_pool_takes_its_laid_out_nodes(tmp_path):
    nodes = [{"nodePool": "default", "instanceType": "s4", "count": 2, "pods": {WEB: 1}}]
    outcome = run(
        tmp_path, *BASE, web(2), scenario({"at": "1m", "delete": {"target": "nodepool/default"}}, nodes=nodes)
    )
    assert (outcome.deletions, outcome.evictions, len(outcome.pending_pods), outcome.cost.after) == (2, 2, 2, 0)


def test_an_interruption_takes_only_matching_spot_nodes(tmp_path):
    node = {"nodePool": "default", "instanceType": "s2", "pods": {WEB: 1}}
    places = ("spot", "za"), ("spot", "zb"), ("on-demand", "za")
    nodes = [node | {"name": f"{market}-{zone}", "capacityType": market, "zone": zone} for market, zone in places]
    pool = m.pool(after="Never")
    steps = scenario({"at": "1m", "interrupt": {"zone": "za", "count": 5}}, nodes=nodes)
    outcome = run(tmp_path, m.node_class(), pool, web(3), steps)
    assert [(x.node, x.message) for x in moments(outcome, "terminate")] == [("spot-za", "interrupted")]
    assert (outcome.launches, pods_of(outcome), outcome.violations) == (1, 3, [])


PROTECTED = m.deployment("web", 1, "1500m", annotations={keys.DO_NOT_DISRUPT: "true"})
OUTAGE = {"at": "50s", "restartController": {"down": "1m"}}


@pytest.mark.parametrize(
    ("workload", "market", "step", "others", "launched", "ended"),
    [
        (web(), "spot", {}, [], 60, 60),  # it is drained, and then of no more use
        (PROTECTED, "spot", {}, [], None, 180),
        (PROTECTED, "spot", {"notice": "30s"}, [], None, 90),
        (web(), "spot", {}, [OUTAGE], 110, 110),  # the notice waits for the controller
        (web(), "spot", {"notice": "0s"}, [], None, 60),
        (web(), "on-demand", {}, [], None, 60),
    ],
)
def test_a_spot_node_is_replaced_within_its_notice(tmp_path, workload, market, step, others, launched, ended):
    nodes = [{"name": "old", "nodePool": "default", "instanceType": "s2", "capacityType": market, "pods": {WEB: 1}}]
    story = scenario({"at": "1m", "interrupt": {"node": "old"} | step}, *others, nodes=nodes)
    outcome = run(tmp_path, m.node_class(), m.pool(after="Never"), workload, story)
    [launch], [end] = moments(outcome, "launch"), moments(outcome, "terminate")
    assert launched <= launch.second < launched + 5 if launched else launch.second > ended
    assert ended <= end.second < ended + 10
    assert (end.message, pods_of(outcome), outcome.violations) == ("interrupted", 1, [])


def test_the_pods_of_another_scheduler_get_nodes_unless_a_dump_shows_them_held_back(tmp_path):
    held = merged(m.pod("held", "3", schedulerName="queue"), {"metadata": {"uid": "held"}})
    outcome = run(tmp_path, *BASE, m.deployment("web", 1, "1", schedulerName="queue"), held)
    assert (types_of(outcome), outcome.pending_pods, outcome.violations) == (["s2"], ["default/held"], [])
    assert outcome.warnings[0].endswith("with no queues or gangs: queue")


def test_a_misspelt_field_is_named_whether_it_is_there_at_the_start_or_applied_later(tmp_path):
    later = scenario({"at": "1m", "apply": {"objects": [m.deployment("api", 1, nodeselector={"team": "a"})]}})
    first, second = run(tmp_path, m.node_class(), keeping_pool(wieght=3), later, span="2m").warnings
    assert first.endswith("NodePool default: spec.wieght: unknown field; did you mean weight? (it is ignored)")
    assert "Deployment default/api: spec.template.spec.nodeselector: unknown field; did you mean nodeSelector" in second


def test_a_shortage_falls_back_and_ends(tmp_path):
    steps = {"shortage": {"capacityType": "spot", "for": "5m"}}, {"at": "15m", "scale": {"target": WEB, "replicas": 2}}
    outcome = run(tmp_path, m.node_class(), m.pool(after="Never"), web(), scenario(*steps))
    assert [moment.capacity_type for moment in moments(outcome, "launch")] == ["on-demand", "spot"]


@pytest.mark.parametrize(("lasts", "stuck"), [("Never", 1), ("5m", 0)])
def test_a_broken_image_holds_a_rollout(tmp_path, lasts, stuck):
    steps = {"breakImage": {"image": "web:2", "for": lasts}}, {"at": "2m", "rollout": {"target": WEB, "image": "web:2"}}
    outcome = run(tmp_path, *BASE, web(), scenario(*steps))
    assert (len(outcome.waiting), pods_of(outcome), outcome.pending_pods) == (stuck, 1 + stuck, [])


def test_a_late_taint_delays_only_nodes_launched_while_it_lasts(tmp_path):
    late = {"lateTaint": {"key": "agent", "appears": "2s", "stays": "3m", "for": "5m"}}
    outcome = run(tmp_path, *BASE, web(), scenario(late, {"at": "10m", "scale": {"target": WEB, "replicas": 2}}))
    assert (outcome.launches, outcome.time_pending.median // 10, outcome.time_pending.longest // 10) == (2, 3, 20)


def test_nothing_is_bought_or_blamed_while_the_controller_is_down(tmp_path):
    steps = {"restartController": {"down": "30m"}}, {"at": "1m", "restartController": None}
    outcome = run(tmp_path, *BASE, web(), scenario(*steps), span="40m")
    assert ([int(x.second // 60) for x in moments(outcome, "launch")], outcome.violations) == ([30], [])


def test_a_replayed_pod_comes_back_after_an_eviction_until_its_row_ends(tmp_path):
    (tmp_path / "pods.csv").write_text("name,start,end,cpu,memory\nShort_One,0,10m,1500m,1Gi\nlong,60,,3,1Gi\n")
    steps = {"at": "1m", "replay": {"file": "pods.csv"}}, {"at": "5m", "delete": {"target": "node/old"}}
    nodes = [{"name": "old", "nodePool": "default", "instanceType": "s2"}]
    outcome = run(tmp_path, *BASE, scenario(*steps, nodes=nodes))
    assert [moment.pod.rpartition("-")[0] for moment in moments(outcome, "evict")] == ["default/short-one"]
    assert sorted((node.instance_type, node.pods) for node in outcome.nodes) == [("s2", 0), ("s4", 1)]


def test_a_step_whose_node_has_gone_is_skipped_with_a_warning(tmp_path):
    steps = {"at": "1m", "interrupt": {"node": "old"}}, {"at": "15m", "delete": {"target": "node/old"}}
    nodes = [{"name": "old", "nodePool": "default", "instanceType": "s2"}]
    [warning] = run(tmp_path, *BASE, scenario(*steps, nodes=nodes)).warnings
    assert warning.startswith("a step was skipped")


def test_the_scenario_sets_the_start_and_the_length_unless_told_otherwise(tmp_path):
    timed = scenario({"at": "8m", "restartController": {}}, start="2027-03-01T09:00:00Z", duration="10m")
    outcome = run(tmp_path, *BASE, timed, span=None)
    assert (outcome.start.isoformat(), outcome.seconds, outcome.warnings) == ("2027-03-01T09:00:00+00:00", 600, [])
    assert "ends before 1 of the scenario's 1 steps" in run(tmp_path, *BASE, timed, span="5m").warnings[0]


def test_a_layout_holds_each_kind_of_pod_and_stays_as_it_is(tmp_path):
    database = m.stateful_set("db", 2, "1")
    database["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": {}}]
    job = m.workload("Job", "job", "1", {"parallelism": 2}) | {"apiVersion": "batch/v1"}
    node = {"nodePool": "default", "instanceType": "s8"}
    nodes = [
        node | {"name": "a", "zone": "zb", "pods": {WEB: 2, "sts/db": 1, "job/job": 2, "pod/bare": 1}},
        node | {"name": "b", "zone": "zc", "pods": {WEB: 1, "sts/db": 1}},
        node | {"name": "c", "zone": "za"},
    ]
    objects = *BASE, web(3), database, job, m.pod("bare")
    outcome = run(tmp_path, *objects, scenario(nodes=nodes))
    assert [(node.name, node.zone, node.pods) for node in outcome.nodes] == [
        ("a", "zb", 6),
        ("b", "zc", 2),
        ("c", "za", 0),
    ]
    assert (outcome.timeline, outcome.time_pending.pods, outcome.cost.before) == ([], 0, 1.08)
    # The database's volume is in the zone of the node that it was laid on, so the empty node is of no use to it.
    outcome = run(tmp_path, *objects, scenario({"delete": {"target": "node/b"}}, nodes=nodes))
    assert [moment.zone for moment in moments(outcome, "launch")] == ["zc"]


def test_admission_refuses_or_enlarges_new_pods(tmp_path):
    refuse = {"refusePods": {"target": WEB, "for": "5m"}}
    outcome = run(tmp_path, *BASE, web(), scenario(refuse), span="4m")
    assert (outcome.launches, ["admission denied" in w.message for w in outcome.waiting]) == (0, [True])
    assert pods_of(run(tmp_path, *BASE, web(), scenario(refuse), span="20m")) == 1
    enlarged = run(tmp_path, *BASE, web(), scenario({"enlargePods": {"requests": {"cpu": 3}}}))
    assert [node.requested.cpu for node in enlarged.nodes] == [3]


def test_no_node_joins_in_a_zone_that_is_cut_off(tmp_path):
    pinned = m.deployment("web", 1, nodeSelector={"topology.kubernetes.io/zone": "za"})
    cut = {"unhealthy": {"zone": "za", "status": "Unknown", "count": "All", "for": "4m"}}
    outcome = run(tmp_path, *BASE, pinned, scenario(cut))
    assert outcome.launches == 1
    assert 240 < outcome.time_pending.longest < 250


def test_a_copy_of_a_suspended_job_runs_with_its_own_size_and_time(tmp_path):
    template = m.job("report", cpu="1500m", suspend=True)
    first = {"target": "job/report", "name": "nightly", "runTime": "5m", "parallelism": 2, "completions": 2}
    steps = (
        {"at": "1m", "runJob": first},
        {"at": "10m", "every": "1m", "times": 2, "runJob": first | {"runTime": "Never"}},
    )
    outcome = run(tmp_path, *BASE, template, scenario(*steps))
    first_run, second, third = (moment.message for moment in moments(outcome, "step"))
    assert first_run == second == "run job/default/nightly"  # the first had completed
    assert third.startswith("run job/default/nightly-")
    assert (pods_of(outcome), outcome.pending_pods, outcome.violations) == (4, [], [])
