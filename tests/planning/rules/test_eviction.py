from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_CLAIM, PDB, POD
from nodesmith.api.pool_settings import PoolSettings
from nodesmith.planning.rules.eviction import (
    EvictionVerdict,
    do_not_disrupt,
    pdb_refusal,
    termination_deadline,
)
from tests.support import manifests as m

NOON = datetime(2026, 1, 6, 12, tzinfo=UTC)


def pod(phase="Running", ready=True, started="2026-01-06T11:50:00Z", **options):
    status = {"phase": phase, "startTime": started, "conditions": [{"type": "Ready", "status": str(ready)}]}
    return m.typed(POD, m.pod("web", **options) | {"status": status})


def pdb(healthy, desired, expected, *, app="web", generation=1, **spec):
    built = m.pdb(app, **spec)
    built["metadata"]["generation"] = generation
    built["status"] = {
        "observedGeneration": 1,
        "currentHealthy": healthy,
        "desiredHealthy": desired,
        "expectedPods": expected,
        "disruptionsAllowed": max(0, healthy - desired),
    }
    return m.typed(PDB, built)


@pytest.mark.parametrize(
    ("value", "state", "protected", "until"),
    [
        ("true", {}, True, None),
        ("true", {"phase": "Succeeded"}, False, None),
        ("15m", {}, True, NOON + timedelta(minutes=5)),
        ("15m", {"started": None}, True, None),
        ("10m", {}, False, None),
        ("false", {}, False, None),
        ("True", {}, False, None),
        ("-5m", {"started": None}, False, None),
    ],
)
def test_do_not_disrupt(value, state, protected, until):
    reason = do_not_disrupt(pod(annotations={keys.DO_NOT_DISRUPT: value}, **state), NOON)
    assert (reason is not None, reason and reason.until) == (protected, until)


@pytest.mark.parametrize(
    ("subject", "pdbs", "code"),
    [
        (pod(), [], None),
        (pod(), [pdb(3, 2, 3)], None),
        (pod(), [pdb(2, 2, 3)], "PdbExhausted"),
        (pod(), [pdb(3, 3, 3)], "PdbNeverAllows"),
        (pod(), [pdb(3, 2, 3, generation=2)], "PdbExhausted"),
        (pod(), [pdb(3, 2, 3), pdb(3, 1, 3)], "SeveralPdbs"),
        (pod(), [pdb(3, 3, 3, app="other")], None),
        (pod(namespace="other"), [pdb(3, 3, 3)], None),
        (pod("Pending", ready=False), [pdb(0, 3, 3)], None),
        (pod(ready=False), [pdb(2, 2, 3)], None),
        (pod(ready=False), [pdb(1, 2, 3)], "PdbExhausted"),
        (pod(ready=False), [pdb(1, 2, 3, unhealthyPodEvictionPolicy="AlwaysAllow")], None),
    ],
)
def test_pdbs_are_judged_as_the_eviction_api_does(subject, pdbs, code):
    reason = pdb_refusal(subject, pdbs)
    assert (reason and reason.code) == code


@pytest.mark.parametrize(
    ("period", "stamp", "minutes"),
    [
        (None, "", None),
        ("10m", "", 10),
        ("0s", "", 0),
        ("10m", "2026-01-06T12:02:00Z", 2),
        (None, "2026-01-06T12:02:00Z", 2),
        ("10m", "soon", 10),
        ("10m", "2026-01-06T12:02:00", 10),
        ("99999999999h", "", None),
    ],
)
def test_termination_deadline(period, stamp, minutes):
    meta = {"deletionTimestamp": "2026-01-06T12:00:00Z", "annotations": {keys.TERMINATION_TIMESTAMP: stamp}}
    claim = m.typed(NODE_CLAIM, {"metadata": meta, "spec": {"terminationGracePeriod": period}})
    assert termination_deadline(claim) == (None if minutes is None else NOON + timedelta(minutes=minutes))


def at(minute):
    return f"2026-01-06T12:{minute:02}:00Z"


def turned(type_, status, minute):
    return {"type": type_, "status": status, "lastTransitionTime": at(minute)}


@pytest.mark.parametrize(
    ("node", "status", "due"),
    [
        ("n", {"startTime": at(1), "conditions": [turned("Ready", "False", 20)]}, 25),
        ("n", {"startTime": at(1), "conditions": [turned("Ready", "True", 20)]}, None),
        ("n", {"phase": "Failed", "conditions": [turned("Ready", "False", 20)]}, None),
        ("n", {"startTime": at(31), "conditions": [turned("PodScheduled", "True", 30)]}, 36),
        ("n", {"conditions": [turned("PodScheduled", "True", 30)]}, 35),
        ("n", {}, 5),
        ("", {"conditions": [turned("PodScheduled", "False", 0)]}, None),
    ],
)
def test_an_unready_pod_loses_its_pdb(node, status, due):
    subject = m.typed(POD, {"metadata": {"creationTimestamp": at(0)}, "spec": {"nodeName": node}, "status": status})
    settings = PoolSettings(delete_unready_after=timedelta(minutes=5))
    assert EvictionVerdict(subject, (), NOON, settings).bypass_at == (due and NOON + timedelta(minutes=due))
    allowed = (
        n for n in range(60) if EvictionVerdict(subject, (), NOON + timedelta(minutes=n), settings).may_bypass_pdb
    )
    assert next(allowed, None) == due
    assert EvictionVerdict(subject, (), NOON, PoolSettings()).bypass_at is None


@pytest.mark.parametrize(
    ("value", "due", "until"),
    [("true", 30, 30), ("15m", 30, 5), ("true", 0, None), ("5m", 30, None)],
)
def test_do_not_disrupt_ends_with_the_grace_period(value, due, until):
    running = pod(annotations={keys.DO_NOT_DISRUPT: value})
    stopping = replace(running, metadata=replace(running.metadata, deletion_timestamp=NOON + timedelta(minutes=due)))
    why = do_not_disrupt(stopping, NOON)
    assert (why and why.until) == (until and NOON + timedelta(minutes=until))


def test_a_pdb_that_cannot_be_computed_never_lets_a_pod_go():
    failed = {"conditions": [{"type": "DisruptionAllowed", "status": "False", "reason": "SyncFailed"}]}
    built = m.pdb("web", maxUnavailable=1) | {"status": failed}
    built["metadata"]["generation"] = 1
    why = pdb_refusal(pod(), [m.typed(PDB, built)])
    assert (why.code, "SyncFailed" in why.message) == ("PdbNeverAllows", True)
