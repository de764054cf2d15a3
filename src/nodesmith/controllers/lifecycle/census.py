"""Which instances exist, as far as a listing that may run behind the launches can tell."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from nodesmith.api.karpenter import LAUNCHED, NodeClaim
from nodesmith.controllers.context import Context
from nodesmith.controllers.lifecycle.status import true_since
from nodesmith.providers.port import Instance

LISTED_WITHIN = timedelta(minutes=1)  # a cloud's listing may not show an instance at once


@dataclass(frozen=True)
class Census:
    began: datetime
    instances: dict[str, Instance]
    """By providerID."""

    def proves_gone(self, claim: NodeClaim) -> bool:
        launched = true_since(claim, LAUNCHED)
        settled = launched is not None and launched + LISTED_WITHIN <= self.began
        return settled and claim.status.provider_id not in self.instances


async def take_census(ctx: Context) -> Census:
    began = ctx.clock.now()
    return Census(began, {instance.provider_id: instance for instance in await ctx.provider.instances()})
