"""CronJobs, pod autoscalers and admission in the simulated cluster."""

import asyncio
from datetime import UTC, datetime
from random import Random

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.unstructured import merged
from nodesmith.files.errors import InputError
from nodesmith.inputs.loader import Loader
from nodesmith.inputs.reading import read_files
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.loop import VirtualClock, run_virtual
from nodesmith.sim.run_times import with_run_times
from tests.support import manifests as m
from tests.support.inputs.sources import saved
from tests.support.sim.simulating import keeping_pool, moments, run, scenario, types_of

NOON = datetime(2026, 1, 6, 12, tzinfo=UTC)
NODE = {
    "apiVersion": "v1",
    "kind": "Node",
    "metadata": {"name": "big"},
    "status": {"allocatable": {"cpu": "64", "memory": "64Gi", "pods": "110"}},
}


def played(kind, *manifests, minutes, later=()):
    """Returns each change to the kind, as its minute with the old and new object, and the objects at the end."""

    async def main():
        cluster, changes, loop = SimCluster(VirtualClock(NOON), Random(0), ()), [], asyncio.get_running_loop()
        cluster.server.subscribe(kind, lambda old, new: changes.append((int(loop.time() // 60), old, new)))
        cluster.apply(NODE, *manifests)
        running = asyncio.create_task(cluster.run())
        for minute, manifest in later:
            loop.call_at(60 * minute, cluster.apply, manifest)
        await asyncio.sleep(60 * minutes)
        running.cancel()
        return changes, cluster.all(kind)

    return run_virtual(main())


SLOW = m.job("work", run_time="14m")


@pytest.mark.parametrize(
    ("cron_job", "starts", "left"),
    [
        (m.cron_job("a", "*/10 * * * *"), [0, 10, 20, 30, 40], 3),
        (m.cron_job("a", "*/10 * * * *", successfulJobsHistoryLimit=0), [0, 10, 20, 30, 40], 0),
        (m.cron_job("a", "*/10 * * * *", suspend=True), [], 0),
        (m.cron_job("a", "50 17 * * *", timeZone="Asia/Kolkata"), [20], 1),
        (m.cron_job("a", "CRON_TZ=Europe/Berlin 5 13 * * *"), [5], 1),
        (m.cron_job("a", "@every 21m"), [21, 42], 2),
        (m.cron_job("a", "0 0 30 2 *"), [], 0),
        (m.cron_job("a", "*/10 * * * *", SLOW), [0, 10, 20, 30, 40], 4),
        (m.cron_job("a", "*/10 * * * *", SLOW, concurrencyPolicy="Replace"), [0, 10, 20, 30, 40], 1),
        (m.cron_job("a", "*/10 * * * *", SLOW, concurrencyPolicy="Forbid"), [0, 14, 28, 42], 4),
        (m.cron_job("a", "*/10 * * * *", SLOW, concurrencyPolicy="Forbid", startingDeadlineSeconds=60), [0, 20, 40], 3),
    ],
)
def test_a_cron_job_runs_on_its_schedule(cron_job, starts, left):
    changes, jobs = played(kinds.JOB, cron_job, minutes=45)
    assert ([minute for minute, old, _ in changes if old is None], len(jobs)) == (starts, left)


def test_a_cron_job_that_is_resumed_makes_up_for_one_run():
    paused = m.cron_job("a", "*/10 * * * *", suspend=True)
    changes, _ = played(kinds.JOB, paused, minutes=35, later=[(25, merged(paused, {"spec": {"suspend": False}}))])
    assert [minute for minute, old, _ in changes if old is None] == [25, 30]


def test_a_cron_trigger_scales_up_on_time_and_down_after_the_cooldown():
    scaler = m.scaled_object("web", m.cron_trigger("10 * * * *", "20 * * * *", 4), cooldownPeriod=120)
    changes, _ = played(kinds.DEPLOYMENT, m.deployment("web", 1), scaler, minutes=75)
    sizes = [(minute, new.spec.replicas) for minute, old, new in changes if old and old.spec != new.spec]
    assert sizes == [(0, 0), (10, 4), (22, 0), (70, 4)]


def test_steps_stand_for_load_and_the_autoscaler_bounds_them(tmp_path):
    def scale(at, replicas):
        return {"at": at, "scale": {"target": "rollout/web", "replicas": replicas}}

    release = {"at": "4m", "apply": {"objects": [m.rollout("web", None, "1500m")]}}
    wider = {"at": "6m", "patch": {"target": "hpa/web", "merge": {"spec": {"maxReplicas": 5}}}}
    story = scenario(scale("2m", 9), release, wider, scale("8m", 1))
    workload = m.rollout("web", None, "1500m"), m.hpa("web", 2, 3, kind="Rollout")
    pool = m.pool("default", m.among(keys.INSTANCE_TYPE, "s2"), after="Never")
    outcome = run(tmp_path, pool, *workload, story, span="10m")
    assert [int(launch.second // 60) for launch in moments(outcome, "launch")] == [0, 0, 2, 6, 6]
    assert moments(outcome, "step")[0].message == "scale rollout/web to 9, which its autoscaler makes 3"
    assert (sum(node.pods for node in outcome.nodes), outcome.time_pending.pods, outcome.violations) == (2, 5, [])


@pytest.mark.parametrize(
    ("more", "words"),
    [
        (m.hpa("web", 300_000, 400_000), "an autoscaler asks for too many pods"),
        (scenario({"patch": {"target": "cronjob/a", "merge": {"spec": {"schedule": "soon"}}}}), "not five cron fields"),
    ],
)
def test_what_cannot_run_is_refused_before_the_start(tmp_path, more, words):
    with pytest.raises(InputError, match=words):
        run(tmp_path, m.pool(), m.deployment("web", 1), m.cron_job("a", "@daily"), more)


def test_nodes_come_and_go_with_a_cron_job_that_states_no_run_time(tmp_path):
    untimed = merged(m.job("a", cpu="3"), {"spec": {"template": {"metadata": None}}})
    outcome = run(tmp_path, m.node_class(), m.pool(), m.cron_job("a", "*/20 * * * *", untimed), span="55m")
    assert (outcome.launches, outcome.nodes, outcome.violations) == (3, [], [])
    assert outcome.warnings[0].endswith("CronJobs run for a minute at most: default/a")


def test_a_run_time_comes_from_the_past_or_from_a_deadline(tmp_path):
    def untimed(name, owner=None, **spec):
        owners = owner and [{"kind": "CronJob", "name": owner, "controller": True}]
        return merged(
            m.job(name, **spec), {"metadata": {"ownerReferences": owners}, "spec": {"template": {"metadata": None}}}
        )

    began, ended = "2026-01-05T10:00:00Z", "2026-01-05T10:07:00Z"
    objects = [
        m.cron_job("seen", "@daily", untimed("x")),
        untimed("done", "seen") | {"status": {"startTime": began, "completionTime": ended}},
        untimed("running", "seen"),
        m.cron_job("last", "@daily", untimed("x"))
        | {"status": {"lastScheduleTime": began, "lastSuccessfulTime": ended}},
        m.cron_job("hasty", "@daily", untimed("x", activeDeadlineSeconds=60)),
        untimed("bounded", activeDeadlineSeconds=600),
        untimed("endless"),
    ]
    warnings = []
    loader = Loader(read_files([saved(tmp_path, *objects)]), warnings.append)
    views = (item.view for item in with_run_times(loader.select(loader.manifests), warnings.append))
    times = [view.spec.template.metadata.annotations.get(keys.RUN_TIME) for view in views]
    assert times == ["7m", "7m", "7m", "7m", "30s", "5m", None]
    assert [warning.rpartition("/")[2] for warning in warnings] == ["hasty", "bounded", "endless"]


def test_new_pods_pass_admission(tmp_path):
    agent = merged(m.daemon_set("agent"), {"spec": {"template": {"spec": {"containers": [{"name": "main"}]}}}})
    kata = m.runtime_class("kata", overhead={"podFixed": {"cpu": "2"}})
    limits = m.limit_range(defaultRequest={"cpu": "1"}, max={"cpu": "2"})
    workloads = agent, m.deployment("web", 1, "1500m", runtimeClassName="kata"), m.deployment("big", 1, "3")
    outcome = run(tmp_path, keeping_pool(), *workloads, limits, kata, span="5m")
    assert (types_of(outcome), outcome.launches, outcome.pending_pods, outcome.violations) == (["s8"], 1, [], [])
    [waiting] = outcome.waiting
    assert "under LimitRange limits, container main requests 3 cpu" in waiting.message


def test_a_pod_may_select_a_label_of_a_provider_that_is_not_installed(tmp_path):
    auto_mode = {"nodeClassRef": {"group": "eks.amazonaws.com", "kind": "NodeClass", "name": "default"}}
    web = m.deployment("web", 1, nodeSelector={"eks.amazonaws.com/compute-type": "auto"})
    outcome = run(tmp_path, m.pool(template=auto_mode), web, span="3m")
    assert (outcome.launches, outcome.pending_pods, outcome.violations) == (1, [], [])
