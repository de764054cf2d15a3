"""The table of a move's phases, and the runner's way through it."""

from dataclasses import replace
from itertools import groupby

import pytest

from nodesmith.controllers.disruption import runner
from nodesmith.controllers.disruption.phases import PHASES, Phase, Requeue, next_phase
from nodesmith.controllers.disruption.registry import Rollback
from tests.support.controllers.moves import oversized
from tests.support.controllers.world import virtual


def reachable(start, through=PHASES):
    """The phases that one or more transitions lead to."""
    found, todo = set(), [start]
    while todo:
        if (phase := todo.pop()) in through:
            todo += PHASES[phase].leads_to - found
            found |= PHASES[phase].leads_to
    return found


def test_every_phase_has_a_row_and_is_reachable():
    assert {*PHASES, Phase.DONE} == {Phase.MARKING, *reachable(Phase.MARKING)} == set(Phase)


@pytest.mark.parametrize("phase", PHASES)
def test_a_move_can_end_from_every_phase_and_repeats_none_without_a_deadline(phase):
    assert Phase.DONE in reachable(phase)
    assert PHASES[phase].deadline or phase not in reachable(phase)


@pytest.mark.parametrize("phase", [phase for phase in PHASES if phase not in (Phase.FINISHING, Phase.ROLLING_BACK)])
def test_a_move_can_roll_back_until_it_has_ended(phase):
    assert next_phase(phase, Rollback("Paused", "it was paused")) is Phase.ROLLING_BACK


def test_the_planners_turn_is_held_only_at_the_start_and_never_through_a_wait():
    holding = {phase for phase, rule in PHASES.items() if rule.holds_turn}
    assert not any(PHASES[phase].deadline for phase in holding)
    assert all(holding.isdisjoint(PHASES[phase].leads_to) for phase in PHASES.keys() - holding)


@pytest.mark.parametrize(
    ("phase", "outcome", "message"),
    [
        (Phase.MARKING, Phase.EVICTING, "MARKING does not lead to EVICTING"),
        (Phase.AWAITING_SUCCESSORS, Requeue(Phase.DELETING, "", 1), "does not lead to DELETING"),
        (Phase.ROLLING_BACK, Rollback("Paused", ""), "does not lead to ROLLING_BACK"),
        (Phase.LAUNCHING, Requeue(Phase.AWAITING_TAINT, "", 1), "LAUNCHING has no deadline"),
    ],
)
def test_what_the_table_does_not_allow_is_refused(phase, outcome, message):
    with pytest.raises(ValueError, match=message):
        next_phase(phase, outcome)


@pytest.fixture
def visited(monkeypatch):
    """Gives the names of the phases that have run, in order."""
    seen = []

    def noted(phase, outcome):
        seen.append(phase.name)
        return next_phase(phase, outcome)

    monkeypatch.setattr(runner, "next_phase", noted)
    return lambda: " ".join(name for name, _ in groupby(seen))


@virtual
async def test_a_replacement_goes_through_the_phases_in_order(visited):
    world, _ = await oversized()
    await world.settles()
    preparing = "MARKING LAUNCHING AWAITING_TAINT AWAITING_REPLACEMENTS"
    draining = "EVICTING AWAITING_SUCCESSORS EVICTING AWAITING_DETACHED"
    assert visited() == f"{preparing} {draining} EVICTING DELETING FINISHING"


@virtual
async def test_a_wait_that_passes_its_rows_deadline_rolls_the_move_back(visited, monkeypatch):
    row = replace(PHASES[Phase.AWAITING_REPLACEMENTS], deadline=lambda _, why: Rollback("LaunchFailed", why))
    monkeypatch.setitem(PHASES, Phase.AWAITING_REPLACEMENTS, row)
    world, _ = await oversized()
    await world.run(minutes=1)
    assert visited() == "MARKING LAUNCHING AWAITING_TAINT AWAITING_REPLACEMENTS ROLLING_BACK"
    assert not world.evictions
