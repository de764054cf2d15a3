"""What looks like a broken promise, and is none."""

import asyncio

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.core.taints import FENCE_TAINT
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET
from nodesmith.sim.observer import CONTROLLER, USER
from tests.sim.checkers.test_harm import count
from tests.support import manifests as m
from tests.support.sim.checked import violations

WEB = m.deployment("web", 2, "1", affinity=m.apart_from("web"))
_DUMPED = (kinds.NODE_POOL, kinds.NODE_CLAIM, kinds.NODE, DEPLOYMENT, REPLICA_SET, kinds.POD, kinds.PDB)


@pytest.mark.parametrize("seconds", [0.5, 1.1, 10, 27, 32, 100.1, 103, 125, 140, 160, 200.5, 232, 250, 280, 300])
def test_a_run_may_end_at_any_moment_and_another_start_from_its_dump(seconds):
    slow = m.deployment("slow", 6, "1500m", annotations={"nodesmith.dev/stop-time": "20s"})
    dump = []

    async def first(checked):
        loop = asyncio.get_running_loop()
        loop.call_later(100, lambda: checked.cluster.delete(kinds.NODE_CLAIM, checked.claim_under("slow").name))
        loop.call_later(200, checked.cluster.scale, "slow", 1)
        await asyncio.sleep(seconds)
        dump.extend(checked.server.body(kind, obj.key) for kind in _DUMPED for obj in checked.cluster.all(kind))

    async def second(checked):
        await asyncio.sleep(3600)
        assert all(pod.ready for pod in checked.cluster.all(kinds.POD))

    assert violations([m.pool(), WEB, slow, m.pdb("slow", maxUnavailable=2)], first) == []
    assert violations(dump, second) == []


def test_a_launch_for_a_newcomer_in_mid_move_is_no_rebuy():
    async def story(checked):
        await checked.take_over()
        checked.mark(checked.claim_under("web"))
        await checked.api.evict(checked.pods("web")[0])
        checked.cluster.apply(m.deployment("big", 1, "8"))
        await asyncio.sleep(5)
        checked.say(checked.pods("big")[0], "Nominated", f"Pod should schedule on: nodeclaim/{checked.buy('s8').name}")
        await asyncio.sleep(60)

    assert violations([m.pool(), WEB], story) == []


def test_a_launch_for_a_drifted_nodes_pod_is_no_rebuy():
    async def story(checked):
        await checked.take_over()
        checked.mark(checked.claim_under("web"), "Drifted")
        await checked.api.evict(checked.pods("web")[0])
        await asyncio.sleep(5)
        checked.buy()
        await asyncio.sleep(60)

    assert violations([m.pool(), WEB], story) == []


def test_a_budget_that_was_only_just_lowered_binds_nobody_yet():
    async def story(checked):
        await checked.take_over()
        checked.server.patch(kinds.NODE_POOL, "default", {"spec": {"disruption": {"budgets": [{"nodes": "0"}]}}}, USER)
        await asyncio.sleep(5)
        checked.mark(checked.claims[0])

    assert violations([m.pool(), WEB], story) == []


@pytest.mark.parametrize(("reason", "expected"), [("Empty", 0), ("Drifted", 1)])
def test_a_node_that_a_rule_has_long_held_counts_against_all_budgets_but_empty(reason, expected):
    async def story(checked):
        await asyncio.sleep(100)
        checked.cluster.delete(kinds.NODE_CLAIM, checked.claims[0].name)
        await asyncio.sleep(3600)
        await checked.take_over()
        checked.mark(checked.claims[1], reason)

    found = violations([m.pool(budgets=[{"nodes": "1"}]), WEB, m.pdb("web", maxUnavailable=0)], story)
    assert ["budget is 1" in violation for violation in found] == [True] * expected


def test_the_user_may_choose_force():
    async def story(checked):
        await asyncio.sleep(200)
        checked.cluster.delete(kinds.NODE_CLAIM, doomed := checked.claims[0].name)
        await asyncio.sleep(600)
        assert doomed not in [claim.name for claim in checked.claims]

    protected = m.deployment("web", 1, annotations={keys.DO_NOT_DISRUPT: "true"})
    pool = m.pool(template={"terminationGracePeriod": "2m"})
    assert violations([pool, protected, m.pdb("web", maxUnavailable=0)], story) == []


