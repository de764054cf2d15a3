"""The provider for Amazon EC2: its parts, and the work that they do at intervals."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence, Set
from datetime import timedelta
from functools import partial

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import Ec2NodeClass
from nodesmith.api.core.quantity import Resources, readable_resources
from nodesmith.api.karpenter import NodeClaim, NodeClass
from nodesmith.api.meta import Json
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceType, OfferingKey
from nodesmith.planning.nodes.drift import INSTANCE_TYPE_NOT_FOUND, recorded_drift
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.cache import CatalogueCache, CatalogueGauges, ClassCatalogue
from nodesmith.providers.aws.catalogue.region_reader import RegionReader
from nodesmith.providers.aws.classes.controller import NodeClassController
from nodesmith.providers.aws.classes.drift import class_drift
from nodesmith.providers.aws.client import MAX_CONCURRENT_CALLS, AwsClient
from nodesmith.providers.aws.instances import (
    CLASS_HASH_TAG,
    Ec2Instance,
    InstanceInventory,
    NameTagger,
    OwnershipTags,
    instance_id,
)
from nodesmith.providers.aws.interruptions import InterruptionQueue, StatusCheckPoller, follow_reservations
from nodesmith.providers.aws.launch.fleet import gets_efa
from nodesmith.providers.aws.launch.free_counts import SubnetChooser
from nodesmith.providers.aws.launch.launcher import InstanceLauncher
from nodesmith.providers.aws.launch.templates import LaunchTemplates
from nodesmith.providers.aws.zonal_shift import ZonalShiftWatcher
from nodesmith.providers.host import Host
from nodesmith.providers.port import Instance, ProviderError, Throttled

PeriodicTask = Callable[[], Awaitable[timedelta]]
"""Work that is done at intervals. It returns when it is due again."""

READ_REGION_EVERY = timedelta(hours=12)
FIRST_PRICE_RETRY, LONGEST_PRICE_RETRY = timedelta(seconds=15), timedelta(minutes=15)
CLASS_TIMEOUT = timedelta(seconds=30)
MOST_LAUNCHES = 3 * MAX_CONCURRENT_CALLS  # more would use up their time in waiting for a call


class AwsProvider:
    """The provider that launches, lists and terminates EC2 instances."""

    name = "aws"

    def __init__(self, host: Host, aws: AwsClient) -> None:
        self._aws, self._host, self.class_kind = aws, host, host.class_kind
        class_key = keys.class_label(host.class_kind.group, host.class_kind.name)
        ownership = OwnershipTags(host.flags.cluster_name, class_key)
        self._region = RegionReader(aws, isolated=host.flags.isolated_vpc)
        self._subnets, self._gauges = SubnetChooser(host.clock), CatalogueGauges(host.metrics)
        self._templates = LaunchTemplates(aws, host.clock, ownership)
        self._classes = NodeClassController(host, aws, self)
        self._catalogues = CatalogueCache(host, self._classes.discovered)
        self._shift = ZonalShiftWatcher(aws, host, self._rebuild_catalogues)
        self._inventory = inventory = InstanceInventory(aws, host, ownership, self._shift.covers)
        self._launcher = InstanceLauncher(
            aws, host, inventory, self._classes, self._templates, self._subnets, self._catalogues.reservation_slots
        )
        self._tagger = NameTagger(aws, host, inventory, ownership)
        self._health = StatusCheckPoller(aws, host, inventory)
        self._interruptions = InterruptionQueue(aws, host, inventory, self._exhaust)
        self._shown: list[ClassCatalogue] = []
        self._price_retry = FIRST_PRICE_RETRY
        self._rebuilding, self._yielding = asyncio.Lock(), asyncio.Lock()
        self._launches = asyncio.Semaphore(MOST_LAUNCHES)

    @property
    def periodic_tasks(self) -> dict[str, PeriodicTask]:
        """The work that is done at intervals, by the names that label its metrics."""
        aws, host, flags = self._aws, self._host, self._host.flags
        tasks: dict[str, PeriodicTask] = {"providers.instancetype": self._read_region}
        tasks["providers.offering"] = _every_minute(self._rebuild_catalogues)
        if flags.enable_zonal_shift:
            tasks["zonalshift"] = self._shift.check
        if not flags.dry_run:
            tasks |= {"instancestatus": self._health.check, "launchtemplate": _every_minute(self._templates.sweep)}
            tasks["capacityreservation"] = _every_minute(partial(follow_reservations, aws, host, self._inventory))
            if flags.interruption_queue:
                tasks["interruption"] = self._interruptions.poll
        return tasks

    async def run(self) -> None:
        periodic_tasks = self.periodic_tasks
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._classes.run())
            if not self._host.flags.dry_run:
                tasks.create_task(self._tagger.run())
            for name in periodic_tasks:
                queue = self._host.controllers.queue(name, lambda name: periodic_tasks[name](), 1)
                queue.add(name)
                tasks.create_task(queue.run())

    def instance_types(self, node_class: NodeClass) -> Sequence[InstanceType]:
        return self._catalogues.of(_ec2(node_class)).types

    def drift(self, claim: NodeClaim, node_class: NodeClass) -> Reason | None:
        node_class = _ec2(node_class)
        types = self._catalogues.of(node_class).by_name
        if not types and (recorded := recorded_drift(claim)) and recorded.code == INSTANCE_TYPE_NOT_FOUND:
            return recorded  # it stands until there is a catalogue to judge by
        type_ = types.get(claim.metadata.labels.get(keys.INSTANCE_TYPE, ""))
        type_labels = type_.labels if type_ else None
        seen = self._inventory.known.get(instance_id(claim.status.provider_id))
        return class_drift(claim, node_class, type_labels, seen, self._classes.discovered(node_class))

    async def launch(self, claim: NodeClaim, node_class: NodeClass, avoid: Set[OfferingKey]) -> Instance:
        refused: list[OfferingKey] = []
        node_class = await self._await_class(node_class, self.instance_types, "has no instance types so far")
        if (instance := await self._launcher.existing(claim)) is None:
            await self._yield_to_loop()
            node_class = await self._await_class(node_class, self._classes.can_launch, "is not ready")
            if self._launches.locked():
                raise Throttled(f"{MOST_LAUNCHES} launches are under way")
            if discovered := self._classes.discovered(node_class):
                self._subnets.addresses.read(node_class.name, discovered.free_addresses)
            types = self.instance_types(node_class)
            try:
                async with self._launches:
                    instance, refused = await self._launcher.launch(claim, node_class, types, avoid)
            finally:
                if node_class.status.capacity_reservations:
                    self._host.controllers.refreshed()
        return self._launched(claim, node_class, instance, refused)

    async def terminate(self, provider_id: str) -> bool:
        try:
            return await self._inventory.terminate(provider_id)
        except Throttled:  # it is asked again within seconds
            return False

    async def instances(self) -> Sequence[Instance]:
        living = await self._inventory.list_living()
        return [Instance(m.provider_id, m.claim_uid, m.launched_at, m.labels, {}, {}, m.image_id) for m in living]

    def tags(self, node_class: Ec2NodeClass, pool_name: str) -> dict[str, str]:
        return self._templates.ownership.tags(node_class, pool_name)

    async def ensure_template(self, data: Json, tags: dict[str, str]) -> str:
        name = await self._templates.ensure(data, tags)
        self._templates.recheck([name])  # a class's dry run would not tell us if it found the template missing
        return name

    async def delete_templates(self, class_name: str) -> None:
        await self._templates.delete_for(class_name)

    async def _yield_to_loop(self) -> None:
        """Lets other tasks run. Hundreds of launches can wake together, and in one go would outlast the Lease."""
        async with self._yielding:
            await asyncio.sleep(0)

    async def _await_class(
        self, node_class: NodeClass, is_met: Callable[[Ec2NodeClass], object], what: str
    ) -> Ec2NodeClass:
        """Waits for the class to pass a test. A new leader's first launches would else fail for a minute."""
        clock, name = self._host.clock, node_class.name
        deadline = clock.now() + CLASS_TIMEOUT
        while (latest := self._host.store.get(self.class_kind, name)) and clock.now() < deadline:
            if is_met(_ec2(latest)):
                return _ec2(latest)
            await asyncio.sleep(0.1)
        raise ProviderError(f"EC2NodeClass {name} {what}")

    def _launched(
        self, claim: NodeClaim, node_class: Ec2NodeClass, instance: Ec2Instance, refused: Sequence[OfferingKey]
    ) -> Instance:
        type_ = self._catalogues.of(node_class).by_name.get(instance.labels[keys.INSTANCE_TYPE])

        def attached(resources: Resources) -> Resources:
            return {name: n for name, n in resources.items() if name != labels.EFA or gets_efa(claim, node_class)}

        # The class may have been edited since a launch whose record was lost, and may no longer have the type.
        asked = readable_resources(claim.spec.resources.requests)
        stamp = {ec2.CLASS_HASH: instance.tags[CLASS_HASH_TAG]} if CLASS_HASH_TAG in instance.tags else {}
        return Instance(
            provider_id=instance.provider_id,
            claim_uid=claim.metadata.uid,
            launched_at=instance.launched_at,
            labels={**(type_.labels if type_ else {}), **instance.labels},
            capacity=attached(type_.capacity) if type_ else asked,
            allocatable=attached(type_.allocatable) if type_ else asked,
            image_id=instance.image_id,
            refused=refused,
            annotations=self._classes.claim_annotations(node_class) | stamp,
        )

    def _exhaust(self, reservation_id: str) -> None:
        self._catalogues.reservation_slots.exhaust(reservation_id)
        self._host.controllers.refreshed()

    async def _rebuild_catalogues(self) -> None:
        async with self._rebuilding:
            if (regional := self._region.regional) is None:
                return
            classes = list(map(_ec2, self._host.store.all(self.class_kind)))
            current = await self._catalogues.renew(classes, regional, self._shift.zone_ids)
            if list(map(id, current)) != list(map(id, self._shown)):
                self._shown = current
                self._host.controllers.refreshed()
                await self._gauges.show(regional.hardware, (type_ for each in current for type_ in each.types))

    async def _read_region(self) -> timedelta:
        problems = await self._region.refresh(self._host.clock.now(), meanwhile=self._rebuild_catalogues)
        for problem in problems:
            self._host.log.warning("could not read prices", error=str(problem), using=self._region.source)
        if unreadable := self._region.unreadable:
            self._host.log.warning("EC2 describes some instance types only in part", types=unreadable)
        await self._rebuild_catalogues()
        retry = self._price_retry
        self._price_retry = min(2 * retry, LONGEST_PRICE_RETRY) if problems else FIRST_PRICE_RETRY
        return retry if problems else READ_REGION_EVERY


def _every_minute(work: Callable[[], Awaitable[None]]) -> PeriodicTask:
    async def task() -> timedelta:
        await work()
        return timedelta(minutes=1)

    return task


def _ec2(node_class: NodeClass) -> Ec2NodeClass:
    assert isinstance(node_class, Ec2NodeClass)
    return node_class
