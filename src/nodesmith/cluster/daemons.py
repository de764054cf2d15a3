"""The DaemonSet pods that a node will get."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from nodesmith.api.core.pods import PodSpec
from nodesmith.api.core.taints import NO_EXECUTE, NO_SCHEDULE, PREFER_NO_SCHEDULE, Taint, Toleration, tolerated
from nodesmith.api.core.workloads import DaemonSet
from nodesmith.api.meta import ObjectMeta
from nodesmith.cluster.state import NodeShape, PodClass

_CONDITIONS = {"not-ready": NO_EXECUTE, "unreachable": NO_EXECUTE} | dict.fromkeys(
    ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"), NO_SCHEDULE
)


@dataclass(frozen=True, eq=False)
class Daemon:
    key: str
    cls: PodClass

    def tolerates(self, taints: Iterable[Taint]) -> bool:
        return all(t.effect == PREFER_NO_SCHEDULE or tolerated(t, self.cls.needs.tolerations) for t in taints)

    def runs_on(self, shape: NodeShape) -> bool:
        return self.tolerates(shape.taints) and all(f.passes(shape.labels) for f in self.cls.needs.required.filters)


def daemon_pod(daemon_set: DaemonSet) -> tuple[ObjectMeta, PodSpec]:
    """The template, with the tolerations that the DaemonSet controller adds."""
    template = daemon_set.spec.template
    conditions = _CONDITIONS | ({"network-unavailable": NO_SCHEDULE} if template.spec.host_network else {})
    added = (Toleration(f"node.kubernetes.io/{name}", "Exists", effect=effect) for name, effect in conditions.items())
    meta = replace(template.metadata, namespace=daemon_set.metadata.namespace)
    return meta, replace(template.spec, tolerations=(*template.spec.tolerations, *added))
