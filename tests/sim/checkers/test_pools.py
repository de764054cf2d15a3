"""Limits, weights and nodes that stay NotReady: what a broken controller trips, and the near misses."""

import asyncio

import pytest

from nodesmith.api import keys, kinds
from nodesmith.sim.observer import USER
from tests.sim.checkers.test_harm import SAFE_TO_EVICT, SMALL, call_drifted, count
from tests.support import manifests as m


def web(replicas, **options):
    return m.deployment("web", replicas, "1500m", **options)  # one fills an s2


def limited(cpu, **options):
    return m.pool("default", SMALL, limits={"cpu": cpu}, **options)


async def replace(checked, source, move, reason="Drifted", **options):
    checked.mark(source, reason, move)
    await checked.launch(claim := checked.buy("s2", {keys.REPLACES: move}, **options))
    return claim


def set_limit(checked, cpu):
    checked.server.patch(kinds.NODE_POOL, "default", {"spec": {"limits": {"cpu": cpu}}}, USER)


@pytest.mark.parametrize(("cpu", "moves", "broken"), [(4, "aa", 0), (4, "ab", 1), (6, "ab", 0)])
def test_a_pool_passes_its_limit_for_one_move_at_a_time(cpu, moves, broken):
    async def rogue(checked):
        for source, move in zip(checked.claims, moves, strict=True):
            await replace(checked, source, move)

    assert count("Safe: .* its limit is", [limited(cpu), web(2)], rogue) == broken


@pytest.mark.parametrize(("planned", "broken"), [(["bought-2"], 1), ([], 0)])
def test_only_a_move_that_is_under_way_may_add_to_what_a_rollback_left(planned, broken):
    async def rogue(checked):
        first, second = checked.claims
        await replace(checked, first, "a")
        checked.unmark(first)
        checked.mark(second, "Drifted", "b", replacements=planned)
        await checked.launch(checked.buy("s2", {keys.REPLACES: "b"}))

    assert count("Safe: .* another move had left", [limited(4), web(2)], rogue) == broken


@pytest.mark.parametrize(("cpu", "broken"), [(4, 1), (6, 0)])
def test_a_pending_pod_does_not_get_the_share_of_a_source_that_may_come_back(cpu, broken):
    async def rogue(checked):
        checked.mark(checked.claims[0])
        await checked.launch(checked.buy())

    assert count("Safe: .* and the sources of moves, .* its limit is", [limited(cpu), web(2)], rogue) == broken


def test_a_limit_of_nothing_launches_no_replacement():
    async def rogue(checked):
        set_limit(checked, 0)
        await asyncio.sleep(90)
        await replace(checked, checked.claims[0], "m1")

    assert count("Safe: .* its limit is 0", [limited(2), web(1)], rogue) == 1


@pytest.mark.parametrize(("cpu", "stuck"), [(2, 1), (4, 0)])
def test_the_excess_of_a_rollback_must_go(cpu, stuck):
    async def rogue(checked):
        await replace(checked, source := checked.claims[0], "m1")
        await asyncio.sleep(40)
        for node in checked.cluster.all(kinds.NODE):
            checked.patch(kinds.NODE, node.name, {"metadata": {"labels": {keys.INITIALIZED: "true"}}})
        checked.unmark(source)
        await asyncio.sleep(900)

    assert count("Never stuck: .* left empty by a rollback", [limited(cpu, after="Never"), web(1)], rogue) == stuck


@pytest.mark.parametrize(("cpu", "stuck"), [(4, 1), (2, 0)])
def test_a_drifted_node_is_not_held_by_a_limit_that_its_pool_keeps(cpu, stuck):
    async def rogue(checked):
        set_limit(checked, cpu)
        call_drifted(checked, checked.claims[0])
        checked.say(checked.claims[0], "Unconsolidatable", "nodepool default is at its limit")
        await asyncio.sleep(900)

    assert count("Never stuck: .* stays for its own pool's limit", [limited(4), web(2)], rogue) == stuck


@pytest.mark.parametrize(
    ("cpu", "weight", "reason", "broken"),
    [(4, 1, "Underutilized", 1), (2, 1, "Underutilized", 0), (4, 50, "Underutilized", 0), (4, 1, "Drifted", 0)],
)
def test_a_consolidation_keeps_pods_in_the_heavier_pool(cpu, weight, reason, broken):
    async def rogue(checked):
        checked.cluster.apply(m.pool("other", weight=weight))
        set_limit(checked, cpu)
        await asyncio.sleep(90)
        await replace(checked, checked.claims[0], "m1", reason, pool="other")

    assert count("Safe: .* that the heavier default can keep", [limited(4, weight=50), web(2)], rogue) == broken


def sicken(checked, nodes=1):
    for claim in checked.claims[:nodes]:
        checked.cluster.nodes.set_unhealthy(claim.status.node_name, "Ready", "False")
    return checked.claims[:nodes]


def protect(checked):
    annotations = {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}}
    checked.server.patch(kinds.NODE, checked.claims[0].status.node_name, annotations, USER)


def close_budget(checked):
    checked.server.patch(kinds.NODE_POOL, "default", {"spec": {"disruption": {"budgets": [{"nodes": "0"}]}}}, USER)


