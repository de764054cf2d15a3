"""What the objective makes of a move: its cost, and when it pays."""

from datetime import timedelta
from random import Random

import pytest

from nodesmith.api import keys
from nodesmith.api.annotations import IDLE, RECENT_MOVES, SURGE, IdleRecord, RecentMovesRecord, SurgeRecord
from nodesmith.api.karpenter import EMPTY, UNDERUTILIZED
from nodesmith.planning.disruption.eviction_costs import USUAL_PRICE, default_price
from nodesmith.planning.disruption.objective import Objective
from nodesmith.planning.disruption.pool_limits import PoolWeights
from nodesmith.planning.moves.move import Move, PodPlacement
from tests.support import manifests as m
from tests.support.cluster import model

HOUR = timedelta(hours=1)
# On a node that is not ours. With it, no eviction takes the workload down.
SIBLING = [model.plain_node("other"), model.bound(model.replicas("web", 1, first=1)[0], "other")]


def node(name, pods, *, quiet=0, idle=None, instance_type="s4"):
    """A node whose last pod came or left `quiet` seconds ago."""
    claim, *rest = model.ready_node(name, instance_type, pods=pods, annotations=IDLE.entry(idle) if idle else {})
    claim["status"]["lastPodEventTime"] = model.stamp(-quiet)
    return [claim, *rest]


def full(name):
    return node(name, model.replicas(name, 4, "1", memory="4Gi"))


def cluster_of(*nodes, price="0.1", moved=None):
    """`moved` gives by workload in how many hours its moves will be forgotten."""
    pool = m.pool(settings={} if price is None else {"eviction-price": price})
    forgotten = {f"replicaset/default/{name}": model.NOW + hours * HOUR for name, hours in (moved or {}).items()}
    pool["metadata"]["annotations"] |= RECENT_MOVES.entry(RecentMovesRecord(1, forgotten))
    return model.build(pool, nodes)


def objective(cluster, ahead=timedelta(0)):
    return Objective(cluster, PoolWeights(cluster), ahead)


def appraise(cluster, saving, ahead=timedelta(0), reason=UNDERUTILIZED, host=None):
    source = cluster.nodes["a"]
    placement = PodPlacement(on_existing={cluster.nodes[host]: source.workloads} if host else {})
    return objective(cluster, ahead).appraise(Move(reason, (source,), placement, saving))


@pytest.mark.parametrize(
    ("options", "dollars"),
    [
        ({}, 0.1),
        ({"annotations": {keys.DISRUPTION_COST: str(2**28)}}, 0.3),
        ({"annotations": {keys.POD_DELETION_COST: str(2**27)}}, 0.2),
        ({"annotations": {keys.DISRUPTION_COST: "0", keys.POD_DELETION_COST: str(2**27)}}, 0.1),
        ({"annotations": {keys.DISRUPTION_COST: str(-(2**31))}}, 0),
        ({"annotations": {keys.DISRUPTION_COST: str(2**31 - 1)}}, 1),
        ({"annotations": {keys.DISRUPTION_COST: "dear"}}, 0.1),
        ({"priority": 2**25}, 0.2),
        # It has run for an hour on a quarter of a node that costs $0.19.
        ({"restartPolicy": "OnFailure"}, 0.1 + 5 * 0.19 / 4),
    ],
)
def test_what_one_eviction_costs(options, dollars):
    cluster = cluster_of(node("a", model.replicas("web", 1, "1", **options)), SIBLING)
    assert objective(cluster).eviction_cost(cluster.nodes["a"]) == pytest.approx(dollars)


@pytest.mark.parametrize(("hours", "times"), [(-1, 1), (12, 1.5156), (24, 3), (48, 67)])
def test_a_workload_that_was_moved_lately_costs_more(hours, times):
    cluster = cluster_of(node("a", model.replicas("web", 1)), SIBLING, moved={"web": hours, "other": 48})
    assert objective(cluster).eviction_cost(cluster.nodes["a"]) == pytest.approx(0.1 * times, rel=1e-3)


