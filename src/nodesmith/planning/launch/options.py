"""Everything that could be launched for some pending pods, which of it each group may use, and why not the rest."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.core.quantity import format_quantity
from nodesmith.api.karpenter import NodePool
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, Term
from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.cluster.state import NodeState, PodClass
from nodesmith.planning.launch.limits import RemainingLimits, limit_in_words
from nodesmith.planning.launch.offering_groups import (
    ALWAYS_MEASURED,
    OfferingGroup,
    group_offerings,
    node_templates,
    opening_unusable_domains,
    zone_loads,
)
from nodesmith.planning.placement.pending import PendingGroup, VolumeCounts
from nodesmith.planning.placement.placer import hosts_sought
from nodesmith.scheduling.rules import (
    ReachableDomains,
    fixed_refusal,
    inter_pod_refusal,
    neighbour_refusal,
    port_refusal,
)

Question = tuple[PodClass, Constraints]
MOST_WAYS = 64  # the combinations of a pod's selector terms grow exponentially
NO_TYPES = "NoCompatibleInstanceTypes"


def wide_keys(cls: PodClass, constraints: Iterable[Constraints]) -> list[str]:
    """The topology keys, the hostname aside, by which it matters to these pods or to others where they go."""
    queries = (*cls.counted_by, *(query for one in constraints for query in one.queries()))
    return list(dict.fromkeys(query.key for query in queries if not query.per_host))


def pinned_keys(asked_for: Mapping[PodClass, Constraints]) -> set[str]:
    """The topology keys whose values a node with these pods must keep."""
    return {key for cls, constraints in asked_for.items() for key in wide_keys(cls, [constraints])}


def _ways_to_meet(constraints: Constraints) -> Iterator[Term]:
    """Every term alone, and one term of each filter together."""
    choices = [node_filter.terms for node_filter in constraints.filters]
    yield from itertools.chain(*choices)
    yield from (sum(terms, ()) for terms in itertools.islice(itertools.product(*choices), MOST_WAYS))


def _limited_drivers(cluster: Cluster, pools: Sequence[NodePool], groups: Sequence[PendingGroup]) -> list[str]:
    """The CSI drivers with an attach limit that any pod of these classes uses, since a group may be a sample."""
    classes = {group.cls for group in groups}
    users = (state for own in cluster.pods.by_claim.values() for state in own.values() if state.cls in classes)
    drivers = {attachment.driver for state in users for attachment in state.volumes.attachments}
    drivers.update(driver for group in groups for driver, _ in group.volumes)
    tables = {table for pool in pools if drivers and (table := cluster.catalogues.table(pool.class_ref))}
    return sorted(d for d in drivers if any(np.isfinite(table.attachable(d)).any() for table in tables))


def _volumes_of(driver: str) -> str:
    """The name of the resource as which the driver's attachments are packed."""
    return f"(volumes of {driver})"


