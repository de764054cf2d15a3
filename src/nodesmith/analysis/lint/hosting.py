"""Workloads that no pool can host, and overlays and buffers that do nothing, by the planners' own verdicts."""

from collections.abc import Iterator, Sequence

from nodesmith.analysis.explain.overlays import pools_under
from nodesmith.analysis.lint.pools import missing_label
from nodesmith.analysis.lint.workloads import ManifestIndex
from nodesmith.api import kinds
from nodesmith.api.buffer import CapacityBuffer
from nodesmith.api.overlay import NodeOverlay
from nodesmith.api.reasons import Reason
from nodesmith.api.unstructured import mapping_at
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.offerings import OfferingTable
from nodesmith.cluster.state import PodState
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.catalogue import missing_labels
from nodesmith.inputs.findings import Finding, Path, Problem
from nodesmith.inputs.items import pod_spec_path
from nodesmith.inputs.model import LoadedCluster
from nodesmith.planning.launch.options import LaunchOptions, pool_refusals
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.placement.pending import pending_groups
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import LaunchablePools
from nodesmith.planning.provisioning.pending_pods import ProvisioningPlan, plan_buffers

REASONS_SHOWN = 4
# By the code of a reason: the fields of the pod's spec that may be behind it, and the fix.
_FIXES = {
    "NodeAffinity": (("nodeSelector", "affinity"), "select labels that a pool offers, or add them to a pool"),
    "UntoleratedTaint": (("tolerations",), "tolerate the taint, or add a pool without it"),
    "InsufficientResources": (("containers",), "request less, or let a pool launch types that have enough"),
}
_OTHERWISE = (("topologySpreadConstraints", "affinity"), "relax the pod's constraints, or widen a pool")

Refusal = tuple[PodState, Sequence[Reason]]


def hosting_findings(
    cluster: Cluster, pools: LaunchablePools, plan: ProvisioningPlan, manifests: ManifestIndex
) -> Iterator[Finding]:
    waiting = {state.pod.key: state for state in cluster.unbound}
    refusals: list[Refusal] = [
        (waiting[refused.pod.key], refused.reasons) for refused in plan.unschedulable if refused.pod.key in waiting
    ]
    by_owner: dict[object, list[Refusal]] = {}
    for state, reasons in (*refusals, *_irreplaceable(cluster, pools)):
        pod, owner = state.pod, manifests.owner_of(state.pod)
        by_owner.setdefault(id(owner) if owner else pod.controller or pod.key, []).append((state, reasons))
    for refused in by_owner.values():
        pod = refused[0][0].pod
        if owner := manifests.owner_of(pod):
            yield _unhosted(refused, _whom(owner, len(refused)), owner).found_in(owner)
        elif pool := manifests.get(kinds.NODE_POOL.name, pools.open[0].name):  # a large dump's pods have no lines
            others = f" and {len(refused) - 1} like it" if len(refused) > 1 else ""
            yield _unhosted(refused, f"pod {pod.key}{others}").found_in(pool)


def _irreplaceable(cluster: Cluster, pools: LaunchablePools) -> Iterator[Refusal]:
    """Yields the pods that run on a pool's node, although no pool could launch one for them now."""
    running = (state for node in cluster.nodes.values() if node.claim for state in node.workloads)
    groups = pending_groups(running)
    options = LaunchOptions(cluster, pools.open, groups)
    for group in groups:
        need = options.need(group.cls)
        if not any(offerings.holding(need).any() for offerings in options.suitable(group.cls, group.constraints)):
            reasons = [*(why for pool in options.pools for why in pool_refusals(options, pool, group)), *pools.closed]
            yield from ((state, reasons) for state in group.pods)


def label_findings(
    cluster: Cluster, table: OfferingTable, missing_labels: Sequence[str], manifests: ManifestIndex
) -> Iterator[Finding]:
    """Reports workloads that select a label that the catalogue lacks, which the model takes any pool to offer."""
    one_of_each = {(state.cls, state.pod.controller): state for state in cluster.unbound}
    for state in one_of_each.values():
        asked = {r.key for node_filter in state.cls.needs.required.filters for term in node_filter.terms for r in term}
        if asked.intersection(missing_labels) and (owner := manifests.owner_of(state.pod)):
            path = _field(owner, _FIXES["NodeAffinity"][0])
            yield from (missing_label(path, key, table).found_in(owner) for key in missing_labels if key in asked)


def _whom(owner: Manifest, refused: int) -> str:
    replicas = mapping_at(owner.body, ("spec",)).get("replicas")
    if isinstance(replicas, int) and refused < replicas:
        return f"{refused} of its {replicas} pods"
    return "it" if owner.kind == kinds.POD.name else "its pods"


def _unhosted(refused: Sequence[Refusal], whom: str, owner: Manifest | None = None) -> Problem:
    state, given = refused[0]
    reasons = sorted(given, key=lambda why: why.code == "UntoleratedTaint")  # such a pool is seldom the one meant
    said = [why.message for why in reasons[:REASONS_SHOWN]]
    said += [f"and {len(reasons) - REASONS_SHOWN} more"] if len(reasons) > REASONS_SHOWN else []
    where = " on a new node" if state.pod.spec.node_name else ""
    fields, fix = _FIXES.get(reasons[0].code, _OTHERWISE)
    problem = f"no pool can host {whom}{where}: {'; '.join(said)}"
    return Problem("NoPoolCanHost", _field(owner, fields) if owner else (), problem, reasons[0].fix or fix)


def _field(owner: Manifest, candidates: Sequence[str]) -> Path:
    spec = pod_spec_path(owner.body) or ("spec",)
    return next(((*spec, name) for name in candidates if name in mapping_at(owner.body, spec)), spec)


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
                fault = _unhosted([(cluster.pods.placeholders[key], refusals[key])], "all of its pods")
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
            fix = "limit a resource that they request"
            yield Problem("BufferSizeIgnored", ("spec", "limits", resource), problem, fix)
    if spec.replicas is None and not spec.limits and (spec.percentage is None or not spec.scalable_ref):
        yield Problem("BufferSizeIgnored", ("spec",), "nothing gives it a size, so it keeps no room", "set replicas")


def _reference(buffer: CapacityBuffer) -> str:
    return "scalableRef" if buffer.spec.scalable_ref else "podTemplateRef"
