"""Beside Karpenter, a canary launches only for the pods that Karpenter cannot host."""

import pytest

from nodesmith.api import keys, kinds
from nodesmith.cluster.model import Cluster
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from tests.support import manifests as m
from tests.support.cluster.model import CLASS, NOW, SMALL, apply, conditions, deleting, ready_node, replicas

TAINTED = {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}
PICKS_CANARY = {"nodeSelector": {keys.NODE_POOL: "canary"}}


def theirs(*requirements, ready=True, template=None, **options):
    template = {"nodeClassRef": m.CLASS_REF | {"group": "theirs.test"}} | (template or {})
    status = {"conditions": conditions("Ready") if ready else []}
    return m.pool("theirs", *requirements, template=template, **options) | {"status": status}


def plan(*manifests, canary=True):
    cluster = Cluster(kinds.KWOK_NODE_CLASS)
    cluster.catalogues.update({CLASS: SMALL})
    apply(cluster, m.pool("canary"), *manifests, now=NOW)
    return plan_provisioning(cluster, Policy(canary=canary), ObservedState())


@pytest.mark.parametrize(
    ("pool", "pod", "launches"),
    [
        (theirs(), {}, 0),
        (theirs(limits={"cpu": "0"}), {}, 0),
        (theirs(template=TAINTED), {"tolerations": [{"operator": "Exists"}]}, 0),
        (theirs(m.among("team", "a", "b")), {"nodeSelector": {"team": "a"}}, 0),
        (theirs(), PICKS_CANARY, 1),
        (theirs(template=TAINTED), {}, 1),
        (theirs(m.among(keys.INSTANCE_TYPE, "s2")), {}, 1),
        (theirs(m.among(keys.ZONE, "za")), {"nodeSelector": {keys.ZONE: "zb"}}, 1),
        (theirs(ready=False), {}, 1),
        (deleting(theirs()), {}, 1),
    ],
)
def test_a_pod_is_left_to_a_pool_of_karpenters_that_can_host_it(pool, pod, launches):
    result = plan(pool, replicas("web", 1, "3", **pod))
    assert len(result.launches) == launches
    left = [(why.code, why.object) for item in result.unschedulable for why in item.reasons]
    assert left == [("LeftToKarpenter", "nodepool/theirs")] * (1 - launches)


@pytest.mark.parametrize(("pod", "launches"), [({}, 0), (PICKS_CANARY, 1)])
def test_so_is_a_pod_whose_node_is_being_deleted(pod, launches):
    claim, *rest = ready_node("old", pool="canary", pods=replicas("web", 1, "3", **pod))
    assert len(plan(theirs(), deleting(claim), rest).launches) == launches


def test_only_a_canary_stands_back():
    assert len(plan(theirs(), replicas("web", 1, "3"), canary=False).launches) == 1
