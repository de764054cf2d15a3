import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from nodesmith.planning.packing import fleet
from nodesmith.planning.packing.choice import first_fit, left_pending, pack_coarsely, pack_for_the_scheduler
from nodesmith.planning.packing.fleet import pack_thoroughly, solve
from nodesmith.planning.packing.greedy import merged, pack
from nodesmith.planning.packing.problem import PackedNode, PackingProblem, shadow_prices, undominated

ROOM, PRICE = [[2], [4], [8], [16]], [0.10, 0.19, 0.36, 0.70]


def problem(need, count, room=ROOM, price=PRICE, *, most=None, allowed=None, draw=None, budget=(), crowding=None):
    return PackingProblem(
        need=np.array(need, dtype=float),
        count=np.array(count, dtype=float),
        most=np.full(len(need), np.inf) if most is None else np.array(most, dtype=float),
        room=np.array(room, dtype=float),
        price=np.array(price, dtype=float),
        allowed=np.ones((len(room), len(need)), dtype=bool) if allowed is None else np.array(allowed),
        draw=np.zeros((len(room), 0)) if draw is None else np.array(draw, dtype=float),
        budget=np.array(budget, dtype=float),
        crowding=crowding or {},
    )


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        pytest.param(problem([[1]], [7]), [8], id="one node with room to spare beats two full ones"),
        pytest.param(problem([[3]], [3]), [4, 8], id="two nodes beat one that is too large"),
        pytest.param(problem([[1]], [34]), [2, 16, 16], id="the best value is repeated"),
        pytest.param(problem([[1], [3]], [3, 3], most=[1, np.inf]), [4, 4, 4], id="one of a capped class in each node"),
        pytest.param(problem([[1], [1]], [2, 2], crowding={0: {1: np.inf}, 1: {0: np.inf}}), [2, 2], id="kept apart"),
        pytest.param(problem([[1]], [2], allowed=[[False], [False], [True], [True]]), [8], id="barred kinds"),
        pytest.param(problem([[3]], [3], draw=[[1]] * 4, budget=[1]), [16], id="a budget of one node"),
        pytest.param(problem([[17], [2]], [1, 1]), [2], id="an item that fits nothing is left out"),
    ],
)
def test_the_cheapest_nodes(given, sizes):
    assert sorted(ROOM[node.offering][0] for node in pack(given)) == sizes


def random_problem(seed, *, limited):
    random = np.random.default_rng(seed)
    classes, offerings = random.integers(1, 70), random.integers(1, 40)
    room = random.integers(20, 400, (offerings, 3))
    allowed = random.random((offerings, classes)) < 0.8
    allowed[0] = True
    crowding = {}
    for one, other in random.integers(0, classes, (4, 2)).tolist():
        if one != other:
            crowding.setdefault(one, {})[other] = crowding.setdefault(other, {})[one] = np.inf
    return problem(
        random.integers(1, 21, (classes, 3)),
        random.integers(1, 30, classes),
        room,
        room.sum(axis=1) * random.uniform(0.8, 1.2, offerings),
        most=random.choice([1, 3, np.inf, np.inf], classes),
        allowed=allowed,
        draw=room[:, :1] if limited else None,
        budget=[random.integers(0, 3000)] if limited else (),
        crowding=crowding,
    )


@pytest.mark.parametrize(
    ("packer", "limited"),
    [(pack, False), (pack, True), (first_fit, False), (pack_for_the_scheduler, False), (pack_for_the_scheduler, True)],
)
@pytest.mark.parametrize("seed", range(10))
def test_every_packing_keeps_every_rule(seed, packer, limited):
    given = random_problem(seed, limited=limited)
    assert_keeps_every_rule(given, packer(given), limited)


def of_many_sizes(seed, budget=None):
    random = np.random.default_rng(seed)
    need = np.exp(random.uniform(np.log(100), np.log(1500), (1100, 2))).round()
    room = np.array([[size * 1000, size * 1000 * ratio] for size in (1, 16, 64) for ratio in (1, 2)])
    allowed = (need[None] <= room[:, None]).all(axis=2)
    allowed[-1, ::3] = False
    most = np.where(np.arange(1100) < 5, 1, np.inf)
    limits = {} if budget is None else {"draw": room[:, :1], "budget": [budget]}
    rules = {"most": most, "allowed": allowed, "crowding": {7: {900: np.inf}, 900: {7: np.inf}}}
    return problem(need, random.integers(1, 3, 1100), room, room @ [0.03, 0.01], **rules, **limits)


