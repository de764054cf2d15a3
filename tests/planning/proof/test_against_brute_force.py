"""No drain that a proof passes can strand a pod. benchmarks/drain_proofs.py runs many more seeds."""

from collections import Counter

import numpy as np
import pytest

from nodesmith.planning.proof import blocking, counting, problem, search
from tests.support.drains.checks import Unsound, check_plan, check_proofs, check_side_by_side

ONCE_UNSOUND = (114, 320, 661, 688, 1016, 1198, 1284, 1820, 2380)


def run(check, seeds):
    counts = Counter()
    for seed in seeds:
        check(seed, counts)
    return counts


def test_counting_search_and_fences():
    counts = run(check_proofs, [*range(250), *ONCE_UNSOUND])
    assert counts["proved by counting, in several waves"] >= 25
    assert counts["proved by search alone"] >= 5
    assert counts["proved, and unsafe all at once"] >= 20
    assert counts["partial waves"] >= 50
    assert counts["fenced"] >= 3
    assert counts["not proved, with no safe order"] >= 60
    assert counts["not proved, with a safe order"] <= 8


def test_two_drains_side_by_side():
    assert run(check_side_by_side, [*range(250), *ONCE_UNSOUND])["pairs proved"] >= 30


def test_the_moves_of_a_plan():
    counts = run(check_plan, [*range(80), *ONCE_UNSOUND])
    assert min(counts[f"moves {kind}"] for kind in ("in several waves", "with replacements", "side by side")) >= 10


def one_pod_fewer(slack, threatened, use, slot, arrivals, bound=blocking._more_slots_than_losses):
    return bound(slack, threatened, use, slot, np.maximum(arrivals - 1, 0))


FLAWS = {
    "slots": (blocking, "_more_slots_than_losses", one_pod_fewer),
    "weights": (blocking, "MARGIN", 1 - 1e-9),
    "ports and hosts": (problem, "conflict_on_host", lambda one, other: False),
    "attach limits": (problem, "_attach_slack", lambda driver, volumes: lambda node: 99),
    "host spread": (problem.DrainProblem, "_spread_slack", lambda self, query, allowed: lambda node: 99),
    "zone spread": (counting, "spread_floor", lambda topology, spread: 99),
    "zone anti-affinity": (counting, "repelling", lambda one, other: ()),
    "affinity": (counting._ClassProof, "_meeting_affinity", lambda self, group: True),
    "fences": (search.OrderSearch, "_leaves_room", lambda self, i, node, landed: True),
}


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_flawed_proof_is_caught(monkeypatch, flaw):
    monkeypatch.setattr(*FLAWS[flaw])
    with pytest.raises(Unsound):
        run(check_proofs, range(250))
