"""Providers are found by their entry points, and reach the controllers through their host."""

from random import Random

import pytest
import structlog

from nodesmith.api import keys
from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE_CLAIM
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.operator import Operator
from nodesmith.files.errors import InputError
from nodesmith.providers.host import Flags, ProviderFactory
from nodesmith.providers.loading import ProviderChoice, load_factory
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, virtual


def test_another_package_can_add_a_provider(install):
    install("from nodesmith.providers.kwok.factory import FACTORY")
    assert load_factory("acme") is load_factory("kwok")


@pytest.mark.parametrize(
    ("source", "extra", "message"),
    [
        ("import acme_sdk", "Provides-Extra: acme\n", r"acme_sdk, .* of acme-nodes, run pip install '\.\[acme\]'$"),
        ("import acme_sdk", "", "needs the module acme_sdk, which is not installed$"),
        ("FACTORY = 1", "", "acme_nodes:FACTORY is not a ProviderFactory"),
    ],
)
def test_a_provider_that_cannot_load_says_why(install, source, extra, message):
    install(source, extra)
    with pytest.raises(InputError, match=message):
        load_factory("acme")


def test_a_canary_needs_a_kind_of_its_own():
    with pytest.raises(InputError, match="--canary"):
        _ = ProviderChoice(ProviderFactory(print, KWOK_NODE_CLASS), Flags(canary=True)).class_kind


class Hosted(World):
    def start(self):
        async def inline(planner):
            return planner()

        def build(host):
            self.host = host
            return self.cloud

        choice = ProviderChoice(ProviderFactory(build, KWOK_NODE_CLASS), Flags())
        parts = {"clock": self.clock, "random": Random(0), "settings": Settings(), "metrics": Metrics()}
        operator = Operator(
            api=self.cluster.client(), provider=choice, log=structlog.get_logger(), offload=inline, **parts
        )
        self.context = operator.context
        self._spawn(operator.run())


@pytest.mark.parametrize(("force", "goes"), [(False, False), (True, True)])
@virtual
async def test_an_interruption_deletes_the_claim_and_only_force_overrides_a_pods_protection(force, goes):
    world = Hosted(m.deployment("web", 1, annotations={keys.DO_NOT_DISRUPT: "true"}))
    await world.run(minutes=2)
    (hit,) = world.claims
    for _ in range(2):
        await world.host.controllers.interrupt(world.cluster.get(NODE_CLAIM, hit.name), "spot", "why", force=force)
    await world.run(minutes=3)
    assert [left.deleting for left in world.claims if left.name == hit.name] == ([] if goes else [True])
    assert (len(world.running("web")), world.metric("karpenter_nodeclaims_disrupted_total", reason="spot")) == (1, 1)


@virtual
async def test_another_controllers_claim_is_not_interrupted():
    world = Hosted(claim("theirs", nodeClassRef=m.CLASS_REF | {"group": "other.test"}))
    await world.host.controllers.interrupt(world.claims[0], "spot", "why", force=True)
    assert [(left.deleting, left.metadata.annotations) for left in world.claims] == [(False, {})]


@virtual
async def test_an_unavailable_offering_is_not_bought():
    world = Hosted()
    smallest = world.cloud.types[0]
    world.host.controllers.unavailable(map(smallest.key, smallest.offerings))
    world.apply(m.deployment("web", 1))
    await world.run(seconds=20)
    assert world.fleet == ["s4"]


@virtual
async def test_a_refreshed_catalogue_is_used_at_once():
    world = Hosted(m.deployment("big", 1, "20"))
    await world.run(seconds=5)
    world.cloud.types = (*world.cloud.types, m.instance_type("s32", 32, 128, 1.4))
    world.host.controllers.refreshed()
    await world.run(seconds=3)
    assert world.fleet == ["s32"]
