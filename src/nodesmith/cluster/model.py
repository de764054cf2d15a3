"""The planners' model of the cluster. It catches up with the store between calls, never during one."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple, cast

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import MEMORY, parse_resources
from nodesmith.api.core.storage import AttachLimit, CsiNode, CsiNodeDriver, CsiNodeSpec
from nodesmith.api.core.taints import undeclared_taints
from nodesmith.api.core.workloads import Job, PodDisruptionBudget
from nodesmith.api.karpenter import NodeClaim, NodeClass, NodePool, RepairAfter
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Object
from nodesmith.api.pause import PauseConfigMap, pause_of
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.api.unsupported import pool_refusal, refusals
from nodesmith.cluster.buffers import CapacityBuffers
from nodesmith.cluster.catalogue import Offering, OfferingKey
from nodesmith.cluster.features import lacking
from nodesmith.cluster.layout import PodLayout
from nodesmith.cluster.node_sizes import is_typical
from nodesmith.cluster.offerings import Catalogues
from nodesmith.cluster.overlays import NodeOverlays
from nodesmith.cluster.pod_index import PodIndex, daemon_set_key
from nodesmith.cluster.shapes import shape_of_claim, shape_of_joined, shape_of_node, startup_deadline
from nodesmith.cluster.state import NodeShape, NodeState, PodState
from nodesmith.cluster.volumes import volumes_on


class Change(NamedTuple):
    """An object that was added, changed or deleted."""

    kind: Kind[Object]
    key: str
    object: Any
    """None once it is gone."""


def awaited_name(claim_name: str) -> str:
    """Returns the model's name for a node that has not joined. No Node can have it."""
    return f"nodeclaim/{claim_name}"


