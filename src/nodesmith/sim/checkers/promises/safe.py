"""Safe: budgets, limits, weights, PDBs and do-not-disrupt are obeyed, and what is not ours is left alone."""

from collections import Counter, defaultdict
from datetime import datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.core.duration import parse_time_limit
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import format_quantity
from nodesmith.api.core.selectors import satisfied
from nodesmith.api.core.taints import DISRUPTED_TAINT, among, tolerated, undeclared_taints
from nodesmith.api.karpenter import DRIFTED, EMPTY, INITIALIZED, NodeClaim
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.record import rules, verdicts
from nodesmith.sim.checkers.record.cluster import STALE, ClusterHistory, TrackedClaim, TrackedMove
from nodesmith.sim.observer import CONTROLLER, WORKLOADS, ApiChange, VirtualMachine

_KEYS = (keys.INSTANCE_TYPE, keys.ZONE, keys.CAPACITY_TYPE)


class PoolBudgetChecker(Checker, promise="Safe"):
    """Reports a move that starts beyond its pool's disruption budget."""

    def start(self) -> None:
        # All three are by pool, and hold only initialized nodes that still have a Node object.
        self._members: dict[str, set[TrackedClaim]] = defaultdict(set)
        self._unavailable_since: dict[str, dict[TrackedClaim, datetime]] = defaultdict(dict)
        self._departures: dict[str, list[datetime]] = defaultdict(list)

    def changed(self, change: ApiChange) -> None:
        obj, record = change.new or change.old, self.record
        if isinstance(obj, Node):
            claim = record.by_provider_id.get(obj.spec.provider_id)
        elif isinstance(obj, NodeClaim):
            claim = record.by_uid.get(obj.metadata.uid)
        else:
            return
        if claim:
            self._follow(claim, claim.pool_name)

    def marked(self, claim: TrackedClaim, move: TrackedMove) -> None:
        record, name = self.record, claim.pool_name
        lately = record.known_until
        departures = self._departures[name] = [at for at in self._departures[name] if at >= lately]
        nodes = len(self._members[name]) + len(departures)
        versions = record.recent_pools(name)
        if not versions:
            self.report(f"{claim} was chosen for disruption, but has no pool")
            return
        moments = lately, record.now

        def budget(reason: str) -> float:
            return max(rules.allowed_disruptions(p, reason, nodes, at) for p in versions for at in moments)

        allowed, unavailable = budget(move.reason), self._unavailable_since[name]
        if len(unavailable) < allowed:
            return
        timed_out_by = record.now - min(rules.timeout(pool, "drain-timeout") for pool in versions) + STALE
        going = 1 + sum(
            (other.move is not None or since < lately)
            and not (move.reason == EMPTY and other.deleted_at is not None and other.deleted_at < timed_out_by)
            and not (other.move is None and self._no_longer_counts(other, move, timed_out_by))
            for other, since in unavailable.items()
            if other is not claim
        )
        # One plan's marks are written in any order, so its moves for other reasons may have been chosen after this one.
        same_plan = (other.move for other in unavailable if other.move and other.move.planned_at == move.planned_at)
        later = [other.reason for other in same_plan if move.planned_at and other.reason != move.reason]
        if going - len(later) > allowed or going > max(map(budget, {move.reason, *later})):
            self.report(f"with {claim}, nodepool {name} has {going} going; its {move.reason} budget is {allowed}")

    def _no_longer_counts(self, claim: TrackedClaim, move: TrackedMove, timed_out_by: datetime) -> bool:
        """Whether it has been NotReady for its drain timeout, and so no longer counts against this move."""
        if claim.unready_since is None or claim.unready_since >= timed_out_by:
            return False
        pods = (pod for pod in self.record.pods_on(claim.node) if pod.is_workload and not pod.deleting)
        return move.reason == EMPTY or not any(map(rules.comes_back, pods))

    def _follow(self, claim: TrackedClaim, pool: str) -> None:
        members, node = self._members[pool], claim.node
        if node and node.initialized:
            members.add(claim)
        elif claim in members:
            members.remove(claim)
            self._departures[pool].append(self.record.now)
        if node and claim in members and (claim.leaving or not node.ready):
            self._unavailable_since[pool].setdefault(claim, self.record.now)
        else:
            self._unavailable_since[pool].pop(claim, None)


