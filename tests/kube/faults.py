"""An in-memory cluster whose requests can be made to fail, for tests in virtual time."""

import asyncio
import functools
from dataclasses import dataclass, field
from random import Random

from nodesmith.kube.port import ApiError
from nodesmith.sim.apiserver.client import SimClient, SimNetwork
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.loop import VirtualClock, run_virtual


@dataclass
class Faulty(SimNetwork):
    errors: dict = field(default_factory=dict)
    """By verb."""
    lost_replies: tuple = ()
    hanging: bool = False
    sent: list = field(default_factory=list)

    async def send(self, request, perform):
        self.sent.append(request.verb)
        if self.hanging:
            await asyncio.sleep(3600)
        if request.verb in self.errors:
            raise self.errors[request.verb]
        reply = await super().send(request, perform)
        if request.verb in self.lost_replies:
            raise ApiError("the reply was lost")
        return reply


def new_server(**options):
    return ApiServer(VirtualClock(), Random(0), **options)


def client_of(server):
    return SimClient(server, network=Faulty())


def virtual(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        run_virtual(test(*args, **kwargs))

    return run
