"""One row of the table serves the planner, `explain` and the running move."""

import pytest

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.api.annotations import ROLL, FailedNode, RollRecord
from nodesmith.api.kinds import NODE, NODE_POOL
from nodesmith.api.reasons import Reason
from nodesmith.planning.policy import Policy
from nodesmith.planning.rules import blockers
from nodesmith.planning.rules.blockers import CancellingRule, Cancels
from nodesmith.planning.rules.candidates import DisruptionMethod
from nodesmith.planning.rules.rolls import halt_of, template_of
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.controllers.layouts import Layout
from tests.support.controllers.moves import oversized
from tests.support.controllers.world import virtual


def _frozen(source):
    if "frozen" in source.node_object.metadata.labels:
        yield Reason("Frozen", "it is frozen")


@pytest.fixture
def add_row(monkeypatch):
    def add(**options):
        row = CancellingRule(_frozen, DisruptionMethod.UNDERUTILIZED, **options)
        monkeypatch.setattr(blockers, "BLOCKERS", (*blockers.BLOCKERS, row))
        blockers.rows_for.cache_clear()

    yield add
    blockers.rows_for.cache_clear()


@pytest.mark.parametrize(("pods", "blocked"), [(1, True), (0, False)])
def test_explain_gives_a_new_row_for_the_methods_that_it_names(add_row, pods, blocked):
    add_row()
    cluster = model.build(model.ready_node("a", "s16", pods=model.replicas("web", pods), labels={"frozen": "yes"}))
    item, *_ = make_explanation(cluster, Policy()).items
    assert ("Frozen" in {why.code for why in item.reasons}) == blocked


@pytest.mark.parametrize("cancels", Cancels)
@virtual
async def test_a_new_row_rolls_a_move_back_and_keeps_the_next_from_starting(add_row, cancels):
    add_row(cancels=cancels)
    world, big = await oversized()
    await world.until(lambda: world.launches)
    world.patch(NODE, big, {"metadata": {"labels": {"frozen": "yes"}}})
    await world.run(minutes=10)
    assert [line["why"] for line in world.rollbacks] == ["it is frozen"]
    assert (world.staying(), world.evictions, world.fleet) == ({"Frozen"}, [], ["s16"])


@virtual
async def test_a_halted_roll_does_not_cancel_a_removal_that_it_does_not_block():
    world = Layout()
    (node,) = await world.add_nodes("s4")
    await world.place(node, m.deployment("web", 1, "3", tolerations=[{"operator": "Exists", "effect": "NoExecute"}]))
    halt = RollRecord(1, template_of(world.cluster.get(NODE_POOL, "default")), 1, (FailedNode("", "", ""),) * 3)
    world.patch(NODE_POOL, "default", {"metadata": {"annotations": ROLL.entry(halt)}})
    await world.thaw()
    assert halt_of(world.cluster.get(NODE_POOL, "default"))
    world.cluster.nodes.set_unhealthy(node, "Ready", "Unknown", None)
    await world.run(minutes=62)
    assert world.rollbacks == []
    assert all(claim.deleting for claim in world.claims if claim.status.node_name == node)