class PoolLimitChecker(Checker, promise="Safe"):
    """Reports a launch that takes a pool over its limits."""

    def launched(self, machine: VirtualMachine) -> None:
        record = self.record
        claim = record.by_uid.get(machine.instance.claim_uid)
        if claim is None or not claim.bought or claim.leaving:
            return
        name, planned = claim.pool_name, claim.seen_at - STALE
        limits = [verdicts.limits_of(pool) for pool in record.pool_versions(name, planned)]
        if not limits or not all(limits):
            return
        members = [o for o in verdicts.running_claims(record, name) if o.bought or o.seen_at <= claim.seen_at]
        # A node that is on its way out has left its share to its replacement.
        staying = [other for other in members if not other.move and other.rolled_back_at < planned]
        if excess := self._excess(claim, staying, limits):
            self.report(f"with {claim}, nodepool {name} has {excess}")
        elif not record.is_static(claim):
            self._check_surge(claim, [o for o in members if o.seen_at <= claim.seen_at], limits)

    def _check_surge(self, claim: TrackedClaim, members: list[TrackedClaim], limits: list[dict[str, int]]) -> None:
        """Reports a pool that, with the sources of moves, is over its limit by more than one move's replacements."""
        name, moves = claim.pool_name, self.record.moves
        unfinished = (moves.get(other.replaces) for other in members if other.replaces != claim.replaces)
        surges = {move.id for move in unfinished if move and (move.undecided or move.rolled_back)}
        if claim.replaces:
            surges = {id_ for id_ in surges if not (moves[id_].rolled_back and self._lowered_since(name, moves[id_]))}
            before = [other for other in members if other.replaces != claim.replaces]
            if (own := moves.get(claim.replaces)) and own.planned is not None and claim.latest.name not in own.planned:
                # A move that is under way may have taken what a rollback left for its own replacement.
                surges = {id_ for id_ in surges if not moves[id_].rolled_back}
            # Of the moves of one plan, one that passes no limit by itself may have come first.
            peers = {id_ for id_ in surges if own and moves[id_].began == own.began}
            if peers and not self._excess(claim, [other for other in members if other.replaces not in peers], limits):
                return
            without = [other for other in before if other.replaces not in surges]
            if (excess := self._excess(claim, before, limits)) and not self._excess(claim, without, limits):
                self.report(f"{claim} is a replacement, though another move had left nodepool {name} with {excess}")
            return
        choices = [[other for other in members if other.replaces != move] for move in sorted(surges)] or [members]
        if all(excesses := [self._excess(claim, counted, limits) for counted in choices]):
            self.report(f"with {claim} and the sources of moves, nodepool {name} has {excesses[0]}")

    def _lowered_since(self, name: str, move: TrackedMove) -> bool:
        """Whether the user has lowered the pool's limit since, so that a replacement may be the way back."""
        now = verdicts.limits_of(self.record.pools[name]) if name in self.record.pools else {}
        former = map(verdicts.limits_of, self.record.pool_versions(name, move.began - STALE))
        return any(resource not in then or most < then[resource] for then in former for resource, most in now.items())

    def _excess(self, claim: TrackedClaim, counted: list[TrackedClaim], limits: list[dict[str, int]]) -> str:
        """Describes the excess, if the claims pass every recent version of the limits in something this one has."""
        record = self.record
        usage, added = verdicts.usage_of(record, counted), verdicts.usage_of(record, [claim])
        if record.overlays_changed_at >= claim.seen_at - STALE:
            del added[verdicts.MICRODOLLARS]
        over = [[r for r, most in limit.items() if added[r] and usage[r] > most] for limit in limits]
        if not all(over):
            return ""
        resource = over[0][0]
        used, most = (format_quantity(amounts[resource], resource) for amounts in (usage, limits[0]))
        return f"{used} {resource}; its limit is {most}"


