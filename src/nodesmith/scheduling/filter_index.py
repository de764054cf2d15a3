"""The rules about labels and taints, for many nodes at once."""

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property

import numpy as np

from nodesmith.api.core.selectors import Requirement
from nodesmith.cluster.needs import Constraints, NodeFilter, PodNeeds
from nodesmith.cluster.offerings import Ints, Mask, numbered
from nodesmith.cluster.state import NodeShape, PodClass
from nodesmith.scheduling.rules import fixed_refusal


class NodeFilterIndex:
    """Finds the nodes whose labels and taints a pod accepts, by putting each rule once to each distinct value."""

    def __init__(self, shapes: Sequence[NodeShape]) -> None:
        self._shapes = shapes
        self._columns: dict[str, tuple[Ints, dict[str | None, int]]] = {}
        self._admitting: dict[Hashable, Mask] = {}

    def admitting(self, needs: PodNeeds, constraints: Constraints) -> Mask:
        """The nodes where `fixed_refusal` would find none. Callers share the mask, and must not change it."""
        key = needs.tolerations, constraints.filters, constraints.heeds_soft_taints
        if (mask := self._admitting.get(key)) is None:
            codes, samples = self._by_taints
            taints_only = Constraints(heeds_soft_taints=constraints.heeds_soft_taints)
            mask = np.array([not fixed_refusal(needs, taints_only, shape) for shape in samples], dtype=np.bool_)[codes]
            for node_filter in constraints.filters:
                mask &= self._passing(node_filter)
            self._admitting[key] = mask
        return mask

    def admitting_any(self, classes: Iterable[PodClass]) -> Mask:
        mask = np.zeros(len(self._shapes), dtype=np.bool_)
        for needs in {(cls.needs.tolerations, cls.needs.required.filters): cls.needs for cls in classes}.values():
            mask |= self.admitting(needs, needs.required)
        return mask

    def having(self, key: str, values: Iterable[str | None]) -> Mask:
        """The nodes whose label has one of these values. None stands for a label that is absent."""
        codes, code_of = self._column(key)
        wanted = np.zeros(len(code_of), dtype=np.bool_)
        wanted[[code_of[value] for value in values if value in code_of]] = True
        return wanted[codes]

    def revised(self, shapes: Sequence[NodeShape]) -> "NodeFilterIndex":
        """An index of these shapes, which looks only at those that this one has not seen."""
        places = np.array([self._place_of.get(id(shape), -1) for shape in shapes], dtype=np.int64)
        unseen = np.flatnonzero(places < 0)
        places[unseen] = len(self._shapes) + np.arange(len(unseen))
        return _RevisedIndex(shapes, (self, NodeFilterIndex([shapes[n] for n in unseen.tolist()])), places)

    @cached_property
    def _place_of(self) -> dict[int, int]:
        return {id(shape): place for place, shape in enumerate(self._shapes)}

    def _passing(self, node_filter: NodeFilter) -> Mask:
        mask = np.zeros(len(self._shapes), dtype=np.bool_)
        for term in node_filter.terms:
            mask |= np.logical_and.reduce([np.ones_like(mask), *map(self._meeting, term)])
        return mask

    def _meeting(self, requirement: Requirement) -> Mask:
        key = requirement.key
        listed = requirement.operator == "In"
        return self.having(key, requirement.values if listed else filter(requirement.admits, self._column(key)[1]))

    def _column(self, key: str) -> tuple[Ints, dict[str | None, int]]:
        if key not in self._columns:
            self._columns[key] = numbered([shape.labels.get(key) for shape in self._shapes])
        return self._columns[key]

    @cached_property
    def _by_taints(self) -> tuple[Ints, list[NodeShape]]:
        codes, _ = numbered([(shape.taints, shape.cordoned) for shape in self._shapes])
        return codes, list(dict(zip(codes.tolist(), self._shapes, strict=True)).values())


class _RevisedIndex(NodeFilterIndex):
    """An index that takes its answers from other indexes."""

    def __init__(self, shapes: Sequence[NodeShape], parts: Sequence[NodeFilterIndex], places: Ints) -> None:
        """`places` says where each shape is found when the parts are laid end to end."""
        super().__init__(shapes)
        self._parts, self._places = parts, places

    def admitting(self, needs: PodNeeds, constraints: Constraints) -> Mask:
        return np.concatenate([part.admitting(needs, constraints) for part in self._parts])[self._places]
