"""Keeps each static pool at its number of replicas."""

import math
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import NODES
from nodesmith.api.karpenter import DRIFTED, INITIALIZED, NodeClaim, NodePool
from nodesmith.api.reasons import Reason
from nodesmith.api.validation import pool_problems
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.offerings import Mask
from nodesmith.cluster.state import NodeState
from nodesmith.planning.costs import pod_cost
from nodesmith.planning.launch.launches import ANY_PRICE, Launch, NodeDrafts, launch_of
from nodesmith.planning.launch.limits import limit_in_words, limits_of
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import NO_TYPES, LaunchOptions, over_limit
from nodesmith.planning.moves.move import Move
from nodesmith.planning.nodes.drift import expires_at
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import gate_refusal, launchable_pools
from nodesmith.planning.rules.blockers import is_annotated
from nodesmith.planning.rules.eviction import do_not_disrupt
from nodesmith.planning.rules.records import is_marked, running_backoff
from nodesmith.planning.rules.rolls import halt_of

LAUNCHED_WITHIN = timedelta(seconds=30)  # of its creation, for a pod that any pool can host
LAUNCHES_PER_PLAN = 100


@dataclass
class StaticPoolPlan:
    """The launches and deletions that bring static pools to their replicas."""

    launches: list[Launch] = field(default_factory=list)
    surplus: list[NodeState] = field(default_factory=list)
    """To be deleted, whatever the budgets say."""
    shortfalls: dict[str, Reason] = field(default_factory=dict)
    """By pool, why it will not have its replicas even then."""


def plan_static_pools(cluster: Cluster, policy: Policy, observed: ObservedState) -> StaticPoolPlan:
    """Plans the launches and deletions that bring static pools to their replicas. The model is left as it was."""
    moves = observed.for_provisioning().moves
    plan, sources = StaticPoolPlan(), {name for move in moves for name in move.source_names}
    # A replacement is its source's stand-in, and counts only once that has gone.
    pending = {move.id for move in moves if _is_pending(cluster, move)}
    with cluster.trial():
        for name, closure in launchable_pools(cluster, observed.launch_backoffs).static.items():
            pool = cluster.pools[name]
            staying = ((n, n.claim) for n in _nodes_of(cluster, pool) if n.claim and not n.shape.leaving)
            members = [node for node, claim in staying if claim.metadata.annotations.get(keys.REPLACES) not in pending]
            wanted = (pool.spec.replicas or 0) - len(members)
            why = gate_refusal(pool, policy)
            if wanted > 0 and not (why := why or closure):
                launches, why = launches_for(cluster, pool, policy, min(wanted, LAUNCHES_PER_PLAN))
                plan.launches += launches
            elif wanted < 0 and not why:
                free = [node for node in members if not is_annotated(node.node)]
                stopped = _roll_has_stopped(cluster, pool, members, sources)
                going = sorted(free, key=partial(_reluctance, cluster, stopped))[:-wanted]
                plan.surplus += (node for node in going if node.name not in sources)
                why = _kept_by_annotation(pool) if len(free) < -wanted else None
            if wanted and why:
                plan.shortfalls[name] = why
    return plan


def headroom_refusal(cluster: Cluster, pool: NodePool) -> Reason | None:
    """Returns that a static pool has no room for a replacement. Its limit counts nodes that are being deleted too."""
    if _headroom(cluster, pool) > 0:
        return None
    limit, fix = limit_in_words(pool, NODES)
    message = f"nodepool {pool.name} is at its limit of {limit}, and a new node must come before an old one goes"
    return Reason("LimitReached", message, f"nodepool/{pool.name}", fix=f"{fix} above spec.replicas")


def awaits_its_own_node(pool: NodePool, claims: Collection[NodeClaim], pods: Iterable[Pod], now: datetime) -> bool:
    """Whether one of the pods can have no node until a deleted one of this static pool has gone.

    `claims` are those of every pool, since another may have launched for it.
    """
    if pool.spec.replicas is None or pool_problems(pool):
        return False
    own = [claim for claim in claims if claim.pool_name == pool.name]
    short = sum(not claim.deleting for claim in own) < pool.spec.replicas
    starting = any(not (claim.deleting or claim.status.is_true(INITIALIZED)) for claim in claims)
    if starting or not short or len(own) < limits_of(pool).get(NODES, math.inf):
        return False
    return any(pod.unschedulable and (pod.metadata.creation_timestamp or now) < now - LAUNCHED_WITHIN for pod in pods)


