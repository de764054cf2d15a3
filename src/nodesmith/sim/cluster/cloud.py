"""A simulated cloud that launches from a catalogue. It belongs to the cluster, so it outlives any controller."""

import asyncio
import itertools
import math
from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import parse_duration
from nodesmith.api.core.nodes import NodeStatus
from nodesmith.api.core.quantity import MEMORY, parse_resources, readable_resources
from nodesmith.api.karpenter import KwokNodeClass, NodeClaim, NodeClaimStatus, NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import (
    InstanceSurcharges,
    InstanceType,
    Offering,
    OfferingKey,
    full_reservations,
    offerings_for,
)
from nodesmith.cluster.node_sizes import ByType, SeenAttachLimits, expected_limits
from nodesmith.cluster.overlays import applying_to, price_under
from nodesmith.kube.port import ApiError
from nodesmith.providers.host import Controllers
from nodesmith.providers.port import Instance, InsufficientCapacity, ProviderError, Throttled
from nodesmith.sim.cluster.context import NodeBootSettings, SimContext
from nodesmith.sim.cluster.kubelets import SimNodes
from nodesmith.sim.observer import CLOUD, CONTROLLER, ReportedMemory, VirtualMachine

LaunchFault = Literal["fails", "hangs", "unreported", "throttled"]
HANG_SECONDS = 600  # longer than the controller waits for a launch
SPOT_NOTICE_SECONDS = 120  # as EC2 gives
_REDELIVERY_SECONDS = 5
MORE_MEMORY = 0.04
"""How much larger real nodes are than an estimate that is meant to be on the safe side."""


@dataclass(frozen=True)
class Shortage:
    """A lack of capacity for the launches that match every field that is set. The catalogue hides it."""

    instance_type: str = ""
    zone: str = ""
    capacity_type: str = ""
    pool: str = ""
    named: bool = True  # whether the cloud says which offerings it refused

    def covers(self, offering: OfferingKey, pool: str) -> bool:
        wanted = (self.instance_type, self.zone, self.capacity_type, self.pool)
        return all(want in ("", value) for want, value in zip(wanted, (*offering, pool), strict=True))


