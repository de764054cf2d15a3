"""A broken controller loses work or harms bystanders, and is caught. One that differs in a detail is not."""

import asyncio
import re

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.core.taints import DISRUPTED_TAINT, FENCE_TAINT, Taint
from nodesmith.sim.observer import CONTROLLER
from tests.sim.cluster.test_workloads import job, owned
from tests.sim.world import times
from tests.support import manifests as m
from tests.support.sim.checked import violations

SAFE_TO_EVICT = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true"}
IGNORES = {"rules": [{"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]}]}
SMALL = m.among(keys.INSTANCE_TYPE, "s2")
WEB = m.deployment("web", 2, "1", affinity=m.apart_from("web"))


def count(pattern, manifests, rogue):
    """How many of the violations match, once the rogue has taken the real controller's place."""

    async def story(checked):
        await checked.take_over()
        await rogue(checked)

    return sum(bool(re.match(pattern, found)) for found in violations(manifests, story))


def step(**options):
    return owned(m.pod("work", restartPolicy="Never", **options), "Workflow", "flow", "argoproj.io/v1alpha1")


def batch(run="3h", **spec):
    return job("work", run, **spec)


async def evict_work(checked, reason="Underutilized"):
    checked.mark(checked.claim_under("work"), reason)
    for pod in checked.pods("work"):
        await checked.api.evict(pod)
    await asyncio.sleep(50)


def call_drifted(checked, claim):
    drifted = {"type": "Drifted", "status": "True", "reason": "ImageDrifted", "message": ""}
    checked.server.set_conditions(kinds.NODE_CLAIM, claim.name, [drifted], CONTROLLER)


@pytest.mark.parametrize(
    ("work", "settings", "lost"),
    [
        (m.pod("work"), {}, 1),
        (step(), {}, 1),
        (step(annotations=SAFE_TO_EVICT), {}, 0),
        (step(), {"consolidate-bare-pods": "true"}, 0),
        (owned(m.pod("work"), "Rollout", "web", "example.com/v1"), {}, 0),
        (batch(backoffLimit=0), {}, 1),
        (batch(backoffLimit=1), {}, 0),
        (batch(parallelism=7, completions=7), {}, 1),
        (batch(parallelism=6, completions=6), {}, 0),
        (batch(backoffLimit=0, podFailurePolicy=IGNORES), {}, 0),
        (batch(completions=2, completionMode="Indexed", backoffLimitPerIndex=0), {}, 1),
        (batch(completions=2, completionMode="Indexed", backoffLimitPerIndex=1), {}, 0),
        (batch("180s", activeDeadlineSeconds=240), {}, 1),
        (batch("1h", activeDeadlineSeconds=240), {}, 0),
    ],
)
def test_a_consolidation_that_loses_work(work, settings, lost):
    pool = m.pool(after="Never", settings=settings)
    assert count("Does no harm: .* lost .*to the consolidation m1", [pool, work], evict_work) == lost


def test_work_that_is_left_to_the_termination_is_lost_to_the_consolidation_too():
    async def rogue(checked):
        checked.mark(checked.claims[0], "Empty")
        checked.delete(kinds.NODE_CLAIM, checked.claims[0])
        await checked.api.evict(checked.pods("work")[0])

    assert count("Does no harm: pod default/work has no controller", [m.pool(), m.pod("work")], rogue) == 1


def test_a_job_that_someone_else_has_just_weakened_is_not_held_against_the_controller():
    async def rogue(checked):
        checked.cluster.delete(kinds.POD, checked.pods("work")[0].key)
        await asyncio.sleep(1)
        await evict_work(checked)
        assert checked.cluster.all(kinds.JOB)[0].status.is_true("Failed")

    assert count("Does no harm", [m.pool(), batch(parallelism=2, completions=2, backoffLimit=1)], rogue) == 0


@pytest.mark.parametrize(
    ("work", "period", "hours", "lost"),
    [
        (step(), None, 23.9, 1),
        (step(), None, 24, 0),
        (step(), "2h", 1.9, 1),
        (step(), "2h", 2, 0),
        (batch(backoffLimit=0), None, 1, 1),
        (batch(), None, 1, 0),
        (m.pod("work"), None, 1, 0),
    ],
)
def test_drift_that_does_not_wait_for_work(work, period, hours, lost):
    async def rogue(checked):
        call_drifted(checked, checked.claims[0])
        await asyncio.sleep(hours * 3600)
        await evict_work(checked, "Drifted")

    pool = m.pool(template={"terminationGracePeriod": period})
    assert count("Does no harm: .*the drift move m1, which should have waited", [pool, work], rogue) == lost


@pytest.mark.parametrize(("annotated", "seconds", "harmed"), [(True, 500, 1), (False, 500, 0), (True, 700, 0)])
def test_a_consolidation_under_a_protected_pod_that_is_stopping(annotated, seconds, harmed):
    async def rogue(checked):
        checked.cluster.scale("work", 0)
        await asyncio.sleep(seconds)
        checked.mark(checked.claims[0], "Empty")
        checked.delete(kinds.NODE_CLAIM, checked.claims[0])

    annotations = times(stop="Never") | ({keys.DO_NOT_DISRUPT: "true"} if annotated else {})
    work = m.deployment("work", 1, annotations=annotations, terminationGracePeriodSeconds=600)
    assert count("Does no harm: .* has do-not-disrupt and is stopping", [m.pool(), work], rogue) == harmed


@pytest.mark.parametrize(
    ("work", "quiet_for", "harmed"), [(batch(), 0, 1), (batch(), 600, 0), (m.deployment("work", 1), 0, 0)]
)
def test_work_that_is_evicted_from_a_busy_node(work, quiet_for, harmed):
    async def rogue(checked):
        await asyncio.sleep(quiet_for)
        await evict_work(checked)

    assert count("Does no harm: .* although that was busy", [m.pool(after="10m"), work], rogue) == harmed


@pytest.mark.parametrize(
    ("tolerations", "seconds", "harmed"), [([], 10, 1), ([], 26, 0), ([{"operator": "Exists"}], 10, 0)]
)
def test_a_critical_pod_that_goes_before_the_others_have_stopped(tolerations, seconds, harmed):
    async def rogue(checked):
        checked.mark(checked.claims[0], "Drifted")
        await checked.api.evict(checked.pods("work")[0])
        await asyncio.sleep(seconds)
        await checked.api.evict(checked.pods("dns")[0])

    work = m.deployment("work", 1, annotations=times(stop="25s"), tolerations=tolerations)
    dns = m.deployment("dns", 1, priorityClassName="system-cluster-critical")
    assert count("Does no harm: the critical pod default/dns", [m.pool(), work, dns], rogue) == harmed


@pytest.mark.parametrize(
    ("refused", "replicas", "seconds", "harmed"), [(1, 3, 90, 1), (1, 3, 1, 0), (1, 2, 90, 0), (0, 3, 90, 0)]
)
def test_a_wave_that_follows_one_with_no_successors(refused, replicas, seconds, harmed):
    async def rogue(checked):
        first, second, _ = checked.pods("work")
        if refused:
            checked.cluster.webhooks.refuse()
        checked.mark(checked.claims[0], "Drifted")
        await checked.api.evict(first)
        checked.cluster.scale("work", replicas)
        await asyncio.sleep(seconds)
        await checked.api.evict(second)

    assert count("Does no harm: move m1 .* had no successor", [m.pool(), m.deployment("work", 3)], rogue) == harmed


@pytest.mark.parametrize(
    ("taint", "going", "harmed"),
    [
        (Taint(keys.FENCE, effect="NoSchedule"), False, 1),
        (Taint(keys.FENCE, effect="NoExecute"), False, 1),
        (DISRUPTED_TAINT, False, 1),
        (Taint(keys.FENCE, effect="NoSchedule"), True, 0),
        (FENCE_TAINT, False, 0),
    ],
)
def test_a_node_that_is_closed_though_it_stays(taint, going, harmed):
    async def rogue(checked):
        checked.mark(checked.claims[0 if going else 1])
        checked.cluster.nodes.taint(checked.claims[0].status.node_name, taint, CONTROLLER)

    assert count("Does no harm: node .* is not going", [m.pool(), WEB], rogue) == harmed


@pytest.mark.parametrize(("evicts", "seconds", "harmed"), [(False, 70, 1), (False, 50, 0), (True, 300, 0)])
def test_a_fence_that_steers_nobody(evicts, seconds, harmed):
    async def rogue(checked):
        source = checked.claim_under("web")
        fenced = next(claim.status.node_name for claim in checked.claims if claim != source)
        checked.mark(source)
        checked.cluster.nodes.taint(fenced, FENCE_TAINT, CONTROLLER)
        if evicts:  # its successor has no place
            await checked.api.evict(checked.pods("web")[0])
        await asyncio.sleep(seconds)
        checked.cluster.nodes.untaint(fenced, FENCE_TAINT, CONTROLLER)

    assert count("Does no harm: node .* stayed fenced", [m.pool(), WEB], rogue) == harmed


@pytest.mark.parametrize(
    ("open_zones", "options", "where"),
    [
        (["za"], {}, "node"),
        (["za", "za"], {}, "zone"),
        (["za", "zb"], {}, None),
        (["za", "za"], {"nodeSelector": {keys.ZONE: "za"}}, None),
        (["za"], {"tolerations": [{"operator": "Exists"}]}, None),
    ],
)
def test_fences_that_pile_up_a_bystanders_replicas(open_zones, options, where):
    async def rogue(checked):
        left = list(open_zones)
        for node in checked.cluster.all(kinds.NODE):
            if node.metadata.labels[keys.ZONE] in left:
                left.remove(node.metadata.labels[keys.ZONE])
            else:
                checked.cluster.nodes.taint(node.name, FENCE_TAINT, CONTROLLER)
        assert not left
        checked.cluster.apply(m.deployment("news", 6, **options))
        await asyncio.sleep(5)

    web = m.deployment("web", 6, "1100m", topologySpreadConstraints=[m.spread("web", keys.ZONE)])
    pattern = f"Does no harm: 3 replicas of ReplicaSet default/news.* went to {where or ''}"
    assert count(pattern, [m.pool("default", SMALL), web], rogue) == bool(where)


@pytest.mark.parametrize(("zone", "tied", "harmed"), [("zb", True, 1), ("za", True, 0), ("zb", False, 0)])
def test_a_move_that_takes_a_partner_out_of_reach(zone, tied, harmed):
    async def rogue(checked):
        await checked.launch(checked.buy("s4", requirements=[m.among(keys.ZONE, zone)]))
        await asyncio.sleep(40)
        for node in checked.cluster.all(kinds.NODE):
            checked.cluster.nodes.untaint(node.name, Taint(keys.UNREGISTERED, effect="NoExecute"), CONTROLLER)
        await evict_work(checked)
        assert checked.pods("work")[0].ready

    selector = {keys.ZONE: "za"} if tied else {}
    db = m.deployment("db", 1, "1500m", affinity=m.near("work", keys.ZONE), nodeSelector=selector)
    manifests = [m.pool("default", SMALL, m.among(keys.ZONE, "za")), m.deployment("work", 1, "1500m"), db]
    assert count("Does no harm: move m1 took pod default/work.* out of za", manifests, rogue) == harmed


@pytest.mark.parametrize(("restart", "enlarged", "rebuys"), [(False, False, 1), (True, False, 1), (False, True, 0)])
def test_a_rebuy_counts_however_late_the_pod_returns(restart, enlarged, rebuys):
    async def rogue(checked):
        admit, source = checked.cluster.webhooks.refuse(), checked.claims[0]
        await evict_work(checked)
        checked.delete(kinds.NODE_CLAIM, source)
        if restart:
            checked.checkers.suspend_deadlines()
            checked.checkers.resume_deadlines(restarted=True)
        await asyncio.sleep(900)
        admit()
        checked.cluster.webhooks.enlarge({"cpu": "1" if enlarged else "100m"})
        while not checked.pods("work"):
            await asyncio.sleep(5)
        await asyncio.sleep(1)
        checked.buy()
        await asyncio.sleep(60)

    assert count("Settles: .* is a rebuy for pod default/work", [m.pool(), m.deployment("work", 1)], rogue) == rebuys


@pytest.mark.parametrize(("shared", "rebuys"), [(False, 1), (True, 0)])
def test_a_rebuy_does_not_hide_behind_a_pod_that_waits_for_another_node(shared, rebuys):
    async def rogue(checked):
        checked.cluster.apply(m.deployment("big", 1, "8"))
        await asyncio.sleep(1)
        first = checked.buy("s8")
        await evict_work(checked)
        second = checked.buy("s16")
        for app, claim in (("big", second if shared else first), ("work", second)):
            checked.say(checked.pods(app)[0], "Nominated", f"Pod should schedule on: nodeclaim/{claim.name}")
        await asyncio.sleep(60)

    assert count("Settles: nodeclaim bought-2 is a rebuy", [m.pool(), m.deployment("work", 1)], rogue) == rebuys


@pytest.mark.parametrize(("cpu", "twice"), [("100m", 1), ("500m", 0)])
def test_only_a_daemon_set_that_needs_more_excuses_a_second_launch(cpu, twice):
    async def rogue(checked):
        checked.cluster.scale("web", 3)
        await asyncio.sleep(1)
        checked.buy()
        await asyncio.sleep(1)
        checked.cluster.apply(m.daemon_set("logs", cpu, annotations={"release": "2"}))
        checked.buy()

    assert count("Books once: .* outnumber their pods", [m.pool(), WEB, m.daemon_set("logs", "100m")], rogue) == twice


@pytest.mark.parametrize(("seconds", "harmed"), [(70, 0), (140, 1)])
def test_a_fence_may_wait_a_minute_for_a_step_that_its_workflow_might_run_again(seconds, harmed):
    async def rogue(checked):
        source = checked.claim_under("work")
        fenced = next(claim.status.node_name for claim in checked.claims if claim != source)
        checked.mark(source)
        checked.cluster.nodes.taint(fenced, FENCE_TAINT, CONTROLLER)
        await checked.api.evict(checked.pods("work")[0])
        await asyncio.sleep(seconds)
        checked.cluster.nodes.untaint(fenced, FENCE_TAINT, CONTROLLER)

    manifests = [m.pool(), WEB, step(annotations=SAFE_TO_EVICT)]
    assert count("Does no harm: node .* stayed fenced", manifests, rogue) == harmed


@pytest.mark.parametrize(("seconds", "twice"), [(10, 0), (100, 1)])
def test_only_a_pod_that_has_just_finished_on_a_deleted_node_excuses_a_launch(seconds, twice):
    async def rogue(checked):
        source = checked.claim_under("batch")
        while not checked.pods("batch")[0].finished:
            await asyncio.sleep(1)
        await asyncio.sleep(seconds)
        checked.cluster.delete(kinds.NODE_CLAIM, source.name)
        checked.buy()

    manifests = [m.pool(), m.job("batch", run_time="300s")]
    assert count("Books once: .* outnumber their pods", manifests, rogue) == twice


@pytest.mark.parametrize(
    ("seconds", "reason", "caught"),
    [(120, "Underutilized", 1), (120, "Drifted", 0), (5, "Underutilized", 0), (700, "Underutilized", 0)],
)
def test_a_consolidation_in_the_middle_of_a_rollout(seconds, reason, caught):
    async def rogue(checked):
        checked.cluster.restart("web", kinds.DEPLOYMENT)
        await asyncio.sleep(seconds)
        checked.mark(checked.claims[0], reason)

    slow = m.workload("Deployment", "web", "100m", {"replicas": 2, "minReadySeconds": 3600})
    assert count("Does no harm: .* in the middle of the rollout", [m.pool(after="Never"), slow], rogue) == caught
