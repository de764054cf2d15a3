from datetime import UTC, datetime, timedelta

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodesmith.api.core.conditions import Conditions
from nodesmith.api.meta import Condition, ConditionedStatus, Object, ObjectMeta

BORN = datetime(2030, 1, 1, tzinfo=UTC)


def editing(current=(), minute=1, generation=1):
    owner = Object(ObjectMeta(generation=generation, creation_timestamp=BORN))
    return Conditions(owner, current, ("A", "B"), BORN + timedelta(minutes=minute, microseconds=5))


def find_condition(conditions, type_):
    return ConditionedStatus(conditions).condition(type_)


def saved(conditions):
    return msgspec.convert(conditions.to_json(), tuple[Condition, ...])


def test_what_ready_needs_starts_unknown_as_of_creation():
    first = find_condition(saved(editing()), "A")
    assert (first.status, first.reason, first.last_transition_time) == ("Unknown", "AwaitingReconciliation", BORN)


@pytest.mark.parametrize(
    ("a", "b", "ready"),
    [
        ("True", "True", ("True", "Ready", "")),
        ("True", "Unknown", ("Unknown", "ReconcilingDependents", "B=Unknown")),
        ("False", "Unknown", ("False", "UnhealthyDependents", "A=False, B=Unknown")),
    ],
)
def test_ready_follows(a, b, ready):
    conditions = editing()
    for type_, status in (("A", a), ("B", b), ("Unrelated", "False")):
        conditions.set(type_, status)
    found = find_condition(saved(conditions), "Ready")
    assert (found.status, found.reason, found.message) == ready


def test_the_time_moves_only_with_the_status():
    first = editing()
    first.set("A", "False", "One")
    second = editing(saved(first), minute=2, generation=2)
    second.set("A", "False", "Two")
    assert (second.changed, second.transitions) == (True, [])
    assert find_condition(saved(second), "A") == Condition("A", "False", "Two", "", BORN + timedelta(minutes=1), 2)
    third = editing(saved(second), minute=3)
    third.set("A")
    assert {c.type: c.last_transition_time.minute for c in third.transitions} == {"A": 3, "Ready": 3}


def test_a_condition_can_be_removed():
    conditions = editing([Condition("Drifted", "True")])
    conditions.remove("Drifted")
    assert find_condition(saved(conditions), "Drifted") is None


@given(st.dictionaries(st.sampled_from("ABC"), st.sampled_from(["True", "False", "Unknown"])))
def test_saying_the_same_again_changes_nothing(statuses):
    current = ()
    for minute in (1, 2):
        conditions = editing(current, minute)
        for type_, status in statuses.items():
            conditions.set(type_, status)
        current = saved(conditions)
    assert not conditions.changed
    required = {"type", "status", "reason", "message", "lastTransitionTime"}
    assert all(required <= condition.keys() for condition in conditions.to_json())


def test_ready_keeps_its_time_if_it_ends_as_it_began():
    first = editing()
    first.set("A", "False")
    first.set("B")
    second = editing(saved(first), minute=2)
    second.set("A")
    second.set("B", "False")
    assert find_condition(saved(second), "Ready").last_transition_time.minute == 1
