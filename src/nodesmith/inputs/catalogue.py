"""Choosing the catalogue that suits an input."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from nodesmith.api import keys, kinds
from nodesmith.api.aws.ec2 import CLASS_KEY, EC2_NODE_CLASS, Ec2NodeClass, Ec2NodeClassSpec
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.karpenter import NodePool
from nodesmith.cluster.catalogue import InstanceType, canonical
from nodesmith.files.faults import fault_from
from nodesmith.inputs.assumptions import pod_specs
from nodesmith.inputs.items import InputObject, Warn, of_kind, some
from nodesmith.inputs.unlisted import with_unlisted
from nodesmith.providers.aws.catalogue import offline as ec2
from nodesmith.providers.aws.catalogue.offerings import asks_for_tenancy
from nodesmith.providers.aws.labels import TENANCY
from nodesmith.providers.kwok import catalogue as kwok

_AWS_ZONE = re.compile(r"([a-z]{2}(?:-[a-z]+)+-[0-9]+)[a-z]")
_PROVIDERS_LABELS = (
    f"{EC2_NODE_CLASS.group}/",
    kwok.LABEL_PREFIX,
    "topology.k8s.aws/",
    "eks.amazonaws.com/instance-",
)


@dataclass(frozen=True)
class InputCatalogue:
    types: Sequence[InstanceType]
    source: str
    """Where the prices come from, in words."""
    by_class: dict[str, Sequence[InstanceType]] = field(default_factory=dict)
    unsold: tuple[str, ...] = ()
    """The provider's labels that the input asks about and that the catalogue lacks."""
    built_in: bool = False
    original: "InputCatalogue | None" = None
    """As it was before the types of the input's own nodes were added."""

    def of_class(self, name: str) -> Sequence[InstanceType]:
        return self.by_class.get(name, self.types)


def choose_stock(
    items: Sequence[InputObject], zones: Sequence[str], given: InputCatalogue | str | Path | None, warn: Warn
) -> InputCatalogue:
    """`zones` are those of the nodes that a scenario lays out. `given` is a catalogue, or the path of one."""
    if isinstance(given, InputCatalogue):
        stock = given
    elif given:
        stock = InputCatalogue(kwok.read_catalogue(given), f"the prices in {Path(given).name}")
    elif _meant_for_kwok(items):
        stock = InputCatalogue(
            kwok.builtin_types(), "the made-up prices of kwok's instance types, which the input names", built_in=True
        )
    else:
        stock = bundled_ec2(items, zones, warn)
    if unsold := unsold_labels(stock, _wishes(items)):
        warn(f"the catalogue lacks these labels, so they narrow no choice of instance type: {some(unsold)}")
    for _, overlay in of_kind(items, kinds.NODE_OVERLAY):
        if lacking := some(unsold_labels(stock, overlay.spec.requirements)):
            warn(f"NodeOverlay {overlay.name} asks about labels that no type in the catalogue has: {lacking}")
    holders: dict[str | None, list[InputObject]] = {}
    for item, name in _by_class(items):
        holders.setdefault(name if name in stock.by_class else None, []).append(item)
    by_class = {name: with_unlisted(types, holders.get(name, ()), warn) for name, types in stock.by_class.items()}
    return InputCatalogue(
        with_unlisted(stock.types, holders.get(None, ()), warn), stock.source, by_class, unsold, stock.built_in, stock
    )


def unsold_labels(stock: InputCatalogue, requirements: Iterable[Requirement]) -> tuple[str, ...]:
    asked = {r.key for r in requirements if r.key.startswith(_PROVIDERS_LABELS)} - {CLASS_KEY}
    for types in (stock.types, *stock.by_class.values()) if asked else ():
        asked.difference_update(*(t.labels for t in types), *(o.labels for t in types for o in t.offerings))
        asked.difference_update(*{t.own_labels for t in types})
    return tuple(sorted(asked))


def _by_class(items: Sequence[InputObject]) -> Iterator[tuple[InputObject, str | None]]:
    """Nodes and claims, each with the name of its node class."""
    of_pool = {pool.name: pool.class_ref.name for _, pool in of_kind(items, kinds.NODE_POOL)}
    claims = list(of_kind(items, kinds.NODE_CLAIM))
    of_id = {claim.status.provider_id: claim.class_ref.name for _, claim in claims}
    for item, node in of_kind(items, kinds.NODE):
        yield item, of_id.get(node.spec.provider_id, of_pool.get(node.metadata.labels.get(keys.NODE_POOL, "")))
    yield from ((item, claim.class_ref.name) for item, claim in claims)


