"""Neither consolidation nor pending pods keep going back to spot that is taken away."""

from datetime import timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_POOL
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.inputs.objects import DEFAULT_START
from nodesmith.planning.controller_status import (
    INTERRUPTION,
    OfferingFailure,
    next_failure,
    recently_failed,
    spot_of,
    status_of,
)
from nodesmith.sim.cluster.cloud import Shortage
from tests.controllers.provisioning.test_launch_failures import spot_claim
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout
from tests.support.controllers.world import virtual
from tests.support.sim.simulating import moments, run, scenario

ONE_SPOT = m.pool(
    "default",
    m.among(keys.ZONE, "za"),
    m.among(keys.INSTANCE_TYPE, "s2"),
    m.among(keys.CAPACITY_TYPE, keys.SPOT, keys.ON_DEMAND),
)
SPOT_S2 = OfferingKey("s2", "za", keys.SPOT)


def test_the_wait_doubles_and_is_forgiven():
    setback, now, waits = None, DEFAULT_START, []
    for gap in (0, 1, 16, 31, 61, 24 * 60):
        now += timedelta(minutes=gap)
        setback = next_failure(setback, SPOT_S2, INTERRUPTION, now)
        waits.append((setback.avoided_until - now) / timedelta(minutes=1))
    assert waits == [15, 15, 30, 60, 120, 15]


def test_an_offering_that_is_interrupted_after_every_launch_is_tried_a_few_times_a_day(tmp_path):
    story = scenario({"interrupt": {"afterEachLaunch": "3m"}}, {"at": "6h", "every": "1h", "restartController": {}})
    outcome = run(tmp_path, ONE_SPOT, m.deployment("web", 1, "1"), story, span="24h")
    assert 3 <= sum(launch.capacity_type == keys.SPOT for launch in moments(outcome, "launch")) <= 8
    assert outcome.violations == []


@virtual
async def test_after_a_shortage_it_waits_says_so_and_goes_back():
    world = Layout(ONE_SPOT, m.deployment("web", 1, "1"), types=[m.instance_type("s2", 2, 8, 0.1, spot=0.04)])
    world.cluster.provider.shortages.append(Shortage(capacity_type=keys.SPOT))
    await world.run(minutes=1)
    world.cluster.provider.shortages.clear()
    await world.run(minutes=12)
    assert (world.launches, world.staying()) == (1, {"OfferingShunned"})
    assert [setback.offering for setback in status_of(world.cluster.get(NODE_POOL, "default")).setbacks] == [SPOT_S2]
    await world.run(minutes=5)
    assert [claim.metadata.labels[keys.CAPACITY_TYPE] for claim in world.claims] == [keys.SPOT]


def markets(outcome):
    return {node.capacity_type for node in outcome.nodes if node.pods}


def pool_of(*capacity_types, name="default", **spec):
    return m.pool(name, m.among(keys.CAPACITY_TYPE, *capacity_types), **spec)


FLAPPING = {"interrupt": {"afterEachLaunch": "3m"}}


@pytest.mark.parametrize(
    "pools", [[pool_of(keys.SPOT, keys.ON_DEMAND)], [pool_of(keys.SPOT, weight=9), pool_of(keys.ON_DEMAND, name="b")]]
)
def test_pods_leave_spot_when_every_type_and_zone_is_taken_back(tmp_path, pools):
    story = scenario(FLAPPING, {"at": "20m", "every": "20m", "restartController": {}})
    outcome = run(tmp_path, *pools, m.deployment("web", 1, "1"), story, span="3h")
    assert sum(launch.capacity_type == keys.SPOT for launch in moments(outcome, "launch")) <= 7
    assert (markets(outcome), outcome.violations) == ({keys.ON_DEMAND}, [])


def test_a_pod_that_needs_spot_gets_it_each_time_and_takes_no_other_pod_along(tmp_path):
    pools = pool_of(keys.SPOT, weight=9), pool_of(keys.ON_DEMAND, name="b")
    bound = m.deployment("bound", 1, "3", nodeSelector={keys.CAPACITY_TYPE: keys.SPOT})
    outcome = run(tmp_path, *pools, bound, m.deployment("web", 1, "3"), scenario(FLAPPING), span="1h")
    assert outcome.time_pending.longest < 120
    assert sum(launch.capacity_type == keys.SPOT for launch in moments(outcome, "launch")) > 8
    assert keys.ON_DEMAND in markets(outcome)


def test_occasional_interruptions_keep_pods_on_spot(tmp_path):
    story = scenario({"at": "10m", "every": "45m", "interrupt": {}})
    outcome = run(tmp_path, pool_of(keys.SPOT, keys.ON_DEMAND), m.deployment("web", 1, "1"), story, span="4h")
    assert {launch.capacity_type for launch in moments(outcome, "launch")} == {keys.SPOT}


def test_restarts_do_not_start_the_count_of_losses_again(tmp_path):
    story = scenario(FLAPPING, {"at": "5m", "every": "7m", "restartController": {}})
    outcome = run(tmp_path, pool_of(keys.SPOT, keys.ON_DEMAND), m.deployment("web", 1, "1"), story, span="25m")
    assert [launch.capacity_type for launch in moments(outcome, "launch")] == [*[keys.SPOT] * 3, keys.ON_DEMAND]


def test_one_move_at_a_time_goes_back_to_spot_until_a_node_has_lasted(tmp_path):
    pool = m.pool("default", m.among(keys.CAPACITY_TYPE, keys.SPOT, keys.ON_DEMAND), m.among(keys.INSTANCE_TYPE, "s2"))
    pool["spec"]["disruption"]["budgets"] = [{"nodes": "1"}]
    story = scenario({"interrupt": FLAPPING["interrupt"] | {"notice": "0s"}})
    outcome = run(tmp_path, pool, m.deployment("web", 6, "1500m"), story, span="70m")
    bought = "".join(launch.capacity_type[0] for launch in moments(outcome, "launch"))
    assert bought.rpartition("o" * 6)[2] == "so"  # since all six last left spot, one has gone back and been lost
    assert (markets(outcome), outcome.violations) == ({keys.ON_DEMAND}, [])


@pytest.mark.parametrize(
    ("launches", "zones"),
    [
        ([], set()),
        ([("za", 50)], {"za", "zb"}),
        ([("za", 20)], set()),
        ([("za", 20), ("za", 55)], set()),
        ([("za", 20), ("zb", 55)], {"zb"}),
        ([("zc", 55)], set()),
    ],
)
def test_spot_that_was_left_is_on_trial_until_its_first_new_node_has_lasted(launches, zones):
    """Two zones were left at minute 0, and it is now minute 60."""
    minute = timedelta(minutes=1)
    left = [OfferingFailure(spot_of(zone), INTERRUPTION, DEFAULT_START, 1) for zone in ("za", "zb")]
    claims = [spot_claim(zone, DEFAULT_START + at * minute) for zone, at in launches]
    found = recently_failed(left, DEFAULT_START + 60 * minute, [m.instance_type("s2", 2, 8, 0.1, spot=0.04)], claims)
    assert set(found) == {OfferingKey("s2", zone, keys.SPOT) for zone in zones}
