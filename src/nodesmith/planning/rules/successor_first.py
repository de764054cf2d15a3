"""Whether a pod's successor can start before the pod is evicted, and if not, why."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from functools import cached_property
from typing import Protocol

from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import FAILED_SUCCESSORS, FailedSuccessor, FailedSuccessorsRecord
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.pods import TEMPLATE_HASH, Pod, is_of_deployment, workload_of
from nodesmith.api.core.quantity import Quantity, Resources, add_resources, readable_resources
from nodesmith.api.core.selectors import LabelSelector
from nodesmith.api.core.workloads import Deployment, PodDisruptionBudget, ResourceQuota
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import NodePool
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Object
from nodesmith.api.pool_settings import PoolSettings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.pod_needs import pod_requests
from nodesmith.planning.rules.detached import is_rolling
from nodesmith.planning.rules.drain import tolerates_disruption
from nodesmith.planning.rules.eviction import EvictionVerdict, covering

FAILURE_REMEMBERED_FOR = timedelta(days=7)  # unless its template changes, a workload is likely to fail the same way
MOST_FAILURES = 200  # about 30 kB, of the 256 that a pool's annotations may have
SUCCESSOR_NOT_READY = "SuccessorNotReady"
_CHOICES = {"true": True, "false": False}
_SHARED = {"ReadWriteMany", "ReadOnlyMany"}


class ObjectSource(Protocol):
    """The model or the watch cache, so that a plan and a drain in progress ask the same rules."""

    def get(self, kind: Kind[T], key: str) -> T | None: ...

    def all(self, kind: Kind[T]) -> Collection[T]: ...


class SuccessorFirstRules:
    """The rules for detaching pods, at one moment."""

    def __init__(self, objects: ObjectSource, now: datetime, missing_right: str = "") -> None:
        self._objects, self._now, self._missing_right = objects, now, missing_right

    def deployment_of(self, pod: Pod) -> Deployment | None:
        key = workload_of(pod).partition("/")[2]
        return self._objects.get(kinds.DEPLOYMENT, key) if is_of_deployment(pod) else None

    def obstacle(self, verdict: EvictionVerdict) -> str:
        """Returns why the pod cannot be detached, as a clause, or nothing if it can."""
        return _switched_off(verdict) or next(self._obstacles(verdict), "")

    def frees(self, verdict: EvictionVerdict) -> bool:
        """Whether the user has chosen that a successor gets the pod past a PDB that otherwise never lets it go."""
        on_pool = verdict.settings and verdict.settings.successor_first
        if not (on_pool or choice_of(verdict.pod) or self._any_pdb_opts_in):
            return False  # without the search for its PDB
        return any(self._opting_in(verdict).values()) and not self.obstacle(verdict)

    def pdb_blocker(self, verdict: EvictionVerdict) -> Reason | None:
        """Returns the verdict's `pdb_blocker` unless a successor lifts it. Its fix says what would."""
        if (why := verdict.pdb_blocker) is None or not (choices := self._opting_in(verdict)):
            return why
        obstacle = self.obstacle(verdict)
        if any(choices.values()):
            message = f"{why.message}, and its successor cannot start first, since {obstacle}"
            return replace(why, message=message) if obstacle else None
        *others, last = choices
        fix = f"annotate the {', '.join(others)} or {last} {keys.SUCCESSOR_FIRST}: true, to start its successor first"
        return why if obstacle else replace(why, fix=f"{fix}; or {why.fix}")

    def failure(self, verdict: EvictionVerdict) -> Reason | None:
        """Returns that a successor was tried in vain beside a detached pod of its template, unless that is now off."""
        pod = verdict.pod
        if (failed := self._failure_of(pod)) is None or failed.timeout_seconds or _switched_off(verdict):
            return None
        message = f"a successor of pod {pod.key} did not become Ready while the old pod ran"
        fix = f"if it needs what the old pod holds, annotate its template {keys.SUCCESSOR_FIRST}: false"
        return Reason(SUCCESSOR_NOT_READY, message, workload_of(pod), failed.until, fix)

    def slow_start(self, pod: Pod, settings: PoolSettings) -> Reason | None:
        """Returns that a sibling's successor made a consolidation time out, unless the timeout is longer now."""
        failed = self._failure_of(pod)
        if failed is None or failed.timeout_seconds < settings.drain_timeout.total_seconds():
            return None
        waited = format_duration(timedelta(seconds=failed.timeout_seconds))
        message = f"a move waited {waited} in vain for a sibling of pod {pod.key} to become Ready"
        fix = f"if it is slow to start, raise the pool's annotation {keys.OWN_PREFIX}drain-timeout"
        return Reason(SUCCESSOR_NOT_READY, message, workload_of(pod), failed.until, fix)

    def waits_for_quota(self, pod: Pod, detached: Sequence[Pod]) -> str:
        """Returns the key of a quota that lacks room for its successor beside those of these other pods."""
        quotas = self._quotas.get(pod.metadata.namespace, ()) if detached else ()
        return next((quota.key for quota in quotas if any(_exceeded(quota, pod, detached))), "")

    def _failure_of(self, pod: Pod) -> FailedSuccessor | None:
        failed = self.failures.get(workload_of(pod)) if self.failures else None
        return failed if failed and failed.hash == pod.metadata.labels.get(TEMPLATE_HASH, "") else None

    @cached_property
    def failures(self) -> Mapping[str, FailedSuccessor]:
        """By workload, those that any pool remembers."""
        entries = (entry for pool in self._objects.all(kinds.NODE_POOL) for entry in _failures_on(pool, self._now))
        return dict(sorted(entries, key=lambda entry: entry[1].until))

    @cached_property
    def _any_pdb_opts_in(self) -> bool:
        return any(map(choice_of, self._objects.all(kinds.PDB)))

    def _opting_in(self, verdict: EvictionVerdict) -> dict[str, bool | None]:
        """Returns whose annotation counts, each with its choice, if a PDB would let the pod go beside one more pod."""
        pod, pdbs = verdict.pod, covering(verdict.pod, verdict.pdbs)
        if len(pdbs) != 1 or not pod.ready or not _needs_one_more(pdbs[0]) or not (own := self.deployment_of(pod)):
            return {}
        if pdbs[0].status.expected_pods > own.spec.replicas:
            return {}  # the pod to spare could be spent on another workload, which would then go down
        choices = {"PDB": choice_of(pdbs[0]), "pod": choice_of(pod)}
        # Any other PDB that allows nothing is a tenant's "never", which is not for an administrator to override.
        if own.spec.replicas == 1 and pdbs[0].spec.min_available not in (None, "100%"):
            return {"NodePool": (verdict.settings or PoolSettings()).successor_first, **choices}
        return choices

    def _obstacles(self, verdict: EvictionVerdict) -> Iterator[str]:
        pod = verdict.pod
        if not is_of_deployment(pod):
            yield "it is no pod of a Deployment"
        if self._missing_right:
            yield f"nodesmith may not {self._missing_right}"
        if (deployment := self.deployment_of(pod)) is None or not deployment.spec.selector.matches(pod.metadata.labels):
            yield "its Deployment is not known"
            return
        yield from _of_deployment(deployment)
        if self.failure(verdict):
            yield "an earlier successor did not become Ready while the old pod ran"
        if verdict.moved_by_operator:
            yield "its operator moves it"
        if tolerates_disruption(pod):
            yield "it tolerates the disruption taint, so its successor could come to the same node"
        yield from self._of_volumes(pod)
        yield from _of_topology(pod)
        for name, selector in self._hash_selectors.get(pod.metadata.namespace, ()):
            if selector.matches(pod.metadata.labels) != selector.matches(_without_hash(pod)):
                yield f"{name} selects on its {TEMPLATE_HASH} label"
        for quota in self._quotas.get(pod.metadata.namespace, ()):
            yield from (f"ResourceQuota {quota.key} has too little {name} left" for name in _exceeded(quota, pod))

    def _of_volumes(self, pod: Pod) -> Iterator[str]:
        for key in (key for key in pod.claim_keys if key not in pod.ephemeral_claims):
            claim = self._objects.get(kinds.VOLUME_CLAIM, key)
            if claim is None or _SHARED.isdisjoint(claim.spec.access_modes):
                yield f"only one node can mount its PersistentVolumeClaim {key}"
        yield from (
            f"only one node can mount its volume {v.name}" for v in pod.spec.volumes if v.aws_elastic_block_store
        )

    @cached_property
    def _hash_selectors(self) -> Mapping[str, Sequence[tuple[str, LabelSelector]]]:
        """By namespace, the selectors that name the label, each with its object's name. There are seldom any."""
        found: dict[str, list[tuple[str, LabelSelector]]] = {}

        def note(
            kind: Kind[Object], obj: Object, selector: LabelSelector | None, namespaces: Iterable[str] = ()
        ) -> None:
            if selector and names_hash(selector):
                for namespace in namespaces or [obj.metadata.namespace]:
                    found.setdefault(namespace, []).append((f"{kind.name} {obj.key}", selector))

        for service in (s for s in self._objects.all(kinds.SERVICE) if TEMPLATE_HASH in s.spec.selector):
            note(kinds.SERVICE, service, LabelSelector(service.spec.selector))
        for pdb in self._objects.all(kinds.PDB):
            note(kinds.PDB, pdb, pdb.spec.selector)
        for policy in self._objects.all(kinds.NETWORK_POLICY):
            own, *peers = policy.selectors
            note(kinds.NETWORK_POLICY, policy, own)
            for peer in filter(names_hash, peers):  # a peer may be in any namespace
                everywhere = dict.fromkeys(d.metadata.namespace for d in self._objects.all(kinds.DEPLOYMENT))
                note(kinds.NETWORK_POLICY, policy, peer, everywhere)
        return found

    @cached_property
    def _quotas(self) -> Mapping[str, Sequence[ResourceQuota]]:
        quotas = (
            quota for quota in self._objects.all(kinds.QUOTA) if not (quota.spec.scopes or quota.spec.scope_selector)
        )
        return grouped(quotas, lambda quota: quota.metadata.namespace)


