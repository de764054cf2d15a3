"""Never stuck: every wait ends, unless the user's own rule prolongs it."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.buffer import PROVISIONING
from nodesmith.api.core.duration import parse_time_limit
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.karpenter import DRIFTED, EMPTY, INITIALIZED, LAUNCHED, REGISTERED, NodePool
from nodesmith.sim.checkers.base import SLACK, BoundedWait, Checker
from nodesmith.sim.checkers.record import rules, verdicts
from nodesmith.sim.checkers.record.cluster import ClusterHistory, TrackedClaim, TrackedMove
from nodesmith.sim.checkers.record.events import AnnouncedWait
from nodesmith.sim.observer import CONTROLLER, ApiChange

# The deadlines that the docs promise, repeated so that a change to the controller's own is caught.
TO_LAUNCH = timedelta(minutes=5)
TO_REGISTER = timedelta(minutes=15)
FOR_REPLACEMENTS = timedelta(minutes=10)
TO_ARRIVE = timedelta(minutes=30)  # for a buffer's node to register and initialize
REASON_LASTS = timedelta(minutes=10)  # an event that is not repeated for this long is out of date
ESTIMATES_LAST = timedelta(minutes=7)  # after a change, a wait may rest on the cluster as it was before
CLEAR_WIN_PODS, CLEAR_WIN_SAVING, CLEAR_WIN_SHARE = 2, 0.4, 0.75  # dollars an hour, and a share of the dearest node
_BLAMES_A_LIMIT = re.compile(r"\blimits?\b")


class DeadlineChecker(Checker, promise="Never stuck"):
    """Reports a claim, a move or a nominated pod that outlasts its deadline."""

    def waits(self) -> Iterator[BoundedWait]:
        record = self.record
        moves: dict[TrackedMove, list[TrackedClaim]] = {}
        for claim in record.claims.values():
            # A node that goes before it is registered may never have been seen. Its claim waits for it to join.
            if claim.deleted_at and (claim.latest.deleting or claim.latest.status.is_true(REGISTERED)):
                yield from self._ending(claim)
                continue
            if claim.move:
                moves.setdefault(claim.move, []).append(claim)
            elif not claim.latest.status.is_true(INITIALIZED):
                yield from self._starting(claim)
            overdue = rules.overdue(claim.latest, record.pool_of(claim), record.now)
            if overdue and not record.paused_since(claim.pool_name):
                yield BoundedWait(("expiry", claim), SLACK, f"{claim} has expired and is not deleted")
        for move, sources in moves.items():
            limit = FOR_REPLACEMENTS + max(map(self._time_to_drain, sources))
            message = f"move {move.id} on {sources[0]} neither goes on nor rolls back"
            yield BoundedWait((move, move.progress), limit, message)
        for replica in self.demand.wanting.values():
            if replica.pod.unschedulable and replica.event and (place := replica.event.place):
                nominated = record.place_named_by(replica.event)
                pool = record.pool_of(nominated) if nominated else None
                limit = TO_REGISTER + rules.timeout(pool, "initialize-timeout") + SLACK
                message = f"pod {replica.pod.key} holds {place} and is not bound there"
                yield BoundedWait((replica, place), limit, message)

    def _starting(self, claim: TrackedClaim) -> Iterator[BoundedWait]:
        status, node = claim.latest.status, claim.node
        if not status.is_true(LAUNCHED):
            yield BoundedWait(("launch", claim), TO_LAUNCH + SLACK, f"{claim} is neither launched nor deleted")
        elif not status.is_true(REGISTERED):
            yield BoundedWait(("join", claim), TO_REGISTER + SLACK, f"{claim} is neither registered nor deleted")
        elif node and not (claim.used or node.spec.unschedulable or rules.node_is_protected(node)):
            limit = rules.timeout(self.record.pool_of(claim), "initialize-timeout") + SLACK
            yield BoundedWait(("initialize", claim), limit, f"{claim} is neither initialized nor deleted")

    def _ending(self, claim: TrackedClaim) -> Iterator[BoundedWait]:
        record, pods = self.record, self.record.pods_on(claim.node)
        finalizers = {*claim.latest.metadata.finalizers, *(claim.node.metadata.finalizers if claim.node else ())}
        if finalizers - {keys.TERMINATION}:
            return
        end = rules.forced_end(claim.latest)
        if end and end < record.now:
            yield BoundedWait(("force", claim), 2 * SLACK, f"{claim} has outlived its terminationGracePeriod")
        elif any(pod.detached_from and not pod.deleting for pod in pods):
            return  # `DetachedPodChecker` holds it to its own deadline
        elif not (record.runs(claim) and any(map(self._blocks_drain, pods))):
            key = "end", claim, tuple(pod.metadata.uid for pod in pods if pod.is_workload)
            yield BoundedWait(key, self._time_to_drain(claim), f"{claim} is deleted and stays, though no rule holds it")

    def _time_to_drain(self, claim: TrackedClaim) -> timedelta:
        longest = max(map(rules.grace, self.record.pods_on(claim.node)), default=timedelta())
        return rules.timeout(self.record.pool_of(claim), "drain-timeout") + longest + SLACK

    def _blocks_drain(self, pod: Pod) -> bool:
        if pod.finished or pod.deleting:
            return False
        pdbs = self.record.pdbs_over(pod)
        blocked = len(pdbs) > 1 or any(pdb.status.disruptions_allowed <= 0 for pdb in pdbs)
        return rules.undisruptable(pod, self.record.now) or (blocked and pod.status.phase != "Pending")


class WaitingMoveChecker(Checker, promise="Never stuck"):
    """Reports a node that stays past the time when its move was said to pay, or that waits for a clear win."""

    def start(self) -> None:
        self._promised: dict[tuple[TrackedClaim, str, datetime], datetime] = {}
        self._moved: set[str] = set()  # workloads
        self._inherits_moves = False

    def changed(self, change: ApiChange) -> None:
        if isinstance(new := change.new, Pod) and new.status.is_true("DisruptionTarget"):
            self._moved.add(workload_of(new))
        elif isinstance(new, NodePool) and change.old is None and change.author != CONTROLLER:
            self._inherits_moves |= keys.RECENT_MOVES in new.metadata.annotations

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        self._moved.add(workload_of(pod))

    def waits(self) -> Iterator[BoundedWait]:
        record, before = self.record, self._promised
        self._promised = {}
        for claim in record.claims.values():
            if claim.leaving or not (event := record.events.get(claim.uid)) or not (wait := event.wait):
                continue
            if self._is_clear_win(claim, wait):
                key = claim, tuple(pod.key for pod in record.pods_on(claim.node))
                yield BoundedWait(key, 4 * SLACK, f"{claim} waits, though {wait.move} and clearly pays")
            promise, until = (claim, wait.move, record.still_since), wait.until
            if until and wait.exact and event.said_at > record.still_since + ESTIMATES_LAST:
                until = self._promised[promise] = before.get(promise, until)  # naming a later time is no excuse
            if until and until < record.now:
                yield BoundedWait((claim, until), SLACK, f"{claim} still waits for a move that was said to pay by now")

    def _is_clear_win(self, claim: TrackedClaim, wait: AnnouncedWait) -> bool:
        """Whether evictions are free, or at the default price a few ordinary pods keep a costly node."""
        record = self.record
        if not (wait.alone and wait.exact) or (price := rules.dollars(record.pool_of(claim), "eviction-price")):
            return False
        pods = [pod for pod in record.pods_on(claim.node) if pod.is_workload]
        if price is None and (len(pods) > CLEAR_WIN_PODS or not all(map(self._is_cheap_to_move, pods))):
            return False
        machines = (record.machines.get(other.uid) for other in record.claims_in(claim.pool_name))
        dearest = max((machine.price for machine in machines if machine), default=0)
        return price == 0 or wait.saving >= max(CLEAR_WIN_SAVING, CLEAR_WIN_SHARE * dearest)

    def _is_cheap_to_move(self, pod: Pod) -> bool:
        weighted = pod.spec.priority or pod.metadata.annotations.keys() & {keys.DISRUPTION_COST, keys.POD_DELETION_COST}
        moved = self._inherits_moves or workload_of(pod) in self._moved
        return pod.spec.restart_policy == "Always" and not (weighted or moved)


class FullPoolChecker(Checker, promise="Never stuck"):
    """Reports a pool that its own limit keeps from rolling, or that stays over it after a rollback."""

    def waits(self) -> Iterator[BoundedWait]:
        record = self.record
        for name, pool in record.pools.items():
            if not verdicts.limits_of(pool) or pool.spec.replicas is not None or record.is_blocked(pool):
                continue
            members = record.claims_in(name)
            if not any(claim.leaving for claim in members):
                yield from (self._excess if verdicts.is_over_limit(record, pool) else self._drifted)(pool, members)

    def _drifted(self, pool: NodePool, members: list[TrackedClaim]) -> Iterator[BoundedWait]:
        for claim in members:
            event = self.record.events.get(claim.uid) if claim.latest.status.is_true(DRIFTED) else None
            blamed = event and _BLAMES_A_LIMIT.search(event.message) and f"nodepool {pool.name}" in event.message
            if blamed and not self.demand.wanting and verdicts.same_type_would_do(self.record, pool, claim):
                message = f"{claim} has drifted, and stays for its own pool's limit"
                yield BoundedWait(("drift", claim), 2 * SLACK, message)

    def _excess(self, pool: NodePool, members: list[TrackedClaim]) -> Iterator[BoundedWait]:
        record = self.record
        if record.buffers or self.demand.wanting or any(claim.unready_since for claim in members):
            return
        for claim in members if rules.allowed_disruptions(pool, EMPTY, len(members), record.now) else ():
            if (move := record.moves.get(claim.replaces)) and move.rolled_back and is_idle(record, claim):
                message = f"{claim} is left empty by a rollback, and keeps nodepool {pool.name} over its limit"
                yield BoundedWait(("excess", claim), 2 * SLACK, message)


class StaticSizeChecker(Checker, promise="Never stuck"):
    """Reports a static pool that stays away from its replicas with no reason."""

    def waits(self) -> Iterator[BoundedWait]:
        record = self.record
        for pool in record.pools.values() if record.gates.static_capacity else ():
            if pool.spec.replicas is not None and not pool.deleting and record.serves(pool.class_ref):
                members = verdicts.static_members(record, pool.name)
                if len(members) != pool.spec.replicas and not self._is_excused(pool, members):
                    message = f"nodepool {pool.name} has {len(members)} nodes for {pool.spec.replicas} replicas"
                    yield BoundedWait((pool.name, pool.spec.replicas, frozenset(members)), 2 * SLACK, message)

    def _is_excused(self, pool: NodePool, members: list[TrackedClaim]) -> bool:
        record = self.record
        if any(claim.move for claim in members):
            return True  # a move has its own deadline
        if len(members) > (pool.spec.replicas or 0):
            return all(rules.node_is_protected(claim.node) for claim in members)
        event = record.events.get(pool.metadata.uid)
        explained = event is not None and record.now - event.said_at < REASON_LASTS
        return explained or len(record.claims_in(pool.name)) >= rules.node_limit(pool)


class BufferRoomChecker(Checker, promise="Never stuck"):
    """Reports a CapacityBuffer that never gets its room, or a current status."""

    def waits(self) -> Iterator[BoundedWait]:
        record = self.record
        starting = frozenset(u for u in record.claims.values() if u.move or not (u.node and u.node.initialized))
        for buffer in record.buffers.values():
            condition, key = buffer.status.condition(PROVISIONING), (buffer.metadata.uid, record.input_at)
            if condition is None or condition.observed_generation != buffer.metadata.generation:
                yield BoundedWait((key, "status"), SLACK, f"capacitybuffer {buffer.key} has no current status")
            elif condition.reason == "RequiresNewCapacity" and "no node can be launched" not in condition.message:
                message = f"capacitybuffer {buffer.key} still waits for its room"
                yield BoundedWait((key, starting), TO_ARRIVE + SLACK, message)


class RepairChecker(Checker, promise="Never stuck"):
    """Reports an unhealthy node that is due for repair and stays."""

    def waits(self) -> Iterator[BoundedWait]:
        record = self.record
        for claim in filter(verdicts.is_unhealthy, record.claims.values()) if record.gates.node_repair else ():
            pool = claim.pool_name
            peers = [other for other in record.claims.values() if other.node and pool in ("", other.pool_name)]
            too_many = sum(map(verdicts.is_unhealthy, peers)) > verdicts.fifth_of(len(peers))
            excused = too_many or record.paused_since(pool) or claim.deleted_at
            if not (excused or verdicts.repair_blocker(record, claim)):
                yield BoundedWait(claim, SLACK, f"{claim} is due for repair and is not deleted")


class NotReadyNodeChecker(Checker, promise="Never stuck"):
    """Reports a NotReady node that stays beyond its hour, or that keeps an empty node from going."""

    def waits(self) -> Iterator[BoundedWait]:
        record = self.record
        unhealthy = [claim for claim in record.claims.values() if claim.unready_since and record.runs(claim)]
        for name in dict.fromkeys(claim.pool_name for claim in unhealthy):
            pool = record.pools.get(name)
            if pool and pool.spec.replicas is None and not record.is_blocked(pool):
                yield from self._overdue(pool, record.claims_in(name))
                yield from self._empty_but_kept(pool, record.claims_in(name))

    def _overdue(self, pool: NodePool, members: list[TrackedClaim]) -> Iterator[BoundedWait]:
        record, nodes = self.record, [claim for claim in members if claim.node and claim.node.initialized]
        unhealthy = [claim for claim in members if verdicts.is_unhealthy(claim)]
        if any(claim.leaving for claim in unhealthy) or len(unhealthy) > verdicts.fifth_of(len(nodes)):
            return
        for claim in unhealthy if all(verdicts.budgets_at(record, pool, record.now)) else ():
            if claim.unready_since and claim.node and not _is_kept(record, claim):
                key = "hour", claim, claim.node.status.condition("Ready"), len(unhealthy)
                yield BoundedWait(key, verdicts.NOT_READY_FOR + SLACK, f"{claim} stays NotReady and is not deleted")

    def _empty_but_kept(self, pool: NodePool, members: list[TrackedClaim]) -> Iterator[BoundedWait]:
        record, quiet_for = self.record, parse_time_limit(pool.spec.disruption.consolidate_after)
        leaving = any(claim.leaving for claim in members)
        if quiet_for is None or leaving or not verdicts.budgets_at(record, pool, record.now)[0]:
            return
        unhealthy = tuple(claim for claim in members if claim.unready_since)
        for claim in members if not (record.buffers or self.demand.wanting) else ():
            if is_idle(record, claim):
                limit = quiet_for + rules.timeout(pool, "drain-timeout") + SLACK
                message = f"{claim} is empty, and stays while {unhealthy[0]} is NotReady"
                yield BoundedWait(("empty", claim, unhealthy), limit, message)


def is_idle(record: ClusterHistory, claim: TrackedClaim) -> bool:
    """Whether the node is Ready and empty, and nothing on it or its claim asks for it to stay."""
    node, pods = claim.node, record.pods_on(claim.node)
    if not (node and node.initialized and node.ready) or claim.leaving or _is_protected(record, claim):
        return False
    backs_off = keys.BACKOFF in claim.latest.metadata.annotations
    return not (backs_off or any(pod.is_workload or record.pdbs_over(pod) for pod in pods))


def _is_protected(record: ClusterHistory, claim: TrackedClaim) -> bool:
    pods = record.pods_on(claim.node)
    return rules.node_is_protected(claim.node) or any(rules.asks_not_to_be_disrupted(pod, record.now) for pod in pods)


def _is_kept(record: ClusterHistory, claim: TrackedClaim) -> bool:
    """Whether something on a NotReady node keeps it beyond its hour."""
    if _is_protected(record, claim) or verdicts.local_volume_on(record, claim):
        return True
    pods = [pod for pod in record.pods_on(claim.node) if pod.is_workload and not (pod.deleting or pod.finished)]
    if any(_pdb_refuses(record, pod) for pod in pods):
        return True
    if rules.setting(record.pool_of(claim), "consolidate-bare-pods") == "true":
        return False
    at_risk = (pod for pod in pods if pod.metadata.annotations.get(rules.SAFE_TO_EVICT) != "true")
    return any(record.owners.would_lose_work(pod, pods) for pod in at_risk)


def _pdb_refuses(record: ClusterHistory, pod: Pod) -> bool:
    if pod.status.phase == "Pending" or not (pdbs := record.pdbs_over(pod)):
        return False
    spec, status = pdbs[0].spec, pdbs[0].status
    spared = spec.unhealthy_pod_eviction_policy == "AlwaysAllow" or status.current_healthy >= status.desired_healthy > 0
    return len(pdbs) > 1 or (status.disruptions_allowed <= 0 and (pod.ready or not spared))
