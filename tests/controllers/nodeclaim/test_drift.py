from dataclasses import replace
from random import Random

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import KWOK_NODE_CLASS, NODE_CLAIM, NODE_POOL
from nodesmith.api.reasons import Reason
from nodesmith.kube.port import Refused
from tests.support import manifests as m
from tests.support.controllers.world import World, claim, idle_pool, virtual

NO_DISRUPTION = [{"nodes": "0"}]


async def one_node():
    world = World(m.pool(budgets=NO_DISRUPTION), m.deployment("web", 1))
    await world.run(minutes=2)
    return world


def edit(world, **template):
    world.patch(NODE_POOL, "default", {"spec": {"template": template}})


def reasons(world):
    return [(found := made.status.condition("Drifted")) and found.reason for made in world.claims]


def ever_drifted(world):
    return {made.name: found for _, made in world.versions(NODE_CLAIM) if (found := made.status.condition("Drifted"))}


@virtual
async def test_it_follows_an_edit_and_its_undoing_and_survives_a_restart_unwritten():
    world = await one_node()
    edit(world, metadata={"labels": {"team": "a"}})
    await world.until(lambda: reasons(world) == ["NodePoolDrifted"], seconds=1)
    await world.restart(down_seconds=5)
    world.network.requests.clear()
    await world.run(minutes=11)
    assert [write for write in world.network.writes if write.kind is NODE_CLAIM] == []
    assert "label team" in world.events("Drifted")[0]
    edit(world, metadata=None)
    await world.until(lambda: reasons(world) == [None], seconds=1)


@virtual
async def test_a_claim_whose_node_has_not_joined_drifts_too():
    world = World(m.pool(budgets=NO_DISRUPTION), m.deployment("web", 1))
    await world.until(lambda: world.instances)
    edit(world, spec={"requirements": [m.among(keys.INSTANCE_TYPE, "s16")]})
    await world.until(lambda: reasons(world)[0] == "RequirementsDrifted", seconds=2)
    assert world.nodes == []


@virtual
async def test_many_claims_follow_an_edit_at_once_with_one_write_each():
    world = World(idle_pool(), *(claim(f"n{number}", pool="default") for number in range(200)))
    await world.run(minutes=2)
    world.network.requests.clear()
    edit(world, spec={"requirements": [m.among(keys.INSTANCE_TYPE, "s4")]})
    await world.run(seconds=1)
    assert reasons(world) == ["RequirementsDrifted"] * 200
    assert len([write for write in world.network.writes if write.kind is NODE_CLAIM]) == 200


@virtual
async def test_an_invalid_pool_neither_drifts_nor_forgives():
    world = await one_node()
    invalid = [m.among("a", "b c")]
    for requirements, expected in (
        (invalid, None),
        ([m.among("a", "b")], "RequirementsDrifted"),
        (invalid, "RequirementsDrifted"),
    ):
        edit(world, spec={"requirements": requirements})
        await world.run(seconds=5)
        assert reasons(world) == [expected]


@virtual
async def test_a_type_that_leaves_the_catalogue_drifts_after_an_hour_but_an_empty_catalogue_never():
    world = await one_node()
    world.cloud.types = m.small_catalogue()[1:]
    await world.run(minutes=57)
    assert reasons(world) == [None]
    await world.until(lambda: reasons(world) == ["InstanceTypeNotFound"], seconds=8 * 60)
    world.cloud.types = ()
    await world.run(minutes=5)
    assert reasons(world) == [None]


@virtual
async def test_the_providers_own_reasons():
    world = await one_node()
    world.cloud.drifted[world.claims[0].status.provider_id] = Reason("SubnetDrifted", "its subnet is gone")
    await world.run(minutes=5)
    assert reasons(world) == ["SubnetDrifted"]
    world.cloud.image = "v2"
    world.patch(KWOK_NODE_CLASS, "default", {"spec": {"nodeRegistrationDelay": "1s"}})
    world.apply(claim("new", pool="default"))
    await world.until(lambda: reasons(world)[0] == "ImageDrifted", seconds=1)
    await world.run(minutes=1)
    assert reasons(world) == ["ImageDrifted", None]


@virtual
async def test_a_new_claim_does_not_drift_while_the_pools_annotation_lags():
    world = await one_node()
    (old,) = world.claims

    def refuse(request):
        if request.kind is NODE_POOL and "annotations" in (request.body or {}).get("metadata", {}):
            raise Refused("not now", 403)

    world.network.before.append(refuse)
    edit(world, metadata={"labels": {"team": "a"}})
    world.apply(m.deployment("big", 1, "3"))
    await world.run(minutes=2)
    world.network.before.clear()
    await world.run(minutes=2)
    assert (len(world.claims), list(ever_drifted(world))) == (2, [old.name])


def labelled(type_, **labels):
    """Only its more expensive offerings carry the labels."""
    extra = [replace(offering, price=2 * offering.price, labels=labels) for offering in type_.offerings[:2]]
    return replace(type_, offerings=(*type_.offerings, *extra))


TYPES = (
    m.instance_type("c2", 2, 4, 0.08, spot=0.03, labels={"family": "c", "cores": "2"}),
    labelled(m.instance_type("m4", 4, 16, 0.19, labels={"family": "m", "cores": "4"}), rack="1"),
    m.instance_type("a4", 4, 16, 0.15, zones=("zc",), labels={"cores": "4", keys.ARCH: "arm64"}),
    labelled(m.instance_type("m8", 8, 32, 0.4, spot=0.2, labels={"family": "m", "cores": "8"}), rack="2"),
)
VALUES = {
    keys.ZONE: m.ZONES,
    keys.REGION: ("north", "south"),
    keys.CAPACITY_TYPE: ("spot", "on-demand"),
    "beta.kubernetes.io/arch": ("amd64", "arm64"),
    "failure-domain.beta.kubernetes.io/zone": m.ZONES,
    "failure-domain.beta.kubernetes.io/region": ("north", "south"),
    "family": ("c", "m"),
    "cores": ("2", "4", "8"),
    "rack": ("1", "2"),
    "team": ("x", "y", "z"),
    "tier": ("0", "1", "2", "7"),
}


def random_requirement(random, operators):
    key = random.choice(list(VALUES))
    value = random.choice(VALUES[key])
    operator = random.choice(["In", "NotIn", "Exists", "DoesNotExist", *(operators if value.isdigit() else ())])
    values = {"In": sorted({value, random.choice(VALUES[key])}), "Exists": [], "DoesNotExist": []}
    return {"key": key, "operator": operator, "values": values.get(operator, [value])}


def random_pool_and_pods(random, name):
    requirements = [random_requirement(random, ("Gt", "Lt", "Gte", "Lte")) for _ in range(random.randrange(5))]
    labels = {key: random.choice(VALUES[key]) for key in random.sample(list(VALUES), random.randrange(3))}
    yield m.pool(name, *requirements, labels=labels, budgets=NO_DISRUPTION)
    for number in range(3):
        term = [m.among(keys.NODE_POOL, name), *(random_requirement(random, ("Gt", "Lt")) for _ in range(number))]
        yield m.pod(f"{name}-{number}", "1500m", affinity=m.on_nodes(term))


@pytest.mark.parametrize("seed", range(4))
@virtual
async def test_no_planned_claim_is_born_drifted(seed):
    random = Random(seed)
    world = World(*(made for number in range(25) for made in random_pool_and_pods(random, f"p{number}")), types=TYPES)
    await world.run(seconds=20)
    assert len(world.instances) >= 5
    assert ever_drifted(world) == {}
