"""Plans nodes for pods that must share a host: the cheapest on which kube-scheduler would split no group."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import CPU, EPHEMERAL_STORAGE, MEMORY
from nodesmith.cluster.offerings import Floats, Ints
from nodesmith.planning.launch.launches import NodeDraft, NodeDrafts
from nodesmith.planning.launch.offering_groups import ALWAYS_MEASURED, OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.packing.choice import crowding_penalty
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.planning.placement.placer import (
    Members,
    Placer,
    PodsDueOnNode,
    RulesFor,
    find_host_groups,
    may_start_anywhere,
    requests_of,
)

Fleet = Sequence[tuple[OfferingGroup, int]]
"""New nodes, each as a position in its offering group."""

SCORE_NOISE = 0.02  # two scores are each rounded to a whole percent, and the scheduler breaks ties at random
REPEATS = 10  # replays, each with other noise


class SchedulerReplay:
    """A replay of how kube-scheduler would place pods that must share a host, and others, on some new nodes."""

    def __init__(self, options: LaunchOptions, host_groups: Sequence[Members], others: Members) -> None:
        """Queues the pods as the scheduler would. They must not have been placed yet."""
        turns: list[tuple[tuple[object, ...], PendingGroup, int | None]] = []
        for number, members in enumerate(host_groups):
            # Followers that come before their anchor are refused, and go to the back of the queue.
            leader = next(iter(members))
            first = () if may_start_anywhere(leader) else min(_queue_order(state.pod) for state in leader.pods)
            for pending, count in members.items():
                own = sorted(_queue_order(state.pod) for state in pending.pods)[:count]
                turns += (((turn < first, *turn), pending, number) for turn in own)
        for pending, count in others.items():
            turns += (((False, *_queue_order(state.pod)), pending, None) for state in list(pending.pods)[-count:])
        self.queue = [(pending, number) for _, pending, number in sorted(turns, key=lambda turn: turn[0])]
        groups = dict.fromkeys(pending for pending, _ in self.queue)
        self._needs = {g: options.need(g.cls, g.own_volumes()) for g in groups}
        self._suitable = {g: set(options.suitable(g.cls, g.cls.needs.required)) for g in groups}

    def outcome(self, fleet: Fleet, *, backwards: bool = False) -> list[Members] | None:
        """Each node's pods, or None if some pod may find no room on the host that it must share."""
        queue = self.queue[::-1] if backwards else self.queue
        for seed in range(REPEATS if fleet[1:] else 1):
            if (hosts := self._replay_once(fleet, queue, seed)) is None:
                return None
        if not hosts:
            return None
        return [{g: int(counts[i]) for g, counts in hosts.items() if counts[i]} for i in range(len(fleet))]

    def _replay_once(
        self, fleet: Fleet, queue: Sequence[tuple[PendingGroup, int | None]], seed: int
    ) -> Mapping[PendingGroup, Ints] | None:
        free = np.array([offerings.room[position] for offerings, position in fleet]).T.copy()
        overheads = [[offerings.overhead.get(r, 0) for offerings, _ in fleet] for r in (CPU, MEMORY)]
        size = np.maximum(free[:2] + overheads, 1)
        noise, host_weight = np.random.default_rng(seed), math.log(len(fleet) + 2)
        counts = {group: np.zeros(len(fleet), dtype=np.int64) for group in self._needs}
        allowed: dict[PendingGroup, Ints] = {}
        host_of: dict[int | None, int] = {}
        for group, number in queue:
            need = self._needs[group]
            if (host := host_of.get(number)) is None:
                if group not in allowed:
                    allowed[group] = np.array([offerings in self._suitable[group] for offerings, _ in fleet])
                after = free - need[:, None]
                open_ = ((after >= 0).all(axis=0) & allowed[group]).nonzero()[0]
                if not len(open_):
                    if number is None:
                        continue  # it can have a node later
                    return None
                score = (after[:2] / size).min(axis=0)[open_] + SCORE_NOISE * noise.random(len(open_))
                score -= crowding_penalty(counts[group][open_] * host_weight, int(counts[group].sum()))
                host = int(open_[score.argmax()])
                if number is not None:
                    host_of[number] = host
            elif (free[:, host] < need).any():
                return None
            free[:, host] -= need
            counts[group][host] += 1
        return counts


def _queue_order(pod: Pod) -> tuple[object, ...]:
    """A pod's place in the scheduler's queue.

    Timestamps are whole seconds, so this goes by the last write, which as a rule is the scheduler's refusal.
    """
    version = pod.metadata.resource_version
    return -pod.spec.priority, len(version), version, pod.age_order


MOST_PRICE_RATIO = 3.0  # to the cheapest nodes of one type that have enough room in all
MOST_MARKUP_FOR_BOTH_ORDERS = 1.25  # for nodes that stay safe if the pods arrive in the opposite order
MOST_STEPS = 30_000  # pods times offers, to bound the time of one search


class _Offer(NamedTuple):
    """A set of new nodes of one offering group, and its price."""

    price: float
    nodes: int
    offerings: OfferingGroup
    rows: dict[int, int]
    """How many nodes of each position in `offerings`."""

    @property
    def fleet(self) -> Fleet:
        return [(self.offerings, position) for position, count in self.rows.items() for _ in range(count)]


