"""What `plan` and `explain` say of successors that start first, and of the annotation that frees a pinned node."""

from datetime import timedelta
from random import Random

import msgspec
import pytest

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.explain.result import Explanation
from nodesmith.analysis.explain.subjects import ExplainSubject
from nodesmith.analysis.plan.planner import make_plan
from nodesmith.api import keys
from nodesmith.api.annotations import MOVE, MoveRecord
from nodesmith.api.core.taints import DISRUPTED_TAINT
from nodesmith.planning.policy import Policy
from nodesmith.report.explain import in_depth, overview
from nodesmith.report.html.pages import plan_page
from nodesmith.report.plan import as_text
from tests.support import manifests as m
from tests.support.analysis import services as s
from tests.support.cluster import model

POOL = m.pool(settings=m.EVERY_SAVING)
RECREATE = {"strategy": {"type": "Recreate"}}


def pinned(app="web", annotations=None, **spec):
    return [s.deployment(app, **spec), s.pdb(app, annotations=annotations)]


def node(name, *pods, type_="s16", **options):
    return model.ready_node(name, type_, pods=pods, **options)


def plan_of(*manifests):
    return make_plan(model.build(POOL, *manifests), Policy())


def explained(subject, *manifests):
    found = make_explanation(model.build(POOL, *manifests), Policy(), ExplainSubject(*subject.split("/", 1)))
    return found.items[0], {why.code: why for why in found.items[0].reasons}


def test_the_fix_has_the_saving_and_not_the_nodes_price():
    objects = pinned(), node("a", s.replica("web"))
    plan, found = plan_of(*objects), make_explanation(model.build(POOL, *objects), Policy())
    expected = {"pdbs": ["default/web"], "nodes": ["a"], "saving": 0.6, "beyondThePlan": True}
    for result in map(msgspec.to_builtins, (plan, found)):
        assert (result["optIn"], result["blockers"][0]["optIn"], result["blockers"][0]["cost"]) == (
            *[expected] * 2,
            0.7,
        )
    fixes = [explained(name, *objects)[1]["PdbNeverAllows"].fix for name in ("node/a", "pod/default/web-0")]
    fixes.append(make_explanation(model.build(POOL, *objects), Policy(), ExplainSubject("nodepool", "default")))
    for text in (as_text(plan), plan_page(plan), overview(found), *map(str, fixes)):
        assert keys.SUCCESSOR_FIRST in text
        assert "which saves $0.6000 an hour" in text
    assert all("$438 a month" in text for text in (as_text(plan), plan_page(plan), overview(found)))


@pytest.mark.parametrize(
    ("objects", "said"),
    [
        ([pinned(**RECREATE), node("a", s.replica("web"))], None),
        ([s.pdb("web"), node("a", s.replica("web"))], None),
        ([pinned(), node("a", s.replica("web"), type_="s2")], "by itself saves nothing"),
        ([pinned(), node("a", s.replica("web"), annotations={keys.DO_NOT_DISRUPT: "true"})], "while other rules hold"),
        ([pinned(), pinned("db", **RECREATE), node("a", s.replica("web"), s.replica("db"))], "while other rules hold"),
    ],
)
def test_no_dollars_are_promised_that_the_annotation_would_not_free(objects, said):
    plan = plan_of(*objects)
    (fix,) = (blocker.reason.fix for blocker in plan.blockers if blocker.reason.object == "pdb/default/web")
    assert plan.opt_in is None
    assert said in fix if said else keys.SUCCESSOR_FIRST not in fix


def test_a_plan_that_stops_early_does_not_claim_the_whole_saving():
    nodes = [node("a", s.replica("web")), *(node(app, s.replica(app, cpu="3"), type_="s8") for app in "xyz")]
    pool = m.pool(settings=m.EVERY_SAVING, budgets=[{"nodes": "1"}])
    plan = make_plan(model.build(pool, pinned(), nodes), Policy(), steps=1)
    assert (plan.complete, plan.opt_in.beyond_the_plan) == (False, False)
    assert all(text.count("other moves would save anyway") >= 2 for text in (as_text(plan), plan_page(plan)))


@pytest.mark.parametrize(("type_", "said"), [("s16", "which saves $0.6000"), ("s2", "lets drift replace its nodes")])
def test_a_drifted_node_is_priced_too(type_, said):
    claim, *rest = node("a", s.replica("web"), type_=type_)
    claim["status"]["conditions"] += model.conditions("Drifted")
    assert said in plan_of(pinned(), claim, rest).blockers[0].reason.fix


def test_a_node_under_two_pdbs_needs_both():
    plan = plan_of(pinned(), pinned("db"), node("a", s.replica("web"), s.replica("db")))
    assert [blocker.opt_in.pdbs for blocker in plan.blockers] == [["default/db", "default/web"]] * 2
    assert "together with the same for default/" in plan.blockers[0].reason.fix