def choice_of(obj: Pod | PodDisruptionBudget) -> bool | None:
    """Returns the value of its `successor-first` annotation. A bad one counts as none."""
    return _CHOICES.get(obj.metadata.annotations.get(keys.SUCCESSOR_FIRST, "").strip())


def choice_problem(obj: Pod | PodDisruptionBudget) -> str:
    """Returns what is wrong with its `successor-first` annotation, if anything."""
    if (text := obj.metadata.annotations.get(keys.SUCCESSOR_FIRST)) is None or choice_of(obj) is not None:
        return ""
    return f"annotation {keys.SUCCESSOR_FIRST}: {text!r} is not true or false; the default applies"


def after_failure(
    pool: NodePool, workload: str, hash_: str, now: datetime, timeout_seconds: int = 0
) -> FailedSuccessorsRecord:
    """Returns the pool's record with one more failure."""
    latest = FailedSuccessor(hash_, now.replace(microsecond=0) + FAILURE_REMEMBERED_FOR, timeout_seconds)
    entries = [*(entry for entry in _failures_on(pool, now) if entry[0] != workload), (workload, latest)]
    return FailedSuccessorsRecord(1, dict(entries[-MOST_FAILURES:]))


def _failures_on(pool: NodePool, now: datetime) -> list[tuple[str, FailedSuccessor]]:
    record = FAILED_SUCCESSORS.read(pool)
    return [(name, failed) for name, failed in record.workloads.items() if now < failed.until] if record else []


