"""Looks for choices of the scheduler's that strand a pod, when a node's pods are all evicted at once."""

from collections.abc import Sequence
from typing import NamedTuple

from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.scheduling.rules import refusal

COULD_STRAND = "KarpenterCouldStrand"
STEPS = 20_000  # beyond so many it may miss some choices
PLACEMENTS_NAMED = 3
Placement = tuple[PodState, NodeState]


class Stranding(NamedTuple):
    """Choices of the scheduler's that leave one pod without a node."""

    placements: list[Placement]
    """Each is a place that the scheduler's rules allow, after those before it."""
    victim: PodState

    @property
    def reason(self) -> Reason:
        by_host: dict[str, list[str]] = {}
        for pod, node in self.placements[:PLACEMENTS_NAMED]:
            by_host.setdefault(node.name if node.node or node.claim else "the replacement", []).append(pod.pod.key)
        places = [f"{' and '.join(pods)} on {host}" for host, pods in by_host.items()]
        if (more := len(self.placements) - PLACEMENTS_NAMED) > 0:
            places.append(f"and {more} more as badly")
        victim, condition = self.victim.pod.key, f" if the scheduler puts {', '.join(places)}" if places else ""
        message = f"Karpenter would evict its pods all at once, and pod {victim} then fits no node{condition}"
        return Reason(COULD_STRAND, message, f"pod/{victim}")


def _largest_first(state: PodState) -> tuple[int, int, str]:
    return -state.cls.requests.get(CPU, 0), -state.cls.requests.get(MEMORY, 0), state.pod.key


class StrandingSearch:
    """A search for a stranding among some nodes."""

    def __init__(self, cluster: Cluster, nodes: Sequence[NodeState]) -> None:
        self._cluster, self._nodes = cluster, nodes
        self.steps = 0
        """Verdicts of the rules."""

    def find(self, pods: Sequence[PodState]) -> Stranding | None:
        """Returns a stranding of one of the pods. Call it within a trial in which they are lifted."""
        ordered = sorted(pods, key=_largest_first)
        for victim in {pod.cls: pod for pod in ordered}.values():
            if (placements := self._against(victim, [pod for pod in ordered if pod is not victim])) is not None:
                return Stranding(placements, victim)
        return None

    def _against(self, victim: PodState, others: list[PodState]) -> list[Placement] | None:
        hosts = []
        for node in self._nodes:
            hosts += [node] if self._takes(node, victim) else []
            if len(hosts) > len(others) or self.steps > STEPS:
                return None  # one of them would stay as it is
        return self._spoil(victim, hosts, others, 0)

    def _spoil(
        self, victim: PodState, hosts: list[NodeState], left: list[PodState], first: int
    ) -> list[Placement] | None:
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
        """Whether it still fits nowhere once the rest have landed, which may even out a spread or meet an affinity."""
        with self._cluster.trial():
            for pod in left:
                if host := next((node for node in self._nodes if self._takes(node, pod)), None):
                    self._cluster.put(pod, host)
            return not any(self._takes(node, victim) for node in self._nodes)

    def _takes(self, node: NodeState, pod: PodState) -> bool:
        self.steps += 1
        return refusal(self._cluster, pod, node) is None
