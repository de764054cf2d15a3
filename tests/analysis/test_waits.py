"""`plan`, `explain`, snapshots and `simulate` agree on which nodes wait, and for how long."""

import json
import re
from datetime import timedelta

import pytest

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.explain.subjects import find_subject
from nodesmith.analysis.plan.planner import make_plan
from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.api import keys
from nodesmith.inputs import load
from nodesmith.planning.policy import Policy
from nodesmith.report.explain import in_depth
from nodesmith.report.html.pages import plan_page
from nodesmith.report.plan import as_text
from nodesmith.sim.run import simulate
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster.model import NOW, build, ready_node, replicas
from tests.support.inputs.sources import saved
from tests.support.sim.simulating import moments, run, scenario, write_small_catalogue

HOUR, WAITS = timedelta(hours=1), "NotYetWorthMoving"
PROTECTED = {keys.DO_NOT_DISRUPT: "true"}


def pool(price, *requirements, notes=None, **options):
    on_demand = m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND)
    made = m.pool("default", on_demand, *requirements, settings={"eviction-price": str(price)}, **options)
    made["metadata"]["annotations"] |= notes or {}
    return made


def node(name, *pods, type_="s4", notes=None, **options):
    """Its pods came a minute before NOW, which is the time of its heartbeat."""
    claim, made, *bound = ready_node(name, type_, pods=pods, **options)
    claim["status"]["lastPodEventTime"] = model.stamp(-60)
    claim["metadata"]["annotations"] |= notes or {}
    made["status"]["conditions"][0]["lastHeartbeatTime"] = model.stamp()
    return [claim, made, *(model.with_metadata(pod, uid=pod["metadata"]["name"]) for pod in bound)]


def idle_for(hours):
    return {keys.IDLE: json.dumps({"version": 1, "share": 0.84, "since": model.stamp(-3600 * hours)})}


def moved(workload):
    return {keys.RECENT_MOVES: json.dumps({"version": 1, "workloads": {workload: model.stamp(48 * 3600)}})}


def oversized(price=0.1, pool_notes=None, **options):
    """An s4 whose ten pods an s2 would hold, which saves $0.09 an hour."""
    return [pool(price, notes=pool_notes), node("a", replicas("acme-web", 10), **options)]


def plan_for(*manifests, steps=None):
    return make_plan(build(manifests), Policy(), steps=steps)


def explained(name, *manifests):
    cluster = build(manifests)
    return make_explanation(cluster, Policy(), find_subject(cluster, name))


def reasons_of(name, *manifests):
    return {why.code: why for why in explained(f"node/{name}", *manifests).items[0].reasons}


def dump(folder, *manifests):
    return saved(folder, m.node_class(), *model.flat(manifests))


def test_a_node_that_waits_goes_in_a_later_round():
    plan = plan_for(oversized())
    (waiting,), (later,) = plan.waiting, plan.later
    assert (plan.moves, plan.blockers, plan.complete) == ([], [], True)
    assert (waiting.node, waiting.reason.code) == ("a", WAITS)
    assert NOW + HOUR < waiting.reason.until == waiting.goes == later.due
    assert [(move.remove, move.eviction_cost) for move in later.moves] == [(["a"], 1.0)]
    assert (plan.cost.after, plan.cost.settled) == (0.19, 0.10)
    for report in (as_text(plan), plan_page(plan)):
        assert all(words in report for words in ("to go in ", "would save $0.090 an hour", "priced at $1.00"))
    assert "Now:   to $0.1900, moving 0 pods.\n  Later: to $0.1000 in " in as_text(plan)


def test_a_price_of_0_takes_the_saving_now():
    plan = plan_for(oversized(0))
    assert ([move.eviction_cost for move in plan.moves], plan.waiting, plan.later) == ([0], [], [])


@pytest.mark.parametrize(("price", "steps", "complete"), [(10, None, True), (0.1, 1, False)])
def test_a_wait_beyond_the_horizon_or_the_steps_keeps_its_reason(price, steps, complete):
    plan = plan_for(oversized(price), steps=steps)
    assert (plan.later, plan.complete, plan.blockers, plan.waiting[0].goes) == ([], complete, [], None)
    assert plan.nodes[0].reasons == [plan.waiting[0].reason]
    assert "a: the wait ends in " in as_text(plan)


