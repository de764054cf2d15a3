"""The instance types of the kwok provider: the built-in ones, or those of a file in kwok's JSON format."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from nodesmith.api import keys
from nodesmith.api.core.quantity import CPU, EPHEMERAL_STORAGE, MEMORY, PODS, Resources, format_quantity, parse_quantity
from nodesmith.api.core.selectors import key_problem, value_problem
from nodesmith.cluster.catalogue import InstanceType, Offering
from nodesmith.files.errors import InputError

V = TypeVar("V")

LABEL_PREFIX = "karpenter.kwok.sh/instance-"
DEFAULT_PODS = 110
_RESERVED = {CPU: 100, MEMORY: 10 * 2**20}
_AWS_NAME = re.compile(r"\w+\.(nano|micro|small|medium|large|\d*xlarge|metal)")

_GIB_PER_CPU = {"c": 2, "s": 4, "m": 8}
_CPUS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256)
_ZONES = tuple(f"test-zone-{letter}" for letter in "abcd")
_SPOT_SHARE = 0.7


def builtin_types() -> tuple[InstanceType, ...]:
    types = []
    for cpus, family, os, arch in product(_CPUS, _GIB_PER_CPU, ("linux", "windows"), ("amd64", "arm64")):
        gib = cpus * _GIB_PER_CPU[family]
        price = 0.025 * cpus + 0.001 * gib * 2**30 / 10**9
        prices = {keys.SPOT: price * _SPOT_SHARE, keys.ON_DEMAND: price}
        offerings = [Offering(zone, capacity_type, usd) for zone in _ZONES for capacity_type, usd in prices.items()]
        size = {CPU: str(cpus), MEMORY: f"{gib}Gi", PODS: str(min(16 * cpus, 1024)), EPHEMERAL_STORAGE: "20Gi"}
        types.append(_instance_type(f"{family}-{cpus}x-{arch}-{os}", arch, [os], size, offerings))
    return tuple(types)


def read_catalogue(path: str | Path) -> tuple[InstanceType, ...]:
    """Reads the instance types in a file. Raises InputError."""
    try:
        entries = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(entries, list) or not entries:
        raise InputError(f"{path}: expected a JSON array of one or more instance types")
    types: dict[str, InstanceType] = {}
    for number, entry in enumerate(entries, 1):
        where = f"entry {number}"
        try:
            fields = _Fields(entry)
            name = _label_value(fields.get("name", str), "name")
            where += f" ({name})"
            if name in types:
                raise ValueError("name: an earlier entry has it too")
            types[name] = _read_type(name, fields)
        except ValueError as error:
            raise InputError(f"{path}: {where}: {error}") from None
    return tuple(types.values())


class _Fields:
    """A JSON object as Go reads one: the case of a field's name does not matter, and null is absent."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ValueError(f"{path}: expected an object" if path else "expected an object")
        self._values = {name.lower(): item for name, item in value.items() if item is not None}
        self.prefix = f"{path}." if path else ""

    def has(self, name: str) -> bool:
        return name.lower() in self._values

    def get(self, name: str, type_: type[V]) -> V:
        if not self.has(name):
            raise ValueError(f"{self.prefix}{name}: it is required")
        try:
            return msgspec.convert(self._values[name.lower()], type_)
        except msgspec.ValidationError as error:
            raise ValueError(f"{self.prefix}{name}: {error}") from None

    def several(self, name: str, type_: type[list[V]]) -> list[V]:
        if not (items := self.get(name, type_)):
            raise ValueError(f"{self.prefix}{name}: it needs at least one item")
        return items

    def records(self, name: str) -> list["_Fields"]:
        return [_Fields(item, f"{self.prefix}{name}[{i}]") for i, item in enumerate(self.several(name, list[Any]))]

    def label_values(self, name: str) -> list[str]:
        return [_label_value(value, self.prefix + name) for value in dict.fromkeys(self.several(name, list[str]))]


def _read_type(name: str, fields: _Fields) -> InstanceType:
    return _instance_type(
        name,
        _label_value(fields.get("architecture", str), "architecture"),
        fields.label_values("operatingSystems"),
        fields.get("resources", dict[str, Any]),
        _pooled([offering for record in fields.records("offerings") for offering in _read_offerings(record)]),
    )


def _pooled(offerings: Sequence[Offering]) -> list[Offering]:
    """The offerings, with the reservations of one type in one zone counted as one."""
    sizes = Counter[str]()
    for offering in offerings:
        sizes[offering.zone] += offering.reservation_size or 0
    return [o if o.reservation_size is None else replace(o, reservation_size=sizes[o.zone]) for o in offerings]


