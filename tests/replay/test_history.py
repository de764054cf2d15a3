"""What `nodesmith scenario` makes of the clusters in conftest.py."""

from datetime import timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.unstructured import merged
from nodesmith.files.errors import InputError
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.sim.run import simulate
from tests.support import manifests as m

SECRET = {"name": "main", "image": "registry/shop", "env": [{"name": "PASSWORD", "value": "hunter2"}]}
REPORT = {
    "apiVersion": "batch/v1",
    "kind": "CronJob",
    "metadata": {"name": "report"},
    "spec": {"schedule": "*/5 * * * *", "jobTemplate": {"spec": m.job("report", cpu="300m", backoffLimit=2)["spec"]}},
}
AUTOSCALER = {
    "apiVersion": "autoscaling/v2",
    "kind": "HorizontalPodAutoscaler",
    "metadata": {"name": "web"},
    "spec": {
        "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"},
        "minReplicas": 8,
        "maxReplicas": 9,
    },
}
MANIFESTS = [
    m.node_class(),
    m.pool(),
    m.daemon_set("agent"),
    m.deployment(
        "web", 1, "500m", topologySpreadConstraints=[m.spread("web", keys.ZONE, whenUnsatisfiable="ScheduleAnyway")]
    ),
    merged(m.deployment("patchy", 1), {"spec": {"template": {"spec": {"containers": [SECRET]}}}}),
    m.deployment("new", 1),
    merged(m.deployment("again", 1), {"spec": {"strategy": {"type": "Recreate"}}}),
    m.deployment("unscraped", 2),
    m.stateful_set("db", 3),
    REPORT,
    AUTOSCALER,
]


@pytest.fixture(scope="module")
def busy(ask):
    printed = ask("busy", manifests=MANIFESTS)
    assert printed.status == 0, printed.err
    return printed


@pytest.mark.parametrize(
    ("name", "replicas"),
    [
        ("web", {"0s": 3, "30m": 6, "2h": 2}),
        ("patchy", {"0s": 2}),
        ("new", {"0s": 0, "50m": 4}),
        ("gone", {"0s": 1, "1h1s": 0}),
        ("again", {"0s": 2, "20m1s": 0, "2h20m": 5}),
        ("canary", {"0s": 2, "1h20m": 4, "1h21m": 2, "1h30m": 3}),
        ("unscraped", {"0s": 2}),
    ],
)
def test_replicas_follow_the_metrics_and_only_a_deletion_makes_them_zero(busy, name, replicas):
    assert busy.replicas(name) == replicas


def test_every_gap_and_guess_is_reported_and_kept_in_the_file(busy):
    assert busy.spec["recorded"]["gaps"] == [{"at": "1h39m", "until": "2h"}]
    assert busy.warning("has gaps").endswith("21m from 2026-03-02T09:42:00Z")
    assert busy.warning("lack these for a while").endswith(": deployment/default/patchy")
    assert busy.warning("appear later").endswith(": deployment/default/new")
    assert busy.warning("were deleted").endswith(": deployment/default/gone")
    assert busy.warning("keep the input's replicas").endswith(": deployment/default/unscraped")
    assert busy.warning("past requests").endswith(": deployment/default/canary, deployment/default/gone")
    assert all(f"warning: {note}\n" in busy.err for note in busy.spec["recorded"]["notes"])
    assert len(busy.spec["recorded"]["notes"]) == busy.err.count("warning: ") - 1  # the gap has its own field


def test_what_decides_whether_a_successor_starts_first_is_kept(busy):
    assert busy.object("Deployment", "again")["spec"]["strategy"] == {"type": "Recreate"}
    marks = (busy.object("Deployment", name)["spec"]["template"]["metadata"] for name in ("canary", "web"))
    assert [meta.get("annotations") for meta in marks] == [{keys.STANDS_FOR: "Rollout/canary"}, None]


def test_a_detached_pod_is_not_replayed_as_a_bare_one(busy):
    assert busy.steps("runJob", "web-a-2") == []


def test_no_warning_is_given_of_what_the_history_answers(busy):
    assert "load is not modelled" not in busy.err
    assert "a plan has no pods" not in busy.err


