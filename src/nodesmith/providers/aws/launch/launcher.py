"""Launches at most one instance for a claim, whatever is lost or killed on the way.

The instance is tagged with the claim's UID, and is looked for before anything is launched. But EC2's listings lag, so
each request also carries a client token: the UID and a number. EC2 answers a repeated request with its first reply,
and refuses the token with any other request. The number rises only once its token is known to have launched nothing:
by a reply that says so, or by a listing taken after the lag has passed. A restart begins again at 0.
"""

import asyncio
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.aws.ec2 import CLAIM_TAG, CLASS_HASH, Ec2NodeClass
from nodesmith.api.core.quantity import PODS
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.api.meta import Json
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.classes.controller import NodeClassController
from nodesmith.providers.aws.client import RATE_LIMITED, AwsClient, AwsError, AwsThrottled, AwsUnanswered
from nodesmith.providers.aws.instances import (
    CLAIM_UID_TAG,
    CLASS_HASH_TAG,
    VISIBLE_WITHIN,
    Ec2Instance,
    InstanceInventory,
)
from nodesmith.providers.aws.launch import fleet
from nodesmith.providers.aws.launch.fleet import FleetError, FleetOverride, FleetRequest, TypeOffering, choose
from nodesmith.providers.aws.launch.free_counts import FreeCounts, SubnetChooser
from nodesmith.providers.aws.launch.templates import LaunchTemplates
from nodesmith.providers.host import Host
from nodesmith.providers.port import InsufficientCapacity, ProviderError, Throttled

_TOKEN_USED = "IdempotentParameterMismatch"
_TEMPLATE_MISSING = ("InvalidLaunchTemplateName.NotFound", "InvalidLaunchTemplateId.NotFound")


@dataclass
class _Progress:
    number: int = 0
    unanswered: FleetRequest | None = None  # it is sent again as it was
    uncertain_until: datetime | None = None
    cleared: bool = False
    """Whether a listing after the lag has shown that no earlier request launched anything, whatever its token."""
    instance: Ec2Instance | None = None


class _Retryable(ProviderError):
    """A failure whose cause has been dealt with."""


