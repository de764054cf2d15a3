"""What all Kubernetes objects share.

The types are partial: they hold only the fields that nodesmith reads. So objects are written with patches, never
replaced. Quantities and durations stay text until they are used, so that one bad value cannot hide a whole object.
"""

from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from msgspec.structs import replace

Json = dict[str, Any]
Moment = Annotated[datetime, Meta(tz=True)]


class Record(Struct, frozen=True, gc=False, rename="camel", omit_defaults=True):
    """An immutable part of an object."""


class OwnerReference(Record, frozen=True):
    """A reference from an object to its owner."""

    api_version: str = ""
    kind: str = ""
    name: str = ""
    uid: str = ""
    controller: bool = False
    block_owner_deletion: bool = False


class ObjectMeta(Record, frozen=True):
    """The metadata of an object."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None
    deletion_grace_period_seconds: int | None = None
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    owner_references: tuple[OwnerReference, ...] = ()
    finalizers: tuple[str, ...] = ()


class Object(Record, frozen=True):
    """Any Kubernetes object."""

    metadata: ObjectMeta = ObjectMeta()

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def key(self) -> str:
        """Its `namespace/name`, or the name alone for an object outside namespaces."""
        meta = self.metadata
        return f"{meta.namespace}/{meta.name}" if meta.namespace else meta.name

    @property
    def deleting(self) -> bool:
        return self.metadata.deletion_timestamp is not None

    @property
    def age_order(self) -> tuple[float, str]:
        """A sort key that puts the oldest first."""
        created = self.metadata.creation_timestamp
        return created.timestamp() if created else 0, self.metadata.name

    @property
    def controller(self) -> OwnerReference | None:
        for owner in self.metadata.owner_references:
            if owner.controller:
                return owner
        return None


def differs(old: Object | None, new: Object | None) -> bool:
    """Returns whether more than the version differs. Most changes, such as heartbeats, are to unread fields."""
    if old is None or new is None:
        return True
    return replace(old, metadata=replace(old.metadata, resource_version=new.metadata.resource_version)) != new


class Condition(Record, frozen=True):
    """A condition in an object's status."""

    type: str = ""
    status: str = ""
    reason: str = ""
    message: str = ""
    last_transition_time: datetime | None = None
    observed_generation: int = 0


class ConditionedStatus(Record, frozen=True):
    """A status that has conditions."""

    conditions: tuple[Condition, ...] = ()

    def condition(self, type_: str) -> Condition | None:
        for condition in self.conditions:  # called for every pod in every plan, and a generator costs far more
            if condition.type == type_:
                return condition
        return None

    def is_true(self, type_: str) -> bool:
        condition = self.condition(type_)
        return condition is not None and condition.status == "True"
