"""Finding places for pods on given nodes, by the scheduler's rules. Call it within a trial."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, PodQuery
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.placement.host_groups import (
    HostGroup,
    Members,
    find_host_groups,
    may_start_anywhere,
    requests_of,
)
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.scheduling.rules import (
    ReachableDomains,
    copies_with_room,
    fixed_refusal,
    inter_pod_refusal,
    neighbour_refusal,
)

RulesFor = Callable[[PendingGroup], tuple[Constraints, ReachableDomains | None]]
"""What a backlog asks of a place."""


def required_rules(group: PendingGroup) -> tuple[Constraints, None]:
    return group.cls.needs.required, None


@dataclass(slots=True)
class NodeQuota:
    node: NodeState
    count: int


@dataclass(slots=True)
class PlacementAttempt:
    kept: bool = False


class Placer:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.assumed_pods: dict[NodeState, list[PodState]] = {}

    def assume(self, group: PendingGroup, node: NodeState, count: int = 1) -> None:
        """Puts the backlog's next pods on the node, unchecked."""
        pods = [group.pods.popleft() for _ in range(count)]
        self.assumed_pods.setdefault(node, []).extend(pods)
        if group.volumes:
            for pod in pods:
                self.cluster.put(pod, node)
        else:
            self.cluster.place(group.cls, node, count)

    @contextmanager
    def attempt(self, groups: Iterable[PendingGroup]) -> Iterator[PlacementAttempt]:
        """Unless it is kept, the model and these backlogs are left as they were."""
        before = [(b, b.pods.copy(), b.relaxations.copy(), b.strict_spread) for b in groups]
        attempt, assumed_pods = PlacementAttempt(), {node: len(pods) for node, pods in self.assumed_pods.items()}
        with self.cluster.trial() as trial:
            yield attempt
            if attempt.kept:
                trial.keep()
                return
        self.assumed_pods = {node: self.assumed_pods[node][:count] for node, count in assumed_pods.items()}
        for group, pods, relaxations, strict_spread in before:
            group.pods, group.relaxations, group.strict_spread = pods, relaxations, strict_spread

    def place_together(self, members: Members, node: NodeState, rules_for: RulesFor) -> bool:
        """Seats all of them on the node, or none."""
        if any(amount > node.free(resource) for resource, amount in requests_of(members).items()):
            return False
        quotas, apart = {group: NodeQuota(node, count) for group, count in members.items()}, Placer(self.cluster)
        with apart.attempt(members) as attempt:
            apart.fill_quotas({group: [quota] for group, quota in quotas.items()}, rules_for)
            attempt.kept = not any(quota.count for quota in quotas.values())
        if attempt.kept:
            self.assumed_pods.setdefault(node, []).extend(apart.assumed_pods[node])
        return attempt.kept

    def place_on(
        self,
        groups: Sequence[PendingGroup],
        nodes: Sequence[NodeState],
        rules_for: RulesFor,
        *,
        whole_groups: bool = False,
    ) -> None:
        """First fit, in the order given. `whole_groups` is as in `place_among`."""
        if nodes and (groups := waiting(groups)):
            free_capacity = FreeCapacityIndex(nodes, (r for group in groups for r in group.cls.requests))
            (self.place_among if whole_groups else self._first_fit)(groups, free_capacity, rules_for)

    def place_among(
        self, groups: Sequence[PendingGroup], free_capacity: FreeCapacityIndex, rules_for: RulesFor
    ) -> None:
        """First fit, but no pod gets a place that is too small for those that must share its host."""
        if not (sharing := find_host_groups(self.cluster, groups)):
            self._first_fit(groups, free_capacity, rules_for)
            return
        with self.attempt(groups) as attempt:
            self._first_fit(groups, free_capacity, rules_for)
            attempt.kept = not any(waiting(host_group.followers) for host_group in sharing)
        if not attempt.kept:
            for host_group in sharing:
                self._place_host_group(host_group, free_capacity, rules_for)
            left = {
                b
                for host_group in sharing
                if waiting(host_group.followers)
                for b in (*host_group.followers, *host_group.anchors)
            }
            self._first_fit([group for group in groups if group not in left], free_capacity, rules_for)

    def _place_host_group(self, host_group: HostGroup, free_capacity: FreeCapacityIndex, rules_for: RulesFor) -> None:
        def assume(members: Members) -> bool:
            return any(
                self.place_together(members, node, rules_for)
                for node in free_capacity.with_room_for(requests_of(members))
            )

        self._first_fit([b for b in host_group.followers if not may_start_anywhere(b)], free_capacity, rules_for)
        if waiting(host_group.followers) and not assume(host_group.whole()):
            while (members := host_group.share()) and assume(members):
                pass

    def _first_fit(self, groups: Sequence[PendingGroup], free_capacity: FreeCapacityIndex, rules_for: RulesFor) -> None:
        def quotas(group: PendingGroup) -> Iterable[NodeQuota]:
            return (NodeQuota(node, len(group.pods)) for node in free_capacity.suiting(group.cls, rules_for(group)[0]))

        self._fill({group: quotas(group) for group in waiting(groups)}, rules_for)

    def fill_quotas(self, plan: dict[PendingGroup, Iterable[NodeQuota]], rules_for: RulesFor) -> None:
        """Fills the quotas as far as the rules allow."""
        self._fill({group: self._suitable(group, quotas, rules_for) for group, quotas in plan.items()}, rules_for)

    def _fill(self, open_quotas: dict[PendingGroup, Iterable[NodeQuota]], rules_for: RulesFor) -> None:
        """One pod may open the way for another, so it goes round."""
        to_try = list(open_quotas)
        while to_try:
            changed: set[PodQuery] = set()
            for group in to_try:
                before = len(group.pods)
                open_quotas[group] = self._exhaust(group, open_quotas[group], rules_for)
                if len(group.pods) < before:
                    changed.update(group.cls.counted_by)
            to_try = [b for b in waiting(open_quotas) if not changed.isdisjoint(rules_for(b)[0].queries())]

    def _exhaust(self, group: PendingGroup, quotas: Iterable[NodeQuota], rules_for: RulesFor) -> list[NodeQuota]:
        """Only a spread or an affinity can open a node that was closed a moment ago."""
        constraints, _ = rules_for(group)
        while True:
            before = len(group.pods)
            quotas = self._go_round(group, quotas, rules_for)
            if len(group.pods) in (0, before) or not (constraints.spreads or constraints.affinity):
                return quotas

    def _suitable(self, group: PendingGroup, quotas: Iterable[NodeQuota], rules_for: RulesFor) -> Iterable[NodeQuota]:
        needs, (constraints, _) = group.cls.needs, rules_for(group)
        return (quota for quota in quotas if not fixed_refusal(needs, constraints, quota.node.shape))

    def _go_round(self, group: PendingGroup, quotas: Iterable[NodeQuota], rules_for: RulesFor) -> list[NodeQuota]:
        """Returns the quotas that are worth another try."""
        needs, (constraints, reach) = group.cls.needs, rules_for(group)
        # Pods that mind neither ports nor neighbours cannot get in each other's way.
        indifferent = not (needs.ports or constraints.spreads or constraints.anti_affinity)
        aloof = indifferent and not (constraints.affinity or group.cls.counted_by)
        wide = [query.key for query in constraints.queries() if not query.per_host]
        closed: set[tuple[str | None, ...]] = set()  # domains that have refused since the last pod was seated
        still_open = []
        for quota in quotas:
            node = quota.node
            domain = tuple(map(node.shape.labels.get, wide))
            if domain in closed:
                still_open.append(quota)
                continue
            room = min(copies_with_room(needs, node), quota.count, len(group.pods))
            limited = group.volumes and node.shape.attach_limits
            if room and aloof and not limited:  # only size can keep it off, which is the usual case
                self.assume(group, node, room)
                quota.count, room = quota.count - room, 0
            while room and not inter_pod_refusal(self.cluster, group.pods[0], constraints, node, reach):
                count = room if indifferent and not limited else 1
                self.assume(group, node, count)
                quota.count -= count
                room -= count
                closed.clear()
            if not group.pods:
                return []
            if room:
                still_open.append(quota)
                if wide and self._refuses_domain(group.cls, constraints, node, reach):
                    closed.add(domain)
        return still_open

    def _refuses_domain(
        self, cls: PodClass, constraints: Constraints, node: NodeState, reach: ReachableDomains | None
    ) -> bool:
        why = neighbour_refusal(self.cluster.topology, cls, constraints, node.shape.labels, reach, per_host=False)
        return why is not None and why.code == "TopologySpread"
