"""Objects as plain JSON. Versions of an object share their unchanged parts, so none is ever edited in place."""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Json, Object


def merged(target: Any, patch: Json) -> Json:
    """Applies a JSON merge patch (RFC 7386)."""
    result = dict(target) if isinstance(target, dict) else {}
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        else:
            result[name] = merged(result.get(name), value) if isinstance(value, dict) else value
    return result


def mapping_at(body: Json, path: Iterable[str | int]) -> Json:
    """Returns the mapping at the path, or an empty one."""
    value: Any = body
    for step in path:
        value = value[step] if isinstance(step, int) else value.get(step) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def nested(path: Sequence[str], value: Json) -> Json:
    """Returns the merge patch that has the value at the path."""
    return {path[0]: nested(path[1:], value)} if path else value


def over_the_wire(body: Json) -> Json:
    """Returns a private copy that holds nothing but JSON's own types."""
    return msgspec.json.decode(msgspec.json.encode(body), type=Json)


def without_nulls(value: Any) -> Any:
    """Drops null fields, which the API server reads as absent."""
    if isinstance(value, dict):
        return {name: without_nulls(part) for name, part in value.items() if part is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def with_conditions(body: Json, changes: Iterable[Json], now: str) -> list[Json]:
    """Returns the object's conditions, with these in place of those of the same types."""
    conditions = {condition["type"]: condition for condition in body.get("status", {}).get("conditions", ())}
    for change in changes:
        old = conditions.get(change["type"], {})
        since = old.get("lastTransitionTime", now) if old.get("status") == change["status"] else now
        conditions[change["type"]] = change | {"lastTransitionTime": since}
    return list(conditions.values())


def owner_reference(kind: Kind[Object], owner: Object) -> Json:
    names = {"apiVersion": kind.api_version, "kind": kind.name, "name": owner.name, "uid": owner.metadata.uid}
    return names | {"controller": True, "blockOwnerDeletion": True}


def share_of(limit: int | str, total: int, *, round_up: bool) -> int:
    """Resolves a field that holds a number or a percentage of the total."""
    if isinstance(limit, int):
        return limit
    return (int(limit.removesuffix("%")) * total + (99 if round_up else 0)) // 100
