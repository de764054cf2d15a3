"""What holds a node, before any question of where its pods would go."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from functools import cached_property

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.core.duration import NEVER, format_duration, parse_time_limit
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.karpenter import CONSOLIDATABLE, DRIFTED, NodeClaim, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import PodQuery
from nodesmith.cluster.state import NodeState, PodState, until_pods_change
from nodesmith.planning.nodes.takeover import grace_ends
from nodesmith.planning.rules.budgets import allowance
from nodesmith.planning.rules.consolidatable import consolidatable_at
from nodesmith.planning.rules.drain import OVERDUE_AFTER, keeps_its_name, tolerates_disruption
from nodesmith.planning.rules.eviction import (
    allows_one,
    bypass_due,
    covering,
    do_not_disrupt,
    may_bypass_pdb,
    moved_by_operator,
    pdb_refusal,
)
from nodesmith.planning.rules.pinned import pinned_holds
from nodesmith.planning.rules.records import running_backoff
from nodesmith.planning.rules.rolls import halt_of

NEARLY_CALM = timedelta(seconds=30)


class Coverage:
    """The PDBs that cover a pod, if they might refuse its eviction. Replicas share the answer."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._keys: dict[tuple[object, ...], tuple[str, ...]] = {}
        self._strict: dict[tuple[str, ...], list[PodDisruptionBudget]] = {}

    def of(self, pod: Pod) -> list[PodDisruptionBudget]:
        pdbs = self._if_strict(self._keys_of(pod))
        return [] if moved_by_operator(pod, pdbs) else pdbs

    def held_on(self, node: NodeState) -> list[PodState]:
        """The node's pods that have such PDBs."""
        revision, groups = node.notes.get(Coverage, (None, {}))
        if revision != self._cluster.pdb_selectors_revision:
            groups = defaultdict(list)
            for state in node.pods.values():
                if self._cluster.pdbs_in(state.cls.identity.namespace):
                    groups[self._keys_of(state.pod)].append(state)
            node.notes[Coverage] = self._cluster.pdb_selectors_revision, groups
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


@until_pods_change
def _staying(node: NodeState) -> list[PodState]:
    return [state for state in node.workloads if not state.cls.identity.terminating]


@until_pods_change
def _stopping_or_annotated(node: NodeState) -> list[PodState]:
    return [
        s for s in node.pods.values() if s.cls.identity.terminating or keys.DO_NOT_DISRUPT in s.pod.metadata.annotations
    ]


@until_pods_change
def with_claims(node: NodeState) -> list[PodState]:
    """The pods that volumes or devices might keep from having a place anywhere else."""
    return [
        state
        for state in _staying(node)
        if (state.pod.spec.volumes and state.pod.claim_keys) or state.pod.spec.resource_claims
    ]


def zonal_shift(cluster: Cluster, node: NodeState) -> Reason | None:
    if (offering := cluster.offering_of(node)) is None or not offering.shifted:
        return None
    message = f"the cluster is shifted away from {offering.zone}, where nothing is terminated until that ends"
    return Reason("ZonalShift", message, f"node/{node.name}")


def is_kept(cluster: Cluster, node: NodeState, coverage: Coverage | None = None) -> bool:
    """Whether a rule of the user's keeps a drifted node for the foreseeable future."""
    pool, now, coverage = cluster.pools.get(node.pool_name), cluster.now, coverage or Coverage(cluster)
    if pool is None or node.claim is None or allowance(pool, DRIFTED, 1, now).nodes == 0:
        return True
    if cluster.pause_of(pool.name) or halt_of(pool) or zonal_shift(cluster, node):
        return True
    if node.node is not None and node.node.metadata.annotations.get(keys.DO_NOT_DISRUPT) == "true":
        return True
    if node.claim.spec.termination_grace_period is not None:
        return False
    if any(state.pod.is_workload and do_not_disrupt(state.pod, now) for state in _stopping_or_annotated(node)):
        return True
    refusals = (pdb_refusal(s.pod, coverage.of(s.pod)) for s in coverage.held_on(node) if s.pod.is_workload)
    return any(why and why.code != "PdbExhausted" for why in refusals)


