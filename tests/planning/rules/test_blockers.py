"""One row of the table serves the planner, `explain` and the running move."""

import pytest

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.api.kinds import NODE
from nodesmith.api.reasons import Reason
from nodesmith.planning.policy import Policy
from nodesmith.planning.rules import blockers
from nodesmith.planning.rules.blockers import CancellingRule, Cancels
from nodesmith.planning.rules.candidates import DisruptionMethod
from tests.support.cluster import model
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
