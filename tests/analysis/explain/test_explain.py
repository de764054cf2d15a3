import itertools
from datetime import timedelta
from random import Random

import msgspec
import pytest

from nodesmith.analysis.explain import explainer, nodes
from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.explain.subjects import find_subject
from nodesmith.analysis.plan.planner import make_plan
from nodesmith.api import keys, pause
from nodesmith.files.errors import InputError
from nodesmith.planning.policy import Policy
from tests.analysis.plan.test_plan import PROTECTED, tight, with_claim
from tests.analysis.test_controller_status import halted
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster.model import build, ready_node, replicas

STRANDS = "KarpenterCouldStrand"


def item_for(name, *manifests):
    cluster = build(manifests)
    (item,) = make_explanation(cluster, Policy(), find_subject(cluster, name)).items
    return item


def codes(item):
    return [why.code for why in item.reasons]


def never_allows(app):
    return m.pdb(app, minAvailable="100%") | {"status": {"expectedPods": 2, "currentHealthy": 2, "desiredHealthy": 2}}


def test_every_layer_that_holds_a_node_is_given():
    pool = m.pool(after="Never", budgets=[{"nodes": "0"}])
    pool["spec"]["disruption"]["consolidationPolicy"] = "WhenEmpty"
    pods = replicas("db", 2, "1"), replicas("job", 1, "1500m", annotations={keys.DO_NOT_DISRUPT: "3h"})
    item = item_for("node/a", pool, never_allows("db"), ready_node("a", pods=pods))
    assert {why.code: why.object for why in item.reasons} == {
        "DoNotDisrupt": "pod/default/job-0",
        "PdbNeverAllows": "pdb/default/db",
        "ConsolidationOff": "nodepool/default",
        "OnlyWhenEmpty": "nodepool/default",
        "BudgetZero": "nodepool/default",
        "NoCheaperOption": "node/a",
    }
    assert len(item.reasons) == 6
    assert all(why.fix for why in item.reasons[:-1])
    assert [why.until for why in item.reasons if why.until] == [model.NOW + timedelta(hours=2)]


def test_the_stake_is_what_removing_the_node_would_save():
    item = item_for("node/a", ready_node("a", "s8", pods=replicas("job", 1, "1", **PROTECTED)))
    assert (codes(item), item.saving, item.going) == (["DoNotDisrupt"], pytest.approx(0.36 - 0.10), False)


def uninitialized():
    claim, node = ready_node("a")
    del node["metadata"]["labels"][keys.INITIALIZED]
    return claim, node


@pytest.mark.parametrize(
    ("manifests", "expected"),
    [
        (model.plain_node("a"), ["NotManaged"]),
        (uninitialized(), ["Starting"]),
        (ready_node("a", pool="gone"), ["NoNodePool"]),
        ([model.deleting(ready_node("a")[0]), ready_node("a")[1]], ["Deleting"]),
        (with_claim(ready_node("a"), expireAfter="1m"), ["Expired"]),
        (with_claim(ready_node("a"), conditions=["DisruptionReason"]), ["Draining"]),
        ([ready_node("a"), replicas("web", 1, "3")], ["HeldForPod"]),
        (ready_node("a"), ["Empty"]),
        ([m.pool(budgets=[{"nodes": "1"}]), ready_node("a"), ready_node("dearer", "s8")], ["BudgetInUse"]),
        ([m.pool(replicas=1), ready_node("a", pods=replicas("web", 1))], ["NodePoolStatic"]),
    ],
)
def test_a_node_in_any_state_has_a_reason(manifests, expected):
    assert codes(item_for("node/a", manifests)) == expected


def test_blockers_are_ranked_by_money_and_replicas_count_as_one():
    jobs = replicas("job", 2, **PROTECTED)
    cluster = build(
        never_allows("db"),
        ready_node("a", "s8", pods=replicas("db", 2)),
        ready_node("b", "s4", pods=jobs[:1]),
        ready_node("c", "s4", pods=jobs[1:]),
        ready_node("d", "s16", pods=replicas("full", 1, "16")),
    )
    found = make_explanation(cluster, Policy())
    ranking = [(blocker.reason.code, blocker.nodes, blocker.cost) for blocker in found.blockers]
    assert ranking == [("DoNotDisrupt", ["b", "c"], 0.38), ("PdbNeverAllows", ["a"], 0.36)]
    assert "1 more of ReplicaSet default/job" in found.blockers[0].reason.message
    assert [item.name for item in found.items] == ["b", "c", "a", "d", "default"]


