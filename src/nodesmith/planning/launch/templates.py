"""What each pool could launch."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.selectors import COMPARISONS, Requirement, equalities, label_integer
from nodesmith.api.core.taints import Taint
from nodesmith.api.karpenter import NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.cluster.catalogue import canonical
from nodesmith.cluster.needs import NodeFilter, Term
from nodesmith.cluster.offerings import Ints, Mask, OfferingTable
from nodesmith.cluster.shapes import future_labels

UNNAMED = "(new node)"
EVERY_COMBINATION_UP_TO = 64  # each combination is a template, with offering groups of its own to check


@dataclass(eq=False)
class NodeTemplate:
    """A pool's offerings, with one choice of values for the labels that the pool leaves open."""

    pool: NodePool
    table: OfferingTable
    requirements: tuple[Requirement, ...]
    labels: dict[str, str]
    """The labels that the catalogue does not decide."""
    _passing: dict[NodeFilter, Mask] = field(default_factory=dict)

    @cached_property
    def rows(self) -> Mask:
        return self.satisfying(tuple(r for r in self.requirements if r.key in self.table.keys))

    @cached_property
    def fee(self) -> float:
        return pool_settings(self.pool).node_fee

    @cached_property
    def min_values(self) -> dict[str, int]:
        asked = sorted((r.min_values, r.key) for r in self.requirements if r.min_values and r.key in self.table.keys)
        return {key: least for least, key in asked}

    @property
    def taints(self) -> tuple[Taint, ...]:
        return self.pool.spec.template.spec.taints or ()

    @cached_property
    def _settled_labels(self) -> dict[str, str]:
        return future_labels(UNNAMED, self.labels)

    def node_labels(self, row: int) -> dict[str, str]:
        type_, offering = self.table.rows[row]
        return future_labels(UNNAMED, self.labels | type_.node_labels(offering))

    def satisfying(self, term: Term) -> Mask:
        mask = np.ones(len(self.table), dtype=np.bool_)
        for requirement in canonical(term):
            if requirement.key in self.table.keys:
                mask &= self.table.mask(requirement)
            elif not requirement.admits(self._settled_labels.get(requirement.key)):
                return np.zeros_like(mask)
        return mask

    def passing(self, node_filter: NodeFilter) -> Mask:
        if node_filter not in self._passing:
            masks = [np.zeros(len(self.table), dtype=np.bool_), *map(self.satisfying, node_filter.terms)]
            self._passing[node_filter] = np.logical_or.reduce(masks)
        return self._passing[node_filter]

    def variety(self, rows: Ints) -> dict[str, int]:
        """For each key with minValues, how many values the types of these rows offer."""
        table = self.table
        of_types = np.zeros(len(table.types), dtype=np.bool_)
        of_types[table.type_of[rows]] = True
        offered = of_types[table.type_of] & self.rows
        columns = {key: table.column(key) for key in self.min_values}
        return {
            key: sum(values[code] is not None for code in np.unique(codes[offered]))
            for key, (codes, values) in columns.items()
        }

    def shortfall(self, rows: Ints) -> dict[str, int]:
        """The keys whose minValues these rows do not meet, with how many values they do offer."""
        if not self.min_values:
            return {}
        return {key: count for key, count in self.variety(rows).items() if count < self.min_values[key]}


def node_templates(
    pool: NodePool, table: OfferingTable, terms: Sequence[Term], spread_keys: Collection[str]
) -> list[NodeTemplate]:
    """One template for each way to label a node that these selector terms and topology keys can tell apart."""
    template, ref = pool.spec.template, pool.class_ref
    own_labels = template.metadata.labels or {}
    requirements = canonical((*template.spec.requirements, *equalities(own_labels)))
    given = {keys.NODE_POOL: pool.name, keys.class_label(ref.group, ref.kind): ref.name}
    given |= {key: value for key, value in own_labels.items() if key not in table.keys}
    terms = [canonical(term) for term in terms]
    choices = {}
    for key in dict.fromkeys(r.key for r in requirements if r.key not in table.keys):
        asked = list(dict.fromkeys(r for term in terms for r in term if r.key == key))
        choices[key] = _values([r for r in requirements if r.key == key], asked, given.get(key), key in spread_keys)
    return [NodeTemplate(pool, table, requirements, given | own) for own in _combinations(choices, terms, spread_keys)]


def _values(own: list[Requirement], asked: list[Requirement], given: str | None, spread: bool) -> list[str | None]:
    """The values for one open label that the pool allows. Outside a spread, only those that pods tell apart."""
    named = [value for r in (*own, *asked) if r.operator == "In" for value in r.values]
    bounds = [label_integer(r.values[0]) or 0 for r in (*own, *asked) if r.operator in COMPARISONS and r.values]
    excluded = sum(len(r.values) for r in (*own, *asked) if r.operator == "NotIn")
    numbers = [str(n) for bound in (0, *bounds) for n in range(max(bound - 1, 0), bound + excluded + 2)]
    listed = any(r.operator == "In" for r in own)
    candidates = [given] if given is not None else [None, *named] if listed else [None, *numbers, *named]
    allowed = [value for value in dict.fromkeys(candidates) if all(r.admits(value) for r in own)]
    if spread and listed:
        return allowed
    distinct: dict[tuple[bool, ...], str | None] = {}
    for value in allowed:
        distinct.setdefault((spread and value is None, *(r.admits(value) for r in asked)), value)
    return list(distinct.values())


def _combinations(
    choices: Mapping[str, list[str | None]], terms: Sequence[Term], spread_keys: Collection[str]
) -> Iterator[dict[str, str]]:
    if math.prod(map(len, choices.values())) <= EVERY_COMBINATION_UP_TO:
        combinations = list(itertools.product(*choices.values()))
    else:  # one for each term, and for each domain that a spread needs
        combinations = []
        for term in ((), *terms):
            suiting = {
                key: [value for value in values if all(r.admits(value) for r in term if r.key == key)]
                for key, values in choices.items()
            }
            combinations += itertools.product(*(v if key in spread_keys else v[:1] for key, v in suiting.items()))
    for values in dict.fromkeys(combinations):
        yield {key: value for key, value in zip(choices, values, strict=True) if value is not None}
