"""The catalogue as arrays, corrected by what real nodes turned out to be and by what is unavailable."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nodesmith.api import keys
from nodesmith.api.core.quantity import MEMORY, Resources, raise_resources, readable_resources
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.karpenter import NodeClaim, NodeClassRef
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import LEARNED, InstanceType, Offering, OfferingKey, is_sized_by_its_plan
from nodesmith.cluster.node_sizes import UNSEEN, ByType, SeenAttachLimits, SeenSize, SeenSizes, expected_limits
from nodesmith.cluster.state import Key, NodeShape

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

REMEMBERED_MASKS = 5000


def numbered(values: Iterable[Key]) -> tuple[Ints, dict[Key, int]]:
    """Numbers the distinct values in order of appearance. Returns each value's number, and the numbers by value."""
    numbers: dict[Key, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], dtype=np.int64), numbers


class LabelColumn(NamedTuple):
    """One label over all rows: `values[codes[row]]`, where None stands for absent."""

    codes: Ints
    values: list[str | None]


class OfferingTable:
    """A catalogue with one row for each offering, cheapest first, and at one price the newer type first."""

    def __init__(self, types: Sequence[InstanceType]) -> None:
        self.types = types
        rows = ((type_, offering) for type_ in types for offering in type_.offerings)
        self.rows = sorted(rows, key=lambda row: (row[1].cost, -row[0].generation))
        self.price: Floats = np.array([offering.cost for _, offering in self.rows], dtype=np.float64)
        number = {type_: i for i, type_ in enumerate(types)}
        self.type_of: Ints = np.array([number[type_] for type_, _ in self.rows], dtype=np.int64)
        self.offering_keys = frozenset((keys.ZONE, keys.CAPACITY_TYPE)).union(*(o.labels for _, o in self.rows))
        of_types = (*(type_.labels for type_ in types), *{type_.own_labels for type_ in types})
        self.keys = self.offering_keys.union((keys.INSTANCE_TYPE,), *of_types)
        self.real_sizes: Mapping[str, SeenSize] = {}
        self._seen_limits: ByType = {}
        self._attach_limits: ByType | None = None
        self.listed: Mask = np.array([offering.available for _, offering in self.rows], dtype=np.bool_)
        self._rows_of: dict[OfferingKey, list[int]] = {}
        for row, (type_, offering) in enumerate(self.rows):
            self._rows_of.setdefault(type_.key(offering), []).append(row)
        self.reservations = {t.key(o): o.reservation_size for t, o in self.rows if o.reservation_size is not None}
        self._columns: dict[str, LabelColumn] = {}
        self._masks: dict[Requirement, Mask] = {}
        self._amounts: dict[tuple[str, str], Floats] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def size(self, type_: InstanceType) -> Resources:
        return self.real_sizes.get(type_.name, UNSEEN).allocatable_of(type_)

    def most_capacity(self, type_: InstanceType) -> Resources:
        return self.real_sizes.get(type_.name, UNSEEN).most_capacity_of(type_)

    def attach_limits(self, type_name: str) -> Mapping[str, int]:
        if self._attach_limits is None:
            self._attach_limits = expected_limits(self.types, self._seen_limits)
        return self._attach_limits.get(type_name, {})

    def attachable(self, driver: str) -> Floats:
        """How many of the driver's volumes each row attaches, or infinity where no limit is known."""
        by_type = [self.attach_limits(type_.name).get(driver, np.inf) for type_ in self.types]
        return np.array(by_type, dtype=np.float64)[self.type_of]

    def row_of(self, key: OfferingKey) -> tuple[InstanceType, Offering] | None:
        rows = self._rows_of.get(key)
        return self.rows[rows[0]] if rows else None

    def rows_of(self, offerings: Iterable[OfferingKey]) -> Mask:
        mask = np.zeros(len(self), dtype=np.bool_)
        for key in offerings:
            mask[self._rows_of[key] if key in self._rows_of else self._rows_in_scopes.get(key, [])] = True
        return mask

    @cached_property
    def _rows_in_scopes(self) -> dict[OfferingKey, list[int]]:
        found: dict[OfferingKey, list[int]] = {}
        for row, (type_, offering) in enumerate(self.rows):
            for key in type_.refusal_keys(offering)[1:] if offering.scopes else ():
                found.setdefault(key, []).append(row)
        return found

    @cached_property
    def unpriced(self) -> Mask:
        return np.array([offering.unpriced for _, offering in self.rows], dtype=np.bool_) & ~self.listed

    @cached_property
    def last_resort(self) -> Mask:
        """The specialised types' rows, but for reservations, which are paid for whether they are used or not."""
        specialised = np.array([type_.specialised for type_ in self.types], dtype=np.bool_)[self.type_of]
        return specialised & ~self.mask(Requirement(keys.CAPACITY_TYPE, "In", (keys.RESERVED,)))

    def available(self, unavailable: Iterable[OfferingKey]) -> Mask:
        return self.listed & ~self.rows_of(unavailable)

    @cached_property
    def list_price(self) -> Floats:
        """The prices that the provider goes by, since it knows nothing of overlays."""
        return self.price + [0 if o.list_price is None else o.list_price - o.price for _, o in self.rows]

    def column(self, key: str) -> LabelColumn:
        if key not in self._columns:
            if key in self.offering_keys:
                rows, values = np.arange(len(self)), [type_.label(offering, key) for type_, offering in self.rows]
            else:
                rows, values = self.type_of, [type_.label(None, key) for type_ in self.types]
            codes, numbers = numbered(values)
            self._columns[key] = LabelColumn(codes[rows], list(numbers))
        return self._columns[key]

    def mask(self, requirement: Requirement) -> Mask:
        if requirement not in self._masks:
            if len(self._masks) >= REMEMBERED_MASKS:
                self._masks.clear()
            codes, values = self.column(requirement.key)
            admits = set(requirement.values).__contains__ if requirement.operator == "In" else requirement.admits
            self._masks[requirement] = np.array(list(map(admits, values)), dtype=np.bool_)[codes]
        return self._masks[requirement]

    def allocatable(self, resource: str) -> Floats:
        return self._amount("allocatable", resource, map(self.size, self.types))

    def capacity(self, resource: str) -> Floats:
        return self._amount("capacity", resource, map(self.most_capacity, self.types))

    def correct(self, real_sizes: Mapping[str, SeenSize], seen_limits: ByType) -> None:
        """Applies what real nodes have shown. The mappings are kept, and must not change afterwards."""
        if self._seen_limits is not seen_limits:
            self._seen_limits, self._attach_limits = seen_limits, None
        if self.real_sizes is not real_sizes and self.real_sizes != real_sizes:
            self._amounts.clear()
        self.real_sizes = real_sizes

    def _amount(self, measure: str, resource: str, sizes: Iterable[Resources]) -> Floats:
        if (measure, resource) not in self._amounts:
            by_type = np.array([size.get(resource, 0) for size in sizes], dtype=np.float64)
            self._amounts[measure, resource] = by_type[self.type_of]
        return self._amounts[measure, resource]