def _switched_off(verdict: EvictionVerdict) -> str:
    choices = {"it": choice_of(verdict.pod), "its nodepool": (verdict.settings or PoolSettings()).successor_first}
    refusing = covering(verdict.pod, (pdb for pdb in verdict.pdbs if choice_of(pdb) is False))
    choices |= {f"PodDisruptionBudget {pdb.key}": False for pdb in refusing}
    return next((f"{who} has {keys.SUCCESSOR_FIRST}: false" for who, on in choices.items() if on is False), "")


def _needs_one_more(pdb: PodDisruptionBudget) -> bool:
    """Whether the PDB has all the healthy pods that it expects, and wants every one."""
    status = pdb.status
    current = status.observed_generation >= pdb.metadata.generation and not status.disruptions_allowed
    failed = any(condition.reason == "SyncFailed" for condition in status.conditions)
    return current and not failed and 0 < status.expected_pods == status.desired_healthy <= status.current_healthy


def _of_deployment(deployment: Deployment) -> Iterator[str]:
    strategy = deployment.spec.strategy
    if strategy.type == "Recreate":
        yield "its Deployment's strategy is Recreate"
    if not str(strategy.rolling_update.max_surge).strip("0%"):
        yield "its Deployment's maxSurge is 0"
    if deployment.spec.paused:
        yield "its Deployment is paused"
    if deployment.deleting or not deployment.spec.replicas:
        yield "its Deployment wants no pods"
    if is_rolling(deployment):
        yield "its Deployment is rolling out"
    if names_hash(deployment.spec.selector):
        yield f"its Deployment selects on its {TEMPLATE_HASH} label"


