"""How fast a pool's drift may go, given how its pods have fared on the new nodes."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from typing import NamedTuple

import msgspec

from nodesmith.api import keys
from nodesmith.api.annotations import FAILURES_TO_HALT, ROLL, RollRecord
from nodesmith.api.core.pods import Pod
from nodesmith.api.drift_hash import pool_hash
from nodesmith.api.karpenter import DRIFTED, INITIALIZED, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState

HALTED, UNPROVEN = "RollHalted", "RollUnproven"


@dataclass(frozen=True)
class RollHealth:
    """What the controller has seen of a roll since it started."""

    passed: int = 0
    open: int = 0
    """New nodes on which some pod has yet to become Ready."""
    since_last_pass: int = 0
    """Those of them that got their pods after the last node passed."""


class RollPace(NamedTuple):
    """How fast a pool's roll may go on."""

    nodes: float
    """How many more drifted nodes may start to drain."""
    why: Reason | None = None
    """Why no more than that."""

    @property
    def refusal(self) -> Reason | None:
        return None if self.nodes else self.why


def template_of(pool: NodePool) -> str:
    """Returns a digest of the pool's template. Unlike the drift hash, it covers the requirements."""
    try:
        facts = pool_hash(pool), [str(requirement) for requirement in pool.spec.template.spec.requirements]
    except ValueError:  # an invalid pool rolls nothing
        return ""
    return hashlib.blake2s(msgspec.json.encode(facts), digest_size=8).hexdigest()


def roll_of(pool: NodePool) -> RollRecord | None:
    return record if (record := ROLL.read(pool)) and record.template == template_of(pool) else None


def halt_of(pool: NodePool) -> Reason | None:
    if (record := roll_of(pool)) is None or not record.halted:
        return None
    images = ", ".join(dict.fromkeys(failure.image for failure in record.failures if failure.image))
    message = (
        f"the roll of nodepool {pool.name} is halted: {len(record.failures)} new nodes in a row failed, "
        f"with {f'the image {images}' if images else 'its present template'}. On the last, {record.failures[-1].what}"
    )
    fix = f"mend the template or node class, or run nodesmith resume --pool {pool.name}"
    return Reason(HALTED, message, f"nodepool/{pool.name}", fix=fix)


def pace_of(pool: NodePool, health: RollHealth, draining: int, cluster: Cluster) -> RollPace:
    """Returns the strictest limit on the roll. `draining` counts the pool's drifted nodes in running moves."""
    ref, record = f"nodepool/{pool.name}", roll_of(pool)
    failed, paces = len(record.failures) if record else 0, [RollPace(math.inf)]
    unproven = max(health.since_last_pass, len(record.unready) if record else 0)
    if failed or unproven >= FAILURES_TO_HALT:
        message = f"nodepool {pool.name} waits to see pods become Ready on its newest nodes"
        left = FAILURES_TO_HALT - failed - unproven - draining
        paces.append(RollPace(max(left, 0), Reason(UNPROVEN, message, ref)))
    if pool_settings(pool).roll_ramp:
        message = f"nodepool {pool.name} rolls one node more at once for each new node whose pods became Ready"
        fix = f"remove the pool's annotation {keys.OWN_PREFIX}roll-ramp"
        left = 1 + health.passed - health.open - draining
        paces.append(RollPace(max(left, 0), Reason("RollRamping", message, ref, fix=fix)))
    if not health.passed:
        paces.append(_all_but_the_last(cluster, pool, awaits_a_verdict=unproven > 0))
    return min(paces, key=lambda pace: pace.nodes)


def serves(node: NodeState) -> bool:
    return any(pod.ready for pod in _running(node))


def _all_but_the_last(cluster: Cluster, pool: NodePool, *, awaits_a_verdict: bool) -> RollPace:
    """Keeps one old node that serves, until a new node works or no other's pods may yet show a fault."""
    members = [node for node in cluster.nodes.values() if node.claim and node.pool_name == pool.name]
    old = [node for node in members if is_drifted(node)]
    new = [node for node in members if not (is_drifted(node) or node.shape.leaving)]
    kept = [node for node in old if not node.shape.leaving and serves(node)]
    if not kept or any(serves(node) and all(pod.ready for pod in _running(node)) for node in new):
        return RollPace(math.inf)
    if len(kept) > 1:
        return RollPace(len(kept) - 1)
    # Pods that moved while no controller ran were not watched, so the nodes and pods are asked too.
    reasons = chain(
        _yet_to_move(cluster, pool, old), _yet_to_start(cluster, pool, new), _worse_off(cluster, pool, kept[0])
    )
    why = next(reasons, Reason(UNPROVEN, _keeps(pool), f"nodepool/{pool.name}") if awaits_a_verdict else None)
    return RollPace(0, why) if why else RollPace(1)


def _yet_to_move(cluster: Cluster, pool: NodePool, old: Sequence[NodeState]) -> Iterator[Reason]:
    for node in old:
        if node.claim and node.shape.leaving and node.workloads:
            # A deleted node that the user's rule holds without a deadline must not pin another.
            deleted = None if node.claim.spec.termination_grace_period else node.claim.metadata.deletion_timestamp
            if (until := deleted and deleted + pool_settings(pool).roll_ready_timeout) is None or cluster.now < until:
                message = f"{_keeps(pool)}, and those of {node.name} have yet to move"
                yield Reason(UNPROVEN, message, f"node/{node.name}", until)


def _yet_to_start(cluster: Cluster, pool: NodePool, new: Sequence[NodeState]) -> Iterator[Reason]:
    failed = {failure.claim for failure in record.failures} if (record := roll_of(pool)) else set()
    for node in new:
        if node.claim and (pod := next((pod for pod in _running(node) if not pod.ready), None)):
            joined = (initialized := node.claim.status.condition(INITIALIZED)) and initialized.last_transition_time
            if node.claim.name in failed:
                yield _unready(pool, pod)
            elif joined and cluster.now < (until := joined + pool_settings(pool).roll_ready_timeout):
                yield _unready(pool, pod, until)


def _worse_off(cluster: Cluster, pool: NodePool, last: NodeState) -> Iterator[Reason]:
    """Yields the workloads that are Ready on the last old node, and on none of the new nodes that they have tried."""
    owners = {pod.controller.uid for pod in _running(last) if pod.ready and pod.controller}
    replicas: dict[str, list[Pod]] = {}
    for node in cluster.nodes.values():
        for pod in _running(node) if node.claim and not is_drifted(node) else ():
            if pod.controller and pod.controller.uid in owners:
                replicas.setdefault(pod.controller.uid, []).append(pod)
    yield from (_unready(pool, pods[0]) for pods in replicas.values() if not any(pod.ready for pod in pods))


def _unready(pool: NodePool, pod: Pod, until: datetime | None = None) -> Reason:
    message = f"{_keeps(pool)}, and {pod.key} is not Ready on {pod.spec.node_name}"
    fix = "" if until else "mend the template or node class, or delete the old node"
    return Reason(UNPROVEN, message, f"pod/{pod.key}", until, fix=fix)


def _keeps(pool: NodePool) -> str:
    return f"nodepool {pool.name} keeps its last old node until pods are Ready on a new one"


def _running(node: NodeState) -> Iterator[Pod]:
    return (state.pod for state in node.workloads if not state.pod.deleting)


def is_drifted(node: NodeState) -> bool:
    return node.claim is not None and node.claim.status.is_true(DRIFTED)
