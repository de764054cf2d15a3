"""Chooses all the nodes together, by an integer program. The greedy packer's last nodes tend to waste room."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nodesmith.cluster.offerings import Floats, Ints
from nodesmith.planning.packing.greedy import FEWER_NODES, badness, pack, packed, price_of
from nodesmith.planning.packing.problem import (
    TINY,
    PackedNode,
    PackingProblem,
    budget_left,
    cheapest_holding,
    new_solver,
    shadow_prices,
)

MOST_NODES, MOST_CLASSES, MOST_NODES_TIMES_CLASSES = 24, 60, 800  # of the greedy packing; pending pods wait meanwhile
MOST_OFFERINGS = 24  # each adds a variable for every class
MARGINS = (0.001, 0.005)  # shares of CPU and memory, at the first try and the second
CPU_AND_MEMORY = slice(2)
CLOSE_ENOUGH = 0.002  # a share of the price that is not worth more search
MOST_BRANCHES = 200  # a limit on time would make plans differ from run to run


class ProgramVariables(NamedTuple):
    """One figure for each variable of the integer program: nodes of each offering, and the pods that they hold."""

    nodes: Floats  # [O]
    pods: Floats  # [O, C]

    @property
    def flat(self) -> Floats:
        return np.append(self.nodes, self.pods)


def shares(problem: PackingProblem, offerings: Ints) -> Floats:
    """How much of a node one pod takes, as [R, O, C]."""
    return problem.need.T[:, None] / np.maximum(problem.room[offerings].T[:, :, None], TINY)


def solve(
    problem: PackingProblem, offerings: Ints, most_nodes: int, cost: ProgramVariables, whole: ProgramVariables
) -> ProgramVariables | None:
    """Holds all the pods at the least cost, with whole numbers where `whole` is not zero. It ignores crowding."""
    share = shares(problem, offerings)
    fits = problem.allowed[offerings] & (share <= 1).all(axis=0)
    matrix, most = _rows(problem, offerings, share * fits)
    least = np.append(problem.count, np.full(len(matrix) - len(problem.count), -np.inf))
    upper = ProgramVariables(np.full(len(offerings), float(most_nodes)), fits * problem.count).flat
    columns, (row_of, column_of) = np.arange(len(upper)), matrix.nonzero()
    solver = new_solver(mip_max_nodes=MOST_BRANCHES, mip_rel_gap=CLOSE_ENOUGH)
    solver.addVars(len(columns), np.zeros(len(columns)), upper)
    solver.changeColsCost(len(columns), columns, cost.flat)
    solver.changeColsIntegrality(len(columns), columns, whole.flat.astype(np.uint8))
    starts = row_of.searchsorted(np.arange(len(matrix)))
    solver.addRows(len(matrix), least, most, len(row_of), starts, column_of, matrix[row_of, column_of])
    solver.run()
    if not (solution := solver.getSolution()).value_valid:
        return None
    values = np.round(solution.col_value)
    return ProgramVariables(values[: len(offerings)], values[len(offerings) :].reshape(fits.shape))


def _rows(problem: PackingProblem, offerings: Ints, share: Floats) -> tuple[Floats, Floats]:
    """The matrix and its upper bounds: every class's count, the budgets, and then each offering's room and caps."""
    classes, own = np.eye(len(problem.count)), np.eye(len(offerings))
    capped = (classes / problem.most)[problem.most < np.inf]
    measures = [*share, *(np.tile(cap, (len(offerings), 1)) for cap in capped)]
    draws = problem.draw[offerings].T / np.maximum(problem.budget, 1)[:, None]
    matrix = np.vstack(
        [
            np.hstack([np.zeros((len(classes), len(offerings))), np.tile(classes, len(offerings))]),
            np.hstack([draws, np.zeros((len(draws), len(offerings) * len(classes)))]),
            *(np.hstack([-own, (own[:, :, None] * taken).reshape(len(offerings), -1)]) for taken in measures),
        ]
    )
    bounds = [problem.count, np.minimum(problem.budget, 1), np.zeros(len(measures) * len(offerings))]
    return matrix, np.concatenate(bounds)


def pack_thoroughly(problem: PackingProblem) -> list[PackedNode]:
    """Packs at least as well as `pack`, and may take seconds.

    The fleet is chosen as if pods could be split. If they do not fit it whole, the rest is chosen with more to spare.
    """
    greedy = pack(problem)
    classes, price = len(problem.count), price_of(problem, greedy)
    small = len(greedy) <= MOST_NODES and classes <= MOST_CLASSES and len(greedy) * classes <= MOST_NODES_TIMES_CLASSES
    if not (small and price) or problem.crowding or packed(greedy) < problem.count.sum():
        return greedy
    offerings, nodes = _promising(problem, greedy), list[PackedNode]()
    cost = problem.price[offerings] / price + FEWER_NODES / len(greedy)
    for margin in MARGINS:
        rest = _after(problem, nodes)
        if not rest.count.any():
            break
        fleet = _cheapest_fleet(rest, offerings, cost, margin)
        if fleet is None or price_of(problem, nodes) + problem.price[fleet].sum() >= (1 - CLOSE_ENOUGH) * price:
            break
        nodes += _filled(rest, fleet)
    if not nodes:
        return greedy
    return min(greedy, nodes + pack(_after(problem, nodes)), key=lambda own: badness(problem, own))


def _promising(problem: PackingProblem, known: Sequence[PackedNode]) -> Ints:
    """The offerings that are the best value for this demand, and those that are known to hold it."""
    rates = shadow_prices(problem.room, problem.price, problem.count @ problem.need)[0]
    markup = problem.price / np.maximum(problem.room @ rates, TINY)
    return np.union1d(markup.argsort(kind="stable")[:MOST_OFFERINGS], [node.offering for node in known])


def _cheapest_fleet(problem: PackingProblem, offerings: Ints, cost: Floats, margin: float) -> Ints | None:
    """The offering of each node, cheapest first."""
    room, nothing = problem.room.copy(), np.zeros((len(offerings), len(problem.count)))
    room[:, CPU_AND_MEMORY] *= 1 - margin
    whole = ProgramVariables(np.ones(len(offerings)), nothing)
    found = solve(replace(problem, room=room), offerings, MOST_NODES, ProgramVariables(cost, nothing), whole)
    if found is None:
        return None
    fleet = np.repeat(offerings, found.nodes.astype(np.int64))
    return fleet[problem.price[fleet].argsort(kind="stable")]


def _filled(problem: PackingProblem, fleet: Ints) -> Iterator[PackedNode]:
    """Fills each node in turn as far as it goes, while the later ones could hold the rest if pods could be split."""
    for first, offering in enumerate(fleet.tolist()):
        offerings = fleet[first:]
        free, own = np.zeros(len(offerings)), np.zeros((len(offerings), len(problem.count)))
        own[0] = 1
        fullness = shares(problem, offerings)[CPU_AND_MEMORY].clip(max=1).sum(axis=0) * own
        found = solve(problem, offerings, 1, ProgramVariables(free, -fullness), ProgramVariables(free, own))
        # The solver's tolerance is many bytes wide, so the node may not really hold its pods.
        if found is None or cheapest_holding(problem, found.pods[:1], problem.budget)[0, offering] == np.inf:
            return
        if (node := PackedNode(offering, found.pods[0])).pods.any():
            yield node
            problem = _after(problem, [node])


def _after(problem: PackingProblem, nodes: Sequence[PackedNode]) -> PackingProblem:
    return replace(problem, count=problem.count - sum(node.pods for node in nodes), budget=budget_left(problem, nodes))