class HostGroupPlanner:
    """Chooses new nodes for the pods that must share a host, by required pod affinity."""

    def __init__(self, placer: Placer, options: LaunchOptions, drafts: NodeDrafts, rules_for: RulesFor) -> None:
        self._placer, self._options, self._drafts, self._rules_for = placer, options, drafts, rules_for

    def find(self, groups: Sequence[PendingGroup]) -> list[Members]:
        """The host groups among these pods that one new node could hold."""
        wholes = (host_group.whole() for host_group in find_host_groups(self._options.cluster, groups))
        return [members for members in wholes if self._offerings_for(members)]

    def place(self, host_groups: Sequence[Members], others: Members) -> None:
        """Drafts nodes for the host groups, and for those of the `others` that may as well run there."""
        alike: dict[tuple[tuple[OfferingGroup, ...], frozenset[str]], list[Members]] = defaultdict(list)
        for members in host_groups:
            alike[self._best_offerings(members), _devices(members)].append(members)
        others = dict(others)
        for (offering_groups, devices), own in alike.items():
            joining = {
                group: others.pop(group)
                for group in list(others)
                if _devices({group: 1}) == devices and {*offering_groups} <= {*self._best_offerings({group: 1})}
            }
            self.place_each(self._place_as_replayed(own, joining, offering_groups))

    def place_each(self, host_groups: Sequence[Members]) -> None:
        """Places each host group on an existing draft, or else on the cheapest new node that holds it."""
        for members in host_groups:
            drafts = (draft for draft in self._drafts if not draft.offerings.template.min_values)
            if not any(self._place_on(members, draft) for draft in drafts):
                self._place_alone(members)

    def _place_as_replayed(
        self, host_groups: list[Members], others: Members, offering_groups: Sequence[OfferingGroup]
    ) -> list[Members]:
        """Drafts the nodes that the replay favours, and returns the host groups that are left."""
        replay = SchedulerReplay(self._options, host_groups, others)
        if (offer := self._choose(replay, self._offers(host_groups, others, offering_groups))) is None:
            return host_groups
        drafts = [self._drafts.open(*node) for node in offer.fleet]
        outcome = list(zip(drafts, replay.outcome(offer.fleet) or (), strict=False))
        left = []
        for members in sorted(host_groups, key=lambda members: (-self._load(members)).tolist()):
            likely = (draft for draft, pods in outcome if next(reversed(members)) in pods)
            if not any(self._place_on(members, draft) for draft in (*likely, *drafts)):
                left.append(members)
        plain = [g for g in waiting(others) if not any(g in members for members in host_groups)]
        quotas = {g: [PodsDueOnNode(draft.node, pods[g]) for draft, pods in outcome if g in pods] for g in plain}
        self._placer.fill_quotas(quotas, self._rules_for)
        for draft in drafts:
            draft.note({group.cls: group.constraints for group in others})
            self._finish(draft, keeps_size=bool(outcome[1:]))
        return left

    def _choose(self, replay: SchedulerReplay, offers: list[_Offer]) -> _Offer | None:
        """The cheapest safe offer, or a costlier one that is safe in the opposite order too. Else the cheapest."""
        tries = max(2, MOST_STEPS // len(replay.queue))
        # Most offers mix two types, and few of those pass, so the others are sampled apart.
        plain, mixed = ([offer for offer in offers if len(offer.rows) == types] for types in (1, 2))
        safe = None
        for offer in sorted([*_sample(plain, tries), *_sample(mixed, tries)], key=lambda offer: offer[:2]):
            if safe and offer.price > MOST_MARKUP_FOR_BOTH_ORDERS * safe.price:
                break
            if replay.outcome(offer.fleet):
                if replay.outcome(offer.fleet, backwards=True):
                    return offer
                safe = safe or offer
        return safe or next(iter(plain or mixed), None)

    def _place_alone(self, members: Members) -> None:
        load = self._load(members)
        varied = (offerings for offerings in self._offerings_for(members) if self._varied(offerings, [members])(load))
        offers = [(offerings, int(self._options.fitting(offerings, load).argmax())) for offerings in varied]
        for node in sorted(offers, key=lambda o: (-o[0].weight, o[0].drawbacks, o[0].price[o[1]])):
            draft = self._drafts.open(*node)
            placed = self._place_on(members, draft)
            self._finish(draft, keeps_size=False)
            if placed:
                return

    def _place_on(self, members: Members, draft: NodeDraft) -> bool:
        if placed := self._placer.place_together(members, draft.node, self._rules_for):
            draft.note({group.cls: group.constraints for group in members})
        return placed

    def _finish(self, draft: NodeDraft, *, keeps_size: bool) -> None:
        if draft.node not in self._placer.assumed_pods:
            self._drafts.discard(draft)
            return
        if keeps_size:
            draft.least_load = _size(draft.offerings, draft.position)
        else:
            self._drafts.shrink(draft)
        self._drafts.reserve_for_min_values(draft)

    def _offers(self, host_groups: list[Members], others: Members, among: Sequence[OfferingGroup]) -> list[_Offer]:
        """The offers of the best of the offering groups, the cheapest first."""
        by_group = (sorted(self._offers_at(own, host_groups, others), key=lambda offer: offer[:2]) for own in among)
        return min(filter(None, by_group), key=lambda own: (own[0].offerings.drawbacks, own[0].price), default=[])

    def _offers_at(self, offerings: OfferingGroup, host_groups: Sequence[Members], others: Members) -> Iterator[_Offer]:
        """Nodes of a type that holds any of the groups, alone or beside nodes of one cheaper type."""
        loads, limits = np.array([self._load(members) for members in host_groups]), self._options.limits
        total = loads.sum(axis=0) + self._load(others)
        most, draw = len(host_groups) + sum(others.values()), limits.draw(offerings)
        rows = self._rows(offerings, [*host_groups, others])
        large = rows[offerings.holding(loads.max(axis=0))[rows]].tolist()
        needed = dict(zip(large, _nodes_for(total, offerings.room[large]).tolist(), strict=True))
        ceiling = MOST_PRICE_RATIO * min((count * offerings.price[row] for row, count in needed.items()), default=0)

        def offer(counts: dict[int, int]) -> Iterator[_Offer]:
            price, nodes = sum(n * offerings.price[row] for row, n in counts.items()), sum(counts.values())
            drawn = (n * draw[row] for row, n in counts.items())
            if nodes <= most and price <= ceiling and (sum(drawn) <= limits.left).all():
                yield _Offer(round(price, 9), nodes, offerings, counts)

        fits = (loads[:, None] <= offerings.room[rows]).all(axis=2)
        too_large = ~fits.T @ loads  # for each type, the load that must go elsewhere
        for row in large:
            count = 1
            while count <= most and count * offerings.price[row] <= ceiling:
                if count >= needed[row]:
                    yield from offer({row: count})
                smaller = rows[(rows < row) & fits.any(axis=0) & (too_large <= count * offerings.room[row]).all(axis=1)]
                counts = _nodes_for(total - count * offerings.room[row], offerings.room[smaller])
                for small, rest in zip(smaller, counts, strict=True):
                    if count + rest <= most:
                        yield from offer({row: count, int(small): int(rest)})
                count = max(count + 1, min(math.floor(count * 1.15), most))

    def _rows(self, offerings: OfferingGroup, everyone: Sequence[Members]) -> Ints:
        """The positions worth trying, the cheapest first."""
        limits, varied = self._options.limits, self._varied(offerings, everyone)
        limited = limits.apply_to(offerings)
        rows = limits.frontier(offerings, limits.usable(offerings)) if limited else offerings.frontier
        return np.array([row for row in np.sort(rows) if varied(_size(offerings, row))], dtype=np.int64)

    def _varied(self, offerings: OfferingGroup, everyone: Sequence[Members]) -> Callable[[Floats], bool]:
        """Returns what tells whether a claim for a load would meet minValues."""
        if not self._drafts.must_keep_variety(offerings):
            return lambda load: True
        others = self._options.alternatives(offerings, {g.cls: g.constraints for members in everyone for g in members})
        return lambda load: not self._options.shortfall(others, load)

    def _best_offerings(self, members: Members) -> tuple[OfferingGroup, ...]:
        offering_groups = self._offerings_for(members)
        return tuple(offerings for offerings in offering_groups if offerings.weight == offering_groups[0].weight)

    def _offerings_for(self, members: Members) -> list[OfferingGroup]:
        """The offering groups in which one node could hold them all, from the weightiest pool down."""
        options, load = self._options, self._load(members)
        suited = Counter(offerings for group in members for offerings in options.suitable(group.cls, group.constraints))
        shared = (offerings for offerings in options.offering_groups if suited[offerings] == len(members))
        return [offerings for offerings in shared if options.fitting(offerings, load).any()]

    def _load(self, members: Members) -> Floats:
        needs = [count * self._options.need(group.cls, group.own_volumes()) for group, count in members.items()]
        return np.asarray(np.sum(needs, axis=0))


def _sample(offers: list[_Offer], most: int) -> list[_Offer]:
    """A sample that has the first and the last offer, and more of the early ones than of the late."""
    if len(offers) <= most:
        return offers
    return [offers[rank - 1] for rank in np.unique(np.geomspace(1, len(offers), most).round().astype(int))]


def _nodes_for(load: Floats, rooms: Floats) -> Ints:
    """How many nodes of each type the load would fill, and at least one."""
    return np.asarray(np.ceil((load / np.maximum(rooms, 1)).max(axis=1, initial=1)), dtype=np.int64)


def _size(offerings: OfferingGroup, position: int) -> Floats:
    """The CPU and memory by which the scheduler ranks such a node, as a load."""
    return np.where(np.arange(len(offerings.resources)) < 2, offerings.room[position], 0)


def _devices(members: Members) -> frozenset[str]:
    """The extended resources that the pods request. Nodes with those cost too much to enlarge for other pods."""
    return frozenset(requests_of(members).keys() - {*ALWAYS_MEASURED, EPHEMERAL_STORAGE})
