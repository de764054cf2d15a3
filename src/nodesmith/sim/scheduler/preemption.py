"""Which pods to delete so that a more important one fits."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.sim.apiserver.eviction import budgets_over
from nodesmith.sim.scheduler.cache import SchedulerCache


class PreemptionCandidate(NamedTuple):
    """A node on which a pod would fit once the victims are gone, and how many PDBs that violates."""

    node: NodeState
    victims: list[Pod]
    violations: int


def best_candidate(
    cache: SchedulerCache, pod: Pod, nodes: Iterable[NodeState], fits: Callable[[NodeState], bool]
) -> PreemptionCandidate | None:
    candidates = filter(None, (_candidate(cache, pod, node, fits) for node in nodes))
    return min(candidates, key=lambda candidate: _preemption_rank(cache, candidate), default=None)


def _candidate(
    cache: SchedulerCache, pod: Pod, node: NodeState, fits: Callable[[NodeState], bool]
) -> PreemptionCandidate | None:
    """Removes every lesser pod, then spares as many as it can: first those that a budget protects, then by rank."""
    lesser = [state for state in node.pods.values() if state.pod.spec.priority < pod.spec.priority]
    if not lesser:
        return None
    model, victims = cache.model, []
    with model.trial():
        for state in lesser:
            model.lift(state, node)
        if not fits(node):
            return None
        lesser.sort(key=lambda state: (-state.pod.spec.priority, _started(cache, state.pod)))
        protected = _protected(cache, lesser)
        for state in sorted(lesser, key=lambda state: state not in protected):
            model.put(state, node)
            if not fits(node):
                model.lift(state, node)
                victims.append(state)
    violations = sum(state in protected for state in victims)
    return PreemptionCandidate(node, [state.pod for state in victims], violations) if victims else None


def _protected(cache: SchedulerCache, pods: Sequence[PodState]) -> set[PodState]:
    """Those whose deletion, in this order, would overdraw a budget."""
    spent: Counter[str] = Counter()
    protected = set()
    for state in pods:
        for pdb in budgets_over(cache.server, state.pod):
            if pdb.spec.selector and pdb.spec.selector.requirements and state.pod.name not in pdb.status.disrupted_pods:
                spent[pdb.key] += 1
                if spent[pdb.key] > pdb.status.disruptions_allowed:
                    protected.add(state)
    return protected


def _preemption_rank(cache: SchedulerCache, candidate: PreemptionCandidate) -> tuple[float, ...]:
    priorities = [victim.spec.priority for victim in candidate.victims]
    highest = max(priorities)
    oldest = min(_started(cache, victim) for victim in candidate.victims if victim.spec.priority == highest)
    # The offset makes every victim add to the sum, whatever its sign.
    return candidate.violations, highest, sum(p + 2**31 for p in priorities), len(priorities), -oldest


def _started(cache: SchedulerCache, pod: Pod) -> float:
    return (cache.server.all(kinds.POD)[pod.key].status.start_time or cache.server.clock.now()).timestamp()
