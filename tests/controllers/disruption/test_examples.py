"""The five failures as users can run them. Each also runs with a safeguard taken out, and must then go wrong."""

from dataclasses import replace
from pathlib import Path

import pytest

from nodesmith.api.karpenter import DRIFTED, EMPTY
from nodesmith.cluster import shapes
from nodesmith.controllers.disruption.evictions import MoveEvictor
from nodesmith.planning import state
from nodesmith.planning.moves import pods
from nodesmith.planning.placement import demand
from nodesmith.planning.proof import waves
from nodesmith.planning.proof.counting import CountingProof
from nodesmith.planning.rules import candidates
from nodesmith.planning.rules.budgets import BudgetTracker
from nodesmith.planning.rules.drain import tolerates_disruption
from nodesmith.planning.rules.eviction import EvictionVerdict
from nodesmith.sim.run import simulate

FAILURES = Path(__file__).parents[3] / "examples" / "failures"


def run(name, **options):
    (path,) = FAILURES.glob(f"*-{name}.yaml")
    outcome = simulate([path], **options)
    assert (outcome.violations, outcome.pending_pods, outcome.rebuys) == ([], [], 0)
    return outcome


def names(outcome):
    return sorted(node.name for node in outcome.nodes)


def churn():
    for seed, scheduler in enumerate(["default", *["adversary"] * 5]):
        outcome = run("churn", seed=seed, scheduler=scheduler)
        assert (names(outcome), outcome.launches, outcome.evictions, outcome.rollbacks) == (["full", "half"], 0, 3, 0)


def tolerant_twins():
    outcome = run("tolerant-twins")
    assert [node.capacity_type for node in outcome.nodes] == ["spot", "spot"]
    assert (outcome.launches, outcome.evictions, outcome.rollbacks) == (2, 2, 0)


def false_pins():
    outcome = run("false-pins")
    assert [node.instance_type for node in outcome.nodes] == ["m6i.large", "m6i.large"]
    assert "old" in names(outcome)
    assert outcome.launches == 1


def endless_drain():
    outcome = run("endless-drain")
    assert (names(outcome), outcome.evictions, outcome.rollbacks) == (["locked", "source", "target"], 1, 1)


def empty_behind_drift():
    outcome = run("empty-behind-drift")
    gone = {moment.node: moment.second for moment in outcome.timeline if moment.event == "terminate"}
    assert len(gone) == 20
    assert max(second for node, second in gone.items() if node.startswith("empty")) < 90
    assert (outcome.launches, outcome.evictions) == (10, 10)


def without_the_proof(patch):
    patch.setattr(CountingProof, "is_safe", lambda *_: True)
    patch.setattr(waves, "eviction_order", lambda trip: trip.pod.pod.key)


def without_patience_for_unknown_taints(patch):
    patch.setattr(shapes, "undeclared_taints", lambda *_: [])


def without_a_place_for_tolerant_pods(patch):
    vacate = pods.vacate

    def overlooking(*args, **options):
        return [trip for trip in vacate(*args, **options) if not tolerates_disruption(trip.pod.pod)]

    for module in (pods, state):
        patch.setattr(module, "vacate", overlooking)


def with_a_place_for_every_pod_on_a_deleted_node(patch):
    patch.setattr(demand, "verdict_on", lambda _, pod, at: EvictionVerdict(pod, (), at))


def without_consolidating_busy_nodes(patch):
    read = candidates.pool_settings
    patch.setattr(candidates, "pool_settings", lambda pool: replace(read(pool), consolidate_busy_after=None))


def without_a_drain_deadline(patch):
    patch.setattr(MoveEvictor, "enforce_deadline", lambda *_: None)


def without_looking_at_pdbs_first(patch):
    patch.setattr(EvictionVerdict, "pdb_blocker", None)


def with_empty_nodes_under_the_drifted_budget(patch):
    allowance = BudgetTracker.allowance
    patch.setattr(
        BudgetTracker, "allowance", lambda self, pool, why: allowance(self, pool, DRIFTED if why == EMPTY else why)
    )


SAFEGUARDS = [
    (churn, without_the_proof),
    (tolerant_twins, without_patience_for_unknown_taints),
    (tolerant_twins, without_a_place_for_tolerant_pods),
    (false_pins, with_a_place_for_every_pod_on_a_deleted_node),
    (false_pins, without_consolidating_busy_nodes),
    (endless_drain, without_a_drain_deadline),
    (endless_drain, without_looking_at_pdbs_first),
    (empty_behind_drift, with_empty_nodes_under_the_drifted_budget),
]


@pytest.mark.parametrize("check", dict(SAFEGUARDS))
def test_the_failure_is_ended(check):
    check()


@pytest.mark.parametrize(("check", "sabotage"), SAFEGUARDS)
def test_the_failure_returns_without_its_safeguard(check, sabotage, monkeypatch):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError):
        check()
