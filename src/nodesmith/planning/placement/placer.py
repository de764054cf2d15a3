"""Finding places for pods on given nodes, by the scheduler's rules. Call it within a trial."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, PodQuery
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.placement.host_groups import HostGroup, Members, host_groups, may_start_anywhere, requests_of
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.scheduling.neighbour_rules import Reach, neighbour_refusal
from nodesmith.scheduling.node_rules import copies_with_room, fixed_refusal
from nodesmith.scheduling.rules import company_refusal

Standard = Callable[[PendingGroup], tuple[Constraints, Reach | None]]
"""What a backlog asks of a place."""


def as_the_scheduler_would(backlog: PendingGroup) -> tuple[Constraints, None]:
    return backlog.cls.needs.required, None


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
        self.guests: dict[NodeState, list[PodState]] = {}

    def seat(self, backlog: PendingGroup, node: NodeState, count: int = 1) -> None:
        """Puts the backlog's next pods on the node, unchecked."""
        pods = [backlog.pods.popleft() for _ in range(count)]
        self.guests.setdefault(node, []).extend(pods)
        if backlog.volumes:
            for pod in pods:
                self.cluster.put(pod, node)
        else:
            self.cluster.place(backlog.cls, node, count)

    @contextmanager
    def attempt(self, backlogs: Iterable[PendingGroup]) -> Iterator[PlacementAttempt]:
        """Unless it is kept, the model and these backlogs are left as they were."""
        before = [(b, b.pods.copy(), b.rungs.copy(), b.strict_spread) for b in backlogs]
        attempt, guests = PlacementAttempt(), {node: len(pods) for node, pods in self.guests.items()}
        with self.cluster.trial() as trial:
            yield attempt
            if attempt.kept:
                trial.keep()
                return
        self.guests = {node: self.guests[node][:count] for node, count in guests.items()}
        for backlog, pods, rungs, strict_spread in before:
            backlog.pods, backlog.rungs, backlog.strict_spread = pods, rungs, strict_spread

    def together(self, members: Members, node: NodeState, standard: Standard) -> bool:
        """Seats all of them on the node, or none."""
        if any(amount > node.free(resource) for resource, amount in requests_of(members).items()):
            return False
        quotas, apart = {backlog: NodeQuota(node, count) for backlog, count in members.items()}, Placer(self.cluster)
        with apart.attempt(members) as attempt:
            apart.as_planned({backlog: [quota] for backlog, quota in quotas.items()}, standard)
            attempt.kept = not any(quota.count for quota in quotas.values())
        if attempt.kept:
            self.guests.setdefault(node, []).extend(apart.guests[node])
        return attempt.kept

    def anywhere(
        self,
        backlogs: Sequence[PendingGroup],
        nodes: Sequence[NodeState],
        standard: Standard,
        *,
        whole_groups: bool = False,
    ) -> None:
        """First fit, in the order given. `whole_groups` is as in `among`."""
        if nodes and (backlogs := waiting(backlogs)):
            vacancies = FreeCapacityIndex(nodes, (r for backlog in backlogs for r in backlog.cls.requests))
            (self.among if whole_groups else self._first_fit)(backlogs, vacancies, standard)

    def among(self, backlogs: Sequence[PendingGroup], vacancies: FreeCapacityIndex, standard: Standard) -> None:
        """First fit, but no pod gets a place that is too small for those that must share its host."""
        if not (groups := host_groups(self.cluster, backlogs)):
            self._first_fit(backlogs, vacancies, standard)
            return
        with self.attempt(backlogs) as attempt:
            self._first_fit(backlogs, vacancies, standard)
            attempt.kept = not any(waiting(group.followers) for group in groups)
        if not attempt.kept:
            for group in groups:
                self._seat_group(group, vacancies, standard)
            left = {b for group in groups if waiting(group.followers) for b in (*group.followers, *group.anchors)}
            self._first_fit([backlog for backlog in backlogs if backlog not in left], vacancies, standard)

    def _seat_group(self, group: HostGroup, vacancies: FreeCapacityIndex, standard: Standard) -> None:
        def seat(members: Members) -> bool:
            return any(self.together(members, node, standard) for node in vacancies.with_room_for(requests_of(members)))

        self._first_fit([b for b in group.followers if not may_start_anywhere(b)], vacancies, standard)
        if waiting(group.followers) and not seat(group.whole()):
            while (members := group.share()) and seat(members):
                pass

    def _first_fit(self, backlogs: Sequence[PendingGroup], vacancies: FreeCapacityIndex, standard: Standard) -> None:
        def quotas(backlog: PendingGroup) -> Iterable[NodeQuota]:
            return (NodeQuota(node, len(backlog.pods)) for node in vacancies.suiting(backlog.cls, standard(backlog)[0]))

        self._fill({backlog: quotas(backlog) for backlog in waiting(backlogs)}, standard)

    def as_planned(self, plan: dict[PendingGroup, Iterable[NodeQuota]], standard: Standard) -> None:
        """Fills the quotas as far as the rules allow."""
        self._fill({backlog: self._suitable(backlog, quotas, standard) for backlog, quotas in plan.items()}, standard)

    def _fill(self, open_quotas: dict[PendingGroup, Iterable[NodeQuota]], standard: Standard) -> None:
        """One pod may open the way for another, so it goes round."""
        to_try = list(open_quotas)
        while to_try:
            changed: set[PodQuery] = set()
            for backlog in to_try:
                before = len(backlog.pods)
                open_quotas[backlog] = self._exhaust(backlog, open_quotas[backlog], standard)
                if len(backlog.pods) < before:
                    changed.update(backlog.cls.counted_by)
            to_try = [b for b in waiting(open_quotas) if not changed.isdisjoint(standard(b)[0].queries())]

    def _exhaust(self, backlog: PendingGroup, quotas: Iterable[NodeQuota], standard: Standard) -> list[NodeQuota]:
        """Only a spread or an affinity can open a node that was closed a moment ago."""
        constraints, _ = standard(backlog)
        while True:
            before = len(backlog.pods)
            quotas = self._go_round(backlog, quotas, standard)
            if len(backlog.pods) in (0, before) or not (constraints.spreads or constraints.affinity):
                return quotas

    def _suitable(self, backlog: PendingGroup, quotas: Iterable[NodeQuota], standard: Standard) -> Iterable[NodeQuota]:
        needs, (constraints, _) = backlog.cls.needs, standard(backlog)
        return (quota for quota in quotas if not fixed_refusal(needs, constraints, quota.node.shape))

    def _go_round(self, backlog: PendingGroup, quotas: Iterable[NodeQuota], standard: Standard) -> list[NodeQuota]:
        """Returns the quotas that are worth another try."""
        needs, (constraints, reach) = backlog.cls.needs, standard(backlog)
        # Pods that mind neither ports nor neighbours cannot get in each other's way.
        indifferent = not (needs.ports or constraints.spreads or constraints.anti_affinity)
        aloof = indifferent and not (constraints.affinity or backlog.cls.counted_by)
        wide = [query.key for query in constraints.queries() if not query.per_host]
        closed: set[tuple[str | None, ...]] = set()  # domains that have refused since the last pod was seated
        still_open = []
        for quota in quotas:
            node = quota.node
            domain = tuple(map(node.shape.labels.get, wide))
            if domain in closed:
                still_open.append(quota)
                continue
            room = min(copies_with_room(needs, node), quota.count, len(backlog.pods))
            limited = backlog.volumes and node.shape.attach_limits
            if room and aloof and not limited:  # only size can keep it off, which is the usual case
                self.seat(backlog, node, room)
                quota.count, room = quota.count - room, 0
            while room and not company_refusal(self.cluster, backlog.pods[0], constraints, node, reach):
                count = room if indifferent and not limited else 1
                self.seat(backlog, node, count)
                quota.count -= count
                room -= count
                closed.clear()
            if not backlog.pods:
                return []
            if room:
                still_open.append(quota)
                if wide and self._refuses_domain(backlog.cls, constraints, node, reach):
                    closed.add(domain)
        return still_open

    def _refuses_domain(self, cls: PodClass, constraints: Constraints, node: NodeState, reach: Reach | None) -> bool:
        why = neighbour_refusal(self.cluster.topology, cls, constraints, node.shape.labels, reach, per_host=False)
        return why is not None and why.code == "TopologySpread"