@pytest.mark.parametrize(("seed", "budget"), [(0, None), (1, None), (2, 200_000), (3, 0)])
def test_a_packing_of_very_many_sizes_keeps_every_rule(seed, budget):
    given = of_many_sizes(seed, budget)
    assert_keeps_every_rule(given, pack_for_the_scheduler(given), budget is not None)


def test_averaging_the_sizes_costs_little():
    given = of_many_sizes(0)
    assert price_of(given, pack_coarsely(given, pack)) <= 1.03 * price_of(given, pack(given))


def assert_keeps_every_rule(given, nodes, limited):
    for node in nodes:
        present = np.flatnonzero(node.pods)
        assert (node.pods @ given.need <= given.room[node.offering]).all()
        assert (node.pods <= given.most).all()
        assert given.allowed[node.offering, present].all()
        assert not any(b in given.crowding.get(a, {}) for a, b in itertools.combinations(present.tolist(), 2))
    packed = sum((node.pods for node in nodes), np.zeros_like(given.count))
    assert (packed <= given.count).all() if limited else (packed == given.count).all()
    assert (given.draw[[node.offering for node in nodes]].sum(axis=0) <= given.budget).all()


def test_a_kind_is_dropped_only_if_one_as_cheap_matches_it_everywhere():
    price, room = np.array([1.0, 1.0, 2.0, 2.0, 3.0]), np.array([[2, 2], [2, 4], [4, 2], [2, 3], [4, 4]], dtype=float)
    assert undominated(price, room).tolist() == [1, 2, 4]


def test_an_answer_is_remembered_by_what_the_arrays_hold():
    price, room = np.array([1.0, 2.0]), np.array([[2.0], [4.0]])
    assert undominated(price, room) is undominated(price.copy(), room.copy())
    room[1] = 1
    assert undominated(price, room).tolist() == [0]


def test_shadow_prices_fall_on_the_resource_that_is_short():
    room, price = np.array([[4.0, 8.0], [4.0, 32.0]]), np.array([1.0, 2.0])
    assert shadow_prices(room, price, np.array([100.0, 10.0]))[0] == pytest.approx([0.25, 0])
    assert shadow_prices(room, price, np.array([1.0, 320.0]))[0] == pytest.approx([0, 1 / 16])


def price_of(given, nodes):
    return sum(given.price[node.offering] for node in nodes)


def test_first_fit_takes_the_largest_items_first_and_then_the_cheapest_kind_for_each_node():
    nodes = first_fit(problem([[3], [7], [1]], [2, 3, 1]))
    assert [(ROOM[node.offering][0], node.pods.tolist()) for node in nodes] == [(16, [0, 2, 1]), (16, [2, 1, 0])]


def test_no_plan_is_costlier_than_first_fit():
    beaten = 0
    for seed in range(60):
        random = np.random.default_rng(seed)
        given = problem(random.integers(2, 12, (5, 2)), random.integers(1, 12, 5), [[16, 16], [24, 20]], [1, 1.45])
        limit = price_of(given, first_fit(given)) + 1e-9
        assert price_of(given, pack_for_the_scheduler(given)) <= limit
        beaten += price_of(given, pack(given)) > limit
    assert beaten


def test_a_replay_spreads_small_items_and_so_strands_a_large_one():
    small_first = problem([[1, 1], [4, 4]], [4, 1], [[4, 4]], [1])
    nodes = [PackedNode(0, np.array([4.0, 0])), PackedNode(0, np.array([0, 1.0]))]
    assert left_pending(small_first, nodes).tolist() == [0, 1]
    assert left_pending(small_first, [*nodes, *[PackedNode(0, np.zeros(2))] * 3]).tolist() == [0, 0]


def test_a_mix_of_shapes_that_is_cheaper_only_in_theory_is_passed_over():
    passed_over = 0
    for seed in range(6):
        random = np.random.default_rng(seed)
        cpu = random.choice([1, 2, 5, 10, 20], 30)
        need = np.column_stack([cpu, cpu * random.choice([1, 2, 2, 4, 4, 8], 30)])
        room = [[size, size * shape] for shape in (2, 4, 8) for size in (40, 160, 320)]
        given = problem(need, random.integers(1, 30, 30), room, [(8 * cpu + memory) / 1000 for cpu, memory in room])
        tight, chosen = pack(given), pack_for_the_scheduler(given)
        if price_of(given, chosen) > price_of(given, tight):
            assert left_pending(given, chosen) @ cpu < left_pending(given, tight) @ cpu
            passed_over += 1
    assert passed_over


