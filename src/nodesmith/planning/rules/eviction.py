"""The one verdict on evicting a pod: what do-not-disrupt and the Eviction API say, and the exceptions to that."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.core.duration import parse_duration, parse_time_limit
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.taints import DISRUPTED_TAINT, tolerated
from nodesmith.api.core.workloads import PdbCondition, PodDisruptionBudget
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.pool_settings import PoolSettings, pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster

PDB_EXHAUSTED = "PdbExhausted"


@dataclass(slots=True)
class EvictionVerdict:
    """What stands in the way of evicting one pod at one moment. Each part is worked out only when it is read."""

    pod: Pod
    pdbs: Collection[PodDisruptionBudget]
    """At least those that cover the pod."""
    now: datetime
    settings: PoolSettings | None = None
    """Those of its node's pool, which may let a drain pass a PDB."""

    @property
    def annotation(self) -> Reason | None:
        """Its do-not-disrupt annotation, if that protects it."""
        return do_not_disrupt(self.pod, self.now)

    @property
    def pdb_refusal(self) -> Reason | None:
        """Why the Eviction API would refuse."""
        return pdb_refusal(self.pod, self.pdbs)

    @property
    def refusals(self) -> list[Reason]:
        """Why an eviction would not happen at this moment, which is what a drain in progress waits for."""
        return list(filter(None, (self.annotation, self.pdb_refusal)))

    @property
    def moved_by_operator(self) -> bool:
        return moved_by_operator(self.pod, self.pdbs)

    @property
    def bypass_at(self) -> datetime | None:
        """When `delete-unready-after` lifts its PDB, if it stays unready. That never lifts do-not-disrupt."""
        pod, after = self.pod, self.settings.delete_unready_after if self.settings else None
        if after is None or pod.ready or pod.finished or pod.deleting or not pod.spec.node_name:
            return None
        return since + after if (since := _unready_since(pod)) else None

    @property
    def may_bypass_pdb(self) -> bool:
        return (due := self.bypass_at) is not None and due <= self.now and not self.moved_by_operator

    @property
    def pdb_blocker(self) -> Reason | None:
        """The PDB's refusal, unless a drain would get past it or would never ask."""
        pod, why = self.pod, self.pdb_refusal
        if why is None or pod.is_static or (pod.is_daemon and tolerated(DISRUPTED_TAINT, pod.spec.tolerations)):
            return None
        return None if self.moved_by_operator or self.may_bypass_pdb else replace(why, until=self.bypass_at)

    @property
    def blockers(self) -> list[Reason]:
        """Why no move may set out to evict the pod."""
        return list(filter(None, (self.annotation, self.pdb_blocker)))

    @property
    def is_lasting(self) -> bool:
        """Whether it is blocked by more than a PDB that only waits for other pods to become Ready."""
        return any(why.code != PDB_EXHAUSTED for why in self.blockers)


def verdict_on(cluster: Cluster, pod: Pod, at: datetime | None = None) -> EvictionVerdict:
    """Returns the verdict on a pod of the model, now or at a later moment."""
    node = cluster.nodes.get(pod.spec.node_name)
    settings = pool_settings(cluster.pools.get(node.pool_name) if node and node.claim else None)
    return EvictionVerdict(pod, cluster.pdbs_in(pod.metadata.namespace), at or cluster.now, settings)


def protection_period(text: str) -> timedelta | None:
    """Returns the duration form of do-not-disrupt, if the text is one."""
    try:
        period = parse_duration(text)
    except ValueError:
        return None
    return period if period > timedelta(0) else None


def do_not_disrupt(pod: Pod, now: datetime) -> Reason | None:
    """Returns the pod's annotation if it protects the pod now, as it does a stopping one for its grace period."""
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
    """Returns the PDBs that select the pod."""
    nearby = (pdb for pdb in pdbs if pdb.metadata.namespace == pod.metadata.namespace)
    return [pdb for pdb in nearby if pdb.spec.selector is not None and pdb.spec.selector.matches(pod.metadata.labels)]


def moved_by_operator(pod: Pod, pdbs: Iterable[PodDisruptionBudget]) -> bool:
    """Whether something moves the pod once it is asked to go, so that a PDB which allows nothing is by design."""
    opting = [pdb for pdb in pdbs if opts_for_operator(pdb)]
    return opts_for_operator(pod) or bool(opting and covering(pod, opting))


def opts_for_operator(obj: Pod | PodDisruptionBudget) -> bool:
    return obj.metadata.annotations.get(keys.MOVED_BY_OPERATOR) == "true"


def allows_one(pdb: PodDisruptionBudget) -> bool:
    return pdb.status.observed_generation >= pdb.metadata.generation and pdb.status.disruptions_allowed > 0


def pdb_refusal(pod: Pod, pdbs: Iterable[PodDisruptionBudget]) -> Reason | None:
    """Returns why the Eviction API would refuse now. Only `PdbExhausted` passes by itself."""
    if pod.finished or pod.deleting or pod.status.phase == "Pending":
        return None
    if not (found := covering(pod, pdbs)):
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
    health = f"{status.current_healthy} of {status.expected_pods} pods are healthy"
    message = f"PodDisruptionBudget {pdb.key} holds pod {pod.key}: {health}, and it wants {status.desired_healthy}"
    return Reason(PDB_EXHAUSTED, message, f"pdb/{pdb.key}")


def _unready_since(pod: Pod) -> datetime | None:
    """Returns since when the pod has not been Ready. Its wait for a node says nothing of its health."""
    conditions = filter(None, map(pod.status.condition, ("Ready", "PodScheduled")))
    moments = (pod.metadata.creation_timestamp, pod.status.start_time, *(c.last_transition_time for c in conditions))
    return max(filter(None, moments), default=None)


def termination_deadline(claim: NodeClaim) -> datetime | None:
    """Returns when a deleted claim's pods must be gone, whatever protects them."""
    try:
        stamped = datetime.fromisoformat(claim.metadata.annotations.get(keys.TERMINATION_TIMESTAMP, ""))
        if stamped.tzinfo:
            return stamped
    except ValueError:
        pass  # an absent or mangled stamp leaves the claim's own grace period
    deleted, period = claim.metadata.deletion_timestamp, parse_time_limit(claim.spec.termination_grace_period)
    return deleted + period if deleted and period is not None else None
