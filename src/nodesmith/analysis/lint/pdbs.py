"""PodDisruptionBudgets that would hold a node for ever."""

from collections import Counter
from collections.abc import Iterable, Iterator

from nodesmith.analysis.lint.findings import Finding, Problem
from nodesmith.analysis.lint.workloads import ManifestIndex, is_idle
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import PdbSpec, PodDisruptionBudget
from nodesmith.api.unstructured import share_of
from nodesmith.files.manifests import Manifest
from nodesmith.planning.rules.eviction import covering, opts_for_operator

_HOLDS = "so it never allows an eviction, and holds its pods' nodes"
_ALLOW_ONE = "set maxUnavailable: 1"


def pdb_findings(
    pdbs: Iterable[PodDisruptionBudget], pods: Iterable[Pod], manifests: ManifestIndex
) -> Iterator[Finding]:
    by_namespace: dict[str, list[PodDisruptionBudget]] = {}
    for pdb in pdbs:
        by_namespace.setdefault(pdb.metadata.namespace, []).append(pdb)
    covered: Counter[str] = Counter()
    by_design = {pdb.key for some in by_namespace.values() for pdb in some if opts_for_operator(pdb)}
    overlaps: dict[tuple[str, ...], tuple[PodDisruptionBudget, Pod]] = {}
    for pod, count in _alike(pod for pod in pods if pod.metadata.namespace in by_namespace):
        found, owner = covering(pod, by_namespace[pod.metadata.namespace]), manifests.owner_of(pod)
        by_design.update(pdb.key for pdb in found if opts_for_operator(pod))
        for pdb in found:
            covered[pdb.key] += max(0 if is_idle(owner) else count, manifests.least_replicas(owner)) if owner else count
        if len(found) > 1:
            overlaps.setdefault(tuple(pdb.key for pdb in found), (found[-1], pod))
    suspects = (pdb for some in by_namespace.values() for pdb in some if pdb.key not in by_design)
    faults = [(pdb, _never_allows(pdb.spec, covered[pdb.key])) for pdb in suspects]
    faults += [(pdb, _overlap(names, pod, manifests.owner_of(pod))) for names, (pdb, pod) in overlaps.items()]
    for pdb, fault in faults:
        if fault and (manifest := manifests.get("PodDisruptionBudget", pdb.name, pdb.metadata.namespace)):
            yield fault.found_in(manifest)


def _alike(pods: Iterable[Pod]) -> Iterable[tuple[Pod, int]]:
    """Returns one of each set of pods that have the same owner and labels, and their number."""
    groups: dict[object, tuple[Pod, int]] = {}
    for pod in pods:
        if pod.is_workload and not pod.deleting:
            key = pod.metadata.namespace, pod.controller or pod.name, tuple(pod.metadata.labels.items())
            first, count = groups.get(key, (pod, 0))
            groups[key] = first, count + 1
    return groups.values()


def _never_allows(spec: PdbSpec, pods: int) -> Problem | None:
    least, most = spec.min_available, spec.max_unavailable
    if spec.selector is None:
        return None
    if most is not None:
        closed = share_of(most, 1, round_up=True) == 0
        return (
            Problem("PdbNeverAllows", ("spec", "maxUnavailable"), f"it is {most}, {_HOLDS}", _ALLOW_ONE)
            if closed
            else None
        )
    if least is None:
        return Problem("PdbNeverAllows", ("spec",), f"it has no minAvailable or maxUnavailable, {_HOLDS}", _ALLOW_ONE)
    path, fix = ("spec", "minAvailable"), f"{_ALLOW_ONE} in its place"
    if least == "100%":
        return Problem("PdbNeverAllows", path, f"it is 100%, {_HOLDS}", fix)
    if 0 < pods <= (wanted := share_of(least, pods, round_up=True)):
        problem = f"it wants {wanted} of {pods} {'pod' if pods == 1 else 'pods'} available, {_HOLDS}"
        return Problem("PdbNeverAllows", path, problem, f"{fix}, or add replicas")
    return None


def _overlap(names: tuple[str, ...], pod: Pod, owner: Manifest | None) -> Problem:
    whose = f"the pods of {owner.kind} {owner.name}" if owner and owner.kind != "Pod" else f"pod {pod.key}"
    problem = f"it overlaps with {', '.join(names[:-1])} on {whose}, and the Eviction API refuses a pod under several"
    return Problem("SeveralPdbs", ("spec", "selector"), problem, "make the selectors disjoint, or keep only one budget")
