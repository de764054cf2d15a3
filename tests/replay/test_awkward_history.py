"""Histories in which the plain reading of a metric would be wrong."""

import pytest

from nodesmith.api import keys
from nodesmith.api.unstructured import merged
from tests.replay.test_history import REPORT
from tests.support import manifests as m
from tests.support.replay.past import at

TIMED = merged(REPORT, {"spec": {"jobTemplate": {"spec": {"activeDeadlineSeconds": 600}}}})


@pytest.fixture(scope="module")
def awkward(ask):
    workloads = [m.deployment(name, 1) for name in ("web", "head", "tail", "middle")]
    printed = ask("awkward", manifests=[m.pool(), *workloads, TIMED])
    assert printed.status == 0, printed.err
    return printed


def runs(printed, name):
    first = [printed.object("Job", name)]
    at_start = [("0s", job["spec"]["template"]["metadata"]["annotations"][keys.RUN_TIME]) for job in first if job]
    return at_start + [(time, job["runTime"]) for time, job in printed.steps("runJob", name)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("db-1", [("0s", "3540s"), ("1h1m", "Never")]),
        ("backup", [("10m", "10m"), ("2h30m", "10m")]),
        ("crashed", [("0s", "Never")]),
        ("half-done", [("0s", "Never")]),
        ("rejected", []),
    ],
)
def test_each_pod_of_a_name_runs_until_it_really_ended(awkward, name, expected):
    assert runs(awkward, name) == expected


def test_without_phases_a_completion_time_counts_only_if_it_stays(ask):
    printed = ask("phaseless")
    assert (runs(printed, "crashed"), runs(printed, "step")) == ([("0s", "Never")], [("11m", "15m")])
    assert printed.warning("there is no kube_pod_status_phase, so")


@pytest.mark.parametrize(
    ("name", "replicas"), [("head", {"0s": 4}), ("tail", {"0s": 4}), ("middle", {"0s": 0, "30m": 4, "2h1s": 0})]
)
def test_a_workload_has_replicas_for_as_long_as_it_has_pods(awkward, name, replicas):
    assert awkward.replicas(name) == replicas
    assert f"deployment/default/{name}" in awkward.warning("lack these for a while")


def test_the_missing_metrics_that_matter_are_named(awkward):
    named = {
        note.split()[3].rstrip(",") for note in awkward.spec["recorded"]["notes"] if note.startswith("there is no")
    }
    assert named >= {"kube_deployment_created", "kube_statefulset_replicas", "kube_replicaset_owner", "kube_job_owner"}
    assert not named & {"kube_pod_status_phase", "kube_job_status_active", "kube_statefulset_created"}


def test_a_counter_of_unknown_age_counts_from_its_first_reading(awkward):
    assert awkward.spec["recorded"]["evictions"] == [{"at": "2h", "count": 3}]
    assert awkward.warning("process_start_time_seconds lacks these")


def test_a_cronjob_whose_runs_have_no_owner_does_not_also_keep_its_schedule(awkward):
    assert "cronjob/default/report" in awkward.spec["recorded"]["replayed"]
    assert (awkward.object("CronJob", "report"), "on their schedules" in awkward.err) == (None, False)


@pytest.mark.parametrize(("minute", "can_pass"), [(30, True), (60, False), (90, False)])
def test_only_a_run_that_really_kept_its_deadline_can_pass_it(awkward, minute, can_pass):
    [(_, run)] = awkward.steps("runJob", f"report-{at(minute) // 60}")
    deadline = awkward.object("Job", run["target"].split("/")[2])["spec"]["activeDeadlineSeconds"]
    assert deadline == 600 if can_pass else deadline > 366 * 86_400


def test_every_owner_that_nothing_replays_is_in_the_record(awkward):
    assert awkward.warning("only kube_pod_info has these").endswith("and 2 more in the Scenario's recorded.lists")
    [left_out] = [found["names"] for found in awkward.spec["recorded"]["lists"] if "kube_pod_info" in found["note"]]
    assert left_out == [
        *(f"deployment/default/api{n}" for n in range(3)),
        "job/default/unseen",
        "statefulset/default/kv",
    ]
    assert awkward.warning("no node has their pods").endswith(": daemonset/default/agent")
