"""Every rule that holds a node. A survey stops at the first that do; this goes on, through the same rules."""

from collections.abc import Iterable, Iterator
from functools import cache, partial

from msgspec.structs import replace

from nodesmith.analysis.plan.budgets import Budgets
from nodesmith.analysis.plan.repairs import prognoses
from nodesmith.analysis.plan.upkeep import calms_at, has_expired
from nodesmith.api.karpenter import (
    DISRUPTION_REASON,
    DRIFTED,
    EMPTY,
    INITIALIZED,
    LAUNCHED,
    REGISTERED,
    UNDERUTILIZED,
    NodeClaim,
)
from nodesmith.api.reasons import Reason, with_fix
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.costs import disruption_cost
from nodesmith.planning.disruption.methods.drift import static_hold
from nodesmith.planning.disruption.placement import LaunchOptionsCache
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import launchable_pools
from nodesmith.planning.provisioning.pending_pods import immovable
from nodesmith.planning.provisioning.static_pools import gate_refusal
from nodesmith.planning.rules.blockers import Candidate, with_claims
from nodesmith.planning.rules.eviction import do_not_disrupt, pdb_refusal, termination_deadline
from nodesmith.planning.rules.not_ready import is_not_ready
from nodesmith.planning.rules.records import is_marked
from nodesmith.planning.rules.rolls import RollHealth, pace_of
from nodesmith.planning.state import PlanningState

_HOLDS_A_SCALE_DOWN = ("DoNotDisrupt", "PdbExhausted", "PdbNeverAllows", "SeveralPdbs")


class Holds:
    def __init__(self, planning: PlanningState, policy: Policy) -> None:
        """Use it while the stage is open, with its places held."""
        self._cluster, self._policy, self._coverage = planning.cluster, policy, planning.coverage
        self.budgets = Budgets(planning.cluster)
        self._refusals = cache(self.budgets.refusals)
        self._guests = {node.name: pods[0] for node, pods in planning.placer.assumed_pods.items() if pods}
        self._guests |= {state.pod.status.nominated_node_name: state for state in planning.cluster.unbound}
        self._planning = planning
        self._ailments = {found.node: found.reasons for found in prognoses(planning.cluster, policy)}
        shop = LaunchOptionsCache(planning.cluster, launchable_pools(planning.cluster, {}), policy, ())
        self.static_hold = cache(partial(static_hold, shop))
        """Why no drifted node of that static pool can be replaced."""

    def remarks(self, node: NodeState) -> list[Reason]:
        """These bear on a node that stays, but need not be lifted for it to go."""
        return [*self._planning.buffer_room.reasons(node), *self._ailments.get(node, ())]

    def candidate(self, node: NodeState) -> Candidate | list[Reason]:
        """Or why no move could have the node as its source."""
        cluster, claim = self._cluster, node.claim
        if claim is None:
            return [Reason("NotManaged", "no NodeClaim owns it, so it is not nodesmith's to remove", _ref(node))]
        pool = cluster.pools.get(node.pool_name)
        if pool is not None and not cluster.manages(pool):
            message = f"nodepool {pool.name} refers to a {pool.class_ref.kind}, which is not this provider's"
            return [Reason("NodePoolUnmanaged", message, f"nodepool/{pool.name}")]
        if node.shape.leaving:
            return tidied(node, _deletion(cluster, node, claim))
        if node.node is None or not node.node.initialized:
            return [_starting(claim)]
        if pool is None:
            which = f"nodepool {node.pool_name}, which does not exist" if node.pool_name else "no NodePool"
            message = f"its NodeClaim belongs to {which}, so no move takes it"
            return [Reason("NoNodePool", message, f"nodeclaim/{claim.name}", fix="delete the NodeClaim to remove it")]
        if is_marked(claim, [node.node]):
            cause = claim.status.condition(DISRUPTION_REASON)
            message = "a move that is under way has marked it for removal" + (f" as {cause.reason}" if cause else "")
            return [Reason("Draining", message, f"nodeclaim/{claim.name}")]
        return Candidate(cluster, node, claim, pool, self._coverage)

    def rules(self, candidate: Candidate) -> list[Reason]:
        """Those on the node's shortest way out. A drifted node, for one, need not wait for `consolidateAfter`."""
        found: list[Reason | None] = [*candidate.node_holds, *(() if candidate.forced else self._of_pods(candidate))]
        if is_not_ready(node := candidate.node):
            found += (*self.budgets.not_ready.holds(node), *self._planning.work_at_risk.lost_with([node]))
            found += (gate_refusal(candidate.pool, self._policy), *self._refusals(candidate.pool.name, EMPTY))
            return tidied(node, found)
        if candidate.static and not candidate.drifted:  # only a scale-down takes it, which heeds no pause or budget
            kept = (why for why in found if why and why.code in _HOLDS_A_SCALE_DOWN)
            return tidied(candidate.node, [candidate.switched_off(), *kept])
        occupied, work = is_occupied(candidate, self._planning), self._planning.work_at_risk
        if guest := self._guests.get(candidate.node.name):
            found.append(_held_for(guest))
        if occupied:
            found += (
                *candidate.drain_holds,
                *(immovable(self._cluster, s) for s in with_claims(candidate.node)),
            )
        if not candidate.drifted:
            found += (*(candidate.consolidation_holds() if occupied else ()), *work.lost_with([candidate.node]))
            found += self._of_policy(candidate)
        else:
            found += (*work.awaited_by_drift([candidate.node]), None if candidate.forced else candidate.inseparable())
        if candidate.static:
            found.append(self.static_hold(candidate.pool.name))
        if (
            candidate.drifted
            and occupied
            and not (pace := pace_of(candidate.pool, RollHealth(), 0, self._cluster)).nodes
        ):
            found.append(pace.why)
        return tidied(candidate.node, [*found, *self._of_budgets(candidate)])

    def _of_pods(self, candidate: Candidate) -> Iterator[Reason | None]:
        """A pod's annotation would hide its PDBs, and several PDBs would hide what each of them says."""
        yield from (*candidate.pod_holds, self._planning.missing_successors.hold(candidate.node))
        for pod in (state.pod for state in self._coverage.held_on(candidate.node)):
            pdbs = self._coverage.of(pod)
            yield candidate.pdb_hold(pod, pdbs)
            yield from (candidate.pdb_hold(pod, [pdb]) for pdb in pdbs if len(pdbs) > 1)

    def _of_budgets(self, candidate: Candidate) -> list[Reason]:
        """An empty node that has drifted may go under either budget."""
        pool = candidate.pool.name
        if candidate.drifted and not is_occupied(candidate, self._planning) and not self._refusals(pool, DRIFTED):
            return []
        return self._refusals(pool, way_out(candidate, self._planning))

    def _of_policy(self, candidate: Candidate) -> Iterator[Reason]:
        only_empty = candidate.pool.spec.disruption.consolidation_policy == "WhenEmpty"
        if candidate.consolidation_off:
            yield candidate.switched_off()
        if only_empty and way_out(candidate, self._planning) != EMPTY:
            yield candidate.only_when_empty()
        if not candidate.calm and (until := calms_at(self._cluster, candidate.node, candidate.claim)):
            yield replace(candidate.not_calm(), until=until)


