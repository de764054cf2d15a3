"""No move loses work, and the place of a pod that comes back late is kept."""

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import DEPLOYMENT, JOB, NODE_CLAIM, POD
from tests.support import manifests as m
from tests.support.cluster.model import owned
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import ONLY_S4, PROTECTED, names, oversized
from tests.support.controllers.world import virtual

IGNORES = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
SLOW_TO_STOP = {f"{keys.OWN_PREFIX}stop-time": "20s"}


async def drifted_replicas():
    world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
    for node in await world.add_nodes("s4", "s4", "s4"):
        await world.place(node, m.deployment("web", len(world.pods()) + 1, "3"))
    world.drift()
    return world


def failures(world, job="train"):
    return world.cluster.get(JOB, f"default/{job}").status.failed


@pytest.mark.parametrize(
    ("workload", "settings", "stays"),
    [
        (m.job("train", backoffLimit=0), {}, True),
        (m.job("train", backoffLimit=0, restart="OnFailure"), {}, True),
        (m.job("train", 7), {}, True),
        (owned(m.pod("step", restartPolicy="Never"), "Workflow", "w"), {}, True),
        (m.job("train", 2), {}, False),
        (m.job("train", 8, backoffLimit=0, podFailurePolicy=IGNORES), {}, False),
        (m.job("train", backoffLimit=0, annotations={keys.SAFE_TO_EVICT: "true"}), {}, False),
        (m.job("train", backoffLimit=0), {"consolidate-bare-pods": "true"}, False),
    ],
)
@virtual
async def test_work_that_would_be_lost_blocks_its_node(workload, settings, stays):
    world, big = await oversized(frozen_pool(settings=settings), pod=workload)
    await world.settles()
    assert (big in names(world), "WorkWouldBeLost" in world.staying(), world.launches) == (stays, stays, int(not stays))


@pytest.mark.parametrize("budget", ["1", "100%"])
@virtual
async def test_all_moves_share_a_jobs_retries(budget):
    world = Layout()
    await world.add_nodes(*["s8"] * 6)
    world.apply(m.job("train", 12, "100m", backoffLimit=5))
    await world.thaw({"nodes": budget})
    await world.settles(minutes=60)
    assert (0 < failures(world) <= 5, len(world.running("train"))) == (True, 12)


@virtual
async def test_a_job_that_uses_its_last_retry_stops_the_move():
    world, big = await oversized(pod=m.job("train", 2, backoffLimit=2))
    await world.until(lambda: world.marked)
    world.patch(JOB, "default/train", {"status": {"failed": 1}}, status=True)
    await world.settles()
    assert (big in names(world), failures(world), world.evictions) == (True, 1, [])


@virtual
async def test_a_busy_node_keeps_pods_that_run_to_completion():
    world, big = await oversized(frozen_pool(after="10m"), pod=m.job("train", 2, run_time="4m", completions=60))
    await world.run(minutes=90)
    assert (names(world), world.evictions) == ({big}, [])


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("workload", [m.job("train", 5, "300m"), m.job("train", 9, "200m", podFailurePolicy=IGNORES)])
@virtual
async def test_room_is_kept_through_a_jobs_back_off(workload, restarts):
    world, _ = await oversized(frozen_pool(settings=m.EVERY_SAVING), pod=workload)
    await world.until(lambda: world.evictions)
    if restarts:
        await world.run(seconds=10)
        await world.restart()
    await world.until(lambda: len(world.running("train")) == workload["spec"]["parallelism"])
    assert (world.launches, world.rollbacks) == (1, [])


@pytest.mark.parametrize("restarts", [False, True])
@virtual
async def test_room_is_kept_for_a_job_whose_node_was_deleted(restarts):
    world = Layout()
    old, spare = await world.add_nodes("s2", "s2")
    await world.place(old, m.job("train", 5, "300m"))
    world.delete(NODE_CLAIM, world.claims[0].name)
    await world.thaw()
    if restarts:
        await world.restart()
    await world.settles()
    assert (names(world), len(world.claims_ever)) == ({spare}, 2)