def add_local_volume(checked):
    term = {"matchExpressions": [m.among(keys.HOSTNAME, checked.claims[0].status.node_name)]}
    disk = {"metadata": {"name": "disk"}, "spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}}
    checked.server.create(kinds.VOLUME, disk, USER)
    checked.server.create(kinds.VOLUME_CLAIM, {"metadata": {"name": "data"}, "spec": {"volumeName": "disk"}}, USER)


def sicken_two_more(checked):
    for claim in checked.claims[-2:]:
        checked.cluster.nodes.set_unhealthy(claim.status.node_name, "Ready", "False")


HOLDS = [
    (protect, "do-not-disrupt"),
    (close_budget, "budget is 0"),
    (add_local_volume, "the volume of persistentvolumeclaim default/data"),
    (sicken_two_more, "3 of the 10 nodes"),
    (lambda checked: checked.cluster.pause(), "paused"),
]
TEN_NODES = [m.pool("default", SMALL), web(10)]


@pytest.mark.parametrize(("hold", "words"), HOLDS)
def test_a_held_node_stays_however_long_it_is_not_ready(hold, words):
    async def rogue(checked):
        [sick] = sicken(checked)
        hold(checked)
        await asyncio.sleep(4500)
        checked.delete(kinds.NODE_CLAIM, sick)

    assert count(f"Safe: .* deleted as unhealthy.*{words}", TEN_NODES, rogue) == 1
    assert count("Never stuck: .* stays NotReady", TEN_NODES, rogue) == 0


@pytest.mark.parametrize(
    ("minutes", "restart", "nodes", "broken"),
    [(59, False, 1, 1), (60, False, 1, 0), (60, True, 1, 1), (60, False, 2, 1)],
)
def test_nodes_that_are_not_ready_go_after_an_hour_and_one_at_a_time(minutes, restart, nodes, broken):
    async def rogue(checked):
        sick = sicken(checked, nodes)
        await asyncio.sleep(600)
        checked.checkers.resume_deadlines(restarted=restart)
        await asyncio.sleep(minutes * 60 - 600)
        for claim in sick:
            checked.delete(kinds.NODE_CLAIM, claim)

    assert count("Safe: .* deleted as unhealthy", TEN_NODES, rogue) == broken


def test_a_node_that_is_not_ready_does_not_go_as_empty_either():
    async def rogue(checked):
        [sick] = sicken(checked)
        await asyncio.sleep(1800)
        checked.mark(sick, "Empty")

    assert count("Safe: .* is NotReady and was chosen for disruption", TEN_NODES, rogue) == 1


def test_a_node_that_stays_not_ready_must_go():
    async def rogue(checked):
        sicken(checked)
        await asyncio.sleep(4500)

    assert count("Never stuck: .* stays NotReady and is not deleted", TEN_NODES, rogue) == 1


@pytest.mark.parametrize(("after", "stuck"), [("30s", 1), ("Never", 0)])
def test_an_empty_node_does_not_wait_for_one_that_is_not_ready(after, stuck):
    async def rogue(checked):
        sicken(checked)
        checked.cluster.scale("web", 0)
        await asyncio.sleep(1500)

    assert (
        count("Never stuck: .* is empty, and stays while", [m.pool("default", SMALL, after=after), web(2)], rogue)
        == stuck
    )


@pytest.mark.parametrize(
    ("reason", "minutes", "pod_stays", "broken"),
    [("Empty", 5, False, 1), ("Empty", 11, True, 0), ("Drifted", 11, True, 1), ("Drifted", 11, False, 0)],
)
def test_a_node_that_is_not_ready_counts_against_budgets_for_a_while(reason, minutes, pod_stays, broken):
    async def rogue(checked):
        sicken(checked)
        await asyncio.sleep(minutes * 60)
        checked.mark(checked.claims[1], reason)

    tolerations = [{"key": keys.NOT_READY, "operator": "Exists", "effect": "NoExecute"}] if pod_stays else []
    manifests = [m.pool("default", SMALL, budgets=[{"nodes": "1"}]), web(2, tolerations=tolerations)]
    assert count("Safe: .* budget is 1", manifests, rogue) == broken


ALWAYS_ALLOW = {"unhealthyPodEvictionPolicy": "AlwaysAllow"}
TOLERANT = {"tolerations": [{"operator": "Exists"}]}


def batch(action="Count", **options):
    policy = {"rules": [{"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    return m.job("work", template=TOLERANT, podFailurePolicy=policy, **options)


@pytest.mark.parametrize(
    ("work", "stuck"),
    [
        ([batch("FailJob")], 0),
        ([batch("FailJob", annotations=SAFE_TO_EVICT)], 1),
        ([batch(backoffLimit=0)], 0),
        ([batch(backoffLimit=1)], 1),
        ([batch("Ignore", backoffLimit=0)], 1),
        ([m.pod("work", **TOLERANT)], 0),
        ([m.deployment("work", 1, **TOLERANT), m.pdb("work", minAvailable=1)], 0),
        ([m.deployment("work", 1, **TOLERANT), m.pdb("work", minAvailable=1, **ALWAYS_ALLOW)], 1),
    ],
)
def test_a_node_that_is_not_ready_may_stay_for_a_pdb_or_for_work_that_would_be_lost(work, stuck):
    async def rogue(checked):
        checked.cluster.nodes.set_unhealthy(checked.pods("work")[0].spec.node_name, "Ready", "Unknown")
        await asyncio.sleep(4500)

    assert count("Never stuck: .* stays NotReady and is not deleted", [*TEN_NODES, *work], rogue) == stuck


@pytest.mark.parametrize(("before", "broken"), [(4, 1), (6, 0)])
def test_a_replacement_may_add_to_what_a_rollback_left_under_a_higher_limit(before, broken):
    async def rogue(checked):
        first, second = checked.claims
        await replace(checked, first, "a")
        set_limit(checked, 4)
        await asyncio.sleep(90)
        checked.unmark(first)
        checked.mark(second, "Drifted", "b", replacements=["bought-2"])
        await checked.launch(checked.buy("s2", {keys.REPLACES: "b"}))

    assert count("Safe: .* another move had left", [limited(before), web(2)], rogue) == broken
