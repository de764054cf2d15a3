"""The nodes that moves may take, with the facts about them that the blockers read."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import Flag, auto
from functools import cached_property, partial
from typing import Protocol

from nodesmith.api import keys
from nodesmith.api.core.duration import NEVER
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.karpenter import CONSOLIDATABLE, DRIFTED, EMPTY, UNDERUTILIZED, NodeClaim, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState, until_pods_change
from nodesmith.planning.costs import disruption_cost
from nodesmith.planning.policy import Policy
from nodesmith.planning.rules.downtime import Downtime
from nodesmith.planning.rules.eviction import EvictionVerdict, allows_one, covering
from nodesmith.planning.rules.lost_work import WorkAtRisk, pinned_pods
from nodesmith.planning.rules.not_ready import NotReadyNodes, is_not_ready
from nodesmith.planning.rules.records import MissingSuccessors
from nodesmith.planning.rules.rollouts import deployments_of
from nodesmith.planning.rules.successor_first import SuccessorFirstRules


class DisruptionMethod(Flag):
    """A way in which a node is removed. Each blocker names those that it applies to."""

    EMPTY = auto()
    NOT_READY = auto()
    DRIFTED = auto()
    UNDERUTILIZED = auto()
    NEARLY_EMPTY = auto()
    """Consolidation of a node whose pods cost nothing to evict."""
    UNUSED_REPLACEMENT = auto()
    EXCESS_REPLACEMENT = auto()
    """These two remove what a rollback has left: an empty node, and one that keeps its pool above its limits."""
    SCALE_DOWN = auto()
    """A static pool's, which is no move."""

    @property
    def reason(self) -> str:
        """The reason under which it counts against the budgets."""
        return DRIFTED if self is self.DRIFTED else UNDERUTILIZED if self is self.UNDERUTILIZED else EMPTY


class PdbCoverage:
    """An index of the PDBs that might refuse each pod's eviction. Replicas share the answer."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._keys: dict[tuple[object, ...], tuple[str, ...]] = {}
        self._strict: dict[tuple[str, ...], list[PodDisruptionBudget]] = {}

    def of(self, pod: Pod) -> list[PodDisruptionBudget]:
        return self._if_strict(self._keys_of(pod))

    def covered_on(self, node: NodeState) -> list[PodState]:
        """Returns the node's pods that have such PDBs."""
        revision, groups = node.notes.get(PdbCoverage, (None, {}))
        if revision != self._cluster.pdb_selectors_revision:
            groups = defaultdict(list)
            for state in node.pods.values():
                if self._cluster.pdbs_in(state.cls.identity.namespace):
                    groups[self._keys_of(state.pod)].append(state)
            node.notes[PdbCoverage] = self._cluster.pdb_selectors_revision, groups
        return [state for pdb_keys, pods in groups.items() if self._if_strict(pdb_keys) for state in pods]

    def _keys_of(self, pod: Pod) -> tuple[str, ...]:
        alike = (pod.metadata.namespace, *pod.metadata.labels.items())
        if alike not in self._keys:
            self._keys[alike] = tuple(pdb.key for pdb in covering(pod, self._cluster.pdbs_in(pod.metadata.namespace)))
        return self._keys[alike]

    def _if_strict(self, pdb_keys: tuple[str, ...]) -> list[PodDisruptionBudget]:
        if pdb_keys not in self._strict:
            pdbs = [self._cluster.pdb(key) for key in pdb_keys]
            self._strict[pdb_keys] = [] if len(pdbs) == 1 and allows_one(pdbs[0]) else pdbs
        return self._strict[pdb_keys]


class PlanFacts(Protocol):
    """What the blockers read of the `PlanningState`, which is built above them."""

    cluster: Cluster
    policy: Policy
    node_backoffs: Mapping[str, Reason]
    pdb_coverage: PdbCoverage
    work_at_risk: WorkAtRisk
    missing_successors: MissingSuccessors
    not_ready: NotReadyNodes
    successor_first: SuccessorFirstRules
    downtime: Downtime

    def pod_awaited_on(self, node: NodeState) -> Pod | None: ...

    def keeps_buffer_room(self, node: NodeState) -> bool: ...


