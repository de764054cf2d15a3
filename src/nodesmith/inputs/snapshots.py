"""The header of a snapshot: the first item of its List. The others are ordinary objects with fewer fields."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from nodesmith.api.meta import Json, Record
from nodesmith.cluster.catalogue import InstanceSurcharges, InstanceType, Offering
from nodesmith.files.faults import fault, fault_from
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.items import check_time
from nodesmith.providers.offline import ProviderCatalogue

GROUP, KIND, VERSION = "nodesmith.dev", "Snapshot", 1
SPEC_HASH = "nodesmith.dev/spec-hash"
"""On a node class in a snapshot, it stands for the whole spec, so that a later edit can be told from a copy."""

_Dollars = Annotated[float, Meta(ge=0)]
_Amounts = dict[str, Annotated[int, Meta(ge=0)]]


class _Offering(Record, frozen=True):
    zone: str
    capacity_type: str
    price: _Dollars
    available: bool = True
    labels: dict[str, str] = field(default_factory=dict)
    guessed: bool = False
    reservation_size: Annotated[int, Meta(ge=0)] | None = None
    extras: tuple[_Dollars, _Dollars] = (0, 0)
    unpriced: bool = False
    scopes: tuple[str, ...] = ()


class _Type(Record, frozen=True):
    """An instance type as it is stored. CPU is in thousandths, and all else in whole units."""

    name: str
    labels: dict[str, str]
    capacity: _Amounts
    allocatable: _Amounts
    offerings: tuple[_Offering, ...]
    attach_limits: _Amounts = field(default_factory=dict)
    generation: int = 0
    specialised: bool = False
    own_labels: tuple[str, ...] = ()
    nominal_memory: Annotated[int, Meta(ge=0)] = 0


class StoredCatalogue(Record, frozen=True):
    """A catalogue as a snapshot stores it."""

    source: str
    types: Annotated[tuple[_Type, ...], Meta(min_length=1)]
    by_class: dict[str, tuple[_Type, ...]] = field(default_factory=dict)
    """For the node classes that size or limit the types in a way of their own."""


class SnapshotHeader(Record, frozen=True):
    """What a snapshot says of itself."""

    taken_at: datetime
    listed: tuple[str, ...] = ()
    """The kinds that were read in full, so that none of a kind means that there are none."""
    assumed: tuple[str, ...] = ()
    """The kinds of which some objects were missing, and were made up."""
    catalogue: StoredCatalogue | None = None
    has_restart_policies: bool = False
    """Earlier releases left them out, so that every pod reads as `Always`."""

    def read_catalogue(self) -> ProviderCatalogue | None:
        if self.catalogue is None:
            return None
        by_class = {name: _in_memory(types) for name, types in self.catalogue.by_class.items()}
        return ProviderCatalogue(_in_memory(self.catalogue.types), self.catalogue.source, by_class)

    def as_object(self) -> Json:
        fields: Json = msgspec.to_builtins(self)
        return {"apiVersion": f"{GROUP}/v1", "kind": KIND, "version": VERSION} | fields


def stored_catalogue(catalogue: ProviderCatalogue) -> StoredCatalogue:
    by_class = {name: _stored(types) for name, types in catalogue.by_class.items()}
    return StoredCatalogue(catalogue.source, _stored(catalogue.types), by_class)


def without_header(manifests: Sequence[Manifest]) -> tuple[SnapshotHeader | None, list[Manifest]]:
    """Returns the last snapshot's header, and all that is not a header. Raises InputError."""
    headers = [_read(manifest) for manifest in manifests if _is_header(manifest)]
    return headers[-1] if headers else None, [manifest for manifest in manifests if not _is_header(manifest)]


def _is_header(manifest: Manifest) -> bool:
    return manifest.kind == KIND and manifest.body["apiVersion"].partition("/")[0] == GROUP


def _read(manifest: Manifest) -> SnapshotHeader:
    version = manifest.body.get("version")
    if version != VERSION or manifest.body["apiVersion"] != f"{GROUP}/v1":
        written = f"format version {version} of {manifest.body['apiVersion']}"
        raise fault(manifest, ["version"], f"it has {written}, and this release reads {VERSION}; upgrade nodesmith")
    try:
        header = msgspec.convert(manifest.body, SnapshotHeader)
        check_time(header.taken_at)
    except ValueError as error:
        raise fault_from(manifest, str(error)) from None
    return header


def _stored(types: Sequence[InstanceType]) -> tuple[_Type, ...]:
    def offering(o: Offering) -> _Offering:
        return _Offering(**_fields(o, _Offering, labels=dict(o.labels), extras=tuple(o.extras)))

    def type_(t: InstanceType) -> _Type:
        offerings = tuple(map(offering, t.offerings))
        return _Type(**_fields(t, _Type, offerings=offerings, own_labels=tuple(sorted(t.own_labels))))

    return tuple(map(type_, types))


def _in_memory(types: Sequence[_Type]) -> Sequence[InstanceType]:
    def offering(o: _Offering) -> Offering:
        return Offering(**_fields(o, _Offering, extras=InstanceSurcharges(*o.extras)))

    def type_(t: _Type) -> InstanceType:
        offerings = tuple(map(offering, t.offerings))
        return InstanceType(**_fields(t, _Type, offerings=offerings, own_labels=frozenset(t.own_labels)))

    return tuple(map(type_, types))


def _fields(value: object, stored: type[Record], **changed: object) -> dict[str, Any]:
    return {name: getattr(value, name) for name in stored.__struct_fields__} | changed
