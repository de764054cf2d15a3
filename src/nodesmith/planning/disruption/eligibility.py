"""What holds a node, before any question of where its pods would go."""

from collections.abc import Iterator
from datetime import datetime
from functools import cached_property

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.duration import NEVER, format_duration, parse_time_limit
from nodesmith.api.karpenter import CONSOLIDATABLE, DRIFTED, NodeClaim, NodePool
from nodesmith.api.pods import Pod
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reason import Reason
from nodesmith.api.workloads import PodDisruptionBudget
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.budgets import allowance
from nodesmith.planning.disruption.records import backoff_of
from nodesmith.planning.drain import tolerates_disruption
from nodesmith.planning.eviction import allows_one, bypass_due, covering, do_not_disrupt, may_bypass_pdb, pdb_refusal
from nodesmith.planning.takeover import grace_ends


class Coverage:
    """The PDBs that cover a pod, if they might refuse its eviction. Replicas share the answer."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._found: dict[tuple[object, ...], list[PodDisruptionBudget]] = {}

    def of(self, pod: Pod) -> list[PodDisruptionBudget]:
        key = (pod.metadata.namespace, *pod.metadata.labels.items())
        if key not in self._found:
            pdbs = covering(pod, self._cluster.pdbs_in(pod.metadata.namespace))
            self._found[key] = [] if len(pdbs) == 1 and allows_one(pdbs[0]) else pdbs
        return self._found[key]


def is_kept(cluster: Cluster, node: NodeState) -> bool:
    """Whether a rule of the user's keeps a drifted node for the foreseeable future."""
    pool, now = cluster.pools.get(node.pool_name), cluster.now
    if pool is None or node.claim is None or allowance(pool, DRIFTED, 1, now).nodes == 0:
        return True
    if node.node is not None and node.node.metadata.annotations.get(keys.DO_NOT_DISRUPT) == "true":
        return True
    if node.claim.spec.termination_grace_period is not None:
        return False
    pods = [state.pod for state in node.workloads]
    refusals = (pdb_refusal(pod, cluster.pdbs_in(pod.metadata.namespace)) for pod in pods)
    return any(do_not_disrupt(pod, now) for pod in pods) or any(why and why.code != "PdbExhausted" for why in refusals)


class Candidate:
    """An initialized node of a pool that is not already going."""

    def __init__(self, cluster: Cluster, node: NodeState, claim: NodeClaim, pool: NodePool, coverage: Coverage) -> None:
        self.node, self.claim, self.pool, self.settings = node, claim, pool, pool_settings(pool)
        self._cluster, self._coverage = cluster, coverage
        self.pods = [state for state in node.workloads if not state.pod.deleting]
        self.drifted = claim.status.is_true(DRIFTED)
        self.calm = claim.status.is_true(CONSOLIDATABLE)

    @property
    def forced(self) -> bool:
        return self.drifted and self.claim.spec.termination_grace_period is not None

    @property
    def drifted_since(self) -> datetime:
        condition = self.claim.status.condition(DRIFTED)
        return (condition and condition.last_transition_time) or self._cluster.now

    @property
    def consolidation_off(self) -> bool:
        return self.pool.spec.disruption.consolidate_after == NEVER

    @cached_property
    def node_holds(self) -> list[Reason]:
        """These hold against every kind of removal."""
        holds, name = [], self.node.name
        if self.node.node and self.node.node.metadata.annotations.get(keys.DO_NOT_DISRUPT) == "true":
            message = f"node {name} has the annotation {keys.DO_NOT_DISRUPT}: true"
            holds.append(Reason("DoNotDisrupt", message, f"node/{name}", fix="remove the annotation"))
        if self.pool.spec.replicas is not None:
            holds.append(self._of_pool("NodePoolStatic", "has replicas, and keeps its nodes"))
        return holds

    @cached_property
    def pod_holds(self) -> list[Reason]:
        """These hold unless the user chose force."""
        return [why for state in self.node.pods.values() if (why := self._protection(state.pod))]

    @cached_property
    def drain_holds(self) -> list[Reason]:
        """These hold against any move that would evict a pod."""
        backoff = backoff_of(self.claim)
        if backoff is None or backoff.until <= self._cluster.now:
            return []
        message = f"its last move was rolled back, because {backoff.cause}"
        fix = f"remove the claim's annotation {keys.BACKOFF} to try again now"
        return [Reason("Backoff", message, f"nodeclaim/{self.claim.name}", backoff.until, fix)]

    def inseparable(self) -> Reason | None:
        """Pods that require each other's company on a host, and have none elsewhere, cannot leave one at a time."""
        for state in self.pods:
            for query in (query for group in state.cls.needs.required.affinity for query in group if query.per_host):
                counts = self._cluster.topology.tallies[query].counts
                if query in state.cls.counted_by and len(counts) == 1 and sum(counts.values()) > 1:
                    message = f"pod {state.pod.key} requires {query} on its host, so none of them can go first"
                    return Reason("NoSafeOrder", message, f"pod/{state.pod.key}", fix="set a terminationGracePeriod")
        return None

    def consolidation_holds(self) -> Iterator[Reason]:
        """These hold an occupied node against consolidation, but not against drift."""
        if self._cluster.price_of(self.node) is None:
            yield Reason(
                "PriceUnknown", "its type, zone and capacity type are not in the catalogue", f"node/{self.node.name}"
            )
        if until := grace_ends(self.pool, self._cluster.now):
            yield replace(
                self._of_pool("TakeoverGrace", "was taken over from Karpenter a short while ago"), until=until
            )
        if not self.settings.consolidate_bare_pods:
            for pod in (state.pod for state in self.pods if state.pod.controller is None):
                fix = f"give it a controller, or set {keys.OWN_PREFIX}consolidate-bare-pods on the pool"
                yield Reason(
                    "BarePod", f"pod {pod.key} has no controller, and would be lost", f"pod/{pod.key}", fix=fix
                )

    def switched_off(self) -> Reason:
        if self.consolidation_off:
            return self._of_pool("ConsolidationOff", "has consolidateAfter: Never")
        return self._of_pool("OnlyWhenEmpty", "has consolidationPolicy: WhenEmpty, and the node has pods")

    def not_calm(self) -> Reason:
        after = parse_time_limit(self.pool.spec.disruption.consolidate_after)
        wait = format_duration(after) if after is not None else self.pool.spec.disruption.consolidate_after
        return self._of_pool("ConsolidateAfter", f"waits until no pod has come to the node or left it for {wait}")

    def _of_pool(self, code: str, what: str) -> Reason:
        return Reason(code, f"nodepool {self.pool.name} {what}", f"nodepool/{self.pool.name}")

    def _protection(self, pod: Pod) -> Reason | None:
        now = self._cluster.now
        if why := do_not_disrupt(pod, now):
            return why
        if pod.deleting and (owner := pod.controller) and owner.kind == "StatefulSet":
            message = f"pod {pod.key} is stopping, and its successor may need its place"
            return Reason("PodStopping", message, f"pod/{pod.key}", pod.metadata.deletion_timestamp)
        pdbs = self._coverage.of(pod)
        if not pdbs or pod.is_static or (pod.is_daemon and tolerates_disruption(pod)):
            return None  # the last two are never evicted
        why = pdb_refusal(pod, pdbs)
        return (
            None
            if why is None or may_bypass_pdb(pod, self.settings, now)
            else replace(why, until=bypass_due(pod, self.settings))
        )