class StaticLimitChecker(Checker, promise="Safe"):
    """Reports a launch over a static pool's node limit, which counts the nodes that are leaving too."""

    def bought(self, claim: TrackedClaim) -> None:
        record, name = self.record, claim.pool_name
        if verdicts.recent_replicas(record, claim):
            most = max(map(rules.node_limit, record.recent_pools(name)))
            if (count := len(record.claims_in(name))) > most:
                self.report(f"with {claim}, static nodepool {name} has {count} nodes; its limit is {most:g}")


class PoolWeightChecker(Checker, promise="Safe"):
    """Reports a consolidation that takes pods to a lighter pool when their own could keep them."""

    def bought(self, claim: TrackedClaim) -> None:
        record = self.record
        move, target = record.moves.get(claim.replaces), record.pool_of(claim)
        if move is None or not move.consolidates or target is None:
            return
        sources = [record.by_uid[uid] for uid in move.sources]
        for source in sources:
            pools = list(record.pool_versions(source.latest.pool_name, move.began - STALE))
            if len(pools) != 1 or (pools[0].spec.weight or 0) <= (target.spec.weight or 0):
                return
            if source.latest.status.is_true(DRIFTED) or not verdicts.same_type_would_do(record, pools[0], source):
                return
        heavy = sources[0].pool_name
        self.report(f"move {move.id} buys {claim} in nodepool {target.name} for pods that the heavier {heavy} can keep")


class ReservationChecker(Checker, promise="Safe"):
    """Reports more claims or instances than a capacity reservation has room for."""

    def bought(self, claim: TrackedClaim) -> None:
        """Reports a claim for a full reservation. The cloud would refuse it, so no instance shows the fault."""
        record = self.record
        if not _needs_a_reservation(claim) or not (allowed := self._allowed(claim)):
            return
        claims = record.claims.values()
        launched = (record.machines[o.uid] for o in claims if o.latest.status.provider_id and record.runs(o))
        taken = Counter[tuple[str, ...]](machine.offering for machine in launched)
        left = sum(max(0, size - taken[key]) for key, size in allowed.items())
        waiting = (o for o in claims if not (o.latest.status.provider_id or o.deleted_at) and _needs_a_reservation(o))
        if (wanted := sum(self._allowed(other).keys() <= allowed.keys() for other in waiting)) > left:
            self.report(f"with {claim}, {wanted} claims wait for the {left} places that their reservations have left")

    def launched(self, machine: VirtualMachine) -> None:
        record = self.record
        if machine.offering.capacity_type == keys.RESERVED and machine.offering in (sizes := record.reservations()):
            used = sum(m.offering == machine.offering and m.gone_at is None for m in record.machines.values())
            if used > (size := sizes[machine.offering]):
                self.report(f"{used} instances run in the reservation {'/'.join(machine.offering)}, of {size} places")

    def _allowed(self, claim: TrackedClaim) -> dict[tuple[str, ...], int]:
        requirements = [r for r in claim.latest.spec.requirements if r.key in _KEYS]
        sizes = self.record.reservations().items()
        return {key: size for key, size in sizes if satisfied(requirements, dict(zip(_KEYS, key, strict=True)))}


