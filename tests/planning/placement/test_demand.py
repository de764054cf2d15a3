import pytest

from nodesmith.api import keys
from nodesmith.planning.disruption.plan import plan_disruption
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.placement.demand import gather_demand
from nodesmith.planning.policy import Policy
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.planning.plans import plan_for

FORCE = {"on-drain-timeout": "Force"}
EXHAUSTED = {"currentHealthy": 2, "desiredHealthy": 2, "expectedPods": 3}
CLOSED = {"currentHealthy": 3, "desiredHealthy": 3, "expectedPods": 3}
OPEN = CLOSED | {"desiredHealthy": 2, "disruptionsAllowed": 1}


def demand(cluster, refused=(), **options):
    with cluster.trial():
        return [state.pod.name for state in gather_demand(cluster, refused, **options)]


def test_a_pod_that_the_scheduler_keeps_refusing_is_no_demand():
    cluster = model.build(model.replicas("web", 2))
    assert demand(cluster, {"Pod-web-0"}) == demand(cluster, {"Pod-web-0"}, untried_too=True) == ["web-1"]


@pytest.mark.parametrize(
    ("pdb", "minutes", "settings", "other", "holds"),
    [
        (EXHAUSTED, 9, {}, {}, True),
        (EXHAUSTED, 10, {}, {}, False),
        (EXHAUSTED, 10, {"drain-timeout": "1h"}, {}, True),
        (OPEN, 60, {}, {}, True),
        (EXHAUSTED, 50, {}, {"grace": "1h"}, False),
        (EXHAUSTED, 57, {}, {"grace": "1h"}, True),
        (EXHAUSTED, 60, FORCE, {}, True),
        (CLOSED, 0, {}, {}, False),
        (CLOSED, 6, FORCE, {}, False),
        (CLOSED, 7, FORCE, {}, True),
        (CLOSED, 0, FORCE | {"max-eviction-attempts": "3"}, {}, True),
        (CLOSED, 60, FORCE, {"annotations": {keys.DO_NOT_DISRUPT: "true"}}, False),
        (CLOSED, 1, {}, {"annotations": {keys.DO_NOT_DISRUPT: "true"}, "terminated": True}, True),
        (CLOSED | {"currentHealthy": 2}, 60, {}, {"unready": True}, False),
        (CLOSED | {"currentHealthy": 2}, 60, {"delete-unready-after": "5m"}, {"unready": True}, True),
    ],
)
def test_a_pod_on_a_deleted_node_holds_a_place_only_if_it_will_leave(pdb, minutes, settings, other, holds):
    claim, node, pod = model.ready_node("a", pods=model.replicas("web", 1, annotations=other.get("annotations")))
    claim["spec"]["terminationGracePeriod"] = other.get("grace")
    if "terminated" in other:
        claim["status"]["conditions"] += model.conditions("InstanceTerminating")
    if "unready" in other:
        pod["status"]["conditions"] = model.conditions("PodScheduled")
    deleted = model.deleting(claim, -60 * minutes)
    cluster = model.build(m.pool(settings=settings), deleted, node, pod, m.pdb("web") | {"status": pdb})
    assert demand(cluster) == ["web-0"] * holds


@pytest.mark.parametrize(("refused", "untried", "counted"), [(1, 49, 1), (1, 50, 51), (0, 50, 0)])
def test_pods_that_a_busy_scheduler_has_yet_to_refuse_count_once_they_are_many(refused, untried, counted):
    fresh = [m.pod(f"fresh-{number}") for number in range(untried)]
    elsewhere = [m.pod(f"other-{number}", schedulerName="other") for number in range(50)]
    assert len(demand(model.build(model.replicas("web", refused), fresh, elsewhere))) == counted


@pytest.mark.parametrize(
    ("scheduler", "age", "counts"),
    [("default-scheduler", 10, True), ("default-scheduler", 600, False), ("yunikorn", 10, False)],
)
def test_an_untried_pod_counts_only_while_kube_scheduler_is_about_to_try_it(scheduler, age, counts):
    pods = (m.pod(f"held-{number}", schedulerName=scheduler) for number in range(60))
    untried = [model.with_metadata(pod, creationTimestamp=model.stamp(-age)) for pod in pods]
    refused = model.replicas("web", 1, schedulerName=scheduler)
    assert len(demand(model.build(refused, untried))) == 1 + 60 * counts
    claim, node = model.ready_node("empty")
    claim["status"]["conditions"] += model.conditions("Consolidatable")
    assert len(plan_disruption(model.build(claim, node, untried[:2]), Policy(), ObservedState()).moves) == (not counts)


@pytest.mark.parametrize("effect", ["NoSchedule", "NoExecute"])
@pytest.mark.parametrize(("history", "launches"), [("nothing", 0), ("daemon", 0), ("pod", 1), ("past pod", 1)])
def test_a_young_nodes_unknown_taint_is_waited_out_only_until_it_has_had_a_workload(effect, history, launches):
    owner = {"daemon": "DaemonSet", "pod": "ReplicaSet"}.get(history)
    claim, node, *pods = model.ready_node("a", age=240, pods=model.replicas("old", bool(owner), owner=owner))
    node["spec"]["taints"] = [{"key": "example.com/bad-disk", "effect": effect}]
    if history == "past pod":
        claim["status"]["lastPodEventTime"] = model.stamp(-60)
    assert len(plan_for(claim, node, pods, model.replicas("web", 1)).launches) == launches


@pytest.mark.parametrize(("ready", "held", "launches"), [(False, True, 0), (False, False, 1), (True, True, 1)])
def test_a_stopping_pod_repels_for_as_long_as_its_dead_node_is_held(ready, held, launches):
    apart = {"affinity": m.apart_from("web", keys.ZONE), "nodeSelector": {keys.ZONE: "za"}}
    old, successor = model.replicas("web", 2, **apart)
    keeper = model.replicas("db", int(held), annotations={keys.DO_NOT_DISRUPT: "true"})
    claim, node, *pods = model.ready_node("a", pods=[model.deleting(old, -600), *keeper])
    node["status"]["conditions"] = [{"type": "Ready", "status": "True" if ready else "Unknown"}]
    assert len(plan_for(model.deleting(claim), model.deleting(node), pods, successor).launches) == launches
