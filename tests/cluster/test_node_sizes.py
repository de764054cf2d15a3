"""What the planner learns of real nodes' sizes, and for how long."""

from dataclasses import replace

import pytest

from nodesmith.api import keys
from nodesmith.api.core.quantity import format_resources
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.planning.plans import claims_for, launched, plan_for

GIB = m.GIB
ESTIMATED = replace(m.instance_type("e4", 4, 15, 0.2), nominal_memory=16 * GIB, revision="1")


def real_node(name="real", *, drifted="", full=True, **sizes):
    claim, node = model.ready_node(name, "e4", types=[ESTIMATED])
    for part in ("capacity", "allocatable"):
        node["status"][part] |= format_resources({r.replace("_", "-"): n for r, n in sizes.items()})
    claim["status"]["conditions"] += [c | {"reason": drifted} for c in model.conditions("Drifted") if drifted]
    return [claim, node, *([model.bound(m.pod(f"on-{name}", "4"), name)] if full else [])]


def size_in(cluster):
    table = cluster.catalogues.table(model.CLASS)
    return table.size(table.types[0])


def restock(cluster, type_):
    cluster.catalogues.update({model.CLASS: (type_,)})
    model.apply(cluster)


@pytest.mark.parametrize("restarted", [False, True])
def test_a_claim_that_is_packed_to_the_real_size_is_not_bought_again_while_it_boots(restarted):
    known, pods = real_node(memory=15800 * 2**20), model.replicas("web", 2, memory="7800Mi")
    (claim,) = claims_for(plan_for(known, pods, types=[ESTIMATED]))
    for stage in (claim, launched(claim, ESTIMATED, ESTIMATED.offerings[0])):
        assert plan_for(stage, [] if restarted else known, pods, types=[ESTIMATED]).launches == []


def test_a_booting_node_is_as_small_as_its_type_turns_out_to_be():
    pods = model.replicas("web", 2, memory="7Gi")
    (claim,) = claims_for(plan_for(pods, types=[ESTIMATED]))
    cluster = model.build(launched(claim, ESTIMATED, ESTIMATED.offerings[0]), pods, types=[ESTIMATED])
    model.apply(cluster, real_node(memory=13 * GIB))
    assert len(plan_provisioning(cluster, Policy(), ObservedState()).launches) == 1


@pytest.mark.parametrize("still_running", [False, True])
@pytest.mark.parametrize(
    ("edited", "disk", "pods"),
    [
        (replace(ESTIMATED, offerings=ESTIMATED.offerings[:2]), 17, 20),  # nothing of the class has changed
        (replace(ESTIMATED, revision="2"), 20, 110),
        (replace(ESTIMATED, allocatable=ESTIMATED.allocatable | {"ephemeral-storage": 200 * GIB}), 200, 110),
    ],
)
def test_a_learned_size_lasts_until_the_class_changes(edited, disk, pods, still_running):
    node = real_node(ephemeral_storage=17 * GIB, pods=20, full=False)
    cluster = model.build(node, types=[ESTIMATED])
    if not still_running:
        model.remove(cluster, node)
    restock(cluster, edited)
    assert (size_in(cluster)["ephemeral-storage"], size_in(cluster)["pods"]) == (disk * GIB, pods)


@pytest.mark.parametrize("mib", [15800, 15000])
@pytest.mark.parametrize(("drifted", "pods"), [("AMIDrift", 110), ("NodePoolDrifted", 20)])
def test_a_node_that_drifts_from_its_class_takes_back_all_that_it_taught_but_its_memory(drifted, pods, mib):
    sizes = {"memory": mib * 2**20, "pods": 20}
    cluster = model.build(real_node(**sizes), types=[ESTIMATED])
    model.apply(cluster, real_node(drifted=drifted, **sizes))
    assert (size_in(cluster)["memory"], size_in(cluster)["pods"]) == (sizes["memory"], pods)


def test_a_node_from_before_an_edit_of_the_class_teaches_no_more():
    cluster = model.build(real_node(pods=20), types=[ESTIMATED])
    restock(cluster, replace(ESTIMATED, revision="2"))
    model.apply(cluster, real_node(drifted="NodePoolDrifted", pods=20))
    assert size_in(cluster)["pods"] == 110


@pytest.mark.parametrize(("seen", "launches"), [(False, 1), (True, 2)])
def test_a_memory_limit_holds_however_large_the_nodes_turn_out(seen, launches):
    other = real_node(memory=15300 * 2**20) if seen else []
    for manifest in other[:2]:
        manifest["metadata"]["labels"][keys.NODE_POOL] = "other"
    pool = m.pool(limits={"memory": "30Gi"})
    assert len(plan_for(pool, other, model.replicas("web", 3, "4"), types=[ESTIMATED]).launches) == launches
