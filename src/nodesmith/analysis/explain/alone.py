"""What the planners would make of one node, if nothing held it and no other node were going."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from nodesmith.analysis.explain.stranding import Stranding, StrandingSearch
from nodesmith.analysis.plan.billing import dollars
from nodesmith.analysis.plan.holds import way_out
from nodesmith.api.karpenter import DRIFTED
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState
from nodesmith.planning.disruption.admit import add_launch
from nodesmith.planning.disruption.effort import SearchCache
from nodesmith.planning.disruption.evaluate import MoveEvaluator
from nodesmith.planning.disruption.methods.consolidation import Consolidation
from nodesmith.planning.disruption.methods.drift import DriftPlanner
from nodesmith.planning.disruption.placement import LaunchOptionsCache
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.pods import vacate
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import launchable_pools
from nodesmith.planning.rules.blockers import Candidate
from nodesmith.planning.rules.budget_tracker import BudgetTracker
from nodesmith.planning.state import PlanningState

COULD_STRAND = "KarpenterCouldStrand"
LANDINGS_NAMED = 3
STEPS_TO_SEAT, STEPS_TO_BUY = 30, 600


class Verdict(NamedTuple):
    obstacle: Reason | None = None
    saving: float | None = None
    """Dollars an hour."""
    on_paper: Move | None = None
    """The move, for as long as it is not known whether its drain can be proved."""


class _NoBudgets(BudgetTracker):
    def within_budget(self, nodes: Iterable[NodeState], reason: str) -> list[NodeState]:
        return list(nodes)


class Alone:
    def __init__(
        self, planning: PlanningState, policy: Policy, nodes: Sequence[NodeState], empty: Sequence[Candidate]
    ) -> None:
        """`nodes` are those that may be asked about, and `empty` the candidates that nothing occupies."""
        self._planning, self._cluster, self._empty = planning, planning.cluster, empty
        self._shop = LaunchOptionsCache(planning.cluster, launchable_pools(planning.cluster, {}), policy, nodes)
        self._ledger = _NoBudgets(planning.cluster, frozenset(), {})
        self._quotes: dict[str, MoveEvaluator] = {}
        self.effort = 0
        """The steps taken so far. One is about as long as a verdict of the scheduling rules."""

    def quote(self, candidate: Candidate) -> Verdict:
        """As far as paper goes, which for drift is all the way."""
        node, reason = candidate.node, way_out(candidate, self._planning)
        self.effort += STEPS_TO_SEAT * len(candidate.pods)
        with self._apart(candidate) as quotes:
            if reason == DRIFTED:
                self.effort += STEPS_TO_BUY + len(self._cluster.nodes)
                roll = DriftPlanner(self._planning, self._shop, self._ledger, SearchCache().replacements)
                return self._verdict(node, roll.roll([node], forced=candidate.forced), roll.verdicts)
            found = quotes.quote(reason, [node])
        self.effort += STEPS_TO_BUY * (isinstance(found, Reason) or bool(found.launches))
        if isinstance(found, Reason):
            return Verdict(found, 0.0)
        return Verdict(saving=self._saving(node, found.launches), on_paper=found)

    def prove(self, candidate: Candidate) -> Verdict:
        node = candidate.node
        self.effort += STEPS_TO_BUY + len(node.classes) * (2 * STEPS_TO_SEAT + len(self._cluster.nodes))
        with self._apart(candidate) as quotes:
            reason = way_out(candidate, self._planning)
            search = Consolidation(self._planning, self._shop, quotes, self._ledger, SearchCache(), reason)
            return self._verdict(node, search.search([node]), search.verdicts)

    def risk(self, candidate: Candidate, proposal: Move) -> Reason | None:
        """Karpenter evicts all of a node's pods at once if they fit on paper, with one new node at most."""
        cluster, launches = self._cluster, proposal.launches
        if len(launches) > 1 or not candidate.pods:
            return None
        with self._apart(candidate):
            pods = [trip.pod for trip in vacate(cluster, [candidate.node])]
            hosts = [other for other in cluster.nodes.values() if not other.shape.leaving]
            search = StrandingSearch(cluster, [*hosts, *(add_launch(cluster, launch) for launch in launches)])
            found = search.find(pods)
        self.effort += search.steps + len(hosts) // STEPS_TO_SEAT
        return found and _as_reason(found)

    def _quotes_for(self, candidate: Candidate) -> MoveEvaluator:
        """Turning a pool's consolidation on would free its empty nodes too, so their room is not counted on."""
        freed = candidate.pool.name if candidate.consolidation_off else ""
        if freed not in self._quotes:
            unheld = (c for c in self._empty if c.pool.name == freed and not (c.node_holds or c.pod_holds))
            idle = [c.node for c in (*unheld, *(c for c in self._empty if c.will_go_empty))]
            arriving = (node for node in self._planning.destinations() if node.shape.starting and not node.workloads)
            hosts, static = self._planning.buffer_room.placed, self._shop.pools.static
            idle += (node for node in arriving if node not in hosts and node.pool_name not in static)
            self._quotes[freed] = MoveEvaluator(self._planning, self._shop, SearchCache().purchases, idle)
        return self._quotes[freed]

    @contextmanager
    def _apart(self, candidate: Candidate) -> Iterator[MoveEvaluator]:
        """Without the pods for which the node holds places. Whatever is planned inside is forgotten."""
        planning, node, quotes = self._planning, candidate.node, self._quotes_for(candidate)
        before = (
            planning.pending_pods,
            planning.moves,
            planning.replacements,
            planning.placer.assumed_pods,
            planning.buffer_room.placed,
        )
        planning.buffer_room.placed = {
            host: list(placeholders) for host, placeholders in planning.buffer_room.placed.items()
        }
        guests = planning.placer.assumed_pods.get(node, [])
        planning.pending_pods = [state for state in planning.pending_pods if state not in guests]
        self.effort += len(planning.pending_pods) // STEPS_TO_SEAT
        planning.moves, planning.replacements = list(planning.moves), dict(planning.replacements)
        planning.placer.assumed_pods = {
            host: list(pods) for host, pods in planning.placer.assumed_pods.items() if host is not node
        }
        try:
            with self._cluster.trial(), quotes.unmetered():
                for state in guests:
                    self._cluster.lift(state, node)
                yield quotes
        finally:
            (
                planning.pending_pods,
                planning.moves,
                planning.replacements,
                planning.placer.assumed_pods,
                planning.buffer_room.placed,
            ) = before

    def _verdict(self, node: NodeState, moves: Sequence[Move], refusals: Mapping[NodeState, Reason]) -> Verdict:
        return Verdict(saving=self._saving(node, moves[0].launches)) if moves else Verdict(refusals[node], 0.0)

    def _saving(self, node: NodeState, launches: Iterable[Launch]) -> float:
        return dollars([self._cluster.price_of(node) or 0, *(-launch.price for launch in launches)])


def _as_reason(found: Stranding) -> Reason:
    by_host: dict[str, list[str]] = {}
    for pod, node in found.landings[:LANDINGS_NAMED]:
        by_host.setdefault(node.name if node.node or node.claim else "the replacement", []).append(pod.pod.key)
    places = [f"{' and '.join(pods)} on {host}" for host, pods in by_host.items()]
    if (more := len(found.landings) - LANDINGS_NAMED) > 0:
        places.append(f"and {more} more as badly")
    victim, condition = found.victim.pod.key, f" if the scheduler puts {', '.join(places)}" if places else ""
    message = f"Karpenter would evict its pods all at once, and pod {victim} then fits no node{condition}"
    return Reason(COULD_STRAND, message, f"pod/{victim}")
