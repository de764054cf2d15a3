import math
import weakref
from dataclasses import replace

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_POOL, POD
from nodesmith.controllers.metrics.queues import SchedulerMetrics
from nodesmith.controllers.metrics.state import register_state_metrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.sim.observer import USER
from tests.support.controllers.bench import Bench, virtual
from tests.support.manifests import GIB, node_class, pod, pool


def scrape(bench, name, /, **labels):
    families = text_string_to_metric_families(generate_latest(bench.ctx.metrics.snapshot()).decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return [sample.value for sample in samples if labels.items() <= sample.labels.items()]


def watched():
    bench = Bench()
    register_state_metrics(bench.ctx)
    return bench


def set_ready(bench, key, status):
    bench.server.set_conditions(POD, key, [{"type": "Ready", "status": status}], USER, phase="Running")


@virtual
async def test_nodes_and_their_pods():
    bench = watched()
    labels = {keys.NODE_POOL: "default", keys.ZONE: "za", "karpenter.kwok.sh/instance-family": "c"}
    bench.add_node("n", labels, capacity={"cpu": "4100m"}, allocatable={"cpu": "4"})
    bench.add_node("foreign", capacity={"cpu": "4", "ephemeral-storage": "1Gi"})
    bench.add_claim("n", providerID="kwok://n")
    bench.add_claim("booting", providerID="kwok://booting", conditions=[{"type": "Launched", "status": "True"}])
    agent = pod("agent", "500m", nodeName="n", requests={"x.test/gpu": "1"})
    agent["metadata"]["ownerReferences"] = [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "ds", "uid": "1"}]
    bench.add(node_class(), agent, pod("web", "1500m", nodeName="n"), pod("done", "1", nodeName="n"), pod("waiting"))
    bench.patch(POD, "default/done", status={"phase": "Succeeded"})
    await bench.settle(60)

    node = {"node_name": "n", "managed": "true", "nodepool": "default", "zone": "za", "instance_family": "c"}
    amounts = {"allocatable": 4, "system_overhead": 0.1, "total_pod_requests": 2, "total_daemon_requests": 0.5}
    for name, cores in amounts.items():
        assert scrape(bench, f"karpenter_nodes_{name}", resource_type="cpu", **node) == [cores]
    for name in ("total_pod_limits", "total_daemon_limits"):
        assert scrape(bench, f"karpenter_nodes_{name}", resource_type="x.test/gpu", **node) == [1]
    assert scrape(bench, "karpenter_nodes_allocatable", managed="false", resource_type="ephemeral_storage") == [GIB]
    assert scrape(bench, "karpenter_nodes_current_lifetime_seconds", **node) == [60]
    assert scrape(bench, "karpenter_cluster_utilization_percent", resource_type="cpu") == [25]
    assert scrape(bench, "karpenter_cluster_state_node_count") == [3]
    assert scrape(bench, "operator_nodeclaim_status_condition_count", name="booting", type="Launched") == [1]
    owner = "/apis/apps/v1/namespaces/default/daemonsets/ds"
    assert scrape(bench, "karpenter_pods_state", name="agent", owner=owner, node="n", zone="za", managed="true") == [1]
    assert scrape(bench, "karpenter_pods_state", name="waiting", scheduled="false", phase="Pending") == [1]

    bench.server.delete(POD, "default/waiting", USER)
    await bench.settle()
    for name in ("state", "unbound_time_seconds"):
        assert scrape(bench, f"karpenter_pods_{name}", name="waiting") == []


@virtual
async def test_a_bad_limit_hides_only_itself():
    bench = watched()
    bench.add(pool(limits={"cpu": "1e1.5", "memory": "2Gi"}))
    bench.patch(NODE_POOL, "default", status={"resources": {"cpu": "2500m"}})
    await bench.settle()
    assert scrape(bench, "karpenter_nodepools_limit", nodepool="default") == [2 * GIB]
    assert scrape(bench, "karpenter_nodepools_usage", nodepool="default", resource_type="cpu") == [2.5]


