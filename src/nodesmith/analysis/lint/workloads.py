"""Which manifest answers for which pods, and the mistakes in what protects them: annotations and PDBs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from msgspec.structs import replace as edited

from nodesmith.analysis.lint.successor_first import OptInCheck
from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import Pod, deployment_of
from nodesmith.api.core.selectors import label_integer
from nodesmith.api.core.workloads import PdbSpec, PodDisruptionBudget
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import mapping_at, merged, share_of
from nodesmith.cluster.model import Change, Cluster
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.findings import Finding, Problem, field_name
from nodesmith.inputs.items import pod_spec_path
from nodesmith.inputs.stand_ins import StandIn
from nodesmith.planning.rules.eviction import covering, opts_for_operator, protection_period

_OWN = ("metadata", "annotations")
_OLD_PROTECTION = "karpenter.sh/do-not-evict"
_HOLDS = "so it never allows an eviction, and holds its pods' nodes"
_ALLOW_ONE = "set maxUnavailable: 1"


def with_pods(manifest: Manifest) -> list[Manifest]:
    """Gives an idle workload a pod, and a CronJob a Job, so that the planners can be asked about them."""
    body, spec = manifest.body, mapping_at(manifest.body, ("spec",))
    if manifest.kind == kinds.SCALED_OBJECT.name and isinstance(triggers := spec.get("triggers"), list):
        # With a trigger that cannot be worked out, it leaves its workload a pod at any hour.
        return [replace(manifest, body=merged(body, {"spec": {"triggers": [*triggers, {"type": "external"}]}}))]
    if not is_idle(manifest):
        return [manifest]
    if manifest.kind == kinds.CRON_JOB.name:
        job = body | {"kind": kinds.JOB.name, "spec": mapping_at(spec, ("jobTemplate", "spec"))}
        return [manifest, StandIn.of(manifest, job, ("spec", "jobTemplate", "spec", "template"))]
    return [replace(manifest, body=body | {"spec": spec | {"replicas": 1}})]


def is_dumped(manifest: Manifest) -> bool:
    return bool(mapping_at(manifest.body, ("metadata",)).get("uid"))


def is_idle(manifest: Manifest) -> bool:
    """Returns whether it is a workload, written by hand, that wants no pod until it is scaled up or its time comes."""
    if pod_spec_path(manifest.body) is None or is_dumped(manifest):
        return False
    return manifest.kind == "CronJob" or mapping_at(manifest.body, ("spec",)).get("replicas") == 0


def open_static_pools(cluster: Cluster) -> None:
    """Makes them launch for pods, so that the planners say which pods their nodes could host."""
    static = (pool for pool in cluster.pools.values() if pool.spec.replicas is not None)
    opened = (edited(pool, spec=edited(pool.spec, replicas=None, limits={})) for pool in static)
    cluster.catch_up([Change(kinds.NODE_POOL, pool.name, pool) for pool in opened], cluster.now)


class ManifestIndex:
    """The manifests in force, by kind, namespace and name."""

    def __init__(self, manifests: Iterable[Manifest]) -> None:
        self._manifests = {(m.kind, m.namespace or "default", m.name): m for m in manifests}

    def get(self, kind: str, name: str, namespace: str = "") -> Manifest | None:
        return self._manifests.get((kind, namespace or "default", name))

    def services(self) -> Iterator[Manifest]:
        return (m for m in self._manifests.values() if (m.body["apiVersion"], m.kind) == ("v1", kinds.SERVICE.name))

    def owner_of(self, pod: Pod) -> Manifest | None:
        """Returns the Deployment of its ReplicaSet, or else whichever of its controller and itself the input has."""
        namespace, owner = pod.metadata.namespace, pod.controller or pod.detached_from
        candidates = [(owner.kind, owner.name)] if owner else []
        if owner and owner.kind == "Job":
            candidates.append(("CronJob", owner.name))
        if owner and deployment_of(pod).startswith("deployment/"):  # that key cuts a long name short
            candidates.insert(0, ("Deployment", owner.name.rpartition("-")[0]))
        found = (self.get(kind, name, namespace) for kind, name in (*candidates, ("Pod", pod.name)))
        return next(filter(None, found), None)


def protection_problems(body: Json) -> Iterator[Problem]:
    """Reports a pod that is believed to be protected, and is not."""
    if (spec := pod_spec_path(body)) is None:
        return
    key, home = keys.DO_NOT_DISRUPT, (*spec[:-1], *_OWN)
    text = mapping_at(body, home).get(key)
    if text is None:
        if _OLD_PROTECTION in mapping_at(body, home):
            problem = "it is an older Karpenter's, and protects nothing"
            yield Problem("BadAnnotation", (*home, _OLD_PROTECTION), problem, f"rename it to {key}")
        for path in (_OWN, (*home[:-1], "labels")):
            if key in mapping_at(body, path):
                fix = f"move it to {field_name(home)}"
                yield Problem("MisplacedAnnotation", (*path, key), "it protects no pod here", fix)
    elif isinstance(text, str) and text not in ("true", "false") and protection_period(text) is None:
        fix = 'write "true", or a duration such as 30m'
        yield Problem("BadAnnotation", (*home, key), f"{text!r} protects nothing", fix)


def disruption_cost_problems(body: Json) -> Iterator[Problem]:
    """Reports a pod's stated cost of eviction that is no 32-bit integer."""
    if (spec := pod_spec_path(body)) is None:
        return
    key, home = keys.DISRUPTION_COST, (*spec[:-1], *_OWN)
    text = mapping_at(body, home).get(key)
    if isinstance(text, str) and ((cost := label_integer(text)) is None or not -(2**31) <= cost < 2**31):
        fix = f"write a whole number from {-(2**31)} to {2**31 - 1}"
        yield Problem("BadAnnotation", (*home, key), f"{text!r} is no 32-bit integer", fix)