@virtual
async def test_a_pod_from_before_the_eviction_is_no_successor():
    world = Layout(frozen_pool("default", ONLY_S4, after="0s", settings=m.EVERY_SAVING))
    full, source = await world.add_nodes("s4", "s4")
    await world.place(full, m.deployment("anchor", 1, "2", annotations=PROTECTED))
    await world.place(source, m.job("train", 1, "1500m", completions=5))
    await world.run(seconds=10)
    world.network.lags[POD] = 20
    await world.place(full, m.job("train", 2, "1500m", completions=5))
    world.patch(JOB, "default/train", {"status": {"failed": 2}}, status=True)
    world.edit_pool("default", {"disruption": {"budgets": [{"nodes": "1"}]}})
    await world.run(minutes=10)
    assert (len(world.evictions), len(world.claims_ever)) == (1, 2)


@pytest.mark.parametrize(("annotations", "minutes"), [(PROTECTED, 120), ({}, 11)])
@virtual
async def test_do_not_disrupt_lasts_while_the_pod_stops(annotations, minutes):
    worker = {"annotations": annotations | {f"{keys.OWN_PREFIX}stop-time": "2h"}, "terminationGracePeriodSeconds": 9000}
    pool = frozen_pool(template={"terminationGracePeriod": "10m"})
    world, _ = await oversized(pool, pod=m.deployment("worker", 1, "15", **worker))
    world.scale("worker", 0)
    began = world.seconds
    await world.until(lambda: not world.instances, seconds=9000)
    assert round((world.seconds - began) / 60) == minutes


@pytest.mark.parametrize(
    ("run_time", "period", "hours", "evictions"), [("3h", None, 3, 0), ("Never", None, 24, 1), ("Never", "2h", 2, 1)]
)
@virtual
async def test_drift_waits_for_work_that_would_be_lost(run_time, period, hours, evictions):
    pool = frozen_pool(after="Never", template={"terminationGracePeriod": period} if period else {})
    world, big = await oversized(pool, pod=m.job("train", run_time=run_time, backoffLimit=0))
    world.drift()
    await world.run(minutes=60 * hours - 5)
    assert (big in names(world), world.staying()) == (True, {"WorkWouldBeLost"})
    await world.run(minutes=10)
    assert (big in names(world), len(world.evictions)) == (False, evictions)


@virtual
async def test_drift_takes_a_bare_pods_node_last():
    world = Layout(frozen_pool("default", ONLY_S4, after="Never"))
    first, second = await world.add_nodes("s4", "s4")
    await world.place(first, m.pod("bare", "3"))
    await world.place(second, m.deployment("web", 1, "3"))
    world.drift()
    await world.thaw({"nodes": "1"})
    await world.settles()
    assert [pod.spec.node_name for pod in world.evictions] == [second, first]


@pytest.mark.parametrize("drifts", [False, True])
@pytest.mark.parametrize("replicas", [2, 30])
@virtual
async def test_critical_pods_go_once_the_others_have_stopped(drifts, replicas):
    world = Layout(frozen_pool(after="Never" if drifts else "30s"))
    (big,) = await world.add_nodes("s16")
    dns = m.deployment("dns", 1, "1", priorityClassName="system-cluster-critical")
    await world.place(big, dns, m.deployment("web", replicas, "100m", annotations=SLOW_TO_STOP))
    if drifts:
        world.drift()
    await world.thaw()
    await world.until(lambda: any(pod.metadata.labels["app"] == "dns" for pod in world.evictions))
    assert not [pod for pod in world.pods("web") if pod.spec.node_name == big]
    await world.settles()
    assert (big in names(world), world.rollbacks) == (False, [])


@pytest.mark.parametrize("restarts", [False, True])
@virtual
async def test_a_source_keeps_the_room_of_a_pod_that_cannot_be_created(restarts):
    world, big = await oversized(pod=m.deployment("web", 1, "1", annotations={keys.SUCCESSOR_FIRST: "false"}))
    accept = world.cluster.webhooks.refuse()
    await world.until(lambda: world.evictions)
    for _ in range(4):
        await (world.restart() if restarts else world.run())
        await world.run(minutes=30)
    assert (names(world), world.staying()) == ({big}, {"SuccessorMissing"})
    accept()
    await world.settles()
    assert (world.fleet, [c for c in world.claims if keys.OWNERS in c.metadata.annotations]) == (["s2"], [])


