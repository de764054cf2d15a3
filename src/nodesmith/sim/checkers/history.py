"""The checkers' own record of the cluster, built from nothing but the changes that they have seen."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Protocol

from nodesmith.api import keys
from nodesmith.api.buffer import PROVISIONING, CapacityBuffer
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, PodTemplate
from nodesmith.api.core.storage import PersistentVolume, PersistentVolumeClaim
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.karpenter import NodeClaim, NodeClass, NodePool, RepairAfter
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.sim.checkers.moves import Move, mark_on
from nodesmith.sim.checkers.owners import Owners
from nodesmith.sim.checkers.rules import expired, pause_end
from nodesmith.sim.observer import CONTROLLER, VirtualMachine

STALE = timedelta(seconds=60)
"""No controller is blamed for not knowing what others did this recently."""
LONG_AGO = datetime(1, 2, 1, tzinfo=UTC)
_MOST_PLACES = 10_000


class Gates(Protocol):
    """The feature gates that the controller runs with."""

    @property
    def static_capacity(self) -> bool: ...
    @property
    def capacity_buffer(self) -> bool: ...
    @property
    def node_repair(self) -> bool: ...


class NoGates:
    static_capacity = capacity_buffer = node_repair = False


@dataclass(eq=False)
class Unit:
    """One of our claims, with its node and instance."""

    claim: NodeClaim
    repair_after: RepairAfter
    seen_at: datetime
    bought: bool
    """The controller created the claim during this run."""
    node: Node | None = None
    move: Move | None = None
    used: bool = False
    """A workload has been bound to it."""
    deleted_at: datetime | None = None
    chosen: bool = False
    """It was deleted to finish a move."""
    back_at: datetime = LONG_AGO
    """When it was last rolled back."""
    removed: bool = False
    """It was the controller that deleted it."""
    nominated: bool = False
    """A pod was told to wait for it as soon as it was bought. Later ones may just use a buffer's room."""
    node_gone_at: datetime = LONG_AGO
    was_ready: bool = False
    unready_since: datetime | None = None
    """Only of an initialized node."""
    removed_unready: bool = False
    """The controller has chosen or deleted it for having stayed NotReady."""

    @property
    def uid(self) -> str:
        return self.claim.metadata.uid

    @property
    def replaces(self) -> str:
        return self.claim.metadata.annotations.get(keys.REPLACES, "")

    @property
    def displacing(self) -> Move | None:
        """The move that answers for its pods. None does for those of a node that has stayed NotReady."""
        return None if self.removed_unready else self.move

    @property
    def leaving(self) -> bool:
        return self.deleted_at is not None or self.move is not None

    def __str__(self) -> str:
        return f"nodeclaim {self.claim.name}" + (f" (node {self.node.name})" if self.node else "")


class Word(NamedTuple):
    """The controller's latest explanation for an object."""

    reason: str
    message: str
    said_at: datetime
    """Events may be written late, and out of order."""

    @property
    def place(self) -> str:
        """`nodeclaim/NAME` or `node/NAME`, for a nomination."""
        return self.message.rpartition(" ")[2] if self.reason == "Nominated" else ""


