"""The hash of a pool's template by which Karpenter notices drift.

It must equal Karpenter's bit for bit: any other value under the same version would replace every node at a takeover.
"""

import struct
from datetime import UTC, datetime, timedelta

from nodesmith.api.core.duration import parse_optional_duration
from nodesmith.api.core.taints import Taint
from nodesmith.api.go_hash import fnv1, record, span, text_map, texts, unordered
from nodesmith.api.karpenter import NodePool

HASH_VERSION = "v3"


def pool_hash(pool: NodePool) -> str:
    """Covers the template apart from its requirements. Raises ValueError if a duration in it is unusable."""
    meta, spec = pool.spec.template.metadata, pool.spec.template.spec
    ref = spec.node_class_ref
    maps = {"Labels": text_map(meta.labels), "Annotations": text_map(meta.annotations)}
    grace = parse_optional_duration(spec.termination_grace_period)
    expiry = parse_optional_duration(spec.expire_after)
    spec_hash = record(
        "NodeClaimTemplateSpec",
        Taints=unordered(spec.taints, _taint),
        StartupTaints=unordered(spec.startup_taints, _taint),
        NodeClassRef=record("NodeClassReference", **texts(Kind=ref.kind, Name=ref.name, Group=ref.group)),
        TerminationGracePeriod=None if grace is None else record("Duration", Duration=span(grace) if grace else None),
        ExpireAfter=None if expiry is None else record("NillableDuration", Duration=span(expiry)),
    )
    meta_hash = None if meta.labels is None and meta.annotations is None else record("ObjectMeta", **maps)
    return str(record("NodeClaimTemplate", ObjectMeta=meta_hash, Spec=spec_hash))


def _taint(taint: Taint) -> int:
    fields = texts(Key=taint.key, Value=taint.value, Effect=taint.effect)
    return record("Taint", **fields, TimeAdded=_moment(taint.time_added) if taint.time_added else None)


def _moment(moment: datetime) -> int:
    """Go's binary form of a time, in a process whose zone is UTC."""
    seconds = (moment - datetime.min.replace(tzinfo=UTC)) // timedelta(seconds=1)
    return record("Time", Time=fnv1(struct.pack(">Bqih", 1, seconds, moment.microsecond * 1000, 0)))
