"""The fields of a pool or class that nodesmith cannot apply, such as those of a newer Karpenter's CRDs.

A node launched without them would differ from what was asked for, so such an object is refused whole. The types say
what is supported: reading an object leaves out whatever they do not take, and notes its path in the spec.
"""

from collections.abc import Iterable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import msgspec
from msgspec.structs import replace

from nodesmith.api.karpenter import NodeClass, NodePool, PoolOrClass, PoolOrClassSpec
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Json, Object, Record
from nodesmith.api.reasons import Reason

UNSUPPORTED_FIELD = "UnsupportedField"
UNKNOWN_FIELD, UNSUPPORTED_VALUE = "unknown field", "unsupported value"
FIX = "remove or correct the fields, or leave the pools that need them to Karpenter"
MOST_NAMED = 20
LONGEST_PATH = 150


def read_object(type_: type[T], body: Json) -> T:
    """Converts JSON to its type. Raises msgspec.ValidationError, though not for the spec of a pool or class."""
    if not (issubclass(type_, PoolOrClass) and "spec" in _fields(type_) and isinstance(body.get("spec"), dict)):
        return msgspec.convert(body, type_)
    found: dict[str, str] = {}
    # The rest of a pool's spec says how many nodes it has and when they go, and a new setting there changes none.
    shaping = "spec.template." if type_ is NodePool else "spec."
    spec = _readable(body["spec"], _fields(type_)["spec"], "spec", found)
    found = {path: why for path, why in found.items() if why != UNKNOWN_FIELD or path.startswith(shaping)}
    if not isinstance(spec, PoolOrClassSpec):  # a provider's spec that has no place to note them
        return msgspec.convert(body, type_)
    spec = replace(spec, unsupported=spec.unsupported | found | spec.unapplied())
    return msgspec.convert(body | {"spec": spec}, type_)


def refusal(obj: PoolOrClass | None, kind_name: str = "NodePool") -> Reason | None:
    """Returns why nothing is launched from the object, if it has such fields."""
    if obj is None or not obj.unsupported:
        return None
    named = [f"{path[:LONGEST_PATH]} ({why})" for path, why in sorted(obj.unsupported.items())]
    more = f" and {len(named) - MOST_NAMED} more" if len(named) > MOST_NAMED else ""
    message = f"{kind_name} {obj.name} has fields that nodesmith cannot apply: {', '.join(named[:MOST_NAMED])}{more}"
    return Reason(UNSUPPORTED_FIELD, message, f"{kind_name.lower()}/{obj.name}", fix=FIX)


def pool_refusal(pool: NodePool, node_class: NodeClass | None) -> Reason | None:
    """Returns the refusal for the pool's own fields, or else for its class's."""
    return refusal(pool) or refusal(node_class, pool.class_ref.kind)


def refusals(objects: Iterable[Object], class_kind: Kind[Object]) -> list[Reason]:
    """Returns the refusals of the classes among the objects, and of the pools that are this provider's."""
    found = (
        refusal(obj, class_kind.name) if isinstance(obj, NodeClass) else refusal(obj)
        for obj in objects
        if isinstance(obj, NodeClass) or (isinstance(obj, NodePool) and class_kind.is_named_by(obj.class_ref))
    )
    return sorted(filter(None, found), key=lambda why: why.message)


def as_warning(why: Reason) -> str:
    return f"{why.message}; it launches nothing, and its nodes are neither drifted nor consolidated"


def _readable(value: Any, type_: Any, path: str, found: dict[str, str]) -> Any:
    """Returns the value in its type, without the parts that the type does not take. None if nothing is left."""
    shape = _required(type_)
    if isinstance(value, dict) and isinstance(shape, type) and issubclass(shape, Record):
        fields, given = _fields(shape), {name: part for name, part in value.items() if part is not None}
        found |= {f"{path}.{name}": UNKNOWN_FIELD for name in given if name not in fields}
        read = ((n, _readable(part, fields[n], f"{path}.{n}", found)) for n, part in given.items() if n in fields)
        value = {name: part for name, part in read if part is not None}
    elif isinstance(value, list | tuple) and get_origin(shape) is tuple:
        items = (_readable(item, get_args(shape)[0], f"{path}[{i}]", found) for i, item in enumerate(value))
        value = [item for item in items if item is not None]
    try:
        return msgspec.convert(value, type_)
    except msgspec.ValidationError:
        found[path] = UNSUPPORTED_VALUE
        return None


def _required(type_: Any) -> Any:
    """Returns X for `X | None`."""
    optional = get_origin(type_) in (Union, UnionType) and NoneType in get_args(type_)
    return get_args(type_)[0] if optional else type_


@cache
def _fields(record: type[Record]) -> dict[str, Any]:
    return {field.encode_name: field.type for field in msgspec.structs.fields(record)}
