"""The volumes of StorageClasses without a provisioner, and an agent that publishes each new node's disks as such."""

from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.storage import NO_PROVISIONER, PROVISIONED_BY, PersistentVolume, PersistentVolumeClaim
from nodesmith.cluster.premade import PremadeVolumes
from nodesmith.cluster.volumes import place_of
from nodesmith.sim.apiserver.documents import owner_reference
from nodesmith.sim.cluster.agenda import Chores
from nodesmith.sim.cluster.world import World
from nodesmith.sim.observer import SYSTEM

_AGENT = "simulated.nodesmith.dev"


class Disks:
    def __init__(self, world: World) -> None:
        self._server, self._began = world.server, world.server.clock.now()
        self._nodes = Chores(world.agenda, "node", self._publish)
        world.server.subscribe(kinds.NODE, lambda old, new: self._nodes.add(new.name) if new and not old else None)

    def take(self, claim: PersistentVolumeClaim, node: Node) -> str | None:
        """Reserves for the claim a free volume that the node can reach, and returns its name."""
        self._publish(node.name)
        for volume in self._stock(claim.class_name or "").free_for(claim):
            if all(node_filter.passes(node.metadata.labels) for node_filter in place_of(volume)):
                self._mark(volume.name, claim)
                return volume.name
        return None

    def release(self, claim: PersistentVolumeClaim) -> None:
        """The agent wipes the disk of a deleted claim, and offers it again."""
        name = claim.class_name or ""
        volume = self._server.get(kinds.VOLUME, claim.spec.volume_name) if name in self._classes() else None
        if volume and self._stock(name).come_with_nodes:
            self._mark(volume.name, None)

    def _mark(self, name: str, claim: PersistentVolumeClaim | None) -> None:
        ref = {"namespace": claim.metadata.namespace, "name": claim.name} if claim else None
        self._server.patch(kinds.VOLUME, name, {"spec": {"claimRef": ref}}, SYSTEM)
        phase = "Bound" if claim else "Available"
        self._server.patch(kinds.VOLUME, name, {"status": {"phase": phase}}, SYSTEM, status=True)

    def _classes(self) -> list[str]:
        return [c.name for c in self._server.all(kinds.STORAGE_CLASS).values() if c.provisioner == NO_PROVISIONER]

    def _volumes(self, name: str) -> list[PersistentVolume]:
        return [v for v in self._server.all(kinds.VOLUME).values() if v.spec.storage_class_name == name]

    def _stock(self, name: str) -> PremadeVolumes:
        return PremadeVolumes(name, self._volumes(name))

    def _publish(self, node_name: str) -> None:
        """As many disks as the best-equipped node has, or one. The input's own volumes settle what its nodes have."""
        if (node := self._server.get(kinds.NODE, node_name)) is None:
            return
        host, is_new = node.metadata.labels.get(keys.HOSTNAME, ""), node.age_order[0] > self._began.timestamp()
        for name in self._classes():
            stock = self._stock(name)
            given = any(v.metadata.annotations.get(PROVISIONED_BY) != _AGENT for v in self._volumes(name))
            if not stock.come_with_nodes or host in stock.by_host or (given and not is_new):
                continue
            term = {"matchExpressions": [{"key": keys.HOSTNAME, "operator": "In", "values": [host]}]}
            spec = {"storageClassName": name, "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
            meta = {"annotations": {PROVISIONED_BY: _AGENT}, "ownerReferences": [owner_reference(kinds.NODE, node)]}
            for _ in range(max(stock.by_host.values(), default=1)):
                self._server.create(kinds.VOLUME, {"metadata": meta | {"generateName": "disk-"}, "spec": spec}, SYSTEM)
