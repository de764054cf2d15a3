"""The keeper of EC2NodeClasses alone, between the in-memory API server and a mock account."""

import asyncio
import hashlib
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from random import Random

import structlog

from nodesmith.api import keys, kinds
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import CANARY_EC2_NODE_CLASS, EC2_NODE_CLASS
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.operator import assemble
from nodesmith.kube.informer import keep_current
from nodesmith.providers.aws.catalogue.offline import class_types
from nodesmith.providers.aws.classes.controller import NodeClassController
from nodesmith.providers.aws.classes.resolution import SERVICE
from nodesmith.providers.aws.client import AwsAlreadyExists, tag_specifications
from nodesmith.providers.host import Flags, ProviderFactory
from nodesmith.providers.loading import ProviderChoice
from nodesmith.sim.apiserver.client import SimClient, SimNetwork
from nodesmith.sim.apiserver.server import ApiServer
from tests.support.aws.ec2_classes import ec2_class

CA_BUNDLE = "Y2E="


class Bench:
    """It stands in for the clock, and for the part of the provider that launches."""

    name = "bench"

    def __init__(self, account):
        self.account, self.eks = account, account.eks_cluster("shop")
        self.aws, self.class_kind = account.aws(), EC2_NODE_CLASS
        self.cleaned, self._ahead, self._tasks, self._types = [], timedelta(), [], None
        self.server = ApiServer(self, Random(0), more_kinds=[self.class_kind, CANARY_EC2_NODE_CLASS, SERVICE])
        self.api = SimClient(self.server, network=SimNetwork(0, 0))

    def now(self):
        return datetime.now(UTC) + self._ahead

    def instance_types(self, node_class):
        self._types = self._types or [type_ for type_ in class_types(node_class) if type_.name in self.account.types]
        return self._types

    def tags(self, node_class, pool_name):
        return {f"{ec2.OWNER_TAG_PREFIX}shop": "owned", ec2.CLUSTER_TAG: "shop", keys.NODE_POOL: pool_name}

    async def ensure_template(self, data, tags):
        name, tagging = hashlib.sha256(repr(data).encode()).hexdigest(), tag_specifications(tags, "launch-template")
        with suppress(AwsAlreadyExists):
            request = {"LaunchTemplateName": name, "LaunchTemplateData": data, "TagSpecifications": tagging}
            await self.aws.call("ec2", "create_launch_template", **request)
        return name

    async def delete_templates(self, class_name):
        self.cleaned.append(class_name)

    def start(self, **flags):
        def build(host):
            self.host, self.class_kind, self.classes = host, host.class_kind, NodeClassController(host, self.aws, self)
            return self

        flags = Flags(cluster_name="shop", cluster_ca_bundle=CA_BUNDLE, eks_control_plane=True, **flags)
        choice = ProviderChoice(ProviderFactory(build, EC2_NODE_CLASS, CANARY_EC2_NODE_CLASS), flags)
        log = structlog.get_logger()
        ctx = assemble(self.api, choice, self, Random(self.eks.vpc), Settings(), log, Metrics(), offload=None)
        watches = (keep_current(self.api, ctx.store, kind, log) for kind in ctx.store.kinds)
        self._tasks = [asyncio.create_task(work) for work in (*watches, ctx.events.run(), self.classes.run())]

    async def stop(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def add_class(self, name="default", annotations=None, **spec):
        spec = ec2_class(**{"role": self.eks.role} | spec)["spec"]
        metadata = {"name": name, "annotations": annotations or {}}
        return await self.api.create(self.class_kind, {"metadata": metadata, "spec": spec})

    async def add_claim(self, name, annotations, conditions=()):
        ref = {"group": self.class_kind.group, "kind": self.class_kind.name, "name": "default"}
        body = {"metadata": {"name": name, "annotations": annotations}}
        await self.api.create(kinds.NODE_CLAIM, body | {"spec": {"nodeClassRef": ref, "requirements": []}})
        status = {"providerID": f"aws:///us-east-1a/i-{name}", "conditions": conditions}
        return await self.api.patch(kinds.NODE_CLAIM, name, {"status": status}, status=True)

    async def edit(self, **spec):
        return await self.api.patch(self.class_kind, "default", {"spec": spec})

    async def later(self, minutes):
        """Moves the clock on, and touches each class so that what is due is done at once."""
        self._ahead += timedelta(minutes=minutes)
        for node_class in (await self.api.list(self.class_kind)).items:
            touch = {"metadata": {"annotations": {"touched": str(self._ahead)}}}
            await self.api.patch(self.class_kind, node_class.name, touch)

    async def until(self, holds):
        async with asyncio.timeout(60):
            while not (result := holds()):
                await asyncio.sleep(0.02)
        return result

    def events(self):
        """Their messages, by reason."""
        bodies = (self.server.body(kinds.EVENT, key) for key in self.server.all(kinds.EVENT))
        return {body["reason"]: body["message"] for body in bodies}

    def stored(self, name="default"):
        return self.host.store.get(self.class_kind, name)

    async def settled(self, type_="Ready", status="True", reason=None, name="default"):
        """The class, once it has this condition at its latest generation."""
        generation = (await self.api.get(self.class_kind, name)).metadata.generation

        def reached():
            found = (node_class := self.stored(name)) and node_class.status.condition(type_)
            current = found and (found.status, found.observed_generation) == (status, generation)
            return current and reason in (None, found.reason) and node_class

        return await self.until(reached)