def test_with_few_steps_more_waits_are_taken_together():
    manifests = pool(0.3), [node(f"n{count}", replicas(f"app{count}", count)) for count in (2, 5, 15)]
    fine, coarse = plan_for(manifests), plan_for(manifests, steps=2)
    ends = [one.reason.until for one in fine.waiting]
    assert fine.later[0].due == min(ends) < max(ends) == coarse.later[0].due


def test_no_node_waits_for_a_merge_with_one_that_is_going():
    plan = plan_for(pool(0.1), [node(f"n{count}", replicas(f"app{count}", count)) for count in (2, 5, 15)])
    assert [move.remove for move in plan.moves] == [["n2"]]
    assert [one.reason.message[:22] for one in plan.waiting] == ["removing it would save"]


def test_a_round_is_due_once_consolidate_after_is_over():
    plan = plan_for(pool(0, after="48h"), node("a"))
    assert [later.due for later in plan.later] == [NOW + 48 * HOUR - timedelta(minutes=1)]


@pytest.mark.parametrize("steps", [1, None])
def test_a_node_that_waits_for_a_rollout_is_named_and_is_not_blocked(steps):
    def pod(version, age):
        (made,) = replicas(f"web-{version}", 1, labels={"pod-template-hash": version})
        return model.with_metadata(made, creationTimestamp=model.stamp(-age))

    plan = plan_for(pool(0), node("a", pod("old", 3600), pod("new", 60)), steps=steps)
    (waiting,) = plan.waiting
    assert (waiting.reason.code, plan.moves, plan.blockers) == ("RollingOut", [], [])
    assert waiting.goes == (None if steps else waiting.reason.until)
    assert [why.code for one in plan.nodes if one.name == "a" for why in one.reasons] == ["RollingOut"] * bool(steps)


def test_a_job_that_is_nearly_done_is_waited_for():
    job = m.job("crunch", 1, completions=5) | {"status": {"succeeded": 1}}
    (pod,) = replicas("crunch", 1, owner="Job", restartPolicy="Never")
    pod["metadata"]["ownerReferences"][0]["apiVersion"] = "batch/v1"
    ready = {"type": "Ready", "status": "False", "lastTransitionTime": model.stamp(-3600)}
    ran = {"phase": "Succeeded", "startTime": model.stamp(-7200), "conditions": [ready]}
    manifests = pool(0.01), job, node("a", pod), model.with_metadata(pod, name="crunch-before") | {"status": ran}
    (waiting,) = plan_for(manifests).waiting
    assert (waiting.reason.code, waiting.reason.object) == ("JobNearlyDone", "pod/default/crunch-0")
    assert reasons_of("a", manifests) == {"JobNearlyDone": waiting.reason}


def test_a_scenarios_node_has_waited_for_all_its_age(tmp_path):
    def moves(age):
        nodes = [{"nodePool": "default", "instanceType": "s4", "age": age, "pods": {"deployment/web": 10}}]
        return moments(run(tmp_path, m.node_class(), pool(0.1), m.deployment("web", 10), scenario(nodes=nodes)), "move")

    assert (len(moves("1m")), len(moves("48h"))) == (0, 1)


@pytest.mark.parametrize("form", ["dump", "snapshot", "anonymous"])
def test_time_already_waited_and_recent_moves_are_read(tmp_path, form):
    def due(**options):
        source = load([dump(tmp_path, oversized(**options))], catalogue=write_small_catalogue(tmp_path))
        if form != "dump":
            (path := tmp_path / "snapshot.json").write_bytes(
                b"".join(snapshot_lines(source, anonymize=form != "snapshot"))
            )
            assert ("acme" in path.read_text()) == (form == "snapshot")
            source = load([path])
        return next(round_.due for round_ in make_plan(source.cluster, Policy()).rounds if round_.moves)

    plain = due(price=0.03)
    assert NOW == due(price=0.03, notes=idle_for(48) | {keys.REPACKED: '{"version":1,"pods":10}'}) < plain
    assert due(price=0.03, pool_notes=moved("replicaset/default/acme-web")) > plain + HOUR
    assert due(price=0.03, pool_notes=moved("replicaset/default/acme-gone")) == plain


