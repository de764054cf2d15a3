"""The checkers' own record of the cluster, built from nothing but the changes that they have seen."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec

from nodesmith.api import keys
from nodesmith.api.buffer import PROVISIONING, CapacityBuffer
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, PodTemplate
from nodesmith.api.core.storage import PersistentVolume, PersistentVolumeClaim
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.karpenter import DISRUPTION_REASON, DRIFTED, NodeClaim, NodePool, RepairAfter
from nodesmith.api.meta import Object
from nodesmith.sim.checkers.record.events import ExplanationEvent
from nodesmith.sim.checkers.record.owners import OwnerTracker
from nodesmith.sim.checkers.record.rules import expired, node_is_protected, pause_end, undisruptable
from nodesmith.sim.checkers.record.workloads import WorkloadTracker
from nodesmith.sim.cluster.cloud import SimCloud
from nodesmith.sim.observer import CONTROLLER, VirtualMachine

STALE = timedelta(seconds=60)
"""No controller is blamed for not knowing what others did this recently."""
LONG_AGO = datetime(1, 2, 1, tzinfo=UTC)
_MOST_PLACES = 10_000  # taken for a buffer whose size only its limits give


class ControllerGates(NamedTuple):
    """The feature gates that the controller runs with, as far as the checkers need them."""

    static_capacity: bool = False
    capacity_buffer: bool = False
    node_repair: bool = False


class MoveMark(msgspec.Struct, frozen=True):
    """What a claim's annotation or condition says of the move that it is a source of."""

    id: str | int
    reason: str
    replacements: tuple[str, ...] | None = None
    began: str = ""


@dataclass(eq=False)
class TrackedMove:
    """A move, as the marks on its claims show it."""

    id: str
    reason: str
    began: datetime
    inherited: bool  # it was under way in the dump that the run started from
    planned: tuple[str, ...] | None = None  # the names of the replacements that it began with, if its marks say
    planned_at: str = ""  # if its marks say; the moves of one plan share it
    sources: list[str] = field(default_factory=list)  # the UIDs of their claims
    undecided: int = 0  # how many sources are still marked and not deleted
    rolled_back: bool = False
    progress: int = 0  # rises whenever a pod leaves a source

    def is_extended_by(self, claim: "TrackedClaim") -> bool:
        return self.consolidates and self.planned is not None and claim.latest.name not in self.planned

    @property
    def consolidates(self) -> bool:
        return self.reason != DRIFTED


def mark_on(claim: NodeClaim) -> MoveMark | None:
    """Reads a claim's mark. The annotation or the condition is enough, since a kill can come between them."""
    if text := claim.metadata.annotations.get(keys.MOVE):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(text, type=MoveMark)
    condition = claim.status.condition(DISRUPTION_REASON)
    if condition and condition.status == "True":
        return MoveMark(f"{claim.name}@{claim.metadata.resource_version}", condition.reason)
    return None


@dataclass(eq=False)
class TrackedClaim:
    """One of our NodeClaims, with its node and what has happened to it."""

    latest: NodeClaim
    repair_after: RepairAfter
    seen_at: datetime
    bought: bool  # the controller created the claim during this run
    node: Node | None = None
    move: TrackedMove | None = None
    used: bool = False  # a workload has been bound to it
    deleted_at: datetime | None = None
    chosen: bool = False  # it was deleted to finish a move
    rolled_back_at: datetime = LONG_AGO  # when it was last rolled back
    removed: bool = False  # it was the controller that deleted it
    nominated: bool = False
    """A pod was told to wait for it as soon as it was bought. Later ones may just use a buffer's room."""
    node_gone_at: datetime = LONG_AGO
    was_ready: bool = False
    unready_since: datetime | None = None  # set only for an initialized node
    removed_unready: bool = False  # the controller has chosen or deleted it for having stayed NotReady

    @property
    def uid(self) -> str:
        return self.latest.metadata.uid

    @property
    def pool_name(self) -> str:
        return self.latest.pool_name

    @property
    def has_grace_period(self) -> bool:
        return self.latest.spec.termination_grace_period is not None

    @property
    def replaces(self) -> str:
        return self.latest.metadata.annotations.get(keys.REPLACES, "")

    @property
    def displacing(self) -> TrackedMove | None:
        """The move that answers for its pods. None does for those of a node that has stayed NotReady."""
        return None if self.removed_unready else self.move

    @property
    def leaving(self) -> bool:
        return self.deleted_at is not None or self.move is not None

    def __str__(self) -> str:
        return f"nodeclaim {self.latest.name}" + (f" (node {self.node.name})" if self.node else "")