@pytest.mark.parametrize("seed", range(6))
def test_the_annotation_saves_what_was_promised(seed):
    random, apps = Random(seed), [f"app{number}" for number in range(6)]
    pods = [s.replica(app, cpu=random.choice(["500m", "1", "2"])) for app in apps]
    nodes = [node(f"n{n}", *pods[2 * n : 2 * n + 2], type_=random.choice(["s4", "s8", "s16"])) for n in range(3)]
    nodes.append(node("free", s.replica("other"), type_="s8"))
    before = plan_of(nodes, list(map(pinned, apps)))
    after = plan_of(nodes, [pinned(app, s.OPTED_IN) for app in apps])
    promised, saved = before.opt_in.saving, before.cost.settled - after.cost.settled
    assert 0.8 * saved <= promised <= saved + 1e-6
    assert make_explanation(model.build(POOL, nodes, list(map(pinned, apps))), Policy()).opt_in == before.opt_in


def test_a_move_says_which_replicas_stay_up():
    pods = [s.replica(app, number, "100m") for app, number in (("web", 0), ("db", 0), ("api", 0), ("api", 1))]
    plan = plan_of(pinned("web", s.OPTED_IN), s.deployment("db", **RECREATE), s.deployment("api", 2), node("a", *pods))
    (move,) = plan.moves
    down = [(one.pod, one.why) for one in move.goes_down]
    assert (move.successor_first, down) == (
        ["default/web-0"],
        [("default/db-0", "its Deployment's strategy is Recreate")],
    )
    for text in (as_text(plan), plan_page(plan)):
        assert "uccessor first: default/web-0" in text
        assert "strategy is Recreate: default/db-0" in text


@pytest.mark.parametrize(
    ("objects", "others", "code"),
    [
        ([s.deployment("web")], [], "SuccessorFirst"),
        (pinned(annotations=s.OPTED_IN), [], "SuccessorFirst"),
        (pinned(), [], "PdbNeverAllows"),
        ([s.deployment("web", **RECREATE)], [], "GoesDown"),
        ([s.deployment("web", 2)], [s.replica("web", 1)], "OneAfterAnother"),
    ],
)
def test_explain_says_how_a_pod_would_be_moved(objects, others, code):
    objects = objects, node("a", s.replica("web"), *others, type_="s2")
    pod, reasons = explained("pod/default/web-0", *objects)
    assert [*reasons, *([pod.departure.code] if pod.departure else [])] == ["Bound", code]
    own = explained("node/a", *objects)[0]
    assert own.departures == [pod.departure] * (code in ("SuccessorFirst", "GoesDown"))
    assert all(code in in_depth(Explanation(model.NOW, [item], [], [])) for item in [pod, *[own] * (not others)])


def draining(*pods):
    record = MoveRecord(1, "m", "Underutilized", model.NOW - timedelta(seconds=90), (), drains=True, evicting=True)
    claim, own, *bound = node("a", *pods)
    own["spec"]["taints"] = [msgspec.to_builtins(DISRUPTED_TAINT)]
    return [model.with_metadata(claim, annotations=MOVE.entry(record)), own, *bound]


STARTING = model.bound(s.replica("web", 1), "b") | {"status": {"phase": "Pending"}}
ELSEWHERE = model.plain_node("b")


def test_a_detached_pod_waits_for_its_successor_until_its_deadline_and_is_not_lost():
    objects = pinned(annotations=s.OPTED_IN), draining(s.detached("web")), ELSEWHERE, STARTING
    for subject in ("pod/default/web-0", "node/a"):
        _, reasons = explained(subject, *objects)
        assert set(reasons) - {"Bound", "Draining"} == {"ReplicaStarting"}
        assert reasons["ReplicaStarting"].until == model.NOW + timedelta(minutes=9)
        assert "default/web-1, the successor of pod default/web-0, is not Ready" in reasons["ReplicaStarting"].message
    plan = plan_of(*objects)
    assert (plan.cost.settled, plan.launches, plan.moves, plan.blockers) == (0, [], [], [])


def test_a_detached_pod_that_no_move_wants_is_about_to_be_put_back_and_gets_no_successor():
    objects = s.deployment("web"), node("a", s.detached("web")), ELSEWHERE, STARTING
    assert "put back" in explained("pod/default/web-0", *objects)[1]["Detached"].message
    plan = plan_of(*objects)
    assert not any(round_.launches or move.lost or move.launches for round_ in plan.rounds for move in round_.moves)
    assert [one.settled.pods for one in plan.nodes if one.name == "b"] == [1]


def test_a_replica_on_a_draining_node_waits_for_its_sibling():
    _, reasons = explained("node/a", s.deployment("web", 2), draining(s.replica("web")), ELSEWHERE, STARTING)
    assert reasons["ReplicaStarting"].message == "pod default/web-0 goes once pod default/web-1 is Ready"


@pytest.mark.parametrize(("annotations", "goes"), [(s.OPTED_IN, True), ({}, False)])
def test_an_expired_node_is_drained_past_a_pdb_that_has_opted_in(annotations, goes):
    claim, *rest = node("a", s.replica("web"))
    claim["spec"]["expireAfter"] = "30m"
    objects = pinned(annotations=annotations), claim, rest
    assert plan_of(*objects).cost.settled == (0.1 if goes else 0.7)
    why = explained("node/a", *objects)[1].get("PdbNeverAllows")
    assert why is None if goes else keys.SUCCESSOR_FIRST in why.fix