@pytest.mark.parametrize("seed", range(4))
def test_items_that_keep_apart_share_their_nodes_with_the_rest(seed):
    random = np.random.default_rng(seed)
    cpu = random.choice([5, 10, 25, 50, 100, 200], 40)
    need = np.column_stack([cpu, cpu * random.choice([2, 4, 4, 8], 40)])
    sizes = [(size, size * shape) for shape in (2, 4, 8) for size in 200 * 2 ** np.arange(7)]
    room, price = np.array(sizes) - 25, [(8 * cpu + memory) / 10_000 for cpu, memory in sizes]
    given = problem(need, random.integers(10, 50, 40), room, price, most=np.where(np.arange(40) < 10, 1, np.inf))
    assert len(pack(given)) <= 1.5 * given.count[:10].max()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("sizes", "best"), [((800, 1600, 3200, 6400, 12800), 1600), ((400, 1600, 3200, 9000), 9000)])
def test_which_size_is_a_shade_better_value_does_not_multiply_the_nodes(sizes, best, seed):
    random = np.random.default_rng(seed)
    cpu = random.choice([5, 10, 25, 50, 100, 200], 100)
    need, sizes = np.column_stack([cpu, cpu * random.choice([2, 4, 4, 8], 100)]), np.array(sizes)
    room, price = np.column_stack([sizes, 6 * sizes]), sizes * np.where(sizes == best, 0.998, 1) / 1000
    given = problem(need, random.integers(20, 60, 100), room, price, most=np.where(np.arange(100) < 20, 1, np.inf))
    assert len(pack(given)) <= 1.5 * given.count[:20].max()


FAMILY = {"room": [[2], [4], [8], [12], [24]], "price": [0.2, 0.4, 0.8, 1.2, 2.4]}


@pytest.mark.parametrize(
    ("rules", "sizes"),
    [
        pytest.param({}, {24: 30}, id="as large as the family goes"),
        pytest.param({"price": [0.2, 0.4, 0.8, 1.2, 2.41]}, {12: 60}, id="not for a cent more"),
        pytest.param({"most": [2, 2]}, {8: 90}, id="within a cap"),
        pytest.param(
            {"crowding": {0: {1: np.inf}, 1: {0: np.inf}}}, {2: 336, 24: 2}, id="never with one that it avoids"
        ),
        pytest.param({"allowed": [[True] * 2] * 4 + [[True, False]]}, {12: 60}, id="not into a barred kind"),
        pytest.param({"draw": [[0], [0], [0], [0], [1]], "budget": [7]}, {12: 46, 24: 7}, id="within a budget"),
    ],
)
def test_many_small_nodes_become_fewer_large_ones(rules, sizes):
    given = problem([[2], [2]], [180, 180], **FAMILY | rules)
    nodes = merged(given, [PackedNode(0, items) for items in np.tile(np.eye(2), (180, 1))])
    assert_keeps_every_rule(given, nodes, limited=False)
    assert price_of(given, nodes) == pytest.approx(72)
    assert Counter(FAMILY["room"][node.offering][0] for node in nodes) == sizes


def test_the_packer_merges_small_nodes_that_it_bought_for_room_that_went_unused():
    random = np.random.default_rng(2)
    sizes, cpu = np.array([4, 8, 16, 32, 48, 96]), random.choice([100, 250, 500, 1000], 100)
    room = np.outer(sizes, [1000, 4000])
    room[0, 1] += 160
    given = problem(np.column_stack([cpu, cpu * random.choice([1, 2, 4, 8], 100)]), [100] * 100, room, sizes * 0.04)
    nodes = pack(given)
    assert_keeps_every_rule(given, nodes, limited=False)
    assert len(nodes) <= 1.5 * 100 * cpu.sum() / 96_000