class Catalogues:
    """The catalogue of each node class, with what real nodes and failed launches have shown of its offerings."""

    def __init__(self) -> None:
        self.unavailable: frozenset[OfferingKey] = frozenset()
        self.recently_failed: Mapping[OfferingKey, Reason] = {}
        """Offerings that consolidation does not go back to yet."""
        self.interrupted: frozenset[OfferingKey] = frozenset()
        """Those of `recently_failed` that were interrupted. Pending pods avoid them while another will do."""
        self.overlaid: Mapping[tuple[NodeClassRef, str], OfferingTable] = {}
        """By class and pool, the catalogues that NodeOverlays have changed."""
        self.seen_limits = SeenAttachLimits()
        self._tables: dict[NodeClassRef, OfferingTable] = {}
        self.seen_sizes: dict[NodeClassRef, SeenSizes] = defaultdict(SeenSizes)

    def copy(self) -> "Catalogues":
        """A copy that shares the tables, which are corrected whenever they are asked for."""
        twin = Catalogues()
        twin.unavailable, twin.interrupted = self.unavailable, self.interrupted
        twin.recently_failed, twin._tables = self.recently_failed, dict(self._tables)
        twin.seen_sizes |= {ref: sizes.copy() for ref, sizes in self.seen_sizes.items()}
        twin.seen_limits = self.seen_limits.copy()
        return twin

    def update(self, catalogues: Mapping[NodeClassRef, Sequence[InstanceType]]) -> None:
        """Sets the catalogue of every node class that can launch."""
        kept = {ref: table for ref, table in self._tables.items() if table.types is catalogues.get(ref)}
        self._tables = {ref: kept[ref] if ref in kept else OfferingTable(types) for ref, types in catalogues.items()}
        for ref in catalogues.keys() - kept.keys():
            self.seen_sizes[ref].revise(catalogues[ref])

    def instance_types(self) -> Iterator[InstanceType]:
        return (type_ for table in self._tables.values() for type_ in table.types)

    def table(self, ref: NodeClassRef, pool: str = "") -> OfferingTable | None:
        """The class's catalogue, as the pool sees it."""
        table = self._tables.get(ref)
        if table is not None:
            table = self.overlaid.get((ref, pool), table) if self.overlaid else table
            table.correct(self.seen_sizes[ref].by_type, self.seen_limits.by_type)
        return table

    def with_attach_limits(self, shape: NodeShape, claim: NodeClaim | None) -> NodeShape:
        """Gives a claim's node the limits that its drivers have yet to report."""
        table = self.table(claim.class_ref) if claim else None
        expected = table.attach_limits(shape.labels.get(keys.INSTANCE_TYPE, "")) if table else {}
        if expected.keys() <= shape.attach_limits.keys():
            return shape
        return replace(shape, attach_limits={**expected, **shape.attach_limits})

    def as_expected(self, shape: NodeShape, claim: NodeClaim) -> NodeShape:
        """Gives a launched claim's shape the size and labels that its node is expected to join with.

        Its status has only the provider's estimate, and Karpenter's claims lack some of the labels.
        """
        table = self.table(claim.class_ref, claim.pool_name)
        if table is None or (row := table.row_of(OfferingKey.of(shape.labels))) is None:
            return shape
        type_, offering = row
        allocatable, seen = dict(shape.allocatable), table.real_sizes.get(type_.name, UNSEEN)
        if keys.CAPACITY_OVERLAID not in claim.metadata.annotations:
            learned = {*seen.allocatable, *([MEMORY] if seen.memory and type_.nominal_memory else ())}
            allocatable |= {r: n for r, n in table.size(type_).items() if r in learned}
        if is_sized_by_its_plan(claim) and not seen.allocatable:  # a restart may have lost what the plan knew
            requests = readable_resources(claim.spec.resources.requests)
            raise_resources(allocatable, {r: amount for r, amount in requests.items() if r in LEARNED})
        capacity = shape.capacity | ({MEMORY: table.most_capacity(type_)[MEMORY]} if type_.nominal_memory else {})
        return replace(shape, labels={**offering.labels, **shape.labels}, allocatable=allocatable, capacity=capacity)
