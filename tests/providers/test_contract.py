"""What the controllers rely on, put to every provider."""

import asyncio

import pytest

from nodesmith.api import keys
from nodesmith.api.core.selectors import value_problem
from nodesmith.cluster.catalogue import OfferingKey, offerings_for
from nodesmith.providers.kwok.factory import FACTORY as KWOK
from nodesmith.providers.port import InsufficientCapacity
from tests.support.aws.account import account  # noqa: F401
from tests.support.aws.rig import aws_rig
from tests.support.manifests import among, node_class, small_catalogue
from tests.support.providers.provider_rig import rig_for

PLAIN = (among(keys.CAPACITY_TYPE, keys.ON_DEMAND), among(keys.ARCH, "amd64"))


@pytest.fixture(params=["kwok", "aws"])
async def rig(request):
    if request.param == "aws":
        opening = aws_rig(request.getfixturevalue("account"))
    else:
        opening = rig_for(KWOK, node_class(), instance_types=small_catalogue())
    async with opening as opened:
        yield opened


def bought(instance):
    return OfferingKey(*(instance.labels[key] for key in (keys.INSTANCE_TYPE, keys.ZONE, keys.CAPACITY_TYPE)))


def prices_for(claim, rig):
    return {type_.key(offering): offering.price for type_, offering in offerings_for(claim, rig.types)}


async def test_a_launch_is_the_cheapest_that_fits_and_is_as_the_catalogue_says(rig):
    assert rig.types is rig.types
    claim = rig.claim(*PLAIN, requests={"cpu": "3"})
    prices, instance = prices_for(claim, rig), await rig.launch(claim)
    assert prices[bought(instance)] == min(prices.values())
    type_, offering = next(pair for pair in offerings_for(claim, rig.types) if pair[0].key(pair[1]) == bought(instance))
    assert type_.node_labels(offering).items() <= instance.labels.items()
    assert not any(map(value_problem, instance.labels.values()))
    assert (instance.capacity, instance.allocatable) == (type_.capacity, type_.allocatable)
    assert instance.allocatable["cpu"] >= 3000
    assert [(i.provider_id, i.claim_uid) for i in await rig.provider.instances()] == [
        (instance.provider_id, claim.metadata.uid)
    ]


async def test_offerings_to_avoid_are_avoided_and_a_shortage_launches_nothing(rig):
    claim = rig.claim(*PLAIN)
    prices = prices_for(claim, rig)
    for impossible, avoid in [(rig.claim(requests={"cpu": "9000"}), ()), (claim, prices)]:
        with pytest.raises(InsufficientCapacity) as shortage:
            await rig.launch(impossible, avoid)
        assert set(shortage.value.refused) == set(avoid)
    assert await rig.listed() == []
    cheapest = {key for key, price in prices.items() if price == min(prices.values())}
    assert bought(await rig.launch(claim, cheapest)) not in cheapest


async def test_a_claim_gets_one_instance_even_across_a_restart(rig):
    claims = [rig.claim(*PLAIN) for _ in range(3)]
    first = await asyncio.gather(*map(rig.launch, claims))
    assert (await rig.launch(claims[0])).provider_id == first[0].provider_id
    await asyncio.sleep(0.1)  # for kwok's nodes, which are its only record
    await rig.start()
    again = [await rig.launch(claim, avoid=[bought(before)]) for claim, before in zip(claims, first, strict=True)]
    assert [(i.provider_id, bought(i), i.allocatable) for i in again] == [
        (i.provider_id, bought(i), i.allocatable) for i in first
    ]
    assert await rig.listed() == sorted({instance.provider_id for instance in first})
    assert len(await rig.listed()) == 3


async def test_a_new_instance_is_not_drifted_and_termination_can_be_repeated(rig):
    doomed, spared = await rig.running(*PLAIN), await rig.running(*PLAIN)
    await rig.listed()
    assert rig.provider.drift(doomed, rig.node_class) is None
    await rig.terminated(doomed.status.provider_id)
    await rig.start()
    assert await rig.provider.terminate(doomed.status.provider_id)
    assert await rig.listed() == [spared.status.provider_id]
