"""Each check is tripped by a controller that breaks it. In the same cluster, the real controller trips none."""

import asyncio
import re
from datetime import timedelta

import pytest
from msgspec import structs

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import IDLE, RECENT_MOVES, RecentMovesRecord
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.taints import DISRUPTED_TAINT, FENCE_TAINT
from nodesmith.sim.observer import CONTROLLER
from tests.sim.world import node
from tests.support import manifests as m
from tests.support.sim.checked import violations

CASES = []
PROTECTED = {"annotations": {keys.DO_NOT_DISRUPT: "true"}}
WEB = m.deployment("web", 2, "1", affinity=m.apart_from("web"))
USUAL = (m.pool(), WEB)


def trips(pattern, *manifests):
    def register(rogue):
        CASES.append(pytest.param(pattern, manifests or USUAL, rogue, id=rogue.__name__))
        return rogue

    return register


@trips("Settles: .* is a rebuy for pod default/web")
async def buys_for_a_stranded_successor(checked):
    checked.mark(checked.claim_under("web"))
    await checked.api.evict(checked.pods("web")[0])
    await asyncio.sleep(5)
    checked.buy()
    await asyncio.sleep(60)


@trips(
    "Settles: .* is a rebuy for pod default/batch",
    m.pool("default", m.among(keys.INSTANCE_TYPE, "s2")),
    m.deployment("web", 1, "2", priorityClassName="system-cluster-critical"),
    m.deployment("batch", 1, "2"),
)
async def buys_for_the_victim_of_a_successor(checked):
    checked.mark(checked.claim_under("web"))
    await checked.api.evict(checked.pods("web")[0])
    await asyncio.sleep(20)
    checked.buy()
    await asyncio.sleep(60)


@trips("Settles: .* is a rebuy: with it, move m1 has bought more than newcomers request")
async def extends_a_move_beyond_its_newcomers(checked):
    checked.mark(checked.claim_under("web"), replacements=[])
    checked.cluster.apply(m.deployment("newcomer", 1, "500m"))
    await asyncio.sleep(5)
    for _ in range(2):  # the first is the newcomer's requests, rounded up to a whole pod
        assert not checked.checkers.violations
        checked.buy("s2", {keys.REPLACES: "m1"}, requests={"cpu": "1", "memory": "1Ti"})


@trips("Crash-only: move m1 had begun to evict, and a restart has dropped it")
async def drops_a_move_at_a_restart(checked):
    checked.mark(source := checked.claim_under("web"))
    await checked.api.evict(checked.pods("web")[0])
    await asyncio.sleep(5)
    checked.checkers.resume_deadlines(restarted=True)
    checked.unmark(source)


@trips(r"Settles: move m1 replaced nodes of \$0.1000 an hour.* with \$0.1000")
async def consolidates_for_no_gain(checked):
    source = checked.claim_under("web")
    checked.mark(source)
    await checked.launch(checked.buy("s2", {keys.REPLACES: "m1"}))
    checked.delete(kinds.NODE_CLAIM, source)


@trips("Settles: .* follows 4 rounds of buying and removing", m.pool(), m.deployment("huge", 1, "100"))
async def buys_and_removes_in_circles(checked):
    for move in range(5):
        claim = checked.buy()
        await checked.launch(claim)
        checked.mark(claim, "Empty", f"m{move}")
        checked.delete(kinds.NODE_CLAIM, claim)


@trips(r"Books once: .* on their way \(2\) outnumber their pods \(1\)")
async def buys_twice_for_one_pod(checked):
    checked.cluster.scale("web", 3)
    await asyncio.sleep(1)
    checked.buy()
    checked.buy()


async def _buy_and_nominate(checked):
    checked.cluster.apply(m.deployment("big", 3, "1500m"))
    await asyncio.sleep(1)
    claim = checked.buy("s8")
    await checked.launch(claim)
    for pod in checked.pods("big"):
        checked.say(pod, "Nominated", f"Pod should schedule on: nodeclaim/{claim.name}")
    await asyncio.sleep(40)
    return claim


@trips("Books once: nodeclaim bought-2 was bought when nodeclaim bought-1.* was still on its way")
async def gives_up_on_a_tainted_new_node(checked):
    await _buy_and_nominate(checked)
    checked.buy("s8")


@trips("Books once: nodeclaim bought-2 was bought when nodeclaim bought-1.* had been removed")
async def removes_a_node_that_is_held(checked):
    claim = await _buy_and_nominate(checked)
    checked.mark(claim, "Empty")
    checked.delete(kinds.NODE_CLAIM, claim)
    checked.buy("s8")


