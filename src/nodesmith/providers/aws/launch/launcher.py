"""Launches at most one instance for a claim, whatever is lost or killed on the way.

The instance is tagged with the claim's UID, and is looked for before anything is launched. But EC2's listings lag, so
each request also carries a client token: the UID and a number. EC2 answers a repeated request with its first reply,
and refuses the token with any other request. The number rises only once its token is known to have launched nothing:
by a reply that says so, or by a listing taken after the lag has passed. A restart begins again at 0.
"""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.api.core.quantity import PODS
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.api.meta import Json
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.client.calls import Aws
from nodesmith.providers.aws.client.errors import RATE_LIMITED, AwsError, AwsThrottled, AwsUnanswered
from nodesmith.providers.aws.instances.inventory import VISIBLE_WITHIN, Inventory
from nodesmith.providers.aws.instances.machine import Machine
from nodesmith.providers.aws.launch import fleet
from nodesmith.providers.aws.launch.choice import Option, choose
from nodesmith.providers.aws.launch.fleet import Line, Order, Refusal
from nodesmith.providers.aws.launch.ordering import Ordering
from nodesmith.providers.aws.launch.subnets import Subnets
from nodesmith.providers.aws.launch.tally import Tally
from nodesmith.providers.aws.launch.templates import Templates
from nodesmith.providers.host import Host
from nodesmith.providers.port import InsufficientCapacity, ProviderError, Throttled

_TOKEN_USED = "IdempotentParameterMismatch"
_TEMPLATE_MISSING = ("InvalidLaunchTemplateName.NotFound", "InvalidLaunchTemplateId.NotFound")


@dataclass
class _Progress:
    number: int = 0
    unanswered: Order | None = None
    """It is sent again as it was."""
    in_doubt_until: datetime | None = None
    cleared: bool = False
    """Whether a listing after the lag has shown that no earlier request launched anything, whatever its token."""
    machine: Machine | None = None


class _WorthRepeating(ProviderError):
    """The cause has been dealt with."""


@dataclass(frozen=True)
class Parts:
    aws: Aws
    host: Host
    inventory: Inventory
    ordering: Ordering
    templates: Templates
    subnets: Subnets
    places: Tally


