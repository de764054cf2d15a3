"""Whether a pod may be evicted, judged as the Eviction API and the do-not-disrupt annotation do."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.duration import parse_duration, parse_time_limit
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import PdbCondition, PodDisruptionBudget
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.pool_settings import PoolSettings
from nodesmith.api.reasons import Reason


def protection_period(text: str) -> timedelta | None:
    """The duration form of do-not-disrupt, if the text is one."""
    try:
        period = parse_duration(text)
    except ValueError:
        return None
    return period if period > timedelta(0) else None


def do_not_disrupt(pod: Pod, now: datetime) -> Reason | None:
    """The pod's annotation, if it protects the pod now. One that is stopping is protected for its grace period."""
    text = pod.metadata.annotations.get(keys.DO_NOT_DISRUPT)
    if text is None or pod.finished:
        return None
    ends = [pod.metadata.deletion_timestamp]
    if text != "true":
        if (period := protection_period(text)) is None:
            return None
        ends.append(pod.status.start_time and pod.status.start_time + period)
    if (until := min(filter(None, ends), default=None)) and until <= now:
        return None
    message = f"pod {pod.key} has the annotation {keys.DO_NOT_DISRUPT}: {text}"
    message += ", and is still stopping" if pod.deleting else ""
    return Reason("DoNotDisrupt", message, f"pod/{pod.key}", until, "remove the annotation, or let the pod finish")


def covering(pod: Pod, pdbs: Iterable[PodDisruptionBudget]) -> list[PodDisruptionBudget]:
    return [
        pdb
        for pdb in pdbs
        if pdb.metadata.namespace == pod.metadata.namespace
        and pdb.spec.selector is not None
        and pdb.spec.selector.matches(pod.metadata.labels)
    ]


def moved_by_operator(pod: Pod, pdbs: Iterable[PodDisruptionBudget]) -> bool:
    """Whether something moves the pod once it is asked to go, so that a PDB which allows nothing is by design."""
    opting = [pdb for pdb in pdbs if opts_for_operator(pdb)]
    return opts_for_operator(pod) or bool(opting and covering(pod, opting))


def opts_for_operator(obj: Pod | PodDisruptionBudget) -> bool:
    return obj.metadata.annotations.get(keys.MOVED_BY_OPERATOR) == "true"


def allows_one(pdb: PodDisruptionBudget) -> bool:
    return pdb.status.observed_generation >= pdb.metadata.generation and pdb.status.disruptions_allowed > 0


def pdb_refusal(pod: Pod, pdbs: Iterable[PodDisruptionBudget]) -> Reason | None:
    """Why the Eviction API would refuse now. The code `PdbExhausted` is the only one that passes by itself."""
    if pod.finished or pod.deleting or pod.status.phase == "Pending":
        return None
    found = covering(pod, pdbs)
    if not found:
        return None
    pdb, status = found[0], found[0].status
    if len(found) > 1:
        message = f"pod {pod.key} is under several PodDisruptionBudgets: {', '.join(sorted(p.key for p in found))}"
        return Reason("SeveralPdbs", message, f"pod/{pod.key}", fix="make the selectors disjoint")
    healthy_enough = status.current_healthy >= status.desired_healthy > 0
    if not pod.ready and (healthy_enough or pdb.spec.unhealthy_pod_eviction_policy == "AlwaysAllow"):
        return None
    if allows_one(pdb):
        return None
    if PdbCondition("DisruptionAllowed", "SyncFailed") in status.conditions:
        message = f"PodDisruptionBudget {pdb.key} never lets pod {pod.key} go: its status says SyncFailed"
        fix = "give minAvailable as a number, or the pods an owner with a scale subresource"
        return Reason("PdbNeverAllows", message, f"pdb/{pdb.key}", fix=fix)
    if status.observed_generation >= pdb.metadata.generation and status.desired_healthy >= status.expected_pods:
        message = f"PodDisruptionBudget {pdb.key} never lets pod {pod.key} go: it wants every pod healthy"
        return Reason("PdbNeverAllows", message, f"pdb/{pdb.key}", fix="allow one unavailable pod, or add a replica")
    health = (
        f"{status.current_healthy} of {status.expected_pods} pods are healthy, and it wants {status.desired_healthy}"
    )
    return Reason("PdbExhausted", f"PodDisruptionBudget {pdb.key} holds pod {pod.key}: {health}", f"pdb/{pdb.key}")


def bypass_due(pod: Pod, settings: PoolSettings) -> datetime | None:
    """When `delete-unready-after` lifts the PDB from this pod, if it stays unready. It never lifts do-not-disrupt."""
    if settings.delete_unready_after is None or pod.ready or pod.finished or pod.deleting or not pod.spec.node_name:
        return None
    since = _unready_since(pod)
    return since + settings.delete_unready_after if since else None


def may_bypass_pdb(pod: Pod, settings: PoolSettings, now: datetime) -> bool:
    due = bypass_due(pod, settings)
    return due is not None and due <= now


def _unready_since(pod: Pod) -> datetime | None:
    """For a pod that never started, when it was bound: its wait for a node says nothing of its health."""
    conditions = filter(None, map(pod.status.condition, ("Ready", "PodScheduled")))
    moments = (pod.metadata.creation_timestamp, pod.status.start_time, *(c.last_transition_time for c in conditions))
    return max(filter(None, moments), default=None)


def termination_deadline(claim: NodeClaim) -> datetime | None:
    """When a deleted claim's pods must be gone, whatever protects them."""
    try:
        stamped = datetime.fromisoformat(claim.metadata.annotations.get(keys.TERMINATION_TIMESTAMP, ""))
        if stamped.tzinfo:
            return stamped
    except ValueError:
        pass  # an absent or mangled stamp leaves the claim's own grace period
    deleted, period = claim.metadata.deletion_timestamp, parse_time_limit(claim.spec.termination_grace_period)
    return deleted + period if deleted and period is not None else None
