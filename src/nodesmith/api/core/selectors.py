"""Labels: Kubernetes' syntax for their keys and values, and the selectors and requirements that test them."""

import re
from collections.abc import Iterable, Mapping
from operator import ge, gt, le, lt

from msgspec import field

from nodesmith.api.meta import Record

COMPARISONS = {"Gt": gt, "Lt": lt, "Gte": ge, "Lte": le}
_INTEGER = re.compile(r"[+-]?[0-9]+")

_SEGMENT = r"([A-Za-z0-9][-A-Za-z0-9_.]*)?[A-Za-z0-9]"
_DNS_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
KEY_PATTERN = rf"^({_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_SEGMENT}$"
VALUE_PATTERN = rf"^({_SEGMENT})?$"
LONGEST_VALUE = 63
LONGEST_PREFIX = 253

_RULE = f"at most {LONGEST_VALUE} letters, digits, '-', '_' or '.', with a letter or digit at each end"


class Requirement(Record, frozen=True):
    """One test of one label. Label selectors, node selectors and NodePools all use this form."""

    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()
    min_values: int | None = None

    def admits(self, value: str | None) -> bool:
        """Returns whether a label with this value passes. None stands for a label that is absent."""
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
        compare = COMPARISONS.get(self.operator)
        if compare is None or len(self.values) != 1:
            return False
        number, bound = label_integer(value), label_integer(self.values[0])
        return number is not None and bound is not None and compare(number, bound)

    def __str__(self) -> str:
        return f"{self.key} {self.operator}" + (f" [{', '.join(self.values)}]" if self.values else "")


class LabelSelector(Record, frozen=True):
    """A selector of objects by their labels."""

    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: tuple[Requirement, ...] = ()

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        return (*equalities(self.match_labels), *self.match_expressions)

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and satisfied(self.match_expressions, labels)


def one_of(key: str, *values: str) -> Requirement:
    return Requirement(key, "In", values)


def equalities(labels: Mapping[str, str]) -> tuple[Requirement, ...]:
    return tuple(one_of(key, value) for key, value in sorted(labels.items()))


def satisfied(requirements: Iterable[Requirement], labels: Mapping[str, str]) -> bool:
    return all(requirement.admits(labels.get(requirement.key)) for requirement in requirements)


def label_integer(text: str | None) -> int | None:
    """Returns the value as Kubernetes reads it for a comparison: a signed 64-bit decimal, or nothing."""
    if text is None or len(text) > 63 or not _INTEGER.fullmatch(text):
        return None
    number = int(text)
    return number if -(2**63) <= number < 2**63 else None


def key_problem(key: str) -> str:
    """Returns why Kubernetes refuses a label key, or an empty string."""
    prefix, _, name = key.rpartition("/")
    if len(prefix) <= LONGEST_PREFIX and len(name) <= LONGEST_VALUE and re.fullmatch(KEY_PATTERN, key):
        return ""
    return f"{key!r} is not a valid key: after an optional lower-case domain and '/', it takes {_RULE}"


def value_problem(value: str) -> str:
    """Returns why Kubernetes refuses a label value, or an empty string."""
    if len(value) <= LONGEST_VALUE and re.fullmatch(VALUE_PATTERN, value):
        return ""
    return f"{value!r} is not a valid label value, which takes {_RULE}"
