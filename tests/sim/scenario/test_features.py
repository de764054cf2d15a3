"""The gated features and the controller's flags, in whole simulations."""

import msgspec
import pytest

from nodesmith.api import keys
from nodesmith.files.errors import InputError
from nodesmith.planning.controller_status import ControllerStatus
from nodesmith.planning.policy import GATES, Policy
from tests.support import manifests as m
from tests.support.sim.simulating import keeping_pool, moments, run, scenario, types_of

ON = dict.fromkeys(GATES, True)
STATIC = m.pool("fixed", m.among(keys.INSTANCE_TYPE, "s2"), m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND), replicas=2)
SPARE = m.stored_template("spare", "3"), m.buffer("spare", replicas=1)
HALF_PRICE = m.overlay("deal", priceAdjustment="-50%")


def test_a_feature_whose_gate_is_off_does_nothing_and_is_named(tmp_path):
    later = scenario({"at": "1m", "apply": {"objects": [HALF_PRICE]}})
    outcome = run(tmp_path, m.node_class(), STATIC, keeping_pool(), *SPARE, later, span="3m")
    assert outcome.launches == 0
    assert outcome.warnings == [
        "nothing is launched or removed for nodepool/fixed without --feature-gates StaticCapacity=true",
        "nothing is changed by nodeoverlay/deal without --feature-gates NodeOverlay=true",
        "no room is kept for capacitybuffer/default/spare without --feature-gates CapacityBuffer=true",
    ]


@pytest.mark.parametrize(("gates", "launches"), [({}, 2), ({"StaticCapacity": False}, 0)])
def test_the_pools_bulletin_sets_what_no_flag_does(tmp_path, gates, launches):
    posted = msgspec.json.encode(ControllerStatus(1, Policy(static_capacity=True))).decode()
    pool = STATIC | {"metadata": {"name": "fixed", "annotations": {keys.CONTROLLER_STATUS: posted}}}
    assert run(tmp_path, pool, span="1m", feature_gates=gates).launches == launches


def test_the_policies_reach_the_controller(tmp_path):
    pool = m.pool("default", m.among(keys.INSTANCE_TYPE, "s2", "s4", minValues=2))
    term = {"weight": 1, "preference": {"matchExpressions": [m.among(keys.ZONE, m.ZONES[2])]}}
    liking = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
    web = m.deployment("web", 1, "3", affinity=liking, resourceClaims=[{"name": "gpu"}])

    def zones(**flags):
        return [node.zone for node in run(tmp_path, pool, web, span="1m", **flags).nodes]

    lenient = {"min_values_policy": "BestEffort", "ignore_dra_requests": False}
    assert zones(min_values_policy="BestEffort") == zones(ignore_dra_requests=False) == []
    assert zones(**lenient) == [m.ZONES[2]] != zones(**lenient, preference_policy="Ignore")
    with pytest.raises(InputError, match="--preference-policy: 'ignore' is neither Respect nor Ignore"):
        zones(preference_policy="ignore")


def test_static_pools_and_buffers_are_scaled_and_deleted(tmp_path):
    steps = scenario(
        {"at": "2m", "scale": {"target": "nodepool/fixed", "replicas": 1}},
        {"at": "4m", "scale": {"target": "capacitybuffer/spare", "replicas": 0}},
        {"at": "8m", "delete": {"target": "capacitybuffer/spare"}},
    )
    outcome = run(tmp_path, STATIC, m.pool(), *SPARE, steps, span="10m", feature_gates=ON)
    assert (outcome.launches, types_of(outcome), outcome.violations) == (3, ["s2"], [])


def test_a_buffer_without_its_room_is_still_waiting(tmp_path):
    outcome = run(tmp_path, m.pool(limits={"cpu": 2}), *SPARE, span="1m", feature_gates=ON)
    assert [(w.object, "limit of 2 cpu" in w.message) for w in outcome.waiting] == [
        ("capacitybuffer/default/spare", True)
    ]


def test_the_bill_follows_an_overlay_from_moment_to_moment(tmp_path):
    steps = scenario(
        {"at": "15m", "patch": {"target": "nodeoverlay/deal", "merge": {"spec": {"priceAdjustment": "+100%"}}}},
        {"at": "30m", "delete": {"target": "nodeoverlay/deal"}},
        nodes=[{"nodePool": "fixed", "instanceType": "s2", "count": 2}],
    )
    cost = run(tmp_path, STATIC, HALF_PRICE, steps, span="1h", feature_gates=ON).cost
    assert (cost.before, cost.peak, cost.after, cost.total) == pytest.approx((0.1, 0.4, 0.2, 0.025 + 0.1 + 0.1))


@pytest.mark.parametrize(
    ("illness", "launches"),
    [
        ({"status": False}, 3),
        ({"status": "Unknown", "for": "9m"}, 2),
        ({"condition": "DiskPressure", "status": True}, 2),
    ],
)
def test_an_unhealthy_node_is_repaired_unless_it_recovers(tmp_path, illness, launches):
    steps = scenario({"at": "2m", "unhealthy": {"nodePool": "fixed", **illness}})
    outcome = run(tmp_path, STATIC, m.deployment("web", 2, "1500m"), steps, feature_gates=ON)
    assert (outcome.launches, outcome.waiting, outcome.violations) == (launches, [], [])
    assert [node.pods for node in outcome.nodes] == [1, 1]
    assert " on node-" in moments(outcome, "step")[0].message


@pytest.mark.parametrize(
    ("step", "complaint"),
    [
        ({"scale": {"target": "nodepool/default", "replicas": 2}}, "has no replicas"),
        ({"patch": {"target": "nodepool/default", "merge": {"spec": {"replicas": 2}}}}, "cannot be added"),
        ({"unhealthy": {"status": True}}, "status: a node whose Ready is True is healthy"),
        ({"unhealthy": {"nodePool": "other"}}, "there is no NodePool other"),
    ],
)
def test_a_mistake_is_named_before_the_run(tmp_path, step, complaint):
    with pytest.raises(InputError, match=complaint):
        run(tmp_path, keeping_pool(), scenario(step))
