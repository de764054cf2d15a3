"""`explain` of a Deployment and the other workload kinds."""

import pytest

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.explain.subjects import find_subject, in_one_word
from nodesmith.api.core.pods import TEMPLATE_HASH
from nodesmith.files.errors import InputError
from nodesmith.planning.policy import Policy
from nodesmith.report.explain import in_depth
from tests.analysis.explain.test_explain import codes, item_for, never_allows
from tests.analysis.plan.test_plan import PROTECTED
from tests.support import manifests as m
from tests.support.analysis import services as s
from tests.support.cluster.model import build, owned, pending, ready_node, replicas, with_metadata


def of_deployment(name, suffix, count=1, cpu="100m", **options):
    pods = (
        m.pod(f"{name}-{suffix}-{n}", cpu, app=name, labels={TEMPLATE_HASH: suffix}, **options) for n in range(count)
    )
    return [pending(owned(pod, "ReplicaSet", f"{name}-{suffix}")) for pod in pods]


def mixed():
    cron_job = {"apiVersion": "batch/v1", "kind": "CronJob", "name": "nightly", "uid": "u", "controller": True}
    job_pod = with_metadata(m.pod("by-hand-x"), ownerReferences=[cron_job | {"kind": "Job", "name": "by-hand"}])
    pods = of_deployment("web", "5d8f7"), of_deployment("web-api", "5d8f7"), of_deployment("twin", "bc456")
    pods += of_deployment("twin", "bc456", namespace="other"), replicas("db", 1, owner="StatefulSet"), job_pod
    pods += (replicas("game", 1, owner="CloneSet"),)
    return build([ready_node("a", pods=pods), with_metadata(m.job("by-hand"), ownerReferences=[cron_job])])


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (("deployment/web", None, None), "deployment/default/web"),
        (("Deployments.apps", "twin", "other"), "deployment/other/twin"),
        (("rs/default/web-5d8f7", None, None), "replicaset/default/web-5d8f7"),
        (("sts/db", None, None), "statefulset/default/db"),
        (("cj/nightly", None, None), "cronjob/default/nightly"),
        (("clonesets/game", None, None), "cloneset/default/game"),
    ],
)
def test_kubectls_spellings_find_the_workload_and_only_its_pods(words, name):
    cluster = mixed()
    (item,) = make_explanation(cluster, Policy(), find_subject(cluster, in_one_word(*words))).items
    assert (item.name, len(item.pods)) == (name, 1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("deployment/twin", "is in 2 namespaces"),
        ("deployment/default/wbe", "did you mean deployment/default/web"),
        ("deployment/db", "did you mean statefulset/default/db"),
        ("web", "did you mean deployment/default/web"),
        ("service/web", "is not node/NAME"),
    ],
)
def test_a_wrong_name_gets_a_hint(text, words):
    with pytest.raises(InputError, match=words):
        find_subject(mixed(), text)


def test_it_tells_of_every_revision_and_of_the_nodes_that_its_own_rules_hold():
    old, new = of_deployment("web", "bc456", 2, "1"), of_deployment("web", "5d8f7", 1, "99")
    nodes = ready_node("a", pods=[old, replicas("other", 1, **PROTECTED)]), ready_node("b", pods=replicas("x", 1, "3"))
    cluster = build([*nodes, new, never_allows("web")])
    found = make_explanation(cluster, Policy(), find_subject(cluster, "deployment/web"))
    (item,), (blocker,) = found.items, found.blockers
    assert (item.summary, item.cost) == ("has 3 pods: 2 Ready, 1 waiting for a node", pytest.approx(0.19 / 2))
    assert {"InsufficientResources", "PdbNeverAllows", "Concentrated"} <= set(codes(item))
    assert (codes(item).count("PdbNeverAllows"), "DoNotDisrupt" in codes(item)) == (1, False)
    assert (blocker.reason.object, blocker.nodes, [node.name for node in item.nodes]) == (
        "pdb/default/web",
        ["a"],
        ["a"],
    )
    assert "Zones  2 in za" in in_depth(found)


def test_it_says_which_pods_are_about_to_move():
    nodes = (
        ready_node("a", "s16", pods=of_deployment("web", "5d8f7")),
        ready_node("b", pods=replicas("x", 1, **PROTECTED)),
    )
    item = item_for("deployment/web", *nodes)
    assert (item.summary, item.pods[0].destination) == ("has 1 pod: 1 Ready, 1 to be evicted now", "b")


def test_a_workload_that_is_scaled_to_zero_is_known_from_its_manifest():
    cluster = mixed()
    subject = find_subject(cluster, "deploy/idle", written=["deployment/default/idle"])
    assert "deployment/default/idle has no pod" in in_depth(make_explanation(cluster, Policy(), subject))


def test_a_detached_pod_is_still_one_of_its_deployments():
    pods = s.detached("web"), pending(s.replica("web", 1))
    item = item_for("deployment/web", s.deployment("web"), ready_node("a", pods=pods[:1]), pods[1])
    assert item.summary.startswith("has 2 pods: 1 Ready, 1 detached, 1 waiting for a node")
    assert ("Detached" in codes(item), [node.name for node in item.nodes]) == (True, ["a"])


@pytest.mark.parametrize(
    ("count", "spec", "code"),
    [(1, {}, "SuccessorFirst"), (1, {"strategy": {"type": "Recreate"}}, "GoesDown"), (3, {}, "OneAfterAnother")],
)
def test_it_says_once_how_its_replicas_would_be_moved(count, spec, code):
    pods = [s.replica("web", number) for number in range(count)]
    cluster = build([m.pool(), s.deployment("web", count, **spec), ready_node("a", pods=pods)])
    found = make_explanation(cluster, Policy(), find_subject(cluster, "deployment/web"))
    (way,) = found.items[0].departures
    assert (way.code, "(and 2 more)" in way.message) == (code, count == 3)
    assert "In a move" in in_depth(found)