@trips("Never stuck: nodeclaim bought-1 is neither launched nor deleted")
async def forgets_a_claim(checked):
    checked.buy()
    await asyncio.sleep(700)


@trips("Never stuck: move m1 .* neither goes on nor rolls back")
async def forgets_a_move(checked):
    checked.mark(checked.claim_under("web"))
    await asyncio.sleep(1800)


@trips("Never stuck: .* is deleted and stays, though no rule holds it")
async def never_drains(checked):
    checked.cluster.delete(kinds.NODE_CLAIM, checked.claims[0].name)
    await asyncio.sleep(1200)


@trips(
    "Never stuck: .* has outlived its terminationGracePeriod",
    m.pool(template={"terminationGracePeriod": "1m"}),
    m.deployment("web", 1, **PROTECTED),
)
async def never_forces(checked):
    checked.cluster.delete(kinds.NODE_CLAIM, checked.claims[0].name)
    await asyncio.sleep(300)
    checked.cluster.scale("web", 2)
    await asyncio.sleep(700)


@trips("Never stuck: .* has expired and is not deleted", m.pool(template={"expireAfter": "10m"}), WEB)
async def ignores_expiry(checked):
    await asyncio.sleep(1500)


@trips("Never stuck: pod default/web.* holds nodeclaim/.* and is not bound there")
async def holds_a_place_that_the_scheduler_refuses(checked):
    checked.cluster.scale("web", 3)
    await asyncio.sleep(1)
    checked.say(checked.pods("web")[-1], "Nominated", f"Pod should schedule on: nodeclaim/{checked.claims[0].name}")
    await asyncio.sleep(2400)


@trips("Safe: .* has 2 going; its Drifted budget is 1", m.pool(budgets=[{"nodes": "10%"}]), WEB)
async def overspends_a_budget(checked):
    for claim in checked.claims:
        checked.mark(claim, "Drifted")


@trips("Safe: .* has 2 going; its Underutilized budget is 1", m.pool(budgets=[{"nodes": "1"}]), WEB)
async def overlooks_a_deleted_node_in_a_budget(checked):
    checked.cluster.delete(kinds.NODE_CLAIM, checked.claims[0].name)
    await asyncio.sleep(90)
    checked.mark(checked.claims[1])


@trips("Safe: .* budget is 0", m.pool(budgets=[{"nodes": "0", "schedule": "0 11 * * *", "duration": "3h"}]), WEB)
async def ignores_a_schedule(checked):
    checked.mark(checked.claims[0])


@trips(
    "Safe: .* has 8 cpu; its limit is 6", m.pool("default", m.among(keys.INSTANCE_TYPE, "s2"), limits={"cpu": 6}), WEB
)
async def exceeds_a_limit(checked):
    await checked.launch(checked.buy("s4"))


@trips("Safe: .* deleted despite PodDisruptionBudget default/web", *USUAL, m.pdb("web", maxUnavailable=0))
async def goes_round_a_pdb(checked):
    checked.mark(checked.claim_under("web"))
    checked.delete(kinds.POD, checked.pods("web")[0])


@trips("Safe: .* was evicted despite its do-not-disrupt", m.pool(), m.deployment("web", 1, **PROTECTED))
async def evicts_a_protected_pod(checked):
    checked.cluster.delete(kinds.NODE_CLAIM, checked.claims[0].name)
    await checked.api.evict(checked.pods("web")[0])


@trips("Safe: .* chosen for disruption despite do-not-disrupt on pod", m.pool(), m.deployment("web", 1, **PROTECTED))
async def chooses_a_node_with_a_protected_pod(checked):
    checked.mark(checked.claims[0], "Drifted")


@trips("Safe: .* chosen for disruption despite its do-not-disrupt")
async def chooses_a_protected_node(checked):
    checked.patch(kinds.NODE, checked.claims[0].status.node_name, {"metadata": PROTECTED})
    await asyncio.sleep(90)
    checked.mark(checked.claims[0])


@trips("Does no harm: pod default/lone has no controller", m.pool(), m.pod("lone"))
async def consolidates_a_bare_pod_away(checked):
    checked.mark(checked.claims[0])
    await checked.api.evict(checked.pods("lone")[0])


@trips("Safe: pod default/web.* was evicted from .* which is not leaving")
async def evicts_for_no_reason(checked):
    await checked.api.evict(checked.pods("web")[0])