class History:
    def __init__(
        self,
        now: datetime,
        gates: Gates,
        class_kind: Kind[NodeClass],
        reservations: Callable[[], Mapping[tuple[str, ...], int]],
    ) -> None:
        self.now, self.gates, self.serves, self.reservations = now, gates, class_kind.is_named_by, reservations
        self._repair_after = class_kind.type.repair_after
        self.timing = True
        """False while the controller is down or cut off."""
        self.resumed_at = self.started_at = now
        """When `timing` last became true, and when the controller is last known to have started."""
        self.overlays_changed_at = LONG_AGO
        self.setback_at = LONG_AGO
        """When the cloud last refused or took back an instance, or a claim was given up before it had a node."""
        self.stirred_at = now
        """As `disturbed_at`, but not for edits of pools."""
        self.buffers: dict[str, CapacityBuffer] = {}
        self.templates: dict[tuple[str, str], PodTemplate] = {}
        self.replicas: dict[tuple[str, str], int] = {}
        """These two are by the kind and key of whatever a buffer could refer to."""
        self._places = 0
        self._former_places: list[tuple[datetime, int]] = []
        self.annotated_at: dict[str, datetime] = {}
        """By UID, where do-not-disrupt was edited during the run."""
        self.disturbed_at = self.daemons_changed_at = now
        """When the user, the cloud or the passing of time last gave the controller something new to deal with."""
        self.upset_at = now
        """As `disturbed_at`, but only for what may take a pod's room or change its needs."""
        self.newcomer_at = now
        """When a pod that no move had displaced last took a place."""
        self.units: dict[str, Unit] = {}
        """By claim name, for as long as the claim exists."""
        self.by_uid: dict[str, Unit] = {}
        self.by_provider_id: dict[str, Unit] = {}
        self.machines: dict[str, VirtualMachine] = {}
        """By claim UID."""
        self.stopped: dict[VirtualMachine, str] = {}
        """With who shut it down."""
        self.nodes: dict[str, Node] = {}
        self.pools: dict[str, NodePool] = {}
        self.pdbs: dict[str, PodDisruptionBudget] = {}
        self.pods: dict[str, Pod] = {}
        self.owners = Owners()
        self.volume_claims: dict[str, PersistentVolumeClaim] = {}
        self.volumes: dict[str, PersistentVolume] = {}
        self.moves: dict[str, Move] = {}
        self.words: dict[str, Word] = {}
        """By the object's UID."""
        self.pauses: dict[str, tuple[datetime, datetime]] = {}
        """By the entry's key, when it was first seen and when it ends."""
        self.outcomes: Counter[str] = Counter()
        self._pods_by_node: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._bound_at: dict[str, datetime] = {}  # by UID
        self._former_pools: dict[str, list[tuple[datetime, NodePool]]] = defaultdict(list)
        self._node_names: dict[str, str] = {}  # by provider ID

    def pods_on(self, node: Node | None) -> list[Pod]:
        return list(self._pods_by_node.get(node.name, {}).values()) if node else []

    def bound_at(self, pod: Pod) -> datetime:
        return self._bound_at.get(pod.metadata.uid) or pod.metadata.creation_timestamp or LONG_AGO

    def domains_of(self, claim_key: str, topology_key: str) -> set[str]:
        """Those that the claim's volume is tied to. It is empty if it is tied to none."""
        claim = self.volume_claims.get(claim_key)
        volume = self.volumes.get(claim.spec.volume_name) if claim else None
        required = volume.spec.node_affinity.required if volume else None
        rules = (rule for term in (required.node_selector_terms if required else ()) for rule in term.match_expressions)
        return {value for rule in rules if (rule.key, rule.operator) == (topology_key, "In") for value in rule.values}

    def unit_on(self, node_name: str) -> Unit | None:
        node = self.nodes.get(node_name)
        return self.by_provider_id.get(node.spec.provider_id) if node else None

    def place_named_by(self, word: Word) -> Unit | None:
        return self.units.get(word.place.removeprefix("nodeclaim/"))

    def node_of(self, machine: VirtualMachine) -> Node | None:
        return self.nodes.get(self._node_names.get(machine.instance.provider_id, ""))

    def exists(self, unit: Unit) -> bool:
        return self.units.get(unit.claim.name) is unit

    def runs(self, unit: Unit) -> bool:
        machine = self.machines.get(unit.uid)
        return machine is not None and machine not in self.stopped

    def pool_of(self, unit: Unit) -> NodePool | None:
        return self.pools.get(unit.claim.pool_name)

    def units_in(self, pool: str) -> list[Unit]:
        return [unit for unit in self.units.values() if unit.claim.pool_name == pool]

    def is_static(self, unit: Unit) -> bool:
        return any(p.spec.replicas is not None for p in self.pool_versions(unit.claim.pool_name, self.now - STALE))

    def knows(self, obj: Object | None) -> bool:
        """Whether the controller has had time to see its do-not-disrupt."""
        return obj is not None and self.annotated_at.get(obj.metadata.uid, LONG_AGO) < self.now - STALE

    def template_of(self, buffer: CapacityBuffer) -> PodTemplate | None:
        return self.templates.get(_source_of(buffer))

    def places_since(self, moment: datetime) -> int:
        """No fewer than the buffers have asked for at any time since then."""
        earlier = (places for until, places in self._former_places if until >= moment)
        return max(self._places, *earlier, 0)

    def count_places(self) -> None:
        """Call it when a buffer, or what one may refer to, has changed."""
        if (places := sum(map(self._most_places, self.buffers.values()))) != self._places:
            self._former_places.append((self.now, self._places))
            self._places = places

    def _most_places(self, buffer: CapacityBuffer) -> int:
        spec = buffer.spec
        if spec.replicas is None and spec.percentage is None:
            return _MOST_PLACES if spec.limits else 0
        share = -(-(spec.percentage or 0) * self.replicas.get(_source_of(buffer), 0) // 100)
        return max(spec.replicas or 0, share)

    @property
    def buffers_are_full(self) -> bool:
        """By the controller's own account, none lacks room."""
        conditions = (buffer.status.condition(PROVISIONING) for buffer in self.buffers.values())
        return all(condition and condition.reason != "RequiresNewCapacity" for condition in conditions)

    def pool_versions(self, name: str, since: datetime) -> Iterator[NodePool]:
        """Each form that the user has given the pool since then, newest first."""
        if name in self.pools:
            yield self.pools[name]
        for replaced_at, pool in reversed(self._former_pools.get(name, ())):
            if replaced_at < since:
                return
            yield pool

    def pdbs_over(self, pod: Pod) -> list[PodDisruptionBudget]:
        meta = pod.metadata
        neighbours = (pdb for pdb in self.pdbs.values() if pdb.metadata.namespace == meta.namespace)
        return [pdb for pdb in neighbours if pdb.spec.selector is not None and pdb.spec.selector.matches(meta.labels)]

    def paused_since(self, pool: str) -> datetime | None:
        spans = (self.pauses.get(key) for key in ("cluster", f"nodepool.{pool}"))
        return min((seen for seen, end in filter(None, spans) if self.now < end), default=None)

    def is_held(self, pool: NodePool) -> bool:
        """Whether it is paused, or says that it or its class has a field that cannot be applied."""
        return bool(self.paused_since(pool.name)) or any(c.reason == "UnsupportedField" for c in pool.status.conditions)

    def note_switch(self, entries: Mapping[str, str]) -> None:
        lasting = {key: seen for key, (seen, end) in self.pauses.items() if self.now < end}
        self.pauses = {key: (lasting.get(key, self.now), pause_end(text)) for key, text in entries.items()}

    def disturb(self, *, stirs: bool = True, upsets: bool = True) -> None:
        self.disturbed_at = self.now
        if upsets:
            self.upset_at = self.now
        if stirs:
            self.stirred_at = self.now

    def note_pool(self, old: NodePool | None, new: NodePool | None) -> None:
        if old and (new is None or (old.spec, old.metadata.annotations) != (new.spec, new.metadata.annotations)):
            self._former_pools[old.name].append((self.now, old))
        if new:
            self.pools[new.name] = new
        elif old:
            del self.pools[old.name]

    def note_pod(self, old: Pod | None, new: Pod | None) -> None:
        self.owners.note_pod(old, new)
        if new:
            self.pods[new.key] = new
            if old and new.spec.node_name != old.spec.node_name:
                self._bound_at[new.metadata.uid] = self.now
            if name := new.spec.node_name:
                self._pods_by_node[name][new.key] = new
                if not (old and old.spec.node_name) and new.is_workload and (unit := self.unit_on(name)):
                    unit.used = True
        elif old:
            del self.pods[old.key]
            self._bound_at.pop(old.metadata.uid, None)
            self.words.pop(old.metadata.uid, None)
            if old.spec.node_name:
                del self._pods_by_node[old.spec.node_name][old.key]

    def note_node(self, node: Node, *, gone: bool) -> Unit | None:
        """Returns the node's unit, if this change began its deletion."""
        provider_id = node.spec.provider_id
        if gone:
            del self.nodes[node.name]
        else:
            self.nodes[node.name], self._node_names[provider_id] = node, node.name
        if (unit := self.by_provider_id.get(provider_id)) is None:
            return None
        self._attach(unit, None if gone else node)
        return unit if (gone or node.deleting) and self._end(unit) else None

    def note_claim(self, claim: NodeClaim, author: str, *, gone: bool) -> Unit:
        if (unit := self.by_uid.get(claim.metadata.uid)) is None:
            unit = self.units[claim.name] = self.by_uid[claim.metadata.uid] = Unit(
                claim, self._repair_after, self.now, author == CONTROLLER
            )
        unit.claim = claim
        if provider_id := claim.status.provider_id:
            self._link(unit, provider_id)
        if unit.deleted_at is None:
            self._follow_mark(unit, author)
        if gone or claim.deleting:
            self._end(unit)
        if gone:
            del self.units[claim.name]
            self.words.pop(unit.uid, None)
        return unit

    def note_machine(self, machine: VirtualMachine) -> None:
        self.machines[machine.instance.claim_uid] = machine
        if machine.instance.refused:
            self.setback_at = self.now
        if unit := self.by_uid.get(machine.instance.claim_uid):
            self._link(unit, machine.instance.provider_id)

    def _link(self, unit: Unit, provider_id: str) -> None:
        self.by_provider_id[provider_id] = unit
        self._attach(unit, self.nodes.get(self._node_names.get(provider_id, "")))

    def _attach(self, unit: Unit, node: Node | None) -> None:
        if unit.node is None:
            unit.used |= any(pod.is_workload for pod in self.pods_on(node))
        elif node is None:
            unit.node_gone_at = self.now
        unit.node = node
        unit.was_ready |= node is not None and node.ready
        if node is None or node.ready or not node.initialized:
            unit.unready_since = None
        elif unit.unready_since is None:
            ready = node.status.condition("Ready")
            unit.unready_since = (ready and ready.last_transition_time) or self.now

    def _follow_mark(self, unit: Unit, author: str) -> None:
        mark = mark_on(unit.claim)
        named_anew = mark and unit.move and "@" not in str(mark.id) and str(mark.id) != unit.move.id
        if unit.move and (mark is None or named_anew):
            move, unit.move, unit.back_at = unit.move, None, self.now
            move.undecided -= 1
            unit.removed_unready = False
            if mark is None and not move.rolled_back:
                move.rolled_back = True
                self.outcomes["rollbacks"] += not move.inherited
        if mark and unit.move is None:
            move = Move(str(mark.id), mark.reason, self.now, inherited=author != CONTROLLER, planned=mark.replacements)
            move = unit.move = self.moves.setdefault(move.id, move)
            move.sources.append(unit.uid)
            move.undecided += 1
            unit.removed_unready = unit.unready_since is not None and unit.unready_since < self.now - STALE

    def _end(self, unit: Unit) -> bool:
        if unit.deleted_at is not None:
            return False
        unit.deleted_at = self.now
        if unit.move:
            unit.move.undecided -= 1
        lost = not self.runs(unit) or expired(unit.claim, self.now)
        unit.chosen = unit.move is not None and not lost
        if not self.runs(unit) or unit.node is None:
            self.setback_at = self.now
        if not unit.chosen:
            self.disturb()
        return True


def _source_of(buffer: CapacityBuffer) -> tuple[str, str]:
    stored, scalable = buffer.spec.pod_template_ref, buffer.spec.scalable_ref
    kind, name = (scalable.kind, scalable.name) if scalable else ("PodTemplate", stored.name if stored else "")
    return kind, f"{buffer.metadata.namespace}/{name}"


def node_is_protected(node: Node | None) -> bool:
    return node is not None and node.metadata.annotations.get(keys.DO_NOT_DISRUPT) == "true"
