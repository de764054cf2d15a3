from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nodesmith.api import keys
from nodesmith.api.core.duration import format_time
from nodesmith.api.kinds import PDB, POD, VOLUME_ATTACHMENT
from nodesmith.planning.rules.drain import DrainState, EvictionRefusal, awaited_attachments, next_step
from tests.support import manifests as m

START = datetime(2026, 1, 6, 12, tzinfo=UTC)
DRAIN = DrainState(tainted_at=START)


def at(seconds):
    return START + timedelta(seconds=seconds)


def pod(name, *, owner=None, critical=False, tolerant=False, protect=None, grace=30, created=-600, **state):
    """`deleted` is when it was told to stop, and `phase` its phase."""
    built = m.pod(name, app="web", terminationGracePeriodSeconds=grace)
    meta, spec = built["metadata"], built["spec"]
    meta |= {"uid": name, "creationTimestamp": format_time(at(created))}
    meta["ownerReferences"] = [{"kind": owner}] if owner else []
    meta["annotations"] = {keys.DO_NOT_DISRUPT: protect} if protect else {}
    if "deleted" in state:
        meta |= {"deletionTimestamp": format_time(at(state["deleted"] + grace)), "deletionGracePeriodSeconds": grace}
    spec["priorityClassName"] = "system-node-critical" if critical else ""
    spec["tolerations"] = [{"operator": "Exists"}] if tolerant else []
    built["status"] = {
        "phase": state.get("phase", "Running"),
        "startTime": meta["creationTimestamp"],
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    return m.typed(POD, built)


def names(pods):
    return [pod.name for pod in pods]


CLOSED_PDB = m.typed(PDB, m.pdb("web", minAvailable=1) | {"status": {"desiredHealthy": 1, "expectedPods": 1}})


def test_tiers_leave_one_after_another():
    order = [
        pod("ordinary"),
        pod("tolerant", tolerant=True),
        pod("daemon", owner="DaemonSet"),
        pod("critical", critical=True),
        pod("critical-tolerant", critical=True, tolerant=True),
        pod("critical-daemon", owner="DaemonSet", critical=True),
    ]
    for gone in range(len(order)):
        assert next_step(DRAIN, order[gone:][::-1], [], START).evict == [order[gone]]


@pytest.mark.parametrize(
    "bystander",
    [
        pod("finished", phase="Succeeded", protect="true"),
        pod("static", owner="Node"),
        pod("tolerant-daemon", owner="DaemonSet", tolerant=True),
        pod("overdue", deleted=-90),
    ],
    ids=lambda pod: pod.name,
)
def test_some_pods_are_neither_evicted_nor_awaited(bystander):
    assert next_step(DRAIN, [bystander], [], START).done


def test_a_stopping_pod_holds_later_tiers_until_a_minute_past_its_grace_period():
    step = next_step(DRAIN, [pod("slow", deleted=0, grace=120), pod("daemon", owner="DaemonSet")], [], at(100))
    assert (step.evict, step.look_again) == ([], at(180))
    assert [(reason.code, reason.object) for reason in step.reasons] == [("PodStopping", "pod/default/slow")]


@pytest.mark.parametrize(("value", "look_again"), [("true", at(600)), ("15m", at(300))])
def test_do_not_disrupt_holds_later_tiers_but_not_its_own(value, look_again):
    step = next_step(DRAIN, [pod("held", protect=value), pod("free"), pod("daemon", owner="DaemonSet")], [], START)
    assert (names(step.evict), step.look_again) == (["free"], look_again)
    assert [(reason.code, reason.object) for reason in step.reasons] == [("DoNotDisrupt", "pod/default/held")]


@pytest.mark.parametrize(("pdbs", "code"), [([CLOSED_PDB], "PdbNeverAllows"), ([], "EvictionRefused")])
def test_a_refused_pod_is_asked_for_again_after_its_back_off(pdbs, code):
    drain = DrainState(START, refusals={"web": EvictionRefusal("no", 1, at(4))})
    waiting = next_step(drain, [pod("web")], pdbs, START)
    assert (waiting.evict, waiting.look_again, waiting.reasons[0].code) == ([], at(4), code)
    assert names(next_step(drain, [pod("web")], pdbs, at(4)).evict) == ["web"]


def test_a_tolerant_pod_is_evicted_once():
    assert names(next_step(DRAIN, [pod("first", tolerant=True)], [], START).evict) == ["first"]
    called = DrainState(START, last_call=START)
    assert names(next_step(called, [pod("refused-at-first", tolerant=True)], [], at(9)).evict) == ["refused-at-first"]
    assert next_step(called, [pod("successor", tolerant=True, created=0)], [], at(9)).done


@pytest.mark.parametrize(("protect", "pdbs"), [("true", []), (None, [CLOSED_PDB])])
def test_a_pod_that_came_back_is_still_protected_until_the_deadline(protect, pdbs):
    drain, pods = DrainState(START, at(600), last_call=START), [pod("back", tolerant=True, created=1, protect=protect)]
    step = next_step(drain, pods, pdbs, at(599))
    assert (len(step.held), step.evict, step.delete, step.look_again) == (1, [], [], at(600))
    assert next_step(drain, pods, pdbs, at(600)).done


def test_a_late_arrival_is_evicted_unless_it_must_have_gone_past_the_scheduler():
    assert names(next_step(DRAIN, [pod("stale-bind", created=2)], [], at(3)).evict) == ["stale-bind"]
    assert next_step(DRAIN, [pod("pinned", created=60)], [], at(61)).done


@pytest.mark.parametrize(
    ("subject", "now", "grace", "look_again"),
    [
        (pod("early", protect="true", grace=60), 539, None, at(540)),
        (pod("due", protect="true", grace=60), 540, 60, None),
        (pod("longer-than-the-node's", grace=3600), 0, 600, None),
        (pod("endless", grace=2**62), 0, 600, None),
        (pod("late", grace=60), 610, 1, None),
        (pod("would-outlast", deleted=0, grace=3600), 10, 590, None),
        (pod("will-make-it", deleted=540, grace=60), 550, None, at(600)),
        (pod("already-cut-short", deleted=610, grace=1), 610, None, at(611)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_deadline_forces_pods_out_with_the_time_that_is_left(subject, now, grace, look_again):
    step = next_step(DrainState(START, at(600)), [subject], [], at(now))
    assert (step.delete, step.look_again) == ([(subject, grace)] if grace else [], look_again)


def test_the_deadline_overrides_tiers():
    pods = [pod("held", protect="true", grace=10), pod("daemon", owner="DaemonSet", grace=100)]
    assert next_step(DrainState(START, at(600)), pods, [], at(500)).delete == [(pods[1], 100)]


ANY_PODS = st.lists(
    st.fixed_dictionaries(
        {
            "owner": st.sampled_from([None, "DaemonSet", "Node"]),
            "critical": st.booleans(),
            "tolerant": st.booleans(),
            "protect": st.sampled_from([None, "true", "11m"]),
            "grace": st.integers(0, 900),
            "created": st.integers(-600, 100),
        },
        optional={"deleted": st.integers(-100, 100)},
    ),
    max_size=6,
).map(lambda specs: [pod(f"p{index}", **spec) for index, spec in enumerate(specs)])


@settings(derandomize=True, deadline=None, database=None)
@given(ANY_PODS, st.integers(100, 700), st.none() | st.just(START))
def test_with_a_deadline_a_drain_always_acts_or_knows_when_to_look_again(pods, now, last_call):
    step = next_step(DrainState(START, at(600), last_call), pods, [CLOSED_PDB], at(now))
    assert step.done or step.evict or step.delete or (step.reasons and step.look_again > at(now))
    assert step.done or now < 660


@settings(derandomize=True, deadline=None, database=None)
@given(ANY_PODS, st.integers(100, 700))
def test_without_a_deadline_nothing_is_forced(pods, now):
    step = next_step(DRAIN, pods, [], at(now))
    assert not step.delete
    assert all(pod.metadata.annotations.get(keys.DO_NOT_DISRUPT) != "true" for pod in step.evict)


def test_volumes_of_pods_that_stay_are_not_awaited():
    logs, data, inline = (
        m.typed(VOLUME_ATTACHMENT, {"spec": {"source": {"persistentVolumeName": name}}})
        for name in ("logs", "data", "")
    )
    assert awaited_attachments([logs, data, inline], {"logs"}) == [data]