class Launcher:
    def __init__(self, parts: Parts) -> None:
        self._parts, self._host = parts, parts.host
        self._progress: dict[str, _Progress] = {}
        self._failures = parts.host.metrics.counter(
            "karpenter_cloudprovider_instance_launch_failures_total",
            "Errors that CreateFleet gave, by zone.",
            ["zone", "zone_id", "capacity_type", "reason"],
        )
        parts.host.store.subscribe(NODE_CLAIM, self._forget)

    async def earlier(self, claim: NodeClaim) -> Machine | None:
        """The claim's instance, if it has one. It must be asked before each `launch`."""
        progress, began = self._progress.setdefault(claim.metadata.uid, _Progress()), self._host.clock.now()
        progress.machine = progress.machine or await self._parts.inventory.launched_for(claim.metadata.uid)
        if progress.machine is None and progress.in_doubt_until:
            if began < progress.in_doubt_until:
                raise ProviderError("an earlier attempt may have launched an instance that EC2 does not show yet")
            progress.number, progress.in_doubt_until, progress.cleared = progress.number + 1, None, True
        return progress.machine

    async def launch(
        self, claim: NodeClaim, node_class: Ec2NodeClass, types: Sequence[InstanceType], avoid: Set[OfferingKey]
    ) -> tuple[Machine, list[OfferingKey]]:
        """Also returns the offerings that were refused on the way."""
        try:
            return await self._attempt(claim, node_class, types, avoid)
        except _WorthRepeating:
            return await self._attempt(claim, node_class, types, avoid)

    async def _attempt(
        self, claim: NodeClaim, node_class: Ec2NodeClass, types: Sequence[InstanceType], avoid: Set[OfferingKey]
    ) -> tuple[Machine, list[OfferingKey]]:
        parts, progress = self._parts, self._progress.setdefault(claim.metadata.uid, _Progress())
        order = progress.unanswered
        subnets = parts.subnets.roomiest(node_class.status.subnets)
        options = [line.option for line in order.lines] if order else choose(claim, types, avoid, subnets.keys())
        # Nothing is awaited between choosing and holding, so claims launched together see each other's share.
        used = {subnets[option.offering.zone] for option in options if option.offering.zone in subnets}
        pods = min(option.type.capacity[PODS] for option in options)
        with (
            parts.subnets.addresses.holding(used, pods),
            parts.places.holding({o.reservation_id for o in options} - {""}, 1),
        ):
            order = order or await parts.ordering.order(claim, node_class, options, subnets)
            reply = await self._send(order, claim, progress)
        refusals = list(order.refusals(reply))
        refused = self._learn(order, refusals, types)
        if launched := order.launched(reply):
            progress.machine = self._record(order, *launched)
            return progress.machine, refused
        if refusals:
            progress.number += 1
        else:  # perhaps the answer to a repeat, with the instance left out
            progress.in_doubt_until = self._host.clock.now() + VISIBLE_WITHIN
        raise self._failure(order, refusals, refused)

    async def _send(self, order: Order, claim: NodeClaim, progress: _Progress) -> Json:
        request = order.request(claim, progress.number)
        earlier, progress.unanswered = progress.unanswered, order
        try:
            reply = await self._parts.aws.call("ec2", "create_fleet", **request)
        except AwsUnanswered:
            raise
        except AwsThrottled:
            # The class may be edited during the wait. If an earlier try got through, EC2 refuses the token.
            progress.unanswered, progress.cleared = earlier, False
            raise
        except AwsError as error:
            progress.unanswered = None
            self._count(Refusal(error.code, "", order.lines))
            if error.code == _TOKEN_USED and progress.cleared:  # a throttled launch can have used many before a restart
                progress.number += 1
                return await self._send(order, claim, progress)
            progress.cleared = False  # a try before the refused one may have got through
            if error.code == _TOKEN_USED:
                progress.in_doubt_until = self._host.clock.now() + VISIBLE_WITHIN
            if error.code.startswith(_TEMPLATE_MISSING):
                self._parts.templates.doubt(line.template for line in order.lines)
                raise _WorthRepeating(str(error)) from error
            raise
        progress.unanswered = None
        return reply

    def _learn(self, order: Order, refusals: Sequence[Refusal], types: Sequence[InstanceType]) -> list[OfferingKey]:
        parts, refused = self._parts, list[OfferingKey]()
        full_zones = set[str]()
        for refusal in refusals:
            self._count(refusal)
            code, message, lines = refusal
            if code == fleet.SUBNET_FULL:
                for line in lines:
                    parts.subnets.mark_full(line.subnet_id)
                with_room = parts.subnets.roomiest(order.node_class.status.subnets)
                refused += (line.option.in_subnets for line in lines if line.option.offering.zone not in with_room)
            elif code == fleet.RESERVATION_FULL:
                parts.places.exhaust(order.reservation_id)
            elif code == fleet.SPOT_FORBIDDEN:
                refused += (t.key(o) for t in types for o in t.offerings if o.capacity_type == keys.SPOT)
            elif code.startswith(_TEMPLATE_MISSING):
                parts.templates.doubt(line.template for line in lines)
            elif fleet.SPREAD_GROUP_FULL in message:
                full_zones.update(line.option.offering.zone for line in lines)
            elif code in fleet.SHORTAGES - fleet.FOR_EVERY_CLASS:
                refused += (line.option.shortage for line in lines)
            refused += (line.option.key for line in lines if code in fleet.FOR_EVERY_CLASS)
        if full_zones:
            refused += (Option(t, o).shortage for t in types for o in t.offerings if o.zone in full_zones)
        return list(dict.fromkeys(refused))

    def _failure(self, order: Order, refusals: Sequence[Refusal], refused: Sequence[OfferingKey]) -> ProviderError:
        said = {refusal.code: refusal.message for refusal in refusals}
        message = "; ".join(f"{code}: {text}" for code, text in said.items()) or "EC2 gave no instance and no error"
        with_room = self._parts.subnets.roomiest(order.node_class.status.subnets)
        elsewhere = any(
            line.option.offering.zone in with_room for r in refusals if r.code == fleet.SUBNET_FULL for line in r.lines
        )
        if said and said.keys() <= fleet.SHORTAGES and not elsewhere:
            return InsufficientCapacity(message, refused)
        self._host.controllers.unavailable(refused)
        if RATE_LIMITED in said:  # instances have a rate limit of their own, beside that of calls
            return Throttled(message)
        mended = elsewhere or any(code.startswith(_TEMPLATE_MISSING) for code in said)
        return _WorthRepeating(message) if mended else ProviderError(message)

    def _record(self, order: Order, id_: str, line: Line) -> Machine:
        parts, now = self._parts, self._host.clock.now()
        parts.subnets.addresses.spend(line.subnet_id, line.option.type.capacity[PODS])
        if order.reservation_id:
            parts.places.spend(order.reservation_id, 1)
        groups = frozenset(group.id for group in order.node_class.status.security_groups)
        machine = Machine(
            id_, "pending", now, now, line.image_id, line.subnet_id, groups, order.tags, line.option.labels
        )
        parts.inventory.known[id_] = machine
        return machine

    def _count(self, refusal: Refusal) -> None:
        options = (line.option for line in refusal.lines)
        for where in {(o.offering.zone, o.label(labels.ZONE_ID), o.offering.capacity_type) for o in options}:
            self._failures.labels(*where, refusal.code).inc()

    def _forget(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old and (new is None or new.status.provider_id):
            self._progress.pop(old.metadata.uid, None)
