"""What `plan` and `explain` make of pods that are held back, and of successors with new volumes."""

import pytest

from nodesmith.analysis.plan.planner import make_plan
from nodesmith.api import keys
from nodesmith.planning.policy import Policy
from tests.analysis.explain.test_explain import item_for
from tests.cluster.test_volumes import SCRATCH, where
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster import random_cluster as r


@pytest.mark.parametrize(("scheduler", "age"), [("yunikorn", 5), ("default-scheduler", 3600)])
def test_a_pod_that_is_held_back_gets_no_node_and_is_told_why(scheduler, age):
    pod = model.with_metadata(m.pod("held", "8", schedulerName=scheduler), creationTimestamp=model.stamp(-age))
    plan = make_plan(model.build(model.ready_node("a", "s16"), pod), Policy())
    assert (plan.launches, [move.remove for move in plan.moves]) == ([], [["a"]])
    assert any("default/held" in notice for notice in plan.notices)
    (why,) = item_for("pod/default/held", pod).reasons
    assert (why.code, why.message.split()[0]) == ("NotRefused", scheduler)


def test_a_pod_that_outlasts_its_node_is_not_tied_to_its_old_scratch_volume():
    pods = model.replicas("web", 1, volumes=SCRATCH, annotations={keys.DO_NOT_DISRUPT: "true"})
    claim, *rest = model.ready_node("a", pods=pods)
    claim["spec"]["terminationGracePeriod"] = "1h"
    claim["status"]["conditions"] += model.conditions("Drifted")
    rest += r.bound_volume("web-0-v", where(keys.HOSTNAME, "a")), r.storage_class("fast")
    plan = make_plan(model.build(claim, rest), Policy())
    assert [move.remove for move in plan.moves] == [["a"]]
    assert plan.node_count.settled == 1


def test_a_pool_whose_types_attach_too_few_volumes_is_named_beside_the_one_that_launches():
    small = m.pool("small", m.among(keys.INSTANCE_TYPE, "s2"))
    large = m.pool("large", m.among(keys.INSTANCE_TYPE, "s4"))
    limits = {"s2": 1, "s4": 2}
    full = [model.ready_node(t, t, pool="large", taints=[{"key": "t", "effect": "NoSchedule"}]) for t in limits]
    drivers = [r.csi_node(name, {r.DRIVERS[0]: count}) for name, count in limits.items()]
    pod = model.replicas("db", 1, volumes=r.mounts("v", "w")), r.bound_volume("v"), r.bound_volume("w")
    item = item_for("pod/default/db-0", small, large, full, drivers, pod)
    assert ("VolumeAttachLimit", "nodepool/small") in [(why.code, why.object) for why in item.reasons]
