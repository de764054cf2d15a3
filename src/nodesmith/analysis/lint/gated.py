"""Overlays and buffers that cannot do what was meant, by the model's and the planners' own verdicts."""

from collections.abc import Iterator

from nodesmith.analysis.lint.findings import Finding, Problem
from nodesmith.analysis.lint.hosting import unhosted
from nodesmith.analysis.lint.offerings import missing_label
from nodesmith.analysis.lint.workloads import ManifestIndex
from nodesmith.analysis.overlays import pools_under
from nodesmith.api import kinds
from nodesmith.api.buffer import CapacityBuffer
from nodesmith.api.overlay import NodeOverlay
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import PodState
from nodesmith.inputs.catalogue import missing_labels
from nodesmith.inputs.model import LoadedCluster
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.buffers import plan_buffers


def overlay_findings(source: LoadedCluster, manifests: ManifestIndex) -> Iterator[Finding]:
    for name, overlay in source.cluster.overlays.objects.items():
        if manifest := manifests.get(kinds.NODE_OVERLAY.name, name):
            yield from (fault.found_in(manifest) for fault in _overlay_problems(source, overlay))


def buffer_findings(cluster: Cluster, manifests: ManifestIndex, *, hosting: bool) -> Iterator[Finding]:
    """Yields the mistakes in buffers. With `hosting`, there is a pool to ask whether their pods fit."""
    refusals = plan_buffers(cluster, Policy(respect_preferences=False), ObservedState()).refusals if hosting else {}
    for key, buffer in cluster.buffers.objects[kinds.CAPACITY_BUFFER].items():
        if manifest := manifests.get(kinds.CAPACITY_BUFFER.name, buffer.name, buffer.metadata.namespace):
            yield from (fault.found_in(manifest) for fault in _buffer_problems(cluster, buffer))
            if key in refusals:
                fault = unhosted([(cluster.pods.placeholders[key], refusals[key])], "all of its pods")
                yield Problem(fault.code, ("spec", _reference(buffer)), fault.problem, fault.fix).found_in(manifest)


def _overlay_problems(source: LoadedCluster, overlay: NodeOverlay) -> Iterator[Problem]:
    cluster = source.cluster
    if why := cluster.overlays.faults.get(overlay.name):
        if why.code == "Conflict":  # an invalid one is told by the checks of one object
            yield Problem("OverlayConflict", ("spec", "weight"), why.message, why.fix or "")
        return
    table = next(filter(None, (cluster.catalogues.table(pool.class_ref) for pool in cluster.pools.values())), None)
    if table is None:
        return
    requirements = overlay.spec.requirements
    if missing := missing_labels(source.catalogue, requirements, source.given.provider):
        asked = ((("spec", "requirements", i), r.key) for i, r in enumerate(requirements) if r.key in missing)
        yield from (missing_label(path, key, table) for path, key in asked)
    elif not pools_under(cluster, overlay.name):
        problem, fix = "they match nothing that the input's pools could launch", "relax them, or correct their spelling"
        yield Problem("OverlayMatchesNothing", ("spec", "requirements"), problem, fix)


def _buffer_problems(cluster: Cluster, buffer: CapacityBuffer) -> Iterator[Problem]:
    if (why := cluster.buffers.faults.get(buffer.key)) is None:
        yield from _ignored_sizes(buffer, cluster.pods.placeholders.get(buffer.key))
        return
    if why.code.endswith("NotFound"):
        fix = "correct the name, or add that object to the input, in the buffer's namespace"
        yield Problem("BufferReferenceMissing", ("spec", _reference(buffer), "name"), why.message, fix)
    else:
        yield Problem("BufferInvalid", ("spec",), why.message, "correct it")


def _ignored_sizes(buffer: CapacityBuffer, placeholder: PodState | None) -> Iterator[Problem]:
    spec = buffer.spec
    for resource in spec.limits:
        if placeholder and resource not in placeholder.cls.requests:
            problem = f"its pods request no {resource}, so this limit is ignored"
            yield Problem(
                "BufferSizeIgnored", ("spec", "limits", resource), problem, "limit a resource that they request"
            )
    if spec.replicas is None and not spec.limits and (spec.percentage is None or not spec.scalable_ref):
        yield Problem("BufferSizeIgnored", ("spec",), "nothing gives it a size, so it keeps no room", "set replicas")


def _reference(buffer: CapacityBuffer) -> str:
    return "scalableRef" if buffer.spec.scalable_ref else "podTemplateRef"