class ClusterHistory:
    """The cluster's objects and their recent past, as the checkers have seen them."""

    def __init__(self, now: datetime, gates: ControllerGates, cloud: SimCloud) -> None:
        self.now, self.gates = now, gates
        self.serves, self.reservations = cloud.class_kind.is_named_by, cloud.reservations
        self._repair_after = cloud.class_kind.type.repair_after
        self.deadlines_apply = True  # False while the controller is down or cut off
        self.resumed_at = self.started_at = now
        """When `deadlines_apply` last became true, and when the controller is last known to have started."""
        self.overlays_changed_at = LONG_AGO
        self.launch_failed_at = LONG_AGO
        """When the cloud last refused or took back an instance, or a claim was given up before it had a node."""
        self.non_pool_input_at = now  # the same as `input_at`, but not for edits of pools
        self.buffers: dict[str, CapacityBuffer] = {}
        self.templates: dict[tuple[str, str], PodTemplate] = {}  # by the kind and key of what a buffer may refer to
        self.replicas: dict[tuple[str, str], int] = {}  # likewise
        self._places = 0
        self._former_places: list[tuple[datetime, int]] = []
        self.annotated_at: dict[str, datetime] = {}  # by UID, where do-not-disrupt was edited during the run
        self.input_at = self.needs_changed_at = now
        """When the user, the cloud or the passing of time last gave the controller something new to deal with."""
        self.room_input_at = now  # the same as `input_at`, but only for what may take a pod's room or change its needs
        self.newcomer_at = now  # when a pod that no move had displaced last took a place
        self._stirred_at = now  # when a pod last came, went or changed its state, or a node was deleted or given back
        self.claims: dict[str, TrackedClaim] = {}  # by claim name, for as long as the claim exists
        self.by_uid: dict[str, TrackedClaim] = {}
        self.by_provider_id: dict[str, TrackedClaim] = {}
        self.machines: dict[str, VirtualMachine] = {}  # by claim UID
        self.stopped: dict[VirtualMachine, str] = {}  # with the author who shut it down
        self.nodes: dict[str, Node] = {}
        self.pools: dict[str, NodePool] = {}
        self.pdbs: dict[str, PodDisruptionBudget] = {}
        self.pods: dict[str, Pod] = {}
        self.owners, self.workloads = OwnerTracker(), WorkloadTracker()
        self.surroundings: dict[str, Object] = {}  # by UID, the Services, NetworkPolicies and ResourceQuotas
        self.rules_changed_at = LONG_AGO  # when the user last changed one of those, or a PDB
        self.denied_at: dict[str, datetime] = {}
        """When admission last refused a patch, by the pod's key. Under "", when RBAC last refused anything."""
        self.volume_claims: dict[str, PersistentVolumeClaim] = {}
        self.volumes: dict[str, PersistentVolume] = {}
        self.moves: dict[str, TrackedMove] = {}
        self.events: dict[str, ExplanationEvent] = {}  # by the object's UID
        self.pauses: dict[str, tuple[datetime, datetime]] = {}
        """By the entry's key, when it was first seen and when it ends."""
        self.rebuys = self.rollbacks = 0
        self._pods_by_node: dict[str, dict[str, Pod]] = defaultdict(dict)
        self._bound_at: dict[str, datetime] = {}  # by UID
        self._former_pools: dict[str, list[tuple[datetime, NodePool]]] = defaultdict(list)
        self._node_names: dict[str, str] = {}  # by provider ID

    @property
    def known_until(self) -> datetime:
        """The time up to which the controller must know what has happened."""
        return self.now - STALE

    @property
    def still_since(self) -> datetime:
        """The time since which nothing has happened that could change what a move saves or costs."""
        return max(self.input_at, self._stirred_at, self.launch_failed_at, self.overlays_changed_at)

    def pods_on(self, node: Node | None) -> list[Pod]:
        return list(self._pods_by_node.get(node.name, {}).values()) if node else []

    def bound_at(self, pod: Pod) -> datetime:
        return self._bound_at.get(pod.metadata.uid) or pod.metadata.creation_timestamp or LONG_AGO

    def domains_of(self, claim_key: str, topology_key: str) -> set[str]:
        """The domains that a PersistentVolumeClaim's volume is tied to, if any."""
        pvc = self.volume_claims.get(claim_key)
        volume = self.volumes.get(pvc.spec.volume_name) if pvc else None
        required = volume.spec.node_affinity.required if volume else None
        rules = (rule for term in (required.node_selector_terms if required else ()) for rule in term.match_expressions)
        return {value for rule in rules if (rule.key, rule.operator) == (topology_key, "In") for value in rule.values}

    def claim_on(self, node_name: str) -> TrackedClaim | None:
        node = self.nodes.get(node_name)
        return self.by_provider_id.get(node.spec.provider_id) if node else None

    def place_named_by(self, event: ExplanationEvent) -> TrackedClaim | None:
        return self.claims.get(event.place.removeprefix("nodeclaim/"))

    def node_of(self, machine: VirtualMachine) -> Node | None:
        return self.nodes.get(self._node_names.get(machine.instance.provider_id, ""))

    def exists(self, claim: TrackedClaim) -> bool:
        return self.claims.get(claim.latest.name) is claim

    def runs(self, claim: TrackedClaim) -> bool:
        machine = self.machines.get(claim.uid)
        return machine is not None and machine not in self.stopped

    def pool_of(self, claim: TrackedClaim) -> NodePool | None:
        return self.pools.get(claim.pool_name)

    def claims_in(self, pool: str) -> list[TrackedClaim]:
        return [claim for claim in self.claims.values() if claim.pool_name == pool]

    def is_static(self, claim: TrackedClaim) -> bool:
        return any(p.spec.replicas is not None for p in self.recent_pools(claim.pool_name))

    def knows(self, obj: Object | None) -> bool:
        """Whether the controller has had time to see the object's do-not-disrupt."""
        return obj is not None and self.annotated_at.get(obj.metadata.uid, LONG_AGO) < self.known_until

    def node_known_protected(self, node: Node | None) -> bool:
        return node_is_protected(node) and self.knows(node)

    def pod_known_protected(self, pod: Pod) -> bool:
        return undisruptable(pod, self.now) and self.knows(pod)

    def known_paused(self, pool: str) -> bool:
        return (since := self.paused_since(pool)) is not None and since < self.known_until

    def template_of(self, buffer: CapacityBuffer) -> PodTemplate | None:
        return self.templates.get(_source_of(buffer))

    def places_since(self, moment: datetime) -> int:
        """An upper bound on the places that the buffers have asked for at any time since then."""
        earlier = (places for until, places in self._former_places if until >= moment)
        return max(self._places, *earlier, 0)

    def count_places(self) -> None:
        """Counts the buffers' places again, after a change to one or to what it refers to."""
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
        """Whether the controller says that no buffer lacks room."""
        conditions = (buffer.status.condition(PROVISIONING) for buffer in self.buffers.values())
        return all(condition and condition.reason != "RequiresNewCapacity" for condition in conditions)

    def pool_versions(self, name: str, since: datetime) -> Iterator[NodePool]:
        """Yields each version that the user has given the pool since then, newest first."""
        if name in self.pools:
            yield self.pools[name]
        for replaced_at, pool in reversed(self._former_pools.get(name, ())):
            if replaced_at < since:
                return
            yield pool

    def recent_pools(self, name: str) -> list[NodePool]:
        """The versions of the pool that the controller may be acting on."""
        return list(self.pool_versions(name, self.known_until))

    def pdbs_over(self, pod: Pod) -> list[PodDisruptionBudget]:
        meta = pod.metadata
        neighbours = (pdb for pdb in self.pdbs.values() if pdb.metadata.namespace == meta.namespace)
        return [pdb for pdb in neighbours if pdb.spec.selector is not None and pdb.spec.selector.matches(meta.labels)]

    def paused_since(self, pool: str, still_at: datetime | None = None) -> datetime | None:
        spans = (self.pauses.get(key) for key in ("cluster", f"nodepool.{pool}"))
        return min((seen for seen, end in filter(None, spans) if (still_at or self.now) < end), default=None)

    def is_blocked(self, pool: NodePool) -> bool:
        """Whether the pool is paused, or says that it or its class has a field that cannot be applied."""
        return bool(self.paused_since(pool.name)) or any(c.reason == "UnsupportedField" for c in pool.status.conditions)

    def note_pauses(self, entries: Mapping[str, str]) -> None:
        lasting = {key: seen for key, (seen, end) in self.pauses.items() if self.now < end}
        self.pauses = {key: (lasting.get(key, self.now), pause_end(text)) for key, text in entries.items()}

    def note_input(self, *, beyond_pools: bool = True, affects_room: bool = True) -> None:
        """Notes that the controller has something new to deal with, which excuses a change of plan."""
        self.input_at = self.now
        if affects_room:
            self.room_input_at = self.now
        if beyond_pools:
            self.non_pool_input_at = self.now

    def note_pool(self, pool: NodePool, *, gone: bool) -> None:
        old = self.pools.get(pool.name)
        if old and (gone or (old.spec, old.metadata.annotations) != (pool.spec, pool.metadata.annotations)):
            self._former_pools[old.name].append((self.now, old))
        self.pools[pool.name] = pool
        if gone:
            del self.pools[pool.name]

    def note_pod(self, old: Pod | None, new: Pod | None) -> None:
        self.owners.note_pod(old, new)
        self.workloads.note_pod(old, new)
        if not (old and new and (old.status.phase, old.ready) == (new.status.phase, new.ready)):
            self._stirred_at = self.now
        if new:
            self.pods[new.key] = new
            if old and new.spec.node_name != old.spec.node_name:
                self._bound_at[new.metadata.uid] = self.now
            if name := new.spec.node_name:
                self._pods_by_node[name][new.key] = new
                if not (old and old.spec.node_name) and new.is_workload and (claim := self.claim_on(name)):
                    claim.used = True
        elif old:
            del self.pods[old.key]
            self._bound_at.pop(old.metadata.uid, None)
            self.events.pop(old.metadata.uid, None)
            if old.spec.node_name:
                del self._pods_by_node[old.spec.node_name][old.key]

    def note_node(self, node: Node, *, gone: bool) -> TrackedClaim | None:
        """Records a node, and returns its claim if this change began the claim's deletion."""
        provider_id = node.spec.provider_id
        if gone:
            del self.nodes[node.name]
        else:
            self.nodes[node.name], self._node_names[provider_id] = node, node.name
        if (claim := self.by_provider_id.get(provider_id)) is None:
            return None
        self._attach(claim, None if gone else node)
        return claim if (gone or node.deleting) and self._end(claim) else None

    def note_claim(self, latest: NodeClaim, author: str, *, gone: bool) -> TrackedClaim:
        if (claim := self.by_uid.get(latest.metadata.uid)) is None:
            claim = TrackedClaim(latest, self._repair_after, self.now, author == CONTROLLER)
            self.claims[latest.name] = self.by_uid[claim.uid] = claim
        claim.latest = latest
        if provider_id := latest.status.provider_id:
            self._link(claim, provider_id)
        if claim.deleted_at is None:
            self._follow_mark(claim, author)
        if gone or latest.deleting:
            self._end(claim)
        if gone:
            del self.claims[latest.name]
            self.events.pop(claim.uid, None)
        return claim

    def note_machine(self, machine: VirtualMachine) -> None:
        self.machines[machine.instance.claim_uid] = machine
        if machine.instance.refused:
            self.launch_failed_at = self.now
        if claim := self.by_uid.get(machine.instance.claim_uid):
            self._link(claim, machine.instance.provider_id)

    def _link(self, claim: TrackedClaim, provider_id: str) -> None:
        self.by_provider_id[provider_id] = claim
        self._attach(claim, self.nodes.get(self._node_names.get(provider_id, "")))

    def _attach(self, claim: TrackedClaim, node: Node | None) -> None:
        if claim.node is None:
            claim.used |= any(pod.is_workload for pod in self.pods_on(node))
        elif node is None:
            claim.node_gone_at = self.now
        claim.node = node
        claim.was_ready |= node is not None and node.ready
        if node is None or node.ready or not node.initialized:
            claim.unready_since = None
        elif claim.unready_since is None:
            ready = node.status.condition("Ready")
            claim.unready_since = (ready and ready.last_transition_time) or self.now

    def _follow_mark(self, claim: TrackedClaim, author: str) -> None:
        mark = mark_on(claim.latest)
        named_anew = mark and claim.move and "@" not in str(mark.id) and str(mark.id) != claim.move.id
        if claim.move and (mark is None or named_anew):
            move, claim.move, claim.rolled_back_at = claim.move, None, self.now
            move.undecided -= 1
            claim.removed_unready, self._stirred_at = False, self.now
            if mark is None and not move.rolled_back:
                move.rolled_back = True
                self.rollbacks += not move.inherited
        if mark and claim.move is None:
            move = TrackedMove(str(mark.id), mark.reason, self.now, author != CONTROLLER, mark.replacements, mark.began)
            move = claim.move = self.moves.setdefault(move.id, move)
            move.sources.append(claim.uid)
            move.undecided += 1
            claim.removed_unready = claim.unready_since is not None and claim.unready_since < self.known_until

    def _end(self, claim: TrackedClaim) -> bool:
        if claim.deleted_at is not None:
            return False
        claim.deleted_at = self._stirred_at = self.now
        if claim.move:
            claim.move.undecided -= 1
        lost = not self.runs(claim) or expired(claim.latest, self.now)
        claim.chosen = claim.move is not None and not lost
        if not self.runs(claim) or claim.node is None:
            self.launch_failed_at = self.now
        if not claim.chosen:
            self.note_input()
        return True


def _source_of(buffer: CapacityBuffer) -> tuple[str, str]:
    stored, scalable = buffer.spec.pod_template_ref, buffer.spec.scalable_ref
    kind, name = (scalable.kind, scalable.name) if scalable else ("PodTemplate", stored.name if stored else "")
    return kind, f"{buffer.metadata.namespace}/{name}"
