"""Watches whether a roll's pods become Ready again on the new nodes, and halts the roll when they do not."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import FAILURES_TO_HALT, FailedNode, RollRecord, UnreadyPod, encode
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.pods import Pod
from nodesmith.api.karpenter import DRIFTED, NodeClaim, NodePool
from nodesmith.api.pool_settings import pool_settings
from nodesmith.controllers.disruption.successors import SuccessorTracker, lineage_of, was_just_bound
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue, until_current
from nodesmith.planning.nodes.drift import DAEMON_SET_DRIFTED, EXPIRED, recorded_drift
from nodesmith.planning.rules.rolls import RollHealth, halt_of, roll_of, template_of

SAY_AGAIN_AFTER = timedelta(minutes=30)  # the server keeps an event for an hour
RECORD_AFTER = timedelta(seconds=10)  # a check that is over sooner is not worth two writes to the pool


@dataclass
class _ReadinessCheck:
    """The check that the pods which came to one new node become Ready."""

    claim: NodeClaim
    began: datetime
    awaited: dict[str, tuple[str, datetime]] = field(default_factory=dict)
    """By UID, the key of each pod that is not Ready yet, and when it was bound."""
    any_ready: bool = False


class _FailedPod(NamedTuple):
    """An awaited pod that will never be Ready, such as one that the kubelet rejected. Its successor takes its place."""

    claim: NodeClaim
    since: datetime
    due: datetime


@dataclass
class _Roll:
    """The readiness checks of one pool."""

    checks: dict[str, _ReadinessCheck] = field(default_factory=dict)
    """By node."""
    passed: set[str] = field(default_factory=set)
    """The names of their claims."""
    last_pass: datetime | None = None
    verdicts: list[FailedNode | None] = field(default_factory=list)
    """Those that the pool's record does not have yet. None is a pass."""

    @property
    def unproven(self) -> list[_ReadinessCheck]:
        return [check for check in self.checks.values() if self.last_pass is None or check.began >= self.last_pass]

    @property
    def record_after(self) -> timedelta:
        """How long a check runs unrecorded. A small pool's last old node depends on the first, so those never do."""
        return RECORD_AFTER if self.passed else timedelta()