def switch(**entries):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": pause.NAME, "namespace": pause.NAMESPACE}} | {
        "data": {pause.scope_of(pool): text for pool, text in entries.items()}
    }


A_PAUSE = msgspec.json.encode(pause.Pause(1, "ada", model.NOW)).decode()


@pytest.mark.parametrize(
    ("code", "holding"),
    [
        ("Paused", lambda pools: [*pools, switch(a=A_PAUSE, b=A_PAUSE)]),
        ("PauseUnreadable", lambda pools: [*pools, switch(a="?", b="?")]),
        ("RollHalted", lambda pools: list(map(halted, pools))),
        ("SavingTooSmall", lambda pools: [m.pool(name, settings={"least-saving": "5"}) for name in "ab"]),
    ],
)
def test_each_pools_own_control_is_a_blocker_of_its_own(code, holding):
    held = [ready_node(name, size, pool=name, pods=replicas(name, 1)) for name, size in (("a", "s8"), ("b", "s16"))]
    cluster = build(holding([m.pool("a"), m.pool("b")]), held)
    for found in (make_plan(cluster, Policy()), make_explanation(cluster, Policy())):
        assert [(b.reason.code, b.nodes, b.cost) for b in found.blockers] == [(code, ["b"], 0.70), (code, ["a"], 0.36)]
        assert all(blocker.reason.fix for blocker in found.blockers)


def test_a_budget_that_only_the_plan_uses_up_says_so():
    (why,) = item_for("node/a", m.pool(budgets=[{"nodes": "1"}]), ready_node("a"), ready_node("dearer", "s8")).reasons
    assert why.message.endswith("that the plan starts with, such as dearer")


def test_each_nodes_own_refusal_is_kept():
    refusals = item_for("pod/default/big-0", replicas("big", 1, "64"), [ready_node(name) for name in "abc"]).refusals
    assert {name: why.code for name, why in refusals.items()} == dict.fromkeys("abc", "InsufficientResources")


def test_nodes_past_the_effort_keep_their_rules_and_are_owned_up_to(monkeypatch):
    monkeypatch.setattr(nodes, "EFFORT_TO_PRICE", 1)
    full = [ready_node(name, "s16", pods=replicas(name, 1, "16")) for name in "ab"]
    held = ready_node("c", "s16", pods=replicas("c", 1, "16", **PROTECTED))
    found = make_explanation(build(full, held), Policy())
    assert [codes(item) for item in found.items[:3]] == [["DoNotDisrupt"], ["NoCheaperOption"], ["InUse"]]
    assert "explain node/NAME" in found.notices[0]


def test_a_large_cluster_is_not_searched_for_moves_and_says_so(monkeypatch):
    monkeypatch.setattr(explainer, "POD_STEPS", 0)
    found = make_explanation(build(ready_node("a", "s8", pods=replicas("web", 1)), ready_node("b", "s16")), Policy())
    assert [(codes(item), item.going) for item in found.items[:2]] == [(["Empty"], True), (["Removable"], False)]
    assert "plan does" in found.notices[0]


def test_a_drain_that_fits_on_paper_only_is_spotted():
    risk = item_for("node/source", tight(2, 3, 3, holes=(2.8, 6.8))).reasons[-1]
    assert risk.code == STRANDS
    assert "default/p2-0 on hole-1" in risk.message
    assert risk.object.startswith("pod/default/p3-")


def test_a_drain_that_karpenter_would_not_start_is_no_risk():
    assert STRANDS not in codes(item_for("node/source", tight(2, 3, 3, holes=(2.8, 6.8)), never_allows("p2")))


def endings(sizes, holes):
    """Whether every pod finds room, for each order of arrival and each choice of the scheduler's."""
    if not sizes:
        return {True}
    found = set()
    for (i, size), (j, hole) in itertools.product(enumerate(sizes), enumerate(holes)):
        if size > max(holes):
            found.add(False)
        elif size <= hole:
            found |= endings(sizes[:i] + sizes[i + 1 :], (*holes[:j], hole - size, *holes[j + 1 :]))
    return found