class Cluster(PodLayout):
    """The cluster's objects, indexed for the planners and kept up to date change by change."""

    def __init__(self, class_kind: Kind[NodeClass] | None = None) -> None:
        """Pools of any other kind of node class are another controller's. Without a kind, all are ours."""
        super().__init__()
        self._class_kind = class_kind
        self.now = datetime.min.replace(tzinfo=UTC)
        self.catalogues = Catalogues()
        self.pause_config_map: PauseConfigMap | None = None
        self.pods = PodIndex(self)
        self.overlays, self.buffers = NodeOverlays(), CapacityBuffers()
        self.pools: dict[str, NodePool] = {}
        self.classes: dict[str, NodeClass] = {}
        self.claims: dict[str, NodeClaim] = {}
        self.jobs: dict[str, Job] = {}
        self._for_detaching = tuple((kind, dict[str, Any]()) for kind in kinds.FOR_DETACHING)
        self.pdb_selectors_revision = 0
        """Rises whenever it may have changed which PDBs cover a pod."""
        self._pdbs: dict[str, dict[str, PodDisruptionBudget]] = {}
        self._node_objects: dict[str, Node] = {}
        self._csi_nodes: dict[str, CsiNode] = {}
        self._node_by_id: dict[str, str] = {}
        self._claim_by_id: dict[str, str] = {}
        self._stale_nodes: dict[str, None] = {}
        self._stale_pods: dict[str, Pod | None] = {}
        self._changing_with_age: dict[str, None] = {}
        self._sizes_used: object = None

    @property
    def _kept_as_they_are(self) -> dict[Kind[Object], dict[str, Any]]:
        classes: dict[Kind[Object], dict[str, Any]] = {self._class_kind: self.classes} if self._class_kind else {}
        gated = {kinds.NODE_OVERLAY: self.overlays.objects, **self.buffers.objects}
        return {kinds.JOB: self.jobs, **gated, **classes, **dict(self._for_detaching)}

    def get(self, kind: Kind[T], key: str) -> T | None:
        """Returns a pool, a volume claim or an object of `FOR_DETACHING`, as the watch cache would."""
        return self._table(kind).get(key)

    def all(self, kind: Kind[T]) -> Collection[T]:
        """Returns the PDBs, or all objects of a kind that `get` knows."""
        if kind is kinds.PDB:
            return cast(list[T], [pdb for pdbs in self._pdbs.values() for pdb in pdbs.values()])
        return self._table(kind).values()

    def _table(self, kind: Kind[T]) -> dict[str, T]:
        others: dict[Kind[Object], Any] = {kinds.NODE_POOL: self.pools, kinds.VOLUME_CLAIM: self.pods.volumes.claims}
        return cast(dict[str, T], others[kind] if kind in others else dict(self._for_detaching)[kind])

    @property
    def unbound(self) -> Iterable[PodState]:
        return self.pods.by_node.get("", {}).values()

    @property
    def repair_after(self) -> RepairAfter:
        return (self._class_kind.type if self._class_kind else NodeClass).repair_after

    def manages(self, pool: NodePool | NodeClaim) -> bool:
        return self._class_kind is None or self._class_kind.is_named_by(pool.class_ref)

    def pause_of(self, pool: str) -> Reason | None:
        """Returns why no move may take the pool's nodes. A pool that is refused could not get them back."""
        return pause_of(self.pause_config_map, pool, self.now) or self.refusal_of(pool)

    def refusal_of(self, name: str) -> Reason | None:
        """Returns that the pool, or its class, has fields that cannot be applied."""
        pool = self.pools.get(name)
        return pool_refusal(pool, self.classes.get(pool.class_ref.name)) if pool and self.manages(pool) else None

    def refusals(self) -> list[Reason]:
        """Returns a refusal for each pool or class with fields that cannot be applied."""
        return refusals((*self.pools.values(), *self.classes.values()), self._class_kind) if self._class_kind else []

    def pdbs_in(self, namespace: str) -> Collection[PodDisruptionBudget]:
        return self._pdbs[namespace].values() if namespace in self._pdbs else ()

    def pdb(self, key: str) -> PodDisruptionBudget:
        return self._pdbs[key.partition("/")[0]][key]

    def price_of(self, node: NodeState) -> float | None:
        """Dollars an hour, with its extras, if the node is a claim's and its offering is in the catalogue."""
        return offering.cost if (offering := self.offering_of(node)) else None

    def offering_of(self, node: NodeState) -> Offering | None:
        table = self.catalogues.table(node.claim.class_ref, node.pool_name) if node.claim else None
        row = table.row_of(OfferingKey.of(node.shape.labels)) if table else None
        return row[1] if row else None

    def copy(self) -> "Cluster":
        """Returns a model of the same objects, which can catch up with changes that this one never sees."""
        twin, volumes = Cluster(self._class_kind), self.pods.volumes
        twin.catalogues, twin.pause_config_map = self.catalogues.copy(), self.pause_config_map
        held: dict[Kind[Object], Iterable[Object]] = {
            kinds.NODE_POOL: self.pools.values(),
            kinds.NODE: self._node_objects.values(),
            kinds.NODE_CLAIM: self.claims.values(),
            kinds.CSI_NODE: self._csi_nodes.values(),
            kinds.PDB: self.all(kinds.PDB),
            kinds.STORAGE_CLASS: volumes.classes.values(),
            kinds.VOLUME: volumes.volumes.values(),
            kinds.VOLUME_CLAIM: volumes.claims.values(),
            **{kind: objects.values() for kind, objects in self._kept_as_they_are.items()},
        }
        twin.pods.copy_from(self.pods)
        twin.catch_up((Change(kind, obj.key, obj) for kind, objects in held.items() for obj in objects), self.now)
        return twin

    def catch_up(self, changes: Iterable[Change], now: datetime) -> None:
        self.now = now
        for kind, key, obj in changes:
            self._note(kind, key, obj)
        self.overlays.lay_over(self.catalogues, self.pools.values())
        self.buffers.resolve()
        self._catch_up_with_classes()
        features_needed = self.pods.features_needed
        self.pods.update(self._stale_pods, {key: wish.placeholder for key, wish in self.buffers.requests.items()})
        if self.pods.features_needed != features_needed:
            self._stale_nodes |= dict.fromkeys(self.nodes)
        retired = self.pods.refresh_daemons()
        stale_nodes = self._stale_nodes | self._changing_with_age
        limits = self.catalogues.seen_limits.by_type
        for name in stale_nodes:
            self.catalogues.seen_limits.note(name, self._node_objects.get(name), self._csi_node_of(name))
        if self.catalogues.seen_limits.by_type is not limits:
            stale_nodes |= dict.fromkeys(self.nodes)
        for name in stale_nodes:
            self._refresh_node(name)
        if self._sizes_used != (sizes := [seen.by_type for seen in self.catalogues.seen_sizes.values()]):
            self._sizes_used = sizes
            for name in [name for name, state in self.nodes.items() if state.node is None]:
                self._refresh_node(name)
        for name in self.nodes if self.pods.daemons_changed else stale_nodes | self.pods.daemons_moved_on:
            if name in self.nodes:
                self._await_daemons(self.nodes[name])
        for cls in retired:
            self.topology.release(cls)
        self._stale_pods, self._stale_nodes = {}, {}
        self.pods.daemons_changed, self.pods.daemons_moved_on = False, {}

    def _note(self, kind: Kind[Object], key: str, obj: Any) -> None:
        if kind is kinds.POD:
            self._stale_pods[key] = obj
        elif kind is kinds.NODE:
            self._note_node(key, obj)
        elif kind is kinds.NODE_CLAIM:
            self._note_claim(key, obj)
        elif kind is kinds.NODE_POOL:
            self._note_pool(key, obj)
        elif kind is kinds.PDB:
            self._note_pdb(key, obj)
        elif kind in self._kept_as_they_are:
            _assign(self._kept_as_they_are[kind], key, obj)
        elif kind is kinds.PAUSE_CONFIG_MAP:
            self.pause_config_map = obj
        elif kind is kinds.CSI_NODE:
            _assign(self._csi_nodes, key, obj)
            self._stale_nodes[key] = None
        elif kind is kinds.DAEMON_SET:
            self.pods.set_daemon_set(key, obj)
        elif kind is kinds.NAMESPACE:
            self._sort_again(self.pods.set_namespace(key, obj.metadata.labels if obj else {}).values())
        else:
            self._sort_again(state.pod for claim in self._note_storage(kind, key, obj) for state in self._users(claim))

    def _note_pdb(self, key: str, pdb: PodDisruptionBudget | None) -> None:
        pdbs = self._pdbs.setdefault(key.partition("/")[0], {})
        if pdb is None or key not in pdbs or pdbs[key].spec.selector != pdb.spec.selector:
            self.pdb_selectors_revision += 1
        _assign(pdbs, key, pdb)

    def _note_storage(self, kind: Kind[Object], key: str, obj: Any) -> list[str]:
        """Returns the keys of the volume claims that the change bears on."""
        volumes = self.pods.volumes
        if kind is kinds.VOLUME_CLAIM:
            volumes.set_claim(key, obj)
            return [key]
        if kind is kinds.VOLUME:
            volumes.set_volume(key, obj)
            return [volumes.claim_of[key]] if key in volumes.claim_of else []
        if kind is kinds.STORAGE_CLASS:
            volumes.set_class(key, obj)
            return list(self.pods.by_claim)
        return []

    def _catch_up_with_classes(self) -> None:
        """Marks as stale the claims and nodes that a change in pre-made volumes bears on."""
        volumes = self.pods.volumes
        before = volumes.premade
        if changed := volumes.refresh_premade():
            claims = (key for key, claim in volumes.claims.items() if claim.class_name in changed)
            self._sort_again(state.pod for key in claims for state in self._users(key))
            for name, node in self._node_objects.items():
                if volumes_on(node, before) != volumes_on(node, volumes.premade):
                    self._stale_nodes[name] = None

    def _csi_node_of(self, name: str) -> CsiNode | None:
        """Returns the CSINode with the host's pre-made volumes as limits, then expected of its type's next node too."""
        csi_node, node = self._csi_nodes.get(name), self._node_objects.get(name)
        disks = volumes_on(node, self.pods.volumes.premade) if node else {}
        if more := [CsiNodeDriver(driver, AttachLimit(count)) for driver, count in disks.items() if count]:
            return CsiNode(spec=CsiNodeSpec((*((csi_node and csi_node.spec.drivers) or ()), *more)))
        return csi_node

    def _users(self, claim_key: str) -> Iterable[PodState]:
        return self.pods.by_claim.get(claim_key, {}).values()

    def _sort_again(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            self._stale_pods.setdefault(pod.key, pod)

    def _note_pool(self, name: str, pool: NodePool | None) -> None:
        if pool_settings(pool).initialize_timeout != pool_settings(self.pools.get(name)).initialize_timeout:
            self._stale_nodes |= dict.fromkeys(self.nodes)
        _assign(self.pools, name, pool)

    def _note_node(self, name: str, node: Node | None) -> None:
        old = self._node_objects.get(name)
        _assign(self._node_objects, name, node)
        self._stale_nodes[name] = None
        ids = (version.spec.provider_id if version else "" for version in (old, node))
        for provider_id in _reindex(self._node_by_id, name, *ids):
            if provider_id in self._claim_by_id:
                self._stale_nodes[awaited_name(self._claim_by_id[provider_id])] = None

    def _note_claim(self, name: str, claim: NodeClaim | None) -> None:
        old = self.claims.get(name)
        _assign(self.claims, name, claim)
        self._stale_nodes[awaited_name(name)] = None
        ids = (version.status.provider_id if version else "" for version in (old, claim))
        for provider_id in _reindex(self._claim_by_id, name, *ids):
            if provider_id in self._node_by_id:
                self._stale_nodes[self._node_by_id[provider_id]] = None

    def _refresh_node(self, name: str) -> None:
        state, node = self.nodes.get(name), self._node_objects.get(name)
        self._changing_with_age.pop(name, None)
        claim: NodeClaim | None
        if node is not None:
            claim = self.claims.get(self._claim_by_id.get(node.spec.provider_id, ""))
            shape = self._shape_of(node, claim)
        else:
            claim = self.claims.get(name.partition("/")[2])
            if claim is None or claim.status.provider_id in self._node_by_id:
                if state is not None:
                    self._stop_learning(state)
                    self.remove_node(state)
                return
            shape = shape_of_claim(claim, self.catalogues)
        shape = self.catalogues.with_attach_limits(shape, claim)
        if state is None:
            state = NodeState(name, shape)
            self.add_node(state)
            self.pods.add_bound_pods(state)
        else:
            self.reshape(state, shape)
        if claim is None:
            self._stop_learning(state)
        elif node is not None:
            allocatable = parse_resources(node.status.allocatable) if is_typical(claim) else {}
            type_name, memory = shape.labels.get(keys.INSTANCE_TYPE, ""), shape.capacity.get(MEMORY, 0)
            self.catalogues.seen_sizes[claim.class_ref].note(type_name, name, allocatable, memory)
        state.node, state.claim = node, claim

    def _shape_of(self, node: Node, claim: NodeClaim | None) -> NodeShape:
        seen = shape_of_node(node, self._csi_node_of(node.name))
        deadline = startup_deadline(claim, self.pools.get(claim.pool_name)) if claim else None
        young = deadline is not None and self.now < deadline
        lacks = lacking(node) if self.pods.features_needed else {}
        disks = volumes_on(node, self.pods.volumes.premade)
        # What a young node lacks, the next would lack too. The pod keeps its place until it backs off.
        if (lacks or disks) and not young:
            seen = replace(seen, labels={**seen.labels, **lacks}, attach_limits={**seen.attach_limits, **disks})
        if claim is None:
            return seen
        if young and (lacks or disks or not node.initialized or undeclared_taints(seen.taints, claim.spec.all_taints)):
            self._changing_with_age[node.name] = None
        residents = self.pods.by_node.get(node.name, {}).values()
        used = young and bool(claim.status.last_pod_event_time or any(state.pod.is_workload for state in residents))
        return shape_of_joined(seen, node, claim, young, used)

    def _stop_learning(self, state: NodeState) -> None:
        if state.claim is not None:
            type_name = state.shape.labels.get(keys.INSTANCE_TYPE, "")
            self.catalogues.seen_sizes[state.claim.class_ref].forget(type_name, state.name)

    def _await_daemons(self, node: NodeState) -> None:
        """Holds room for the DaemonSet pods that the node should have and has not."""
        if not self.pods.daemons and not node.awaited_daemons:
            return
        present = {daemon_set_key(state.pod) for state in node.pods.values()}
        absent = (daemon for key, daemon in self.pods.daemons.items() if key not in present and not node.shape.leaving)
        before, node.awaited_daemons = node.awaited_daemons, [d.cls for d in absent if d.runs_on(node.shape)]
        if before != node.awaited_daemons:
            for cls, count in (*((cls, -1) for cls in before), *((cls, 1) for cls in node.awaited_daemons)):
                self.place(cls, node, count)


def _assign(objects: dict[str, Any], key: str, obj: Object | None) -> None:
    if obj is None:
        objects.pop(key, None)
    else:
        objects[key] = obj


def _reindex(by_id: dict[str, str], name: str, old_id: str, new_id: str) -> Iterator[str]:
    """Files the name under its new provider ID, and yields the IDs concerned."""
    if old_id and by_id.get(old_id) == name:
        del by_id[old_id]
    if new_id:
        by_id[new_id] = name
    yield from filter(None, (old_id, new_id))
