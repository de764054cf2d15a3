import msgspec
import pytest

from nodesmith.analysis.plan.planner import make_plan
from nodesmith.api import keys
from nodesmith.planning.policy import Policy
from tests.support import manifests as m
from tests.support.analysis.held import described
from tests.support.cluster import model
from tests.support.cluster.model import build, ready_node, replicas
from tests.support.planning.plans import ScenarioMaker

PROTECTED = {"annotations": {keys.DO_NOT_DISRUPT: "true"}}


def plan_for(*manifests, steps=None, **options):
    return make_plan(build(manifests, **options), Policy(), steps=steps)


def removed(moves):
    return [name for move in moves for name in move.remove]


def with_claim(node, *, conditions=(), status=None, **spec):
    claim = node[0]
    claim["spec"] |= spec
    claim["status"] |= (status or {}) | {"conditions": claim["status"]["conditions"] + model.conditions(*conditions)}
    return node


def test_pending_pods_get_launches_and_the_rest_a_reason():
    plan = plan_for(replicas("web", 4, "2"), replicas("huge", 1, "64"))
    (launch,) = plan.launches
    assert (launch.instance_type, launch.price, launch.pods) == ("s8", 0.36, [f"default/web-{i}" for i in range(4)])
    assert (plan.cost.before, plan.cost.after, plan.cost.settled) == (0, 0.36, 0.36)
    assert plan.cost.lower_bound == pytest.approx(8 * 0.70 / 16)
    assert [(item.pod, item.reasons[0].code) for item in plan.unschedulable] == [
        ("default/huge-0", "InsufficientResources")
    ]
    assert (plan.later, plan.complete) == ([], True)


def test_a_pod_that_the_scheduler_has_not_tried_is_planned_for_and_a_gated_one_is_not():
    plan = plan_for(m.pod("new", "1"), m.pod("gated", "8", schedulingGates=[{"name": "quota"}]))
    assert [launch.pods for launch in plan.launches] == [["default/new"]]
    assert "default/gated" in plan.notices[0]


def test_a_budget_spreads_the_saving_over_rounds():
    plan = plan_for(m.pool(budgets=[{"nodes": "2"}]), [ready_node(name) for name in "abcde"])
    assert [len(removed(moves)) for moves in (plan.moves, *(round_.moves for round_ in plan.later))] == [2, 2, 1]
    assert (plan.cost.before, plan.cost.after, plan.cost.settled) == (0.95, 0.57, 0)
    assert msgspec.structs.astuple(plan.node_count) == (5, 3, 0)
    assert [round_.cost for round_ in plan.later] == [0.19, 0]
    assert plan.complete


def test_a_node_that_is_yet_to_start_does_not_widen_a_percentage():
    plan = plan_for(m.pool(budgets=[{"nodes": "50%"}]), ready_node("a"), ready_node("b"), replicas("web", 1, "8"))
    assert (len(plan.launches), len(removed(plan.moves)), plan.node_count.settled) == (1, 1, 1)


def test_it_says_when_it_ran_out_of_steps():
    plan = plan_for(m.pool(budgets=[{"nodes": "1"}]), [ready_node(name) for name in "abcde"], steps=2)
    assert (plan.node_count.settled, plan.complete) == (3, False)
    assert all(why.code != "NotYetJudged" for node in plan.nodes for why in node.reasons)


def test_a_node_within_consolidate_after_goes_later():
    plan = plan_for(with_claim(ready_node("a"), status={"lastPodEventTime": model.stamp(-5)}))
    assert (plan.moves, removed(plan.later[0].moves)) == ([], ["a"])


def test_a_longer_consolidate_after_overrules_the_condition():
    node = with_claim(ready_node("a"), status={"lastPodEventTime": model.stamp(-600)})
    node[0]["status"]["conditions"] += model.conditions("Consolidatable", since=-570)
    assert plan_for(m.pool(after="1h"), node).moves == []


def test_a_closed_budget_is_a_blocker_with_its_end():
    closed = {"nodes": "0", "schedule": "0 9 * * *", "duration": "8h"}
    plan = plan_for(m.pool(budgets=[closed]), ready_node("a"), ready_node("b", "s8"))
    (blocker,) = plan.blockers
    assert (blocker.reason.code, blocker.reason.until.hour, blocker.nodes) == ("BudgetZero", 17, ["a", "b"])
    assert (blocker.cost, blocker.idle, plan.cost.settled) == (0.55, 0.55, 0.55)


def test_takeover_grace_is_looked_past_and_named():
    pool = model.with_metadata(m.pool(), annotations={keys.POOL_HASH: "1"})
    plan = plan_for(pool, ready_node("a", "s8", pods=replicas("web", 1, "1")), ready_node("empty", "s16"))
    waits = {move.remove[0]: move.waits_for and (move.waits_for.code, move.waits_for.until.hour) for move in plan.moves}
    assert waits == {"empty": None, "a": ("TakeoverGrace", 13)}


