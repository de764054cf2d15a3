"""What it would save to let successors start first past the PDBs that pin nodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate

from msgspec.structs import replace

from nodesmith.analysis.plan.billing import dollars
from nodesmith.analysis.plan.node_reasons import NodeReasons
from nodesmith.analysis.plan.result import Blocker, OptIn
from nodesmith.analysis.plan.unconstrained import NoBudgets, NoWaits
from nodesmith.api import keys
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import UNDERUTILIZED
from nodesmith.api.reasons import Reason, is_users_rule, some
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import hourly_cost
from nodesmith.planning.disruption.effort import SearchCache, SearchEffort, SearchLimits, TtlCache
from nodesmith.planning.disruption.evaluate import MoveEvaluator
from nodesmith.planning.disruption.methods.consolidation import ConsolidationSearch
from nodesmith.planning.disruption.placement import LaunchOptionsCache
from nodesmith.planning.disruption.plan import idle_nodes
from nodesmith.planning.disruption.pool_limits import PoolWeights
from nodesmith.planning.moves.move import Move
from nodesmith.planning.rules.candidates import Candidate, DisruptionMethod
from nodesmith.planning.rules.eviction import PDB_EXHAUSTED
from nodesmith.planning.state import PlanningState

PODS_TO_TRY = 1000  # on the nodes of single PDBs, since each is a search of its own
NODES_IN_A_POD = 10  # to look so many nodes over takes as long as to move one pod
_PASSING = (PDB_EXHAUSTED, "ConsolidateAfter", "BudgetInUse")


def offers_opt_in(why: Reason) -> bool:
    """Whether it is a PDB's refusal that the annotation would lift."""
    return why.code == "PdbNeverAllows" and keys.SUCCESSOR_FIRST in (why.fix or "")


@dataclass
class OptIns:
    """The savings of the annotation: on each PDB that was asked about, and on all."""

    by_pdb: dict[str, OptIn] = field(default_factory=dict)
    total: OptIn | None = None
    remarks: dict[str, str] = field(default_factory=dict)
    """By PDB, what the annotation does if it saves nothing."""

    def priced(self, why: Reason) -> Reason:
        """Returns the reason with the saving in its fix."""
        if not offers_opt_in(why) or (found := self.by_pdb.get(key := _pdb_of(why))) is None:
            return why
        effect = f"which saves ${found.saving:,.4f} an hour"
        if others := some(pdb for pdb in found.pdbs if pdb != key):
            effect += f" together with the same for {others}"
        effect += "" if found.beyond_the_plan else ", less what other moves would save anyway"
        offer, separator, rest = (why.fix or "").partition(";")
        return replace(why, fix=f"{offer}, {effect if found.saving else self.remarks[key]}{separator}{rest}")

    def in_blockers(self, blockers: Iterable[Blocker]) -> list[Blocker]:
        return [
            replace(b, reason=self.priced(b.reason), opt_in=self.by_pdb.get(_pdb_of(b.reason)))
            if offers_opt_in(b.reason)
            else b
            for b in blockers
        ]


def price_opt_ins(planning: PlanningState, reasons: Iterable[Reason], *, settled: bool, in_all: bool = True) -> OptIns:
    """Prices the offers among the reasons, those on the costliest nodes first.

    Give it the state at the end of a forecast, or it would count what is saved without the annotation too.
    """
    if not (asked := dict.fromkeys(_pdb_of(why) for why in reasons if offers_opt_in(why))):
        return OptIns()
    what_if, found = _OptInWhatIf(planning, settled), OptIns()
    chosen = {pdb: what_if.freed_by(pdb) for pdb in asked if pdb in what_if.by_pdb}
    sets = sorted(dict.fromkeys(filter(None, chosen.values())), key=lambda nodes: -what_if.cost_of(nodes))
    overhead = len(planning.cluster.nodes) / NODES_IN_A_POD
    spent = accumulate((overhead + sum(len(candidate.pods) for candidate in nodes) for nodes in sets), initial=0.0)
    affordable = {(), *(nodes for nodes, before in zip(sets, spent, strict=False) if before < PODS_TO_TRY)}
    for pdb, nodes in chosen.items():
        if nodes in affordable:
            found.by_pdb[pdb], found.remarks[pdb] = what_if.saving(nodes), _remark(nodes)
    if in_all and (total := what_if.saving(tuple(what_if.pinned))).saving:
        found.total = total
    return found


