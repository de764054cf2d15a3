from datetime import timedelta

import msgspec
import pytest

from nodesmith.api import keys
from nodesmith.api.annotations import BACKOFF, Backoff
from nodesmith.api.core.pods import workload_of
from nodesmith.api.kinds import DEPLOYMENT, NODE_CLAIM, POD
from nodesmith.api.unstructured import merged
from nodesmith.planning.rules.detached import Ending, detaching, has_record, next_for_detached, putting_back
from nodesmith.planning.rules.lost_work import may_be_lost
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.planning.deployments import running

TIMEOUT = timedelta(minutes=10)
POD_BODY = model.bound(running()[1], "a")


def deployment(uid="d", **options):
    return m.typed(DEPLOYMENT, model.with_metadata(running(**options)[0], uid=uid))


def patched(body, metadata):
    return merged(body, {"metadata": msgspec.to_builtins(metadata)})


def detached_body(body=POD_BODY, ready=1, **options):
    return patched(body, detaching(m.typed(POD, body), deployment(**options), ready, model.NOW, TIMEOUT))


def successor(ready_for=None, node="b", bound_at=0):
    body = model.with_metadata(model.bound(running()[1], node), name="next", creationTimestamp=model.stamp())
    body["status"]["conditions"] = [] if ready_for is None else model.conditions("Ready", since=60 - ready_for)
    body["status"]["conditions"] += model.conditions("PodScheduled", since=bound_at) if node else []
    return m.typed(POD, body)


def claim(*, deleted=False, grace=None, rollbacks=0):
    body = model.ready_node("a", annotations=BACKOFF.entry(Backoff(1, rollbacks, model.NOW, "")))[0]
    body["spec"]["terminationGracePeriod"] = grace
    return m.typed(NODE_CLAIM, model.deleting(body) if deleted else body)


def test_a_detached_pod_is_no_bare_pod_and_stays_its_deployments():
    pod = m.typed(POD, detached_body())
    assert (pod.controller, pod.metadata.labels) == (None, {"app": "web"})
    assert workload_of(pod) == workload_of(m.typed(POD, POD_BODY))
    assert not may_be_lost(pod)


def test_a_copy_of_it_is_a_bare_pod():
    copy = m.typed(
        POD, model.with_metadata(detached_body(), ownerReferences=[], creationTimestamp=model.NOW.isoformat())
    )
    assert may_be_lost(copy)
    assert not has_record(copy)


def test_one_whose_deployment_was_deleted_without_its_pods_is_put_back():
    created = (model.NOW - timedelta(seconds=1)).isoformat()
    orphan = m.typed(POD, model.with_metadata(detached_body(), ownerReferences=[], creationTimestamp=created))
    assert has_record(orphan)
    assert next_for_detached(orphan, None, [], model.NOW)[:2] == (Ending.PUT_BACK, "its Deployment is gone")


def test_putting_back_undoes_it_and_keeps_other_owners():
    other = {"apiVersion": "v1", "kind": "ConfigMap", "name": "x", "uid": "x"}
    before = model.with_metadata(POD_BODY, ownerReferences=[*POD_BODY["metadata"]["ownerReferences"], other])
    body = detached_body(before)
    assert m.typed(POD, patched(body, putting_back(m.typed(POD, body)))) == m.typed(POD, before)


def test_a_pod_that_was_adopted_keeps_its_new_controller():
    body = detached_body()
    body["metadata"]["ownerReferences"].append({"kind": "ReplicaSet", "name": "x", "uid": "x", "controller": True})
    pod = m.typed(POD, body)
    assert next_for_detached(pod, deployment(), [], model.NOW).ending is Ending.PUT_BACK
    after = m.typed(POD, patched(body, putting_back(pod)))
    assert [owner.uid for owner in after.metadata.owner_references] == ["x"]
    assert not has_record(after)


