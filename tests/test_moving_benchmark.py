"""The benchmark of a moving cluster is seeded, and counts rightly from what a watch shows."""

from importlib import import_module
from pathlib import Path

import msgspec
import pytest

from nodesmith.api import keys, kinds

OWNER = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "1", "controller": True}
READY = {"type": "Ready", "status": "True"}
EVICTED = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}


@pytest.fixture(autouse=True)
def _benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")


def metered(kind, changes, end=100):
    """A meter that has seen each (second, name, body or None)."""
    listeners, objects, second = {}, {}, 0
    meter = import_module("moving_meter").Meter(listeners.__setitem__, lambda: second, {"large": 3600})
    for second, name, body in changes:  # noqa: B007
        old, objects[name] = objects.get(name), body and msgspec.convert(body, kind.type)
        listeners[kind](old, objects[name])
    second = end
    return meter


def pod(*conditions, node="n", owner=OWNER, **meta):
    meta |= {"labels": {"app": "web"}, "ownerReferences": [owner]}
    return {"metadata": meta, "spec": {"nodeName": node}, "status": {"conditions": conditions}}


GOING = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
DETACHED = OWNER | {"kind": "Deployment", "controller": False}
AGENT = OWNER | {"kind": "DaemonSet"}
STARTED = [(0, "a", pod(node="")), (7, "a", pod()), (10, "a", pod(READY))]
SUCCESSOR = [(20, "b", pod(node="")), (23, "b", pod()), (30, "b", pod(READY))]
POD_CASES = {
    "left alone": ([], (0, 7, 0)),
    "never bound": ([(60, "b", pod(node=""))], (0, 47, 0)),
    "rolled out": ([*SUCCESSOR, (30, "a", pod(READY, **GOING)), (31, "a", None)], (0, 10, 0)),
    "evicted": ([(20, "a", pod(READY, EVICTED)), (20, "a", pod(READY, EVICTED, **GOING)), *SUCCESSOR], (1, 10, 10)),
    "detached, then evicted": (
        [(20, "a", pod(READY, owner=DETACHED)), *SUCCESSOR, (30, "a", pod(EVICTED, owner=DETACHED)), (31, "a", None)],
        (1, 10, 0),
    ),
    "detached, put back, then evicted": (
        [(20, "a", pod(READY, owner=DETACHED)), (30, "a", pod(READY)), (90, "a", pod(EVICTED, **GOING))],
        (2, 7, 10),
    ),
    "a DaemonSet's": ([(20, "b", pod(node="", owner=AGENT)), (30, "b", pod(EVICTED, owner=AGENT))], (0, 7, 0)),
}


@pytest.mark.parametrize(("changes", "figures"), POD_CASES.values(), ids=POD_CASES)
def test_moves_waits_and_seconds_with_no_ready_replica(changes, figures):
    meter = metered(kinds.POD, STARTED + changes)
    assert (meter.moves.total(), meter.waiting.total(), meter.unready.total()) == figures


def test_a_claim_costs_from_its_launch_until_it_is_gone():
    asked = {"metadata": {"labels": {keys.INSTANCE_TYPE: "large"}}}
    launched = asked | {"status": {"providerID": "kwok://a"}}
    changes = [(0, "a", asked), (5, "a", launched), (9, "a", launched), (25, "a", None), (90, "b", launched)]
    meter = metered(kinds.NODE_CLAIM, [*changes, (95, "c", asked)])
    assert (meter.launches, meter.dollars) == (2, 30)


def test_a_rollback_is_a_tainted_node_that_returns_to_service():
    tainted = {"spec": {"taints": [{"key": keys.DISRUPTED, "effect": "NoSchedule"}]}}
    changes = [(0, "a", tainted), (1, "a", {"spec": {}}), (2, "a", tainted), (3, "a", None)]
    assert metered(kinds.NODE, changes).rollbacks == 1


def test_the_seed_decides_the_script():
    make_script = import_module("moving_workload").make_script
    script = make_script(0, 1800)
    assert script == make_script(0, 1800)
    assert script.writes != make_script(1, 1800).writes
    assert {write.kind for write in script.writes} == {kinds.DAEMON_SET, kinds.DEPLOYMENT, kinds.PDB, kinds.JOB}