UNEVEN = {"room": [[4000], [6000], [10_000], [14_000]], "price": [0.40, 0.57, 0.90, 1.30]}


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        pytest.param(problem([[990]], [17], **UNEVEN), [4000, 14_000], id="no node of the best value"),
        pytest.param(problem([[990]], [21], **UNEVEN), [6000, 6000, 10_000], id="more nodes"),
        pytest.param(problem([[990]], [27], **UNEVEN), [14_000, 14_000], id="fewer nodes"),
        pytest.param(problem([[990]], [21], **UNEVEN, draw=[[1]] * 4, budget=[2]), [10_000, 14_000], id="a budget"),
        pytest.param(problem([[990]], [17], **UNEVEN, most=[6]), [6000] * 3, id="a cap"),
        pytest.param(
            problem([[990]], [17], **UNEVEN, allowed=[[True]] * 3 + [[False]]), [4000, 4000, 10_000], id="a bar"
        ),
        pytest.param(problem([[990]], [17], **UNEVEN | {"price": [0] * 4}), None, id="free nodes"),
        pytest.param(problem([[990], [15_000]], [17, 1], **UNEVEN), None, id="an item that fits nothing"),
        pytest.param(problem([[990]], [0], **UNEVEN), [], id="nothing to pack"),
    ],
)
def test_the_nodes_that_are_cheapest_together(given, sizes):
    def sizes_of(nodes):
        return sorted(given.room[node.offering, 0] for node in nodes)

    assert sizes_of(pack_thoroughly(given)) == (sizes_of(pack(given)) if sizes is None else sizes)


def small_problem(seed):
    random = np.random.default_rng(seed)
    need = np.column_stack([random.integers(1, 20, (6, 2)) * [100, 2**28], random.random(6) < 0.2])
    room = np.column_stack([random.integers(40, 300, (8, 2)) * [100, 2**28], [40, 0, 0, 8] * 2])
    allowed = (random.random((8, 6)) < 0.9) & (need <= room[:, None]).all(axis=2)
    allowed[0] = True
    limits = {"draw": room[:, :1], "budget": [random.integers(100, 200) * 1000]} if seed % 2 else {}
    crowding = {0: {1: np.inf}, 1: {0: np.inf}} if seed % 5 == 0 else {}
    price = room @ [1e-4, 2**-33, 0.01] * random.uniform(0.95, 1.05, 8)
    most = random.choice([4, np.inf, np.inf], 6)
    return problem(
        need, random.integers(1, 20, 6), room, price, most=most, allowed=allowed, crowding=crowding, **limits
    )


def test_a_thorough_packing_keeps_every_rule_and_is_often_cheaper():
    shares = []
    for given in map(small_problem, range(30)):
        greedy, thorough = pack(given), pack_thoroughly(given)
        assert_keeps_every_rule(given, thorough, limited=len(given.budget))
        assert sum(node.pods.sum() for node in thorough) == sum(node.pods.sum() for node in greedy)
        shares.append(price_of(given, thorough) / price_of(given, greedy))
    assert max(shares) <= 1.005  # for fewer nodes
    assert sum(share < 0.99 for share in shares) >= 8


@pytest.mark.parametrize("seed", [36, 66, 76])
def test_items_that_do_not_fit_the_first_fleet_whole_get_a_roomier_one(seed):
    given = small_problem(seed)
    assert price_of(given, pack_thoroughly(given)) < 0.99 * price_of(given, pack(given))


@pytest.mark.parametrize(
    "given", [problem([[1001]], [17], **UNEVEN), problem([[990]], [21], **UNEVEN, draw=[[1]] * 4, budget=[2])]
)
def test_an_answer_of_the_solver_that_breaks_a_rule_is_not_used(given, monkeypatch):
    def lenient(own, *rest):
        return solve(replace(own, room=own.room * 1.01, budget=own.budget + 1), *rest)

    monkeypatch.setattr(fleet, "solve", lenient)
    assert_keeps_every_rule(given, pack_thoroughly(given), limited=False)


@pytest.mark.parametrize(("classes", "each"), [(1, 300), (61, 1), (50, 4)])
def test_a_large_problem_is_left_to_the_greedy_packer(classes, each, monkeypatch):
    monkeypatch.setattr(fleet, "solve", lambda *_: pytest.fail("that could take minutes"))
    given = problem([[990]] * classes, [each] * classes, **UNEVEN)
    assert price_of(given, pack_thoroughly(given)) == price_of(given, pack(given))


@pytest.mark.parametrize(
    ("price_of_large", "count", "nodes"),
    [
        pytest.param(4.02, 160, 10, id="a quarter as many for half a percent"),
        pytest.param(4.10, 160, 40, id="not for two and a half percent"),
        pytest.param(4.02, 80, 20, id="not where there are few anyway"),
    ],
)
def test_many_nodes_become_fewer_if_that_costs_next_to_nothing(price_of_large, count, nodes):
    given = problem([[1, 1]], [count], [[4, 4], [16, 16]], [1, price_of_large])
    assert len(pack_for_the_scheduler(given)) == nodes
