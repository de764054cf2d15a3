"""What the planners would make of one node without its blockers, and how Karpenter could strand its pods."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from nodesmith.analysis.plan.billing import dollars
from nodesmith.analysis.plan.unconstrained import NoBudgets
from nodesmith.analysis.plan.waits import PRICE_WAITS
from nodesmith.api.core.quantity import CPU, MEMORY
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.disruption.admit import add_launch
from nodesmith.planning.disruption.effort import SearchCache, SearchEffort, SearchLimits, TtlCache
from nodesmith.planning.disruption.evaluate import MoveEvaluator
from nodesmith.planning.disruption.methods.consolidation import ConsolidationSearch
from nodesmith.planning.disruption.methods.drift import DriftPlanner
from nodesmith.planning.disruption.methods.proposals import MoveProposer
from nodesmith.planning.disruption.methods.variations import MoveVariations
from nodesmith.planning.disruption.placement import LaunchOptionsCache
from nodesmith.planning.disruption.plan import idle_nodes
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.pods import vacate
from nodesmith.planning.rules.candidates import Candidate, DisruptionMethod
from nodesmith.planning.state import PlanningState
from nodesmith.scheduling.rules import refusal

STEPS_TO_PLACE, STEPS_TO_BUY = 30, 600  # one step is about as long as a verdict of the scheduling rules
COULD_STRAND = "KarpenterCouldStrand"
STEPS = 20_000  # beyond so many it may miss some choices
PLACEMENTS_NAMED = 3
Placement = tuple[PodState, NodeState]


class WhatIfResult(NamedTuple):
    """What removing one node would save in dollars an hour, or why it could not go."""

    refusal: Reason | None = None
    saving: float | None = None
    unproved: Move | None = None
    """The move, for as long as it is not known whether its drain can be proved."""
    wait: Reason | None = None
    """Why it is not worth moving yet. That has an end only if the drain is proved."""


class NodeWhatIf:
    """Tries the removal of one node at a time in a trial of the planning state, and counts the steps taken."""

    def __init__(self, planning: PlanningState, nodes: Sequence[NodeState]) -> None:
        """`nodes` are those that may be asked about."""
        self._planning, self._cluster, self.steps = planning, planning.cluster, 0
        self._options = LaunchOptionsCache(planning.cluster, planning.pools, planning.policy, nodes)
        self._budgets, self._effort = NoBudgets(planning.cluster, planning.not_ready), SearchEffort(SearchLimits())
        empty = (planning.candidate(node) for node in planning.cluster.nodes.values() if not node.workloads)
        self._empty = [found for found in empty if found and found.first_method is DisruptionMethod.EMPTY]
        self._evaluators: dict[str, MoveEvaluator] = {}

    def evaluate(self, candidate: Candidate) -> WhatIfResult:
        """Places and prices its pods, which for drift is all that it takes."""
        node, method = candidate.node, candidate.first_method
        self.steps += STEPS_TO_PLACE * len(candidate.pods)
        with self._trial(candidate) as evaluator:
            if method is DisruptionMethod.DRIFTED:
                self.steps += STEPS_TO_BUY + len(self._cluster.nodes)
                drift = DriftPlanner(self._planning, self._options, self._budgets, self._effort, TtlCache())
                return self._result(node, drift.roll([node], forced=candidate.forced), drift.verdicts)
            found = evaluator.evaluate(method.reason, [node])
        self.steps += STEPS_TO_BUY * (isinstance(found, Reason) or bool(found.launches))
        if isinstance(found, Reason):
            return WhatIfResult(found, 0.0)
        return WhatIfResult(None, self._saving(found), found, _undated(evaluator.objective.appraise(found).wait))

    def prove(self, candidate: Candidate) -> WhatIfResult:
        """Looks for a safe order of eviction, also for a move that waits."""
        node, reason, cache = candidate.node, candidate.first_method.reason, SearchCache()
        self.steps += STEPS_TO_BUY + len(node.classes) * (2 * STEPS_TO_PLACE + len(self._cluster.nodes))
        with self._trial(candidate) as evaluator:
            search = ConsolidationSearch(evaluator, self._budgets, cache, reason)
            now = self._result(node, search.search([node]), search.verdicts)
            if now.refusal is None or now.refusal.code not in PRICE_WAITS:
                return now
            variations = MoveVariations(evaluator, MoveProposer(evaluator, self._budgets, cache.rates, reason), reason)
            estimate = evaluator.evaluate(reason, [node])
            found = estimate if isinstance(estimate, Reason) else next(variations.proved(estimate, ()))
            if isinstance(found, Reason):
                return WhatIfResult(found, 0.0, wait=_undated(now.refusal))
            wait = evaluator.objective.appraise(found[0]).wait or now.refusal
        return WhatIfResult(saving=self._saving(found[0]), wait=wait)

    def risk(self, candidate: Candidate, move: Move) -> Reason | None:
        """Returns how Karpenter could strand a pod. It evicts all at once if they fit, with one new node at most."""
        cluster = self._cluster
        if len(move.launches) > 1 or not candidate.pods:
            return None
        with self._trial(candidate):
            pods = [eviction.pod for eviction in vacate(cluster, [candidate.node])]
            hosts = self._planning.destinations()
            search = StrandingSearch(cluster, [*hosts, *(add_launch(cluster, launch) for launch in move.launches)])
            found = search.find(pods)
        self.steps += search.steps + len(hosts) // STEPS_TO_PLACE
        return found and found.reason

    @contextmanager
    def _trial(self, candidate: Candidate) -> Iterator[MoveEvaluator]:
        # Turning a pool's consolidation on would free its empty nodes too, so their room is not counted on.
        planning, enabled = self._planning, candidate.pool.name if candidate.consolidation_off else ""
        if enabled not in self._evaluators:
            idle = idle_nodes(planning, self._empty, enabled)
            self._evaluators[enabled] = MoveEvaluator(planning, self._options, self._effort, TtlCache(), idle)
        with planning.trial(), self._effort.unmetered():
            planning.forget_pods_awaited_on(candidate.node)
            self.steps += len(planning.pending_pods) // STEPS_TO_PLACE
            yield self._evaluators[enabled]

    def _result(self, node: NodeState, moves: Sequence[Move], refusals: Mapping[NodeState, Reason]) -> WhatIfResult:
        return WhatIfResult(saving=self._saving(moves[0])) if moves else WhatIfResult(refusals[node], 0.0)

    def _saving(self, move: Move) -> float:
        return dollars([self._cluster.price_of(move.sources[0]) or 0, *(-launch.price for launch in move.launches)])


def _undated(wait: Reason | None) -> Reason | None:
    return wait and replace(wait, until=None)


class StrandedPod(NamedTuple):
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

    def find(self, pods: Sequence[PodState]) -> StrandedPod | None:
        """Returns a stranding of one of the pods. Call it within a trial in which they are lifted."""
        ordered = sorted(pods, key=_largest_first)
        for victim in {pod.cls: pod for pod in ordered}.values():
            if (placements := self._against(victim, [pod for pod in ordered if pod is not victim])) is not None:
                return StrandedPod(placements, victim)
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