class Candidate:
    """An initialized node of a pool that is not already going."""

    def __init__(self, cluster: Cluster, node: NodeState, claim: NodeClaim, pool: NodePool, coverage: Coverage) -> None:
        self.node, self.claim, self.pool, self.settings = node, claim, pool, pool_settings(pool)
        self._cluster, self._coverage = cluster, coverage
        self.pods = _staying(node)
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
    def nearly_calm(self) -> bool:
        last = self.claim.status.last_pod_event_time
        due = last and consolidatable_at(self.pool, last)
        return due is not None and due <= self._cluster.now + NEARLY_CALM

    @property
    def static(self) -> bool:
        return self.pool.spec.replicas is not None

    @property
    def consolidation_off(self) -> bool:
        return self.static or self.pool.spec.disruption.consolidate_after == NEVER

    @property
    def will_go_empty(self) -> bool:
        """Whether, with no pods on it, it goes in its own time."""
        return not (self.consolidation_off or self.node_holds or self.pod_holds)

    @cached_property
    def node_holds(self) -> list[Reason]:
        """These hold against every kind of removal."""
        holds, name = [], self.node.name
        if self.node.node and self.node.node.metadata.annotations.get(keys.DO_NOT_DISRUPT) == "true":
            message = f"node {name} has the annotation {keys.DO_NOT_DISRUPT}: true"
            holds.append(Reason("DoNotDisrupt", message, f"node/{name}", fix="remove the annotation"))
        if paused := self._cluster.pause_of(self.pool.name):
            holds.append(paused)
        if shifted := zonal_shift(self._cluster, self.node):
            holds.append(shifted)
        return holds

    @cached_property
    def pod_holds(self) -> list[Reason]:
        """These hold unless the user chose force."""
        suspects = dict.fromkeys((*_stopping_or_annotated(self.node), *self._coverage.held_on(self.node)))
        protections = (self._protection(state.pod) for state in suspects)
        return [*filter(None, protections), *(() if self.drifted else self.pinned)]

    @cached_property
    def pinned(self) -> list[Reason]:
        """These hold against all but drift."""
        return list(pinned_holds(self._cluster, self.node))

    @cached_property
    def drain_holds(self) -> list[Reason]:
        """These hold against any move that would evict a pod."""
        return list(filter(None, (halt_of(self.pool), self._backoff())))

    def _backoff(self) -> Reason | None:
        if (backoff := running_backoff(self.claim, self._cluster.now)) is None:
            return None
        message = f"a move was rolled back, because {backoff.cause}"
        fix = f"remove the claim's annotation {keys.BACKOFF} to try again now"
        return Reason("Backoff", message, f"nodeclaim/{self.claim.name}", backoff.until, fix)

    def inseparable(self) -> Reason | None:
        """Pods that require each other's company on a host, and have none elsewhere, cannot leave one at a time."""
        for pod, query, counts in self._seeking_their_own():
            if query.per_host and len(counts) == 1 and sum(counts.values()) > 1:
                message = f"pod {pod.key} requires {query} on its host, so none of them can go first"
                return Reason("NoSafeOrder", message, f"pod/{pod.key}", fix="set a terminationGracePeriod")
        return None

    def _seeking_their_own(self) -> Iterator[tuple[Pod, PodQuery, dict[str, int]]]:
        """Pods that their own affinity selects, each with where such pods are."""
        for state in with_affinity(self.node):
            for query in itertools.chain(*state.cls.needs.required.affinity):
                if tally := state.cls.counted_by.get(query):
                    yield state.pod, query, tally.counts

    def _would_preempt(self) -> Iterator[Reason]:
        """The only pod of such a group may start anywhere, but not while the pod that it replaces is stopping."""
        cluster, labels = self._cluster, self.node.shape.labels
        for pod, query, counts in self._seeking_their_own():
            if sum(counts.values()) == 1 and query.key in labels and cluster.pods.may_preempt(pod):
                key = query.key
                near = (
                    n for n in cluster.nodes.values() if n is not self.node and n.shape.labels.get(key) == labels[key]
                )
                if any(other.pod.spec.priority < pod.spec.priority for node in near for other in node.workloads):
                    message = f"pod {pod.key} would tie its successor to {key}={labels[key]}, where it may preempt"
                    fix = "add a replica, or give it a priority class with preemptionPolicy: Never"
                    yield Reason("NoSafeOrder", message, f"pod/{pod.key}", fix=fix)

    def consolidation_holds(self) -> Iterator[Reason]:
        """These hold an occupied node against consolidation, but not against drift."""
        if (offering := self._cluster.offering_of(self.node)) is None:
            yield Reason(
                "PriceUnknown", "its type, zone and capacity type are not in the catalogue", f"node/{self.node.name}"
            )
        elif offering.guessed:
            message = f"{offering.capacity_type} prices could not be read, so no saving is certain"
            fix = "see the controller's log for why"
            yield Reason("PriceUnknown", message, f"node/{self.node.name}", fix=fix)
        if until := grace_ends(self.pool, self._cluster.now):
            yield replace(
                self._of_pool("TakeoverGrace", "was taken over from Karpenter a short while ago"), until=until
            )
        yield from (*self.pinned, *self._would_preempt())

    def switched_off(self) -> Reason:
        if self.static:
            return self._of_pool("NodePoolStatic", "has replicas, and keeps its nodes")
        if self.consolidation_off:
            return self._of_pool("ConsolidationOff", "has consolidateAfter: Never")
        return self.only_when_empty()

    def only_when_empty(self) -> Reason:
        load = "has pods" if self.pods else "keeps a buffer's room"
        return self._of_pool("OnlyWhenEmpty", f"has consolidationPolicy: WhenEmpty, and the node {load}")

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
        if (due := pod.metadata.deletion_timestamp) and now < due + OVERDUE_AFTER and keeps_its_name(pod):
            message = f"pod {pod.key} is stopping, and its successor may need its place"
            return Reason("PodStopping", message, f"pod/{pod.key}", due if due > now else due + OVERDUE_AFTER)
        return self.pdb_hold(pod, self._coverage.of(pod))

    def pdb_hold(self, pod: Pod, pdbs: Sequence[PodDisruptionBudget]) -> Reason | None:
        if not pdbs or pod.is_static or (pod.is_daemon and tolerates_disruption(pod)):
            return None  # the last two are never evicted
        why = pdb_refusal(pod, pdbs)
        return (
            None
            if why is None or may_bypass_pdb(pod, self.settings, self._cluster.now)
            else replace(why, until=bypass_due(pod, self.settings))
        )


@until_pods_change
def with_affinity(node: NodeState) -> list[PodState]:
    """The node's pods that have a required pod affinity, and are not stopping."""
    return [s for s in node.workloads if s.cls.needs.required.affinity and not s.cls.identity.terminating]
