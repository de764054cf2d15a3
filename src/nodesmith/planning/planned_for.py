"""The annotation in which a claim records the pods that it was bought for.

Packing is tight, so first fit would not find the same places again, and would buy a second node for the pods left
over. The record is by needs and not by name, because the scheduler is free to swap pods that are alike.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

import msgspec

from nodesmith.api import keys
from nodesmith.cluster.needs import Needs
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.backlog import Backlog
from nodesmith.planning.seating import Quota

VERSION = 1


class _Record(msgspec.Struct):
    version: int
    pods: dict[str, int]


@lru_cache(maxsize=20_000)
def digest(needs: Needs) -> str:
    """Spelled out field by field, so that it stays the same when `Needs` grows."""
    required = needs.required
    facts = (
        needs.requests,
        [(port.port, port.protocol) for port in needs.ports],
        [str(node_filter) for node_filter in required.filters],
        [(query.key, [match.labels for match in query.matches]) for query in needs.queries()],
        # To seek the pods that another kind spreads over, or shuns, is a different need.
        (len(required.spreads), len(required.affinity), len(required.anti_affinity)),
    )
    return hashlib.blake2s(msgspec.json.encode(facts), digest_size=5).hexdigest()


def write_record(pods: Iterable[PodState]) -> str:
    counts = Counter(digest(state.cls.needs) for state in pods)
    return msgspec.json.encode(_Record(VERSION, counts), order="deterministic").decode()


def planned_quotas(nodes: Iterable[NodeState], backlogs: Sequence[Backlog]) -> dict[Backlog, Iterable[Quota]]:
    """For each backlog, the places that claims hold for its kind of pod and that no such pod has taken yet."""
    quotas: dict[str, list[Quota]] = {digest(backlog.cls.needs): [] for backlog in backlogs}
    for node in nodes:
        planned = _read_record(node.claim.metadata.annotations.get(keys.PLANNED_FOR, "")) if node.claim else {}
        if wanted := [kind for kind in planned if kind in quotas]:
            present = Counter(digest(state.cls.needs) for state in node.pods.values())
            for kind in wanted:
                if planned[kind] > present[kind]:
                    quotas[kind].append(Quota(node, planned[kind] - present[kind]))
    return {backlog: quotas[digest(backlog.cls.needs)] for backlog in backlogs}


@lru_cache(maxsize=10_000)
def _read_record(text: str) -> dict[str, int]:
    """The record is only a hint, so one that cannot be read is none."""
    try:
        record = msgspec.json.decode(text, type=_Record)
    except msgspec.DecodeError:
        return {}
    return record.pods if record.version == VERSION else {}
