"""Scenarios end with the same bill in the simulator and on a real control plane.

To be quick, they share one sandbox, where each has a pool of its own and workloads that select it.
"""

from collections import Counter

import pytest

from nodesmith.api import keys
from nodesmith.sim.run import simulate
from tests.support import manifests as m
from tests.support.processes.sandbox import eventually, running_sandbox, write_manifests
from tests.support.sim.simulating import SPOT_SHARE, keeping_pool, run, scenario, write_small_catalogue


def on(pool):
    return {"nodeSelector": {keys.NODE_POOL: pool}}


def emptying_pool(name):
    pool = m.pool(name, m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND), after="0s")
    pool["spec"]["disruption"]["consolidationPolicy"] = "WhenEmpty"
    return pool


ZONAL = {"topologySpreadConstraints": [m.spread("zonal", keys.ZONE)]}
CASES = {
    "packed": [keeping_pool("packed"), m.deployment("packed", 12, "1500m", **on("packed"))],
    "zonal": [keeping_pool("zonal", keys.SPOT), m.deployment("zonal", 6, "1", **on("zonal"), **ZONAL)],
    "apart": [keeping_pool("apart"), m.stateful_set("apart", 3, "500m", affinity=m.apart_from("apart"), **on("apart"))],
    "agents": [
        keeping_pool("agents"),
        m.daemon_set("agent", "600m", priorityClassName="system-node-critical", **on("agents")),
        m.deployment("agents", 1, "1500m", **on("agents")),
    ],
    "grown": [keeping_pool("grown"), m.deployment("grown", 1, "1500m", **on("grown"))],
    "shrunk": [emptying_pool("shrunk"), m.deployment("shrunk", 3, "3", host_port=80, **on("shrunk"))],
}
SCALED_TO = {"grown": 6, "shrunk": 1}


def all_run(sandbox):
    workloads = sandbox.items("deployments,statefulsets")
    return workloads and all(w["status"].get("readyReplicas") == w["spec"]["replicas"] for w in workloads)


def bills(sandbox):
    total = Counter()
    for labels in (node["metadata"]["labels"] for node in sandbox.items("nodes")):
        share = SPOT_SHARE if labels[keys.CAPACITY_TYPE] == keys.SPOT else 1
        total[labels[keys.NODE_POOL]] += share * m.PRICES[labels[keys.INSTANCE_TYPE]]
    return total


@pytest.fixture(scope="module")
def real(tmp_path_factory, kubernetes_programs):
    """The bill of each pool at the end, and a dump of the cluster."""
    folder = tmp_path_factory.mktemp("real")
    objects = [m.node_class(), scenario(), *(manifest for case in CASES.values() for manifest in case)]
    arguments = "-f", write_manifests(folder / "in.yaml", *objects), "--instance-types-file-path"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCH_IDLE_DURATION", "2s")  # on a busy machine, a pause between pods must not split a batch
        with running_sandbox(folder, *arguments, write_small_catalogue(folder)) as sandbox:
            sandbox.await_output("Scenario: skipped")
            eventually(lambda: all_run(sandbox))
            for name, replicas in SCALED_TO.items():
                sandbox.kubectl("scale", f"deployment/{name}", f"--replicas={replicas}")
            eventually(lambda: all_run(sandbox))
            eventually(
                lambda: len({p["spec"]["nodeName"] for p in sandbox.items("pods")}) == len(sandbox.items("nodes"))
            )
            kinds = "all,nodes,nodeclaims,nodepools,kwoknodeclasses,configmaps,events,leases"
            (folder / "dump.yaml").write_text(sandbox.kubectl("get", kinds, "-A", "-o", "yaml"))
            return bills(sandbox), folder / "dump.yaml"


@pytest.mark.parametrize("name", CASES)
def test_the_same_bill(tmp_path, real, name):
    scale = {"at": "5m", "scale": {"target": f"deployment/{name}", "replicas": SCALED_TO.get(name)}}
    outcome = run(tmp_path, m.node_class(), *CASES[name], scenario(*[scale] * (name in SCALED_TO)))
    assert outcome.cost.after > 0
    assert outcome.cost.after == pytest.approx(real[0][name], rel=0.05)


def test_a_real_dump_carries_on_as_it_is(tmp_path, real):
    bill, dump = real
    outcome = simulate([dump], catalogue=write_small_catalogue(tmp_path))
    assert outcome.cost.before == pytest.approx(bill.total())
    assert (outcome.timeline, outcome.waiting, outcome.violations, outcome.warnings) == ([], [], [], [])
