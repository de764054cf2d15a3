import pytest

from nodesmith.api import keys
from nodesmith.api.core.taints import CORDON_TAINT, DISRUPTED_TAINT, Taint, Toleration, is_ephemeral, undeclared_taints

GPU = Taint("gpu", "big", "NoSchedule")


@pytest.mark.parametrize(
    ("toleration", "tolerates"),
    [
        (Toleration("gpu", "Equal", "big", "NoSchedule"), True),
        (Toleration("gpu", value="big"), True),
        (Toleration("gpu", "Exists"), True),
        (Toleration(operator="Exists"), True),
        (Toleration(operator="Exists", effect="NoExecute"), False),
        (Toleration("gpu"), False),
        (Toleration("gpu", "Equal", "small"), False),
        (Toleration("other", "Exists"), False),
        (Toleration("gpu", "In", "big"), False),
    ],
)
def test_tolerations(toleration, tolerates):
    assert toleration.tolerates(GPU) == tolerates


@pytest.mark.parametrize(
    ("value", "operator", "bound", "tolerates"),
    [
        ("1000", "Gt", "950", True),
        ("950", "Gt", "950", False),
        ("-1", "Lt", "0", True),
        ("1000", "Lt", "950", False),
        ("0990", "Gt", "950", False),
        ("high", "Gt", "950", False),
        ("", "Lt", "950", False),
        (str(2**63), "Gt", "950", False),
        ("950", "Gte", "950", False),
    ],
)
def test_tolerations_that_compare_numbers(value, operator, bound, tolerates):
    assert Toleration("sla", operator, bound).tolerates(Taint("sla", value, "NoSchedule")) == tolerates


@pytest.mark.parametrize(
    ("taint", "ephemeral"),
    [
        (Taint(keys.NOT_READY, effect="NoExecute"), True),
        (Taint(keys.CLOUD_UNINITIALIZED, "true", "NoSchedule"), True),
        (Taint("readiness.k8s.io/network", effect="NoSchedule"), True),
        (Taint(keys.UNREACHABLE, effect="NoExecute"), False),
        (CORDON_TAINT, False),
        (GPU, False),
    ],
)
def test_taints_of_a_booting_node(taint, ephemeral):
    assert is_ephemeral(taint) == ephemeral


def test_a_taint_is_declared_by_its_key_and_effect():
    other_effect, soft = Taint("gpu", "big", "NoExecute"), Taint("soft", effect="PreferNoSchedule")
    on_node = [GPU, other_effect, soft, CORDON_TAINT, DISRUPTED_TAINT]
    assert undeclared_taints(on_node, [Taint("gpu", "small", "NoSchedule")]) == [other_effect]


def test_the_cloud_controllers_taint_on_a_stopped_instance_is_no_agents():
    assert undeclared_taints([Taint("node.cloudprovider.kubernetes.io/shutdown", effect="NoSchedule")], []) == []
