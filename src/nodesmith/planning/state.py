"""The cluster as a new move would find it: with every pod that is already on the move holding a place."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import compress

from nodesmith.api.karpenter import DRIFTED
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.partitions import partitions
from nodesmith.planning.moves.pods import lift_moves, vacate, without_successors
from nodesmith.planning.moves.successors import Sizes, Successors
from nodesmith.planning.placement.buffers import BufferPlacement, place_buffers
from nodesmith.planning.placement.demand import gather_demand, place_on_existing, stopping_soon
from nodesmith.planning.placement.pending import PendingGroup, pending_groups, waiting
from nodesmith.planning.placement.placer import Placer, required_rules
from nodesmith.planning.placement.planned_for import place_as_recorded
from nodesmith.planning.proof.problem import DrainProblem
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.rules.blockers import Coverage, is_kept
from nodesmith.planning.rules.missing_successors import MissingSuccessors
from nodesmith.planning.rules.work_at_risk import WorkAtRisk
from nodesmith.scheduling.filter_index import NodeFilterIndex

NO_MOVE = "(pods that belong to no move)"


class PlanningState:
    def __init__(self, cluster: Cluster, loose: list[PodState], parties: list[Move], successors: Successors) -> None:
        self.cluster, self.pending_pods, self.moves, self.successors = cluster, loose, parties, successors
        self.placer = Placer(cluster)
        """The places held for all those pods."""
        self.unplaced_groups: list[PendingGroup] = []
        """The loose pods that have no place."""
        self.buffer_room = BufferPlacement()
        """The room that buffers keep. Their placeholders are not on the nodes."""
        self.coverage = Coverage(cluster)
        self.work_at_risk = WorkAtRisk(cluster)
        self.missing_successors = MissingSuccessors(cluster, {name for party in parties for name in party.source_names})
        self._drifting: dict[NodeState, bool] = {}
        self._first_sieve: NodeFilterIndex | None = None
        self.replacements: dict[NodeState, str] = {}
        """Replacements, with the move that each is for."""
        owners = {claim: party.id for party in parties for claim in party.replacements}
        if owners:
            claimed = ((node, node.claim.name) for node in cluster.nodes.values() if node.claim)
            self.replacements = {node: owners[name] for node, name in claimed if name in owners}

    def hold_places(self, but_not_for: Move | None = None) -> None:
        placer = self.placer
        loose = pending_groups(self.pending_pods)
        place_on_existing(placer, loose)
        placer.place_on(loose, [n for n in self.destinations() if n.shape.starting], required_rules)
        place_moving_pods(placer, [party for party in self.moves if party is not but_not_for])
        # The provisioner buys for a pod that can run only once those have places, and its node must not be let go.
        if followers := [group for group in waiting(loose) if group.minds_domains]:
            placer.place_on(followers, self.destinations(), required_rules)
        self.unplaced_groups = waiting(loose)
        self.buffer_room = place_buffers(self.cluster, placer.assumed_pods)
        self.count_stopping_pods()

    def count_stopping_pods(self) -> None:
        """A waiting pod may count on their room, but no move may."""
        for state, host in stopping_soon(self.cluster):
            self.cluster.put(state, host)

    def vacate(self, sources: Iterable[NodeState], *, forced: bool = False) -> list[Eviction]:
        """Taints the nodes and lifts their pods, within a trial. Returns the successors that need a place."""
        return self.successors.of(vacate(self.cluster, sources, forced=forced))

    def placeholders_on(self, sources: Iterable[NodeState]) -> list[Eviction]:
        """They need a place on paper, but no eviction and no proof."""
        return [Eviction(state, node) for node in sources for state in self.buffer_room.placed.get(node, ())]

    def destinations(self) -> list[NodeState]:
        return [node for node in self.cluster.nodes.values() if not node.shape.leaving]

    def indexed_destinations(self) -> tuple[list[NodeState], NodeFilterIndex]:
        """The destinations and their sieve. Few of them change from one proof to the next."""
        nodes = self.destinations()
        shapes = [node.shape for node in nodes]
        if self._first_sieve is not None:
            return nodes, self._first_sieve.revised(shapes)
        self._first_sieve = NodeFilterIndex(shapes)
        return nodes, self._first_sieve

    def moving_pods_key(self) -> Hashable:
        """Changes when pods that were on the move have arrived."""
        guests = self.placer.assumed_pods
        moving = frozenset(party.source_names for party in self.moves if party.pods)
        return bool(guests), any(node.shape.starting for node in guests), len(self.pending_pods).bit_length(), moving

    def release_places(self, parties: Sequence[Move]) -> None:
        """Call it within a trial. A proof cannot assume that anyone keeps to the place held for them."""
        released = {*self.pending_pods, *(state for party in parties for state in party.pods)}
        for node, pods in self.placer.assumed_pods.items() if released else ():
            for state in filter(released.__contains__, pods):
                self.cluster.lift(state, node)

    def drain_problem(
        self, parties: Sequence[Move], awaited: Collection[NodeState] = (), *, fenced: bool = True
    ) -> DrainProblem:
        """`awaited` nodes will be ready by the time that they are needed. `fenced` assumes that fences are heeded."""
        moves = {party.id: party for party in parties}
        evicting = {party.id for party in parties if party.to_evict}  # a successor may as well land anywhere

        def dependable(party: str, node: NodeState) -> bool:
            move = moves.get(party)
            if move is None:
                return True
            if node in self.buffer_room.placed and _is_shunned(move, node):
                return False  # or another move could leave its successors nothing but a buffer's room
            if move.evicting or not fenced:
                return not node.shape.starting and (party not in evicting or self.may_use(move, node))
            return self.may_use(move, node) and (
                not node.shape.starting or node in awaited or node in self.replacements
            )

        pods = {NO_MOVE: self.pending_pods} | {party.id: party.pods for party in parties}
        # A steered move opens its replacements in turn, and keeps every other move waiting that could reach them.
        closed = {id_ for id_, move in moves.items() if _fenced_off(move) and not move.steered}
        fenced_for = {node: id_ for node, id_ in self.replacements.items() if id_ in closed}
        nodes, filter_index = self.indexed_destinations()
        accepted = filter_index.admitting_any({pod.cls for own in pods.values() for pod in own})
        return DrainProblem(
            self.cluster, pods, dependable, fenced_for if fenced else None, list(compress(nodes, accepted.tolist()))
        )

    def related_moves(self, party: Move) -> list[Move]:
        """The other parties that could bear on this one, even by way of a third."""
        others = [other for other in self.moves if other is not party]
        if len(others) < 2:
            return others
        groups: dict[Move | None, set[PodClass]] = {own: own.classes for own in (*others, party)}
        found = partitions(groups | {None: {pod.cls for pod in self.pending_pods}}, *self.indexed_destinations())
        together = next(island.groups for island in found if party in island.groups)
        return [other for other in others if other in together]

    def may_use(self, move: Move, node: NodeState) -> bool:
        """Whether the move may plan on the node's room."""
        owner = self.replacements.get(node, move.id)
        taken = owner != move.id and any(p.id == owner and _fenced_off(p) for p in self.moves)
        return not (
            taken or _is_shunned(move, node) or self.is_about_to_drift(node) or self.missing_successors.keeps_room(node)
        )

    def is_about_to_drift(self, node: NodeState) -> bool:
        """A pod that landed there would only have to move again. One that is being kept is as good as any."""
        if node not in self._drifting:
            kept = not is_drifted(node) or is_kept(self.cluster, node, self.coverage) or self.work_at_risk.keeps(node)
            self._drifting[node] = not kept
        return self._drifting[node]