@virtual
async def test_a_watch_that_is_down_shows():
    bench = watched()
    await bench.settle()
    assert scrape(bench, "karpenter_cluster_state_synced") == [1]
    bench.ctx.store.lost_watch(POD)
    assert scrape(bench, "karpenter_cluster_state_synced") == [0]
    await bench.settle(20)
    assert scrape(bench, "karpenter_cluster_state_unsynced_time_seconds") == [20]


@virtual
async def test_a_start_is_counted_once_and_only_if_the_pod_was_seen_waiting():
    bench = watched()
    bench.add(pod("new"), pod("old", nodeName="n"))
    set_ready(bench, "default/old", "True")
    await bench.settle(10)
    assert scrape(bench, "karpenter_pods_unbound_time_seconds") == [10]
    bench.server.bind("default/new", "n", USER)
    await bench.settle(5)
    assert scrape(bench, "karpenter_pods_unbound_time_seconds") == []
    assert scrape(bench, "karpenter_pods_unstarted_time_seconds") == [15]
    for status in ("False", "True", "False", "True"):
        set_ready(bench, "default/new", status)
        await bench.settle(5)
    assert scrape(bench, "karpenter_pods_bound_duration_seconds_sum") == [10]
    assert scrape(bench, "karpenter_pods_startup_duration_seconds_sum") == [20]
    assert scrape(bench, "karpenter_pods_startup_duration_seconds", quantile="0.99") == [20]
    assert scrape(bench, "karpenter_pods_startup_duration_seconds_count") == [1]
    assert scrape(bench, "karpenter_pods_unstarted_time_seconds") == []


@virtual
async def test_a_snapshot_is_untouched_by_later_changes():
    bench = watched()
    bench.add(pod("early"))
    await bench.settle()
    snapshot = bench.ctx.metrics.snapshot()
    bench.add(pod("late"))
    await bench.settle()
    text = generate_latest(snapshot).decode()
    assert ('name="early"' in text, 'name="late"' in text) == (True, False)
    assert scrape(bench, "karpenter_pods_state") == [1, 1]


@virtual
async def test_the_gauges_of_single_objects_can_be_turned_off():
    bench = Bench()
    register_state_metrics(replace(bench.ctx, settings=Settings(object_gauges=False)))
    bench.add(node_class(), pool("solo", limits={"cpu": "1"}), pod("solo"))
    await bench.settle()
    assert b"solo" not in generate_latest(bench.ctx.metrics.snapshot())
    assert scrape(bench, "karpenter_cluster_state_node_count") == [0]


@virtual
async def test_a_summarys_quantiles_cover_the_last_ten_minutes_and_its_totals_all():
    bench = Bench()
    summary = bench.ctx.metrics.summary("waits", "Waits.", ["pool"], bench.ctx.clock).labels("a")
    summary.observe(1000)
    await bench.settle(601)
    assert all(map(math.isnan, scrape(bench, "waits", pool="a")))
    for amount in range(100, 0, -1):
        summary.observe(amount)
    assert scrape(bench, "waits", pool="a") == [1, 50, 90, 99, 100]
    assert (scrape(bench, "waits_count"), scrape(bench, "waits_sum")) == ([101], [6050])


@virtual
async def test_a_summary_lets_go_of_what_is_too_old_to_count():
    class Amount(float):
        pass  # unlike a float, it can be watched by a weak reference

    bench = Bench()
    summary = bench.ctx.metrics.summary("waits", "Waits.", clock=bench.ctx.clock)
    held = weakref.WeakSet()
    for minute in range(60):
        held.add(amount := Amount(minute))
        summary.observe(amount)
        await bench.settle(61)
    assert sorted(held) == list(range(50, 60))


@virtual
async def test_a_plan_that_is_being_made_shows_its_age():
    bench = Bench()
    with SchedulerMetrics(bench.ctx.metrics, lambda: 0).planning():
        await bench.settle(7)
        assert scrape(bench, "karpenter_scheduler_unfinished_work_seconds") == [7]
    assert scrape(bench, "karpenter_scheduler_unfinished_work_seconds") == [0]
    assert scrape(bench, "karpenter_scheduler_scheduling_duration_seconds_sum") == [7]
