"""The CRDs' `x-kubernetes-validations`."""

import json
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import celpy
from celpy.adapter import json_to_cel
from celpy.evaluation import CELEvalError

from nodesmith.analysis.lint.findings import Path, Problem, within
from nodesmith.analysis.lint.schemas import parts
from nodesmith.api.meta import Json


def broken_rules(body: Json, schema: Json, malformed: Sequence[Path]) -> Iterator[Problem]:
    """Yields the rules that an admitted body breaks. A rule counts on types, so malformed parts are skipped."""
    for path, value, part in parts(body, schema):
        if any(within(fault, path) for fault in malformed):
            continue
        for rule in part.get("x-kubernetes-validations", ()):
            # A rule about a change needs the object as the cluster has it.
            if "oldSelf" not in rule["rule"] and not _holds(rule["rule"], value):
                for culprit in _culprits(rule["rule"], path, value):
                    yield Problem("RuleViolation", culprit, rule["message"], "change it so that this rule is met")


def _culprits(rule: str, path: Path, value: Any) -> list[Path]:
    """Returns the items that break a rule about every item, each on its own. Otherwise the whole."""
    alone: dict[Any, Any] = {}
    if rule.startswith("self.all(") and isinstance(value, list):
        alone = {position: [item] for position, item in enumerate(value)}
    elif rule.startswith("self.all(") and isinstance(value, dict):
        alone = {key: {key: entry} for key, entry in value.items()}
    return [(*path, step) for step, one in alone.items() if not _holds(rule, one)] or [path]


def _holds(rule: str, value: Any) -> bool:
    return _verdict(rule, json.dumps(value))


@lru_cache(maxsize=4096)  # an evaluation takes milliseconds, and pools have much in common
def _verdict(rule: str, value: str) -> bool:
    try:
        verdict = _program(rule).evaluate({"self": json_to_cel(json.loads(value))})
    except (CELEvalError, ValueError):  # the server too refuses a value on which a rule fails, as int('many') does
        return False
    return not isinstance(verdict, CELEvalError) and bool(verdict)


@cache
def _program(rule: str) -> celpy.Runner:
    environment = _environment()
    return environment.program(environment.compile(rule))


@cache
def _environment() -> celpy.Environment:
    return celpy.Environment()
