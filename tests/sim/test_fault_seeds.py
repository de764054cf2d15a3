"""A few seeds of each kind. benchmarks/fault_seeds.py runs thousands."""

import pytest

from nodesmith.controllers.nodeclaim.garbage import GarbageCollector
from tests.support.faults.features import FEATURES
from tests.support.faults.runs import SCHEDULERS, Trial, run_trial


@pytest.mark.parametrize("seed", range(16))
def test_faults_break_no_promise(seed):
    outcome = run_trial(Trial(seed))
    assert not outcome.problems, str(outcome)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("seed", range(3))
def test_a_steady_workload_goes_quiet_with_no_rebuy(seed, scheduler):
    outcome = run_trial(Trial(seed, scheduler, faults=False, steady=True))
    assert not outcome.problems, str(outcome)


@pytest.mark.parametrize("steady", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_the_gated_features_break_no_promise(seed, steady):
    outcome = run_trial(Trial(seed, faults=not steady, steady=steady, features=FEATURES))
    assert not outcome.problems, str(outcome)


def test_moves_side_by_side_leave_no_successor_only_a_buffers_room():
    outcome = run_trial(Trial(39, faults=False, steady=True, features=("buffers",)))
    assert not outcome.problems, str(outcome)


def test_a_seed_replays_exactly():
    first, second = [], []
    assert run_trial(Trial(3), first.append).counts == run_trial(Trial(3)).counts
    run_trial(Trial(3), second.append)
    assert first == second
    assert any("** launch" in line for line in first)


def test_the_seeds_find_a_controller_that_collects_no_garbage(monkeypatch):
    async def idle(self, key):
        return None

    monkeypatch.setattr(GarbageCollector, "_collect", idle)
    outcomes = (run_trial(Trial(seed)) for seed in range(50))
    failed = next(outcome for outcome in outcomes if any("Crash-only" in problem for problem in outcome.problems))
    assert f"--replay {failed.trial.seed}" in str(failed)