class LaunchOptions:
    """The offerings that some pools could launch for some pending pods, in groups, with what is left of the limits."""

    def __init__(
        self,
        cluster: Cluster,
        pools: Sequence[NodePool],
        groups: Sequence[PendingGroup],
        headroom: float = 0.0,
        avoid: frozenset[OfferingKey] = frozenset(),
    ) -> None:
        self.cluster = cluster
        self.pools = sorted(pools, key=lambda pool: (pool.spec.weight, pool.name), reverse=True)
        self.limits = RemainingLimits(cluster, self.pools)
        requested = (resource for group in groups for resource in group.cls.requests)
        self.drivers = _limited_drivers(cluster, self.pools, groups)
        self.resources = [*dict.fromkeys((*ALWAYS_MEASURED, *requested)), *map(_volumes_of, self.drivers)]
        asked = [constraints for group in groups for constraints in group.relaxations]
        filters = list(dict.fromkeys(f for constraints in asked for f in constraints.filters))
        domain_keys = list(dict.fromkeys(key for g in groups for key in wide_keys(g.cls, g.relaxations)))
        terms = list(dict.fromkeys(term for constraints in asked for term in _ways_to_meet(constraints)))
        templates = [
            template
            for pool in self.pools
            if (table := cluster.catalogues.table(pool.class_ref, pool.name)) is not None
            for template in node_templates(pool, table, terms, domain_keys)
        ]
        self.offering_groups = [
            offerings
            for template, blocking in opening_unusable_domains(cluster, templates).items()
            for offerings in group_offerings(
                cluster, template, filters, domain_keys, self.resources, headroom, avoid, self.drivers, blocking
            )
        ]
        if len({offerings.labels[keys.ZONE] for offerings in self.offering_groups}) > 1:
            # Whoever chooses between equal offering groups takes the first.
            load, rank = zone_loads(cluster), {template: i for i, template in enumerate(templates)}
            self.offering_groups.sort(key=lambda o: (rank[o.template], load[o.template.pool.name][o.labels[keys.ZONE]]))
        self._may_block_a_spread = any(offerings.blocks_a_spread for offerings in self.offering_groups)
        self._groups = groups
        self._verdicts: dict[Question, list[Reason | None]] = {}
        self._holding: dict[tuple[OfferingGroup, PodClass, VolumeCounts], Mask] = {}

    def need(self, cls: PodClass, volumes: VolumeCounts = ()) -> Floats:
        wanted = cls.requests | {_volumes_of(driver): count for driver, count in volumes} if volumes else cls.requests
        return np.array([wanted.get(resource, 0) for resource in self.resources], dtype=np.float64)

    def verdicts(self, cls: PodClass, constraints: Constraints) -> list[Reason | None]:
        """Why a new node of each offering group would refuse the pods, whatever its size and their wider domains."""
        if (cls, constraints) not in self._verdicts:
            others = ((g.cls, own) for g in self._groups if g.pods for own in (g.constraints, g.cls.needs.required))
            self._evaluate([q for q in dict.fromkeys(((cls, constraints), *others)) if q not in self._verdicts])
        return self._verdicts[cls, constraints]

    def suitable(self, cls: PodClass, constraints: Constraints) -> list[OfferingGroup]:
        """The offering groups that no rule refuses, whatever their sizes."""
        return [own for own, why in zip(self.offering_groups, self.verdicts(cls, constraints), strict=True) if not why]

    def advisable(self, group: PendingGroup) -> list[OfferingGroup]:
        """The suitable offering groups, less those that would block a spread, if others of their weight will do."""
        suitable = self.suitable(group.cls, group.constraints)
        if not self._may_block_a_spread or group.minds_domains:
            return suitable
        others = (offerings for offerings in suitable if not offerings.blocks_a_spread)
        weights = {own.weight for own in others if self.launchable(own, group.cls, group.volumes).any()}
        return [offerings for offerings in suitable if not (offerings.blocks_a_spread and offerings.weight in weights)]

    def holding(self, offerings: OfferingGroup, cls: PodClass, volumes: VolumeCounts = ()) -> Mask:
        """The rows that are available and large enough for one such pod."""
        if (key := (offerings, cls, volumes)) not in self._holding:
            self._holding[key] = offerings.holding(self.need(cls, volumes)) & offerings.available
        return self._holding[key]

    def launchable(self, offerings: OfferingGroup, cls: PodClass, volumes: VolumeCounts = ()) -> Mask:
        rows = self.holding(offerings, cls, volumes)
        return rows & self.limits.affordable(offerings) if self.limits.left.size else rows

    def fitting(self, offerings: OfferingGroup, load: Floats, refund: Floats | float = 0) -> Mask:
        """The available rows that hold the load and are within the limits, once `refund` is added to those."""
        rows = offerings.holding(load) & offerings.available
        return rows & self.limits.affordable(offerings, refund) if self.limits.left.size else rows

    def alternatives(self, own: OfferingGroup, asked_for: Mapping[PodClass, Constraints]) -> list[OfferingGroup]:
        """The offering groups that would serve these pods as well as this one does, itself included."""
        pinned = pinned_keys(asked_for)
        alike = [
            (i, other)
            for i, other in enumerate(self.offering_groups)
            if other.template is own.template
            and other.blocks_a_spread <= own.blocks_a_spread
            and other.last_resort <= own.last_resort
            and other.widely_counted_daemons == own.widely_counted_daemons
            and all(other.labels.get(key) == own.labels.get(key) for key in pinned)
        ]
        for question in asked_for.items() if len(alike) > 1 else ():
            verdicts = self.verdicts(*question)
            alike = [(i, other) for i, other in alike if verdicts[i] is None or other is own]
        return [other for _, other in alike]

    def shortfall(self, among: Sequence[OfferingGroup], load: Floats, refund: Floats | float = 0) -> dict[str, int]:
        """The minValues that a claim for this load would miss, given its alternatives and its share of the limits."""
        return among[0].template.shortfall(self._fallbacks(among, load, refund)[0])

    def reserve(self, among: Sequence[OfferingGroup], load: Floats, refund: Floats | float = 0) -> Floats:
        """The least of the limits that such a claim must be free to use, to keep enough types for minValues."""
        rows, draws = self._fallbacks(among, load, refund)
        order = np.argsort((draws / draws.max(axis=0, initial=1)).sum(axis=1), kind="stable")
        enough = bisect_left(range(len(rows)), True, key=lambda n: not among[0].template.shortfall(rows[order[:n]]))
        return np.asarray(draws[order[:enough]].max(axis=0, initial=0))

    def _fallbacks(self, among: Sequence[OfferingGroup], load: Floats, refund: Floats | float) -> tuple[Ints, Floats]:
        masks = {offerings: self.fitting(offerings, load, refund) for offerings in among}
        rows = np.concatenate([offerings.rows[mask] for offerings, mask in masks.items()])
        return rows, np.concatenate([self.limits.draw(offerings)[mask] for offerings, mask in masks.items()])

    def reach(self, group: PendingGroup, *, limited: bool = True) -> ReachableDomains | None:
        """The domains that the group's spreads must hold over, beyond those that have nodes."""
        if not group.strict_spread or not group.constraints.spreads:
            return None
        cls, rows_for = group.cls, self.launchable if limited else self.holding
        usable = [own for own in self.suitable(cls, cls.needs.required) if rows_for(own, cls, group.volumes).any()]
        spread_keys = (spread.query.key for spread in group.constraints.spreads if not spread.query.per_host)
        return {key: {offerings.labels[key] for offerings in usable if key in offerings.labels} for key in spread_keys}

    def _evaluate(self, questions: Sequence[Question]) -> None:
        alike: dict[Hashable, list[Question]] = defaultdict(list)
        for cls, rules in questions:
            alike[cls.needs.tolerations, rules.filters, rules.heeds_soft_taints].append((cls, rules))
        by_offerings: list[list[Reason | None]] = []
        for offerings in self.offering_groups:
            with self.cluster.trial():
                probe = offerings.stand_in()
                self.cluster.add_probe(probe)
                offerings.add_daemons(self.cluster, probe)
                by_offerings.append([why for own in alike.values() for why in self._refusals(own, probe)])
        for question, *answers in zip(itertools.chain(*alike.values()), *by_offerings, strict=True):
            self._verdicts[question] = answers

    def _refusals(self, alike: Sequence[Question], probe: NodeState) -> Sequence[Reason | None]:
        """The probe's refusal of each of these classes, which have the same tolerations and node filters."""
        cls, constraints = alike[0]
        if why := fixed_refusal(cls.needs, constraints, probe.shape):
            return [why] * len(alike)
        return [self._refusal(*question, probe) for question in alike]

    def _refusal(self, cls: PodClass, constraints: Constraints, probe: NodeState) -> Reason | None:
        alone = replace(constraints, affinity=()) if hosts_sought(self.cluster, constraints) else constraints
        topology, labels = self.cluster.topology, probe.shape.labels
        return port_refusal(cls.needs, probe) or neighbour_refusal(topology, cls, alone, labels, per_host=True)


