"""The bounds on what other pods can block."""

from itertools import product
from random import Random

import numpy as np
import pytest

from nodesmith.planning.proof.blocking import stays_open


def is_open(free, pod, arrivals, capacity=None):
    """`free` has a row for each node, and `arrivals` is `{what a pod uses: how many there are}`."""
    free, use = np.array(free, dtype=float).reshape(-1, len(pod)), np.array(list(arrivals), dtype=float)
    capacity = np.full((len(arrivals), len(free)), np.inf) if capacity is None else np.array(capacity, dtype=float)
    counts = np.array(list(arrivals.values()), dtype=float)
    return stays_open(free - pod, use, np.array(pod, dtype=float), counts, capacity)


CASES = {
    "no node": (False, [], (1,), {(1,): 0}),
    "nobody else": (True, [(3,)], (3,), {(3,): 0}),
    "one slot more than twins": (True, [(4,), (5,)], (2,), {(2,): 3}),
    "as many twins as slots": (False, [(4,), (5,)], (2,), {(2,): 4}),
    "an exact fit beside the others": (True, [(10,)], (4,), {(3,): 2}),
    "one unit short": (False, [(9,)], (4,), {(3,): 2}),
    "a small pod spoils a whole slot": (False, [(30,), (30,)], (30,), {(1,): 2}),
    "many small pods weigh little": (True, [(40,), (40,)], (30,), {(1,): 21}),
    "just enough small pods": (False, [(40,), (40,)], (30,), {(1,): 22}),
    "a huge pod blocks only one node": (True, [(100,), (100,)], (1,), {(100,): 1}),
    "each node in another resource": (False, [(2, 9), (9, 2)], (2, 2), {(1, 0): 1, (0, 1): 1}),
    "a resource that the others do not use": (True, [(9, 2)], (2, 2), {(1, 0): 7}),
    "a rule that counts like a resource": (False, [(99, 1), (99, 1)], (1, 1), {(1, 1): 2}),
    "a node more than the rule can close": (True, [(99, 1)] * 3, (1, 1), {(1, 1): 2, (1, 0): 50}),
    "the others cannot reach one node": (True, [(2,), (2,)], (2,), {(2,): 9}, [[1, 0]]),
    "amounts too large to sum exactly": (
        False,
        [(9 * 2**48, 2), (5 * 2**48, 5)],
        (2**48, 1),
        {(1, 0): 2, (5 * 2**48 + 1, 4): 2},
    ),
    "the others can reach both": (False, [(2,), (2,)], (2,), {(2,): 9}, [[1, 1]]),
}


@pytest.mark.parametrize("name", CASES)
def test_whether_a_node_stays_open(name):
    expected, *arguments = CASES[name]
    assert is_open(*arguments) is expected


def can_be_blocked(free, pod, pods):
    for homes in product(range(len(free) + 1), repeat=len(pods)):
        left = np.array([*free, (0, 0)])
        for home, use in zip(homes, pods, strict=True):
            left[home] -= use
        if not (left[:-1] >= pod).all(axis=1).any():
            return True
    return False


def test_no_placement_blocks_what_is_called_open():
    random, verdicts = Random(0), []
    for _ in range(300):
        pod, *kinds = ((random.randint(1, 4), random.randint(0, 4)) for _ in range(3))
        free = [(pod[0] + random.randint(0, 7), pod[1] + random.randint(0, 7)) for _ in range(random.randint(1, 3))]
        arrivals = {kind: random.randint(1, 2) for kind in kinds}
        verdicts.append(is_open(free, pod, arrivals))
        pods = [kind for kind, count in arrivals.items() for _ in range(count)]
        assert not (verdicts[-1] and can_be_blocked(free, pod, pods)), (free, pod, arrivals)
    assert 75 < sum(verdicts) < 225
