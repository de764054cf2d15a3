"""Which of several offerings a launch takes, and which others its claim lists."""

from collections import Counter
from dataclasses import replace

import pytest

from nodesmith.api import keys, kinds
from nodesmith.cluster.catalogue import InstanceSurcharges, InstanceType, Offering, offerings_for
from nodesmith.planning.launch.launches import FallbackLimits
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.launch.planner import LaunchPlanner
from nodesmith.planning.placement.pending import pending_groups
from nodesmith.planning.placement.placer import Placer
from nodesmith.planning.policy import Policy
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster.random_cluster import GPU
from tests.support.controllers.world import World, virtual
from tests.support.planning.plans import allowed_values, bought, claims_for, plan_for
from tests.support.sim.simulating import run, scenario

ALONE = {"affinity": m.apart_from("web")}


def full(name, zone, pool="default", size="s2"):
    return model.ready_node(name, size, zone=zone, pool=pool, pods=[m.pod(name, size[1:])])


def first_choices(plan, types):
    return [
        t.key(o) for claim in claims_for(plan) for t, o in offerings_for(m.typed(kinds.NODE_CLAIM, claim), types)[:1]
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_types_at_one_price_the_newer_is_planned_and_launched(order):
    types = [replace(m.instance_type(f"m{n}", 2, 8, 0.096), generation=n) for n in (5, 6)][::order]
    plan = plan_for(model.replicas("web", 1, "1"), types=types)
    assert bought(plan) == ["m6"]
    assert first_choices(plan, types) == [plan.launches[0].offering]
    assert allowed_values(plan.launches[0], keys.INSTANCE_TYPE) == ["m5", "m6"]


@pytest.mark.parametrize(
    "options",
    [{}, {"topologySpreadConstraints": [m.spread("web", keys.ZONE)]}, {"affinity": m.near("web", keys.ZONE)}],
    ids=["free", "spread", "together"],
)
@pytest.mark.parametrize("least", m.ZONES)
def test_of_equal_zones_the_one_where_the_pool_has_least_is_taken(least, options):
    own = [full(zone, zone, size="s2" if zone == least else "s4") for zone in m.ZONES]
    strangers = [full(f"other-{n}", least, pool="other") for n in range(5)]
    plan = plan_for(own, strangers, model.replicas("web", 1, "1", **options))
    assert [key.zone for key in first_choices(plan, model.SMALL)] == [plan.launches[0].offering.zone] == [least]


def test_a_cheaper_zone_beats_an_emptier_one():
    offerings = tuple(Offering(zone, keys.ON_DEMAND, 0.1 if zone == "za" else 0.11) for zone in m.ZONES)
    types = [replace(model.SMALL[0], offerings=offerings)]
    assert plan_for(full("a", "za"), model.replicas("web", 1, "1"), types=types).launches[0].offering.zone == "za"


@virtual
async def test_nodes_even_out_over_the_zones_within_a_batch_and_across_batches():
    world = World(m.deployment("web", 4, "1", **ALONE))
    for replicas in (5, 6, 9):
        await world.run(seconds=15)  # the last are still booting
        world.scale("web", replicas)
    await world.run(minutes=3)
    assert Counter(machine.offering.zone for machine in world.launched) == dict.fromkeys(m.ZONES, 3)


def test_extras_make_fewer_nodes_worth_a_costlier_type():
    def types(extras):
        plain = m.instance_type("small", 2, 8, 0.1), m.instance_type("large", 4, 16, 0.205)
        return [replace(t, offerings=tuple(replace(o, extras=extras) for o in t.offerings)) for t in plain]

    manifests = m.pool(settings=m.EVERY_SAVING), model.replicas("web", 2, "2")
    assert bought(plan_for(*manifests, types=types(InstanceSurcharges()))) == ["small", "small"]
    (launch,) = plan_for(*manifests, types=types(InstanceSurcharges(0.01, 0.005))).launches
    assert (launch.offering.instance_type, launch.price) == ("large", pytest.approx(0.22))


METAL = replace(m.instance_type("metal", 32, 128, 0.05), specialised=True)
WITH_GPU = replace(m.instance_type("gpu", 8, 32, 0.05, extended={GPU: 1}), specialised=True)
RESERVED = replace(METAL, offerings=(Offering("za", keys.RESERVED, 1e-7, reservation_size=1),))


@pytest.mark.parametrize(
    ("special", "pods", "options", "expected"),
    [
        (METAL, model.replicas("web", 1, "1"), {}, ["s2"]),
        (METAL, model.replicas("web", 2, "1", affinity=m.near("web")), {}, ["s2"]),
        (METAL, model.replicas("web", 3, "1", topologySpreadConstraints=[m.spread("web", keys.ZONE)]), {}, ["s2"] * 3),
        (METAL, model.replicas("web", 1, "20"), {}, ["metal"]),
        (METAL, model.replicas("web", 1, "1", nodeSelector={keys.INSTANCE_TYPE: "metal"}), {}, ["metal"]),
        (
            METAL,
            model.replicas("web", 1, "9"),
            {"unavailable": map(model.SMALL[3].key, model.SMALL[3].offerings)},
            ["metal"],
        ),
        (RESERVED, model.replicas("web", 1, "1"), {}, ["metal"]),
        (WITH_GPU, model.replicas("web", 1, "1"), {}, ["s2"]),
        (WITH_GPU, [model.replicas("ml", 1, "1", requests={GPU: "1"}), model.replicas("web", 4, "1")], {}, ["gpu"]),
    ],
)
def test_a_specialised_type_is_bought_only_for_pods_that_need_it(special, pods, options, expected):
    plan = plan_for(pods, types=[special, *model.SMALL], **options)
    assert bought(plan) == expected
    for launch in plan.launches:
        assert (special.name in allowed_values(launch, keys.INSTANCE_TYPE)) == (expected == [special.name])


def replacement(types, below):
    cluster = model.build(model.replicas("web", 1, "1"), types=types)
    groups = pending_groups(list(cluster.unbound), preferences=True, soft_taints=False)
    with cluster.trial():
        options = LaunchOptions(cluster, list(cluster.pools.values()), groups)
        (launch,) = LaunchPlanner(Placer(cluster), options, groups, Policy()).buy((), FallbackLimits(below)).values()
    return [allowed_values(launch, key) for key in (keys.CAPACITY_TYPE, keys.ZONE, keys.INSTANCE_TYPE)]


def priced(name, on_demand, *spot):
    """A spot price of None is a zone that does not sell it."""
    offerings = [Offering(zone, keys.ON_DEMAND, on_demand) for zone in m.ZONES]
    offerings += (
        Offering(zone, keys.SPOT, usd or on_demand, bool(usd)) for zone, usd in zip(m.ZONES, spot, strict=True)
    )
    return InstanceType(name, {}, model.SMALL[0].capacity, model.SMALL[0].allocatable, tuple(offerings))


OTHERS = [priced(f"t{n}", 0.15, 0.05, 0.06, 0.07) for n in range(4)]
EVERY_TYPE, ZONES = ["best", *(t.name for t in OTHERS)], list(m.ZONES)


@pytest.mark.parametrize(
    ("types", "below", "expected"),
    [
        ([priced("best", 0.09, 0.03, 0.04, 0.04)], 0.1, [["spot"], ZONES, EVERY_TYPE]),
        ([priced("best", 0.15, 0.03, 0.04, 0.04)], 0.1, [["spot"], ZONES, EVERY_TYPE]),
        ([priced("best", 0.15, 0.03, 0.04, None)], 0.1, [["spot"], ZONES, EVERY_TYPE]),
        ([priced("best", 0.15, 0.03, 0.04, 0.12)], 0.1, [["spot"], ["za", "zb"], EVERY_TYPE]),
        (
            [priced("best", 0.15, 0.03, 0.04, 0.04), priced("costly", 0.2, 0.05, 0.05, 0.12)],
            0.1,
            [["spot"], ZONES, EVERY_TYPE],
        ),
        ([priced("best", 0.09, 0.03, 0.04, 0.04)], 0.5, [["on-demand", "spot"], ZONES, EVERY_TYPE]),
    ],
    ids=["one-on-demand", "no-on-demand", "unlisted-zone", "costly-zone", "costly-type", "all-cheaper"],
)
def test_a_spot_replacement_keeps_every_type_and_zone_that_is_cheap_enough(types, below, expected):
    assert replacement([*types, *OTHERS], below) == expected


def test_a_static_pools_empty_nodes_stay_even_over_the_zones_when_they_drift(tmp_path):
    pool = m.pool("default", m.among(keys.INSTANCE_TYPE, "s2"), replicas=6, budgets=[{"nodes": "1"}])
    edit = {
        "at": "5m",
        "patch": {"target": "nodepool/default", "merge": {"spec": {"template": {"metadata": {"labels": {"a": "b"}}}}}},
    }
    outcome = run(tmp_path, pool, scenario(edit), span="30m", feature_gates={"StaticCapacity": True})
    assert (outcome.launches, Counter(node.zone for node in outcome.nodes)) == (12, dict.fromkeys(m.ZONES, 2))