def _wishes(items: Sequence[InputObject]) -> Iterator[Requirement]:
    """What pools, pods and volumes ask of nodes' labels."""
    for _, pool in of_kind(items, kinds.NODE_POOL):
        yield from canonical(pool.spec.template.spec.requirements)
    selectors = [volume.spec.node_affinity.required for _, volume in of_kind(items, kinds.VOLUME)]
    stored = (stored.template.spec for _, stored in of_kind(items, kinds.POD_TEMPLATE))
    for spec in (*(spec for _, spec in pod_specs(items)), *stored):
        yield from canonical(Requirement(key, "In", (value,)) for key, value in spec.node_selector.items())
        selectors.append(spec.affinity.node_affinity.required)
    for selector in filter(None, selectors):
        yield from canonical(r for term in selector.node_selector_terms for r in term.match_expressions)


def _on_nodes(items: Sequence[InputObject], key: str) -> set[str]:
    return {i.view.metadata.labels.get(key, "") for i in items if i.kind in (kinds.NODE, kinds.NODE_CLAIM)} - {""}


def _meant_for_kwok(items: Sequence[InputObject]) -> bool:
    pools = [item for item in items if item.kind is kinds.NODE_POOL]
    named = _on_nodes(items, keys.INSTANCE_TYPE) | {value for r in _wishes(pools) for value in r.values}
    kwoks = {name for type_ in kwok.builtin_types() for name in (type_.name, *(o.zone for o in type_.offerings))}
    return bool(named & kwoks) or any(r.key.startswith(kwok.LABEL_PREFIX) for r in _wishes(pools))


def bundled_ec2(items: Sequence[InputObject], laid_out: Sequence[str], warn: Warn) -> InputCatalogue:
    zones = _zones(items, laid_out)
    if not all(zone.startswith(ec2.PRICED_REGION) for zone in zones):
        warn(f"the zones are taken from the input ({some(zones)}), but the prices are those of {ec2.PRICED_REGION}")
    source = (
        f"EC2 list prices in {ec2.PRICED_REGION} on {ec2.price_date()}, with spot assumed {ec2.SPOT_DISCOUNT:.0%} off"
    )
    by_class = dict(_sized_for_classes(items, zones, warn))
    pools = (pool for _, pool in of_kind(items, kinds.NODE_POOL) if pool.class_ref.name not in by_class)
    if classes := [pool.class_ref.name for pool in pools if _windows_only(pool)]:
        by_class |= dict.fromkeys(classes, ec2.ec2_types(zones, "windows"))
    if any(type_.labels.get(keys.OS) == "windows" for types in by_class.values() for type_ in types[:1]):
        warn("Windows nodes are priced as Linux nodes, without the licence")
    return InputCatalogue(_ec2_types(tuple(zones)), source, by_class, built_in=True)


@lru_cache(maxsize=4)
def _ec2_types(zones: tuple[str, ...]) -> Sequence[InstanceType]:
    return ec2.ec2_types(zones)


def _sized_for_classes(
    items: Sequence[InputObject], zones: Sequence[str], warn: Warn
) -> Iterator[tuple[str, Sequence[InstanceType]]]:
    dedicated = asks_for_dedicated(items)
    for item in items:
        if isinstance(node_class := item.view, Ec2NodeClass) and (dedicated or node_class.spec != Ec2NodeClassSpec()):
            try:
                yield node_class.name, ec2.class_types(node_class, zones, dedicated)
            except ValueError as error:
                warn(f"{fault_from(item.manifest, str(error))}; its nodes get default disks and kubelets")


def asks_for_dedicated(items: Sequence[InputObject]) -> bool:
    by_label = any(asks_for_tenancy(pool) for _, pool in of_kind(items, kinds.NODE_POOL))
    return by_label or any(r.key == TENANCY for r in _wishes(items))


def _windows_only(pool: NodePool) -> bool:
    on_os = [r for r in canonical(pool.spec.template.spec.requirements) if r.key == keys.OS]
    return all(r.admits("windows") for r in on_os) and not all(r.admits("linux") for r in on_os)


def _zones(items: Sequence[InputObject], laid_out: Sequence[str]) -> list[str]:
    """A dump's zones are the cluster's. Manifests only hint at a region, which is then given three."""
    pools = [item for item in items if item.kind is kinds.NODE_POOL]
    existing = _on_nodes(items, keys.ZONE)
    chosen = {*laid_out, *(z for r in _wishes(pools) if r.key == keys.ZONE and r.operator == "In" for z in r.values)}
    if existing:
        return sorted(existing | chosen)
    wished = {z for r in _wishes(items) if r.key.endswith("/zone") and r.operator == "In" for z in r.values}
    regions = sorted(found[1] for zone in chosen or wished if (found := _AWS_ZONE.fullmatch(zone)))
    if not regions:
        return sorted(chosen or ec2.DEFAULT_ZONES)
    nearby = {zone for zone in wished if zone.startswith(regions[0]) and _AWS_ZONE.fullmatch(zone)}
    return sorted(chosen | nearby | {regions[0] + letter for letter in "abc"})
