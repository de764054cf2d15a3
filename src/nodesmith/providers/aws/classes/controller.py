"""Keeps each class's hash, status and finalizer, and answers the provider's questions about it."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from functools import partial

import msgspec

from nodesmith.api.aws import ec2
from nodesmith.api.aws.drift_hash import HASH_VERSION
from nodesmith.api.core.conditions import FALSE, TRUE, Conditions
from nodesmith.api.karpenter import READY, VALIDATION_SUCCEEDED, NodeClaim, NodeClass
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.api.meta import Json
from nodesmith.api.unsupported import refusal
from nodesmith.kube.port import NotFound, if_unchanged
from nodesmith.planning.nodes.drift import HASH_DISPUTED
from nodesmith.providers.aws.classes.discovered import DiscoveredResources
from nodesmith.providers.aws.classes.drift import hash_record, restamped
from nodesmith.providers.aws.classes.profiles import InstanceProfiles
from nodesmith.providers.aws.classes.resolution import ClassResolver, user_data_bytes
from nodesmith.providers.aws.classes.template import TemplateEnvironment, TemplateVariant, template_data
from nodesmith.providers.aws.classes.validation import NodeClassDependencies
from nodesmith.providers.aws.client import AwsClient
from nodesmith.providers.host import Host
from nodesmith.providers.port import ProviderError

SAY_AGAIN_AFTER = timedelta(minutes=10)


class NodeClassController:
    """The controller of EC2NodeClasses."""

    def __init__(self, host: Host, aws: AwsClient, launcher: NodeClassDependencies) -> None:
        self._host, self._kind, self._launcher = host, host.class_kind, launcher
        self._profiles = InstanceProfiles(host, aws)
        self._new_resolver = partial(ClassResolver, host, aws, launcher, self._profiles)
        self._finalizer = f"{host.class_kind.group}/termination"
        self._resolvers: dict[str, ClassResolver] = {}
        self._queue = host.controllers.queue("nodeclass", self._reconcile, workers=8)

    async def run(self) -> None:
        host = self._host
        host.store.subscribe(self._kind, self._class_changed)
        host.store.subscribe(NODE_CLAIM, self._claim_changed)
        sweeps = host.controllers.queue("instanceprofile.garbagecollection", self._profiles.sweep, workers=1)
        if not (host.flags.dry_run or host.flags.isolated_vpc):
            sweeps.add("")
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._queue.run())
            tasks.create_task(sweeps.run())

    def discovered(self, node_class: ec2.Ec2NodeClass) -> DiscoveredResources | None:
        """What the class selects in the account, or None until this generation has been looked at."""
        resolver = self._resolver_of(node_class)
        return resolver.discovered if resolver and resolver.begun else None

    def can_launch(self, node_class: ec2.Ec2NodeClass) -> bool:
        return self._environment(node_class) is not None

    def template_data(self, node_class: ec2.Ec2NodeClass, claim: NodeClaim, variant: TemplateVariant) -> Json:
        """The launch template's data for a claim. Raises ProviderError if the class is not ready."""
        if (environment := self._environment(node_class)) is None:
            raise ProviderError(f"{self._kind.name} {node_class.name} is not ready, or has not been checked yet")
        return template_data(node_class, claim, variant, environment)

    def claim_annotations(self, node_class: ec2.Ec2NodeClass) -> dict[str, str]:
        own = node_class.metadata.annotations
        stamp = {key: own[key] for key in (ec2.CLASS_HASH, ec2.CLASS_HASH_VERSION) if key in own}
        return stamp | {ec2.PROFILE_NAME: node_class.status.instance_profile}

    def _environment(self, node_class: ec2.Ec2NodeClass) -> TemplateEnvironment | None:
        """The templates' environment, if this very spec is Ready. An older one's nodes would be born drifted."""
        resolver, ready = self._resolver_of(node_class), node_class.status.condition(READY)
        current = ready and ready.status == TRUE and ready.observed_generation == node_class.metadata.generation
        return resolver.environment if resolver and current else None

    def _resolver_of(self, node_class: ec2.Ec2NodeClass) -> ClassResolver | None:
        resolver = self._resolvers.get(node_class.name)
        return resolver if resolver and resolver.is_of(node_class) else None

    def _class_changed(self, old: NodeClass | None, new: NodeClass | None) -> None:
        if node_class := new or old:
            self._queue.add(node_class.name)

    def _claim_changed(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        if old and not new and (node_class := self._stored(old.class_ref.name)) and node_class.deleting:
            self._queue.add(node_class.name)

    def _stored(self, name: str) -> ec2.Ec2NodeClass | None:
        node_class = self._host.store.get(self._kind, name)
        return node_class if isinstance(node_class, ec2.Ec2NodeClass) else None

    def _claims_of(self, node_class: ec2.Ec2NodeClass) -> list[NodeClaim]:
        claims = self._host.store.all(NODE_CLAIM)
        return [c for c in claims if c.class_ref.name == node_class.name and self._kind.is_named_by(c.class_ref)]

    async def _reconcile(self, name: str) -> timedelta | None:
        node_class, writing = self._stored(name), not self._host.flags.dry_run
        if node_class is None:
            self._resolvers.pop(name, None)
            with suppress(KeyError):
                user_data_bytes(self._host).remove(name)
            return None
        if node_class.deleting:
            return await self._finalize(node_class) if writing else None
        if writing:  # before the status, whose generation tells the next controller that the hash is of this spec
            await self._stamp(node_class)
        # What is left of its selectors may select more, so its status keeps what was found before.
        if why := refusal(node_class, self._kind.name):
            self._resolvers.pop(name, None)
            if writing and (latest := self._stored(name)) and latest.spec == node_class.spec:
                await self._write_status(latest, latest.status, {VALIDATION_SUCCEEDED: (FALSE, why.code, why.message)})
            return None
        resolver = self._resolvers[name] = self._resolver_of(node_class) or self._new_resolver(node_class)
        discovered = resolver.discovered
        before = resolver.begun, discovered.free_slots, discovered.placement_group
        delay = await resolver.advance()
        if before != (resolver.begun, discovered.free_slots, discovered.placement_group):
            self._host.controllers.refreshed()
        if writing and (latest := self._stored(name)) and resolver.is_of(latest):
            verdicts = {type_: check.verdict for type_, check in resolver.checks.items() if check.verdict}
            await self._write_status(latest, resolver.node_class.status, verdicts)
        return delay

    async def _stamp(self, node_class: ec2.Ec2NodeClass) -> None:
        meta, changes = node_class.metadata, dict[str, object]()
        if self._finalizer not in meta.finalizers:
            changes["finalizers"] = [*meta.finalizers, self._finalizer]
        if not (annotations := await self._hash_annotations(node_class)).items() <= meta.annotations.items():
            changes["annotations"] = annotations
        if changes:
            await self._patch_metadata(node_class, changes)

    async def _hash_annotations(self, node_class: ec2.Ec2NodeClass) -> dict[str, str]:
        if node_class.unsupported:  # our hash would be of a part of the spec, and Karpenter's of all of it
            return {}
        host, claims = self._host, self._claims_of(node_class)
        try:
            record = hash_record(node_class, claims, host.flags.cluster_ca_bundle)
        except ValueError:  # validation will say what is wrong
            return {}
        if record.holding:
            message = (
                f"Karpenter hashed this spec to {record.theirs} and nodesmith gets {record.ours}, perhaps because "
                "the cluster's CA bundle differs. Karpenter's hash is kept, so no node drifts until the class is edited"
            )
            if host.events.warning(self._kind, node_class, HASH_DISPUTED, message):
                host.log.warning("holding off drift", nodeclass=node_class.name, why=message)
        # The claims go first, so that a kill half-way leaves the class's old version as a reminder.
        if node_class.metadata.annotations.get(ec2.CLASS_HASH_VERSION) != HASH_VERSION:
            for claim in claims:
                if claim.status.provider_id and (annotations := restamped(claim, record.stamp)):
                    with suppress(NotFound):
                        await host.api.patch(NODE_CLAIM, claim.name, {"metadata": {"annotations": annotations}})
        return record.annotations

    async def _write_status(
        self, node_class: ec2.Ec2NodeClass, found: ec2.Ec2NodeClassStatus, verdicts: Mapping[str, tuple[str, str, str]]
    ) -> None:
        host, had = self._host, node_class.status
        conditions = Conditions(node_class, had.conditions, ec2.READY_NEEDS, host.clock.now())
        for type_, verdict in verdicts.items():
            conditions.set(type_, *verdict)
        wanted = msgspec.structs.replace(found, conditions=had.conditions)
        if wanted == had and not conditions.changed:
            return
        status = {} if wanted == had else dict.fromkeys(msgspec.to_builtins(had)) | msgspec.to_builtins(wanted)
        patch = if_unchanged(node_class, status=status | {"conditions": conditions.to_json()})
        await host.api.patch(self._kind, node_class.name, patch, status=True)
        for condition in conditions.transitions:
            message = f"{condition.type} is now {condition.status}"
            if condition.status != TRUE:
                host.events.warning(self._kind, node_class, condition.type, f"{message}: {condition.message}")
            elif condition.type == READY:
                host.events.normal(self._kind, node_class, READY, message)

    async def _finalize(self, node_class: ec2.Ec2NodeClass) -> timedelta | None:
        finalizers = node_class.metadata.finalizers
        if self._finalizer not in finalizers:
            return None
        if claims := self._claims_of(node_class):
            message = f"it waits for its {len(claims)} nodeclaims to go, such as {min(claim.name for claim in claims)}"
            self._host.events.normal(self._kind, node_class, "WaitingOnNodeClaimTermination", message)
            return SAY_AGAIN_AFTER
        try:
            await self._profiles.remove_all(node_class)
            await self._launcher.delete_templates(node_class.name)
        except ProviderError as error:
            self._host.events.warning(self._kind, node_class, "CleanupFailed", str(error))
            raise
        await self._patch_metadata(node_class, {"finalizers": [f for f in finalizers if f != self._finalizer]})
        return None

    async def _patch_metadata(self, node_class: ec2.Ec2NodeClass, changes: Json) -> None:
        await self._host.api.patch(self._kind, node_class.name, if_unchanged(node_class, metadata=changes))
