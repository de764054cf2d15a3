"""The volumes of StorageClasses without a provisioner. A claim of such a class can only take one that exists."""

from collections.abc import Iterator, Mapping

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.quantity import readable_resources
from nodesmith.api.core.storage import PROVISIONED_BY, PersistentVolume, PersistentVolumeClaim


class PremadeVolumes:
    """Those of one class."""

    def __init__(self, class_name: str, volumes: list[PersistentVolume]) -> None:
        self._volumes = volumes
        self.driver = f"StorageClass {class_name}"
        """A host's volumes are counted like the attachments of a driver of this name."""
        self.per_host = all(map(_host_of, volumes))
        self.by_host: dict[str, int] = {}
        for volume in volumes if self.per_host else ():
            if not volume.deleting and volume.status.phase not in ("Released", "Failed"):
                self.by_host[_host_of(volume)] = self.by_host.get(_host_of(volume), 0) + 1
        # An agent publishes each new node's disks. Before the first such node there is no sign of it.
        by_agent = not volumes or any(PROVISIONED_BY in volume.metadata.annotations for volume in volumes)
        self.come_with_nodes = self.per_host and by_agent

    def free_for(self, claim: PersistentVolumeClaim) -> Iterator[PersistentVolume]:
        wanted = readable_resources(claim.spec.resources.requests).get("storage", 0)
        for volume in self._volumes:
            if volume.deleting or volume.status.phase in ("Bound", "Released", "Failed"):
                continue
            if readable_resources(volume.spec.capacity).get("storage", wanted) < wanted:
                continue
            if ref := volume.spec.claim_ref:
                if f"{ref.namespace}/{ref.name}" == claim.key:
                    yield volume
            elif claim.spec.selector is None or claim.spec.selector.matches(volume.metadata.labels):
                yield volume


def volumes_on(node: Node, classes: Mapping[str, PremadeVolumes]) -> dict[str, int]:
    """As attach limits, how many volumes the node has of each class whose volumes are tied to hosts."""
    host = node.metadata.labels.get(keys.HOSTNAME, "")
    return {premade.driver: premade.by_host.get(host, 0) for premade in classes.values() if premade.per_host}


def _host_of(volume: PersistentVolume) -> str:
    required = volume.spec.node_affinity.required
    return required.only_value(keys.HOSTNAME) if required else ""
