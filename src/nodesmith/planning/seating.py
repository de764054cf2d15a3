"""Finding places for pods on given nodes, by the scheduler's rules. Call it within a trial."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.backlog import Backlog, waiting
from nodesmith.scheduling.neighbour_rules import Reach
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
        if any(pod.volumes.attachments for pod in pods):
            for pod in pods:
                self.cluster.put(pod, node)
        else:
            self.cluster.place(backlog.cls, node, count)

    def anywhere(self, backlogs: Sequence[Backlog], nodes: Sequence[NodeState], standard: Standard) -> None:
        """First fit, in the order given."""
        backlogs = waiting(backlogs)
        if not backlogs or not nodes:
            return
        resources = list(dict.fromkeys(resource for backlog in backlogs for resource in backlog.cls.requests))
        # Only a sieve: it goes stale as pods are seated, and the rules have the last word.
        free = np.array([[node.free(resource) for node in nodes] for resource in resources], dtype=np.float64)

        def quotas(backlog: Backlog) -> Iterable[Quota]:
            need = np.array([backlog.cls.requests.get(resource, -np.inf) for resource in resources])
            roomy = np.flatnonzero((free >= need[:, None]).all(axis=0))
            return (Quota(nodes[i], len(backlog.pods)) for i in roomy.tolist())

        self.as_planned({backlog: quotas(backlog) for backlog in backlogs}, standard)

    def as_planned(self, plan: dict[Backlog, Iterable[Quota]], standard: Standard) -> None:
        """Fills the quotas as far as the rules allow. One pod may open the way for another, so it goes round."""
        open_quotas = {backlog: self._suitable(backlog, quotas, standard) for backlog, quotas in plan.items()}
        progress = True
        while progress:
            progress = False
            for backlog, quotas in open_quotas.items():
                before = -1
                while before != (before := len(backlog.pods)) and backlog.pods:
                    quotas = open_quotas[backlog] = self._go_round(backlog, quotas, standard)
                    progress |= len(backlog.pods) < before

    def _suitable(self, backlog: Backlog, quotas: Iterable[Quota], standard: Standard) -> Iterable[Quota]:
        needs, (constraints, _) = backlog.cls.needs, standard(backlog)
        return (quota for quota in quotas if not fixed_refusal(needs, constraints, quota.node.shape))

    def _go_round(self, backlog: Backlog, quotas: Iterable[Quota], standard: Standard) -> list[Quota]:
        """Returns the quotas that are worth another try."""
        needs, (constraints, reach) = backlog.cls.needs, standard(backlog)
        # Pods that mind neither ports nor neighbours cannot get in each other's way.
        indifferent = not (needs.ports or constraints.spreads or constraints.anti_affinity)
        still_open = []
        for quota in quotas:
            node = quota.node
            room = min(copies_with_room(needs, node), quota.count, len(backlog.pods))
            while room and not company_refusal(self.cluster, backlog.pods[0], constraints, node, reach):
                count = room if indifferent and not node.shape.attach_limits else 1
                self.seat(backlog, node, count)
                quota.count -= count
                room -= count
            if not backlog.pods:
                return []
            if room:
                still_open.append(quota)
        return still_open
