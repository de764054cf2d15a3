"""Workloads that no pool can host, by the planners' own verdicts."""

from collections.abc import Iterator, Sequence

from nodesmith.analysis.lint.findings import Finding, Path, Problem
from nodesmith.analysis.lint.offerings import missing_label
from nodesmith.analysis.lint.unknown_fields import mapping_at, pod_spec_path
from nodesmith.analysis.lint.workloads import ManifestIndex
from nodesmith.api import kinds
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.offerings import OfferingTable
from nodesmith.cluster.state import PodState
from nodesmith.files.manifests import Manifest
from nodesmith.planning.launch.diagnosis import pool_refusals
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.placement.pending import pending_groups
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import LaunchablePools
from nodesmith.planning.provisioning.pending_pods import plan_provisioning

REASONS_SHOWN = 4
# By the code of a reason: the fields of the pod's spec that may be behind it, and the fix.
_FIXES = {
    "NodeAffinity": (("nodeSelector", "affinity"), "select labels that a pool offers, or add them to a pool"),
    "UntoleratedTaint": (("tolerations",), "tolerate the taint, or add a pool without it"),
    "InsufficientResources": (("containers",), "request less, or let a pool launch types that have enough"),
}
_OTHERWISE = (("topologySpreadConstraints", "affinity"), "relax the pod's constraints, or widen a pool")

Refusal = tuple[PodState, Sequence[Reason]]


def hosting_findings(cluster: Cluster, pools: LaunchablePools, manifests: ManifestIndex) -> Iterator[Finding]:
    waiting = {state.pod.key: state for state in cluster.unbound}
    refusals: list[Refusal] = [
        (waiting[refused.pod.key], refused.reasons)
        for refused in plan_provisioning(cluster, Policy(respect_preferences=False), ObservedState()).unschedulable
        if refused.pod.key in waiting
    ]
    by_owner: dict[object, list[Refusal]] = {}
    for state, reasons in (*refusals, *_irreplaceable(cluster, pools)):
        pod, owner = state.pod, manifests.owner_of(state.pod)
        by_owner.setdefault(id(owner) if owner else pod.controller or pod.key, []).append((state, reasons))
    for refused in by_owner.values():
        pod = refused[0][0].pod
        if owner := manifests.owner_of(pod):
            yield unhosted(refused, _whom(owner, len(refused)), owner).found_in(owner)
        elif pool := manifests.get(kinds.NODE_POOL.name, pools.open[0].name):  # a large dump's pods have no lines
            others = f" and {len(refused) - 1} like it" if len(refused) > 1 else ""
            yield unhosted(refused, f"pod {pod.key}{others}").found_in(pool)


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


def unhosted(refused: Sequence[Refusal], whom: str, owner: Manifest | None = None) -> Problem:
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
