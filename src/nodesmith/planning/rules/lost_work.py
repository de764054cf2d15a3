"""Work that an eviction would lose: pods that nothing would bring back, and Jobs that cannot afford the failure."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import parse_time_limit
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.selectors import label_integer
from nodesmith.api.core.workloads import INDEX_FAILURES, Job, PodFailureRule
from nodesmith.api.karpenter import DRIFTED, NodeClaim
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.pod_index import presumed_agents_key
from nodesmith.cluster.state import NodeState, until_pods_change
from nodesmith.planning.rules.eviction import do_not_disrupt

BARE_POD, WORK_WOULD_BE_LOST = "BarePod", "WorkWouldBeLost"
LONGEST_DRIFT_WAIT = timedelta(hours=24)
_SIGNALLED = (137, 143)  # the exit codes after SIGKILL and SIGTERM
_LET_GO = f"annotate it {keys.SAFE_TO_EVICT}: true, or set {keys.OWN_PREFIX}consolidate-bare-pods on the pool"

JobLookup = Callable[[str], Job | None]


def job_key(pod: Pod) -> str:
    """Returns the key of the Job that controls the pod, if one does."""
    owner = pod.controller
    is_job = owner is not None and (owner.api_version, owner.kind) == (kinds.JOB.api_version, kinds.JOB.name)
    return f"{pod.metadata.namespace}/{owner.name}" if owner and is_job else ""


def runs_to_completion(pod: Pod) -> bool:
    return pod.spec.restart_policy != "Always" or bool(job_key(pod))


def may_be_lost(pod: Pod) -> bool:
    """Whether `losses` has anything to ask about the pod."""
    return (pod.controller is None and not pod.detached_from) or runs_to_completion(pod)


def losses(
    pods: Iterable[Pod], job_of: JobLookup, going: Mapping[str, int] | None = None
) -> Iterator[tuple[Pod, Reason]]:
    """Yields the pods that would be lost if all were evicted. `going` counts each Job's other losses."""
    pods = list(pods)
    evicted = Counter(map(job_key, pods))
    for pod in pods:
        if pod.metadata.annotations.get(keys.SAFE_TO_EVICT) == "true":
            continue
        key, ref = job_key(pod), f"pod/{pod.key}"
        if (owner := pod.controller) is None:
            message = f"pod {pod.key} has no controller, and would be lost"
            yield pod, Reason(BARE_POD, message, ref, fix=f"give it a controller, {_LET_GO}")
        elif key and (job := job_of(key)) is None:
            message = f"pod {pod.key} belongs to Job {key}, which cannot be read and so may have no retry left"
            fix = "allow jobs to be listed and watched, or add it with -f"
            yield pod, Reason(WORK_WOULD_BE_LOST, message, ref, fix=fix)
        elif key and job:
            if why := unaffordable(job, pod, evicted[key] + (going.get(key, 0) if going else 0)):
                fix = f"let it finish, give its Job a podFailurePolicy that ignores DisruptionTarget, {_LET_GO}"
                yield pod, Reason(WORK_WOULD_BE_LOST, f"pod {pod.key} belongs to Job {key}, {why}", ref, fix=fix)
        elif pod.spec.restart_policy == "Never":
            message = f"pod {pod.key} has restartPolicy Never, and its {owner.kind} {owner.name} may not run it again"
            yield pod, Reason(WORK_WOULD_BE_LOST, message, ref, fix=f"let it finish, {_LET_GO}")


def drift_waits_until(claim: NodeClaim, pod: Pod, now: datetime) -> datetime | None:
    """Returns until when a drifted claim is left to a pod whose work would be lost, if it still is."""
    period, drifted = parse_time_limit(claim.spec.termination_grace_period), claim.status.condition(DRIFTED)
    # Under force, do-not-disrupt gives a pod the whole period after the deletion.
    if not runs_to_completion(pod) or (period is not None and do_not_disrupt(pod, now)):
        return None
    since = (drifted and drifted.last_transition_time) or now
    until = since + (LONGEST_DRIFT_WAIT if period is None else min(period, LONGEST_DRIFT_WAIT))
    return until if now < until else None


