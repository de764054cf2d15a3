"""Static pools, overlays, buffers, repair and reservations, as plan, explain, snapshots and the dry run see them."""

import dataclasses
import json

import msgspec
import pytest

from nodesmith.analysis.dry_run import entries_of
from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.explain.subjects import find_subject
from nodesmith.analysis.lint.linter import lint
from nodesmith.analysis.plan import forecast
from nodesmith.analysis.plan.planner import make_plan
from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.api import keys
from nodesmith.api.unstructured import merged
from nodesmith.inputs import load, read
from nodesmith.inputs.catalogue import InputCatalogue
from nodesmith.inputs.gates import add_gated_objects, gate_notices
from nodesmith.inputs.model import build_model
from nodesmith.planning.controller_status import ControllerStatus
from nodesmith.planning.policy import Policy
from nodesmith.report.explain import in_depth, overview
from nodesmith.report.html.pages import plan_page
from nodesmith.report.plan import as_text
from tests.analysis.plan.test_plan import PROTECTED, with_claim
from tests.controllers.provisioning.test_reservations import with_reservation
from tests.support import manifests as m
from tests.support.cluster.model import NOW, SMALL, flat, ready_node, replicas, stamp
from tests.support.controllers.gates import ALL_GATES
from tests.support.inputs.sources import saved, told

FUSE = "example.com/fuse"
DRA = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}
S2 = m.among(keys.INSTANCE_TYPE, "s2")


@pytest.fixture
def source_of(tmp_path):
    def source(*manifests, types=SMALL):
        reading = read([saved(tmp_path, m.node_class(), *flat(manifests))], None, None)
        return build_model(dataclasses.replace(reading, taken_at=NOW), InputCatalogue(types, "test"))

    return source


@pytest.fixture
def plan_for(source_of):
    return lambda *manifests, policy=ALL_GATES, **options: plan_of(source_of(*manifests, **options), policy)


@pytest.fixture
def explained(source_of):
    def explain(name, *manifests, policy=ALL_GATES, **options):
        source = source_of(*manifests, **options)
        shut_out = add_gated_objects(source.cluster, source.objects, policy)
        subject = find_subject(source.cluster, name, shut_out)
        found = make_explanation(source.cluster, policy, subject, shut_out=shut_out)
        assert in_depth(found).count(f"{subject.kind}/{subject.name} {found.items[0].summary}") == 1
        (item,) = found.items
        return item

    return explain


def plan_of(source, policy=ALL_GATES):
    notices = list(gate_notices(add_gated_objects(source.cluster, source.objects, policy)))
    return make_plan(source.cluster, policy, notices=notices)


def codes(item):
    return [why.code for why in item.reasons]


def drifted(name, **options):
    """An s4, which a pool that allows only s2 has drifted from."""
    return ready_node(name, "s4", **options)


def unhealthy(name, minutes, **options):
    node = ready_node(name, **options)
    node[1]["status"]["conditions"] = [{"type": "Ready", "status": "False", "lastTransitionTime": stamp(-60 * minutes)}]
    return node


def spare(places, cpu="1", name="spare"):
    return [m.buffer(name, replicas=places), m.stored_template(name, cpu)]


def test_static_nodes_come_first_then_pods_then_buffers(plan_for):
    plan = plan_for(m.pool("fixed", S2, replicas=1), m.pool(), replicas("web", 2, "2"), spare(3))
    assert [(x.node_pool, x.static, len(x.pods), x.buffers) for x in plan.launches] == [
        ("fixed", True, 1, {}),
        ("default", False, 1, {}),
        ("default", False, 0, {"default/spare": 3}),
    ]
    assert sum(node.after.pods for node in plan.nodes) == 2
    assert plan.complete
    for text in (as_text(plan), plan_page(plan), json.dumps(msgspec.to_builtins(plan))):
        assert "placeholder" not in text
    assert "3 places of buffer default/spare" in as_text(plan)
    assert "3 places of buffer default/spare" in plan_page(plan)


def test_a_large_static_pool_is_filled_in_one_round_and_an_absurd_one_is_cut_short(plan_for, monkeypatch):
    plan = plan_for(m.pool(replicas=101))
    assert (len(plan.launches), plan.later, plan.notices) == (101, [], [])
    assert len({entry.gist for entry in entries_of(plan) if entry.message == "would launch a node"}) == 101
    monkeypatch.setattr(forecast, "MOST_STATIC_LAUNCHES", 100)
    plan = plan_for(m.pool(replicas=10**9))
    assert (plan.node_count.settled, "a plan stops after 100" in plan.notices[0]) == (100, True)