class ProtectionChecker(Checker, promise="Safe"):
    """Reports a disruption that ignores a PDB, do-not-disrupt, a pause or a grace period."""

    def start(self) -> None:
        self._repaired: set[TrackedClaim] = set()
        self._pinned: set[str] = set()  # pods whose template names the node, and so come back whatever its taints

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(old, NodeClaim) and isinstance(new, NodeClaim) and change.author == CONTROLLER:
            self._check_deadline(old, new)
        elif old is None and isinstance(new, Pod) and new.spec.node_name and change.author == WORKLOADS:
            self._pinned.add(new.metadata.uid)

    def marked(self, claim: TrackedClaim, move: TrackedMove) -> None:
        if self.record.known_paused(claim.pool_name):
            self.report(f"{claim} was chosen for disruption during a pause")
        if self.record.node_known_protected(claim.node):
            self.report(f"{claim} was chosen for disruption despite its do-not-disrupt")
        if claim.removed_unready:
            if self.record.runs(claim) and (blocker := verdicts.removal_blocker(self.record, claim)):
                self.report(f"{claim} is NotReady and was chosen for disruption, though {blocker}")
            return
        if move.consolidates and self.record.is_static(claim):
            self.report(f"{claim} belongs to a static pool, and was chosen for consolidation")
        for pod in self.record.pods_on(claim.node) if move.consolidates else ():
            if pod.spec.resource_claims and pod.is_workload and not pod.deleting and self._settled(pod):
                self.report(f"{claim} was chosen for consolidation, though pod {pod.key} claims devices")
        drifted = move.reason == DRIFTED or (move.reason == EMPTY and claim.latest.status.is_true(DRIFTED))
        if drifted and claim.has_grace_period:
            return
        for pod in self.record.pods_on(claim.node):
            if self.record.pod_known_protected(pod) and self._settled(pod):
                self.report(f"{claim} was chosen for disruption despite do-not-disrupt on pod {pod.key}")

    def deleted(self, claim: TrackedClaim) -> None:
        record, node = self.record, claim.node
        wanted = claim.used or record.is_static(claim) or verdicts.is_unhealthy(claim) or record.buffers
        works = node and wanted and claim.latest.status.is_true(INITIALIZED) and record.runs(claim)
        if node and undeclared_taints(node.spec.taints, claim.latest.spec.all_taints):
            started = (pod for pod in record.pods_on(node) if node.ready or pod.status.phase != "Pending")
            works = works and any(pod.is_workload for pod in started)
        if not works or claim.move or self._may_expire(claim) or is_surplus(record, claim):
            return
        if not verdicts.is_unhealthy(claim):
            self.report(f"{claim} was deleted in working order, in no move and so under no budget")
        elif not (blocker := verdicts.repair_blocker(record, claim)):
            self._repaired.add(claim)
        elif not (other_blocker := verdicts.removal_blocker(record, claim)):
            claim.removed_unready = True
        else:
            self.report(f"{claim} was deleted as unhealthy, though {blocker}, and {other_blocker}")

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        claim = self.record.claim_on(pod.spec.node_name)
        if claim is None or not self.record.runs(claim) or pod.finished or self._forced(claim, rules.grace(pod)):
            return
        verb = "evicted" if evicted else "deleted"
        if self.record.pod_known_protected(pod):
            self.report(f"pod {pod.key} was {verb} despite its do-not-disrupt")
        elif not evicted and not self._may_override_pdbs(claim, pod) and (pdb := self._blocking_pdb(pod)):
            self.report(f"pod {pod.key} was deleted despite PodDisruptionBudget {pdb}")
        elif pod.detached_from:
            return  # whatever has become of its move, it must be put back or ended
        elif claim.move and claim.deleted_at is None and self.record.known_paused(claim.pool_name):
            self.report(f"pod {pod.key} was {verb} by a move during a pause")
        elif not claim.leaving and claim.rolled_back_at < self.record.now - rules.ROUNDING:
            self.report(f"pod {pod.key} was {verb} from {claim}, which is not leaving")

    def terminating(self, machine: VirtualMachine) -> None:
        claim = self.record.by_uid.get(machine.instance.claim_uid)
        if claim is None or not self.record.exists(claim):
            return  # nobody vouches for it any more, so garbage collection takes it
        if claim.deleted_at is None:
            self.report(f"the instance of {claim} was terminated, though the claim is not deleted")
        elif not self._forced(claim, timedelta()):
            for pod in self.record.pods_on(claim.node):
                if pod.is_workload and not pod.deleting and self._deserved_eviction(pod):
                    self.report(f"the instance of {claim} was terminated under pod {pod.key}")
                    return

    def _check_deadline(self, old: NodeClaim, new: NodeClaim) -> None:
        """Reports a drain's deadline being brought forward for anything but a repair, since it allows force."""
        before, after, claim = rules.forced_end(old), rules.forced_end(new), self.record.by_uid.get(new.metadata.uid)
        if not (after and claim and old.deleting == new.deleting) or (before and before <= after + rules.ROUNDING):
            return
        works = self.record.runs(claim) and claim.node and claim not in self._repaired
        if works and (blocker := verdicts.repair_blocker(self.record, claim)):
            self.report(f"{claim} lost its grace period, though {blocker}")

    def _may_expire(self, claim: TrackedClaim) -> bool:
        record, pools = self.record, self.record.recent_pools(claim.pool_name) or (None,)
        overdue = any(rules.overdue(claim.latest, pool, record.now) for pool in pools)
        return overdue and not record.known_paused(claim.pool_name)

    def _deserved_eviction(self, pod: Pod) -> bool:
        """Whether the pod had to go first. One that can return to a tainted node need not, unless protected."""
        if tolerated(DISRUPTED_TAINT, pod.spec.tolerations) or pod.metadata.uid in self._pinned:
            return self.record.pod_known_protected(pod) and self._settled(pod)
        return True

    def _forced(self, claim: TrackedClaim, notice: timedelta) -> bool:
        end = rules.forced_end(claim.latest)
        return end is not None and self.record.now >= end - notice - rules.ROUNDING

    def _may_override_pdbs(self, claim: TrackedClaim, pod: Pod) -> bool:
        objects = pod, *self.record.pdbs_over(pod)
        if any(obj.metadata.annotations.get(keys.MOVED_BY_OPERATOR) == "true" for obj in objects):
            return False
        for pool in self.record.recent_pools(claim.pool_name):
            unready_goes = not pod.ready and parse_time_limit(rules.setting(pool, "delete-unready-after")) is not None
            if unready_goes or rules.setting(pool, "on-drain-timeout") == "Force":
                return True
        return False

    def _blocking_pdb(self, pod: Pod) -> str:
        pdbs = self.record.pdbs_over(pod) if pod.ready else []
        return next((pdb.key for pdb in pdbs if pdb.status.disruptions_allowed <= 0), "")

    def _settled(self, pod: Pod) -> bool:
        return pod.status.start_time is not None and pod.status.start_time < self.record.known_until