def launches_for(cluster: Cluster, pool: NodePool, policy: Policy, count: int) -> tuple[list[Launch], Reason | None]:
    """Returns the cheapest launches that the template allows, and why there are fewer. Call it within a trial."""
    launches: list[Launch] = []
    options, headroom = LaunchOptions(cluster, [pool], ()), _headroom(cluster, pool)
    drafts, nothing = NodeDrafts(options), np.zeros(len(options.resources))
    groups = {own: rows for own in options.offering_groups if (rows := own.holding(nothing)).any()}
    while len(launches) < min(count, headroom):
        open_ = ((own, rows & own.available & options.limits.affordable(own)) for own, rows in groups.items())
        if not (offers := [(offerings, int(rows.argmax())) for offerings, rows in open_ if rows.any()]):
            return launches, _nothing_to_buy(options, pool, groups)
        draft = drafts.open(*min(offers, key=lambda offer: (offer[0].last_resort, offer[0].price[offer[1]])))
        launch = launch_of(options, drafts, draft, (), ANY_PRICE)
        if launch.min_values_relaxed and policy.strict_min_values:
            return launches, _of_pool(pool, "MinValues", "too few types can be had for its minValues")
        launches.append(launch)
    if headroom >= count:
        return launches, None
    limit, fix = limit_in_words(pool, NODES)
    return launches, _of_pool(pool, "LimitReached", f"another node would exceed its limit of {limit}", fix)


def _nothing_to_buy(options: LaunchOptions, pool: NodePool, offering_groups: Mapping[OfferingGroup, Mask]) -> Reason:
    if not offering_groups:
        return _of_pool(pool, NO_TYPES, "no instance type meets its requirements and holds its DaemonSet pods")
    for offerings, rows in offering_groups.items():
        if (rows & offerings.available).any():
            why = over_limit(options, offerings, rows & offerings.available)
            return _of_pool(pool, why.code, why.message, why.fix)
    return _of_pool(pool, "InsufficientCapacity", "every offering that would do is out of capacity for now")


def _nodes_of(cluster: Cluster, pool: NodePool) -> list[NodeState]:
    """Returns the pool's nodes, with those that exist only in the plan."""
    return [node for node in cluster.nodes.values() if node.pool_name == pool.name and (node.claim or not node.node)]


def _headroom(cluster: Cluster, pool: NodePool) -> float:
    limit = math.inf if pool_problems(pool) else limits_of(pool).get(NODES, math.inf)
    return limit - len(_nodes_of(cluster, pool))


def _is_pending(cluster: Cluster, move: Move) -> bool:
    return any(name in cluster.nodes and not cluster.nodes[name].shape.leaving for name in move.source_names)


def _roll_has_stopped(cluster: Cluster, pool: NodePool, members: Sequence[NodeState], sources: Container[str]) -> bool:
    old = [n.claim for n in members if n.claim and n.claim.status.is_true(DRIFTED) and n.name not in sources]
    rolled_back = any(running_backoff(claim, cluster.now) or is_marked(claim, ()) for claim in old)
    return bool(old and (cluster.pause_of(pool.name) or halt_of(pool) or rolled_back))


def _reluctance(cluster: Cluster, roll_stopped: bool, node: NodeState) -> tuple[float | str, ...]:
    """Claims without an instance go first, then empty nodes, drifted ones, and those whose pods are cheap to move.

    A rollback leaves one node too many. That must be the new one, which may be why the roll has stopped.
    """
    assert node.claim is not None
    pods = [state.pod for state in node.workloads if not state.pod.deleting]
    protected = any(do_not_disrupt(pod, cluster.now) for pod in pods)
    cost = sum(map(pod_cost, pods)) * _share_of_life_left(node.claim, cluster.now)
    launched, drifted = bool(node.claim.status.provider_id), node.claim.status.is_true(DRIFTED)
    undone = roll_stopped and keys.REPLACES in node.claim.metadata.annotations and not drifted
    newest = -node.claim.age_order[0] if undone else math.inf
    return launched, protected, newest, bool(pods), not node.shape.starting, not drifted, cost, node.name


def _share_of_life_left(claim: NodeClaim, now: datetime) -> float:
    created, end = claim.metadata.creation_timestamp, expires_at(claim)
    return min(max((end - now) / (end - created), 0), 1) if created and end and end > created else 1


def _kept_by_annotation(pool: NodePool) -> Reason:
    why = f"more of its nodes have the annotation {keys.DO_NOT_DISRUPT} than it has replicas"
    return _of_pool(pool, "DoNotDisrupt", why, "remove the annotation")


def _of_pool(pool: NodePool, code: str, why: str, fix: str | None = None) -> Reason:
    return Reason(code, f"nodepool {pool.name}: {why}", f"nodepool/{pool.name}", fix=fix)
