"""What a pool buys beyond its pending pods' needs."""

import pytest

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.planning.plans import bought, plan_for

# A larger node costs a little less for each CPU, and an r has twice the memory of an m.
TYPES = (
    *(m.instance_type(f"m{cpu}", cpu, 4 * cpu, 0.05 * cpu + 0.001) for cpu in (2, 4, 8, 16, 32)),
    *(m.instance_type(f"r{cpu}", cpu, 8 * cpu, 0.065 * cpu + 0.001) for cpu in (2, 4, 8)),
)
FOR_PENDING_PODS = {keys.PLANNED_FOR: '{"version":1,"pods":{}}'}


def buys(pods, nodes, pool=None, **newest):
    """`nodes` full m8 nodes are there already, and other keywords describe one of them."""

    def full(number, **options):
        pods = model.replicas(f"base{number}", 8, "1", memory="4Gi")
        return model.ready_node(f"n{number}", "m8", pods=pods, types=TYPES, **options)

    fleet = [full(number, **(newest if number == 0 else {})) for number in range(nodes)]
    return bought(plan_for(pool or m.pool(), fleet, pods, types=TYPES))


@pytest.mark.parametrize(("nodes", "types"), [(0, ["r2"]), (2, ["r2"]), (20, ["m4"])])
def test_a_large_pool_buys_the_shape_whose_spare_room_its_usual_pods_can_use(nodes, types):
    # An r2 is cheaper, but the pod would leave it memory and no CPU.
    assert buys(model.replicas("cache", 1, "1900m", memory="9Gi"), nodes) == types


@pytest.mark.parametrize(
    ("newest", "types"),
    [
        ({"age": 60, "annotations": FOR_PENDING_PODS}, ["m8"]),
        ({"age": 3600, "annotations": FOR_PENDING_PODS}, ["m2"]),
        ({"age": 60, "annotations": FOR_PENDING_PODS | {keys.REPLACES: "a-move"}}, ["m2"]),
    ],
)
def test_a_pool_that_is_growing_buys_ahead_by_a_share_of_its_size(newest, types):
    assert buys(model.replicas("web", 1, "1", memory="4Gi"), 20, **newest) == types


def test_a_very_large_pool_buys_ahead_for_only_so_many_pods():
    assert buys(model.replicas("web", 1, "1", memory="4Gi"), 150, age=60, annotations=FOR_PENDING_PODS) == ["m16"]


@pytest.mark.parametrize(
    "pool",
    [
        m.pool(settings={"eviction-price": "0"}),
        m.pool(after="Never"),
        m.pool(limits={"cpu": "162"}),
    ],
)
def test_no_room_is_bought_ahead_at_a_price_of_0_without_consolidation_or_past_a_limit(pool):
    assert buys(model.replicas("web", 1, "1", memory="4Gi"), 20, pool, age=60, annotations=FOR_PENDING_PODS) == ["m2"]


@pytest.mark.parametrize("rule", [{"affinity": m.apart_from("apart")}, {"host_port": 80}])
def test_pods_that_need_a_node_each_get_no_spare_room(rule):
    pods = model.replicas("apart", 3, "1", memory="4Gi", **rule)
    assert buys(pods, 20, age=60, annotations=FOR_PENDING_PODS) == ["m2"] * 3


def test_the_launches_of_one_batch_share_one_allowance():
    pods = model.replicas("web", 3, "1", memory="4Gi", topologySpreadConstraints=[m.spread("web", keys.ZONE)])
    assert buys(pods, 20, age=60, annotations=FOR_PENDING_PODS) == ["m2", "m4", "m8"]


@pytest.mark.parametrize(("nodes", "types"), [(0, ["m2", "m4", "m8"]), (20, ["m16"])])
def test_a_large_pool_pays_a_little_more_for_fewer_nodes(nodes, types):
    assert buys(model.replicas("web", 14, "1", memory="4Gi"), nodes) == types