def test_a_scale_down_ignores_budgets_and_waits_for_protected_pods(plan_for, explained):
    held = ready_node("a", pods=replicas("job", 1, **PROTECTED))
    given = m.pool(replicas=0, budgets=[{"nodes": "0"}]), held, ready_node("b")
    plan = plan_for(given)
    assert [(r.node, r.reason.code, len(r.waits_for)) for r in plan.removals] == [
        ("b", "ScaledDown", 0),
        ("a", "ScaledDown", 1),
    ]
    assert (plan.node_count.settled, plan.moves, plan.later) == (1, [], [])
    assert "a waits: pod default/job-0" in as_text(plan)
    assert "ScaledDown" in plan_page(plan)
    assert [entry.fields["remove"] for entry in entries_of(plan) if "delete" in entry.message] == [["b"], ["a"]]
    assert codes(explained("node/a", given)) == ["ScaledDown", "DoNotDisrupt"]


def test_static_drift_is_one_for_one_within_the_limit(plan_for, explained):
    given = m.pool("default", S2, replicas=2, limits={"nodes": 3}), drifted("a"), drifted("b")
    plan = plan_for(given)
    rounds = [plan.moves, *(round_.moves for round_ in plan.later)]
    assert [[(move.remove, len(move.launches)) for move in moves] for moves in rounds] == [[(["a"], 1)], [(["b"], 1)]]
    assert (plan.node_count.settled, "launch s2" in as_text(plan)) == (2, True)
    assert "replaced by s2" in explained("node/a", given).reasons[0].message


@pytest.mark.parametrize(("policy", "limit", "code"), [(ALL_GATES, 1, "LimitReached"), (Policy(), 2, "GateOff")])
def test_a_drifted_static_node_says_what_holds_it(explained, policy, limit, code):
    given = m.pool("default", S2, replicas=1, limits={"nodes": limit}), drifted("a")
    assert codes(explained("node/a", given, policy=policy)) == [code]
    pool = explained("nodepool/default", given, policy=policy)
    assert (pool.replicas, codes(pool).count(code)) == (1, 1)


def test_an_empty_static_node_is_kept_by_its_replicas_alone(explained):
    item = explained("node/a", m.pool(replicas=1, budgets=[{"nodes": "0"}]), ready_node("a"))
    assert ([(why.code, why.fix) for why in item.reasons], item.saving) == (
        [("NodePoolStatic", "lower spec.replicas")],
        None,
    )


def test_whatever_a_gate_keeps_out_is_told(plan_for, explained, tmp_path):
    given = m.pool(replicas=1), m.overlay("o", price="9"), *spare(1)
    plan, warnings = plan_for(given, policy=Policy()), []
    assert plan.launches == []
    assert [notice.rpartition(" ")[2] for notice in plan.notices] == [
        "NodeOverlay=true",
        "CapacityBuffer=true",
        "StaticCapacity=true",
    ]
    for name in ("nodeoverlay/o", "capacitybuffer/spare"):
        assert codes(explained(name, given, policy=Policy())) == ["GateOff"]
    lint([saved(tmp_path, *given)], None, warnings.append, {"NodeOverlay": True})
    assert sorted(warnings) == sorted(plan.notices[1:])


def test_a_buffer_keeps_an_empty_node_and_shrinks_one_that_is_too_large(plan_for, explained):
    given = m.pool(), ready_node("a", "s4"), spare(4)
    assert (plan_for(given).node_count.settled, plan_for(given).blockers[0].reason.code) == (1, "HeldForBuffer")
    node = explained("node/a", given)
    assert ("HeldForBuffer" in codes(node), "Removable" in codes(node), node.saving) == (True, False, 0)
    buffer = explained("capacitybuffer/default/spare", given)
    assert (buffer.places, buffer.nodes) == (4, {"a": 4})
    plan = plan_for(m.pool(), ready_node("a", "s16"), spare(2))
    (move,) = plan.moves
    assert [(x.instance_type, x.pods, x.buffers) for x in move.launches] == [("s2", [], {"default/spare": 2})]
    assert (move.waves, plan.later, plan.complete) == ([], [], True)


