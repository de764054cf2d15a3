"""The catalogue as arrays, corrected by what real nodes turned out to be and by what is sold out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nodesmith.api import keys
from nodesmith.api.karpenter import NodeClaim, NodeClassRef
from nodesmith.api.quantity import CPU, EPHEMERAL_STORAGE, MEMORY, PODS, Resources
from nodesmith.api.reason import Reason
from nodesmith.api.selectors import Requirement
from nodesmith.cluster.attach_limits import ByDriver, ByType, SeenLimits, expected_limits
from nodesmith.cluster.catalogue import InstanceType, Offering, OfferingKey
from nodesmith.cluster.state import NodeShape

Mask = NDArray[np.bool_]
Ints = NDArray[np.int64]
Floats = NDArray[np.float64]

# Other resources appear some time after a node joins, so their absence teaches nothing.
LEARNED = (CPU, MEMORY, EPHEMERAL_STORAGE, PODS)
REMEMBERED_MASKS = 5000


class Column(NamedTuple):
    """One label over all rows: `values[codes[row]]`, where None stands for absent."""

    codes: Ints
    values: list[str | None]


class OfferingTable:
    """One row for each offering of each type, cheapest first."""

    def __init__(self, types: Sequence[InstanceType]) -> None:
        self.types = types
        self.rows = sorted(((t, offering) for t in types for offering in t.offerings), key=lambda row: row[1].price)
        self.price: Floats = np.array([offering.price for _, offering in self.rows], dtype=np.float64)
        number = {type_: i for i, type_ in enumerate(types)}
        self.type_of: Ints = np.array([number[type_] for type_, _ in self.rows], dtype=np.int64)
        self.offering_keys = frozenset((keys.ZONE, keys.CAPACITY_TYPE)).union(*(o.labels for _, o in self.rows))
        self.keys = self.offering_keys.union((keys.INSTANCE_TYPE,), *(type_.labels for type_ in types))
        self.real_sizes: Mapping[str, Resources] = {}
        self._seen_limits: ByType = {}
        self._attach_limits: ByType | None = None
        self._listed: Mask = np.array([offering.available for _, offering in self.rows], dtype=np.bool_)
        self._rows_of: dict[OfferingKey, list[int]] = {}
        for row, (type_, offering) in enumerate(self.rows):
            self._rows_of.setdefault(type_.key(offering), []).append(row)
        self.reservations = {t.key(o): o.reservation_size for t, o in self.rows if o.reservation_size is not None}
        self._columns: dict[str, Column] = {}
        self._masks: dict[Requirement, Mask] = {}
        self._amounts: dict[tuple[str, str], Floats] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def labels(self, row: int) -> dict[str, str]:
        type_, offering = self.rows[row]
        return type_.node_labels(offering)

    def size(self, type_: InstanceType) -> Resources:
        return type_.allocatable | self.real_sizes.get(type_.name, {})

    def attach_limits(self, type_name: str) -> ByDriver:
        if self._attach_limits is None:
            self._attach_limits = expected_limits(self.types, self._seen_limits)
        return self._attach_limits.get(type_name, {})

    def attachable(self, driver: str) -> Floats:
        """Infinity where no limit is known."""
        by_type = [self.attach_limits(type_.name).get(driver, np.inf) for type_ in self.types]
        return np.array(by_type, dtype=np.float64)[self.type_of]

    def offering_of(self, key: OfferingKey) -> Offering | None:
        rows = self._rows_of.get(key)
        return self.rows[rows[0]][1] if rows else None

    def rows_of(self, offerings: Iterable[OfferingKey]) -> Mask:
        mask = np.zeros(len(self), dtype=np.bool_)
        mask[[row for key in offerings for row in self._rows_of.get(key, ())]] = True
        return mask

    def available(self, sold_out: Iterable[OfferingKey]) -> Mask:
        return self._listed & ~self.rows_of(sold_out)

    @cached_property
    def list_price(self) -> Floats:
        """What the provider goes by, since it knows nothing of overlays."""
        return np.array([o.price if o.list_price is None else o.list_price for _, o in self.rows], dtype=np.float64)

    def column(self, key: str) -> Column:
        if key not in self._columns:
            numbers: dict[str | None, int] = {}
            if key in self.offering_keys:
                rows, values = np.arange(len(self)), [type_.label(offering, key) for type_, offering in self.rows]
            else:
                rows, values = self.type_of, [type_.label(None, key) for type_ in self.types]
            codes = np.array([numbers.setdefault(value, len(numbers)) for value in values], dtype=np.int64)
            self._columns[key] = Column(codes[rows], list(numbers))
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
        return self._amount("capacity", resource, (type_.capacity for type_ in self.types))

    def correct(self, real_sizes: Mapping[str, Resources], seen_limits: ByType) -> None:
        """The mappings are kept, and must not change afterwards."""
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


class Market:
    def __init__(self) -> None:
        self.sold_out: frozenset[OfferingKey] = frozenset()
        self.shunned: Mapping[OfferingKey, Reason] = {}
        """Offerings that consolidation does not go back to yet."""
        self.taken_back: frozenset[OfferingKey] = frozenset()
        """Those of them that were interrupted. Pending pods avoid them while another will do."""
        self.overlaid: Mapping[tuple[NodeClassRef, str], OfferingTable] = {}
        """By class and pool, the catalogues that NodeOverlays have changed."""
        self.seen_limits = SeenLimits()
        self._tables: dict[NodeClassRef, OfferingTable] = {}
        self._witnesses: dict[tuple[NodeClassRef, str], dict[str, Resources]] = {}
        self._real_sizes: dict[NodeClassRef, dict[str, Resources]] = {}

    def copy(self) -> "Market":
        """It shares the tables, which are corrected whenever they are asked for."""
        twin = Market()
        twin.sold_out, twin.shunned, twin._tables = self.sold_out, self.shunned, dict(self._tables)
        twin.taken_back = self.taken_back
        twin._witnesses = {key: dict(sizes) for key, sizes in self._witnesses.items()}
        twin._real_sizes, twin.seen_limits = dict(self._real_sizes), self.seen_limits.copy()
        return twin

    def stock(self, catalogues: Mapping[NodeClassRef, Sequence[InstanceType]]) -> None:
        """Sets the catalogue of every node class that can launch."""
        kept = {ref: table for ref, table in self._tables.items() if table.types is catalogues.get(ref)}
        self._tables = {ref: kept[ref] if ref in kept else OfferingTable(types) for ref, types in catalogues.items()}

    def table(self, ref: NodeClassRef, pool: str = "") -> OfferingTable | None:
        """The class's catalogue, as the pool sees it."""
        table = self._tables.get(ref)
        if table is not None:
            table = self.overlaid.get((ref, pool), table) if self.overlaid else table
            table.correct(self._real_sizes.get(ref, {}), self.seen_limits.by_type)
        return table

    def with_attach_limits(self, shape: NodeShape, claim: NodeClaim | None) -> NodeShape:
        """Gives a claim's node the limits that its drivers have yet to report."""
        table = self.table(claim.class_ref) if claim else None
        expected = table.attach_limits(shape.labels.get(keys.INSTANCE_TYPE, "")) if table else {}
        if expected.keys() <= shape.attach_limits.keys():
            return shape
        return replace(shape, attach_limits={**expected, **shape.attach_limits})

    def witness(self, ref: NodeClassRef, type_name: str, node: str, allocatable: Resources) -> None:
        """A type is as small as its smallest living node. The lesson outlasts the last of them."""
        size = {resource: allocatable[resource] for resource in LEARNED if allocatable.get(resource)}
        witnesses = self._witnesses.setdefault((ref, type_name), {})
        if witnesses.get(node) != size:
            no_news = node not in witnesses and next(iter(witnesses.values()), None) == size
            witnesses[node] = size
            if not no_news:  # or loading a cluster would take time by the square of its nodes
                self._learn(ref, type_name)

    def dismiss(self, ref: NodeClassRef, type_name: str, node: str) -> None:
        witnesses = self._witnesses.get((ref, type_name), {})
        if witnesses.pop(node, None) is not None and witnesses:
            self._learn(ref, type_name)

    def _learn(self, ref: NodeClassRef, type_name: str) -> None:
        sizes = self._witnesses[ref, type_name].values()
        learned = {
            resource: min(amounts) for resource in LEARNED if (amounts := [s[resource] for s in sizes if resource in s])
        }
        self._real_sizes[ref] = self._real_sizes.get(ref, {}) | {type_name: learned}
