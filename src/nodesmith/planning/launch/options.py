"""Everything that could be bought for a batch of pods, and which of it each backlog may use."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from nodesmith.api import keys
from nodesmith.api.karpenter import NodePool
from nodesmith.api.reasons import Reason
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, PodQuery, Term
from nodesmith.cluster.offerings import Floats, Ints, Mask
from nodesmith.cluster.state import NodeState, PodClass
from nodesmith.planning.launch.limits import RemainingLimits
from nodesmith.planning.launch.offering_groups import (
    ALWAYS_MEASURED,
    OfferingGroup,
    group_offerings,
    opening_unusable_domains,
    zone_loads,
)
from nodesmith.planning.launch.templates import node_templates
from nodesmith.planning.placement.pending import PendingGroup, VolumeCounts
from nodesmith.scheduling.rules import ReachableDomains, fixed_refusal, neighbour_refusal, port_refusal

Question = tuple[PodClass, Constraints]
MOST_WAYS = 64


def wide_keys(cls: PodClass, constraints: Iterable[Constraints]) -> list[str]:
    """The topology keys, the hostname aside, by which it matters to these pods or to others where they go."""
    queries = (*cls.counted_by, *(query for one in constraints for query in one.queries()))
    return list(dict.fromkeys(query.key for query in queries if not query.per_host))


def _ways_to_meet(constraints: Constraints) -> Iterator[Term]:
    """Every term alone, and one term of each filter together."""
    choices = [node_filter.terms for node_filter in constraints.filters]
    yield from itertools.chain(*choices)
    yield from (sum(terms, ()) for terms in itertools.islice(itertools.product(*choices), MOST_WAYS))


def _limited_drivers(cluster: Cluster, pools: Sequence[NodePool], groups: Sequence[PendingGroup]) -> list[str]:
    """The CSI drivers that have an attach limit, of any pods of these classes: a backlog may be only a sample."""
    classes = {group.cls for group in groups}
    users = (state for users in cluster.pods.by_claim.values() for state in users.values() if state.cls in classes)
    drivers = {attachment.driver for state in users for attachment in state.volumes.attachments}
    drivers.update(driver for group in groups for driver, _ in group.volumes)
    tables = {table for pool in pools if drivers and (table := cluster.catalogues.table(pool.class_ref))}
    return sorted(d for d in drivers if any(np.isfinite(table.attachable(d)).any() for table in tables))


def _volumes_of(driver: str) -> str:
    """Attachments are packed like a resource of this name."""
    return f"(volumes of {driver})"


class LaunchOptions:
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
        filters = list(
            dict.fromkeys(f for group in groups for relaxation in group.relaxations for f in relaxation.filters)
        )
        domain_keys = list(dict.fromkeys(key for b in groups for key in wide_keys(b.cls, b.relaxations)))
        terms = list(
            dict.fromkeys(term for b in groups for relaxation in b.relaxations for term in _ways_to_meet(relaxation))
        )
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
            # Whoever chooses between equal sites takes the first.
            loads, first = zone_loads(cluster), {template: i for i, template in enumerate(templates)}
            self.offering_groups.sort(
                key=lambda s: (first[s.template], loads[s.template.pool.name][s.labels[keys.ZONE]])
            )
        self._may_block_a_spread = any(offerings.blocks_a_spread for offerings in self.offering_groups)
        self._groups = groups
        self._verdicts: dict[Question, list[Reason | None]] = {}
        self._holding: dict[tuple[OfferingGroup, PodClass, VolumeCounts], Mask] = {}

    def need(self, cls: PodClass, volumes: VolumeCounts = ()) -> Floats:
        wanted = cls.requests | {_volumes_of(driver): count for driver, count in volumes} if volumes else cls.requests
        return np.array([wanted.get(resource, 0) for resource in self.resources], dtype=np.float64)

    def verdicts(self, cls: PodClass, constraints: Constraints) -> list[Reason | None]:
        """For each site, why a new node there would refuse the pods, whatever its size and their wider domains."""
        if (cls, constraints) not in self._verdicts:
            others = (
                (b.cls, relaxation)
                for b in self._groups
                if b.pods
                for relaxation in (b.constraints, b.cls.needs.required)
            )
            self._judge([q for q in dict.fromkeys(((cls, constraints), *others)) if q not in self._verdicts])
        return self._verdicts[cls, constraints]

    def suitable(self, cls: PodClass, constraints: Constraints) -> list[OfferingGroup]:
        return [
            offerings
            for offerings, why in zip(self.offering_groups, self.verdicts(cls, constraints), strict=True)
            if why is None
        ]

    def advisable(self, group: PendingGroup) -> list[OfferingGroup]:
        """The suitable sites, less those that would block a spread, if others of their weight will do."""
        cls, offering_groups = group.cls, self.suitable(group.cls, group.constraints)
        if not self._may_block_a_spread or group.minds_domains:
            return offering_groups
        others = (offerings for offerings in offering_groups if not offerings.blocks_a_spread)
        weights = {offerings.weight for offerings in others if self.launchable(offerings, cls, group.volumes).any()}
        return [
            offerings
            for offerings in offering_groups
            if not (offerings.blocks_a_spread and offerings.weight in weights)
        ]

    def holding(self, offerings: OfferingGroup, cls: PodClass, volumes: VolumeCounts = ()) -> Mask:
        """The site's rows that can be had and are large enough for one such pod."""
        if (key := (offerings, cls, volumes)) not in self._holding:
            self._holding[key] = offerings.holding(self.need(cls, volumes)) & offerings.available
        return self._holding[key]

    def launchable(self, offerings: OfferingGroup, cls: PodClass, volumes: VolumeCounts = ()) -> Mask:
        rows = self.holding(offerings, cls, volumes)
        return rows & self.limits.affordable(offerings) if self.limits.left.size else rows

    def alternatives(self, own: OfferingGroup, promises: Mapping[PodClass, Constraints]) -> list[OfferingGroup]:
        """The sites that would serve these pods as well as this one does, itself included."""
        pinned = {key for cls, constraints in promises.items() for key in wide_keys(cls, [constraints])}
        offering_groups = [
            (i, offerings)
            for i, offerings in enumerate(self.offering_groups)
            if offerings.template is own.template
            and offerings.blocks_a_spread <= own.blocks_a_spread
            and offerings.last_resort <= own.last_resort
            and offerings.far_felt_daemons == own.far_felt_daemons
            and all(offerings.labels.get(key) == own.labels.get(key) for key in pinned)
        ]
        if len(offering_groups) > 1:
            for promise in promises.items():
                verdicts = self.verdicts(*promise)
                offering_groups = [
                    (i, offerings) for i, offerings in offering_groups if verdicts[i] is None or offerings is own
                ]
        return [offerings for _, offerings in offering_groups]

    def shortfall(
        self, offering_groups: Sequence[OfferingGroup], load: Floats, refund: Floats | float = 0
    ) -> dict[str, int]:
        """The minValues that a claim for this load would miss, given its alternatives and its share of the limits."""
        return offering_groups[0].template.shortfall(self._fallbacks(offering_groups, load, refund)[0])

    def reserve(self, offering_groups: Sequence[OfferingGroup], load: Floats, refund: Floats | float = 0) -> Floats:
        """The least of the limits that such a claim must be free to use, to keep enough types for minValues."""
        rows, draws = self._fallbacks(offering_groups, load, refund)
        order = np.argsort((draws / draws.max(axis=0, initial=1)).sum(axis=1), kind="stable")
        enough = bisect_left(
            range(len(rows)), True, key=lambda n: not offering_groups[0].template.shortfall(rows[order[:n]])
        )
        return np.asarray(draws[order[:enough]].max(axis=0, initial=0))

    def _fallbacks(
        self, offering_groups: Sequence[OfferingGroup], load: Floats, refund: Floats | float
    ) -> tuple[Ints, Floats]:
        masks = {
            offerings: offerings.holding(load) & offerings.available & self.limits.affordable(offerings, refund)
            for offerings in offering_groups
        }
        rows = np.concatenate([offerings.rows[mask] for offerings, mask in masks.items()])
        return rows, np.concatenate([self.limits.draw(offerings)[mask] for offerings, mask in masks.items()])

    def reach(self, group: PendingGroup, *, limited: bool = True) -> ReachableDomains | None:
        """The domains that the backlog's spreads must hold over, beyond those that have nodes."""
        if not group.strict_spread or not group.constraints.spreads:
            return None
        cls, rows_for = group.cls, self.launchable if limited else self.holding
        offering_groups = [
            offerings
            for offerings in self.suitable(cls, cls.needs.required)
            if rows_for(offerings, cls, group.volumes).any()
        ]
        spread_keys = (spread.query.key for spread in group.constraints.spreads if not spread.query.per_host)
        return {
            key: {offerings.labels[key] for offerings in offering_groups if key in offerings.labels}
            for key in spread_keys
        }

    def hosts_sought(self, constraints: Constraints) -> list[PodQuery]:
        """The pods beside which these want to run, unless DaemonSets provide them. A new node alone will not do."""
        wanted = (query for terms in constraints.affinity for query in terms if query.per_host)
        return [query for query in wanted if query not in self._met_by_daemons]

    @cached_property
    def _met_by_daemons(self) -> set[PodQuery]:
        return {query for daemon in self.cluster.pods.daemons.values() for query in daemon.cls.counted_by}

    def _judge(self, questions: Sequence[Question]) -> None:
        sorts: dict[Hashable, list[Question]] = defaultdict(list)
        for cls, rules in questions:
            sorts[cls.needs.tolerations, rules.filters, rules.heeds_soft_taints].append((cls, rules))
        by_offerings: list[list[Reason | None]] = []
        for offerings in self.offering_groups:
            with self.cluster.trial():
                probe = offerings.stand_in()
                self.cluster.add_probe(probe)
                offerings.add_daemons(self.cluster, probe)
                by_offerings.append(
                    list(itertools.chain.from_iterable(self._refusals(own, probe) for own in sorts.values()))
                )
        for question, *answers in zip(itertools.chain(*sorts.values()), *by_offerings, strict=True):
            self._verdicts[question] = answers

    def _refusals(self, alike: Sequence[Question], probe: NodeState) -> Sequence[Reason | None]:
        """For pods that are alike to the fixed rules."""
        cls, constraints = alike[0]
        if why := fixed_refusal(cls.needs, constraints, probe.shape):
            return [why] * len(alike)
        return [self._refusal(*question, probe) for question in alike]

    def _refusal(self, cls: PodClass, constraints: Constraints, probe: NodeState) -> Reason | None:
        alone = constraints.without_affinity() if self.hosts_sought(constraints) else constraints
        return port_refusal(cls.needs, probe) or neighbour_refusal(
            self.cluster.topology, cls, alone, probe.shape.labels, per_host=True
        )
