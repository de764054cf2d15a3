"""Pods that want a place, by class, and how much of what they prefer is still being tried for."""

import itertools
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.cluster.needs import Constraints, PodNeeds
from nodesmith.cluster.state import PodClass, PodState

VolumeCounts = tuple[tuple[str, int], ...]


@dataclass(eq=False)
class PendingGroup:
    """Pending pods of one class that also have the same priority, and as many volumes of each CSI driver."""

    cls: PodClass
    pods: deque[PodState] = field(default_factory=deque)
    """The pods still without a place, oldest first."""
    relaxations: list[Constraints] = field(default_factory=list)
    """What to ask of a new node, from the most that the pods would like down to what they require."""
    strict_spread: bool = True
    priority: int = 0
    volumes: VolumeCounts = ()

    @property
    def constraints(self) -> Constraints:
        return self.relaxations[0]

    @property
    def minds_domains(self) -> bool:
        """Whether placing other pods can open a zone, or another wide domain, to these."""
        constraints = self.constraints
        queries = (*(spread.query for spread in constraints.spreads), *itertools.chain(*constraints.affinity))
        return any(not query.per_host for query in queries)

    def own_volumes(self) -> VolumeCounts:
        """How many volumes each pod has to itself. A shared one is attached once to a node, which the placer counts."""
        if not self.volumes:
            return ()
        distinct = Counter(a.driver for a in {a for state in self.pods for a in state.volumes.attachments})
        return tuple((driver, distinct[driver] // len(self.pods)) for driver, _ in self.volumes)

    def relax(self) -> bool:
        """Gives up one preference, and returns whether there was any left to give up."""
        if len(self.relaxations) > 1:
            del self.relaxations[0]
        elif self.strict_spread and self.constraints.spreads:
            self.strict_spread = False
        else:
            return False
        return True


def pending_groups(
    pods: Iterable[PodState], *, preferences: bool = False, soft_taints: bool = False
) -> list[PendingGroup]:
    """Sorts the pods into groups, the most important and then the largest first."""
    alike: dict[tuple[PodClass, int, VolumeCounts], PendingGroup] = {}
    for state in sorted(pods, key=attrgetter("pod.age_order")):
        cls, priority, volumes = key = state.cls, state.pod.spec.priority, _volume_counts(state)
        if (group := alike.get(key)) is None:
            relaxations = list(_relaxations(cls.needs, preferences, soft_taints))
            group = alike[key] = PendingGroup(cls, relaxations=relaxations, priority=priority, volumes=volumes)
        group.pods.append(state)
    return sorted(alike.values(), key=_precedence)


def waiting(groups: Iterable[PendingGroup]) -> list[PendingGroup]:
    return [group for group in groups if group.pods]


def give_back(pods: Iterable[PodState], groups: Iterable[PendingGroup]) -> None:
    """Returns pods that have lost their places to the groups that they came from."""
    alike = {(group.cls, group.priority, group.volumes): group for group in groups}
    for state in pods:
        alike[state.cls, state.pod.spec.priority, _volume_counts(state)].pods.append(state)


def _volume_counts(state: PodState) -> VolumeCounts:
    attachments = state.volumes.attachments
    return tuple(sorted(Counter(a.driver for a in attachments).items())) if attachments else ()


def _precedence(group: PendingGroup) -> tuple[int, int, int, int]:
    requests, volumes = group.cls.requests, sum(count for _, count in group.volumes)
    return -group.priority, -requests.get(CPU, 0), -requests.get(MEMORY, 0), -volumes


def _relaxations(needs: PodNeeds, preferences: bool, soft_taints: bool) -> Iterator[Constraints]:
    preferred = needs.preferences if preferences else ()
    base = needs.required + Constraints(heeds_soft_taints=True) if soft_taints else needs.required
    for dropped in range(len(preferred) + 1):
        for_nodes = [own for own in preferred[dropped:] if own.filters]
        relaxation = sum((own for own in preferred[dropped:] if own not in for_nodes[1:]), base)
        yield from (relaxation + Constraints(filters=(choice,)) for choice in needs.first_choices)
        yield relaxation
    if soft_taints:
        yield needs.required
