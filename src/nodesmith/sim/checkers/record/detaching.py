"""What speaks against detaching a pod, read straight from the objects."""

from collections.abc import Iterator
from datetime import timedelta

from nodesmith.api import keys
from nodesmith.api.annotations import FAILED_SUCCESSORS
from nodesmith.api.core.network import NetworkPolicy, Service
from nodesmith.api.core.pods import TEMPLATE_HASH, Pod, workload_of
from nodesmith.api.core.selectors import LabelSelector
from nodesmith.api.core.taints import DISRUPTED_TAINT, tolerated
from nodesmith.api.core.workloads import PodDisruptionBudget, ResourceQuota
from nodesmith.api.meta import Object
from nodesmith.sim.checkers.record.cluster import LONG_AGO, STALE, ClusterHistory, TrackedClaim
from nodesmith.sim.checkers.record.workloads import rolls_out

DENIAL_LASTS = timedelta(minutes=5)  # the controller asks again every minute, and may fail to


def choice_on(obj: Object) -> str:
    return obj.metadata.annotations.get(keys.SUCCESSOR_FIRST, "").strip()


def hazard_of(record: ClusterHistory, pod: Pod, claim: TrackedClaim) -> str:
    """Returns why the pod must not be detached, or ""."""
    return next(_hazards(record, pod, claim), "")


def surely_detachable(record: ClusterHistory, pod: Pod, claim: TrackedClaim) -> bool:
    """Whether the controller can have had no reason to evict the pod plainly."""
    deployment, affinity = record.workloads.deployment_of(pod), pod.spec.affinity
    if deployment is None or not deployment.spec.selector.matches(pod.metadata.labels) or hazard_of(record, pod, claim):
        return False
    objects = (pod, *record.pdbs_over(pod), *record.recent_pools(claim.pool_name))
    failures = filter(None, map(FAILED_SUCCESSORS.read, record.pools.values()))
    neighbours = (obj for obj in record.surroundings.values() if obj.metadata.namespace == pod.metadata.namespace)
    return not (
        not deployment.spec.replicas
        or any(choice_on(obj) == "false" or keys.MOVED_BY_OPERATOR in obj.metadata.annotations for obj in objects)
        or any(workload_of(pod) in failed.workloads for failed in failures)
        or any(isinstance(obj, ResourceQuota) for obj in neighbours)
        or any(_names_hash(selector) for obj in record.surroundings.values() for selector in _selectors_of(obj))
        or any(key not in record.volume_claims for key in pod.claim_keys)
        or affinity.pod_affinity.required
        or was_denied(record, pod)
    )


def was_denied(record: ClusterHistory, pod: Pod) -> bool:
    """Whether admission has refused to patch the pod, or the controller has lately lacked a right."""
    return pod.key in record.denied_at or record.now - record.denied_at.get("", LONG_AGO) < DENIAL_LASTS


def _hazards(record: ClusterHistory, pod: Pod, claim: TrackedClaim) -> Iterator[str]:
    if (deployment := record.workloads.deployment_of(pod)) is None:
        yield "it has no Deployment"
        return
    spec, pools = deployment.spec, record.recent_pools(claim.pool_name)
    if spec.strategy.type == "Recreate" or spec.strategy.rolling_update.max_surge in (0, "0%"):
        yield "its Deployment allows no extra pod"
    if spec.paused or rolls_out(deployment):
        yield "its Deployment is paused or rolling out"
    if any(choice_on(obj) == "false" for obj in (pod, *record.pdbs_over(pod))):
        yield "that is turned off for it"
    if pools and all(choice_on(pool) == "false" for pool in pools):
        yield "that is turned off for its pool"
    if tolerated(DISRUPTED_TAINT, pod.spec.tolerations):
        yield "its successor may come to the same node"
    for key in (key for key in pod.claim_keys if key not in pod.ephemeral_claims):
        if (pvc := record.volume_claims.get(key)) and not any("Many" in mode for mode in pvc.spec.access_modes):
            yield f"only one node can mount {key}"
    if any(volume.aws_elastic_block_store for volume in pod.spec.volumes):
        yield "only one node can mount its EBS volume"
    yield from _of_selectors(record, pod)
    yield from _of_failures(record, pod)
    yield from _of_topology(pod)


def _of_selectors(record: ClusterHistory, pod: Pod) -> Iterator[str]:
    labels = pod.metadata.labels
    without = {key: value for key, value in labels.items() if key != TEMPLATE_HASH}
    for obj in (*record.surroundings.values(), *record.pdbs.values()):
        near = obj.metadata.namespace == pod.metadata.namespace
        if near and any(selector.matches(labels) != selector.matches(without) for selector in _selectors_of(obj)):
            yield f"{type(obj).__name__} {obj.key} selects it by its hash"


def _of_failures(record: ClusterHistory, pod: Pod) -> Iterator[str]:
    for failures in filter(None, map(FAILED_SUCCESSORS.read, record.pools.values())):
        failed = failures.workloads.get(workload_of(pod))
        beside_it = failed and not failed.timeout_seconds and failed.hash == pod.metadata.labels.get(TEMPLATE_HASH)
        if failed and beside_it and record.now + STALE < failed.until:
            yield "a successor of its template has failed before"


def _of_topology(pod: Pod) -> Iterator[str]:
    for spread in pod.spec.topology_spread_constraints:
        binds = spread.when_unsatisfiable == "DoNotSchedule" and spread.topology_key != keys.HOSTNAME
        overlooks = TEMPLATE_HASH in spread.match_label_keys or spread.node_taints_policy == "Honor"
        if binds and not overlooks and spread.label_selector and spread.label_selector.matches(pod.metadata.labels):
            yield f"it would skew its spread over {spread.topology_key}"
    for term in pod.spec.affinity.pod_anti_affinity.required:
        repels_its_like = term.label_selector and term.label_selector.matches(pod.metadata.labels)
        if repels_its_like and term.topology_key != keys.HOSTNAME:
            yield f"it would keep its successor out of its {term.topology_key}"


def _selectors_of(obj: Object) -> list[LabelSelector]:
    match obj:
        case Service():
            return [LabelSelector(obj.spec.selector)]
        case NetworkPolicy():
            return obj.selectors
        case PodDisruptionBudget() if obj.spec.selector:
            return [obj.spec.selector]
    return []


def _names_hash(selector: LabelSelector) -> bool:
    return TEMPLATE_HASH in (*selector.match_labels, *(rule.key for rule in selector.match_expressions))
