"""Kubernetes quantities as integers: CPU in millicores, everything else in whole units."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

Quantity = str | int | float
Resources = dict[str, int]

CPU = "cpu"
MEMORY = "memory"
PODS = "pods"
EPHEMERAL_STORAGE = "ephemeral-storage"
NODES = "nodes"  # only in a pool's limits and usage

LARGEST = 2**63 - 1
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "Pi": 2**50, "Ei": 2**60}
_DECIMAL = {"n": -9, "u": -6, "m": -3, "": 0, "k": 3, "M": 6, "G": 9, "T": 12, "P": 15, "E": 18}
_FORM = re.compile(r"([+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+))([KMGTPE]i|[numkMGTPE]?|[eE][+-]?[0-9]+)")
_FARTHEST_POWER = 40  # beyond this many powers of ten, every amount comes to the largest or the smallest


@lru_cache(maxsize=4096)
def parse_quantity(quantity: Quantity, resource: str = "") -> int:
    """Returns the amount in the resource's unit, rounded up as kube-scheduler does. Raises ValueError."""
    form = _FORM.fullmatch(str(quantity).strip())
    if form is None:
        raise ValueError(f"{quantity!r} is not a quantity, such as 500m, 2 or 4Gi")
    number, suffix = Decimal(form[1]), form[2]
    scale = _BINARY.get(suffix) or Fraction(10) ** _power(number, suffix)
    amount = math.ceil(Fraction(number) * scale * (1000 if resource == CPU else 1))
    return max(-LARGEST, min(amount, LARGEST))


def _power(number: Decimal, suffix: str) -> int:
    """Returns a bounded power, since the API server accepts exponents far too large to work out."""
    power = _DECIMAL[suffix] if suffix in _DECIMAL else Decimal(suffix[1:])
    return int(max(-_FARTHEST_POWER - number.adjusted(), min(power, _FARTHEST_POWER - number.adjusted())))


def parse_resources(quantities: Mapping[str, Quantity]) -> Resources:
    return {name: parse_quantity(quantity, name) for name, quantity in quantities.items()}


def readable_resources(quantities: Mapping[str, Quantity]) -> Resources:
    """Parses resources, without the entries that are no quantity, which a CRD may let through."""
    resources = {}
    for name, quantity in quantities.items():
        with suppress(ValueError):
            resources[name] = parse_quantity(quantity, name)
    return resources


def format_quantity(amount: int, resource: str = "") -> str:
    if resource == CPU:
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if amount and (resource in (MEMORY, EPHEMERAL_STORAGE) or resource.startswith("hugepages-")):
        for suffix, scale in reversed(_BINARY.items()):
            if amount % scale == 0:
                return f"{amount // scale}{suffix}"
    return str(amount)


def format_resources(resources: Mapping[str, int]) -> dict[str, str]:
    return {name: format_quantity(amount, name) for name, amount in sorted(resources.items())}


def add_resources(total: Resources, more: Mapping[str, int], times: int = 1) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount * times


def raise_resources(total: Resources, floor: Mapping[str, int]) -> None:
    """Lifts each amount in `total` to at least the one in `floor`."""
    for name, amount in floor.items():
        total[name] = max(total.get(name, 0), amount)
