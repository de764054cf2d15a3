"""What a snapshot keeps of the objects and records that say whether a successor can start first."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from nodesmith.analysis.snapshot.renaming import Anonymizer
from nodesmith.api import keys, kinds
from nodesmith.api.annotations import DETACHED, FAILED_SUCCESSORS
from nodesmith.api.core.pods import TEMPLATE_HASH, Pod, workload_of
from nodesmith.api.core.workloads import QuotaStatus, ResourceQuota
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import NodePool
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.inputs.detaching import part_read
from nodesmith.inputs.objects import ObjectsByKind
from nodesmith.planning.rules.successor_first import quota_use


def kept_for_detaching(objects: ObjectsByKind) -> Iterator[tuple[Kind[Object], Object]]:
    """Yields the parts that bear on some pod. Any other would only give away names."""
    samples = {workload_of(pod): pod for pod in objects.each(kinds.POD)} if objects.all(kinds.DEPLOYMENT) else {}
    nearby = grouped(samples.values(), lambda pod: pod.metadata.namespace)
    for kind in kinds.FOR_DETACHING:
        for part in filter(None, map(part_read, objects.all(kind))):
            if isinstance(part, ResourceQuota):
                yield from ((kind, quota) for quota in _for_pods(part, nearby.get(part.metadata.namespace, ())))
            elif kind is not kinds.DEPLOYMENT or f"deployment/{part.key}" in samples:
                yield kind, part


def _for_pods(quota: ResourceQuota, pods: Sequence[Pod]) -> Iterator[ResourceQuota]:
    status = quota.status
    if hard := {name: most for name, most in status.hard.items() if any(quota_use(pod, name) for pod in pods)}:
        yield replace(quota, status=QuotaStatus(hard, {name: status.used.get(name, 0) for name in hard}))


def renamed_detach_record(original: Object, anonymizer: Anonymizer) -> dict[str, str]:
    """Returns the annotation of a detached pod. One that cannot be read still marks the pod."""
    record = DETACHED.read(original)
    return DETACHED.entry(anonymizer.detach_record(record)) if record else {keys.DETACHED: ""}


def renamed_failures(original: NodePool, pods: Iterable[tuple[Pod, Pod]]) -> dict[str, str]:
    """Returns a pool's record of failed successors, but for templates with no pod left. `pods` are old and new."""
    if (record := FAILED_SUCCESSORS.read(original)) is None:
        return {}
    renamed = {}
    for was, pod in pods:
        failed = record.workloads.get(workload_of(was))
        if failed and failed.hash == was.metadata.labels.get(TEMPLATE_HASH, ""):
            renamed[workload_of(pod)] = replace(failed, hash=pod.metadata.labels.get(TEMPLATE_HASH, ""))
    return FAILED_SUCCESSORS.entry(replace(record, workloads=renamed))
