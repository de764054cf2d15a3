"""Overlays narrow what a claim lists, but never so far that minValues keeps a pod waiting."""

from random import Random

import pytest

from nodesmith.api import keys, kinds
from nodesmith.cluster.model import Change
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.planning.plans import allowed_values

NAMES = ("s2", "s4", "s8", "s16")


def plan_with(overlays, least, cpu):
    cluster = model.build(
        [m.pool("default", m.among(keys.INSTANCE_TYPE, *NAMES, minValues=least)), model.replicas("a", 1, cpu)]
    )
    changes = (Change(kinds.NODE_OVERLAY, o["metadata"]["name"], m.typed(kinds.NODE_OVERLAY, o)) for o in overlays)
    cluster.catch_up(changes, cluster.now)
    return plan_provisioning(cluster, Policy(), ObservedState())


def test_a_zone_that_overlays_make_costlier_and_larger_is_left_out():
    za = m.among(keys.ZONE, "za")
    cards = m.overlay("cards", za, m.among(keys.INSTANCE_TYPE, "s4", "s8"), capacity={"example.com/card": "2"})
    (launch,) = plan_with([m.overlay("costly", za, priceAdjustment="+40%", weight=1), cards], 2, "3").launches
    assert len(allowed_values(launch, keys.INSTANCE_TYPE)) >= 2
    assert "za" not in allowed_values(launch, keys.ZONE)


@pytest.mark.parametrize("seed", range(60))
def test_a_pod_that_fits_enough_types_is_launched_for(seed):
    random = Random(seed)

    def overlay(weight):
        places = m.among(keys.ZONE, *random.sample(m.ZONES, 2)[: random.randint(1, 2)])
        types = m.among(keys.INSTANCE_TYPE, *random.sample(NAMES, random.randint(1, 4)))
        change = random.choice(
            [{"capacity": {"example.com/card": "2"}}, *({"priceAdjustment": p} for p in ("+300%", "-70%"))]
        )
        return m.overlay(f"o{weight}", places, types, weight=weight, **change)

    least = random.choice((2, 3))
    (launch,) = plan_with([overlay(weight) for weight in (1, 2, 3)], least, "3").launches
    assert len(allowed_values(launch, keys.INSTANCE_TYPE)) >= least