def is_occupied(candidate: Candidate, planning: PlanningState) -> bool:
    """Whether it is wanted: for its pods, for a buffer's room or for its pool's replicas."""
    if is_not_ready(candidate.node):
        return False
    return bool(candidate.pods) or candidate.static or candidate.node in planning.buffer_room.placed


def way_out(candidate: Candidate, planning: PlanningState) -> str:
    """The reason that a move would give."""
    if is_not_ready(candidate.node):
        return EMPTY
    if candidate.drifted and is_occupied(candidate, planning):
        return DRIFTED
    return (
        EMPTY
        if disruption_cost(candidate.node) <= 1 and candidate.node not in planning.buffer_room.placed
        else UNDERUTILIZED
    )


def tidied(node: NodeState, reasons: Iterable[Reason | None]) -> list[Reason]:
    """Each with its object and any fix that is known. A PDB is named once, for the pod that it holds longest."""
    kept: dict[tuple[str, str], Reason] = {}
    for why in filter(None, reasons):
        key = why.code, why.object if why.object and why.object.startswith("pdb/") else why.message
        if key not in kept or _outlasts(why, kept[key]):
            kept[key] = why
    return [with_fix(why if why.object else replace(why, object=_ref(node))) for why in kept.values()]


def _outlasts(why: Reason, other: Reason) -> bool:
    return other.until is not None and (why.until is None or why.until > other.until)


def _ref(node: NodeState) -> str:
    return f"node/{node.name}" if node.node or not node.claim else f"nodeclaim/{node.claim.name}"


def _held_for(guest: PodState) -> Reason:
    return Reason("HeldForPod", f"it holds a place for pod {guest.pod.key}", f"pod/{guest.pod.key}")


def _deletion(cluster: Cluster, node: NodeState, claim: NodeClaim) -> Iterator[Reason]:
    deadline, name = termination_deadline(claim), f"nodeclaim/{claim.name}"
    if has_expired(claim, cluster.now):
        yield Reason("Expired", f"it is older than its expireAfter, {claim.spec.expire_after}", name, deadline)
    else:
        yield Reason("Deleting", "it is being deleted, and goes once it is drained", name, deadline)
    for pod in (state.pod for state in node.workloads):
        for why in (do_not_disrupt(pod, cluster.now), pdb_refusal(pod, cluster.pdbs_in(pod.metadata.namespace))):
            if why:
                yield replace(why, until=min(filter(None, (why.until, deadline)), default=None))


def _starting(claim: NodeClaim) -> Reason:
    planning = next((type_ for type_ in (LAUNCHED, REGISTERED) if not claim.status.is_true(type_)), INITIALIZED)
    condition = claim.status.condition(planning)
    detail = f": {condition.message}" if condition and condition.message else ""
    return Reason("Starting", f"it is not yet {planning.lower()}{detail}", f"nodeclaim/{claim.name}")