@dataclass(eq=False)
class SourceNode:
    """A node that a move takes or might take, with the facts that a running move can read without the model."""

    node_object: Node
    claim: NodeClaim
    pool: NodePool | None
    pause: Reason | None
    """Why no move may take the pool's nodes."""
    now: datetime
    resident_pods: Iterable[Pod]
    """At least those that are stopping or have the do-not-disrupt annotation."""
    has_workloads: bool = True
    lost_work: Callable[[], Iterable[tuple[Pod, Reason]]] = tuple
    """Returns its pods that the move would lose."""


class Candidate(SourceNode):
    """An initialized node of one of our pools that is not already going, as one plan sees it."""

    pool: NodePool

    def __init__(self, plan: PlanFacts, node: NodeState, node_object: Node, claim: NodeClaim, pool: NodePool) -> None:
        self.plan, self.cluster, self.node, self.pods = plan, plan.cluster, node, staying_pods(node)
        pause, lost_work = self.cluster.pause_of(pool.name), partial(plan.work_at_risk.losses, [node])
        residents = stopping_or_annotated(node)
        super().__init__(node_object, claim, pool, pause, self.cluster.now, residents, bool(self.pods), lost_work)
        self.settings, self.static = pool_settings(pool), pool.spec.replicas is not None
        self.drifted, self.consolidatable = claim.status.is_true(DRIFTED), claim.status.is_true(CONSOLIDATABLE)
        self.forced = self.drifted and claim.spec.termination_grace_period is not None
        self.consolidation_off = self.static or pool.spec.disruption.consolidate_after == NEVER

    @property
    def occupied(self) -> bool:
        """Whether it is in use: for its pods, for a buffer's room or for its pool's replicas."""
        return bool(self.pods) or self.static or self.plan.keeps_buffer_room(self.node)

    @property
    def consolidation_method(self) -> DisruptionMethod:
        costless = disruption_cost(self.node) <= 1 and not self.plan.keeps_buffer_room(self.node)
        return DisruptionMethod.NEARLY_EMPTY if costless else DisruptionMethod.UNDERUTILIZED

    @property
    def first_method(self) -> DisruptionMethod:
        """The first method that would take it. A drifted node, for one, need not wait for consolidation."""
        if is_not_ready(self.node):
            return DisruptionMethod.NOT_READY
        if not self.occupied:
            return DisruptionMethod.EMPTY
        if self.drifted:
            return DisruptionMethod.DRIFTED
        return DisruptionMethod.SCALE_DOWN if self.static else self.consolidation_method

    @cached_property
    def pdb_verdicts(self) -> list[tuple[EvictionVerdict, Reason]]:
        """The verdicts on its pods that a PDB blocks, each with that blocker."""
        coverage = self.plan.pdb_coverage
        pods = (state.pod for state in coverage.covered_on(self.node))
        verdicts = (EvictionVerdict(pod, coverage.of(pod), self.now, self.settings) for pod in pods)
        return [(verdict, why) for verdict in verdicts if (why := self.plan.successor_first.pdb_blocker(verdict))]

    @cached_property
    def pinned(self) -> list[Reason]:
        return list(pinned_pods(self.cluster, self.node))


@until_pods_change
def staying_pods(node: NodeState) -> list[PodState]:
    """Returns the node's workloads that are not stopping."""
    return [state for state in node.workloads if not state.cls.identity.terminating]


@until_pods_change
def stopping_or_annotated(node: NodeState) -> list[Pod]:
    """Returns the node's pods that are stopping or have the do-not-disrupt annotation."""
    pods = (state.pod for state in node.pods.values())
    return [pod for pod in pods if pod.deleting or keys.DO_NOT_DISRUPT in pod.metadata.annotations]


@until_pods_change
def deployments_on(node: NodeState) -> list[str]:
    """Returns the Deployments of the node's pods that are not stopping."""
    return deployments_of(state.pod for state in staying_pods(node))


@until_pods_change
def with_claims(node: NodeState) -> list[PodState]:
    """Returns the node's pods that volumes or devices might keep from having a place anywhere else."""
    return [s for s in staying_pods(node) if (s.pod.spec.volumes and s.pod.claim_keys) or s.pod.spec.resource_claims]


@until_pods_change
def with_affinity(node: NodeState) -> list[PodState]:
    """Returns the node's pods that have a required pod affinity, and are not stopping."""
    return [state for state in staying_pods(node) if state.cls.needs.required.affinity]