@pytest.mark.parametrize(("average_pod", "price"), [(0.001, 0.0015), (0.1, USUAL_PRICE), (30, 1.5), (0, 0)])
def test_the_default_price_neither_swamps_cheap_pods_nor_vanishes_beside_dear_ones(average_pod, price):
    assert default_price(average_pod) == pytest.approx(price)


def test_the_default_follows_what_the_pods_use_and_not_what_their_node_wastes():
    pods = model.replicas("web", 2, "100m")
    prices = [objective(cluster_of(node("a", pods, instance_type=t), price=None)) for t in ("s4", "s8")]
    assert prices[0].eviction_price("default") == pytest.approx(prices[1].eviction_price("default"), rel=0.1)


@pytest.mark.parametrize(
    ("price", "saving", "reason", "waits"),
    [
        ("0.1", 0.001, UNDERUTILIZED, True),
        ("0", 0.001, UNDERUTILIZED, False),
        ("0.1", 0.001, EMPTY, False),
        ("0.1", 0.19, UNDERUTILIZED, False),
        ("100", 0.19, UNDERUTILIZED, True),
    ],
)
def test_a_clear_win_starts_at_once_and_so_does_any_saving_at_a_price_of_0(price, saving, reason, waits):
    cluster = cluster_of(node("a", model.replicas("web", 1)), price=price)
    assert bool(appraise(cluster, saving, reason=reason).wait) == waits