class RollHealthTracker:
    """Judges each new node of a roll by its pods' readiness, and records the failures on the pool."""

    def __init__(self, ctx: Context, successors: SuccessorTracker, on_verdict: Callable[[], None]) -> None:
        self._ctx, self._on_verdict = ctx, on_verdict
        self._rolls: defaultdict[str, _Roll] = defaultdict(_Roll)
        self._check_of: dict[str, _ReadinessCheck] = {}  # by pod UID
        self._failed: defaultdict[str, dict[str, _FailedPod]] = defaultdict(dict)  # by lineage and pod UID
        self._successors = successors
        self._queue = WorkQueue(ctx, "disruption.roll", self._reconcile, workers=1)
        self._halted = ctx.metrics.gauge("nodesmith_roll_halted", "1 while a pool's roll is halted.", ["nodepool"])

    async def run(self) -> None:
        store = self._ctx.store
        store.subscribe(kinds.POD, self._on_pod)
        await until_current(self._ctx)
        self._recall()
        store.subscribe(kinds.NODE_POOL, lambda old, new: self._queue.add(pool.name) if (pool := new or old) else None)
        store.subscribe(kinds.NODE_CLAIM, self._on_claim)
        store.subscribe(self._ctx.provider.class_kind, lambda old, new: self._on_class())
        await self._queue.run()

    def by_pool(self) -> dict[str, RollHealth]:
        def summary(pool: str, roll: _Roll) -> RollHealth:
            undecided = len(roll.checks) + sum(map(self._is_forced_out, self._ctx.store.claims_in(pool)))
            passed = sum(not self._is_outdated(claim) for claim in roll.passed)
            return RollHealth(passed, undecided, len(roll.unproven) + sum(map(bool, roll.verdicts)))

        return {pool: summary(pool, roll) for pool, roll in self._rolls.items()}

    def note_unusable(self, claim: NodeClaim, why: str) -> None:
        if not self._has_failed(claim):
            self._rolls[claim.pool_name].verdicts.append(FailedNode(claim.name, claim.status.image_id, why))
            self._queue.add(claim.pool_name)

    def _has_failed(self, claim: NodeClaim) -> bool:
        record = (pool := self._ctx.store.get(kinds.NODE_POOL, claim.pool_name)) and roll_of(pool)
        return any(failure.claim == claim.name for failure in record.failures) if record else False

    def _is_forced_out(self, claim: NodeClaim) -> bool:
        """Whether the claim's move is over, but its pods have yet to try the new nodes."""
        if not (claim.deleting and claim.spec.termination_grace_period and claim.status.is_true(DRIFTED)):
            return False
        return any(pod.is_workload and pod.ready for pod in self._ctx.store.pods_on(claim.status.node_name))

    def _recall(self) -> None:
        """Takes up the checks that an earlier controller left open."""
        store = self._ctx.store
        records = filter(None, map(roll_of, store.all(kinds.NODE_POOL)))
        since = {pod.uid: pod.since for record in records for pod in record.unready}
        for pod in (pod for pod in store.all(kinds.POD) if pod.metadata.uid in since and pod.status.phase != "Failed"):
            if (node := store.get(kinds.NODE, pod.spec.node_name)) and (claim := store.claim_of(node)):
                self._await(pod, claim, min(since[pod.metadata.uid], self._ctx.clock.now()))

    def _await(self, pod: Pod, claim: NodeClaim, since: datetime) -> None:
        if not self._has_failed(claim):
            checks = self._rolls[claim.pool_name].checks
            node = claim.status.node_name or pod.spec.node_name
            began = min(since, self._ctx.clock.now())
            check = self._check_of[pod.metadata.uid] = checks.setdefault(node, _ReadinessCheck(claim, began))
            check.awaited[pod.metadata.uid] = pod.key, since
            self._queue.add(claim.pool_name)
            self._observe(pod.metadata.uid, pod)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old is not None:
            self._observe(old.metadata.uid, new if new and new.metadata.uid == old.metadata.uid else None)
        if new and self._failed and was_just_bound(old, new) and self._hand_on_to(new):
            return
        if (bound := self._successors.observe_roll(old, new)) and new:
            self._await(new, *bound)

    def _hand_on_to(self, pod: Pod) -> bool:
        """Whether the pod succeeds a failed one. Wherever it is bound, it keeps that one's check and deadline."""
        if not (predecessors := self._failed.get(lineage_of(pod))):
            return False
        uid, failed = predecessors.popitem()
        self._await(pod, failed.claim, failed.since)
        if (check := self._check_of.get(pod.metadata.uid)) and uid in check.awaited:
            check.awaited[pod.metadata.uid] = check.awaited[uid]  # a failure names the pod that was on the node
        self._observe(uid, None)
        return True

    def _prune_failed_pods(self) -> None:
        now, known, self._failed = self._ctx.clock.now(), self._failed, defaultdict(dict)
        for lineage, pods in known.items():
            if current := {uid: failed for uid, failed in pods.items() if now < failed.due}:
                self._failed[lineage] = current

    def _observe(self, uid: str, pod: Pod | None) -> None:
        if (check := self._check_of.get(uid)) is None:
            return
        if pod is None or pod.ready or pod.deleting or pod.status.phase == "Succeeded":
            here = check.claim.status.node_name
            check.any_ready |= pod is not None and not pod.deleting and here in ("", pod.spec.node_name)
            del self._check_of[uid], check.awaited[uid]
            self._queue.add(check.claim.pool_name)
        elif pod.status.phase == "Failed":
            since, pool = check.awaited[uid][1], self._ctx.store.get(kinds.NODE_POOL, check.claim.pool_name)
            due = since + pool_settings(pool).roll_ready_timeout
            self._failed[lineage_of(pod)][uid] = _FailedPod(check.claim, since, due)

    def _on_claim(self, old: NodeClaim | None, new: NodeClaim | None) -> None:
        was_drifted, is_drifted = (claim is not None and claim.status.is_true(DRIFTED) for claim in (old, new))
        if was_drifted != is_drifted and (claim := new or old):
            self._queue.add(claim.pool_name)

    def _on_class(self) -> None:
        for pool in self._ctx.store.all(kinds.NODE_POOL):
            if keys.ROLL in pool.metadata.annotations:
                self._queue.add(pool.name)

    async def _reconcile(self, name: str) -> timedelta | None:
        ctx, roll = self._ctx, self._rolls[name]
        pool = ctx.store.get(kinds.NODE_POOL, name)
        timeout = pool_settings(pool).roll_ready_timeout
        self._judge(roll, timeout)
        self._successors.prune_rolls()
        self._prune_failed_pods()
        unrecorded = [due for check in roll.unproven if (due := check.began + roll.record_after) > ctx.clock.now()]
        halt = None
        if pool is not None and ctx.manages(pool):
            pool = await self._write(pool, roll)
            if (halt := halt_of(pool)) and ctx.events.warning(kinds.NODE_POOL, pool, halt.code, halt.message):
                ctx.log.warning("halted a roll", NodePool={"name": name}, why=halt.message, fix=halt.fix)
        self._halted.labels(name).set(halt is not None)
        if roll.passed and not any(claim.status.is_true(DRIFTED) for claim in ctx.store.claims_in(name)):
            roll.passed.clear()  # the next roll has to prove itself afresh
        ends = [bound + timeout for check in roll.checks.values() for _, bound in check.awaited.values()]
        return min(ends + unrecorded) - ctx.clock.now() if ends else SAY_AGAIN_AFTER if halt else None

    def _judge(self, roll: _Roll, timeout: timedelta) -> None:
        now = self._ctx.clock.now()
        for node, check in list(roll.checks.items()):
            late = next((key for key, bound in check.awaited.values() if now >= bound + timeout), None)
            outdated = self._is_outdated(check.claim.name)  # its fate says nothing of what is launched now
            if check.awaited and late is None and not outdated:
                continue
            del roll.checks[node]
            for uid in check.awaited:
                del self._check_of[uid]
            if late and not outdated:
                what = f"{late} was not Ready after {format_duration(timeout)}, on {node}"
                roll.verdicts.append(FailedNode(check.claim.name, check.claim.status.image_id, what))
            elif check.any_ready and not check.awaited:
                roll.passed.add(check.claim.name)
                roll.last_pass = now
                roll.verdicts.append(None)
            self._on_verdict()

    async def _write(self, pool: NodePool, roll: _Roll) -> NodePool:
        ctx, verdicts = self._ctx, list(roll.verdicts)
        node_class = ctx.store.get(ctx.provider.class_kind, pool.class_ref.name)
        record = roll_of(pool)
        fresh = RollRecord(1, template_of(pool), node_class.metadata.generation if node_class else 0, ())
        if record and (record.class_generation != fresh.class_generation or self._is_superseded(record)):
            record, roll.passed = None, set()
        record = record or fresh
        for verdict in verdicts:
            if not record.halted:
                record = msgspec.structs.replace(record, failures=(*record.failures, verdict) if verdict else ())
        record = msgspec.structs.replace(record, unready=self._unready(roll))
        text = encode(record) if record.failures or record.unready else None
        if text != pool.metadata.annotations.get(keys.ROLL):
            metadata = {"resourceVersion": pool.metadata.resource_version, "annotations": {keys.ROLL: text}}
            pool = await ctx.api.patch(kinds.NODE_POOL, pool.name, {"metadata": metadata})
        del roll.verdicts[: len(verdicts)]
        return pool

    def _unready(self, roll: _Roll) -> tuple[UnreadyPod, ...]:
        lasting = (check for check in roll.unproven if check.began + roll.record_after <= self._ctx.clock.now())
        # The last of a node's pods to land tends to be the last to become Ready, which saves writes.
        pods = (next(reversed(check.awaited.items())) for check in lasting if check.awaited)
        return tuple(UnreadyPod(uid, since) for uid, (_, since) in pods)[:FAILURES_TO_HALT]

    def _is_superseded(self, record: RollRecord) -> bool:
        return any(self._is_outdated(failure.claim) for failure in record.failures)

    def _is_outdated(self, claim_name: str) -> bool:
        """Whether the pool would now launch something else, such as a newer image."""
        claim = self._ctx.store.get(kinds.NODE_CLAIM, claim_name)
        drift = recorded_drift(claim) if claim else None
        return drift is not None and drift.code not in (EXPIRED, DAEMON_SET_DRIFTED)