class _OptInWhatIf:
    """Searches for moves, with their proofs, among the nodes that nothing else would hold."""

    def __init__(self, planning: PlanningState, settled: bool) -> None:
        self._planning, self._cluster, self._settled = planning, planning.cluster, settled
        candidates = list(filter(None, map(planning.candidate, self._cluster.nodes.values())))
        node_reasons = NodeReasons(planning)
        offers = ((c, _pdb_of(why)) for c in candidates for _, why in c.pdb_verdicts if offers_opt_in(why))
        pairs = dict.fromkeys(offers)
        self.by_pdb = {pdb: [c for c, _ in own] for pdb, own in grouped(pairs, lambda pair: pair[1]).items()}
        self.pinned = {
            candidate: [pdb for _, pdb in own]
            for candidate, own in grouped(pairs, lambda pair: pair[0]).items()
            if not any(map(_holds_anyway, node_reasons.of(candidate.node, candidate)))
            and not any(_holds_anyway(why) for _, why in candidate.pdb_verdicts)  # a PDB may cover several workloads
        }
        """The nodes that would be free, each with the PDBs that pin it."""
        self._idle = idle_nodes(planning, [c for c in candidates if c.first_method is DisruptionMethod.EMPTY], "")
        self._options = LaunchOptionsCache(
            self._cluster, planning.pools, planning.policy, [c.node for c in self.pinned]
        )
        self._no_waits = NoWaits(self._cluster, PoolWeights(self._cluster))
        self.saving = cache(self._saving)

    def freed_by(self, pdb: str) -> tuple[Candidate, ...]:
        """Returns the nodes that only this PDB pins, or else those that it pins with others."""
        nodes = [candidate for candidate in self.by_pdb[pdb] if candidate in self.pinned]
        return tuple(candidate for candidate in nodes if len(self.pinned[candidate]) == 1) or tuple(nodes)

    def cost_of(self, candidates: Iterable[Candidate]) -> float:
        return sum(hourly_cost(self._cluster, candidate.node) for candidate in candidates)

    def _saving(self, candidates: Sequence[Candidate]) -> OptIn:
        moves = self._moves([candidate.node for candidate in candidates if not candidate.static])
        going = {node: self._cluster.price_of(node) or 0 for move in moves for node in move.sources}
        pdbs = {pdb for candidate in candidates if candidate.node in going for pdb in self.pinned[candidate]}
        saving = dollars([*going.values(), *(-launch.price for move in moves for launch in move.launches)])
        return OptIn(sorted(pdbs), sorted(node.name for node in going), max(saving, 0), self._settled)

    def _moves(self, nodes: list[NodeState]) -> list[Move]:
        planning, effort, moves = self._planning, SearchEffort(SearchLimits()), list[Move]()
        effort.has_been_thorough = True  # the integer program would take seconds for each question
        with planning.trial():
            while nodes and effort.has_purchases_left:
                evaluator = MoveEvaluator(planning, self._options, effort, TtlCache(), self._idle)
                evaluator.objective, budgets = self._no_waits, NoBudgets(self._cluster, planning.not_ready)
                found = ConsolidationSearch(evaluator, budgets, SearchCache(), UNDERUTILIZED).search(nodes)
                moves += found
                left = [node for node in nodes if not (node.shape.leaving or planning.pod_awaited_on(node))]
                nodes = left if found else []
        return moves


def _holds_anyway(why: Reason) -> bool:
    lasting = is_users_rule(why) or why.code == "NoSafeOrder"
    return lasting and not (offers_opt_in(why) or why.until or why.code in _PASSING)


def _pdb_of(why: Reason) -> str:
    return (why.object or "").removeprefix("pdb/")


def _remark(candidates: Sequence[Candidate]) -> str:
    if not candidates:
        return "which saves nothing while other rules hold its nodes"
    drifted = any(candidate.drifted for candidate in candidates)
    return "which lets drift replace its nodes" if drifted else "which by itself saves nothing for now"