def test_a_workload_that_the_input_lacks_has_the_requests_of_all_its_containers(busy):
    [container] = busy.object("Deployment", "gone")["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["requests"] == {"cpu": "350m", "memory": "256Mi"}


def test_the_templates_keep_their_rules_and_lose_their_secrets(busy):
    assert busy.object("Deployment", "web")["spec"]["template"]["spec"]["topologySpreadConstraints"]
    assert "hunter2" not in busy.out
    assert "registry/shop" not in busy.out


@pytest.mark.parametrize(
    ("name", "times"),
    [("web", ["45m", "2h32m"]), ("new", []), ("canary", ["1h20m"]), ("db", ["1h15m"]), ("agent", ["2h40m"])],
)
def test_a_rollout_or_a_rollback_is_replayed_and_a_first_revision_is_not(busy, name, times):
    assert [time for time, _ in busy.steps("rollout", name)] == times


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("report-0", None),  # over before the start
        ("report-2", ("55m", "9m55s", 1)),  # its pod's time, without the wait for a node
        ("report-3", ("1h45m", "5m", 4)),  # within the gap, in two waves
        ("report-4", ("2h5m", "10m", 1)),  # failed
        ("report-5", ("2h55m", "Never", 1)),
        ("step", ("11m", "15m", 1)),  # a workflow's pod
    ],
)
def test_jobs_run_when_and_as_long_as_they_did(busy, name, run):
    found = [(time, job["runTime"], job.get("completions", 1)) for time, job in busy.steps("runJob", name)]
    assert found == ([run] if run else [])


def test_a_job_that_runs_at_the_start_has_its_remaining_time_and_its_cronjobs_spec(busy):
    spec = busy.object("Job", "report-1")["spec"]
    assert (spec["template"]["metadata"]["annotations"][keys.RUN_TIME], spec["backoffLimit"]) == ("420s", 2)
    assert busy.object("Job", "build-template")["spec"]["backoffLimit"] == 0
    assert busy.object("CronJob", "report") is None


def test_the_replay_starts_with_the_nodes_and_pods_of_that_time(busy):
    assert [(node["name"], node["zone"], node["age"], node["pods"]) for node in busy.spec["nodes"]] == [
        ("first", "za", "10h", {"pod/default/db-1": 1, "job/default/report-1": 1, "deployment/default/web": 1}),
        ("second", "zb", "1h", {"pod/default/db-0": 1, "deployment/default/gone": 1, "deployment/default/web": 1}),
    ]


def test_nodes_are_recorded_once_each_with_their_prices(busy):
    nodes = [(n["name"], n["price"], n.get("at"), n.get("until")) for n in busy.spec["recorded"]["nodes"]]
    assert nodes == [
        ("first", 0.19, None, None),
        ("second", 0.19, None, "1h"),
        ("brief", 0.1, "29m30s", "1h59m"),
        ("second", 0.18, "2h9m30s", None),
    ]


def test_granted_evictions_are_counted_across_a_restart(busy):
    assert [(e["at"], e["count"]) for e in busy.spec["recorded"]["evictions"]] == [
        ("1h", 4),
        ("1h50m", 1),
        ("2h30m", 2),
    ]
    assert busy.err.endswith("What really happened: $1.06, 2 nodes launched, 7 evictions.\n")


def test_the_file_replays_alone_and_no_autoscaler_or_cronjob_acts_on_top(busy, tmp_path):
    (tmp_path / "replay.yaml").write_text(busy.out)
    (tmp_path / "more.yaml").write_text(dump_documents([REPORT, AUTOSCALER]))
    span = timedelta(minutes=70)
    alone = simulate([tmp_path / "replay.yaml"], duration=span)
    assert (alone.cost.before, alone.recorded.cost.before, alone.recorded.prices) == (0.38, 0.38, alone.prices)
    assert (alone.violations, alone.pending_pods) == ([], [])
    assert [warning for warning in alone.warnings if "the run ends before" not in warning] == []
    assert (
        sum(node.pods - 1 for node in alone.nodes) == 6 + 2 + 4 + 2 + 2 + 2
    )  # web, patchy, new, canary, unscraped, db
    assert "run job/default/report-2" in [entry.message for entry in alone.timeline]
    assert simulate([tmp_path / "more.yaml", tmp_path / "replay.yaml"], duration=span) == alone


