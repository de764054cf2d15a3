"""Loading objects as `plan` does, and small clusters to load."""

import json
from functools import cache
from itertools import count

import msgspec

from nodesmith.analysis.plan.planner import make_plan
from nodesmith.inputs import load
from nodesmith.planning.policy import Policy
from tests.support.inputs import dumps

_numbers = count()


def saved(folder, *objects):
    path = folder / f"input-{next(_numbers)}.json"
    path.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}, indent=1))
    return path


def loaded(folder, *objects, **options):
    return load([saved(folder, *objects)], **options)


@cache
def small_dump():
    """Three nodes and 90 pods. Do not edit what it returns."""
    return tuple(dumps.cluster(3))


def only(kind, objects):
    return [obj for obj in objects if obj["kind"] == kind]


def without(kind, objects):
    return [obj for obj in objects if obj["kind"] != kind]


def as_written(obj):
    """As its author has it, with nothing that the cluster added."""
    meta = {part: obj["metadata"][part] for part in ("name", "namespace") if part in obj["metadata"]}
    return {part: value for part, value in obj.items() if part != "status"} | {"metadata": meta}


def plan_of(source):
    return msgspec.to_builtins(make_plan(source.cluster, Policy(), steps=3))


def told(source, words):
    return any(words in warning for warning in source.warnings)
