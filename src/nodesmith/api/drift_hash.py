"""The hash of a pool's template by which Karpenter notices drift.

It must equal Karpenter's bit for bit: any other value under the same version would replace every node at a takeover.
"""

import struct
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from functools import reduce
from operator import xor

from nodesmith.api.duration import parse_optional_duration
from nodesmith.api.karpenter import NodePool
from nodesmith.api.taints import Taint

HASH_VERSION = "v3"


def pool_hash(pool: NodePool) -> str:
    """Covers the template apart from its requirements. Raises ValueError if a duration in it is unusable."""
    meta, spec = pool.spec.template.metadata, pool.spec.template.spec
    ref = spec.node_class_ref
    maps = {"Labels": _map(meta.labels), "Annotations": _map(meta.annotations)}
    grace = parse_optional_duration(spec.termination_grace_period)
    expiry = parse_optional_duration(spec.expire_after)
    spec_hash = _record(
        "NodeClaimTemplateSpec",
        Taints=_taints(spec.taints),
        StartupTaints=_taints(spec.startup_taints),
        NodeClassRef=_record("NodeClassReference", **_texts(Kind=ref.kind, Name=ref.name, Group=ref.group)),
        TerminationGracePeriod=None if grace is None else _record("Duration", Duration=_span(grace) if grace else None),
        ExpireAfter=None if expiry is None else _record("NillableDuration", Duration=_span(expiry)),
    )
    meta_hash = None if meta.labels is None and meta.annotations is None else _record("ObjectMeta", **maps)
    return str(_record("NodeClaimTemplate", ObjectMeta=meta_hash, Spec=spec_hash))


def _record(name: str, **fields: int | None) -> int:
    """The order of the fields matters. None marks one that is absent."""
    state = _text(name)
    for field, value in fields.items():
        if value is not None:
            state = _numbers(state ^ _numbers(_text(field), value))
    return state


def _texts(**fields: str) -> dict[str, int]:
    return {field: _text(value) for field, value in fields.items() if value}


def _taints(taints: Iterable[Taint] | None) -> int | None:
    if taints is None:
        return None
    return reduce(xor, map(_taint, taints), 0)


def _taint(taint: Taint) -> int:
    texts = _texts(Key=taint.key, Value=taint.value, Effect=taint.effect)
    return _record("Taint", **texts, TimeAdded=_moment(taint.time_added) if taint.time_added else None)


def _moment(moment: datetime) -> int:
    """Go's binary form of a time, in a process whose zone is UTC."""
    seconds = (moment - datetime.min.replace(tzinfo=UTC)) // timedelta(seconds=1)
    return _record("Time", Time=_fnv1(struct.pack(">Bqih", 1, seconds, moment.microsecond * 1000, 0)))


def _map(entries: Mapping[str, str] | None) -> int | None:
    if entries is None:
        return None
    return _numbers(reduce(xor, (_numbers(_text(key), _text(value)) for key, value in entries.items()), 0))


def _span(duration: timedelta) -> int:
    return _numbers(duration // timedelta(microseconds=1) * 1000 % 2**64)


def _text(text: str) -> int:
    return _fnv1(text.encode())


def _numbers(*numbers: int) -> int:
    return _fnv1(b"".join(number.to_bytes(8, "little") for number in numbers))


def _fnv1(data: bytes) -> int:
    state = 14695981039346656037
    for byte in data:
        state = (state * 1099511628211 % 2**64) ^ byte
    return state