def test_a_pod_with_a_mangled_record_still_goes_after_its_successor():
    pod = m.typed(POD, model.with_metadata(detached_body(), annotations={keys.DETACHED: "{"}))
    assert putting_back(pod) is None
    assert next_for_detached(pod, deployment(), [successor(1)], model.NOW).ending is Ending.EVICT


WARMING = {"spec": {"minReadySeconds": 30}}
ROLLING = {"status": {"replicas": 2, "updatedReplicas": 1}}


@pytest.mark.parametrize(
    ("options", "siblings", "second", "ending", "words"),
    [
        ({}, [], 60, Ending.WAIT, "has made no successor"),
        ({}, [successor(node="")], 60, Ending.WAIT, "default/next, the successor of pod default/web-0, has no node"),
        ({}, [successor()], 599, Ending.WAIT, "is not Ready"),
        ({}, [successor()], 600, Ending.GIVE_UP, "default/next, the successor of pod default/web-0, is not Ready"),
        ({}, [successor(0)], 60, Ending.EVICT, ""),
        ({}, [successor(-5)], 60, Ending.EVICT, ""),
        ({}, [successor(0)], 6000, Ending.EVICT, ""),
        (WARMING, [successor(29)], 60, Ending.WAIT, "minReadySeconds"),
        (WARMING, [successor(30)], 60, Ending.EVICT, ""),
        (WARMING, [successor()], 629, Ending.WAIT, ""),
        ({"spec": {"replicas": 0}}, [], 1, Ending.PUT_BACK, "scaled to 0"),
        ({"spec": {"replicas": 5}}, [successor(0), successor()], 60, Ending.EVICT, ""),
        (ROLLING, [successor()], 1, Ending.PUT_BACK, "rollout"),
        ({"spec": {"paused": True}, **ROLLING}, [successor()], 1, Ending.WAIT, ""),
        ({"uid": "a namesake"}, [successor(0)], 60, Ending.PUT_BACK, "gone"),
    ],
)
def test_what_becomes_of_it(options, siblings, second, ending, words):
    pod = m.typed(POD, detached_body(spec=options.get("spec")))
    step = next_for_detached(pod, deployment(**options), siblings, model.NOW + timedelta(seconds=second))
    assert step.ending is ending
    assert words in step.why


def test_an_objection_comes_before_an_available_successor():
    step = next_for_detached(m.typed(POD, detached_body()), deployment(), [successor(0)], model.NOW, None, "paused")
    assert step == (Ending.PUT_BACK, "paused", False)


@pytest.mark.parametrize(("wanted", "ending"), [(3, Ending.WAIT), (2, Ending.EVICT)])
def test_one_of_several_waits_until_as_many_are_available_as_were_ready_or_are_wanted(wanted, ending):
    pod, siblings = m.typed(POD, detached_body(ready=3)), [successor(0), successor(0), successor()]
    assert next_for_detached(pod, deployment(replicas=wanted), siblings, model.NOW).ending is ending


@pytest.mark.parametrize(
    ("host", "siblings", "given_up_at", "remembered"),
    [
        (claim(), [successor()], 600, True),
        (claim(), [successor(node="")], 600, False),
        (claim(), [successor(bound_at=400)], 600, False),
        (claim(rollbacks=2), [], 600, False),
        (claim(rollbacks=3), [], 600, True),
        (claim(deleted=True), [], 600, False),
        (claim(deleted=True), [successor(bound_at=1500)], 2100, True),
        (claim(deleted=True), [successor(node="")], 3600, False),
        (claim(deleted=True, grace="24h"), [successor(node="")], 86400, False),
    ],
)
def test_when_it_is_given_up_and_whether_the_workload_is_blamed(host, siblings, given_up_at, remembered):
    def step_at(second):
        now = model.NOW + timedelta(seconds=second)
        return next_for_detached(m.typed(POD, detached_body()), deployment(), siblings, now, host)

    assert step_at(given_up_at - 1).ending is Ending.WAIT
    assert (step_at(given_up_at).ending, step_at(given_up_at).failed) == (Ending.GIVE_UP, remembered)