class ForeignNodeChecker(Checker, promise="Safe"):
    """Reports the controller touching a node or claim that is not ours."""

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if change.author != CONTROLLER or old is None:
            return
        if isinstance(old, NodeClaim) and old.metadata.uid not in self.record.by_uid:
            self.report(f"nodeclaim {old.name} belongs to another provider, and was changed")
        elif isinstance(old, Node) and old.spec.provider_id not in self.record.by_provider_id:
            if not old.deleting and (new is None or new.deleting):
                self.report(f"node {old.name} is not ours, and was deleted")
            elif isinstance(new, Node) and among(DISRUPTED_TAINT, set(new.spec.taints) - set(old.spec.taints)):
                self.report(f"node {old.name} is not ours, and was tainted for disruption")

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        name = pod.spec.node_name
        if name in self.record.nodes and self.record.claim_on(name) is None:
            self.report(f"pod {pod.key} was removed from node {name}, which is not ours")


def is_surplus(record: ClusterHistory, claim: TrackedClaim) -> bool:
    """Whether a static pool's scale-down calls for this claim's deletion, which has just begun."""
    wanted = verdicts.recent_replicas(record, claim)
    if not (wanted and record.gates.static_capacity) or record.node_known_protected(claim.node):
        return False
    lately = record.known_until
    # What others have only just deleted, the controller may still count.
    others = (other for other in record.by_uid.values() if other.pool_name == claim.pool_name)
    counted = (o for o in others if o is claim or o.deleted_at is None or (o.deleted_at >= lately and not o.removed))
    return sum(1 for _ in counted) > min(wanted)


def _needs_a_reservation(claim: TrackedClaim) -> bool:
    capacity_types = (r for r in claim.latest.spec.requirements if r.key == keys.CAPACITY_TYPE and r.operator == "In")
    return any(r.values == (keys.RESERVED,) for r in capacity_types)
