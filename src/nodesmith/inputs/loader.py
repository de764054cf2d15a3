"""The one pipeline from what was read to the objects of a cluster, for every command.

It converts old versions, finds the provider, picks and checks the objects, completes a partial dump, assumes what is
missing and chooses a catalogue. `inputs.model` then fills the planners' model, and `sim.setup` a simulated API server.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import msgspec

from nodesmith.api import kinds
from nodesmith.api.karpenter import NodeClaim, NodeClass, NodeClassRef, NodePool
from nodesmith.api.kinds import KNOWN, Kind
from nodesmith.api.meta import Object
from nodesmith.api.overlay import NodeOverlay, overlay_problems
from nodesmith.api.unstructured import mapping_at, without_nulls
from nodesmith.api.unsupported import read_object
from nodesmith.api.validation import pool_problems
from nodesmith.files.errors import InputError
from nodesmith.files.faults import ManifestError, fault, fault_from
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.admission import warn_of_missing_runtimes
from nodesmith.inputs.assumptions import assumed_objects, complete_dump
from nodesmith.inputs.autoscaling import warn_of_autoscalers
from nodesmith.inputs.catalogue import CatalogueChoice, InputCatalogue, catalogue_request, choose_catalogue
from nodesmith.inputs.items import InputObject, Warn, first_problem, pod_spec_path, ready_class
from nodesmith.inputs.old_versions import upgraded
from nodesmith.inputs.other_kinds import OtherKinds, group_of, is_modelled
from nodesmith.inputs.reading import RawInput
from nodesmith.inputs.workloads import is_shape_only
from nodesmith.providers import bundled
from nodesmith.providers.host import ProviderFactory
from nodesmith.providers.offline import OfflineProvider

_MODELLED = {kind.name: kind for kind in KNOWN if kind not in (kinds.EVENT, kinds.KWOK_NODE_CLASS)}
_ALSO_SERVED: dict[Kind[Object], str] = {kinds.HPA: "autoscaling/v1"}


class InitialObjects(NamedTuple):
    """The objects that a cluster starts with, and its catalogue."""

    items: list[InputObject]
    """The assumed objects come first."""
    assumed: list[InputObject]
    catalogue: InputCatalogue


class Loader:
    """Takes one input through the pipeline: `select`, and then `complete`."""

    def __init__(self, raw: RawInput, warn: Warn, later: Sequence[Manifest] = ()) -> None:
        """`later` are the manifests that a scenario will apply."""
        self._raw, self._warn = raw, warn
        self.omissions: list[str] = []
        """The warnings about objects that are left out, or read only in part."""
        self.not_of_a_replay: list[str] = []
        for omission in raw.omissions:
            self._omit(omission)
        current = upgraded(raw.manifests, warn)
        self.class_kind, self.provider = provider_of([*current, *later], warn)
        self._other_kinds = OtherKinds([*current, *later], raw.pods.values(), self.class_kind, self._omit)
        self.manifests = self._other_kinds.replaced(current)
        self.not_understood = self._other_kinds.not_understood

    def converted(self, manifests: Sequence[Manifest]) -> list[Manifest]:
        """Returns some of the later manifests, in the versions and kinds that are modelled."""
        return self._other_kinds.replaced(upgraded(manifests, self._warn))

    def warn_unless_replayed(self, warning: str) -> None:
        """Gives a warning that does not apply where a history says which pods there are."""
        self.not_of_a_replay.append(warning)
        self._warn(warning)

    def _omit(self, warning: str) -> None:
        self.omissions.append(warning)
        self._warn(warning)

    def select(
        self, manifests: Sequence[Manifest], reject: Callable[[ManifestError], None] | None = None
    ) -> list[InputObject]:
        """Returns the objects that bear on nodes. A malformed one is given to `reject`, or else raises InputError."""
        items = []
        for manifest in manifests:
            group = group_of(manifest)
            try:
                is_class = (group, manifest.kind) == (self.class_kind.group, self.class_kind.name)
                if kind := (self.class_kind if is_class else _kind_of(manifest)):
                    item = _item(manifest, kind)
                    _check(item, self._warn, strict=reject is None)
                    items.append(_served(item, self.class_kind, self._warn))
            except ManifestError as error:
                if reject is None:
                    raise
                reject(error)
        return items

    def complete(
        self,
        items: Sequence[InputObject],
        catalogue: CatalogueChoice,
        *,
        account: str | None = None,
        later: Sequence[InputObject] = (),
        other_nodes: Collection[str] = (),
        zones: Sequence[str] = (),
    ) -> InitialObjects:
        """Adds what the objects take for granted, and chooses their catalogue. Raises InputError.

        `account` names the provider whose account has the catalogue. `later` are the objects that a scenario will
        apply, `other_nodes` the nodes that exist without being among the items, and `zones` a scenario's zones.
        """
        items = complete_dump(items, other_nodes, self._warn)
        everything = [*items, *later]
        warn_of_missing_runtimes(everything, self._warn)
        warn_of_autoscalers(everything, self.warn_unless_replayed)
        assumed = assumed_objects(everything, self.class_kind, self._warn)
        request = catalogue_request([*assumed, *everything] if account else everything, zones, self._warn)
        if account:
            from nodesmith.providers.loading import load_factory

            offline = load_factory(account).offline
            if (catalogue := offline.account_catalogue(request) if offline else None) is None:
                raise InputError(f"--provider {account}: this provider cannot read an account's catalogue")
        # A provider's labels are in the group of its node class, as EKS Auto Mode's are in eks.amazonaws.com.
        groups = {ref.group for ref in _class_refs(self.manifests, kinds.NODE_POOL)}
        domains = groups - {kind.group for kind in bundled.CLASS_KINDS}
        chosen = choose_catalogue(everything, request, catalogue or self._raw.catalogue, self.provider, domains)
        return InitialObjects([*assumed, *items], assumed, chosen)

    def catalogue_for(
        self, items: Sequence[InputObject], given: CatalogueChoice, zones: Sequence[str]
    ) -> InputCatalogue:
        """Returns the catalogue that some of the completed objects would have alone. It repeats no warning."""
        request = catalogue_request(items, zones, lambda warning: None)
        return choose_catalogue(items, request, given or self._raw.catalogue, self.provider)


def provider_of(manifests: Sequence[Manifest], warn: Warn) -> tuple[Kind[NodeClass], OfflineProvider]:
    """Returns the one kind of node class that is served, and the offline part of its provider.

    Of the pools' kinds, it is the one with the most claims. Without an offline part, its spec is not read.
    """
    ref = _served_class(manifests)
    for factory in chain(bundled.FACTORIES.values(), _installed(warn)):
        for kind in (factory.class_kind, factory.canary_kind):
            if factory.offline and kind and kind.is_named_by(ref):
                return kind, factory.offline
    return Kind(f"{ref.group}/v1", ref.kind, f"{ref.kind.lower()}es", NodeClass), OfflineProvider()


def _installed(warn: Warn) -> Iterator[ProviderFactory]:
    from nodesmith.providers.loading import installed_factories  # slow, and a bundled provider's input needs none

    yield from installed_factories(warn)


def _served_class(manifests: Sequence[Manifest]) -> NodeClassRef:
    claims, pools = (
        Counter((ref.group, ref.kind) for ref in _class_refs(manifests, kind) if ref.group and ref.kind)
        for kind in (kinds.NODE_CLAIM, kinds.NODE_POOL)
    )
    if pools or claims:  # a stray claim of another provider's does not outvote the pools
        return NodeClassRef(*max(pools or claims, key=lambda ref: (claims[ref], pools[ref])))
    present = {(group_of(manifest), manifest.kind) for manifest in manifests}
    found = next((kind for kind in bundled.CLASS_KINDS if (kind.group, kind.name) in present), kinds.KWOK_NODE_CLASS)
    return NodeClassRef(found.group, found.name)


def _kind_of(manifest: Manifest) -> Kind[Object] | None:
    kind, version = _MODELLED.get(manifest.kind), manifest.body["apiVersion"]
    if not (kind and is_modelled(manifest)) or (kind.only and kind.only != f"{manifest.namespace}/{manifest.name}"):
        return None
    if version not in (kind.api_version, _ALSO_SERVED.get(kind)):
        raise fault(manifest, ["apiVersion"], f"{version} is not served; use {kind.api_version}")
    return kind


def _item(manifest: Manifest, kind: Kind[Object]) -> InputObject:
    body = without_nulls(manifest.body)
    if kind in _ALSO_SERVED:
        body = body | {"apiVersion": kind.api_version}
    try:
        view = read_object(kind.type, body)
        if kind is kinds.NODE_POOL and not view.metadata.uid:  # no API server would take a value of the wrong type
            msgspec.convert(body, kind.type)
    except msgspec.ValidationError as error:
        raise fault_from(manifest, str(error)) from None
    return InputObject(replace(manifest, body=body), kind, view)


def _class_refs(manifests: Sequence[Manifest], kind: Kind[NodePool | NodeClaim]) -> Iterator[NodeClassRef]:
    for manifest in manifests:
        if manifest.kind == kind.name and group_of(manifest) == kind.group:
            with suppress(msgspec.ValidationError):  # `select` says what is wrong with it
                yield read_object(kind.type, {"spec": without_nulls(manifest.body.get("spec") or {})}).class_ref


def _check(item: InputObject, warn: Warn, *, strict: bool) -> None:
    """Raises ManifestError for an invalid object. A pool or overlay with a UID passes, since a cluster did hold it."""
    view = item.view
    if found := first_problem(view):
        raise fault(item.manifest, *found)
    is_written = not (view.metadata.uid or is_shape_only(view)) and item.kind is not kinds.POD
    path = pod_spec_path(item.manifest.body) if is_written else None
    if path and not mapping_at(item.manifest.body, path).get("containers"):
        raise fault(item.manifest, (*path, "containers"), "it is required; if this is a patch, render it first")
    if isinstance(view, NodePool) and (problems := pool_problems(view)):
        if strict and not view.metadata.uid:
            raise fault_from(item.manifest, problems[0])
        warn(f"{fault_from(item.manifest, problems[0])}; it launches nothing")
    if isinstance(view, NodeOverlay) and not view.metadata.uid and (problems := overlay_problems(view)):
        raise fault_from(item.manifest, problems[0])


def _served(item: InputObject, class_kind: Kind[NodeClass], warn: Warn) -> InputObject:
    if item.kind is class_kind:
        if class_kind.type is NodeClass:
            warn(f"the spec of each {class_kind.name} is not read: it counts as Ready, with default disks and kubelets")
        return ready_class(item)
    if not isinstance(item.view, NodePool) or class_kind.is_named_by(ref := item.view.class_ref):
        return item
    if pool_problems(item.view):
        return item
    if item.view.metadata.uid:
        warn(f"NodePool {item.key} refers to a {ref.kind}, so it is another controller's: its nodes stay, unbilled")
        return item
    warn(f"NodePool {item.key} refers to a {ref.kind}, and is run as if it referred to a {class_kind.name}")
    served = {"group": class_kind.group, "kind": class_kind.name}
    switched = item.edited({"spec": {"template": {"spec": {"nodeClassRef": served}}}})
    return replace(switched, class_assumed=True)
