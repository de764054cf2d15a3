"""Drains small enough to reason about by hand."""

import pytest

from nodesmith.api import keys
from nodesmith.planning.moves.pods import vacate
from nodesmith.planning.proof.counting import CountingProof
from nodesmith.planning.proof.problem import DrainProblem
from nodesmith.planning.proof.search import OrderSearch
from nodesmith.planning.proof.waves import find_waves, largest_safe_wave
from tests.support import manifests as m
from tests.support.cluster.model import bound, build, deleting, plain_node, replicas
from tests.support.drains.brute_force import Drain, stranding, tainted

TOLERANT = {"tolerations": [{"operator": "Exists"}]}


def node(name, cpu, *pods, zone="za", **labels):
    labels = {keys.ZONE: zone} | labels
    return [plain_node(name, cpu, labels=labels), [bound(pod, name) for some in pods for pod in some]]


def problem_of(cluster, reserved=None):
    """The pods of the node `source` are one move's, and those of `other` another's."""
    evictions = {name: vacate(cluster, [cluster.nodes[name]]) for name in ("source", "other") if name in cluster.nodes}
    pods = {name: [eviction.pod for eviction in own] for name, own in evictions.items()}
    problem = DrainProblem(cluster, pods, lambda move_id, node: True, reserved)
    return problem, evictions["source"], problem.totals - problem.count("source", pods["source"])


def waves_of(*manifests, reserved=()):
    """Each wave as its apps, with a `!` before each node that is fenced."""
    cluster = build(manifests)
    problem, evictions, rivals = problem_of(cluster, {cluster.nodes[name]: "other" for name in reserved})
    waves = find_waves(CountingProof(problem), "source", evictions, rivals)
    return waves and [
        " ".join([*(t.pod.pod.metadata.labels["app"] for t in wave.evictions), *(f"!{n.name}" for n in wave.fences)])
        for wave in waves
    ]


def two_three_three(*free_cpus):
    source = node("source", "8", replicas("two", 1, "2"), replicas("three", 2, "3"))
    return [source, *(node(f"free-{n}", free) for n, free in enumerate(free_cpus))]


@pytest.mark.parametrize(
    ("free_cpus", "waves"),
    [
        (("2800m", "6800m"), ["three three", "two"]),
        (("8",), ["two three three"]),
        (("3", "3", "3"), ["two three three"]),
        (("2800m", "5900m"), None),
        (("1900m", "7900m"), None),
        (("5", "3"), ["three three", "two"]),
    ],
)
def test_pods_of_2_3_and_3_cpu(free_cpus, waves):
    assert waves_of(two_three_three(*free_cpus)) == waves


def test_all_at_once_they_could_be_stranded_so_only_the_large_go_first():
    cluster = build(two_three_three("2800m", "6800m"))
    source = cluster.nodes["source"]
    with tainted(cluster, [source]):
        assert "bind two-0 to free-1" in stranding(cluster, Drain([source], [source.workloads]))
    problem, evictions, nobody = problem_of(cluster)
    wave = largest_safe_wave(CountingProof(problem), "source", evictions, nobody, nobody)
    assert [eviction.pod.pod.name for eviction in wave.evictions] == ["three-0", "three-1"]


def needs_a_fence(**options):
    source = node("source", "8", replicas("three", 1, "3", **options), replicas("two", 2, "2", **options))
    return source, node("small", "3"), node("large", "4")


def test_with_no_safe_order_the_harmful_node_is_fenced():
    assert waves_of(needs_a_fence()) == ["three !large", "two", "two"]


@pytest.mark.parametrize(
    "options", [{"tolerations": [{"key": keys.FENCE, "operator": "Exists"}]}, {"schedulerName": "another"}]
)
def test_no_fence_is_planned_for_pods_that_would_ignore_it(options):
    assert waves_of(needs_a_fence(**options)) is None


def test_a_pod_that_may_come_back_must_be_safe_against_every_other():
    large, small = replicas("large", 1, "3", **TOLERANT), replicas("small", 1, "2", **TOLERANT)
    assert waves_of(node("source", "8", large, small), node("a", "3"), node("b", "2")) is None
    assert waves_of(node("source", "8", large, small), node("a", "3"), node("b", "3")) == ["large small"]


@pytest.mark.parametrize(("stopping", "waves"), [(False, ["web"]), (True, None)])
def test_a_terminating_pod_meets_no_affinity(stopping, waves):
    [db] = replicas("db", 1)
    source = node("source", "4", replicas("web", 1, affinity=m.near("db", keys.ZONE)))
    assert waves_of(source, node("full", "100m", [deleting(db, 600) if stopping else db]), node("roomy", "4")) == waves


@pytest.mark.parametrize(("avoided", "waves"), [("cache", ["web"]), ("db", None)])
def test_a_rival_that_cannot_share_a_node_can_still_close_a_zone(avoided, waves):
    web = replicas("web", 1, nodeSelector={"team": "web"}, affinity=m.apart_from(avoided, keys.ZONE))
    db = replicas("db", 1, nodeSelector={"team": "db"})
    sources = node("source", "4", web, zone="zb"), node("other", "4", db, zone="zc")
    assert waves_of(sources, node("a", "4", team="web"), node("b", "4", team="db")) == waves


def test_a_move_cannot_count_on_another_s_replacement():
    layout = node("source", "4", replicas("web", 1)), node("other", "4", replicas("db", 1)), node("new", "4")
    assert waves_of(layout) == ["web"]
    assert waves_of(layout, reserved=["new"]) is None


def test_the_search_is_not_lost_among_orders_that_cannot_matter():
    sizes = [700, 600, 500, 500, 400, 400, 300, 300, 300, 250, 250]
    pods = [replicas(f"app{n}", 1, f"{size}m", affinity=m.apart_from(f"app{n}")) for n, size in enumerate(sizes)]
    cluster = build(node("source", "8", *pods), [node(name, "1500m") for name in "abc"])
    evictions, nodes = vacate(cluster, [cluster.nodes["source"]]), [cluster.nodes[name] for name in "abc"]
    assert len(OrderSearch(cluster, evictions, nodes, set(nodes)).placements()) == len(sizes)
