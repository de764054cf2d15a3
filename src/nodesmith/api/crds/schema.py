"""Pieces of OpenAPI schema. Each call builds a new one, so that YAML writers find nothing to alias."""

from collections.abc import Sequence
from typing import Any

from nodesmith.api.core.conditions import FALSE, TRUE, UNKNOWN
from nodesmith.api.core.selectors import KEY_PATTERN, LONGEST_PREFIX, LONGEST_VALUE
from nodesmith.api.kinds import CANARY_GROUP, Kind
from nodesmith.api.meta import Json, Object

_SPAN = "([0-9]+[smh])+"
_DECIMAL = r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)"
QUANTITY = f"{_DECIMAL}([KMGTPE]i|[numkMGTPE]|[eE]{_DECIMAL})?"
_REASON = "[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?"


def text(description: str, **keywords: Any) -> Json:
    return {"type": "string", "description": description, **keywords}


def choice(description: str, values: Sequence[str], **keywords: Any) -> Json:
    return text(description, enum=list(values), **keywords)


def integer(description: str, **keywords: Any) -> Json:
    return {"type": "integer", "description": description, **keywords}


def boolean(description: str) -> Json:
    return {"type": "boolean", "description": description}


def timestamp(description: str) -> Json:
    return text(description, format="date-time")


def duration(description: str, *, never: bool = False, **keywords: Any) -> Json:
    return text(description, pattern=f"^({_SPAN}|Never)$" if never else f"^{_SPAN}$", **keywords)


def label_key(description: str) -> Json:
    return text(description, pattern=KEY_PATTERN, maxLength=LONGEST_PREFIX + LONGEST_VALUE)


def record(description: str, properties: Json, required: Sequence[str] = (), **keywords: Any) -> Json:
    needed = {"required": sorted(required)} if required else {}
    return {"type": "object", "description": description, "properties": properties, **needed, **keywords}


def array(description: str, items: Json, list_type: str = "atomic", **keywords: Any) -> Json:
    """Returns the schema of a list. `list_type` tells server-side apply how to merge it."""
    return {"type": "array", "description": description, "items": items, "x-kubernetes-list-type": list_type} | keywords


def mapping(description: str, values: Json, map_type: str = "granular", **keywords: Any) -> Json:
    schema = {"type": "object", "description": description, "additionalProperties": values}
    return schema | {"x-kubernetes-map-type": map_type} | keywords


def resources(description: str) -> Json:
    quantity = {
        "anyOf": [{"type": "integer"}, {"type": "string"}],
        "x-kubernetes-int-or-string": True,
        "pattern": f"^{QUANTITY}$",
    }
    return mapping(description, quantity)


def ruled(schema: Json, rules: dict[str, str]) -> Json:
    """Adds CEL rules, each under the message that is shown when it fails."""
    added = [{"rule": rule, "message": message} for message, rule in rules.items()]
    return schema | {"x-kubernetes-validations": [*schema.get("x-kubernetes-validations", ()), *added]}


def conditions(description: str, *, need_reason: bool = True, keyed: bool = True) -> Json:
    reason = {"pattern": f"^{_REASON}$", "minLength": 1} if need_reason else {"pattern": f"^({_REASON})?$"}
    fields = {
        "type": label_key("What the condition is about."),
        "status": choice("Whether it holds.", (TRUE, FALSE, UNKNOWN)),
        "reason": text("The cause, as one word for programs.", maxLength=1024, **reason),
        "message": text("The cause, for people.", maxLength=32768),
        "lastTransitionTime": timestamp("When the status last changed."),
        "observedGeneration": integer("The generation that was judged.", format="int64", minimum=0),
    }
    required = ["type", "status", "lastTransitionTime", *(["reason", "message"] if need_reason else [])]
    condition = record("One finding.", fields, required)
    if keyed:
        return array(description, condition, "map") | {"x-kubernetes-list-map-keys": ["type"]}
    return array(description, condition)


def column(name: str, path: str, type_: str = "string", *, wide: bool = False) -> Json:
    return {"name": name, "jsonPath": path, "type": type_} | ({"priority": 1} if wide else {})


def condition_column(type_: str, *, wide: bool = False) -> Json:
    return column(type_, f'.status.conditions[?(@.type=="{type_}")].status', wide=wide)


def age_column() -> Json:
    return column("Age", ".metadata.creationTimestamp", "date")


def definition(
    kind: Kind[Object],
    root: Json,
    columns: Sequence[Json] = (),
    short_names: Sequence[str] = (),
    category: str = "karpenter",
    **subresources: Json,
) -> Json:
    """Returns the CRD of a kind with one version and a status subresource."""
    envelope = {"apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"}}
    names = {
        "kind": kind.name,
        "listKind": f"{kind.name}List",
        "singular": kind.name.lower(),
        "plural": kind.plural,
        "categories": [category],
    }
    if kind.group == CANARY_GROUP:  # kubectl could not tell these short names from those of Karpenter's class
        short_names = ()
    version = {
        "name": kind.api_version.rpartition("/")[2],
        "served": True,
        "storage": True,
        "subresources": {"status": {}, **subresources},
        "schema": {"openAPIV3Schema": root | {"properties": envelope | root["properties"]}},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{kind.plural}.{kind.group}"},
        "spec": {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": names | ({"shortNames": list(short_names)} if short_names else {}),
            "versions": [version | ({"additionalPrinterColumns": list(columns)} if columns else {})],
        },
    }