def test_risks_agree_with_brute_force():
    risky = 0
    for random in map(Random, range(80)):
        sizes, holes = (tuple(random.randint(*span) for _ in range(random.randint(2, 4))) for span in ((1, 4), (2, 6)))
        expected = endings(sizes, holes) == {True, False}
        assert (STRANDS in codes(item_for("node/source", tight(*sizes, holes=holes)))) == expected, (sizes, holes)
        risky += expected
    assert risky >= 10


def test_a_pod_hears_from_every_pool_and_from_nodes_in_groups():
    tainted = m.pool("tainted", template={"taints": [{"key": "gpu", "effect": "NoSchedule"}]})
    others = [model.plain_node(f"n{i:02}", f"{1000 + i}m") for i in range(30)]
    item = item_for(
        "pod/default/big-0",
        m.pool(),
        tainted,
        others,
        model.plain_node("x", unschedulable=True),
        replicas("big", 1, "32"),
    )
    assert [(why.code, why.object) for why in item.reasons] == [
        ("InsufficientResources", "nodepool/default"),
        ("UntoleratedTaint", "nodepool/tainted"),
        ("InsufficientResources", "node/n29"),
        ("Cordoned", "node/x"),
    ]
    assert item.reasons[2].message == "node n29 and 29 more like it: the pod requests 32 cpu, and 1029m is free"


@pytest.mark.parametrize(
    ("manifests", "expected", "destination"),
    [
        (replicas("web", 1), ["Launch"], "default-new-1"),
        ([replicas("web", 1), model.plain_node("a")], ["FitsNode"], "a"),
        (m.pod("web-0", schedulingGates=[{"name": "quota"}]), ["SchedulingGated"], None),
        (ready_node("a", pods=replicas("web", 1, **PROTECTED)), ["Bound", "DoNotDisrupt"], None),
        (
            [ready_node("a", pods=replicas("web", 1)), model.plain_node("b")],
            ["Bound", "Underutilized", "FitsNode"],
            "b",
        ),
    ],
)
def test_a_pod_is_told_where_it_runs_or_will_go(manifests, expected, destination):
    item = item_for("pod/default/web-0", manifests)
    assert (codes(item), item.destination) == (expected, destination)


def test_a_pool_gives_its_budgets_now_and_next():
    by_day = {"nodes": "0", "reasons": ["Drifted"], "schedule": "0 9 * * *", "duration": "8h"}
    by_night = {"nodes": "1", "reasons": ["Empty"], "schedule": "0 22 * * *", "duration": "1h"}
    pool = m.pool(budgets=[{"nodes": "50%"}, by_day, by_night], limits={"cpu": "12"})
    item = item_for("nodepool/default", pool, [ready_node(name) for name in "abc"])
    rows = [(a.reason, a.allowed, a.changes_at and a.changes_at.hour, a.allowed_then) for a in item.allowances]
    assert rows == [("Empty", 2, 22, 1), ("Drifted", 0, 17, 2), ("Underutilized", 2, None, 2)]
    assert [budget.active for budget in item.budgets] == [True, True, False]
    assert codes(item) == ["LimitReached", "BudgetOpen", "BudgetZero", "BudgetOpen"]


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("Nodes/alpha", "alpha"),
        ("nodeclaim/alpha", "alpha"),
        ("po/web-0", "default/web-0"),
        ("NodePool/default", "default"),
    ],
)
def test_names_are_taken_as_kubectl_takes_them(text, found):
    assert find_subject(build(ready_node("alpha", pods=replicas("web", 1))), text).name == found


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("node/alpah", "did you mean node/alpha?"),
        ("pod/shop/web-0", "did you mean pod/default/web-0?"),
        ("alpha", "did you mean node/alpha?"),
        ("service/web", "is not node/NAME"),
        ("nodepool/zzz", "there is no nodepool 'zzz'"),
    ],
)
def test_an_unknown_name_gets_near_ones(text, hint):
    with pytest.raises(InputError) as error:
        find_subject(build(ready_node("alpha", pods=replicas("web", 1))), text)
    assert hint in str(error.value)
