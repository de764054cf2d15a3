"""Many claims at once, through the lifecycle controller and the AWS provider, in virtual time."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

from structlog.testing import capture_logs

from nodesmith.api import keys
from nodesmith.api.karpenter import INITIALIZED
from nodesmith.api.kinds import NODE, NODE_CLAIM
from nodesmith.controllers.disruption.replicas import ReplicaTracker
from nodesmith.controllers.nodeclaim.controller import NodeClaimController
from nodesmith.providers.aws.factory import FACTORY
from nodesmith.providers.aws.instances import CLAIM_UID_TAG
from nodesmith.sim.observer import USER
from tests.support.aws.ec2_classes import ec2_class
from tests.support.aws.filters import tags_of
from tests.support.aws.rig import CLUSTER, USUAL_FLAGS, of_types
from tests.support.aws.virtual import virtual_account
from tests.support.providers.provider_rig import Rig

BOOT_SECONDS = 30


class Burst(Rig):
    """A rig with the real lifecycle controller. Each instance joins as a Ready node with no address."""

    def __init__(self, account, logs):
        self.account, self.logs, self.made = account, logs, []
        self._booted = set()
        super().__init__(FACTORY, **USUAL_FLAGS)

    def now(self):
        return self.account.now()

    async def start(self):
        await super().start()
        self._run(NodeClaimController(self.ctx, ReplicaTracker(self.ctx)).run(), self._boot())

    def add_claims(self, count):
        self.made += (self.claim(of_types("c5.large", "m5.large", "c6g.large", "m5.xlarge")) for _ in range(count))

    @property
    def claims(self):
        return list(self.server.all(NODE_CLAIM).values())

    @property
    def deleted(self):
        return len(self.made) - sum(not claim.deleting for claim in self.claims)

    @property
    def doubled(self):
        """Instances beyond the first of a claim."""
        return len(self.account.ever) - len({tags_of(one)[CLAIM_UID_TAG] for one in self.account.ever.values()})

    @property
    def errors(self):
        """Counts of the errors that were logged."""
        return Counter(f"{line['event']}: {line.get('error')}" for line in self.logs if line["log_level"] == "error")

    async def seconds_until(self, holds, most=3600):
        for second in range(most):
            if holds():
                return second
            await asyncio.sleep(1)
        raise AssertionError(f"still waiting after {most} s, with these errors: {self.errors}")

    async def settle(self):
        """Returns the seconds until every claim that is left has a usable node."""
        return await self.seconds_until(lambda: all(claim.status.is_true(INITIALIZED) for claim in self.claims))

    async def delete_all(self):
        """Returns the seconds until they are gone."""
        for claim in self.claims:
            self.server.delete(NODE_CLAIM, claim.name, USER)
        return await self.seconds_until(lambda: not self.claims)

    async def _boot(self):
        while True:
            await asyncio.sleep(1)
            for id_ in sorted(self.account.ever.keys() - self._booted):
                instance = self.account.ever[id_]
                if (self.now() - instance["LaunchTime"]).total_seconds() >= BOOT_SECONDS:
                    self._booted.add(id_)
                    self._join(id_, instance["Placement"]["AvailabilityZone"])

    def _join(self, id_, zone):
        taints = [{"key": keys.UNREGISTERED, "effect": "NoExecute"}]
        status = {"allocatable": {"cpu": "2", "pods": "29"}, "conditions": [{"type": "Ready", "status": "True"}]}
        node = {"metadata": {"name": id_}, "spec": {"providerID": f"aws:///{zone}/{id_}"}, "status": status}
        self.server.create(NODE, node, USER)
        self.server.patch(NODE, id_, {"spec": {"taints": taints}}, USER)  # instead of admission's not-ready


@asynccontextmanager
async def burst_rig(share=1.0):
    """`share` is the part of EC2's limits that the account's other clusters leave."""
    with virtual_account() as account, capture_logs() as logs:
        account.limits.share = share
        role, rig = account.eks_cluster(CLUSTER).role, Burst(account, logs)
        rig.server.create(rig.class_kind, {"metadata": {"name": "default"}, "spec": ec2_class(role=role)["spec"]}, USER)
        try:
            await rig.start()
            await rig.ready()
            yield rig
        finally:
            await rig.stop()