def unaffordable(job: Job, pod: Pod, failures: int) -> str:
    """Returns why the Job cannot lose this pod, as one of so many."""
    spec, status = job.spec, job.status
    if spec.completions is None and status.succeeded:
        return "which replaces no pod now that one has succeeded"
    if spec.active_deadline_seconds is not None:
        return "which could pass its activeDeadlineSeconds if the pod started again"
    action = _action_on_eviction(spec.pod_failure_policy.rules if spec.pod_failure_policy else ())
    if action == "Ignore":
        return ""
    if action != "Count":
        return f"whose podFailurePolicy would answer an eviction with {action}"
    failed_before = label_integer(pod.metadata.annotations.get(INDEX_FAILURES)) or 0
    if spec.backoff_limit_per_index is not None and failed_before >= spec.backoff_limit_per_index:
        return f"whose backoffLimitPerIndex of {spec.backoff_limit_per_index} leaves this index no retry"
    if failures > (left := spec.most_failures - job.failures):
        allowed = f"{max(left, 0)} more failed pods"
        return f"whose backoffLimit of {spec.most_failures} allows {allowed}, and it would have {failures}"
    return ""


def _action_on_eviction(rules: Iterable[PodFailureRule]) -> str:
    """Returns the first matching rule's action. An exit code is only likely, so no rule on one can spare the pod."""
    for rule in rules:
        if codes := rule.on_exit_codes:
            signalled = any((code in codes.values) == (codes.operator == "In") for code in _SIGNALLED)
            if signalled and rule.action != "Ignore":
                return rule.action
        elif any((wanted.type, wanted.status) == ("DisruptionTarget", "True") for wanted in rule.on_pod_conditions):
            return rule.action
    return "Count"


class WorkAtRisk:
    """The pods that a move could lose. A Job's retries are shared by all moves, and the first to start has them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._going: Counter[str] | None = None

    def forget(self) -> None:
        """Forgets which pods are going, which changes when a plan accepts a move."""
        self._going = None

    def lost_with(self, sources: Sequence[NodeState]) -> list[Reason]:
        """Returns why consolidating these nodes together would lose work."""
        return [why for _, why in self.losses(sources)]

    def awaited_by_drift(self, sources: Sequence[NodeState]) -> list[Reason]:
        """Returns the work that drift still waits for before it takes these nodes together."""
        nodes, now = self._cluster.nodes, self._cluster.now
        claims = ((nodes[pod.spec.node_name].claim, pod, why) for pod, why in self.losses(sources))
        ends = ((why, drift_waits_until(claim, pod, now)) for claim, pod, why in claims if claim)
        return [replace(why, until=end) for why, end in ends if end]

    def losses(self, sources: Sequence[NodeState], *, alone: bool = False) -> Iterator[tuple[Pod, Reason]]:
        """Yields the pods that would be lost with these nodes. `alone` leaves other moves out of account."""
        cluster = self._cluster
        if pods := [pod for node in sources for pod in at_risk_on(node)]:
            going = self._going_by_job() if not alone and any(map(job_key, pods)) else None
            for pod, why in losses(pods, cluster.jobs.get, going):
                pool = cluster.pools.get(cluster.nodes[pod.spec.node_name].pool_name)
                if not pool_settings(pool).consolidate_bare_pods:
                    yield pod, why

    def _going_by_job(self) -> Counter[str]:
        """Counts each Job's pods that are going. One that is stopping may be in its status already, or not yet."""
        if self._going is None:
            cluster = self._cluster
            pods: Iterable[Pod] = (pod for n in cluster.nodes.values() if n.shape.leaving for pod in at_risk_on(n))
            self._going = Counter(map(job_key, (*pods, *(state.pod for state in cluster.pods.terminating.values()))))
        return self._going


@until_pods_change
def at_risk_on(node: NodeState) -> list[Pod]:
    """The node's pods that have no controller or run to completion, and are not stopping."""
    return [state.pod for state in node.workloads if may_be_lost(state.pod) and not state.cls.identity.terminating]


def pinned_pods(cluster: Cluster, node: NodeState) -> Iterator[Reason]:
    """Yields the pods that are tied to the node by name, unless siblings elsewhere show them to be per-node agents."""
    pods = _presumed_agents(node)
    if not pods or pool_settings(cluster.pools.get(node.pool_name)).consolidate_bare_pods:
        return
    for pod in pods:
        siblings = cluster.pods.presumed_agents[presumed_agents_key(pod)].values()
        if all(state.pod.spec.node_name in ("", node.name) for state in siblings):
            message = f"pod {pod.key} is tied to node {node.name} by name, and could not come back on another"
            fix = f"if it is a per-node agent, annotate it {keys.SAFE_TO_EVICT}: true"
            yield Reason(WORK_WOULD_BE_LOST, message, f"pod/{pod.key}", fix=fix)


@until_pods_change
def _presumed_agents(node: NodeState) -> list[Pod]:
    pods = (state.pod for state in node.pods.values() if state.pod.is_presumed_agent and not state.pod.deleting)
    return [pod for pod in pods if pod.metadata.annotations.get(keys.SAFE_TO_EVICT) != "true"]