STILL_CLUSTERS = {
    "a replacement": oversized(),
    "time already waited": oversized(notes=idle_for(3)),
    "recent moves": oversized(0.03, moved("replicaset/default/acme-web")),
    "a workload that moves twice": [
        pool(0.03, budgets=[{"nodes": "1"}]),
        node("a", replicas("web", 8)),
        node("b", replicas("api", 10)),
    ],
}


@pytest.mark.parametrize("case", STILL_CLUSTERS)
def test_the_forecast_is_what_a_simulation_then_does(tmp_path, case):
    path, catalogue = dump(tmp_path, STILL_CLUSTERS[case]), write_small_catalogue(tmp_path)
    plan = make_plan(load([path], catalogue=catalogue).cluster, Policy())
    outcome = simulate([path], duration=plan.later[-1].due - NOW + HOUR, catalogue=catalogue)
    planned = [((round_.due - NOW).total_seconds(), move) for round_ in plan.rounds for move in round_.moves]
    assert len(planned) == (2 if "twice" in case else 1)
    started = moments(outcome, "move")
    assert [one.second for one in started] == pytest.approx([second for second, _ in planned], rel=0.05, abs=300)
    for one, (_, move) in zip(started, planned, strict=True):
        pods, cost = re.search(r"moving (\d+) pods \(priced at \$(.*)\)", one.message).groups()
        assert (int(pods), float(cost)) == (move.evictions, pytest.approx(move.eviction_cost, rel=0.01))
    assert (outcome.cost.after, outcome.violations) == (plan.cost.settled, [])


def test_explain_gives_the_saving_the_cost_and_the_time_also_beside_a_blocker():
    wait = plan_for(oversized()).waiting[0].reason
    assert reasons_of("a", oversized()) == {WAITS: wait}
    assert in_depth(explained("node/a", oversized())).count("node/a waits") == 1
    blocked = reasons_of("a", oversized(annotations=PROTECTED))
    assert (list(blocked), blocked[WAITS]) == (["DoNotDisrupt", WAITS], wait)
    assert plan_for(oversized(annotations=PROTECTED)).waiting == []


def test_explain_promises_no_time_for_a_drain_with_no_safe_order():
    anywhere = {"tolerations": [{"key": keys.FENCE, "operator": "Exists"}]}  # so no fence can steer them
    source = node("a", replicas("big", 1, "3", **anywhere), replicas("small", 2, "2", **anywhere), type_="s8")
    holes = model.plain_node("four", "4"), model.plain_node("three", "3")
    found = reasons_of("a", pool(1, m.among(keys.INSTANCE_TYPE, "s8")), source, holes)
    assert (list(found)[:2], found[WAITS].until) == (["NoSafeOrder", WAITS], None)


def test_explain_gives_the_wait_of_a_merge():
    manifests = (
        pool(0.01, m.among(keys.INSTANCE_TYPE, "s2", "s4")),
        [node(n, replicas(n, 2, "900m"), type_="s2") for n in "ab"],
    )
    (wait,) = reasons_of("a", manifests).values()
    assert (wait.code, wait.until) == (WAITS, plan_for(manifests).later[0].due)
    assert "it and 1 more" in wait.message


@pytest.mark.parametrize(
    ("price", "words"), [("0.25", "$0.2500 a pod, set by"), ("0", "every saving"), (None, "default for")]
)
def test_explain_gives_a_pools_eviction_price(price, words):
    found = explained("nodepool/default", pool(price) if price else m.pool(), node("a", replicas("web", 3, "1")))
    (item,) = found.items
    assert item.eviction_price_is_default == (price is None)
    assert item.eviction_price == float(price) if price else item.eviction_price > 0
    assert words in in_depth(found)