def pool_refusals(options: LaunchOptions, pool: NodePool, group: PendingGroup) -> list[Reason]:
    """One reason for each rule that rules out some part of the pool."""
    verdicts = zip(options.offering_groups, options.verdicts(group.cls, group.constraints), strict=True)
    judged = {offerings: why for offerings, why in verdicts if offerings.template.pool is pool}
    if not judged:
        found = [Reason(NO_TYPES, "no instance type meets its requirements")]
    else:
        found = [why for why in judged.values() if why]
        found += _size_and_capacity_refusals(options, group, [own for own, why in judged.items() if why is None])
        # That a pod does not select the other offerings goes without saying, unless it selects none.
        found = [why for why in found if why.code != "NodeAffinity"] or found
    first_of_each = {why.code: why for why in reversed(found)}
    return [
        replace(why, message=f"nodepool {pool.name}: {why.message}", object=why.object or f"nodepool/{pool.name}")
        for why in reversed(first_of_each.values())
    ]


def _size_and_capacity_refusals(
    options: LaunchOptions, group: PendingGroup, suitable: list[OfferingGroup]
) -> Iterator[Reason]:
    cls, volumes = group.cls, group.volumes
    large_enough = [offerings for offerings in suitable if offerings.holding(options.need(cls, volumes)).any()]
    if suitable and not large_enough:
        yield _too_small(options, group, suitable)
    for offerings in large_enough:
        rows = options.launchable(offerings, cls, volumes)
        if why := _inter_pod_refusal(options, group, offerings):
            yield why
        elif not options.holding(offerings, cls, volumes).any():
            yield Reason("InsufficientCapacity", "every offering that would do is out of capacity for now")
        elif not rows.any():
            yield over_limit(options, offerings, options.holding(offerings, cls, volumes))
        elif offerings.template.min_values:
            yield _too_few_types(options, group, offerings)


