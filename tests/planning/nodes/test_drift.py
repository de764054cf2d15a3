from datetime import UTC, datetime, timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.drift_hash import pool_hash
from nodesmith.api.kinds import NODE_CLAIM, NODE_POOL
from nodesmith.api.reasons import Reason
from nodesmith.planning.nodes.drift import drift, drift_criteria, offered
from tests.support import manifests as m

BORN = datetime(2026, 1, 6, 12, tzinfo=UTC)
CATALOGUE = offered(m.small_catalogue())
LABELS = {keys.INSTANCE_TYPE: "s2", keys.ZONE: "za", keys.CAPACITY_TYPE: "on-demand", "team": "a", "size": "5"}
TAINT = {"key": "k", "effect": "NoSchedule"}
OLD_IMAGE = Reason("ImageDrifted", "its image is old")


def pool(*requirements, **options):
    return m.typed(NODE_POOL, m.pool("default", *requirements, **{"labels": {"team": "a"}} | options))


def claim(labels=None, stamp=None, **status):
    stamp = {keys.POOL_HASH: pool_hash(pool()), keys.POOL_HASH_VERSION: "v3"} if stamp is None else stamp
    meta = {"creationTimestamp": BORN.isoformat(), "labels": LABELS | (labels or {}), "annotations": stamp}
    spec = {"nodeClassRef": m.CLASS_REF, "expireAfter": "Never"}
    return m.typed(NODE_CLAIM, {"metadata": meta, "spec": spec, "status": status})


def judge(subject, by=None, catalogue=CATALOGUE, own=None, minutes=61):
    return drift(subject, drift_criteria(by or pool()), catalogue, own, BORN + timedelta(minutes=minutes))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"labels": {"team": "b"}}, "label team"),
        ({"labels": None}, "its hash differs, as when a label or annotation is removed"),
        ({"template": {"taints": [TAINT], "expireAfter": "1h"}}, "taint k, expireAfter"),
        ({"template": {"startupTaints": [TAINT]}}, "startup taint k"),
        ({"template": {"terminationGracePeriod": "1h"}}, "terminationGracePeriod"),
        ({"template": {"nodeClassRef": m.CLASS_REF | {"name": "other"}}}, "nodeClassRef"),
    ],
)
def test_an_edit_of_the_template_is_named(edit, named):
    reason = judge(claim(), pool(**edit))
    assert (reason.code, reason.message.partition(": ")[2]) == ("NodePoolDrifted", named)


@pytest.mark.parametrize("stamp", [{}, {keys.POOL_HASH_VERSION: "v3"}, {keys.POOL_HASH: "1"}])
def test_a_hash_that_cannot_be_compared_is_no_drift(stamp):
    assert judge(claim(stamp=stamp)) is None


def test_drift_under_an_older_hash_stands_until_the_hash_is_migrated():
    condition = {"type": "Drifted", "status": "True", "reason": "NodePoolDrifted"}
    old = claim(stamp={keys.POOL_HASH: "1", keys.POOL_HASH_VERSION: "v2"}, conditions=[condition])
    assert judge(old).code == "NodePoolDrifted"


@pytest.mark.parametrize(
    ("key", "operator", "values", "named"),
    [
        (keys.ZONE, "In", ["za", "zb"], None),
        (keys.ZONE, "NotIn", ["za"], f"the label {keys.ZONE}=za"),
        ("failure-domain.beta.kubernetes.io/zone", "In", ["za"], None),
        ("failure-domain.beta.kubernetes.io/zone", "In", ["zb"], f"the label {keys.ZONE}=za"),
        ("other", "NotIn", ["x"], None),
        ("other", "Exists", [], "no label other"),
        ("size", "DoesNotExist", [], "the label size=5"),
        ("size", "Gt", ["4"], None),
        ("size", "Gt", ["5"], "the label size=5"),
    ],
)
def test_requirements(key, operator, values, named):
    reason = judge(claim(), pool({"key": key, "operator": operator, "values": values}))
    assert (reason and reason.code) == (named and "RequirementsDrifted")
    assert named is None or named in reason.message


@pytest.mark.parametrize(
    ("labels", "options", "drifted"),
    [
        ({keys.INSTANCE_TYPE: "gone"}, {}, True),
        ({keys.ZONE: "gone"}, {}, True),
        ({keys.CAPACITY_TYPE: "spot"}, {}, True),
        ({keys.CAPACITY_TYPE: "reserved"}, {}, False),
        ({keys.INSTANCE_TYPE: "gone"}, {"minutes": 60}, False),
        ({keys.INSTANCE_TYPE: "gone"}, {"catalogue": frozenset()}, False),
        ({keys.ZONE: ""}, {}, False),
    ],
)
def test_the_catalogue(labels, options, drifted):
    reason = judge(claim(labels), **options)
    assert (reason and reason.code) == ("InstanceTypeNotFound" if drifted else None)


def test_the_first_reason_that_applies_is_given():
    gone, elsewhere = claim({keys.INSTANCE_TYPE: "gone"}), m.among(keys.ZONE, "zb")
    cases = [(gone, pool(elsewhere, labels=None)), (gone, pool(elsewhere)), (gone, pool()), (claim(), pool())]
    codes = [judge(*case, own=OLD_IMAGE).code for case in cases]
    assert codes == ["NodePoolDrifted", "RequirementsDrifted", "InstanceTypeNotFound", "ImageDrifted"]
