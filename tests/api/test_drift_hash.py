import pytest

from nodesmith.api.drift_hash import pool_hash
from nodesmith.api.kinds import NODE_POOL
from tests.support.manifests import CLASS_REF, among, typed

EC2 = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
TAINT = {"key": "k", "value": "v", "effect": "NoSchedule"}
STARTUP = {"key": "s", "effect": "NoExecute"}


def hashed(metadata=None, **spec):
    template = {"metadata": metadata or {}, "spec": {"nodeClassRef": CLASS_REF} | spec}
    return pool_hash(typed(NODE_POOL, {"spec": {"template": template}}))


@pytest.mark.parametrize(
    ("metadata", "spec", "karpenters"),
    [
        (None, {"nodeClassRef": EC2}, "6821555240594823858"),
        (None, {}, "12745407319442031341"),
        (None, {"expireAfter": "Never"}, "7428780003907761376"),
        (None, {"taints": []}, "845502862369909111"),
        ({"labels": {}}, {}, "5327702334917744615"),
        (
            {"labels": {"team": "a"}, "annotations": {"note": "b"}},
            {"taints": [TAINT], "startupTaints": [STARTUP], "terminationGracePeriod": "1h"},
            "16753587589636341624",
        ),
        (
            {"labels": {"work_type": "monitoring"}},
            {
                "nodeClassRef": EC2 | {"name": "monitoring"},
                "taints": [{"key": "dedicated", "value": "monitoring", "effect": "NoSchedule"}],
            },
            "3585001658261092566",
        ),
    ],
)
def test_it_equals_karpenters_hash(metadata, spec, karpenters):
    assert hashed(metadata, **spec) == karpenters


def test_order_spelling_and_requirements_do_not_count():
    assert hashed(taints=[TAINT, STARTUP]) == hashed(taints=[STARTUP, TAINT])
    assert hashed({"labels": {"a": "1", "b": "2"}}) == hashed({"labels": {"b": "2", "a": "1"}})
    assert hashed(expireAfter="90m") == hashed(expireAfter="1h30m")
    assert hashed(requirements=[among("team", "a")]) == hashed()


def test_zero_is_not_the_same_as_absent():
    assert hashed(terminationGracePeriod="0s") != hashed()
    assert hashed(expireAfter="0s") != hashed(expireAfter="Never")


def test_a_taints_time_counts():
    # From hashstructure v2.0.2, given stand-ins for Karpenter's types.
    assert hashed(taints=[TAINT | {"timeAdded": "2030-01-01T01:00:00+01:00"}]) == "1608887870542767926"