def _inter_pod_refusal(options: LaunchOptions, group: PendingGroup, offerings: OfferingGroup) -> Reason | None:
    with options.cluster.trial():
        node = offerings.stand_in()
        options.cluster.add_node(node)
        offerings.add_daemons(options.cluster, node)
        return inter_pod_refusal(options.cluster, group.pods[0], group.constraints, node, options.reach(group))


def _too_few_types(options: LaunchOptions, group: PendingGroup, offerings: OfferingGroup) -> Reason:
    suitable = options.alternatives(offerings, {group.cls: group.constraints})
    need = options.need(group.cls, group.volumes)
    for key, count in options.shortfall(suitable, need, refund=np.inf).items():
        least = offerings.template.min_values[key]
        return Reason("MinValues", f"minValues asks for {least} values of {key}, and the types that fit have {count}")
    for other in suitable if options.shortfall(suitable, need) else ():
        rows = options.holding(other, group.cls, group.volumes)
        if (rows & ~options.limits.affordable(other)).any():
            return over_limit(options, other, rows)
    return Reason("MinValues", "beside the other launches, a claim could not keep enough types for minValues")


def _too_small(options: LaunchOptions, group: PendingGroup, suitable: list[OfferingGroup]) -> Reason:
    if any(offerings.holding(options.need(group.cls)).any() for offerings in suitable):
        volumes = ", ".join(f"{count} volumes of {driver}" for driver, count in group.volumes)
        return Reason("VolumeAttachLimit", f"the pod has {volumes}, and no type with room for it attaches so many")
    most = np.concatenate([offerings.room for offerings in suitable]).max(axis=0)
    requests = group.cls.requests
    beside = " beside its DaemonSet pods" if any(offerings.daemons for offerings in suitable) else ""
    for resource, largest in zip(options.resources, most, strict=True):
        if requests.get(resource, 0) > largest:
            wanted, room = (format_quantity(amount, resource) for amount in (requests[resource], max(int(largest), 0)))
            message = f"the pod requests {wanted} {resource}, and no type that it may use has more than {room}{beside}"
            return Reason("InsufficientResources", message)
    wanted = ", ".join(f"{format_quantity(amount, resource)} {resource}" for resource, amount in requests.items())
    return Reason("InsufficientResources", f"no type that the pod may use has room for all of {wanted}{beside}")


def over_limit(options: LaunchOptions, offerings: OfferingGroup, rows: Mask) -> Reason:
    """Names the limit that rules out the most of these rows of the offering group."""
    limits = options.limits
    over = limits.draw(offerings)[rows] > limits.left
    if (account := int(over.sum(axis=0).argmax())) >= len(limits.accounts):
        type_name, zone, _ = list(limits.reservations)[account - len(limits.accounts)]
        message = f"the reservation of {type_name} in {zone} is full"
        return Reason("ReservationFull", message, fix="enlarge it, or allow another capacity type")
    _, resource = limits.accounts[account]
    limit, fix = limit_in_words(offerings.template.pool, resource)
    return Reason("LimitReached", f"another node would exceed its limit of {limit}", fix=fix)
