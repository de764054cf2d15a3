"""Choosing the catalogue that suits an input, and adding the types that its nodes run on."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec import structs

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.quantity import CPU, MEMORY, Resources, parse_resources
from nodesmith.api.core.selectors import Requirement, equalities
from nodesmith.api.karpenter import NodeClaim, NodeClass, NodePool
from nodesmith.api.kinds import Kind, T
from nodesmith.api.reasons import some
from nodesmith.api.unstructured import over_the_wire
from nodesmith.cluster.catalogue import InstanceSurcharges, InstanceType, Offering, OfferingKey, canonical
from nodesmith.files.errors import InputError
from nodesmith.files.faults import fault_from
from nodesmith.inputs.assumptions import pod_specs
from nodesmith.inputs.items import InputObject, Warn, of_kind
from nodesmith.providers import bundled
from nodesmith.providers.kwok.catalogue import read_catalogue
from nodesmith.providers.offline import CatalogueRequest, OfflineProvider, ProviderCatalogue


@dataclass(frozen=True)
class InputCatalogue(ProviderCatalogue):
    """A provider's catalogue, with the types of the input's own nodes added."""

    missing_labels: tuple[str, ...] = ()
    """The providers' labels that the input asks about and that the catalogue lacks."""
    built_in: bool = False
    """Whether every installation has it, so that a snapshot need not."""
    original: ProviderCatalogue | None = None
    """The catalogue as the provider gave it."""


CatalogueChoice = ProviderCatalogue | str | Path | None
"""A catalogue, the path of one, or None for the one that suits the input."""


def catalogue_request(items: Sequence[InputObject], zones: Sequence[str], warn: Warn) -> CatalogueRequest:
    def views(kind: Kind[T]) -> list[T]:
        return [view for _, view in of_kind(items, kind)]

    def locate(node_class: NodeClass, complaint: str) -> str:
        return str(fault_from(next(item.manifest for item in items if item.view is node_class), complaint))

    classes = [item.view for item in items if isinstance(item.view, NodeClass)]
    pools, nodes, claims = views(kinds.NODE_POOL), views(kinds.NODE), views(kinds.NODE_CLAIM)
    return CatalogueRequest(classes, pools, nodes, claims, list(_requirements(items)), zones, warn, locate)


def choose_catalogue(
    items: Sequence[InputObject],
    request: CatalogueRequest,
    given: CatalogueChoice,
    provider: OfflineProvider,
    domains: Iterable[str] = (),
) -> InputCatalogue:
    """Returns the given catalogue, or else that of the input's provider, or else a bundled one. Raises InputError.

    `domains` are those of the labels of providers that are not installed.
    """
    warn, built_in = request.warn, False
    if isinstance(given, ProviderCatalogue):
        found = given
    elif given:
        found = ProviderCatalogue(read_catalogue(given), f"the prices in {Path(given).name}")
    else:
        default_last = sorted(with_bundled(provider), key=lambda other: other is bundled.OFFLINE[bundled.DEFAULT])
        found, author = next((answer, other) for other in default_last if (answer := other.catalogue(request)))
        built_in = author in bundled.OFFLINE.values()
    if not found.types:
        raise InputError(f"{found.source}: the catalogue has no instance types")
    if missing := missing_labels(found, request.requirements, provider, domains):
        warn(f"the catalogue lacks these labels, so they narrow no choice of instance type: {some(missing)}")
    for _, overlay in of_kind(items, kinds.NODE_OVERLAY):
        if lacking := some(missing_labels(found, overlay.spec.requirements, provider)):
            warn(f"NodeOverlay {overlay.name} asks about labels that no type in the catalogue has: {lacking}")
    machines: dict[str | None, list[InputObject]] = {}
    for item, name in _by_class(items):
        machines.setdefault(name if name in found.by_class else None, []).append(item)
    by_class = {name: with_unlisted(types, machines.get(name, ()), warn) for name, types in found.by_class.items()}
    types = with_unlisted(found.types, machines.get(None, ()), warn)
    return InputCatalogue(types, found.source, by_class, missing, built_in, found)


def with_bundled(provider: OfflineProvider) -> list[OfflineProvider]:
    """Returns the input's provider and the bundled ones, whose labels any input may use."""
    return list(dict.fromkeys((provider, *bundled.OFFLINE.values())))


def missing_labels(
    catalogue: ProviderCatalogue,
    requirements: Iterable[Requirement],
    provider: OfflineProvider,
    domains: Iterable[str] = (),
) -> tuple[str, ...]:
    """Returns the providers' labels that are asked about, and that no type in the catalogue has."""
    prefixes = tuple(prefix for other in with_bundled(provider) for prefix in other.label_prefixes)
    prefixes += tuple(f"{domain}/" for domain in domains)
    asked = {r.key for r in requirements if r.key.startswith(prefixes) and not r.key.endswith("nodeclass")}
    for types in (catalogue.types, *catalogue.by_class.values()) if asked else ():
        asked.difference_update(*(t.labels for t in types), *(o.labels for t in types for o in t.offerings))
        asked.difference_update(*{t.own_labels for t in types})
    return tuple(sorted(asked))


def open_to(pool: NodePool, labels: Sequence[str]) -> NodePool:
    """Lets the pool offer labels that the real provider would set, so that no pod is refused for their absence."""
    template = pool.spec.template
    named = {requirement.key for requirement in template.spec.requirements}
    if not (added := [Requirement(key, "NotIn", ("unknown",)) for key in labels if key not in named]):
        return pool
    spec = structs.replace(template.spec, requirements=(*template.spec.requirements, *added))
    return structs.replace(pool, spec=structs.replace(pool.spec, template=structs.replace(template, spec=spec)))


