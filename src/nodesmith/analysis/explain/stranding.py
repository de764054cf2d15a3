"""Looks for choices of the scheduler's that strand a pod, when a node's pods are all evicted at once."""

from collections.abc import Sequence
from typing import NamedTuple

from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.scheduling.rules import refusal

STEPS = 20_000
Landing = tuple[PodState, NodeState]


class Stranding(NamedTuple):
    landings: list[Landing]
    """Each is a place that the scheduler's rules allow, after those before it."""
    victim: PodState


def _largest_first(state: PodState) -> tuple[int, int, str]:
    return -state.cls.requests.get(CPU, 0), -state.cls.requests.get(MEMORY, 0), state.pod.key


class StrandingSearch:
    def __init__(self, cluster: Cluster, nodes: Sequence[NodeState]) -> None:
        self._cluster, self._nodes = cluster, nodes
        self.steps = 0
        """Verdicts of the rules."""

    def find(self, pods: Sequence[PodState]) -> Stranding | None:
        """Call it within a trial in which the pods are lifted."""
        ordered = sorted(pods, key=_largest_first)
        for victim in {pod.cls: pod for pod in ordered}.values():
            if (landings := self._against(victim, [pod for pod in ordered if pod is not victim])) is not None:
                return Stranding(landings, victim)
        return None

    def _against(self, victim: PodState, others: list[PodState]) -> list[Landing] | None:
        hosts = []
        for node in self._nodes:
            hosts += [node] if self._takes(node, victim) else []
            if len(hosts) > len(others) or self.steps > STEPS:
                return None  # one of them would stay as it is
        return self._spoil(victim, hosts, others, 0)

    def _spoil(
        self, victim: PodState, hosts: list[NodeState], left: list[PodState], first: int
    ) -> list[Landing] | None:
        """Fills the first host until it refuses the victim, with pods from `left[first:]`, and then the next."""
        if hosts and not self._takes(hosts[0], victim):
            return self._spoil(victim, hosts[1:], left, 0)
        if not hosts:
            return [] if self._stays_stranded(victim, left) else None
        for i in sorted({left[i].cls: i for i in reversed(range(first, len(left)))}.values()):
            if self.steps <= STEPS and self._takes(hosts[0], left[i]):
                with self._cluster.trial():
                    self._cluster.put(left[i], hosts[0])
                    if (rest := self._spoil(victim, hosts, left[:i] + left[i + 1 :], i)) is not None:
                        return [(left[i], hosts[0]), *rest]
        return None

    def _stays_stranded(self, victim: PodState, left: Sequence[PodState]) -> bool:
        """The pods that land later may even out a spread, or be the company that it needs."""
        with self._cluster.trial():
            for pod in left:
                if host := next((node for node in self._nodes if self._takes(node, pod)), None):
                    self._cluster.put(pod, host)
            return not any(self._takes(node, victim) for node in self._nodes)

    def _takes(self, node: NodeState, pod: PodState) -> bool:
        self.steps += 1
        return refusal(self._cluster, pod, node) is None
