"""A bill that no fleet can beat.

Each group of pods gets a rate for each resource, as high as can be while no offering that the group may use is a
bargain at those rates. Any new node then costs at least what its pods are worth. A node that exists may be a bargain,
so what it could hold beyond its price is taken off. The same goes for each place in a capacity reservation.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from nodesmith.api.grouping import grouped
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.offerings import Floats, Ints
from nodesmith.cluster.state import NodeShape, NodeState, PodClass, PodState
from nodesmith.planning.launch.limits import reservations_of
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.packing.problem import new_solver
from nodesmith.planning.placement.pending import pending_groups
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import launchable_pools
from nodesmith.scheduling.rules import fixed_refusal


@dataclass(eq=False)
class _Group:
    """Pods that taints and selectors keep to the same nodes, and that request the same kinds of resource."""

    sample: PodClass
    demand: Floats
    rates: Floats

    def may_use(self, shape: NodeShape) -> bool:
        return fixed_refusal(self.sample.needs, self.sample.needs.required, shape) is None


def lower_bound(cluster: Cluster, pods: Sequence[PodState], policy: Policy, backoffs: Mapping[str, Reason]) -> float:
    """Returns the least that these pods could cost an hour, with every other pod left where it is or nowhere."""
    groups = pending_groups(pods)
    if not groups:
        return 0.0
    pools = launchable_pools(cluster, backoffs)
    static = (cluster.pools[name] for name, closure in pools.static.items() if policy.static_capacity and not closure)
    launching = [*pools.open, *static]
    reservations = reservations_of(cluster, launching)
    options = LaunchOptions(cluster, launching, groups, avoid=frozenset(reservations))
    alike: dict[object, _Group] = {}
    group_of: dict[PodClass, _Group] = {}
    for pending in groups:
        cls, need = pending.cls, options.need(pending.cls)
        key = (cls.needs.tolerations, cls.needs.required.filters, (need > 0).tobytes())
        group_of[cls] = alike.setdefault(key, _Group(cls, np.zeros_like(need), np.zeros_like(need)))
        group_of[cls].demand += need * len(pending.pods)
    _set_rates(list(alike.values()), [offerings for offerings in options.offering_groups if len(offerings.frontier)])
    worth = sum(float(group.demand @ group.rates) for group in alike.values())
    of_a_place = _reserved_bargains(options, list(alike.values()), reservations)
    reserved = sum(of_a_place[key] * size for key, size in reservations.items())
    return max(0.0, worth - reserved - _bargains(options, pods, group_of, of_a_place))


def _set_rates(groups: Sequence[_Group], offering_groups: Sequence[OfferingGroup]) -> None:
    offers = [(own.stand_in().shape, own.room[own.frontier].max(axis=0) > 0) for own in offering_groups]
    by_choice: dict[tuple[int, ...], list[_Group]] = {}
    for group in groups:
        usable = (i for i, (shape, has) in enumerate(offers) if has[group.demand > 0].all() and group.may_use(shape))
        if choice := tuple(usable):
            by_choice.setdefault(choice, []).append(group)
    if by_choice:
        demands = np.array([np.sum([group.demand for group in members], axis=0) for members in by_choice.values()])
        highest = _highest_rates(offering_groups, list(by_choice), demands)
        for members, rates in zip(by_choice.values(), highest, strict=True):
            for group in members:
                group.rates = rates * (group.demand > 0)


def _highest_rates(
    offering_groups: Sequence[OfferingGroup], choices: Sequence[Sequence[int]], demands: Floats
) -> Floats:
    """Returns rates [choices, resources]. Each offering group has one too, which no choice with it may exceed."""
    scale = np.max([offerings.room[offerings.frontier].max(axis=0) for offerings in offering_groups], axis=0).clip(1)
    worth = np.vstack([np.zeros((len(offering_groups), len(scale))), demands / scale])
    columns = np.arange(worth.size).reshape(worth.shape)
    solver = new_solver()
    solver.addVars(worth.size, np.zeros(worth.size), np.full(worth.size, np.inf))
    solver.changeColsCost(worth.size, columns.ravel(), -worth.ravel() / worth.max())

    def at_most(limits: Floats, indices: Ints, factors: Floats) -> None:
        rows, width = factors.shape
        lowest, starts = np.full(rows, -np.inf), np.arange(rows) * width
        solver.addRows(rows, lowest, limits, factors.size, starts, indices.ravel(), factors.ravel())

    for offerings, own in zip(offering_groups, columns, strict=False):
        rows = offerings.frontier
        at_most(offerings.price[rows] - offerings.template.fee, np.tile(own, len(rows)), offerings.room[rows] / scale)
    for choice, own in zip(choices, columns[len(offering_groups) :], strict=True):
        pairs = np.column_stack([np.tile(own, len(choice)), columns[list(choice)].ravel()])
        at_most(np.zeros(len(pairs)), pairs, np.tile([1.0, -1.0], (len(pairs), 1)))
    solver.run()
    return np.asarray(np.reshape(solver.getSolution().col_value, worth.shape)[len(offering_groups) :].clip(0) / scale)


def _reserved_bargains(
    options: LaunchOptions, groups: Sequence[_Group], reservations: Iterable[OfferingKey]
) -> dict[OfferingKey, float]:
    """Returns by reservation the most by which the pods on one new node could be worth more than its price."""
    best = dict.fromkeys(reservations, 0.0)
    for offerings in options.offering_groups if best else ():
        shape = offerings.stand_in().shape
        rates = np.max([np.zeros(len(options.resources)), *(g.rates for g in groups if g.may_use(shape))], axis=0)
        gains = offerings.room.clip(0) @ rates - (offerings.price - offerings.template.fee)
        for key in best:
            best[key] = float(gains[offerings.template.table.rows_of([key])[offerings.rows]].max(initial=best[key]))
    return best


def _bargains(
    options: LaunchOptions,
    pods: Iterable[PodState],
    group_of: dict[PodClass, _Group],
    of_a_place: Mapping[OfferingKey, float],
) -> float:
    """Sums, over the nodes that exist, by how much the pods that each could hold are worth more than its price.

    That of a reserved node's place has been counted already.
    """
    cluster, none = options.cluster, np.zeros(len(options.resources))
    priced = [group for group in dict.fromkeys(group_of.values()) if group.rates.any()]
    filters = (f for group in priced for f in group.sample.needs.required.filters)
    selected = sorted({requirement.key for f in filters for term in f.terms for requirement in term})
    need_of = cache(options.need)
    residents = grouped(pods, lambda state: state.pod.spec.node_name)
    best: dict[object, Floats] = {}

    def bargain(node: NodeState) -> float:
        shape, own = node.shape, [state.cls for state in residents.get(node.name, ())]
        look = (shape.cordoned, shape.taints, *map(shape.labels.get, selected))
        if look not in best:
            best[look] = np.max([none, *(group.rates for group in priced if group.may_use(shape))], axis=0)
        # A pod may stay on a node that would not take it today.
        rates = np.max([best[look], *(group.rates for group in dict.fromkeys(map(group_of.__getitem__, own)))], axis=0)
        price = cluster.price_of(node)
        going = (state.cls for state in node.workloads if price is not None or shape.leaving or state.pod.deleting)
        free = np.array([max(node.free(resource), 0) for resource in options.resources])
        counted = of_a_place.get(OfferingKey.of(shape.labels), 0.0) if node.claim else 0.0
        return max(0.0, float(np.sum([free, *map(need_of, going)], axis=0) @ rates) - (price or 0) - counted)

    return sum(map(bargain, cluster.nodes.values()))
