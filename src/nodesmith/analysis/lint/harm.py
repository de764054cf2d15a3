"""Workloads that the loss of one node would harm: Jobs that would fail, and services that would be down."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from nodesmith.analysis.lint.workloads import ManifestIndex, is_idle
from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.unstructured import mapping_at
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.findings import Finding, Problem
from nodesmith.inputs.items import pod_spec_path
from nodesmith.inputs.model import LoadedCluster
from nodesmith.planning.provisioning.pending_pods import ProvisioningPlan
from nodesmith.planning.rules.eviction import do_not_disrupt
from nodesmith.planning.rules.lost_work import job_key, runs_to_completion, unaffordable

_CODE = "ServiceOnOneNode"
_SPREAD = f"add a topologySpreadConstraint on {keys.HOSTNAME} or {keys.ZONE}"


def harm_findings(source: LoadedCluster, plan: ProvisioningPlan, manifests: ManifestIndex) -> Iterator[Finding]:
    """A pod that waits is taken to be where the plan puts it."""
    pods = [
        pod for pod in source.objects.each(kinds.POD) if pod.is_workload and not (pod.deleting or pod.detached_from)
    ]
    hosts = {pod.key: pod.spec.node_name or pod.key for pod in pods}
    hosts |= {state.pod.key: node.name for node, states in plan.held.items() for state in states}
    hosts |= {state.pod.key: f"new {n}" for n, launch in enumerate(plan.launches) for state in launch.pods}
    yield from _job_findings(source, pods, hosts, manifests)
    yield from _service_findings(pods, hosts, manifests)


def _job_findings(
    source: LoadedCluster, pods: Iterable[Pod], hosts: Mapping[str, str], manifests: ManifestIndex
) -> Iterator[Finding]:
    exposed = [pod for pod in pods if job_key(pod) and not do_not_disrupt(pod, source.now)]
    together = Counter((job_key(pod), hosts[pod.key]) for pod in exposed)
    told = set()
    for pod in exposed:
        job, owner = source.get(kinds.JOB, job_key(pod)), manifests.owner_of(pod)
        if job is None or owner is None or (family := job.controller or job.key) in told:
            continue
        # Neither of these makes the eviction itself fail the Job.
        spec, status = replace(job.spec, active_deadline_seconds=None), replace(job.status, succeeded=0)
        if why := unaffordable(replace(job, spec=spec, status=status), pod, together[job.key, hosts[pod.key]]):
            told.add(family)
            fix = (
                "add a podFailurePolicy whose first rule ignores the condition DisruptionTarget, or allow more retries"
            )
            path = (pod_spec_path(owner.body) or ("spec",))[:-2] or ("spec",)
            yield Problem("DrainFailsJob", path, f"a drain would fail the Job, {why}", fix).found_in(owner)


def _service_findings(pods: Iterable[Pod], hosts: Mapping[str, str], manifests: ManifestIndex) -> Iterator[Finding]:
    services = list(manifests.services())
    namespaces = {service.namespace or "default" for service in services}
    by_label: dict[tuple[str, str, object], list[Pod]] = {}
    sizes: Counter[str] = Counter()
    for pod in pods:
        if pod.metadata.namespace in namespaces and not runs_to_completion(pod):
            sizes[workload_of(pod)] += 1
            for label in pod.metadata.labels.items():
                by_label.setdefault((pod.metadata.namespace, *label), []).append(pod)
    told = set()
    for service in services:
        selector = {key: str(value) for key, value in mapping_at(service.body, ("spec", "selector")).items()}
        lists = (by_label.get((service.namespace or "default", *label), []) for label in selector.items())
        nearby = min(lists, key=len, default=[])
        backends = [pod for pod in nearby if selector.items() <= pod.metadata.labels.items()]
        if len({hosts[pod.key] for pod in backends}) != 1 or (workload := workload_of(backends[0])) in told:
            continue
        owner = manifests.owner_of(backends[0]) or service
        # A Service for one member of a StatefulSet is not meant to outlive it.
        if len(backends) >= sizes[workload] and (problem := _on_one_node(service, backends, owner)):
            told.add(workload)
            yield problem.found_in(owner)


def _on_one_node(service: Manifest, backends: Sequence[Pod], owner: Manifest) -> Problem | None:
    spec, harm = backends[0].spec, "whose loss takes it down"
    if len(backends) == 1:
        path = ("spec", "replicas") if "replicas" in mapping_at(owner.body, ("spec",)) else ("spec",)
        problem = f"Service {service.name} has one pod, and so one node, {harm}"
        return None if is_idle(owner) else Problem(_CODE, path, problem, f"run two replicas or more, and {_SPREAD}")
    where, pods = pod_spec_path(owner.body) or ("spec",), f"all {len(backends)} pods of Service {service.name}"
    asks_for_distance = spec.topology_spread_constraints or spec.affinity.pod_anti_affinity.preferred
    if all(pod.spec.node_name for pod in backends):
        fix = "require them to be apart, and restart them" if asks_for_distance else _SPREAD
        return Problem(_CODE, where, f"{pods} are on node {spec.node_name}, {harm}", fix)
    # The plan that lint makes leaves preferences out.
    return None if asks_for_distance else Problem(_CODE, where, f"{pods} would share a node, {harm}", _SPREAD)