def with_open_pools(items: Iterable[InputObject], labels: Sequence[str]) -> Iterator[InputObject]:
    for item in items:
        if isinstance(item.view, NodePool) and (opened := open_to(item.view, labels)) is not item.view:
            requirements = over_the_wire({"requirements": opened.spec.template.spec.requirements})
            yield item.edited({"spec": {"template": {"spec": requirements}}})
        else:
            yield item


def _by_class(items: Sequence[InputObject]) -> Iterator[tuple[InputObject, str | None]]:
    """Yields nodes and claims, each with the name of its node class."""
    of_pool = {pool.name: pool.class_ref.name for _, pool in of_kind(items, kinds.NODE_POOL)}
    claims = list(of_kind(items, kinds.NODE_CLAIM))
    of_id = {claim.status.provider_id: claim.class_ref.name for _, claim in claims}
    for item, node in of_kind(items, kinds.NODE):
        yield item, of_id.get(node.spec.provider_id, of_pool.get(node.metadata.labels.get(keys.NODE_POOL, "")))
    yield from ((item, claim.class_ref.name) for item, claim in claims)


def _requirements(items: Sequence[InputObject]) -> Iterator[Requirement]:
    """Yields what pools, pods and volumes ask of nodes' labels."""
    for _, pool in of_kind(items, kinds.NODE_POOL):
        yield from canonical(pool.spec.template.spec.requirements)
    for _, runtime in of_kind(items, kinds.RUNTIME_CLASS):
        yield from canonical(equalities(runtime.scheduling.node_selector))
    selectors = [volume.spec.node_affinity.required for _, volume in of_kind(items, kinds.VOLUME)]
    stored = (stored.template.spec for _, stored in of_kind(items, kinds.POD_TEMPLATE))
    for spec in (*(spec for _, spec in pod_specs(items)), *stored):
        yield from canonical(Requirement(key, "In", (value,)) for key, value in spec.node_selector.items())
        selectors.append(spec.affinity.node_affinity.required)
    for selector in filter(None, selectors):
        yield from canonical(r for term in selector.node_selector_terms for r in term.match_expressions)


_SIZES_PER_E = 4  # sizes within about an eighth of each other count as alike


def with_unlisted(types: Sequence[InstanceType], items: Sequence[InputObject], warn: Warn) -> Sequence[InstanceType]:
    """Adds the offerings that nodes run on and the types lack, at an estimated price and not for sale.

    Left out, such a node would be free and would count as drifted.
    """
    listed = {type_.key(offering) for type_ in types for offering in type_.offerings}
    known_labels = {key for type_ in types for key in type_.labels}
    by_name = {type_.name: type_ for type_ in types}
    prices: dict[tuple[str, str], float] = {}
    nodes = [node for _, node in of_kind(items, kinds.NODE) if keys.NODE_POOL in node.metadata.labels]
    launched = [claim for _, claim in of_kind(items, kinds.NODE_CLAIM) if claim.status.provider_id]
    machines: list[Node | NodeClaim] = [*nodes, *launched]
    for machine in machines:
        labels = machine.metadata.labels
        key = OfferingKey(*(labels.get(label, "") for label in (keys.INSTANCE_TYPE, keys.ZONE, keys.CAPACITY_TYPE)))
        if key in listed:
            continue
        listed.add(key)
        capacity = parse_resources(machine.status.capacity or machine.status.allocatable)
        if (sort := (key.instance_type, key.capacity_type)) not in prices:
            prices[sort], model = _estimate(key, capacity, types)
            warn(
                f"{machine.name} ({', '.join(filter(None, key)) or 'unlabelled'}) is not in the catalogue,"
                f" so it is priced like {model}, at ${prices[sort]:.4f} an hour"
            )
        facts = {name: value for name, value in labels.items() if name in known_labels}
        allocatable = parse_resources(machine.status.allocatable) or capacity
        type_ = by_name.get(key.instance_type) or InstanceType(key.instance_type, facts, capacity, allocatable, ())
        extras = next((offering.extras for other in types for offering in other.offerings), InstanceSurcharges())
        offering = Offering(key.zone, key.capacity_type, prices[sort], available=False, extras=extras)
        by_name[type_.name] = replace(type_, offerings=(*type_.offerings, offering))
    return tuple(by_name.values())


def _estimate(key: OfferingKey, size: Resources, types: Sequence[InstanceType]) -> tuple[float, str]:
    """Returns the price and name of the same type elsewhere, or else of the middle one of those nearest in size."""

    def distance(type_: InstanceType) -> tuple[bool, bool, int]:
        ratios = (max(size.get(name, 0), 1) / type_.capacity[name] for name in (CPU, MEMORY))
        apart = round(_SIZES_PER_E * sum(abs(math.log(ratio)) for ratio in ratios))
        return type_.name != key.instance_type, _devices(type_.capacity) != _devices(size), apart

    def price(type_: InstanceType) -> float:
        alike = [offering.price for offering in type_.offerings if offering.capacity_type == key.capacity_type]
        return min(alike, default=max(offering.price for offering in type_.offerings))

    least = min(map(distance, types))
    nearest = sorted((price(type_), type_.name) for type_ in types if distance(type_) == least)
    return nearest[len(nearest) // 2]


def _devices(size: Resources) -> Resources:
    return {name: amount for name, amount in size.items() if amount and name.endswith(("/gpu", "/gaudi", "/neuron"))}