def test_faults_of_overlays_and_buffers_are_notices_and_reasons(plan_for, explained, source_of):
    given = m.pool(), m.overlay("a", price="1"), m.overlay("b", price="2"), m.buffer("lost", replicas=1), spare(1, "64")
    assert [notice.partition(":")[0] for notice in plan_for(given).notices] == [
        "nodeoverlay a is not applied",
        "capacitybuffer default/lost keeps no room",
        "capacitybuffer default/spare lacks some of its room",
    ]
    assert codes(explained("nodeoverlay/a", given)) == ["Conflict"]
    assert codes(explained("capacitybuffer/lost", given)) == ["PodTemplateNotFound"]
    assert codes(explained("capacitybuffer/spare", given)) == ["Resolved", "InsufficientResources"]
    source = source_of(given)
    add_gated_objects(source.cluster, source.objects, ALL_GATES)
    assert "default/lost   keeps no room" in overview(make_explanation(source.cluster, ALL_GATES))


def test_overlays_set_prices_and_capacity_by_pool(plan_for, explained):
    cheap = m.overlay("cheap", m.among(keys.NODE_POOL, "a"), priceAdjustment="-50%", capacity={FUSE: "4"})
    plan = plan_for(m.pool("a"), m.pool("b"), cheap, replicas("web", 4, "4", requests={FUSE: "1"}))
    assert [(x.node_pool, x.instance_type, x.price) for x in plan.launches] == [("a", "s16", 0.35)]
    assert plan.cost.lower_bound == pytest.approx(0.35)
    heavy = m.overlay("heavy", m.among(keys.INSTANCE_TYPE, "s4"), price="1", weight=9)
    given = m.pool("a"), m.pool("b", S2), cheap, heavy, ready_node("n", pool="a")
    item = explained("nodeoverlay/cheap", given)
    assert (codes(item), item.node_pools, item.nodes) == (["Applied", "Outweighed"], ["a"], ["n"])
    assert [explained(f"nodepool/{name}", given).overlays for name in "ab"] == [["heavy", "cheap"], []]


def test_the_bound_counts_a_static_pool_that_is_cheaper_than_any_other(plan_for):
    s16 = m.among(keys.INSTANCE_TYPE, "s16")
    cost = plan_for(m.pool("default", S2), m.pool("fixed", s16, replicas=1), replicas("web", 8, "2")).cost
    assert cost.lower_bound == pytest.approx(cost.settled) == 0.70


def test_a_reservation_lowers_the_bound_by_its_size_and_says_when_it_is_full(plan_for, explained):
    types = with_reservation(1)
    cost = plan_for(m.pool(), replicas("web", 9, "2"), types=types).cost
    assert cost.lower_bound == pytest.approx(0.70, abs=1e-4)
    assert cost.lower_bound <= cost.settled
    taken = ready_node("a", "s2", capacity_type=keys.RESERVED, types=types, pods=replicas("db", 1, "2"))
    cost = plan_for(m.pool(), taken, replicas("web", 8, "2"), types=types).cost
    assert cost.lower_bound == pytest.approx(0.70, abs=1e-4)
    assert "ReservationFull" in codes(explained("nodepool/default", m.pool(), taken, types=types))
    assert "ReservationFull" not in codes(explained("nodepool/default", m.pool(), types=types))


def test_a_due_repair_takes_protected_pods_along(plan_for):
    plan = plan_for(m.pool(budgets=[{"nodes": "0"}]), unhealthy("a", 11, pods=replicas("job", 1, **PROTECTED)))
    assert [(r.node, r.reason.code, r.waits_for) for r in plan.removals] == [("a", "Unhealthy", [])]
    assert [launch.pods for launch in plan.launches] == [["default/job-0"]]
    assert [node.name for node in plan.nodes if node.after] == [plan.launches[0].name]


def test_an_unhealthy_node_says_when_it_is_replaced_or_why_not(explained):
    pool = m.pool(after="Never")
    assert explained("node/a", pool, unhealthy("a", 11)).going
    assert (explained("node/a", pool, unhealthy("a", 4)).reasons[-1].until - NOW).total_seconds() == 360
    assert "NodeRepair=true" in explained("node/a", pool, unhealthy("a", 11), policy=Policy()).reasons[-1].fix
    blocked = explained("node/a", pool, unhealthy("a", 11), unhealthy("b", 11))
    assert (blocked.going, codes(blocked)) == (False, ["NotReady", "NodeRepairBlocked", "Unhealthy"])


def test_a_pool_whose_launches_fail_says_so(explained):
    condition = {"type": "NodeRegistrationHealthy", "status": "False", "reason": "RegistrationFailed"}
    item = explained("nodepool/default", m.pool() | {"status": {"conditions": [condition]}})
    assert (item.registration_healthy, codes(item)[0]) == (False, "NodeRegistrationUnhealthy")