def tight(*sizes, holes):
    """One node with pods of these sizes, and others that must stay, with these holes. Nothing can be bought."""
    pods = [replicas(f"p{size}", sizes.count(size), str(size)) for size in dict.fromkeys(sizes)]
    others = (model.plain_node(f"hole-{i}", str(hole)) for i, hole in enumerate(holes))
    return [m.pool(limits={"cpu": "0"}), ready_node("source", "s16", pods=pods), *others]


def test_waves_are_called_proved_only_if_they_are():
    (ordered,) = plan_for(tight(2, 3, 3, holes=(2.8, 6.8))).moves
    assert (ordered.proof, ordered.waves[-1]) == ("proved", ["default/p2-0"])
    (fenced,) = plan_for(tight(3, 2, 2, holes=(4, 3))).moves
    assert fenced.proof == "fenced"


@pytest.mark.parametrize(("spec", "proof"), [({}, "stepwise"), ({"terminationGracePeriod": "1m"}, "forced")])
def test_drift_claims_no_proof(spec, proof):
    (move,) = plan_for(with_claim(ready_node("a", pods=replicas("web", 3, "1")), conditions=["Drifted"], **spec)).moves
    assert (move.reason, move.proof, move.saving, move.causes[0].code) == ("Drifted", proof, 0, "Drifted")


def test_an_expired_node_goes_and_its_pods_get_a_new_one():
    plan = plan_for(with_claim(ready_node("old", "s8", pods=replicas("web", 1, "1")), expireAfter="30m"))
    assert ([launch.instance_type for launch in plan.launches], plan.moves, plan.cost.after) == (["s2"], [], 0.10)


def test_a_deleted_node_that_a_rule_holds_stays_in_the_bill():
    claim, *rest = ready_node("a", pods=replicas("job", 1, **PROTECTED))
    plan = plan_for(model.deleting(claim), rest)
    assert (plan.launches, plan.cost.settled) == ([], 0.19)
    assert [why.code for why in plan.nodes[0].reasons] == ["Deleting", "DoNotDisrupt"]


def test_nodes_show_their_load_at_each_moment():
    plan = plan_for(
        ready_node("a", pods=replicas("web", 1, "1")),
        ready_node("b", pods=replicas("job", 1, "2", **PROTECTED)),
        model.plain_node("theirs", "0"),
    )
    loads = {node.name: [load and load.requested.cpu for load in (node.before, node.after)] for node in plan.nodes}
    assert loads == {"a": [1, None], "b": [2, 3], "theirs": [0, 0]}
    assert [(pool.name, pool.before, pool.settled) for pool in plan.pools] == [("default", 0.38, 0.19)]
    assert [(sort.instance_type, sort.nodes.before, sort.nodes.after) for sort in plan.types] == [("s4", 2, 1)]


def test_the_bound_keeps_pods_to_the_pools_that_would_take_them():
    types = (m.instance_type("s4", 4, 16, 0.20, spot=0.05),)
    taint = {"taints": [{"key": "spot", "effect": "NoSchedule"}]}
    pools = m.pool("dear", m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND)), m.pool("cheap", template=taint)
    tolerant = replicas("batch", 2, "1", tolerations=[{"key": "spot", "operator": "Exists"}])
    assert plan_for(pools, replicas("web", 2, "1"), tolerant, types=types).cost.lower_bound == pytest.approx(0.125)


def test_the_bound_counts_free_room_on_nodes_that_are_not_ours():
    plan = plan_for(model.plain_node("theirs", "4"), replicas("web", 20, "1"))
    assert plan.cost.lower_bound == pytest.approx(0.70) == plan.cost.after


def test_the_bound_holds_beside_a_node_that_the_pool_could_not_buy_today():
    pool = m.pool("default", m.among(keys.INSTANCE_TYPE, "s2"))
    plan = plan_for(pool, ready_node("bargain", "s16", pods=replicas("web", 16, "1")))
    assert plan.cost.lower_bound == pytest.approx(0.70) == plan.cost.settled


def fingerprint(cluster):
    nodes = [
        (n.name, n.shape, n.claim, list(n.pods), dict(n.requested), dict(n.classes)) for n in cluster.nodes.values()
    ]
    return nodes, [state.pod for state in cluster.pods.all.values()], dict(cluster.pools), cluster.revision


@pytest.mark.parametrize("seed", range(40))
def test_the_figures_add_up(seed):
    cluster = described(seed).build() if seed % 2 else ScenarioMaker(seed).scenario().build()
    before = fingerprint(cluster)
    plan = make_plan(cluster, Policy())
    assert fingerprint(cluster) == before
    assert plan.complete
    assert plan.cost.lower_bound <= min(plan.cost.after, plan.cost.settled) + 1e-6
    change = sum(launch.price for launch in plan.launches) - sum(move.saving for move in plan.moves)
    assert plan.cost.after == pytest.approx(plan.cost.before + change)
    assert sum(pool.settled for pool in plan.pools) == pytest.approx(plan.cost.settled)
    for node in (node for node in plan.nodes if node.settled):
        assert node.reasons
        assert node.settled.requested.cpu <= node.allocatable.cpu
        assert node.settled.requested.memory <= node.allocatable.memory