@trips("Safe: .* was deleted in working order, in no move")
async def deletes_outside_a_move(checked):
    checked.delete(kinds.NODE_CLAIM, checked.claims[0])


@trips("Safe: the instance of .* was terminated under pod default/web")
async def terminates_before_draining(checked):
    checked.cluster.delete(kinds.NODE_CLAIM, checked.claims[0].name)
    await checked.cluster.provider.terminate(checked.claims[0].status.provider_id)


@trips("Safe: the instance of .* was terminated, though the claim is not deleted")
async def collects_a_claimed_instance(checked):
    await checked.cluster.provider.terminate(checked.claims[0].status.provider_id)


@trips("Safe: node theirs is not ours, and was deleted", m.pool(), node("theirs"))
async def deletes_a_foreign_node(checked):
    checked.delete(kinds.NODE, checked.cluster.get(kinds.NODE, "theirs"))


@trips("Safe: pod .* from node theirs, which is not ours", m.pool(), node("theirs"), m.deployment("web", 1))
async def drains_a_foreign_node(checked):
    await checked.api.evict(checked.pods("web")[0])


@trips("Explains: pod default/web.* waits with no event")
async def says_nothing_of_a_pod(checked):
    checked.cluster.scale("web", 3)
    await asyncio.sleep(400)


@trips("Explains: pod default/web.* is said to wait for nodeclaim/nowhere, now gone")
async def nominates_a_claim_that_is_gone(checked):
    checked.cluster.scale("web", 3)
    await asyncio.sleep(1)
    checked.say(checked.pods("web")[-1], "Nominated", "Pod should schedule on: nodeclaim/nowhere")
    await asyncio.sleep(400)


@trips("Explains: .* is deleted and stays, with no condition that says why")
async def says_nothing_of_a_drain(checked):
    checked.cluster.delete(kinds.NODE_CLAIM, checked.claims[0].name)
    await asyncio.sleep(400)


@trips("Explains: nodeclaim bought-1.* stays with no event")
async def says_nothing_of_a_node(checked):
    claim = checked.buy()
    instance = await checked.launch(claim)
    await asyncio.sleep(40)
    name = checked.cluster.provider.machines[instance.provider_id].node_name
    checked.patch(kinds.NODE, name, {"metadata": {"labels": {keys.INITIALIZED: "true"}}})
    await asyncio.sleep(800)


@trips("Explains: .* is said to stay for pod default/old, now gone")
async def blames_a_pod_that_is_gone(checked):
    checked.say(checked.claims[0], "DisruptionBlocked", "a place is held for pod default/old")
    await asyncio.sleep(800)


@trips("Explains: .* is said to stay until 2026-01-06T12:04:00Z, now past")
async def blames_a_wait_that_is_over(checked):
    checked.say(checked.claims[0], "DisruptionBlocked", "it backs off (until 2026-01-06T12:04:00Z)")
    await asyncio.sleep(900)


@trips("Crash-only: nodeclaim .* was released before its instance was gone")
async def releases_a_claim_early(checked):
    checked.cluster.delete(kinds.NODE_CLAIM, checked.claims[0].name)
    checked.patch(kinds.NODE_CLAIM, checked.claims[0].name, {"metadata": {"finalizers": None}})


@trips("Crash-only: instance .* has outlived its claim")
async def leaks_an_unreported_launch(checked):
    claim = checked.buy()
    await checked.launch(claim)
    checked.delete(kinds.NODE_CLAIM, claim)
    checked.patch(kinds.NODE_CLAIM, claim.name, {"metadata": {"finalizers": None}})
    await asyncio.sleep(700)


@trips("Crash-only: .* has outlived its instance")
async def keeps_a_claim_with_no_instance(checked):
    checked.cluster.provider.interrupt(checked.claims[0].status.provider_id)
    await asyncio.sleep(900)


@trips(f"Crash-only: node .* keeps the taint {DISRUPTED_TAINT.key}")
async def rolls_back_by_half(checked):
    checked.mark(checked.claims[0])
    checked.unmark(checked.claims[0], untaint=False)
    await asyncio.sleep(400)
    assert checked.checkers.record.rollbacks == 1


@trips(f"Crash-only: node .* keeps the taint {keys.FENCE}")
async def leaves_a_fence(checked):
    checked.cluster.nodes.taint(checked.claims[0].status.node_name, FENCE_TAINT, CONTROLLER)
    await asyncio.sleep(400)