def pdb_findings(
    pdbs: Iterable[PodDisruptionBudget], pods: Iterable[Pod], manifests: ManifestIndex, opt_ins: OptInCheck
) -> Iterator[Finding]:
    by_namespace: dict[str, list[PodDisruptionBudget]] = {}
    for pdb in pdbs:
        by_namespace.setdefault(pdb.metadata.namespace, []).append(pdb)
    covered: Counter[str] = Counter()
    by_design = {pdb.key for some in by_namespace.values() for pdb in some if opts_for_operator(pdb)}
    overlaps: dict[tuple[str, ...], tuple[PodDisruptionBudget, Pod]] = {}
    samples: defaultdict[str, list[Pod]] = defaultdict(list)
    concerned = (
        p for p in pods if p.metadata.namespace in by_namespace or keys.SUCCESSOR_FIRST in p.metadata.annotations
    )
    for pod, count in _alike(concerned):
        found, owner = covering(pod, by_namespace.get(pod.metadata.namespace, ())), manifests.owner_of(pod)
        if owner:
            yield from (fault.found_in(owner) for fault in opt_ins.without_effect(pod, [pod], owner.body))
        by_design.update(pdb.key for pdb in found if opts_for_operator(pod))
        for pdb in found:
            samples[pdb.key].append(pod)
            covered[pdb.key] += 0 if owner and is_idle(owner) and count == 1 else count
        if len(found) > 1:
            overlaps.setdefault(tuple(pdb.key for pdb in found), (found[-1], pod))
    suspects = (pdb for some in by_namespace.values() for pdb in some if pdb.key not in by_design)
    closed = ((pdb, fault) for pdb in suspects if (fault := _never_allows(pdb.spec, covered[pdb.key])))
    faults = [(pdb, opt_ins.reviewed(fault, pdb, samples[pdb.key], covered[pdb.key])) for pdb, fault in closed]
    for pdb in (pdb for some in by_namespace.values() for pdb in some):
        faults += ((pdb, fault) for fault in opt_ins.without_effect(pdb, samples[pdb.key], {}))
    faults += [(pdb, _overlap(names, pod, manifests.owner_of(pod))) for names, (pdb, pod) in overlaps.items()]
    for pdb, fault in faults:
        if fault and (manifest := manifests.get("PodDisruptionBudget", pdb.name, pdb.metadata.namespace)):
            yield fault.found_in(manifest)


def _alike(pods: Iterable[Pod]) -> Iterable[tuple[Pod, int]]:
    """Returns one of each set of pods that have the same owner and labels, and their number."""
    groups: dict[object, tuple[Pod, int]] = {}
    for pod in pods:
        if pod.is_workload and not (pod.deleting or pod.detached_from):
            key = pod.metadata.namespace, pod.controller or pod.name, tuple(pod.metadata.labels.items())
            first, count = groups.get(key, (pod, 0))
            groups[key] = first, count + 1
    return groups.values()


def _never_allows(spec: PdbSpec, pods: int) -> Problem | None:
    least, most = spec.min_available, spec.max_unavailable
    if spec.selector is None:
        return None
    if most is not None:
        if share_of(most, 1, round_up=True):
            return None
        return Problem("PdbNeverAllows", ("spec", "maxUnavailable"), f"it is {most}, {_HOLDS}", _ALLOW_ONE)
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