def test_a_wait_says_the_saving_and_the_cost():
    wait = appraise(cluster_of(node("a", model.replicas("web", 3)), moved={"web": 24}), 0.0123).wait
    assert wait.message == (
        "removing it would save $0.012 an hour, and moving 3 pods would cost $0.90, counting recent moves, "
        "so it waits until that pays"
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_move_pays_at_the_time_that_its_wait_gives_and_not_before(seed):
    random = Random(seed)
    policy = random.choice(["Always", "Always", "OnFailure"])
    pods = [model.replicas("web", random.randint(1, 9)), model.replicas("task", 1, "10m", restartPolicy=policy)]
    nodes = node("a", pods, quiet=random.randint(0, 600)), *(full(f"n{i}") for i in range(random.randint(0, 9)))
    cluster = cluster_of(*nodes, price=random.choice(["0.5", "3"]), moved={"web": random.uniform(0, 70)})
    saving = random.uniform(0.03, 0.19)
    ahead = appraise(cluster, saving).wait.until - model.NOW
    assert appraise(cluster, saving, ahead).wait is None
    assert appraise(cluster, saving, ahead - timedelta(seconds=3)).wait


def test_a_saving_that_is_less_than_the_work_gathered_meanwhile_has_no_time():
    cluster = cluster_of(node("a", model.replicas("task", 1, "2", restartPolicy="OnFailure")))
    wait = appraise(cluster, 0.09).wait
    assert (wait.until, wait.message.rpartition(": ")[2]) == (None, "its pods gather work too fast for that to pay")


def test_room_that_has_long_been_unused_counts_and_room_that_has_just_come_free_does_not():
    def waits(source_hours, host_hours):
        def half_idle(name, hours):
            pods = model.replicas(name, 2, "1", memory="4Gi")
            return node(name, pods, idle=IdleRecord(1, 0.5, model.NOW - hours * HOUR))

        cluster = cluster_of(half_idle("a", source_hours), half_idle("b", host_hours), price="0.45")
        return bool(appraise(cluster, 0.19, host="b").wait)

    assert [waits(10, 10), waits(10, 0), waits(0, 10), waits(0, 0)] == [False, True, True, True]


def test_a_saving_is_expected_to_last_in_a_pool_with_much_spare_room_or_no_change():
    def gain(*others, quiet=0):
        idle = IdleRecord(1, 0.98, model.NOW)
        return appraise(cluster_of(node("a", model.replicas("web", 1), quiet=quiet, idle=idle), *others), 0.19).gain

    assert gain(*(full(f"n{i}") for i in range(20))) < 0 < gain() < gain(quiet=3600)


def test_a_move_that_fills_stranded_room_gains_more_than_one_that_fills_usable_room():
    def gain(host):
        source = node("a", model.replicas("web", 1, "1900m"))
        stranded = node("stranded", model.replicas("cache", 1, "2", memory="15Gi"))
        usable = node("usable", model.replicas("api", 1, "2", memory="8Gi"))
        return appraise(cluster_of(source, stranded, usable, full("n")), 0.19, host=host).gain

    assert gain("stranded") > gain("usable")


def test_waiting_counts_for_a_node_that_costs_far_less_than_the_rest_of_its_pool():
    types = (*model.SMALL, m.instance_type("cheap", 4, 16, 0.02))
    idle = IDLE.entry(IdleRecord(1, 0.98, model.NOW - 24 * HOUR))
    cheap = model.ready_node("a", "cheap", pods=model.replicas("web", 1), annotations=idle, types=types)
    cluster = model.build(m.pool(settings={"eviction-price": "0.1"}), cheap, full("n"), SIBLING, types=types)
    assert appraise(cluster, 0.02).wait is None


@pytest.mark.parametrize(("surge", "waits"), [(True, False), (False, True)])
def test_only_the_excess_that_a_rollback_has_left_waits_for_no_price(surge, waits):
    record = SURGE.entry(SurgeRecord(1, ("a",), {"cpu": 4000})) if surge else {}
    nodes = node("a", model.replicas("web", 1)), model.ready_node("new", annotations=record)
    cluster = model.build(m.pool(settings={"eviction-price": "50"}, limits={"cpu": "4"}), nodes)
    assert bool(appraise(cluster, 0.19).wait) == waits


def test_a_price_that_means_never_gives_a_wait_without_a_time():
    cluster = cluster_of(node("a", model.replicas("web", 9)), price="1e308", moved={"web": 90})
    assert appraise(cluster, 0.19).wait.until is None


def job_pod(job, number=0):
    (pod,) = model.replicas(job, 1, "10m", first=number, owner="Job", restartPolicy="OnFailure")
    pod["metadata"]["ownerReferences"][0]["apiVersion"] = "batch/v1"
    return pod


def job_wait(finished, running=1, **spec):
    """The wait of a node whose pod of Job `work` has run for an hour. `finished` has other pods' Jobs and minutes."""
    jobs = [
        *(model.owned(m.job(name, **spec), "CronJob", "nightly") for name in ("work", "earlier")),
        m.job("unrelated"),
    ]
    done = []
    for number, (job, minutes) in enumerate(finished, running):
        ready = {"type": "Ready", "status": "False", "lastTransitionTime": model.stamp()}
        status = {"phase": "Succeeded", "startTime": model.stamp(-60 * minutes), "conditions": [ready]}
        done.append(job_pod(job, number) | {"status": status})
    source = node("a", [job_pod("work", number) for number in range(running)])
    return appraise(cluster_of(jobs, done, source), 0.19).wait


@pytest.mark.parametrize(
    ("finished", "minutes_left"),
    [
        ([("work", 64)], 20),
        ([("work", 1), ("work", 64), ("work", 900)], 20),
        ([("earlier", 80)], 40),
        ([("earlier", 80), ("work", 64)], 20),
        ([("work", 150)], None),  # it has most of its work ahead
        ([("work", 30)], None),  # it is long overdue
        ([("unrelated", 64)], None),
    ],
)
def test_a_pod_is_nearly_done_by_the_time_that_those_before_it_took(finished, minutes_left):
    wait = job_wait(finished)
    assert ((wait.until - model.NOW).seconds // 60 if wait.code == "JobNearlyDone" else None) == minutes_left


@pytest.mark.parametrize(("running", "completions", "left_to_finish"), [(1, 99, True), (2, 2, True), (2, 99, False)])
def test_a_queue_with_several_pods_on_the_node_is_not_awaited(running, completions, left_to_finish):
    wait = job_wait([("work", 64)], running, pods=2, completions=completions)
    assert (wait.code == "JobNearlyDone") == left_to_finish
