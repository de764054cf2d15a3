"""Runs side by side, as text."""

import pytest
from msgspec.structs import replace

from nodesmith.report import simulation
from nodesmith.report.comparison import as_text
from nodesmith.sim.outcome import Comparison
from tests.support.report.runs import RECORD, made_up_run, made_up_sweep


def line_of(text, start):
    return next(" ".join(line.split()) for line in text.splitlines() if line.lstrip().startswith(start))


@pytest.mark.parametrize(
    ("harm", "cell", "note"),
    [({"failed": 19}, "Jobs failed", "19 Jobs failed"), ({"waits": 2}, "pods waited", "2 pods waited over 15m")],
)
def test_work_undone_never_looks_like_a_plain_saving(harm, cell, note):
    cheap = made_up_run("spot", 60, 5, **harm)
    text = as_text(Comparison([made_up_run("as given", 100, 9), made_up_run("arm", 90, 9), cheap]))
    assert 'Of the runs that do the most work, "arm" costs least' in text
    assert line_of(text, "arm").startswith("arm $90.00 -10.0% 9 ")
    assert line_of(text, "spot").startswith(f"spot $60.00 -40.0%, but {cell} 5 ")
    assert f"! spot: {note}" in text
    assert f"$60.00, at list prices\n  But               {note}" in simulation.as_text(cheap.outcome)


def test_a_pod_that_waits_in_every_run_is_noted_and_spoils_no_saving():
    text = as_text(Comparison([made_up_run("as given", 100, 9, waits=1), made_up_run("arm", 90, 9, waits=1)]))
    assert line_of(text, "arm").startswith("arm $90.00 -10.0% 9 ")
    assert "! arm: 1 pod waited" in text


def test_the_record_is_what_bills_are_compared_with_and_what_it_lacks_is_not_zero():
    run = made_up_run("as given", 100, 9)
    gappy = replace(RECORD, gap_seconds=600, prices="older prices")
    for text in (as_text(Comparison([run], gappy)), simulation.as_text(replace(run.outcome, recorded=gappy))):
        assert (
            line_of(text, "what really")
            == "what really happened $125.00 not recorded 70 not recorded not recorded 12 2h"
        )
        assert "$100.00  -20.0%" in text
        assert "gaps of 10m" in text
        assert "its bill is at older prices" in text
    unpriced = as_text(Comparison([run], replace(RECORD, cost=None, cost_over_time=[])))
    assert "%" not in unpriced
    assert line_of(unpriced, "what really").startswith("what really happened not recorded")


def test_a_sweep_draws_each_run_at_its_bill_and_moves():
    text = as_text(made_up_sweep())
    plot = [line.partition("|")[2] for line in text.splitlines() if " |" in line]
    places = {
        letter: next((y, line.index(letter)) for y, line in enumerate(plot) if letter in line) for letter in "ABCD"
    }
    assert places == {"B": (11, 60), "A": (8, 12), "C": (6, 6), "D": (2, 0)}
    assert plot[0].endswith("... what really happened")
    assert "! broken: it could not be run: no such pool" in text


def test_equal_runs_and_a_free_one_can_be_drawn():
    runs = [made_up_run("as given", 0, 0), made_up_run("price $1", 0, 0, price=1)]
    assert "$0.0000 |AB\n" in as_text(Comparison(runs))


def test_no_bill_is_compared_with_a_record_that_ends_before_the_runs():
    runs = [made_up_run("as given", 100, 9), made_up_run("arm", 90, 9)]
    text = as_text(Comparison(runs, replace(RECORD, seconds=6 * 3600)))
    assert line_of(text, "what really").startswith("what really happened in 6h $125.00 not recorded")
    assert line_of(text, "arm").startswith("arm $90.00 -10.0% 9 ")
    assert "so no bill is compared with it" in text