def test_a_pod_with_a_device_claim_gets_no_node_and_keeps_its_own(plan_for, explained):
    given = m.pool(), ready_node("a", "s16", pods=replicas("runs", 1, **DRA)), replicas("waits", 1, "16", **DRA)
    plan = plan_for(given)
    assert (plan.launches, plan.moves, plan.later) == ([], [], [])
    assert [codes(item) for item in plan.unschedulable] == [["DynamicResources"]]
    assert [blocker.reason.code for blocker in plan.blockers] == ["DynamicResources"]
    assert codes(explained("pod/waits-0", given))[0] == codes(explained("node/a", given))[0] == "DynamicResources"


@pytest.mark.parametrize(("respect", "nodes"), [(True, 2), (False, 1)])
def test_the_preference_policy_decides_how_many_nodes(plan_for, explained, respect, nodes):
    term = {"weight": 1, "podAffinityTerm": {"labelSelector": m.selects("web"), "topologyKey": keys.HOSTNAME}}
    pods = replicas("web", 2, affinity={"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}})
    policy = Policy(respect_preferences=respect)
    assert len(plan_for(m.pool(), pods, policy=policy).launches) == nodes
    assert len({explained(f"pod/web-{n}", m.pool(), pods, policy=policy).destination for n in range(2)}) == nodes


@pytest.mark.parametrize(("strict", "code"), [(True, "MinValues"), (False, "Launch")])
def test_the_min_values_policy_decides_whether_a_pod_runs(plan_for, explained, strict, code):
    given = m.pool("default", m.among(keys.INSTANCE_TYPE, "s2", "s16", minValues=2)), replicas("web", 1, "8")
    policy = Policy(strict_min_values=strict)
    assert len(plan_for(given, policy=policy).unschedulable) == strict
    assert codes(explained("pod/web-0", given, policy=policy)) == [code]


@pytest.mark.parametrize("anonymize", [False, True])
def test_a_snapshot_gives_the_same_plan_and_no_secret(source_of, tmp_path, anonymize):
    workload, template = m.deployment("acme-web", 4, "1", requests={FUSE: "1"}), m.stored_template("acme-spare", "3")
    for pod in (workload["spec"]["template"], template["template"]):
        pod["spec"]["containers"][0]["env"] = [{"name": "TOKEN", "value": "hunter2"}]
        pod["metadata"]["annotations"] = {"note": "hunter2"}
    record = {keys.PLANNED_FOR: '{"version":1,"pods":{}}'}
    source = source_of(
        [m.pool("default", labels={"team": "acme"}), m.pool("acme-fixed", S2, replicas=1), workload, template],
        m.overlay("acme-o", m.among("team", "acme"), priceAdjustment="-10%", capacity={FUSE: "2"}),
        [m.buffer("acme-a", deployment="acme-web", percentage=50), m.buffer("acme-spare", limits={"cpu": "6"})],
        with_claim(unhealthy("acme-sick", 11, labels={"team": "acme"}, annotations=record)),
        types=with_reservation(1),
    )
    (path := tmp_path / "snapshot.json").write_bytes(b"".join(snapshot_lines(source, anonymize=anonymize)))
    assert ("hunter2" in path.read_text(), "acme" in path.read_text()) == (False, not anonymize)
    first, again = plan_of(source), plan_of(load([path]))

    def gist(plan):
        launches = [(x.instance_type, x.price, x.static, len(x.pods), sum(x.buffers.values())) for x in plan.launches]
        return plan.cost, launches, len(plan.removals), plan.notices

    assert gist(first) == gist(again)
    assert (sum(sum(x.buffers.values()) for x in first.launches) > 0, len(first.removals)) == (True, 1)


def test_the_hint_for_a_full_dump_names_only_kinds_that_the_cluster_serves(source_of):
    bulletin = msgspec.json.encode(ControllerStatus(1, Policy(node_overlay=True))).decode()
    posted = source_of(
        merged(m.pool(), {"metadata": {"annotations": {keys.CONTROLLER_STATUS: bulletin}}}), ready_node("a")
    )
    assert told(posted, "no NodeOverlays, although")
    assert told(posted, "daemonsets,jobs,pods,nodeoverlays > dump.json")
    assert told(source_of(m.pool(), m.overlay("mine", price="1"), ready_node("a")), "daemonsets,jobs,pods > dump.json")
