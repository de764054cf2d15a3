"""The cluster as one plan sees it: the model, the observed state, and a place held for each pod on its way."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import compress

from nodesmith.api.core.pods import Pod
from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import buffer_of
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodClass, PodState
from nodesmith.planning.moves.move import Move
from nodesmith.planning.moves.partitions import partitions
from nodesmith.planning.moves.pods import SuccessorStandIns, lift_moves, vacate, without_successors
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.placement.buffers import BufferPlacement, place_buffers
from nodesmith.planning.placement.demand import gather_demand, place_on_existing, stopping_soon
from nodesmith.planning.placement.pending import PendingGroup, pending_groups, waiting
from nodesmith.planning.placement.placer import Placer, required_rules
from nodesmith.planning.placement.planned_for import place_as_recorded
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import LaunchablePools, launchable_pools
from nodesmith.planning.proof.problem import DrainProblem
from nodesmith.planning.proof.search import Eviction
from nodesmith.planning.rules.blockers import outlasts_its_drift
from nodesmith.planning.rules.candidates import Candidate, PdbCoverage
from nodesmith.planning.rules.downtime import Downtime
from nodesmith.planning.rules.lost_work import WorkAtRisk
from nodesmith.planning.rules.not_ready import NotReadyNodes
from nodesmith.planning.rules.records import MissingSuccessors, is_marked
from nodesmith.planning.rules.rolls import is_drifted
from nodesmith.planning.rules.successor_first import SuccessorFirstRules
from nodesmith.scheduling.filter_index import NodeFilterIndex

NO_MOVE = "(pods that belong to no move)"


@contextmanager
def planning_state(cluster: Cluster, policy: Policy, observed: ObservedState) -> Iterator["PlanningState"]:
    """Opens the state, with no places held yet. The model is left as it was."""
    with ExitStack() as stand_ins, cluster.trial():
        yield PlanningState(cluster, policy, observed, stand_ins)


class PlanningState:
    """The model during one plan, with the running moves' pods lifted and places held for all pods that need one.

    Only its own methods change it, and `trial` undoes whatever they do.
    """

    def __init__(self, cluster: Cluster, policy: Policy, observed: ObservedState, stand_ins: ExitStack) -> None:
        self.cluster, self.policy, self.observed, self.node_backoffs = cluster, policy, observed, observed.node_backoffs
        demand = without_successors(gather_demand(cluster, observed.refused_pods, untried_too=True), observed.moves)
        self.pending_pods: Sequence[PodState] = [state for state in demand if not state.volumes.problem]
        """The pods that need a place and belong to no move."""
        self.unplaced_groups: Sequence[PendingGroup] = ()
        """Those of them that have none."""
        self.successors = SuccessorStandIns(cluster, observed.successor_sizes, stand_ins)
        self._moves = lift_moves(cluster, observed.moves, stand_ins, self.successors)
        self.buffer_room = BufferPlacement()
        """The room that buffers keep. Their placeholders are not on the nodes."""
        self.pdb_coverage, self.work_at_risk = PdbCoverage(cluster), WorkAtRisk(cluster)
        self.missing_successors = MissingSuccessors(cluster, {name for m in self._moves for name in m.source_names})
        self.not_ready = NotReadyNodes(cluster, observed.watching_since)
        self.successor_first = SuccessorFirstRules(cluster, cluster.now, observed.missing_right)
        self.downtime = Downtime(cluster, self.successor_first)
        self._placer = Placer(cluster)
        self._drifting: dict[NodeState, bool] = {}
        self._first_index: NodeFilterIndex | None = None
        move_of = {claim: move.id for move in self._moves for claim in move.replacements}
        claimed = ((node, node.claim.name) for node in (cluster.nodes.values() if move_of else ()) if node.claim)
        self._replacements = {node: move_of[name] for node, name in claimed if name in move_of}

    @property
    def moves(self) -> Sequence[Move]:
        """The running moves, and those that this plan has accepted."""
        return self._moves

    @property
    def replacements(self) -> Mapping[NodeState, str]:
        """Their replacements, each with its move's ID."""
        return self._replacements

    @property
    def assumed_pods(self) -> Mapping[NodeState, Sequence[PodState]]:
        """By node, the pods for which it holds places."""
        return self._placer.assumed_pods

    @cached_property
    def pools(self) -> LaunchablePools:
        return launchable_pools(self.cluster, self.observed.launch_backoffs)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Undoes on exit whatever has been done to the state and the model. No method edits a node's list in place."""
        placer, room = self._placer, self.buffer_room
        before = self.pending_pods, self._moves, self._replacements, placer.assumed_pods, room.placed
        self._moves, self._replacements = list(self._moves), dict(self._replacements)
        placer.assumed_pods, room.placed = dict(placer.assumed_pods), dict(room.placed)
        try:
            with self.cluster.trial():
                yield
        finally:
            if len(self._moves) != len(before[1]):
                self.work_at_risk.forget()
            self.pending_pods, self._moves, self._replacements, placer.assumed_pods, room.placed = before

    def hold_places(self, but_not_for: Move | None = None) -> None:
        """Places the pending pods, then the moves' pods, and then the buffers."""
        placer, groups = self._placer, pending_groups(self.pending_pods)
        place_on_existing(placer, groups)
        placer.place_on(groups, [n for n in self.destinations() if n.shape.starting], required_rules)
        place_moving_pods(placer, [move for move in self._moves if move is not but_not_for])
        # The provisioner buys for a pod that can run only once those have places, and its node must not be let go.
        if followers := [group for group in waiting(groups) if group.minds_domains]:
            placer.place_on(followers, self.destinations(), required_rules)
        self.unplaced_groups = waiting(groups)
        self.buffer_room = place_buffers(self.cluster, placer.assumed_pods)
        self.count_stopping_pods()

    def count_stopping_pods(self) -> None:
        """Puts terminating pods back on their nodes. A waiting pod may count on their room, but no move may."""
        for state, host in stopping_soon(self.cluster):
            self.cluster.put(state, host)

    def vacate(self, sources: Iterable[NodeState], *, forced: bool = False) -> list[Eviction]:
        """Taints the nodes and lifts their pods, within a trial. Returns the successors that need a place."""
        return self.successors.of(vacate(self.cluster, sources, forced=forced))

    def add_replacements(self, nodes: Iterable[NodeState], move: Move) -> None:
        self._replacements |= dict.fromkeys(nodes, move.id)

    def add_move(self, move: Move, bought: Mapping[NodeState, Sequence[PodState]]) -> None:
        """Counts a vacated move as running, and holds its places: on existing nodes, and on those `bought` for it."""
        assumed, buffers = self._placer.assumed_pods, self.buffer_room.placed
        self._moves.append(move)
        self.work_at_risk.forget()
        for node in move.sources:
            buffers.pop(node, None)
        for node, pods in {**move.placement.on_existing, **bought}.items():
            real = [state for state in pods if not buffer_of(state.pod)]
            if real or node in bought:
                assumed[node] = [*assumed.get(node, ()), *real]
            if len(real) < len(pods):
                buffers[node] = [*buffers.get(node, ()), *(state for state in pods if buffer_of(state.pod))]
            for state in real:
                self.cluster.put(state, node)

    def release_places(self, moves: Sequence[Move]) -> None:
        """Lifts the pending pods and these moves' pods, within a trial. No proof may assume that they keep to them."""
        released = {*self.pending_pods, *(state for move in moves for state in move.pods)}
        for node, pods in self.assumed_pods.items() if released else ():
            for state in filter(released.__contains__, pods):
                self.cluster.lift(state, node)

    def forget_pods_awaited_on(self, node: NodeState) -> None:
        """Drops the pods for which the node holds places, within a trial."""
        if pods := self._placer.assumed_pods.pop(node, ()):
            self.pending_pods = [state for state in self.pending_pods if state not in pods]
        for state in pods:
            self.cluster.lift(state, node)

    def candidate(self, node: NodeState) -> Candidate | None:
        """Returns the node as a candidate, unless no move could have it as its source."""
        claim, pool = node.claim, self.cluster.pools.get(node.pool_name)
        if not (claim and pool and self.cluster.manages(pool)) or node.shape.leaving or node in self._replacements:
            return None
        # Marks on a node that is in no move are about to be swept off, and new ones would go with them.
        usable = node.node and node.node.initialized and not is_marked(claim, [node.node])
        return Candidate(self, node, node.node, claim, pool) if node.node and usable else None

    def held_for_move(self, node: NodeState) -> Reason | None:
        """Returns that the node is a move's replacement, if it is one and is ready."""
        if node in self._replacements and node.node and node.node.initialized and not node.shape.leaving:
            message = f"it holds places for the pods of move {self._replacements[node]}"
            return Reason("HeldForMove", message, f"node/{node.name}")
        return None

    def pod_awaited_on(self, node: NodeState) -> Pod | None:
        """Returns one of the pods for which the scheduler or this plan holds a place on the node."""
        state = self._nominated.get(node.name) or next(iter(self.assumed_pods.get(node, ())), None)
        return state.pod if state else None

    @cached_property
    def _nominated(self) -> dict[str, PodState]:
        return {state.pod.status.nominated_node_name: state for state in self.cluster.unbound}

    def keeps_buffer_room(self, node: NodeState) -> bool:
        return node in self.buffer_room.placed

    def placeholders_on(self, sources: Iterable[NodeState]) -> list[Eviction]:
        """Returns the buffers' placeholders on these nodes, which need a place but no eviction and no proof."""
        return [Eviction(state, node) for node in sources for state in self.buffer_room.placed.get(node, ())]

    def destinations(self) -> list[NodeState]:
        return [node for node in self.cluster.nodes.values() if not node.shape.leaving]

    def indexed_destinations(self) -> tuple[list[NodeState], NodeFilterIndex]:
        """Returns the destinations and their index. Few of them change from one proof to the next."""
        nodes = self.destinations()
        shapes = [node.shape for node in nodes]
        if self._first_index is not None:
            return nodes, self._first_index.revised(shapes)
        self._first_index = NodeFilterIndex(shapes)
        return nodes, self._first_index

    def moving_pods_key(self) -> Hashable:
        """Returns a cache key that changes when pods that were on their way have arrived."""
        hosts, moving = self.assumed_pods, frozenset(move.source_names for move in self._moves if move.pods)
        return bool(hosts), any(node.shape.starting for node in hosts), len(self.pending_pods).bit_length(), moving

    def drain_problem(
        self, moves: Sequence[Move], awaited: Collection[NodeState] = (), *, fenced: bool = True
    ) -> DrainProblem:
        """Sets up the proof for these moves and the pending pods.

        `awaited` nodes will be ready by the time that they are needed. `fenced` assumes that fences are heeded.
        """
        by_id, replacements = {move.id: move for move in moves}, self._replacements

        def dependable(move_id: str, node: NodeState) -> bool:
            if (move := by_id.get(move_id)) is None:
                return True
            if node in self.buffer_room.placed and _is_avoided(move, node):
                return False  # or another move could leave its successors nothing but a buffer's room
            if move.evicting or not fenced:  # with nothing left to evict, a successor may as well land anywhere
                return not node.shape.starting and (not move.to_evict or self.may_use(move, node))
            return self.may_use(move, node) and (not node.shape.starting or node in awaited or node in replacements)

        pods = {NO_MOVE: self.pending_pods, **{move.id: move.pods for move in moves}}
        # A steered move opens its replacements in turn, and keeps every other move waiting that could reach them.
        closed = {move.id for move in moves if _fences_its_replacements(move) and not move.steered}
        fenced_for = {node: move_id for node, move_id in replacements.items() if move_id in closed} if fenced else None
        nodes, filter_index = self.indexed_destinations()
        accepted = filter_index.admitting_any({pod.cls for own in pods.values() for pod in own})
        return DrainProblem(self.cluster, pods, dependable, fenced_for, list(compress(nodes, accepted.tolist())))

    def related_moves(self, move: Move) -> list[Move]:
        """Returns the other moves that could bear on this one, even by way of a third."""
        others = [other for other in self._moves if other is not move]
        if len(others) < 2:
            return others
        groups: dict[Move | None, set[PodClass]] = {own: own.classes for own in (*others, move)}
        found = partitions(groups | {None: {pod.cls for pod in self.pending_pods}}, *self.indexed_destinations())
        together = next(partition.groups for partition in found if move in partition.groups)
        return [other for other in others if other in together]

    def may_use(self, move: Move, node: NodeState) -> bool:
        """Whether the move may plan on the node's room."""
        owner = self._replacements.get(node, move.id)
        if owner != move.id and any(other.id == owner and _fences_its_replacements(other) for other in self._moves):
            return False
        return not (_is_avoided(move, node) or self.is_about_to_drift(node) or self.missing_successors.keeps_room(node))

    def is_about_to_drift(self, node: NodeState) -> bool:
        """Whether drift will soon replace the node, so that a pod sent there would only have to move again."""
        if node not in self._drifting:
            self._drifting[node] = is_drifted(node) and not outlasts_its_drift(self, node)
        return self._drifting[node]


def place_moving_pods(placer: Placer, moves: Sequence[Move]) -> None:
    """Holds places for the moves' pods: those bought for them, then on any node that is to stay."""
    if groups := pending_groups(pod for move in moves for pod in move.pods):
        avoided = {name for move in moves for name in move.avoided}
        nodes = [node for node in placer.cluster.nodes.values() if not node.shape.leaving]
        place_as_recorded(placer, groups, nodes)
        nodes.sort(key=lambda node: (is_drifted(node) or node.name in avoided, not node.workloads, node.name))
        placer.place_on(groups, nodes, required_rules)


def _is_avoided(move: Move, node: NodeState) -> bool:
    return node.name in move.avoided or (node.claim is not None and node.claim.name in move.avoided)


def _fences_its_replacements(move: Move) -> bool:
    """Whether other moves' pods are kept off its replacements. A consolidation has no room to spare until it begins."""
    return move.consolidates and not move.evicting
