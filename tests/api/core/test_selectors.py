import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodesmith.api.core.selectors import LabelSelector, Requirement, satisfied


@pytest.mark.parametrize(
    ("operator", "values", "passing", "failing"),
    [
        ("In", ("a", ""), ["a", ""], ["A", None]),
        ("NotIn", ("a",), ["b", "", None], ["a"]),
        ("Exists", (), ["a", ""], [None]),
        ("DoesNotExist", (), [None], ["a", ""]),
        ("Gt", ("9",), ["10", "010", str(2**63 - 1)], ["9", "9.5", "1_0", "x", "", None, str(2**63)]),
        ("Lt", ("9",), ["8", "0"], ["9", "10", "x", None]),
        ("Gte", ("9",), ["9"], ["8"]),
        ("Lte", ("9",), ["9"], ["10"]),
        ("Gt", ("1", "2"), [], ["3"]),
        ("Gt", ("x",), [], ["3"]),
        ("Equals", ("a",), [], ["a"]),
    ],
)
def test_operators(operator, values, passing, failing):
    assert list(filter(Requirement("k", operator, values).admits, passing + failing)) == passing


def test_a_selector_needs_all_its_parts_and_an_empty_one_matches_everything():
    selector = LabelSelector({"app": "web"}, (Requirement("canary", "DoesNotExist"),))
    assert selector.matches({"app": "web", "tier": "a"})
    assert not selector.matches({"app": "web", "canary": ""})
    assert not selector.matches({})
    assert LabelSelector().matches({})


words = st.sampled_from(["a", "b", ""])
labels = st.dictionaries(st.sampled_from("xy"), words)
operators = st.sampled_from(["In", "NotIn", "Exists", "DoesNotExist"])
requirements = st.builds(Requirement, st.sampled_from("xy"), operators, st.lists(words).map(tuple), st.none())


@given(labels, st.lists(requirements, max_size=2).map(tuple), labels)
def test_a_selector_and_its_requirements_agree(wanted, expressions, actual):
    selector = LabelSelector(wanted, expressions)
    assert selector.matches(actual) == satisfied(selector.requirements, actual)
