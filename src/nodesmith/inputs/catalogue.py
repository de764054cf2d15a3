"""Choosing the catalogue that suits an input."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nodesmith.api import keys, kinds
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import Kind, T
from nodesmith.api.reasons import some
from nodesmith.cluster.catalogue import canonical
from nodesmith.files.errors import InputError
from nodesmith.files.faults import fault_from
from nodesmith.inputs.assumptions import pod_specs
from nodesmith.inputs.items import InputObject, Warn, of_kind
from nodesmith.inputs.unlisted import with_unlisted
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
    items: Sequence[InputObject], request: CatalogueRequest, given: CatalogueChoice, provider: OfflineProvider
) -> InputCatalogue:
    """Returns the given catalogue, or else that of the input's provider, or else a bundled one. Raises InputError."""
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
    if missing := missing_labels(found, request.requirements, provider):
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
    catalogue: ProviderCatalogue, requirements: Iterable[Requirement], provider: OfflineProvider
) -> tuple[str, ...]:
    """Returns the providers' labels that are asked about, and that no type in the catalogue has."""
    prefixes = tuple(prefix for other in with_bundled(provider) for prefix in other.label_prefixes)
    asked = {r.key for r in requirements if r.key.startswith(prefixes) and not r.key.endswith("nodeclass")}
    for types in (catalogue.types, *catalogue.by_class.values()) if asked else ():
        asked.difference_update(*(t.labels for t in types), *(o.labels for t in types for o in t.offerings))
        asked.difference_update(*{t.own_labels for t in types})
    return tuple(sorted(asked))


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
    selectors = [volume.spec.node_affinity.required for _, volume in of_kind(items, kinds.VOLUME)]
    stored = (stored.template.spec for _, stored in of_kind(items, kinds.POD_TEMPLATE))
    for spec in (*(spec for _, spec in pod_specs(items)), *stored):
        yield from canonical(Requirement(key, "In", (value,)) for key, value in spec.node_selector.items())
        selectors.append(spec.affinity.node_affinity.required)
    for selector in filter(None, selectors):
        yield from canonical(r for term in selector.node_selector_terms for r in term.match_expressions)
