"""Finding places for pods on given nodes, by the scheduler's rules. Call it within a trial."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, Query
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.backlog import Backlog, waiting
from nodesmith.planning.vacancies import Vacancies
from nodesmith.scheduling.neighbour_rules import Reach, neighbour_refusal
from nodesmith.scheduling.node_rules import copies_with_room, fixed_refusal
from nodesmith.scheduling.rules import company_refusal

Standard = Callable[[Backlog], tuple[Constraints, Reach | None]]
"""What a backlog asks of a place."""


def as_the_scheduler_would(backlog: Backlog) -> tuple[Constraints, None]:
    return backlog.cls.needs.required, None


@dataclass(slots=True)
class Quota:
    node: NodeState
    count: int


class Seating:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.guests: dict[NodeState, list[PodState]] = {}

    def seat(self, backlog: Backlog, node: NodeState, count: int = 1) -> None:
        """Puts the backlog's next pods on the node, unchecked."""
        pods = [backlog.pods.popleft() for _ in range(count)]
        self.guests.setdefault(node, []).extend(pods)
        if backlog.volumes:
            for pod in pods:
                self.cluster.put(pod, node)
        else:
            self.cluster.place(backlog.cls, node, count)

    def anywhere(self, backlogs: Sequence[Backlog], nodes: Sequence[NodeState], standard: Standard) -> None:
        """First fit, in the order given."""
        if nodes and (backlogs := waiting(backlogs)):
            self.among(backlogs, Vacancies(nodes, (r for backlog in backlogs for r in backlog.cls.requests)), standard)

    def among(self, backlogs: Sequence[Backlog], vacancies: Vacancies, standard: Standard) -> None:
        """As `anywhere`, for those who ask about the same nodes many times."""

        def quotas(backlog: Backlog) -> Iterable[Quota]:
            return (Quota(node, len(backlog.pods)) for node in vacancies.suiting(backlog.cls, standard(backlog)[0]))

        self._fill({backlog: quotas(backlog) for backlog in waiting(backlogs)}, standard)

    def as_planned(self, plan: dict[Backlog, Iterable[Quota]], standard: Standard) -> None:
        """Fills the quotas as far as the rules allow."""
        self._fill({backlog: self._suitable(backlog, quotas, standard) for backlog, quotas in plan.items()}, standard)

    def _fill(self, open_quotas: dict[Backlog, Iterable[Quota]], standard: Standard) -> None:
        """One pod may open the way for another, so it goes round."""
        to_try = list(open_quotas)
        while to_try:
            changed: set[Query] = set()
            for backlog in to_try:
                before = len(backlog.pods)
                open_quotas[backlog] = self._exhaust(backlog, open_quotas[backlog], standard)
                if len(backlog.pods) < before:
                    changed.update(backlog.cls.counted_by)
            to_try = [b for b in waiting(open_quotas) if not changed.isdisjoint(standard(b)[0].queries())]

    def _exhaust(self, backlog: Backlog, quotas: Iterable[Quota], standard: Standard) -> list[Quota]:
        """Only a spread or an affinity can open a node that was closed a moment ago."""
        constraints, _ = standard(backlog)
        while True:
            before = len(backlog.pods)
            quotas = self._go_round(backlog, quotas, standard)
            if len(backlog.pods) in (0, before) or not (constraints.spreads or constraints.affinity):
                return quotas

    def _suitable(self, backlog: Backlog, quotas: Iterable[Quota], standard: Standard) -> Iterable[Quota]:
        needs, (constraints, _) = backlog.cls.needs, standard(backlog)
        return (quota for quota in quotas if not fixed_refusal(needs, constraints, quota.node.shape))

    def _go_round(self, backlog: Backlog, quotas: Iterable[Quota], standard: Standard) -> list[Quota]:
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
