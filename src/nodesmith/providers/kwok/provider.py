"""A provider whose instances are only Node objects, for sandboxes, tests and simulation.

An instance that has joined is its Node. One that is still booting is in memory, and its claim's status is enough to
bring it back after a restart.
"""

import asyncio
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime

import structlog
from structlog.typing import FilteringBoundLogger

from nodesmith.api import keys
from nodesmith.api.core.duration import parse_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import LAUNCHED, REGISTERED, KwokNodeClass, NodeClaim, NodeClass
from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE, NODE_CLAIM, Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import InstanceType, OfferingKey, full_reservations
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import AlreadyExists, ApiError, KubeApi, NotFound, if_unchanged
from nodesmith.providers.kwok import nodes
from nodesmith.providers.port import Instance, ProviderError

FIRST_RETRY_SECONDS = 1
LAST_RETRY_SECONDS = 30


@dataclass
class _Booting:
    claim_name: str
    instance: Instance
    joins_at: datetime
    joining: bool = False  # its Node is being created at this moment


class KwokProvider:
    """The provider that launches an instance by creating a Node object."""

    name = "kwok"

    def __init__(
        self,
        api: KubeApi,
        clock: Clock,
        types: Sequence[InstanceType],
        log: FilteringBoundLogger | None = None,
        class_kind: Kind[NodeClass] = KWOK_NODE_CLASS,
        dry_run: bool = False,
    ) -> None:
        self.class_kind, self._dry_run = class_kind, dry_run
        self._class_label = keys.class_label(class_kind.group, class_kind.name)
        self._api, self._clock, self._types = api, clock, tuple(types)
        self._log: FilteringBoundLogger = log or structlog.get_logger()
        self._booting: dict[str, _Booting] = {}
        # Spares a burst of first launches a request each. Only the leader launches, so none joins unknown to it.
        self._may_have_joined: set[str] = set()
        self._unattended: asyncio.Queue[_Booting] = asyncio.Queue()
        self._recalling = asyncio.Lock()
        self._recalled = False
        self._has_reservations = any(o.reservation_size is not None for type_ in self._types for o in type_.offerings)

    async def run(self) -> None:
        if self._dry_run:  # the instances that are booting are the other controller's to bring up
            return
        for pause in _pauses():
            with suppress(ApiError):  # the watches report an API server that is out of reach
                await self._recall()
                break
            await asyncio.sleep(pause)
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._boot(await self._unattended.get()))

    def instance_types(self, node_class: NodeClass) -> Sequence[InstanceType]:
        return self._types

    def drift(self, claim: NodeClaim, node_class: NodeClass) -> Reason | None:
        return None

    async def launch(self, claim: NodeClaim, node_class: NodeClass, avoid: Set[OfferingKey]) -> Instance:
        provider_id = nodes.provider_id_for(claim)
        with _as_provider_error():
            await self._recall()
            if booting := self._booting.get(provider_id):
                return booting.instance
            if provider_id in self._may_have_joined and (node := await self._node(provider_id)):
                return nodes.joined_instance(node, self._clock.now())
            if self._has_reservations:
                joined = {instance.provider_id: instance for instance in await self.instances()}
                running = joined | {id_: booting.instance for id_, booting in self._booting.items()}
                avoid |= full_reservations(self._types, (OfferingKey.of(own.labels) for own in running.values()))
            instance = nodes.new_instance(claim, *nodes.choose_offering(claim, self._types, avoid), self._clock.now())
            return self._start(claim, instance, node_class)

    async def terminate(self, provider_id: str) -> bool:
        with _as_provider_error():
            await self._recall()
            if booting := self._booting.get(provider_id):
                await self._forbid_joining(await self._find(NODE_CLAIM, booting.claim_name), booting.instance.claim_uid)
                if booting.joining:
                    return False
                self._booting.pop(provider_id, None)
            if node := await self._node(provider_id):
                await self._remove(node)
        self._may_have_joined.discard(provider_id)
        return True

    async def instances(self) -> Sequence[Instance]:
        with _as_provider_error():
            await self._recall()
            # Taken first, so that an instance that joins during the listing is in at least one of the two.
            found = {provider_id: booting.instance for provider_id, booting in self._booting.items()}
            for node in (await self._api.list(NODE)).items:
                if nodes.is_ours(node, self._class_label) and not nodes.is_terminated(node):
                    found[node.spec.provider_id] = nodes.joined_instance(node, self._clock.now())
        return list(found.values())

    async def _recall(self) -> None:
        """Picks up the instances that were booting when the last process ended."""
        async with self._recalling:
            if self._recalled:
                return
            classes = {node_class.name: node_class for node_class in (await self._api.list(self.class_kind)).items}
            for claim in (await self._api.list(NODE_CLAIM)).items:
                self._may_have_joined.add(nodes.provider_id_for(claim))
                provider_id = claim.status.provider_id
                ours = self.class_kind.is_named_by(claim.class_ref) and provider_id.startswith(nodes.SCHEME)
                if ours and _awaits_node(claim) and not await self._node(provider_id):
                    self._resume(claim, classes.get(claim.class_ref.name))
            self._recalled = True

    def _resume(self, claim: NodeClaim, node_class: NodeClass | None) -> None:
        launched = claim.status.condition(LAUNCHED)
        launched_at = (launched and launched.last_transition_time) or self._clock.now()
        try:
            self._start(claim, nodes.recorded_instance(claim, launched_at), node_class)
        except ValueError as error:
            self._log.error("could not resume a launch", nodeclaim=claim.name, error=str(error))

    def _start(self, claim: NodeClaim, instance: Instance, node_class: NodeClass | None) -> Instance:
        if instance.provider_id not in self._booting:
            delay = node_class.spec.node_registration_delay if isinstance(node_class, KwokNodeClass) else "0s"
            booting = _Booting(claim.name, instance, instance.launched_at + parse_duration(delay))
            self._booting[instance.provider_id] = booting
            self._unattended.put_nowait(booting)
        return self._booting[instance.provider_id].instance

    async def _boot(self, booting: _Booting) -> None:
        await asyncio.sleep((booting.joins_at - self._clock.now()).total_seconds())
        for pause in _pauses():
            if self._booting.get(booting.instance.provider_id) is not booting:
                return
            booting.joining = True
            try:
                if await self._join(booting):
                    del self._booting[booting.instance.provider_id]
                    return
            except ApiError as error:
                self._log.error("could not create a node", nodeclaim=booting.claim_name, error=str(error))
            finally:
                booting.joining = False
            await asyncio.sleep(pause)

    async def _join(self, booting: _Booting) -> bool:
        """Creates the instance's Node, or returns False if it is too early."""
        claim = await self._find(NODE_CLAIM, booting.claim_name)
        if claim and claim.metadata.uid == booting.instance.claim_uid and _awaits_node(claim):
            if keys.CAPACITY_OVERLAID in claim.metadata.annotations and not claim.status.provider_id:
                return False
            self._may_have_joined.add(booting.instance.provider_id)
            with suppress(AlreadyExists):
                await self._api.create(NODE, nodes.node_manifest(claim, booting.instance))
        return True

    async def _remove(self, node: Node) -> None:
        owner = nodes.launched_for(node)
        claim = await self._find(NODE_CLAIM, owner.name)
        orphan = claim is None or nodes.provider_id_for(claim) != node.spec.provider_id
        await self._forbid_joining(claim, owner.uid)
        with suppress(NotFound):
            # Deleting comes first: a kill in between then leaves a Node that is still listed, not one that is leaked.
            await self._api.delete(NODE, node.name, uid=node.metadata.uid)
            node = await self._api.patch(NODE, node.name, _terminated_mark(node))
            if orphan and keys.TERMINATION in node.metadata.finalizers:
                others = [name for name in node.metadata.finalizers if name != keys.TERMINATION]
                await self._api.patch(NODE, node.name, if_unchanged(node, metadata={"finalizers": others}))

    async def _forbid_joining(self, claim: NodeClaim | None, uid: str) -> None:
        if claim and claim.metadata.uid == uid and _awaits_node(claim):
            with suppress(NotFound):
                await self._api.patch(NODE_CLAIM, claim.name, _terminated_mark(claim))

    async def _node(self, provider_id: str) -> Node | None:
        node = await self._find(NODE, nodes.node_name(provider_id))
        return node if node and nodes.is_ours(node, self._class_label) else None

    async def _find(self, kind: Kind[T], name: str) -> T | None:
        try:
            return await self._api.get(kind, name)
        except NotFound:
            return None


def _awaits_node(claim: NodeClaim) -> bool:
    had_one = claim.status.node_name or claim.status.is_true(REGISTERED)
    return not (had_one or claim.deleting or nodes.is_terminated(claim))


def _terminated_mark(obj: Object) -> Json:
    return {"metadata": {"uid": obj.metadata.uid, "annotations": {keys.KWOK_TERMINATED: "true"}}}


def _pauses() -> Iterator[float]:
    pause = FIRST_RETRY_SECONDS
    while True:
        yield pause
        pause = min(2 * pause, LAST_RETRY_SECONDS)


@contextmanager
def _as_provider_error() -> Iterator[None]:
    try:
        yield
    except (ApiError, ValueError) as error:  # ValueError is a quantity or duration that the CRD let through
        raise ProviderError(str(error)) from error
