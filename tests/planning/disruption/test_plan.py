"""One plan after another, on a model."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from nodesmith.api import keys
from nodesmith.planning.disruption.admit import NO_SAFE_ORDER, prove
from nodesmith.planning.disruption.effort import SearchCache, SearchEffort, SearchLimits
from nodesmith.planning.disruption.methods import consolidation, variations
from nodesmith.planning.disruption.placement import CostLowerBound
from nodesmith.planning.disruption.plan import plan_disruption
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.moves.partitions import partitions
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.packing.choice import first_fit
from nodesmith.planning.placement.pending import pending_groups
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from nodesmith.scheduling.filter_index import NodeFilterIndex
from tests.support import manifests as m
from tests.support.cluster import model


def consolidatable_node(name, instance_type, pods, **options):
    claim, *rest = model.ready_node(name, instance_type, pods=pods, **options)
    claim["status"]["conditions"] += model.conditions("Consolidatable")
    return [claim, *rest]


def test_a_move_that_began_and_ended_between_two_plans_is_in_nobodys_way():
    # Replicas that tolerate every taint move one at a time, so all but the first find another move in their way.
    pods = model.replicas("web", 24, "1", tolerations=[{"operator": "Exists"}], affinity=m.apart_from("web"))
    nodes = [consolidatable_node(f"n{number}", "s4", [pod]) for number, pod in enumerate(pods)]
    pool = m.pool(budgets=[{"nodes": "100%"}])
    cluster, memory = model.build(pool, nodes), SearchCache()
    first = plan_disruption(cluster, Policy(), ObservedState(), cache=memory)
    assert first.moves
    assert memory.congestion.get("default")

    model.apply(cluster, consolidatable_node("late", "s4", model.replicas("late", 1, "3900m")))
    assert plan_disruption(cluster, Policy(), ObservedState(), cache=memory).moves


@pytest.mark.parametrize(
    ("flags", "occupied", "code"),
    [
        ({}, True, None),
        ({"guessed": True}, True, "PriceUnknown"),
        ({"guessed": True}, False, None),
        ({"shifted": True}, True, "ZonalShift"),
        ({"shifted": True}, False, "ZonalShift"),
    ],
)
def test_a_guessed_price_or_a_shifted_zone_holds_a_node(flags, occupied, code):
    types = [replace(t, offerings=tuple(replace(o, **flags) for o in t.offerings)) for t in model.SMALL]
    result = plan_disruption(
        model.build(consolidatable_node("a", "s4", model.replicas("web", int(occupied))), types=types),
        Policy(),
        ObservedState(),
    )
    assert [why.code for reasons in result.reasons.values() for why in reasons] == ([code] if code else [])
    assert len(result.moves) == (code is None)


def teams(count, cpu, *manifests, size=40, selector=True):
    """Pools of s4 nodes with one pod on each."""
    manifests = list(manifests)
    for team in (f"team-{number}" for number in range(count)):
        rules = {"nodeSelector": {keys.NODE_POOL: team}} if selector else {}
        manifests.append(m.pool(team, m.among(keys.INSTANCE_TYPE, "s4"), budgets=[{"nodes": "10%"}]))
        for number, pod in enumerate(model.replicas(team, size, cpu, **rules)):
            manifests.append(consolidatable_node(f"{team}-{number}", "s4", [pod], pool=team))
    return model.build(manifests)


@pytest.mark.parametrize(("selector", "sizes"), [(True, [8, 8]), (False, [16])])
def test_many_nodes_go_in_one_move_for_each_partition_and_up_to_the_budgets(selector, sizes):
    found = plan_disruption(teams(2, "1", size=80, selector=selector), Policy(), ObservedState())
    assert [len(move.sources) for move in found.moves] == sizes
    assert Counter(node.pool_name for move in found.moves for node in move.sources) == {"team-0": 8, "team-1": 8}
    assert {reasons[0].code for reasons in found.reasons.values()} == {"BudgetInUse"}


def test_many_full_nodes_are_all_judged_at_once():
    found = plan_disruption(teams(1, "3900m", size=100), Policy(), ObservedState())
    assert Counter(reasons[0].code for reasons in found.reasons.values()) == {"NoCheaperOption": 100}
    assert (found.moves, found.cut_short) == ([], False)


@pytest.mark.parametrize(("cpu", "more_to_do"), [("3900m", False), ("1", True)])
def test_a_look_at_some_nodes_judges_those_alone_and_starts_nothing(cpu, more_to_do):
    found = plan_disruption(teams(1, cpu), Policy(), ObservedState(), only={"team-0-3", "gone"})
    assert ([node.name for node in found.reasons], found.moves, found.cut_short) == (["team-0-3"], [], more_to_do)


def test_pods_are_on_one_partition_if_they_share_a_node_or_count_each_other():
    def on(team, **rules):
        return model.replicas(team, 1, nodeSelector={"team": team}, **rules)

    nodes = [model.ready_node(team, labels={"team": team}) for team in "abcd"]
    both = model.replicas("e", 1, affinity=m.on_nodes([m.among("team", "c", "e")]))
    cluster = model.build(nodes, on("a"), on("b", affinity=m.apart_from("a", keys.ZONE)), on("c"), on("d"), both)
    states = list(cluster.nodes.values())
    index = NodeFilterIndex([state.shape for state in states])
    found = partitions({state.pod.name[0]: [state.cls] for state in cluster.unbound}, states, index)
    named = sorted(("".join(sorted(own.groups)), "".join(node.name for node in own.nodes)) for own in found)
    assert named == [("ab", "ab"), ("ce", "c"), ("d", "d")]


def test_a_look_that_runs_out_of_steps_calls_for_a_full_plan():
    assert plan_disruption(
        teams(1, "1", size=2), Policy(), ObservedState(), only={"team-0-0"}, limits=SearchLimits(pods=0)
    ).cut_short


@pytest.mark.parametrize(("nodes", "purchases", "proofs"), [(99, 40, 12), (2000, 20, 6), (4000, 0, 0), (9000, 0, 0)])
def test_a_large_cluster_has_less_to_spare_and_as_many_purchases_for_nodes_that_may_pay(nodes, purchases, proofs):
    effort = SearchEffort(SearchLimits(), nodes)
    assert sum(effort.spend_spare_proof() for _ in range(99)) == proofs
    assert sum(effort.has_purchases_to_spare and effort.spend_purchase() for _ in range(99)) == purchases
    assert sum(effort.find_a_purchase() and effort.spend_purchase() for _ in range(99)) == 60 - purchases


@pytest.mark.parametrize(("cpu", "going"), [("300m", 24), ("3", 0)])
def test_many_nodes_that_the_budget_allows_go_together_only_if_all_their_pods_fit(cpu, going):
    found = plan_disruption(teams(1, cpu, size=240), Policy(), ObservedState())
    assert sum(len(move.sources) for move in found.moves) == going


def test_pods_that_are_arriving_in_another_pool_postpone_no_partition():
    claim, *_ = model.ready_node("new", "s4", pool="other")
    claim["status"] = {}
    arrival = model.replicas("late", 1, "3900m", nodeSelector={keys.NODE_POOL: "other"})
    moves = plan_disruption(teams(2, "1", m.pool("other"), claim, arrival), Policy(), ObservedState()).moves
    assert {node.pool_name for move in moves for node in move.sources} == {"team-0", "team-1"}


@pytest.mark.parametrize("seed", range(30))
def test_no_purchase_that_beats_a_price_costs_less_than_its_lower_bound(seed):
    random = Random(seed)
    sizes = [(cpu, cpu * gib) for cpu in (1, 2, 4, 8, 16) for gib in (2, 8)]
    types = [m.instance_type(f"t{c}-{g}", c, g, (c + g / 8) * random.uniform(0.7, 1.3)) for c, g in sizes]
    apps = [
        model.replicas(
            f"app{n}", random.randint(1, 3), f"{random.randint(1, 40)}00m", memory=f"{random.randint(1, 9)}Gi"
        )
        for n in range(random.randint(1, 4))
    ]
    cluster = model.build(m.pool(), [model.pending(pod) for pods in apps for pod in pods], types=types)
    launches = plan_provisioning(cluster, Policy(), ObservedState()).launches
    cost, groups = sum(launch.price for launch in launches), pending_groups(cluster.unbound)
    lower_bound = CostLowerBound(LaunchOptions(cluster, list(cluster.pools.values()), groups))
    least = lower_bound.of({group.cls: len(group.pods) for group in groups}, cost + 1e-6)
    assert cost / 3 < least <= cost + 1e-9


def test_the_merges_of_one_pool_leave_purchases_for_the_single_nodes_of_the_next():
    limits = SearchLimits(purchases=3)
    halves = model.replicas("half", 70, "2100m", nodeSelector={keys.NODE_POOL: "a"})
    lone = model.replicas("lone", 1, nodeSelector={keys.NODE_POOL: "z"})
    nodes = [consolidatable_node(f"a-{number}", "s4", [pod], pool="a") for number, pod in enumerate(halves)]
    pools = [m.pool("a", budgets=[{"nodes": "3"}]), m.pool("z")]
    cluster = model.build(pools, nodes, consolidatable_node("roomy", "s16", lone, pool="z"))
    moves = plan_disruption(cluster, Policy(), ObservedState(), limits=limits).moves
    assert "roomy" in [node.name for move in moves for node in move.sources]


@pytest.mark.parametrize(("provable", "saving"), [(True, 3), (False, 2.6)])
def test_the_node_with_the_waste_goes_alone_and_is_replaced_if_its_deletion_has_no_proof(provable, saving, monkeypatch):
    types = [m.instance_type("c4", 4, 16, 0.4), m.instance_type("dear", 4, 16, 3)]
    nodes = [consolidatable_node(f"n{n}", "c4", model.replicas(f"app{n}", 3, "1200m"), types=types) for n in range(5)]
    nodes.append(consolidatable_node("dear", "dear", model.replicas("small", 1, "300m"), types=types))
    monkeypatch.setattr(
        variations,
        "prove",
        lambda planning, own: prove(planning, own) if provable or own.launches else NO_SAFE_ORDER,
    )
    (move,) = plan_disruption(
        model.build(m.pool(settings=m.EVERY_SAVING), nodes, types=types), Policy(), ObservedState()
    ).moves
    assert (move.source_names, move.saving) == (("dear",), pytest.approx(saving))


def thinly_spread(pools):
    """21 pods on 7 nodes in each pool. The best value first costs $2.20, a merge $2.10, and the best choice $2.04."""
    sizes = {4: 0.40, 6: 0.57, 10: 0.90, 14: 1.30}
    types = [m.instance_type(f"c{cpu}", cpu, 4 * cpu, price) for cpu, price in sizes.items()]
    manifests = [m.pool(pool, settings=m.EVERY_SAVING) for pool in pools]
    for pool in pools:
        pods = model.replicas(pool, 21, "990m", nodeSelector={keys.NODE_POOL: pool})
        manifests += [consolidatable_node(f"{pool}{n}", "c4", pods[n::7], pool=pool, types=types) for n in range(7)]
    return model.build(manifests, types=types)


def bills_after_one_plan(cluster):
    return [round(7 * 0.40 - move.saving, 2) for move in plan_disruption(cluster, Policy(), ObservedState()).moves]


def test_one_plan_chooses_thoroughly_for_one_repacking():
    assert bills_after_one_plan(thinly_spread("ab")) == [2.04, 2.1]


def test_a_second_choice_that_is_costlier_is_not_taken(monkeypatch):
    monkeypatch.setattr(
        consolidation, "pack_thoroughly", lambda problem: first_fit(replace(problem, room=problem.room * 0.6))
    )
    assert bills_after_one_plan(thinly_spread("a")) == [2.1]


def test_a_move_that_pays_and_has_no_proof_is_not_hidden_by_one_that_waits(monkeypatch):
    monkeypatch.setattr(variations, "prove", lambda planning, own: NO_SAFE_ORDER)
    nodes = (
        consolidatable_node("roomy", "s16", model.replicas("web", 1, "1")),
        consolidatable_node("crowded", "s2", model.replicas("api", 100, "20m", memory="1Mi")),
    )
    found = plan_disruption(model.build(m.pool(settings={"eviction-price": "0.15"}), nodes), Policy(), ObservedState())
    codes = {node.name: [why.code for why in reasons] for node, reasons in found.reasons.items()}
    assert codes["roomy"][0] == "NoSafeOrder"