@virtual
async def test_that_room_is_let_go_once_the_pod_is_not_wanted():
    world, _ = await oversized()
    world.cluster.webhooks.refuse()
    await world.until(lambda: world.rollbacks)
    world.scale("web", 0)
    await world.run(minutes=2)
    assert not world.instances


@virtual
async def test_a_drain_stalls_while_no_successor_can_be_created():
    world = await drifted_replicas()
    accept = world.cluster.webhooks.refuse((DEPLOYMENT, "default/web"))
    await world.thaw({"nodes": "1"})
    await world.until(lambda: world.rollbacks)
    await world.run(minutes=120)
    assert ([line["cause"] for line in world.rollbacks], len(world.running("web"))) == (["DrainTimeout"], 2)
    accept()
    await world.settles(minutes=60)
    assert not any(claim.status.is_true("Drifted") for claim in world.claims)


@virtual
async def test_a_roll_buys_for_successors_that_are_larger():
    world = Layout(frozen_pool(after="Never"))
    for node in await world.add_nodes("s2", "s2", "s2"):
        await world.place(node, m.deployment("web", len(world.pods()) + 1, "1500m"))
    world.cluster.webhooks.enlarge({"cpu": "3"})
    world.drift()
    await world.thaw({"nodes": "1"})
    await world.settles()
    # Only the first replacement is too small.
    assert (world.fleet, len(world.evictions), world.launches, world.rollbacks) == (["s4"] * 3, 3, 4, [])


@virtual
async def test_consolidation_does_not_try_again_with_successors_that_are_larger():
    world, big = await oversized(m.pdb("web", maxUnavailable=1), pod=m.deployment("web", 2, "500m"))
    world.cluster.webhooks.enlarge({"cpu": "7"})
    await world.settles(minutes=120)
    assert (names(world), len(world.evictions), len(world.rollbacks)) == ({big}, 1, 1)


@virtual
async def test_a_missing_successor_does_not_keep_the_hung_node_that_it_waits_for():
    world = Layout(frozen_pool("default", m.among(keys.INSTANCE_TYPE, "s2", "s16")))
    hung, big = await world.add_nodes("s2", "s16")
    await world.place(hung, m.stateful_set("db", 1, "1500m"))
    await world.run(seconds=10)
    await world.place(big, m.stateful_set("db", 2, "1500m"))
    await world.thaw()
    await world.until(lambda: world.marked)
    world.cluster.nodes.set_unhealthy(hung, "Ready", "Unknown")
    await world.run(minutes=30)
    assert "SuccessorMissing" in world.staying()
    await world.settles(minutes=90)
    assert (hung in names(world), sum(pod.ready for pod in world.running("db"))) == (False, 2)


@virtual
async def test_a_drifted_node_that_waits_for_its_work_takes_other_pods_and_is_not_consolidated():
    world = Layout(frozen_pool(), frozen_pool("web"))
    (jobs,), (web,) = await world.add_nodes("s16"), await world.add_nodes("s2", pool="web")
    await world.place(jobs, m.job("train", backoffLimit=0))
    await world.place(web, m.deployment("web", 1, "1"))
    world.edit_pool("default", {"template": {"metadata": {"labels": {"image": "2"}}}})
    await world.run(minutes=1)
    await world.thaw()
    await world.run(minutes=30)
    assert (names(world), world.launches, world.rollbacks) == ({jobs}, 0, [])


@virtual
async def test_a_move_whose_replacement_is_late_evicts_no_more_of_an_owner_that_is_short():
    world = await drifted_replicas()
    world.cluster.webhooks.refuse((DEPLOYMENT, "default/web"))
    await world.thaw({"nodes": "1"})
    await world.until(lambda: world.evictions)
    await world.thaw({"nodes": "3"})
    await world.run(minutes=60)
    assert len(world.running("web")) == 2
