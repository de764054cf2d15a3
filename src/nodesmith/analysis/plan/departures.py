"""How the pods of a model would leave their nodes, by the rules that a drain asks."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial

from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.grouping import grouped
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.pool_settings import PoolSettings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.planning.nodes.drift import has_time_for_successors
from nodesmith.planning.rules.departures import (
    REPLICA_STARTING,
    Departure,
    Departures,
    Displaced,
    DrainTerms,
    Replicas,
    serves,
)
from nodesmith.planning.rules.detached import Ending, awaited_by, deadline_of, next_for_detached
from nodesmith.planning.rules.eviction import do_not_disrupt, verdict_on
from nodesmith.planning.rules.records import is_marked
from nodesmith.planning.rules.successor_first import SuccessorFirstRules

ONE_AFTER_ANOTHER = "OneAfterAnother"
_ENDINGS = {Ending.EVICT: "is about to be evicted", Ending.PUT_BACK: "is about to be put back into its ReplicaSet"}


class DepartureForecast:
    """Says what holds a pod and how it would leave, for as long as the model does not change."""

    def __init__(self, cluster: Cluster, missing_right: str) -> None:
        self._cluster, self._rules = cluster, SuccessorFirstRules(cluster, cluster.now, missing_right)

    def blockers(self, pod: Pod) -> list[Reason]:
        """Returns why no move may set out to evict the pod. A detached pod's PDB only waits for its successor."""
        verdict = verdict_on(self._cluster, pod)
        return list(filter(None, (verdict.annotation, None if pod.detached_from else self._rules.pdb_blocker(verdict))))

    def refusals(self, pod: Pod, claim: NodeClaim | None) -> list[Reason]:
        """Returns what holds the pod on the node of a deleted claim."""
        verdict = verdict_on(self._cluster, pod)
        has_time = claim and has_time_for_successors(claim) and verdict.pdb_blocker
        return self.blockers(pod) if pod.detached_from or has_time else verdict.refusals

    def in_a_move(self, pods: Iterable[Pod]) -> list[Departure]:
        """Returns how each Ready replica would leave once its turn has come."""
        return [self._departures.of(pod, may_wait=False) for pod in pods if serves(pod)]

    def wait_of(self, pod: Pod) -> Reason | None:
        """Returns what a detached pod waits for, or a replica on a node that is being drained."""
        if pod.detached_from and not pod.deleting:
            return self._of_detached(pod)
        return self._departures.of(pod).wait if self._is_draining(pod) and self._is_kept_up(pod) else None

    def way_of(self, pod: Pod) -> Reason | None:
        """Returns how a Ready replica would be moved, unless a PDB rules that out."""
        if not self._is_kept_up(pod) or any(why.code == "PdbNeverAllows" for why in self.blockers(pod)):
            return None
        departure, name = self._departures.of(pod, may_wait=False), f"pod/{pod.key}"
        if departure.detaches:
            message = f"pod {pod.key} is detached from its ReplicaSet, and runs on until its successor is available"
            return Reason("SuccessorFirst", message, name)
        if departure.goes_down:
            message = f"pod {pod.key} is its workload's last Ready replica, and goes before its successor starts"
            return Reason("GoesDown", f"{message}, since {departure.goes_down}", name)
        return Reason(ONE_AFTER_ANOTHER, f"pod {pod.key} is evicted while another replica is Ready", name)

    def _is_kept_up(self, pod: Pod) -> bool:
        """Whether it is a Ready replica, and its node's drain would have time for successors."""
        claim = node.claim if (node := self._cluster.nodes.get(pod.spec.node_name)) else None
        ours = claim and self._cluster.manages(claim) and (not claim.deleting or has_time_for_successors(claim))
        return bool(ours) and serves(pod)

    def _is_draining(self, pod: Pod) -> bool:
        node = self._cluster.nodes.get(pod.spec.node_name)
        return bool(node and node.claim and node.node and (node.claim.deleting or is_marked(node.claim, [node.node])))

    def _of_detached(self, pod: Pod) -> Reason:
        now, name = self._cluster.now, f"pod/{pod.key}"
        siblings = [other for other in self._active.get(workload_of(pod), ()) if other.controller]
        claim = node.claim if (node := self._cluster.nodes.get(pod.spec.node_name)) else None
        protected, deployment = do_not_disrupt(pod, now), self._rules.deployment_of(pod)
        objection = protected.message if protected else "" if self._is_draining(pod) else "its node is in no move"
        if deployment is None:  # the input may only lack it
            ending, why = Ending.WAIT, awaited_by(pod, siblings)
        else:
            ending, why, _ = next_for_detached(pod, deployment, siblings, now, claim, objection)
        if ending in _ENDINGS:
            return Reason("Detached", f"pod {pod.key} is detached, and {_ENDINGS[ending]}, since {why}", name)
        then = "evicted all the same" if claim and claim.deleting else "put back, and its move is rolled back"
        message = f"{why}. The old pod is detached and runs on. At its deadline it is {then}"
        return Reason(REPLICA_STARTING, message, name, deadline_of(pod, siblings, claim))

    @cached_property
    def _departures(self) -> Departures:
        verdicts = partial(verdict_on, self._cluster)
        return Departures(self._rules, self._replicas, verdicts, DrainTerms())

    @cached_property
    def _active(self) -> Mapping[str, Sequence[Pod]]:
        pods = (state.pod for state in self._cluster.pods.all.values())
        return grouped((pod for pod in pods if not pod.deleting and pod.is_workload), workload_of)

    def _replicas(self, workload: str) -> Replicas:
        """As after a restart, any young pod that is not Ready is taken for a displaced replica's successor."""
        now, pods = self._cluster.now, self._active.get(workload, ())
        timeouts = (verdict_on(self._cluster, pod).settings for pod in pods if self._is_draining(pod))
        oldest = now - (next(timeouts, None) or PoolSettings()).drain_timeout
        born = ((pod, pod.metadata.creation_timestamp or now) for pod in pods if pod.controller and not pod.ready)
        return Replicas(pods, [Displaced(pod, pod, since) for pod, since in born if since >= oldest])
