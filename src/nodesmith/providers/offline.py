"""The offline part of a provider: what the commands that only read can know of it, with no account and no SDK."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import ClassVar

from msgspec.structs import replace

from nodesmith.api.core.nodes import Node
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.karpenter import NodeClaim, NodeClass, NodePool, PoolOrClassSpec
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import ConditionedStatus, Json
from nodesmith.cluster.catalogue import InstanceType, canonical


@dataclass(frozen=True)
class ProviderCatalogue:
    """A provider's instance types, with their offerings and prices."""

    types: Sequence[InstanceType]
    source: str
    """Where the prices come from, in words."""
    by_class: dict[str, Sequence[InstanceType]] = field(default_factory=dict)
    """By name, the node classes that size or limit the types in a way of their own."""

    def of_class(self, name: str) -> Sequence[InstanceType]:
        return self.by_class.get(name, self.types)


@dataclass(frozen=True)
class CatalogueRequest:
    """The parts of an input that decide which catalogue suits it."""

    classes: Sequence[NodeClass]
    pools: Sequence[NodePool]
    nodes: Sequence[Node]
    claims: Sequence[NodeClaim]
    requirements: Sequence[Requirement]
    """All that pools, pods and volumes ask of nodes' labels."""
    zones: Sequence[str]
    """The zones of the nodes that a scenario lays out."""
    warn: Callable[[str], None]
    locate: Callable[[NodeClass, str], str]
    """Puts a class's file and line before a complaint that starts with one of its fields."""

    def pool_requirements(self) -> list[Requirement]:
        return [r for pool in self.pools for r in canonical(pool.spec.template.spec.requirements)]

    def label_values(self, key: str) -> set[str]:
        """Returns the values that nodes and claims have for a label."""
        return {obj.metadata.labels.get(key, "") for obj in (*self.nodes, *self.claims)} - {""}


class OfflineProvider:
    """What a provider tells `plan`, `explain`, `simulate`, `lint` and `snapshot`. A subclass overrides what it has."""

    label_prefixes: ClassVar[tuple[str, ...]] = ()
    """The provider's own labels. One that the catalogue lacks gives a warning, and excludes no type."""
    account_labels: ClassVar[Set[str]] = frozenset()
    """Labels that only an account's catalogue has."""
    family_labels: ClassVar[Set[str]] = frozenset()
    """Labels that name a family of types. `lint` reports a value that no type has."""
    hash_annotations: ClassVar[Set[str]] = frozenset()
    """Annotations in which the controller keeps a class's hash. Snapshots and edits keep them."""
    selector_fields: ClassVar[tuple[str, ...]] = ()
    """Lists in a class's spec whose effect only the cloud can tell. An edit to one gives `selector_advice`."""
    selector_advice: ClassVar[str] = ""
    public_label_prefixes: ClassVar[tuple[str, ...]] = ()
    """Labels that describe a machine and not its owner. An anonymous snapshot keeps their values."""
    public_status_fields: ClassVar[Set[str]] = frozenset()
    """The same for the attributes in a class's status."""
    id_labels: ClassVar[Set[str]] = frozenset()
    """Labels whose values are IDs that a class's status has too."""
    renamed: ClassVar[Mapping[str, str]] = {}
    """For `lint`: the kinds and fields of older releases, and what took the place of each."""
    value_hints: ClassVar[Mapping[str, str]] = {}
    """For `lint`: by the name of a class's field, how to write its value."""

    def catalogue(self, request: CatalogueRequest) -> ProviderCatalogue | None:
        """Returns the types at list prices, or None to leave the input to the bundled default."""
        return None

    def account_catalogue(self, request: CatalogueRequest) -> ProviderCatalogue | None:
        """Reads the types and prices of the user's account, for `--provider`. Raises InputError."""
        return None

    def class_hash(self, node_class: NodeClass) -> str:
        """Returns text that changes with each edit that drifts the class's nodes. May raise ValueError."""
        return ""

    def for_snapshot(self, node_class: NodeClass) -> NodeClass:
        """Returns what a snapshot keeps of a class. Its spec must hold no secret and no name."""
        refused = {"spec": PoolOrClassSpec(unsupported=node_class.unsupported)} if node_class.unsupported else {}
        status = ConditionedStatus(node_class.status.conditions)
        return replace(type(node_class)(node_class.metadata), status=status, **refused)

    def crd(self, kind: Kind[NodeClass]) -> Json:
        """Returns the definition of its class kind or its canary kind. Only a bundled provider is asked."""
        raise NotImplementedError

    def v1beta1_patch(self, spec: Json) -> Json:
        """Returns the patch that takes a class's spec from v1beta1 to v1. Only the default provider is asked."""
        return {}