def _is_shunned(move: Move, node: NodeState) -> bool:
    return node.name in move.avoided or (node.claim is not None and node.claim.name in move.avoided)


def _fenced_off(move: Move) -> bool:
    """A consolidation has no room to spare, so other moves' pods are kept off its replacements until it has begun."""
    return move.consolidates and not move.evicting


def is_drifted(node: NodeState) -> bool:
    return node.claim is not None and node.claim.status.is_true(DRIFTED)


def place_moving_pods(placer: Placer, parties: Sequence[Move]) -> None:
    """Holds places for the moves' pods: those bought for them, then on any node that is to stay."""
    if groups := pending_groups(pod for party in parties for pod in party.pods):
        shunned = {name for party in parties for name in party.avoided}
        nodes = [node for node in placer.cluster.nodes.values() if not node.shape.leaving]
        place_as_recorded(placer, groups, nodes)
        nodes.sort(key=lambda node: (is_drifted(node) or node.name in shunned, not node.workloads, node.name))
        placer.place_on(groups, nodes, required_rules)


@contextmanager
def planning_state(cluster: Cluster, moves: Sequence[Move], sizes: Sizes | None = None) -> Iterator[PlanningState]:
    """No places are held yet. The model is left as it was."""
    with ExitStack() as stand_ins, cluster.trial():
        loose = without_successors(gather_demand(cluster, untried_too=True), moves)
        loose = [state for state in loose if not state.volumes.problem]
        successors = Successors(cluster, sizes or {}, stand_ins)
        yield PlanningState(cluster, loose, lift_moves(cluster, moves, stand_ins, successors), successors)
