"""Lays NodeOverlays over the pools' catalogues. The heaviest that matches decides, so nothing is stacked."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.conditions import FALSE
from nodesmith.api.core.quantity import MEMORY, Resources, parse_resources
from nodesmith.api.core.selectors import satisfied
from nodesmith.api.karpenter import VALIDATION_SUCCEEDED, NodePool
from nodesmith.api.overlay import NodeOverlay, overlay_problems
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceType, Offering, OfferingKey, canonical
from nodesmith.cluster.offerings import Catalogues, Mask, OfferingTable

_PRICE = "the price"


class NodeOverlays:
    """The cluster's NodeOverlays, and which of them cannot be applied."""

    def __init__(self) -> None:
        self.objects: dict[str, NodeOverlay] = {}
        self.faults: dict[str, Reason] = {}
        """By name, why an overlay is left out whole."""
        self._basis: object = None

    def lay_over(self, catalogues: Catalogues, pools: Iterable[NodePool]) -> None:
        """Applies the overlays, if a catalogue, an overlay or a pool's labels have changed."""
        overlays = _in_order(self.objects.values())
        with_tables = ((pool, catalogues.table(pool.class_ref)) for pool in (pools if overlays else ()))
        views = {(pool.class_ref, pool.name): (table, _labels_of(pool)) for pool, table in with_tables if table}
        if self._basis == (basis := ([(overlay.name, overlay.spec) for overlay in overlays], views)):
            return
        self._basis, self.faults = basis, {}
        matches: dict[str, list[tuple[OfferingTable, Mask]]] = {}
        accepted: list[NodeOverlay] = []
        for overlay in overlays:
            if problems := overlay_problems(overlay):
                self.faults[overlay.name] = _fault(overlay, "RuntimeValidation", "; ".join(problems))
                continue
            matches[overlay.name] = [(table, _matching(overlay, table, labels)) for table, labels in views.values()]
            clashes = (_clash(overlay, other, matches) for other in accepted)
            if clash := next(filter(None, clashes), None):
                self.faults[overlay.name] = clash
            else:
                accepted.append(overlay)
        tables: dict[Hashable, OfferingTable] = {}
        overlaid = {}
        for number, (view, (table, _)) in enumerate(views.items()):
            if applying := [(o, rows) for o in accepted if (rows := matches[o.name][number][1]).any()]:
                if (alike := (table, *(overlay.name for overlay, _ in applying))) not in tables:
                    tables[alike] = OfferingTable(_overlaid_types(table, applying))
                overlaid[view] = tables[alike]
        catalogues.overlaid = overlaid


def applying_to(
    labels: Mapping[str, str], pool: NodePool | None, types: Iterable[InstanceType], overlays: Iterable[NodeOverlay]
) -> list[NodeOverlay]:
    """The overlays that apply to one launched node, by the verdicts that are recorded on them.

    Only the labels that a plan goes by count: those of its pool and of its offering, which is among `types`.
    """
    if pool is None or not (overlays := list(overlays)):
        return []
    key = OfferingKey.of(labels)
    named = (type_ for type_ in types if type_.name == key.instance_type)
    offered = next((t.node_labels(offering) for t in named for offering in t.offerings if t.key(offering) == key), {})
    labels = _labels_of(pool) | {name: labels.get(name, value) for name, value in offered.items()}
    matching = (o for o in _in_order(overlays) if satisfied(canonical(o.spec.requirements), labels))
    verdicts = ((overlay, overlay.status.condition(VALIDATION_SUCCEEDED)) for overlay in matching)
    return [o for o, verdict in verdicts if not ((verdict and verdict.status == FALSE) or overlay_problems(o))]


def price_under(overlays: Iterable[NodeOverlay], listed: float) -> float:
    return next((overlay.spec.priced(listed) for overlay in overlays if overlay.spec.sets_price), listed)


def sizes_under(
    overlays: Sequence[NodeOverlay], capacity: Resources, allocatable: Resources
) -> tuple[Resources, Resources]:
    added = {r: n for overlay in reversed(overlays) for r, n in parse_resources(overlay.spec.capacity).items()}
    huge_pages = sum(n - capacity.get(r, 0) for r, n in added.items() if r.startswith("hugepages-"))
    return capacity | added, allocatable | added | {MEMORY: max(0, allocatable.get(MEMORY, 0) - huge_pages)}


def _in_order(overlays: Iterable[NodeOverlay]) -> list[NodeOverlay]:
    return sorted(overlays, key=lambda overlay: (overlay.spec.weight, overlay.name), reverse=True)


def _labels_of(pool: NodePool) -> dict[str, str]:
    ref = pool.class_ref
    own = {keys.NODE_POOL: pool.name, keys.class_label(ref.group, ref.kind): ref.name}
    return (pool.spec.template.metadata.labels or {}) | own


def _matching(overlay: NodeOverlay, table: OfferingTable, labels: Mapping[str, str]) -> Mask:
    rows = np.ones(len(table), dtype=np.bool_)
    for r in canonical(overlay.spec.requirements):
        rows &= table.mask(r) if r.key in table.keys else r.admits(labels.get(r.key))
    return rows


def _clash(
    overlay: NodeOverlay, other: NodeOverlay, matches: Mapping[str, Sequence[tuple[OfferingTable, Mask]]]
) -> Reason | None:
    shared = sorted(_subjects(overlay) & _subjects(other)) if overlay.spec.weight == other.spec.weight else []
    for (table, own), (_, theirs) in zip(matches[overlay.name], matches[other.name], strict=True) if shared else ():
        if (both := own & theirs).any():
            type_name = table.rows[int(both.argmax())][0].name
            why = f"nodeoverlay {other.name} has the same weight, and also sets {shared[0]} of {type_name}"
            return _fault(overlay, "Conflict", why, "give one of them a greater weight")
    return None


def _subjects(overlay: NodeOverlay) -> set[str]:
    return {*overlay.spec.capacity, *([_PRICE] if overlay.spec.sets_price else ())}


def _fault(overlay: NodeOverlay, code: str, why: str, fix: str | None = None) -> Reason:
    return Reason(code, f"nodeoverlay {overlay.name} is not applied: {why}", f"nodeoverlay/{overlay.name}", fix=fix)


def _overlaid_types(table: OfferingTable, applying: Sequence[tuple[NodeOverlay, Mask]]) -> list[InstanceType]:
    """The types under the overlays. One whose offerings get different capacities is listed once for each."""
    groups: dict[tuple[InstanceType, tuple[str, ...]], list[Offering]] = defaultdict(list)
    named = {overlay.name: overlay for overlay, _ in applying}
    for row, (type_, offering) in enumerate(table.rows):
        own = [overlay for overlay, rows in applying if rows[row]]
        if any(overlay.spec.sets_price for overlay in own):
            stated = next(overlay for overlay in own if overlay.spec.sets_price).spec.price is not None
            price, available = price_under(own, offering.price), offering.available or (offering.unpriced and stated)
            offering = replace(offering, price=price, list_price=offering.price, available=available)
        groups[type_, tuple(overlay.name for overlay in own if overlay.spec.capacity)].append(offering)
    types = []
    for (type_, names), offerings in groups.items():
        capacity, allocatable = sizes_under([named[name] for name in names], type_.capacity, type_.allocatable)
        sized = replace(type_, capacity=capacity, allocatable=allocatable, overlaid=bool(names))
        types.append(replace(sized, offerings=tuple(offerings)))
    return types
