"""Lint finds an error in just those objects that a real API server refuses."""

import json
import subprocess
from itertools import cycle

import pytest

from nodesmith.analysis.lint.linter import check_object
from nodesmith.api import keys
from nodesmith.files.manifests import manifest_without_file
from tests.api import test_crds
from tests.api.aws import test_crd
from tests.support import manifests as m
from tests.support.aws.ec2_classes import EVERY_FIELD, ec2_class

pytestmark = pytest.mark.control_plane(controllers=[])

# It has no time in it: the server takes an empty list for one, which no controller can read, and lint does not.
FULL_POOL = m.pool(
    "full",
    m.among(keys.ZONE, "a", "b", minValues=2),
    {"key": "size", "operator": "Gt", "values": ["2"]},
    labels={"team": "shop"},
    budgets=[{"nodes": "1", "schedule": "@daily", "duration": "1h", "reasons": ["Empty"]}],
    template={"taints": [{"key": "k", "value": "v", "effect": "NoSchedule"}]},
    limits={"cpu": 10},
    weight=5,
)
ODD_VALUES = ["", "x y", 0, -1, 2**31, 1.5, True, [], {}, [None], "1\n"]
METADATA = [
    {"name": "Capital"},
    {"name": "dotted.name"},
    {"labels": {"a": "b c"}},
    {"labels": {"a b": "c"}},
    {"labels": {"a": 1}},
    {"annotations": {"Example.com/A": "b c"}},
    {"annotations": {"a": True}},
    {"anotations": {}},
    {"finalizers": ["example.com/a"]},
]


def mutations(value, odd):
    """The value with one part made null, made odd, or given an unknown field."""
    yield from (None, next(odd), next(odd))
    if isinstance(value, dict):
        yield value | {"unknown": "1"}
        for name, part in value.items():
            yield from (value | {name: changed} for changed in mutations(part, odd))
    elif isinstance(value, list):
        for i, item in enumerate(value):
            yield from ([*value[:i], changed, *value[i + 1 :]] for changed in mutations(item, odd))


def mutated(manifest):
    return [manifest | {"spec": spec} for spec in mutations(manifest["spec"], cycle(ODD_VALUES))]


TABLES = {
    "pools and claims": lambda: [*test_crds.ACCEPTED, *(row[0] for row in test_crds.REFUSED)],
    "classes": lambda: [ec2_class(**spec) for spec in (*test_crd.ACCEPTED, *(r[0] for r in test_crd.REFUSED))],
    "a mutated pool": lambda: mutated(FULL_POOL),
    "a mutated class": lambda: mutated(ec2_class(**EVERY_FIELD))[::6],
    "metadata": lambda: [m.pool() | {"metadata": metadata, "status": {"nodes": 1}} for metadata in METADATA],
}


def accepted_names(plane, bodies):
    command = [
        plane.programs["kubectl"],
        "--kubeconfig",
        plane.kubeconfig,
        "create",
        "--dry-run=server",
        "-oname",
        "-f-",
    ]
    stdin, home = "\n".join(map(json.dumps, bodies)), {"HOME": str(plane.directory)}
    done = subprocess.run(command, input=stdin, env=home, capture_output=True, text=True, check=False)
    return {line.partition("/")[2] for line in done.stdout.split()}


@pytest.mark.parametrize("table", TABLES)
def test_verdicts_agree(control_plane, table):
    bodies = json.loads(json.dumps(TABLES[table]()))
    for number, body in enumerate(bodies):
        if table != "metadata" or "name" not in body["metadata"]:
            body["metadata"]["name"] = f"row-{number}"
    accepted = accepted_names(control_plane, bodies)
    assert 0 < len(accepted) < len(bodies)
    disagreements = []
    for body in bodies:
        errors = [
            found.message for found in check_object(manifest_without_file(body, "row")) if found.severity == "error"
        ]
        if bool(errors) == (body["metadata"]["name"] in accepted):
            disagreements.append(errors or body)
    assert disagreements == []