def _read_offerings(fields: _Fields) -> Iterator[Offering]:
    """An offering for each combination of the values listed. `Available` is not read, as in Karpenter."""
    price = fields.get("price", float)
    if not 0 <= price < math.inf:
        raise ValueError(f"{fields.prefix}price: {price} is not an amount of dollars")
    size = fields.get("reservationCapacity", int) if fields.has("reservationCapacity") else None
    if size is not None and size < 0:
        raise ValueError(f"{fields.prefix}reservationCapacity: {size} is negative")
    choices = _offering_choices(fields)
    for key in (keys.ZONE, keys.CAPACITY_TYPE):
        if key not in choices:
            raise ValueError(f"{fields.prefix}requirements: none of them gives {key}")
    for values in product(*choices.values()):
        labels = dict(zip(choices, values, strict=True))
        zone, capacity_type = labels.pop(keys.ZONE), labels.pop(keys.CAPACITY_TYPE)
        reserved = size if capacity_type == keys.RESERVED else None
        yield Offering(zone, capacity_type, price, labels=labels, reservation_size=reserved)


def _offering_choices(fields: _Fields) -> dict[str, list[str]]:
    if not fields.has("requirements"):  # the older form, which Karpenter's own example still has
        older = {keys.ZONE: "zone", keys.CAPACITY_TYPE: "capacityType"}
        given = {key: name for key, name in older.items() if fields.has(name)}
        return {key: [_label_value(fields.get(name, str), fields.prefix + name)] for key, name in given.items()}
    choices = {}
    for requirement in fields.records("requirements"):
        key = requirement.get("key", str)
        key = keys.LABEL_ALIASES.get(key, key)
        if problem := key_problem(key) or (f"{key} is given twice" if key in choices else ""):
            raise ValueError(f"{requirement.prefix}key: {problem}")
        if (operator := requirement.get("operator", str)) == "In":
            choices[key] = requirement.label_values("values")
        elif operator != "DoesNotExist":
            raise ValueError(f"{requirement.prefix}operator: {operator!r} gives the label no value; use In")
    return choices


def _label_value(value: str, path: str) -> str:
    if problem := value_problem(value) if value else "it may not be empty":
        raise ValueError(f"{path}: {problem}")
    return value


def _instance_type(
    name: str, arch: str, systems: Sequence[str], size: Mapping[str, object], offerings: Sequence[Offering]
) -> InstanceType:
    capacity = _capacity(size)
    huge_pages = sum(amount for resource, amount in capacity.items() if resource.startswith("hugepages-"))
    reserved = _RESERVED | {MEMORY: _RESERVED[MEMORY] + huge_pages}
    allocatable = {resource: max(0, amount - reserved.get(resource, 0)) for resource, amount in capacity.items()}
    cpu, aws_name = format_quantity(capacity[CPU], CPU), _AWS_NAME.fullmatch(name)
    family, *rest = re.split(r"[.-]", name)
    labels = {
        keys.ARCH: arch,
        LABEL_PREFIX + "cpu": cpu,
        LABEL_PREFIX + "memory": _memory_label(capacity[MEMORY], binary=str(size[MEMORY]).strip().endswith("i")),
        LABEL_PREFIX + "family": family if rest else name[0],
        LABEL_PREFIX + "size": aws_name[1] if aws_name else cpu,
    }
    if len(systems) == 1:
        labels[keys.OS] = systems[0]
    else:
        offerings = [replace(o, labels={keys.OS: os, **o.labels}) for os in systems for o in offerings]
    return InstanceType(name, labels, capacity, allocatable, tuple(offerings))


def _capacity(size: Mapping[str, object]) -> Resources:
    capacity = {PODS: DEFAULT_PODS}
    for resource, quantity in size.items():
        if problem := key_problem(resource):
            raise ValueError(f"resources: {problem}")
        try:
            capacity[resource] = parse_quantity(str(quantity), resource)
        except ValueError as error:
            raise ValueError(f"resources.{resource}: {error}") from None
        if capacity[resource] < 0:
            raise ValueError(f"resources.{resource}: {quantity!r} is negative")
    for resource, reserved in _RESERVED.items():
        if capacity.get(resource, 0) <= reserved:
            least = format_quantity(reserved, resource)
            raise ValueError(f"resources.{resource}: it must be given, and exceed the {least} that a node reserves")
    return dict(sorted(capacity.items()))


def _memory_label(amount: int, *, binary: bool) -> str:
    """An amount in Kubernetes' canonical spelling, which keeps to the family of units that was written."""
    if binary:
        return format_quantity(amount, MEMORY)
    power = max(power for power in range(7) if amount % 1000**power == 0)
    return f"{amount // 1000**power}{' kMGTPE'[power]}".strip()
