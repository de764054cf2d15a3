import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodesmith.api.core.quantity import LARGEST, add_resources, format_quantity, parse_quantity, raise_resources


@pytest.mark.parametrize(
    ("quantity", "resource", "amount"),
    [
        ("0.1", "cpu", 100),
        (0.1, "cpu", 100),
        (".5", "cpu", 500),
        ("+2.", "cpu", 2000),
        (3, "cpu", 3000),
        ("1n", "cpu", 1),
        ("1500u", "cpu", 2),
        ("129e6", "memory", 129_000_000),
        ("129M", "memory", 129_000_000),
        ("128974848000m", "memory", 123 * 2**20),
        ("1.5Gi", "memory", 1536 * 2**20),
        ("400m", "memory", 1),
        ("1k", "pods", 1000),
        ("1E", "memory", 10**18),
        ("1E3", "memory", 1000),
        ("15e-1", "memory", 2),
        ("-1Ki", "memory", -1024),
        ("9007199254740993", "memory", 2**53 + 1),
        ("8Ei", "memory", LARGEST),
        ("1e1002", "memory", LARGEST),
        ("-1e2000000000", "cpu", -LARGEST),
        ("1e-2000000000", "cpu", 1),
        ("0e2000000000", "cpu", 0),
        ("7" * 70, "memory", LARGEST),
        ("7" + "0" * 70 + "e-69", "memory", 70),
    ],
)
def test_parsing(quantity, resource, amount):
    assert parse_quantity(quantity, resource) == amount


@pytest.mark.parametrize(
    "text", ["", "1K", "1ki", "4GB", "1 Gi", "1,5", "1e", "1e1.5", "0x10", "1_000", "nan", "\u0663"]
)
def test_what_is_not_a_quantity(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        parse_quantity(text)


@pytest.mark.parametrize(
    ("amount", "resource", "text"),
    [
        (1500, "cpu", "1500m"),
        (2000, "cpu", "2"),
        (0, "memory", "0"),
        (3 * 2**29, "memory", "1536Mi"),
        (1024, "pods", "1024"),
    ],
)
def test_formatting(amount, resource, text):
    assert format_quantity(amount, resource) == text


@given(st.integers(-(2**20), 2**20), st.integers(0, 42), st.sampled_from(["cpu", "memory", "hugepages-2Mi", "pods"]))
def test_what_is_written_reads_back(number, shift, resource):
    assert parse_quantity(format_quantity(number << shift, resource), resource) == number << shift


def test_arithmetic():
    total = {"cpu": 5}
    add_resources(total, {"cpu": 1, "pods": 2}, times=3)
    raise_resources(total, {"cpu": 2, "pods": 7, "memory": 1})
    assert total == {"cpu": 8, "pods": 7, "memory": 1}