def test_a_later_dump_beside_the_file_is_refused(busy, tmp_path):
    dumped = merged(m.pool(), {"metadata": {"uid": "1", "creationTimestamp": "2026-03-09T00:00:00Z"}})
    (tmp_path / "in.yaml").write_text(f"{busy.out}---\n{dump_documents([dumped])}")
    with pytest.raises(InputError, match="a replay has its own cluster, so leave the dump out"):
        simulate([tmp_path / "in.yaml"])


def test_with_the_fewest_metrics_all_that_is_missing_is_named_and_nothing_is_zero(ask):
    bare = ask("bare", manifests=[m.pool(), m.deployment("web", 1), REPORT])
    assert (bare.spec["start"], bare.spec["duration"]) == ("2026-03-02T09:03:00Z", "2h")
    assert bare.warning("cover only the time from 2026-03-02T09:03:00Z")
    assert (bare.replicas("web"), bare.spec["recorded"]["gaps"]) == ({"0s": 5, "1h20m": 7}, [])
    assert bare.warning("lack these for a while").endswith("deployment/default/web")
    assert bare.warning("so they are left out").endswith("deployment/default/unknown")
    assert "--metric-labels-allowlist=nodes=[karpenter.sh/nodepool," in bare.warning("the real cost is not recorded")
    for metric in ("kube_replicaset_spec_replicas", "kube_job_status_start_time", "kube_pod_info"):
        assert bare.warning(f"there is no {metric}, so")
    assert bare.object("CronJob", "report")["spec"]["schedule"] == "*/5 * * * *"
    assert "evictions" not in bare.spec["recorded"]
    assert bare.err.endswith("What really happened: 0 nodes launched.\n")


def test_karpenters_and_the_api_servers_metrics_stand_in_for_missing_ones(ask):
    printed = ask("karpenter")
    recorded = printed.spec["recorded"]
    assert {node["name"]: node["price"] for node in recorded["nodes"]} == {"first": 0.1, "huge": 0.7}
    assert printed.warning("is not in the catalogue, so it is priced like s16")
    assert [node["name"] for node in printed.spec["nodes"]] == ["first"]
    assert recorded["evictions"] == [{"at": "20m", "count": 3}, {"at": "1h35m", "count": 2}]


@pytest.mark.parametrize(
    ("cluster", "manifests", "words"),
    [
        ("", [], 'several clusters; choose one with --selector: cluster="bare", cluster="busy"'),
        ("none", [], 'has no kube_deployment_spec_replicas{cluster="none"} or kube_statefulset_replicas'),
        (
            "bare",
            [m.deployment("other", 1)],
            "none of the input's deployment/default/other; are both of the same cluster?",
        ),
    ],
)
def test_the_wrong_metrics_are_an_error_with_the_url(ask, prometheus, cluster, manifests, words):
    printed = ask(cluster, manifests=manifests)
    assert (printed.status, printed.out) == (2, "")
    assert printed.warning(words).startswith(f"nodesmith: Prometheus at {prometheus} ")


def test_clusters_are_also_told_apart_by_their_label_alone(ask):
    printed = ask("", "--selector", '{cluster=~"bare|karpenter"}')
    assert printed.warning("several clusters").endswith('cluster="bare", cluster="karpenter"')


def test_other_kinds_are_replayed_once_and_with_what_admission_gives_them(ask):
    def custom(kind, name, **spec):
        return {"apiVersion": "argoproj.io/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}

    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "kata"}, "handler": "kata"}
    manifests = [
        m.pool(),
        runtime | {"overhead": {"podFixed": {"cpu": "250m"}}},
        m.deployment("web", 1, runtimeClassName="kata"),
        m.deployment("canary", 0, "700m"),
        custom("Rollout", "canary", replicas=5, workloadRef={"kind": "Deployment", "name": "canary"}),
        custom("Workflow", "build", template=m.pod_template("build", restartPolicy="Never")),
    ]
    printed = ask("busy", manifests=manifests)
    canary, web = (printed.object("Deployment", name)["spec"] for name in ("canary", "web"))
    assert (canary["replicas"], printed.object("Deployment", "canary-rollout")) == (2, None)
    assert canary["template"]["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "700m"
    assert web["template"]["spec"]["overhead"] == {"cpu": "250m"}
    assert (len(printed.steps("runJob", "step")), printed.object("Job", "build")) == (1, None)
