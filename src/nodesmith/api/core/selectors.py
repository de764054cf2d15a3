"""Label selectors and node requirements, judged against concrete labels."""

import re
from collections.abc import Iterable, Mapping
from operator import ge, gt, le, lt

from msgspec import field

from nodesmith.api.meta import Record

COMPARISONS = {"Gt": gt, "Lt": lt, "Gte": ge, "Lte": le}
_INTEGER = re.compile(r"[+-]?[0-9]+")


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
