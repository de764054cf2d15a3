"""Which zones and other domains a new node had better go to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.quantity import CPU
from nodesmith.api.core.taints import Toleration
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Needs, NodeFilter, SpreadScope
from nodesmith.cluster.offerings import Mask
from nodesmith.cluster.volumes import VOLUME
from nodesmith.planning.launch.templates import NodeTemplate
from nodesmith.scheduling.node_rules import taint_refusal

_Spreader = tuple[str, SpreadScope, tuple[Toleration, ...], tuple[NodeFilter, ...]]


def zone_loads(cluster: Cluster) -> defaultdict[str, Counter[str]]:
    """By pool and zone, the CPU of the nodes that stay."""
    loads = defaultdict[str, Counter[str]](Counter)
    for node in cluster.nodes.values():
        if node.claim and not (shape := node.shape).leaving:
            loads[node.pool_name][shape.labels.get(keys.ZONE, "")] += shape.allocatable.get(CPU, 0)
    return loads


def opening_unusable_domains(cluster: Cluster, shelves: Sequence[NodeTemplate]) -> dict[NodeTemplate, Mask]:
    """The rows whose node would add a domain that some pods' spread counts, and where no node would take those pods.

    Such a domain stays empty, so the spread then admits only `maxSkew` pods to each of the others.
    """
    opening = {shelf: np.zeros_like(shelf.rows) for shelf in shelves}
    for key, scope, tolerations, filters in dict.fromkeys(_spreaders(cluster)):
        counted = {shelf: _admitting(shelf, scope.tolerations, scope.filters) for shelf in shelves}
        usable = {shelf: _admitting(shelf, tolerations, filters) for shelf in shelves}
        if all(np.array_equal(counted[shelf], usable[shelf]) for shelf in shelves):
            continue
        harmless = set(cluster.topology.domains[scope].sizes[key])
        harmless.update(d for shelf in shelves for d, rows in _domains(shelf, key) if (rows & usable[shelf]).any())
        for shelf in shelves:
            for domain, rows in _domains(shelf, key):
                if domain not in harmless:
                    opening[shelf] |= rows & counted[shelf]
    return opening


def _spreaders(cluster: Cluster) -> Iterator[_Spreader]:
    for query, tally in cluster.topology.tallies.items():
        if query.scope is not None and not query.per_host:
            for needs in (cls.needs for cls in tally.members):
                if any(spread.query == query for spread in needs.required.spreads):
                    # A volume ties only its own pod, and the next replica may go elsewhere.
                    filters = tuple(f for f in needs.required.filters if f.source != VOLUME)
                    yield query.key, query.scope, needs.tolerations, filters


def _admitting(shelf: NodeTemplate, tolerations: tuple[Toleration, ...] | None, filters: Iterable[NodeFilter]) -> Mask:
    """Without `tolerations`, taints do not matter."""
    if tolerations is not None and taint_refusal(Needs((), tolerations), shelf.taints):
        return np.zeros_like(shelf.rows)
    return np.asarray(np.logical_and.reduce([shelf.rows, *map(shelf.passing, filters)]))


def _domains(shelf: NodeTemplate, key: str) -> Iterator[tuple[str, Mask]]:
    if (stable := keys.LABEL_ALIASES.get(key, key)) in shelf.table.keys:
        codes, values = shelf.table.column(stable)
        yield from ((value, codes == code) for code, value in enumerate(values) if value is not None)
    elif key in shelf.labels:
        yield shelf.labels[key], shelf.rows