def test_a_wait_counts_from_its_start_however_long_the_quiet_before_it():
    async def story(checked):
        await asyncio.sleep(7200)
        checked.cluster.provider.interrupt(checked.claims[0].status.provider_id)
        await asyncio.sleep(600)

    assert violations([m.pool(), WEB], story) == []


def test_no_deadline_runs_while_the_controller_is_down():
    async def story(checked):
        await checked.take_over()
        checked.checkers.suspend_deadlines()
        checked.cluster.scale("web", 3)
        await asyncio.sleep(3600)
        checked.simulation.start()
        checked.checkers.resume_deadlines()
        await asyncio.sleep(600)

    assert violations([m.pool(), WEB], story) == []


@pytest.mark.parametrize(("seconds_after", "leftovers"), [(240, 0), (400, 1)])
def test_a_fence_is_no_leak_for_a_while_after_the_briefest_move(seconds_after, leftovers):
    async def story(checked):
        await checked.take_over()
        fenced, source = checked.claims
        checked.cluster.nodes.taint(fenced.status.node_name, FENCE_TAINT, CONTROLLER)
        await asyncio.sleep(200.5)
        checked.mark(source)
        checked.unmark(source)
        await asyncio.sleep(seconds_after)

    assert sum("Crash-only" in violation for violation in violations([m.pool(), WEB], story)) == leftovers


@pytest.mark.parametrize(("more", "stale"), [("", 0), ("; it holds a place for pod default/old", 1)])
def test_the_cause_of_a_rollback_may_name_a_pod_that_has_gone_since(more, stale):
    async def story(checked):
        await checked.take_over()
        backoff = "a move was rolled back, because pod default/old found no other node (until 2026-01-06T18:00:00Z)"
        checked.say(checked.claims[0], "DisruptionBlocked", backoff + more)
        await asyncio.sleep(800)

    assert sum("now gone" in violation for violation in violations([m.pool(), WEB], story)) == stale


@pytest.mark.parametrize(("status", "twice"), [(None, 1), ("False", 0), ("Unknown", 0)])
def test_a_new_node_that_has_fallen_ill_is_no_longer_on_its_way(status, twice):
    async def story(checked):
        await checked.take_over()
        checked.cluster.scale("web", 3)
        await asyncio.sleep(1)
        instance = await checked.launch(checked.buy())
        await asyncio.sleep(40)
        if status:
            checked.cluster.nodes.set_unhealthy(
                checked.cluster.provider.machines[instance.provider_id].node_name, "Ready", status
            )
        checked.buy()

    assert sum("Books once" in violation for violation in violations([m.pool(), WEB], story)) == twice


def test_a_launch_for_a_pod_that_a_newcomer_preempted_on_a_source_is_no_rebuy():
    async def story(checked):
        await checked.take_over()
        checked.mark(checked.claim_under("low"))
        urgent = {"priorityClassName": "system-cluster-critical", "tolerations": [{"operator": "Exists"}]}
        checked.cluster.apply(m.deployment("urgent", 1, "1500m", **urgent))
        await asyncio.sleep(120)
        (refused,) = (pod for pod in checked.pods("low") if pod.unschedulable)
        checked.say(refused, "Nominated", f"Pod should schedule on: nodeclaim/{checked.buy('s2').name}")
        await asyncio.sleep(60)

    assert violations([m.pool(), m.deployment("low", 1, "1500m")], story) == []


@pytest.mark.parametrize(("most", "second", "found"), [("2", 0, 0), ("2", 1, 1), ("1", 0, 1)])
def test_the_marks_of_one_plan_may_be_written_in_any_order(most, second, found):
    async def rogue(checked):
        checked.mark(checked.claims[0], began="2026-01-06T12:00:00Z")
        checked.mark(checked.claims[1], "Drifted", "m2", began=f"2026-01-06T12:00:0{second}Z")

    pool = m.pool(after="Never", budgets=[{"nodes": "1", "reasons": ["Drifted"]}, {"nodes": most}])
    assert count("Safe: .* budget", [pool, WEB], rogue) == found
