"""Which nodes need another look, so that a small change in a large cluster costs no plan of them all."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta

from nodesmith.api import kinds
from nodesmith.api.buffer import Scalable, StoredTemplate
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.meta import Object, differs
from nodesmith.api.reasons import Reason
from nodesmith.cluster.buffers import source_of
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.disruption.plan import DisruptionPlan

FEW_NODES = 100  # so few are quickly planned in full
MOST_CHANGED = 0.1  # with a larger share of them changed, a full plan costs little more
IN_FULL_EVERY = timedelta(minutes=5)  # the room that changed nodes have gained may be of use to others
_HELD_FOR_OTHERS = ("HeldForPod", "HeldForBuffer")


class DirtyNodes:
    """The nodes that have changed since the last disruption plan."""

    def __init__(self, ctx: Context, trigger: Callable[[], None]) -> None:
        self._ctx, self._trigger = ctx, trigger
        self._nodes: set[str] = set()
        self._objects: set[str] = set()  # as reasons name them
        self._for_all = True
        self.due_in_full = ctx.clock.now()

    def subscribe(self) -> None:
        for kind in self._ctx.store.kinds:
            self._ctx.store.subscribe(kind, self._note)

    def for_all(self) -> None:
        self._for_all = True
        self._trigger()

    def take(self, reasons: Mapping[str, Sequence[Reason]]) -> set[str] | None:
        """Returns the names of the nodes to look at, given why each stays. None means all of them."""
        now, nodes, objects, for_all = self._ctx.clock.now(), self._nodes, self._objects, self._for_all
        self._nodes, self._objects, self._for_all = set(), set(), False
        size = len(self._ctx.store.all(kinds.NODE))
        if for_all or size <= FEW_NODES or now >= self.due_in_full:
            return None
        nodes.update(name for name, own in reasons.items() for why in own if _may_have_changed(why, objects, now))
        return nodes - {""} if len(nodes) <= MOST_CHANGED * size else None

    def planned_in_full(self, result: DisruptionPlan) -> None:
        """Notes a full plan. While nodes are going or waiting their turn, the next must be full too."""
        self.due_in_full = self._ctx.clock.now() + IN_FULL_EVERY
        going = bool(result.moves) or any(going for _, going in result.budgets.values())
        self._for_all |= going or result.cut_short or result.postponed

    def _note(self, old: Object | None, new: Object | None) -> None:
        if not differs(old, new):
            return
        match old, new:
            case (Pod() as pod, None) | (_, Pod() as pod):
                self._nodes.update(own.spec.node_name for own in (old, new) if isinstance(own, Pod))
                self._objects.add(f"pod/{pod.key}")
            case Node() as before, Node() as node if (before.ready, before.deleting) == (node.ready, node.deleting):
                self._nodes.add(node.name)
            case NodeClaim(), NodeClaim() as claim if not claim.deleting:
                self._nodes.add(claim.status.node_name)
            case PodDisruptionBudget() as earlier, PodDisruptionBudget() as pdb if earlier.spec == pdb.spec:
                self._objects.add(f"pdb/{pdb.key}")
            case (Scalable() | StoredTemplate() as source, None) | (_, Scalable() | StoredTemplate() as source):
                named = filter(None, map(source_of, self._ctx.store.all(kinds.CAPACITY_BUFFER)))
                if all(key != source.key for _, key in named):
                    return
                self._for_all = True
            case _:
                self._for_all = True
        self._trigger()


def _may_have_changed(why: Reason, changed: set[str], now: datetime) -> bool:
    return why.object in changed or why.code in _HELD_FOR_OTHERS or (why.until is not None and why.until <= now)
