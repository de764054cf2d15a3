"""The part of an input that says whether a pod's successor can start first."""

from collections import Counter
from collections.abc import Collection

from msgspec.structs import replace

from nodesmith.api import kinds
from nodesmith.api.core.network import NetworkPolicy, NetworkPolicySpec, PolicyPeer, PolicyRule, Service
from nodesmith.api.core.pods import TEMPLATE_HASH, PodTemplate, workload_of
from nodesmith.api.core.quantity import format_quantity
from nodesmith.api.core.selectors import LabelSelector
from nodesmith.api.core.workloads import Deployment, QuotaStatus, ResourceQuota
from nodesmith.api.grouping import grouped
from nodesmith.api.meta import Object, ObjectMeta
from nodesmith.api.reasons import some
from nodesmith.inputs.items import Warn
from nodesmith.inputs.objects import ObjectsByKind
from nodesmith.inputs.workloads import SHAPE_ONLY, is_shape_only
from nodesmith.planning.rules.eviction import covering
from nodesmith.planning.rules.successor_first import names_hash, quota_amount, quota_resource, quota_use


def part_read(obj: Object) -> Object | None:
    """Returns what the rules read of an object of `FOR_DETACHING`, or None if it bears on no pod."""
    was = obj.metadata
    meta = ObjectMeta(was.name, was.namespace, uid=was.uid, deletion_timestamp=was.deletion_timestamp)
    if isinstance(obj, Deployment):
        meta = replace(meta, generation=was.generation, annotations={SHAPE_ONLY: "true"})
        return Deployment(meta, replace(obj.spec, template=PodTemplate()), obj.status)
    if isinstance(obj, NetworkPolicy):
        own, *others = obj.selectors
        peers = tuple(PolicyPeer(selector) for selector in others if names_hash(selector))
        spec = NetworkPolicySpec(own if names_hash(own) else LabelSelector(), (PolicyRule(peers),) if peers else ())
        return NetworkPolicy(meta, spec) if peers or names_hash(own) else None
    if isinstance(obj, Service) and (TEMPLATE_HASH in obj.spec.selector or obj.spec.external_traffic_policy == "Local"):
        return Service(meta, obj.spec)
    if isinstance(obj, ResourceQuota) and not (obj.spec.scopes or obj.spec.scope_selector):
        return ResourceQuota(meta, status=obj.status)
    return None


def settle_quotas(objects: ObjectsByKind, grown: Collection[str], warn: Warn) -> None:
    """Gives each hand-written or edited quota the status that its controller would, and names those that are passed.

    `grown` are the namespaces to which the input's workloads have added pods.
    """
    quotas = [q for q in objects.each(kinds.QUOTA) if _is_unsettled(q) or q.metadata.namespace in grown]
    running = (pod for pod in objects.each(kinds.POD) if not pod.finished) if quotas else ()
    alike = grouped(running, lambda pod: (pod.metadata.namespace, id(pod.spec.containers))).values()
    nearby, passed = grouped(alike, lambda pods: pods[0].metadata.namespace), []
    for quota in quotas:
        namespace, hard = quota.metadata.namespace, quota.spec.hard or quota.status.hard
        totals = {
            name: sum(quota_use(pods[0], name) * len(pods) for pods in nearby.get(namespace, ())) for name in hard
        }
        if namespace in grown and not (quota.spec.scopes or quota.spec.scope_selector):
            passed += [f"{quota.key} ({name})" for name in hard if totals[name] > quota_amount(name, hard[name])]
        if _is_unsettled(quota):
            used = {n: quota.status.used.get(n, format_quantity(totals[n], quota_resource(n))) for n in hard}
            objects.put(kinds.QUOTA, replace(quota, status=QuotaStatus(hard, used)))
    if passed:
        warn(f"a plan has the pods that these ResourceQuotas would refuse, as they do in `simulate`: {some(passed)}")


def _is_unsettled(quota: ResourceQuota) -> bool:
    return bool(quota.spec.hard) and quota.spec.hard != quota.status.hard


def has_strategy(deployment: Deployment) -> bool:
    """Whether it says how it may be rolled. An older snapshot has only the size and template that a buffer reads."""
    return not is_shape_only(deployment) or deployment.spec.selector != LabelSelector()


def warn_of_missing_deployments(objects: ObjectsByKind, warn: Warn) -> None:
    """Names the missing Deployments that have only one Ready pod, or a PDB that lets none go."""
    known = {f"deployment/{found.key}" for found in objects.each(kinds.DEPLOYMENT) if has_strategy(found)}
    sets = {(pod.metadata.namespace, pod.controller): pod for pod in objects.each(kinds.POD) if pod.spec.node_name}
    named = ((workload_of(pod), pod) for pod in sets.values())
    if not (missing := {name: pod for name, pod in named if name.startswith("deployment/") and name not in known}):
        return
    ready = Counter(workload_of(pod) for pod in objects.each(kinds.POD) if pod.ready and not pod.deleting)
    closed = [pdb for pdb in objects.each(kinds.PDB) if not pdb.status.disruptions_allowed]
    affected = (name for name, pod in missing.items() if ready[name] == 1 or covering(pod, closed))
    if names := some(name.partition("/")[2] for name in affected):
        warn(f"these Deployments are not in the input, so their successors cannot be assumed to start first: {names}")