class SimCloud:
    """The `Provider` of a simulated cluster. Its public attributes may be changed during a run."""

    name = "sim"

    def __init__(
        self, context: SimContext, nodes: SimNodes, types: Sequence[InstanceType], class_kind: Kind[NodeClass]
    ) -> None:
        self.class_kind, self.types, self.boot = class_kind, types, NodeBootSettings()
        self.types_by_class: dict[str, Sequence[InstanceType]] = {}
        """By name, the node classes that launch something other than `types`."""
        self.boot_for: Callable[[VirtualMachine], NodeBootSettings | None] = lambda machine: None
        """Lets single instances boot otherwise than `boot` says."""
        self.launch_fault: Callable[[NodeClaim], LaunchFault | None] = lambda claim: None
        self.shortages: list[Shortage] = []
        self.image = ""
        """What new instances run. Once it is set, those that run anything else are drifted."""
        self.image_is_broken = False  # whether new instances join, and then start no pod
        self.on_broken_node: Callable[[str], None] = lambda name: None
        self.on_launch: list[Callable[[VirtualMachine], object]] = []
        self.drifted: dict[str, Reason] = {}  # by provider ID, instances that are drifted for any other reason
        self.machines: dict[str, VirtualMachine] = {}  # every instance there has been, by provider ID, oldest first
        self.controllers: Controllers | None = None  # those of the operator that was started last
        self._context, self._nodes = context, nodes
        self._warned: set[VirtualMachine] = set()
        self._unread_notices: dict[VirtualMachine, None] = {}
        self._notice_sent = asyncio.Event()
        self._live: dict[str, VirtualMachine] = {}
        self._by_claim: dict[str, VirtualMachine] = {}
        self._started = context.server.clock.now()
        self._numbers = itertools.count(1)
        self._labels: dict[VirtualMachine, dict[str, str]] = {}
        self._overlaid = False
        self._first_limits: SeenAttachLimits | None = None
        self._attach_limits: dict[tuple[InstanceType, ...], ByType] = {}
        self._spent, self._spent_by = 0.0, self._started
        self._dumped: dict[tuple[str, str], tuple[int, int]] = {}
        """By class and type, a dumped node's memory, and how much more of it is reserved than its claim expected."""

    @property
    def hourly_cost(self) -> float:
        return math.fsum(machine.price for machine in self._live.values())

    def bill(self) -> float:
        """Dollars spent since the simulation began: every instance, from its launch until it was gone."""
        now, since = self._context.server.clock.now(), self._spent_by
        return self._spent + math.fsum(m.price * _hours(m, since, now) for m in self.machines.values())

    def extras_billed(self) -> InstanceSurcharges:
        """The part of the bill that paid for disks, and for addresses."""
        now, machines = self._context.server.clock.now(), self.machines.values()
        hours = [(m.extras, _hours(m, self._started, now)) for m in machines]
        return InstanceSurcharges(*(math.fsum(extras[part] * span for extras, span in hours) for part in range(2)))

    def real_memory(self, class_name: str, type_: InstanceType) -> ReportedMemory | None:
        """What a node of the type reports: as the dump's own nodes do, or a little more than the estimate."""
        if not type_.nominal_memory:
            return None
        estimate = type_.capacity[MEMORY]
        usual = min(estimate + int(estimate * MORE_MEMORY) // 1024 * 1024, type_.nominal_memory), 0
        capacity, more_reserved = self._dumped.get((class_name, type_.name), usual)
        return ReportedMemory(capacity, max(0, type_.allocatable[MEMORY] + capacity - estimate - more_reserved))

    def charge_overlaid_prices(self) -> None:
        """Bills by the NodeOverlays from now on, as the controller does with their gate on."""
        if not self._overlaid:
            self._overlaid = True
            self._context.server.subscribe(kinds.NODE_OVERLAY, lambda old, new: self._reprice())

    def reservations(self) -> dict[tuple[str, ...], int]:
        offered = ((t, o) for types in (self.types, *self.types_by_class.values()) for t in types for o in t.offerings)
        return {type_.key(o): o.reservation_size for type_, o in offered if o.reservation_size is not None}

    async def run(self) -> None:
        """Hands the notices of interruptions to the controllers. As in a queue, one stays until it is handled."""
        while True:
            self._notice_sent.clear()
            for machine in list(self._unread_notices):
                with suppress(ApiError):
                    await self._deliver_notice(machine)
                    del self._unread_notices[machine]
            await (asyncio.sleep(_REDELIVERY_SECONDS) if self._unread_notices else self._notice_sent.wait())

    async def _deliver_notice(self, machine: VirtualMachine) -> None:
        await asyncio.sleep(self._context.timings.cloud_call)
        claims = self._context.server.all(kinds.NODE_CLAIM).values()
        claim = next((claim for claim in claims if claim.metadata.uid == machine.instance.claim_uid), None)
        if claim and self.controllers:
            if machine.offering.capacity_type == keys.SPOT:
                self.controllers.unavailable([machine.offering])
            await self.controllers.interrupt(claim, "spot_interrupted", "the cloud is about to take back the instance")

    def types_of(self, class_name: str) -> Sequence[InstanceType]:
        return self.types_by_class.get(class_name, self.types)

    def instance_types(self, node_class: NodeClass) -> Sequence[InstanceType]:
        return self.types_of(node_class.name)

    def drift(self, claim: NodeClaim, node_class: NodeClass) -> Reason | None:
        if self.image and claim.status.image_id != self.image:
            return Reason("ImageDrifted", f"its image is {claim.status.image_id or 'older'}, not {self.image}")
        return self.drifted.get(claim.status.provider_id)

    async def launch(self, claim: NodeClaim, node_class: NodeClass, avoid: Set[OfferingKey]) -> Instance:
        await asyncio.sleep(self._context.timings.cloud_call)
        fault = self.launch_fault(claim)
        if fault == "throttled":
            raise Throttled(f"the launch of {claim.name} is over the rate limit")
        if fault == "hangs":
            await asyncio.sleep(HANG_SECONDS)
        if fault in ("fails", "hangs"):
            raise ProviderError(f"the launch of {claim.name} failed")
        machine = self._by_claim.get(claim.metadata.uid) or self._start(claim, node_class, avoid)
        if fault == "unreported":
            raise ProviderError(f"the reply to the launch of {claim.name} was lost")
        return machine.instance

    async def terminate(self, provider_id: str) -> bool:
        await asyncio.sleep(self._context.timings.cloud_call)
        self._shut_down(provider_id, CONTROLLER, self._context.timings.termination)
        return provider_id not in self._live

    async def instances(self) -> Sequence[Instance]:
        await asyncio.sleep(self._context.timings.cloud_call)
        return [machine.instance for machine in self._live.values()]

    def interrupt(self, provider_id: str, notice: float = 0) -> None:
        """Takes the instance away so many seconds after it has told the controllers. Its Node stays behind."""
        if not notice:
            self._shut_down(provider_id, CLOUD, 0)
        elif (machine := self._live.get(provider_id)) and not self.is_going(machine):
            self._announce_end(machine, CLOUD)
            self._warned.add(machine)
            self._unread_notices[machine] = None
            self._notice_sent.set()
            self._context.timers.after(notice, self.interrupt, provider_id)

    def is_going(self, machine: VirtualMachine) -> bool:
        return machine.stopping or machine in self._warned

    def adopt(self, claim: NodeClaim) -> None:
        """Gives a launched claim from a dump its instance. One that is not in the catalogue costs nothing."""
        labels, status = claim.metadata.labels, claim.status
        if not status.provider_id or status.provider_id in self.machines:
            return
        key = OfferingKey.of(labels)
        types = (t for t in self.types_of(claim.class_ref.name) if t.name == key.instance_type)
        offering = next((o for t in types for o in t.offerings if t.key(o) == key), Offering("", "", 0))
        since = claim.metadata.creation_timestamp or self._started
        sizes = parse_resources(status.capacity), parse_resources(status.allocatable)
        instance = Instance(status.provider_id, claim.metadata.uid, since, labels, *sizes, status.image_id)
        name = status.node_name or self._node_name()
        machine = VirtualMachine(instance, key, offering.price, name, extras=offering.extras)
        self._register(machine, claim)
        self._context.timers.after(0, self._resume, machine, claim)  # once the dump's CSINodes are in

    def _start(self, claim: NodeClaim, node_class: NodeClass, avoid: Set[OfferingKey]) -> VirtualMachine:
        type_, offering, refused = self._choose(claim, avoid)
        name, now = self._node_name(), self._context.server.clock.now()
        labels, sizes = type_.node_labels(offering), (type_.capacity, type_.allocatable)
        instance = Instance(f"sim://{name}", claim.metadata.uid, now, labels, *sizes, self.image, refused)
        machine = VirtualMachine(instance, type_.key(offering), offering.price, name, extras=offering.extras)
        machine.memory = self.real_memory(node_class.name, type_)
        self._register(machine, claim)
        for observer in self._context.server.observers:
            observer.launched(machine)
        if self.image_is_broken:
            self.on_broken_node(name)
        for listener in self.on_launch:
            listener(machine)
        boot = self._with_drivers(self.boot_for(machine) or self.boot, machine, claim)
        self._nodes.boot(machine, claim, boot, _registration_delay(node_class) or boot.seconds)
        return machine

    def _resume(self, machine: VirtualMachine, claim: NodeClaim) -> None:
        boot = self._with_drivers(self.boot, machine, claim)
        if claim.status.node_name:
            self._nodes.register_drivers(machine.node_name, boot.volume_limits)
            self._note_memory(machine, claim)
        else:
            left = boot.seconds - self._context.seconds_since(machine.instance.launched_at)
            self._nodes.boot(machine, claim, boot, left)

    def _note_memory(self, machine: VirtualMachine, claim: NodeClaim) -> None:
        if node := self._context.server.get(kinds.NODE, machine.node_name):
            real, expected = _memory_of(node.status), _memory_of(claim.status)
            if all(real) and all(expected):
                machine.memory, key = real, (claim.class_ref.name, machine.offering.instance_type)
                found = real.capacity, (real.capacity - real.allocatable) - (expected.capacity - expected.allocatable)
                self._dumped[key] = min(found, self._dumped.get(key, found))

    def _with_drivers(self, boot: NodeBootSettings, machine: VirtualMachine, claim: NodeClaim) -> NodeBootSettings:
        """Adds attach limits to a boot that has none: those of the cluster's first nodes, or the catalogue's."""
        if boot.volume_limits:
            return boot
        types = tuple(self.types_of(claim.class_ref.name))
        if self._first_limits is None:
            self._first_limits, server = SeenAttachLimits(), self._context.server
            for name, csi_node in server.all(kinds.CSI_NODE).items():
                self._first_limits.note(name, server.get(kinds.NODE, name), csi_node)
        if types not in self._attach_limits:
            self._attach_limits[types] = expected_limits(types, self._first_limits.by_type)
        return replace(boot, volume_limits=self._attach_limits[types].get(machine.offering.instance_type, {}))

    def _choose(self, claim: NodeClaim, avoid: Set[OfferingKey]) -> tuple[InstanceType, Offering, list[OfferingKey]]:
        refused: list[OfferingKey] = []
        for type_, offering in offerings_for(claim, self.types_of(claim.class_ref.name)):
            key = type_.key(offering)
            if not offering.available or not avoid.isdisjoint(type_.refusal_keys(offering)):
                continue
            running = (machine.offering for machine in self._live.values())
            if offering.reservation_size is not None and key in full_reservations([type_], running):
                continue
            shortages = [shortage for shortage in self.shortages if shortage.covers(key, claim.pool_name)]
            if not shortages:
                return type_, offering, refused
            if any(shortage.named for shortage in shortages):
                refused.append(key)
        raise InsufficientCapacity(f"there is no capacity for anything that {claim.name} allows", refused)

    def _node_name(self) -> str:
        names = (f"node-{number}" for number in self._numbers)
        nodes = self._context.server.all(kinds.NODE)
        return next(name for name in names if name not in nodes and f"sim://{name}" not in self.machines)

    def _reprice(self) -> None:
        self._spent, self._spent_by = self.bill(), self._context.server.clock.now()
        for machine in self._live.values():
            machine.price = self._price_of(machine)

    def _price_of(self, machine: VirtualMachine) -> float:
        overlays = self._context.server.all(kinds.NODE_OVERLAY).values() if self._overlaid else ()
        labels = self._labels[machine]
        pool = self._context.server.get(kinds.NODE_POOL, labels.get(keys.NODE_POOL, ""))
        types = self.types_of(pool.class_ref.name) if pool else ()
        return price_under(applying_to(labels, pool, types, overlays), machine.list_price) + sum(machine.extras)

    def _register(self, machine: VirtualMachine, claim: NodeClaim) -> None:
        self._labels[machine], machine.list_price = {**machine.instance.labels, **claim.metadata.labels}, machine.price
        machine.price = self._price_of(machine)
        provider_id = machine.instance.provider_id
        self.machines[provider_id] = self._live[provider_id] = self._by_claim[machine.instance.claim_uid] = machine

    def _shut_down(self, provider_id: str, author: str, seconds: float) -> None:
        machine = self._live.get(provider_id)
        if machine is None or machine.stopping:
            return
        machine.stopping = True
        if machine not in self._warned:
            self._announce_end(machine, author)
        self._nodes.silence(machine)
        if seconds:
            self._context.timers.after(seconds, self._remove, machine)
        else:
            self._remove(machine)

    def _announce_end(self, machine: VirtualMachine, author: str) -> None:
        for observer in self._context.server.observers:
            observer.terminating(machine, author)

    def _remove(self, machine: VirtualMachine) -> None:
        machine.gone_at = self._context.server.clock.now()
        del self._live[machine.instance.provider_id]
        for observer in self._context.server.observers:
            observer.terminated(machine)


def _memory_of(status: NodeStatus | NodeClaimStatus) -> ReportedMemory:
    return ReportedMemory(*(readable_resources(own).get(MEMORY, 0) for own in (status.capacity, status.allocatable)))


def _hours(machine: VirtualMachine, since: datetime, now: datetime) -> float:
    return max(0, ((machine.gone_at or now) - max(machine.instance.launched_at, since)).total_seconds() / 3600)


def _registration_delay(node_class: NodeClass) -> float:
    if not isinstance(node_class, KwokNodeClass):
        return 0
    try:
        return parse_duration(node_class.spec.node_registration_delay).total_seconds()
    except ValueError as error:
        raise ProviderError(f"KWOKNodeClass {node_class.name}: spec.nodeRegistrationDelay: {error}") from None