@dataclass
class InstanceLauncher:
    """Sends a claim's fleet requests, and remembers enough of them never to launch twice."""

    _aws: AwsClient
    _host: Host
    _inventory: InstanceInventory
    _classes: NodeClassController
    _templates: LaunchTemplates
    _subnets: SubnetChooser
    _reservation_slots: FreeCounts

    def __post_init__(self) -> None:
        self._progress: dict[str, _Progress] = {}
        self._failures = self._host.metrics.counter(
            "karpenter_cloudprovider_instance_launch_failures_total",
            "Errors that CreateFleet gave, by zone.",
            ["zone", "zone_id", "capacity_type", "reason"],
        )
        self._host.store.subscribe(NODE_CLAIM, self._forget)

    async def existing(self, claim: NodeClaim) -> Ec2Instance | None:
        """The claim's instance, if it has one. It must be asked before each `launch`."""
        progress, began = self._progress.setdefault(claim.metadata.uid, _Progress()), self._host.clock.now()
        progress.instance = progress.instance or await self._inventory.launched_for(claim.metadata.uid)
        if progress.instance is None and progress.uncertain_until:
            if began < progress.uncertain_until:
                raise ProviderError("an earlier attempt may have launched an instance that EC2 does not show yet")
            progress.number, progress.uncertain_until, progress.cleared = progress.number + 1, None, True
        return progress.instance

    async def launch(
        self, claim: NodeClaim, node_class: Ec2NodeClass, types: Sequence[InstanceType], avoid: Set[OfferingKey]
    ) -> tuple[Ec2Instance, list[OfferingKey]]:
        """Launches an instance, and returns it with the offerings that were refused on the way."""
        try:
            return await self._attempt(claim, node_class, types, avoid)
        except _Retryable:
            return await self._attempt(claim, node_class, types, avoid)

    async def _attempt(
        self, claim: NodeClaim, node_class: Ec2NodeClass, types: Sequence[InstanceType], avoid: Set[OfferingKey]
    ) -> tuple[Ec2Instance, list[OfferingKey]]:
        progress = self._progress.setdefault(claim.metadata.uid, _Progress())
        request = progress.unanswered
        subnets = self._subnets.most_free(node_class.status.subnets)
        options = [o.option for o in request.overrides] if request else choose(claim, types, avoid, subnets.keys())
        # Nothing is awaited between choosing and holding, so claims launched together see each other's share.
        used = {subnets[option.offering.zone] for option in options if option.offering.zone in subnets}
        pods = min(option.type.capacity[PODS] for option in options)
        with (
            self._subnets.addresses.holding(used, pods),
            self._reservation_slots.holding({o.reservation_id for o in options} - {""}, 1),
        ):
            request = request or await self._request(claim, node_class, options, subnets)
            reply = await self._send(request, claim, progress)
        errors = list(request.errors(reply))
        refused = self._learn(request, errors, types)
        if launched := request.launched(reply):
            progress.instance = self._record(request, *launched)
            return progress.instance, refused
        if errors:
            progress.number += 1
        else:  # perhaps the answer to a repeat, with the instance left out
            progress.uncertain_until = self._host.clock.now() + VISIBLE_WITHIN
        raise self._failure(request, errors, refused)

    async def _request(
        self, claim: NodeClaim, node_class: Ec2NodeClass, options: Sequence[TypeOffering], subnets: Mapping[str, str]
    ) -> FleetRequest:
        """Builds the request, and creates the launch templates that it names. `subnets` are IDs by zone."""
        tags = self._templates.ownership.tags(node_class, claim.pool_name)
        variants = [fleet.template_variant(claim, node_class, option, tags) for option in options]
        distinct = list(dict.fromkeys(variants))[: fleet.MOST_TEMPLATES]
        data = [self._classes.template_data(node_class, claim, variant) for variant in distinct]
        names = dict(zip(distinct, await asyncio.gather(*(self._templates.ensure(d, tags) for d in data)), strict=True))
        overrides = [
            FleetOverride(option, subnets[option.offering.zone], variant.image_id, names[variant])
            for option, variant in zip(options, variants, strict=True)
            if variant in names
        ]
        # These are not on the templates, which claims share.
        own = {CLAIM_TAG: claim.name, CLAIM_UID_TAG: claim.metadata.uid}
        if class_hash := self._classes.claim_annotations(node_class).get(CLASS_HASH):
            own[CLASS_HASH_TAG] = class_hash
        return FleetRequest(node_class, overrides, tags | own)

    async def _send(self, request: FleetRequest, claim: NodeClaim, progress: _Progress) -> Json:
        params = request.params(claim, progress.number)
        earlier, progress.unanswered = progress.unanswered, request
        try:
            reply = await self._aws.call("ec2", "create_fleet", **params)
        except AwsUnanswered:
            raise
        except AwsThrottled:
            # The class may be edited during the wait. If an earlier try got through, EC2 refuses the token.
            progress.unanswered, progress.cleared = earlier, False
            raise
        except AwsError as error:
            progress.unanswered = None
            self._count(FleetError(error.code, "", request.overrides))
            if error.code == _TOKEN_USED and progress.cleared:  # a throttled launch can have used many before a restart
                progress.number += 1
                return await self._send(request, claim, progress)
            progress.cleared = False  # a try before the refused one may have got through
            if error.code == _TOKEN_USED:
                progress.uncertain_until = self._host.clock.now() + VISIBLE_WITHIN
            if error.code.startswith(_TEMPLATE_MISSING):
                self._templates.recheck(override.template for override in request.overrides)
                raise _Retryable(str(error)) from error
            raise
        progress.unanswered = None
        return reply

    def _learn(
        self, request: FleetRequest, errors: Sequence[FleetError], types: Sequence[InstanceType]
    ) -> list[OfferingKey]:
        refused, full_zones = list[OfferingKey](), set[str]()
        for error in errors:
            self._count(error)
            code, message, overrides = error
            options = [override.option for override in overrides]
            if code == fleet.SUBNET_FULL:
                for override in overrides:
                    self._subnets.mark_full(override.subnet_id)
                with_room = self._subnets.most_free(request.node_class.status.subnets)
                refused += (option.in_subnets for option in options if option.offering.zone not in with_room)
            elif code == fleet.RESERVATION_FULL:
                self._reservation_slots.exhaust(request.reservation_id)
            elif code == fleet.SPOT_FORBIDDEN:
                refused += (t.key(o) for t in types for o in t.offerings if o.capacity_type == keys.SPOT)
            elif code.startswith(_TEMPLATE_MISSING):
                self._templates.recheck(override.template for override in overrides)
            elif fleet.SPREAD_GROUP_FULL in message:
                full_zones.update(option.offering.zone for option in options)
            elif code in fleet.SHORTAGES - fleet.FOR_EVERY_CLASS:
                refused += (option.shortage for option in options)
            refused += (option.key for option in options if code in fleet.FOR_EVERY_CLASS)
        if full_zones:
            refused += (TypeOffering(t, o).shortage for t in types for o in t.offerings if o.zone in full_zones)
        return list(dict.fromkeys(refused))

    def _failure(
        self, request: FleetRequest, errors: Sequence[FleetError], refused: Sequence[OfferingKey]
    ) -> ProviderError:
        said = {error.code: error.message for error in errors}
        message = "; ".join(f"{code}: {text}" for code, text in said.items()) or "EC2 gave no instance and no error"
        with_room = self._subnets.most_free(request.node_class.status.subnets)
        full = (override.option for e in errors if e.code == fleet.SUBNET_FULL for override in e.overrides)
        elsewhere = any(option.offering.zone in with_room for option in full)
        if said and said.keys() <= fleet.SHORTAGES and not elsewhere:
            return InsufficientCapacity(message, refused)
        self._host.controllers.unavailable(refused)
        if RATE_LIMITED in said:  # instances have a rate limit of their own, beside that of calls
            return Throttled(message)
        mended = elsewhere or any(code.startswith(_TEMPLATE_MISSING) for code in said)
        return _Retryable(message) if mended else ProviderError(message)

    def _record(self, request: FleetRequest, id_: str, override: FleetOverride) -> Ec2Instance:
        now, (option, subnet_id, image_id, _) = self._host.clock.now(), override
        self._subnets.addresses.spend(subnet_id, option.type.capacity[PODS])
        if request.reservation_id:
            self._reservation_slots.spend(request.reservation_id, 1)
        groups = frozenset(group.id for group in request.node_class.status.security_groups)
        instance = Ec2Instance(id_, "pending", now, now, image_id, subnet_id, groups, request.tags, option.labels)
        self._inventory.known[id_] = instance
        return instance

    def _count(self, error: FleetError) -> None:
        options = (override.option for override in error.overrides)
        for where in {(o.offering.zone, o.label(labels.ZONE_ID), o.offering.capacity_type) for o in options}:
            self._failures.labels(*where, error.code).inc()

    def _forget(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old and (new is None or new.status.provider_id):
            self._progress.pop(old.metadata.uid, None)