def _of_topology(pod: Pod) -> Iterator[str]:
    """Yields the hard rules that the old pod would distort, since it counts until its successor is Ready."""
    spec = pod.spec

    def counts_old_pod(selector: LabelSelector | None, label_keys: Sequence[str]) -> bool:
        return selector is not None and TEMPLATE_HASH not in label_keys and selector.matches(_without_hash(pod))

    for spread in spec.topology_spread_constraints:
        hard = spread.when_unsatisfiable == "DoNotSchedule" and spread.topology_key != keys.HOSTNAME
        counts_source = spread.node_taints_policy != "Honor"
        if hard and counts_source and counts_old_pod(spread.label_selector, spread.match_label_keys):
            yield f"the old pod would count in its spread over {spread.topology_key}"
    # The old pod's own terms repel its successor, whatever labels the old pod has.
    for term in (term for term in spec.affinity.pod_anti_affinity.required if term.topology_key != keys.HOSTNAME):
        if term.label_selector and term.label_selector.matches(pod.metadata.labels):
            yield f"the old pod would count in its anti-affinity over {term.topology_key}"
    for term in spec.affinity.pod_affinity.required:
        if counts_old_pod(term.label_selector, term.match_label_keys):
            yield f"its affinity would tie its successor to the old pod's {term.topology_key}"


def _exceeded(quota: ResourceQuota, pod: Pod, beside: Sequence[Pod] = ()) -> Iterator[str]:
    """Yields the resources in which the quota has no room for one more such pod, beside one more of each other."""
    for name, hard in quota.status.hard.items():
        most, used = quota_amount(name, hard), quota_amount(name, quota.status.used.get(name, 0))
        if (amount := quota_use(pod, name)) and used + amount + sum(quota_use(other, name) for other in beside) > most:
            yield name


def quota_resource(name: str) -> str:
    """Returns the resource that an entry of a quota limits, such as `cpu` for `limits.cpu`."""
    return name.partition(".")[2] if name.startswith(("requests.", "limits.")) else name.replace("count/pods", "pods")


def quota_amount(name: str, quantity: Quantity) -> int:
    """Returns a quantity in an entry of a quota, in the units of `quota_use`."""
    return sum(readable_resources({quota_resource(name): quantity}).values())


def quota_use(pod: Pod, name: str) -> int:
    """Returns what the pod adds to an entry of a quota."""
    if not name.startswith("limits."):
        return pod_requests(pod.spec).get(quota_resource(name), 0)
    limits: Resources = {}
    for container in pod.spec.containers:
        add_resources(limits, readable_resources(container.resources.limits))
    return limits.get(quota_resource(name), 0)


def names_hash(selector: LabelSelector) -> bool:
    return TEMPLATE_HASH in selector.match_labels or any(r.key == TEMPLATE_HASH for r in selector.match_expressions)


def _without_hash(pod: Pod) -> dict[str, str]:
    return {key: value for key, value in pod.metadata.labels.items() if key != TEMPLATE_HASH}
