import pytest

from nodesmith.api import keys
from nodesmith.api.core.selectors import value_problem
from nodesmith.providers.aws.catalogue.offline import ec2_types
from nodesmith.providers.aws.labels import PREFIX

MIB, GIB = 2**20, 2**30


@pytest.fixture(scope="module")
def types():
    return {type_.name: type_ for type_ in ec2_types()}


@pytest.mark.parametrize(
    ("name", "cpu", "mib", "pods", "price"),
    [
        ("c6g.medium", 940, 1392, 8, 0.034),
        ("c5d.large", 1930, 3114, 29, 0.096),
        ("m5.4xlarge", 15890, 57691, 234, 0.768),
        ("m5.metal", 95690, 355262, 737, 4.608),
        ("t3.micro", 1930, 548, 4, 0.0104),
    ],
)
def test_sizes_and_prices(types, name, cpu, mib, pods, price):
    assert types[name].allocatable == {"cpu": cpu, "memory": mib * MIB, "pods": pods, "ephemeral-storage": 17 * GIB}
    prices = {(offering.zone, offering.capacity_type): offering.price for offering in types[name].offerings}
    assert len(prices) == 6
    assert (prices["us-east-1a", "on-demand"], prices["us-east-1c", "spot"]) == pytest.approx((price, 0.4 * price))


@pytest.mark.parametrize(
    ("name", "facts", "devices"),
    [
        ("c6gn.large", {"category": "c", "generation": "6", "cpu-manufacturer": "aws", "local-nvme": None}, {}),
        ("m7i-flex.xlarge", {"family": "m7i-flex", "capability-flex": "true", "memory": "16384"}, {}),
        ("u-6tb1.56xlarge", {"category": "u", "generation": "1", "cpu": "224"}, {}),
        ("m5d.metal", {"hypervisor": "", "local-nvme": "3600", "size": "metal"}, {}),
        ("g4dn.12xlarge", {"gpu-name": "t4", "gpu-count": "4", "gpu-memory": "16384"}, {"nvidia.com/gpu": 4}),
        ("p4de.24xlarge", {"gpu-name": "a100", "gpu-memory": "81920"}, {"nvidia.com/gpu": 8}),
        ("g4ad.xlarge", {"gpu-manufacturer": "amd"}, {"amd.com/gpu": 1}),
        ("inf2.24xlarge", {"accelerator-count": "6"}, {"aws.amazon.com/neuron": 6, "aws.amazon.com/neuroncore": 12}),
    ],
)
def test_labels_and_devices(types, name, facts, devices):
    assert {fact: types[name].labels.get(PREFIX + fact) for fact in facts} == facts
    assert {resource: n for resource, n in types[name].allocatable.items() if "/" in resource} == devices


def test_every_type_has_a_price_and_valid_labels(types):
    assert len(types) == 1236
    for type_ in types.values():
        assert min(offering.price for offering in type_.offerings) > 0
        assert not any(map(value_problem, type_.node_labels(type_.offerings[0]).values()))


def test_windows_in_another_region():
    types = {type_.name: type_ for type_ in ec2_types(["us-gov-west-1a"], "windows")}
    large = types["m5.large"]
    labels = large.node_labels(large.offerings[0])
    assert (labels[keys.OS], labels[keys.REGION], large.capacity["pods"]) == ("windows", "us-gov-west-1", 110)
    assert "m6g.large" not in types
