"""Turns the server's JSON into typed objects, one at a time, so that a bad one spoils no other."""

from contextlib import suppress
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import Job
from nodesmith.api.karpenter import NodeClaim, PoolOrClass
from nodesmith.api.kinds import FOR_DETACHING, Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.unsupported import read_object
from nodesmith.kube.port import ApiError
from nodesmith.kube.sharing import PodInterner, lean, lean_job

_Type = TypeVar("_Type")


class UnreadableObject(ApiError):
    """The error for an object that is too damaged to use."""

    def __init__(self, message: str, remains: Object) -> None:
        super().__init__(message, 200)
        self.remains = remains


@cache
def _decoder(type_: type) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(type_)


def decode_envelope(data: bytes | msgspec.Raw, type_: type[_Type]) -> _Type:
    try:
        return cast(_Type, _decoder(cast(type, type_)).decode(data))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(f"the reply is not from a Kubernetes API: {error}") from None


class ObjectDecoder:
    """Decodes the API server's objects, and salvages what it can of a damaged one."""

    def __init__(self, log: FilteringBoundLogger) -> None:
        self._log, self._pod_parts = log, PodInterner()

    def decode(self, kind: Kind[T], data: bytes | msgspec.Raw) -> T:
        """Decodes one object. Raises UnreadableObject, or ApiError if this is no object at all."""
        try:
            if issubclass(kind.type, PoolOrClass):
                return cast(T, read_object(kind.type, _decoder(dict).decode(data)))
            obj = _decoder(kind.type).decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            obj = self._salvage(kind, decode_envelope(data, dict), str(error))
        if isinstance(obj, Pod):
            return cast(T, self._pod_parts.share(obj))
        if kind in FOR_DETACHING:
            return cast(T, lean(obj))
        return cast(T, lean_job(obj) if isinstance(obj, Job) else obj)

    def _salvage(self, kind: Kind[T], fields: Json, problem: str) -> Object:
        """Keeps the readable part of a node, claim or bound pod. A rule with a part missing must not apply."""
        obj = _readable_part(kind, fields)
        log = self._log.bind(kind=kind.name, object=obj.key, error=problem)
        if isinstance(obj, Pod) and obj.spec.node_name:
            log.error("could not read all of this pod, so it is treated as do-not-disrupt")
            annotations = obj.metadata.annotations | {keys.DO_NOT_DISRUPT: "true"}
            return replace(obj, metadata=replace(obj.metadata, annotations=annotations))
        if isinstance(obj, Node | NodeClaim):
            log.error("could not read all of this object, so the rest of it is used")
            return obj
        log.error("could not read this object, so it is passed over")
        raise UnreadableObject(f"could not read {kind.name} {obj.key}: {problem}", obj)


def _readable_part(kind: Kind[T], fields: Json) -> T:
    kept: dict[str, Json] = {}
    for section, content in fields.items():
        for name, value in content.items() if isinstance(content, dict) else ():
            with suppress(msgspec.ValidationError):
                msgspec.convert({section: {name: value}}, kind.type)
                kept.setdefault(section, {})[name] = value
    return msgspec.convert(kept, kind.type)