@trips(f"Crash-only: node .* keeps the label {keys.EXCLUDE_FROM_LOAD_BALANCERS}")
async def leaves_a_node_out_of_load_balancers(checked):
    labels = {keys.EXCLUDE_FROM_LOAD_BALANCERS: "karpenter"}
    checked.patch(kinds.NODE, checked.claims[0].status.node_name, {"metadata": {"labels": labels}})
    await asyncio.sleep(400)


@trips("Drop-in: nodeclaim bought-1 was given a hash that Karpenter would take for drift")
async def hashes_in_its_own_way(checked):
    checked.buy("s2", {keys.POOL_HASH: "1"})


@trips("Drop-in: nodeclaim .* was called drifted, though it has its pool's hash")
async def sees_drift_where_there_is_none(checked):
    drifted = {"type": "Drifted", "status": "True", "reason": "NodePoolDrifted", "message": ""}
    checked.server.set_conditions(kinds.NODE_CLAIM, checked.claims[0].name, [drifted], CONTROLLER)


def _karpenters_pool():
    pool = m.pool()
    pool["metadata"]["annotations"][keys.POOL_HASH] = "1"
    return pool


@trips("Drop-in: a consolidation evicted pod .* during the takeover-grace", _karpenters_pool(), WEB)
async def consolidates_straight_after_a_takeover(checked):
    checked.mark(checked.claim_under("web"))
    await checked.api.evict(checked.pods("web")[0])


def say_it_waits(checked, minutes, saving="0.01"):
    until = format_time(checked.cluster.clock.now() + timedelta(minutes=minutes))
    message = (
        f"replacing it would save ${saving} an hour, and moving 1 pod would cost $1.00, so it waits (until {until})"
    )
    checked.say(checked.claim_under("web"), "Unconsolidatable", f"The node stays: {message}")


@trips("Never stuck: .* still waits for a move that was said to pay by now")
async def misses_the_time_that_it_gave(checked):
    say_it_waits(checked, 1)
    await asyncio.sleep(600)


@trips("Never stuck: .* still waits for a move that was said to pay by now")
async def keeps_naming_a_later_time(checked):
    for _ in range(8):
        say_it_waits(checked, 4)
        await asyncio.sleep(180)


@trips(
    r"Never stuck: .* waits, though replacing it would save \$0.60 an hour and clearly pays",
    m.pool("default", m.among(keys.INSTANCE_TYPE, "s16")),
    m.deployment("web", 1),
)
async def sits_on_a_clear_win(checked):
    say_it_waits(checked, 600, saving="0.60")
    await asyncio.sleep(1500)


@trips("Never stuck: .* and clearly pays", m.pool(settings=m.EVERY_SAVING), WEB)
async def waits_though_evictions_are_free(checked):
    say_it_waits(checked, 600)
    await asyncio.sleep(1500)


@trips("Settles: move m1 began in a steady cluster, and no wait had announced it")
async def consolidates_unannounced(checked):
    await asyncio.sleep(2700)
    checked.mark(checked.claim_under("web"))
    await asyncio.sleep(60)


@trips("Crash-only: nodeclaim .* has lost the time for which its room was unused")
async def begins_a_wait_again(checked):
    claim = checked.claim_under("web")
    record = structs.replace(IDLE.read(claim), since=checked.cluster.clock.now())
    checked.patch(kinds.NODE_CLAIM, claim.name, {"metadata": {"annotations": IDLE.entry(record)}})


@trips("Crash-only: nodepool default has lost the recent moves of web")
async def forgets_a_recent_move(checked):
    for workload in ("web", "db"):
        record = RecentMovesRecord(1, {workload: checked.cluster.clock.now() + timedelta(hours=1)})
        checked.patch(kinds.NODE_POOL, "default", {"metadata": {"annotations": RECENT_MOVES.entry(record)}})


@pytest.mark.parametrize(("pattern", "manifests", "rogue"), CASES)
def test_a_broken_controller_trips_the_check(pattern, manifests, rogue):
    async def story(checked):
        await checked.take_over()
        await rogue(checked)

    found = violations(manifests, story)
    assert any(re.match(pattern, violation) for violation in found), found


@pytest.mark.parametrize("manifests", list({repr(case.values[1]): case.values[1] for case in CASES}.values()))
def test_the_real_controller_trips_none_in_the_same_clusters(manifests):
    async def story(checked):
        await asyncio.sleep(200)
        for claim in checked.claims[:1]:
            checked.cluster.delete(kinds.NODE_CLAIM, claim.name)
        await asyncio.sleep(2400)

    assert violations(manifests, story) == []
