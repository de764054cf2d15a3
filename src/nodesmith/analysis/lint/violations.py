"""Values that the API server refuses, by a CRD's schema or by its CEL rules, in plain words."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import celpy
from celpy.adapter import json_to_cel
from celpy.evaluation import CELEvalError
from jsonschema_rs import ValidationError

from nodesmith.api.core.selectors import key_problem, value_problem
from nodesmith.api.meta import Json
from nodesmith.inputs.findings import Path, Problem, nearest, within
from nodesmith.inputs.schemas import CrdSchema, parts
from nodesmith.providers import bundled

REQUIRED = "it is required"
LONGEST_NAME = 253
_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_TYPES = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "object": "a mapping",
    "array": "a list",
}
_BOUNDS = {
    "minimum": ("is too small", "use {} or more"),
    "maximum": ("is too large", "use {} or less"),
    "minLength": ("is too short", "give a value of length {} or more"),
    "maxLength": ("is too long", "use at most {} characters"),
    "minItems": ("has too few items", "list at least {}"),
    "maxItems": ("has too many items", "list at most {}"),
    "minProperties": ("has too few entries", "give at least {}"),
    "maxProperties": ("has too many entries", "give at most {}"),
}
LABEL_TEXT = "use at most 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"
LABEL_KEY = "write a key such as team or example.com/team"
# By the name of the field, or of the map that it is in.
FORMS = {
    "group": "write the API group alone, with no version",
    "key": LABEL_KEY,
    "value": f"leave it out, or {LABEL_TEXT}",
    "labels": LABEL_TEXT,
    "nodes": 'write a count or a percentage up to 100%, such as "3" or "10%"',
    "schedule": "write five cron fields in UTC, such as '0 9 * * mon-fri', or a name such as @daily",
    "duration": "write hours and minutes, such as 8h or 1h30m",
    "price": 'write dollars an hour, such as "0.25"',
    "priceAdjustment": 'write a signed amount or share, such as "+0.1" or "-20%", and take off at most 100%',
    **{name: hint for provider in bundled.OFFLINE.values() for name, hint in provider.value_hints.items()},
}
_environment = cache(celpy.Environment)
_RENAMED_VALUES = {"WhenUnderutilized": "WhenEmptyOrUnderutilized"}


def violations(body: Json, definition: CrdSchema) -> Iterator[Problem]:
    """Yields what the schema refuses in a body that has been `admitted`."""
    described = list(parts(body, definition.schema))
    # The validator gives a map's key as a number if it looks like one.
    by_path = {tuple(map(str, path)): (path, value, schema) for path, value, schema in described}
    for error in definition.validator.iter_errors(body):
        yield _in_plain_words(error, *by_path[tuple(map(str, error.instance_path))])
    for path, value, schema in described:
        if isinstance(value, list):
            yield from _duplicates(path, value, schema)
        elif schema.get("format") == "int32" and isinstance(value, int) and not -(2**31) <= value < 2**31:
            yield _violation(path, f"{value} does not fit in 32 bits", f"use {2**31 - 1} or less")
    if isinstance(metadata := body.get("metadata", {}), dict):
        yield from _check_metadata(metadata)


def _in_plain_words(error: ValidationError, path: Path, value: Any, schema: Json) -> Problem:
    keyword = str(error.schema_path[-1])
    if keyword == "required":
        name = str(error.kind.as_dict()["property"])
        meaning = schema["properties"][name].get("description", "").partition(". ")[0].rstrip(".")
        return _violation((*path, name), REQUIRED, f"add it: {meaning[:1].lower()}{meaning[1:]}".rstrip(": "))
    if keyword in ("type", "anyOf"):
        wanted = [option["type"] for option in schema.get("anyOf", [schema])]
        problem = f"expected {' or '.join(_TYPES[name] for name in wanted)}, not {_shown(value)}"
        return _violation(path, problem, _retyping(value, wanted))
    if keyword == "enum":
        options = [str(option) for option in schema["enum"]]
        close = _RENAMED_VALUES.get(str(value)) or nearest(str(value), options)
        return _violation(path, f"{_shown(value)} is not one of {', '.join(options)}", f"use {close or 'one of them'}")
    if keyword in _BOUNDS:
        problem, fix = _BOUNDS[keyword]
        subject = "it" if isinstance(value, list | dict) else _shown(value)
        return _violation(path, f"{subject} {problem}", fix.format(schema[keyword]))
    return _violation(path, f"{_shown(value)} has the wrong form", _form(path, str(value), schema))


def _retyping(value: Any, wanted: list[str]) -> str:
    if "string" in wanted and isinstance(value, bool | int | float):
        return "put it in quotes"
    if "array" in wanted:
        return "make it a list, with a dash before each item"
    if isinstance(value, str) and re.fullmatch(r"-?[0-9]+|true|false", value) and "object" not in wanted:
        return "remove the quotes"
    return f"write {_TYPES[wanted[-1]]}"


def _form(path: Path, value: str, schema: Json) -> str:
    pattern = schema.get("pattern")
    if pattern is None:
        return "write a time such as 2026-01-06T12:00:00Z"
    if schema.get("x-kubernetes-int-or-string"):
        return "write a quantity such as 100, 500m or 64Gi"
    if (days := re.fullmatch(r"([0-9]{1,9})d", value)) and re.search(pattern, "24h"):
        return f"write {int(days[1]) * 24}h: days are not a unit"
    if form := FORMS.get(str(path[-2] if path[-2:-1] == ("labels",) else path[-1])):
        return form
    if re.search(pattern, "1h30m") and not re.search(pattern, "1x"):
        never = ", or Never" if re.search(pattern, "Never") else ""
        return f"write whole hours, minutes or seconds, such as 30s or 1h30m{never}"
    return f"make it match {pattern}"


def _duplicates(path: Path, items: list[Any], schema: Json) -> Iterator[Problem]:
    if schema.get("x-kubernetes-list-type") not in ("set", "map"):
        return
    keys, seen = schema.get("x-kubernetes-list-map-keys"), set()
    for position, item in enumerate(items):
        identity = json.dumps([item.get(key) for key in keys] if keys and isinstance(item, dict) else item)
        if identity in seen:
            yield _violation((*path, position), f"{identity} is listed twice", "remove one")
        seen.add(identity)


def _check_metadata(metadata: Json) -> Iterator[Problem]:
    name = metadata.get("name", "")
    if name == "" and not metadata.get("generateName"):
        yield _violation(("metadata", "name"), REQUIRED, "give the object a name")
    elif name and isinstance(name, str) and not (len(name) <= LONGEST_NAME and _NAME.fullmatch(name)):
        fix = f"use at most {LONGEST_NAME} lower-case letters, digits, '-' and '.'"
        yield _violation(("metadata", "name"), f"{_shown(name)} is not a valid name", fix)
    for part in ("labels", "annotations"):
        for key, value in metadata[part].items() if isinstance(metadata.get(part), dict) else ():
            if problem := key_problem(key if part == "labels" else key.lower()):
                yield _violation(("metadata", part, key), problem, LABEL_KEY)
            elif part == "labels" and isinstance(value, str) and (problem := value_problem(value)):
                yield _violation(("metadata", part, key), problem, LABEL_TEXT)


def _violation(path: Path, problem: str, fix: str) -> Problem:
    return Problem("SchemaViolation", path, problem, fix)


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return _TYPES["array" if isinstance(value, list) else "object"]
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."


def broken_rules(body: Json, schema: Json, malformed: Sequence[Path]) -> Iterator[Problem]:
    """Yields the rules that an admitted body breaks. A rule counts on types, so malformed parts are skipped."""
    for path, value, part in parts(body, schema):
        if any(within(fault, path) for fault in malformed):
            continue
        for rule in part.get("x-kubernetes-validations", ()):
            # A rule about a change needs the object as the cluster has it.
            if "oldSelf" not in rule["rule"] and not _holds(rule["rule"], json.dumps(value)):
                for culprit in _culprits(rule["rule"], path, value):
                    yield Problem("RuleViolation", culprit, rule["message"], "change it so that this rule is met")


def _culprits(rule: str, path: Path, value: Any) -> list[Path]:
    """Returns the items that break a rule about every item, each on its own. Otherwise the whole."""
    alone: dict[Any, Any] = {}
    if rule.startswith("self.all(") and isinstance(value, list):
        alone = {position: [item] for position, item in enumerate(value)}
    elif rule.startswith("self.all(") and isinstance(value, dict):
        alone = {key: {key: entry} for key, entry in value.items()}
    return [(*path, step) for step, one in alone.items() if not _holds(rule, json.dumps(one))] or [path]


@lru_cache(maxsize=4096)  # an evaluation takes milliseconds, and pools have much in common
def _holds(rule: str, value: str) -> bool:
    try:
        verdict = _program(rule).evaluate({"self": json_to_cel(json.loads(value))})
    except (CELEvalError, ValueError):  # the server too refuses a value on which a rule fails, as int('many') does
        return False
    return not isinstance(verdict, CELEvalError) and bool(verdict)


@cache
def _program(rule: str) -> celpy.Runner:
    return _environment().program(_environment().compile(rule))
