"""Records in annotations, as version 1 wrote them and as anybody may have edited them."""

import pytest

from nodesmith.api import annotations, kinds
from nodesmith.api.annotations import Annotation
from nodesmith.planning.disruption.plan import plan_disruption
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from tests.support import manifests as m
from tests.support.cluster import model

AT = '"2026-01-06T12:00:00Z"'
VERSION_1 = {
    annotations.MOVE: f'{{"version":1,"id":"a1","reason":"Empty","began":{AT},"replacements":["new"]}}',
    annotations.BACKOFF: f'{{"version":1,"failures":2,"until":{AT},"cause":"no room"}}',
    annotations.IDLE: f'{{"version":1,"share":0.25,"since":{AT}}}',
    annotations.RECENT_MOVES: f'{{"version":1,"workloads":{{"default/web":{AT}}}}}',
    annotations.FAILED_SUCCESSORS: f'{{"version":1,"workloads":{{"default/web":{{"hash":"h","until":{AT}}}}}}}',
    annotations.DETACHED: (
        f'{{"version":1,"hash":"h","replicaSet":"web-h","replicaSetUid":"u","since":{AT},"deadline":{AT}}}'
    ),
    annotations.SURGE: '{"version":1,"sources":["old"],"limits":{"cpu":8000}}',
    annotations.OWNERS: '{"version":1,"owners":[{"kind":"Job","key":"default/a","uid":"u","pods":2}]}',
    annotations.DRAIN: f'{{"version":1,"lastCall":{AT}}}',
    annotations.PLANNED_FOR: '{"version":1,"pods":{"362388fe54":2}}',
    annotations.TAKEOVER: f'{{"version":1,"takenOverAt":{AT},"disputedHash":{{"found":"1","computed":"2"}}}}',
    annotations.ROLL: '{"version":1,"template":"t","classGeneration":1,"failures":[{"claim":"","image":"","what":""}]}',
}
DEEP = '{"unknown":' + "[" * 100_000 + "]" * 100_000 + "}"


def annotated(key, text):
    return m.typed(kinds.NODE_CLAIM, {"metadata": {"annotations": {key: text}}, "spec": {}})


def test_every_annotation_has_an_example():
    assert {value for value in vars(annotations).values() if isinstance(value, Annotation)} == VERSION_1.keys()


@pytest.mark.parametrize("annotation", VERSION_1, ids=lambda annotation: annotation.key)
def test_version_1_is_read_whole_and_anything_else_is_absent(annotation):
    text = VERSION_1[annotation]
    assert annotation.entry(annotation.read(annotated(annotation.key, text))) == {annotation.key: text}
    for other in ("", "{", "[]", "\ud800", text.replace('"version":1', '"version":2'), DEEP):
        assert annotation.read(annotated(annotation.key, other)) is None
    for usual, extreme in (("2026", "9999"), (":0.25", ":1.25"), (":2,", f":{10**400},")):
        if usual in text:
            assert annotation.read(annotated(annotation.key, text.replace(usual, extreme))) is None


@pytest.mark.parametrize("annotation", VERSION_1, ids=lambda annotation: annotation.key)
def test_a_deeply_nested_annotation_stops_no_plan(annotation):
    deep = {annotation.key: DEEP}
    pool = model.with_metadata(m.pool(), annotations=deep)
    booting = model.ready_node("b", annotations=deep)[0]
    booting["status"]["conditions"] = model.conditions("Launched")
    cluster = model.build(pool, model.ready_node("a", annotations=deep), booting, model.replicas("web", 3, "3"))
    assert len(plan_provisioning(cluster, Policy(), ObservedState()).launches) == 1
    assert plan_disruption(cluster, Policy(), ObservedState()).budgets
