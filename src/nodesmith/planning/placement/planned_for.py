"""The annotation in which a claim records the pods that it was bought for.

Packing is tight, so first fit would not find the same places again, and would buy a second node for the pods left
over. The record is by needs and not by name, because the scheduler is free to swap pods that are alike.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache

import msgspec

from nodesmith.api import keys
from nodesmith.api.annotations import PlannedPodsRecord, decode
from nodesmith.cluster.needs import PodNeeds
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.planning.placement.placer import Placer, PodsDueOnNode, required_rules


@lru_cache(maxsize=20_000)
def digest(needs: PodNeeds) -> str:
    """A short hash of the needs. It is spelled out field by field, so that it stays the same when `PodNeeds` grows."""
    required = needs.required
    facts = (
        needs.requests,
        [(port.port, port.protocol) for port in needs.ports],
        [str(node_filter) for node_filter in required.filters],
        [(query.key, [match.labels for match in query.matches]) for query in needs.queries()],
        # To seek the pods that another class spreads over, or avoids, is a different need.
        (len(required.spreads), len(required.affinity), len(required.anti_affinity)),
    )
    return _hashed(facts)


def _finer_digest(cls: PodClass) -> str:
    """A hash that also covers tolerations and the labels that some rule counts. It is empty for pods with neither."""
    return _with_particulars(cls.needs, (cls.identity.namespace, cls.identity.labels) if cls.counted_by else ())


@lru_cache(maxsize=20_000)
def _with_particulars(needs: PodNeeds, counted_as: tuple[object, ...]) -> str:
    tolerated = [(t.key, t.operator, t.value, t.effect) for t in needs.tolerations]
    return _hashed((digest(needs), tolerated, counted_as)) if tolerated or counted_as else ""


def _hashed(facts: object) -> str:
    return hashlib.blake2s(msgspec.json.encode(facts), digest_size=5).hexdigest()


def write_record(pods: Iterable[PodState]) -> str:
    classes = [state.cls for state in pods]
    unusual = dict(Counter(filter(None, map(_finer_digest, classes))))
    record = PlannedPodsRecord(1, Counter(digest(cls.needs) for cls in classes), unusual)
    return msgspec.json.encode(record, order="deterministic").decode()


def place_as_recorded(placer: Placer, groups: Sequence[PendingGroup], nodes: Sequence[NodeState]) -> None:
    """Places pods on the claims that were bought for them.

    An unusual pod goes to its own place first. In another's, it could leave that pod one which it cannot use.
    """
    if unusual := [group for group in waiting(groups) if _finer_digest(group.cls)]:
        placer.fill_quotas(_quotas(nodes, unusual, _finer_digest), required_rules)
    if rest := waiting(groups):
        placer.fill_quotas(planned_quotas(nodes, rest), required_rules)


def planned_quotas(
    nodes: Iterable[NodeState], groups: Sequence[PendingGroup]
) -> dict[PendingGroup, Iterable[PodsDueOnNode]]:
    """The places that claims hold for each group's needs, and that no such pod has taken yet."""
    return _quotas(nodes, groups, lambda cls: digest(cls.needs))


def _quotas(
    nodes: Iterable[NodeState], groups: Sequence[PendingGroup], digest_of: Callable[[PodClass], str]
) -> dict[PendingGroup, Iterable[PodsDueOnNode]]:
    quotas: dict[str, list[PodsDueOnNode]] = {digest_of(group.cls): [] for group in groups}
    digest_of = cache(digest_of)
    for node in nodes:
        planned = _read_record(node.claim.metadata.annotations.get(keys.PLANNED_FOR, "")) if node.claim else {}
        if free := {key: count for key, count in planned.items() if key in quotas}:
            for cls, count in node.classes.items():
                if (key := digest_of(cls)) in free:
                    free[key] -= count
            for key, count in free.items():
                if count > 0:
                    quotas[key].append(PodsDueOnNode(node, count))
    return {group: quotas[digest_of(group.cls)] for group in groups}


@lru_cache(maxsize=10_000)
def _read_record(text: str) -> dict[str, int]:
    return (record.pods | record.unusual) if (record := decode(text, PlannedPodsRecord)) else {}
