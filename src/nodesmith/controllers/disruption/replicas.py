"""Each workload's replicas, and which of them a drain has on their way."""

from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.core.taints import DISRUPTED_TAINT, among
from nodesmith.api.pool_settings import PoolSettings, pool_settings
from nodesmith.controllers.disruption.detacher import PodDetacher
from nodesmith.controllers.disruption.marks import managed_claim
from nodesmith.controllers.disruption.successors import UNKNOWN_OWNER_TIMEOUT, ExpectedSuccessor, ExpectedSuccessors
from nodesmith.controllers.runtime.context import Context
from nodesmith.kube.store import ObjectIndex
from nodesmith.planning.rules.departures import Departure, Departures, Displaced, DrainTerms, Replicas, serves
from nodesmith.planning.rules.drain import keeps_its_name
from nodesmith.planning.rules.eviction import EvictionVerdict
from nodesmith.planning.rules.lost_work import runs_to_completion

KUBERNETES_REACTS_WITHIN = timedelta(seconds=10)  # its ReplicaSet and quota controllers


class ReplicaTracker:
    """Follows the replicas that any drain has displaced, until their successors are Ready."""

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._started = ctx, ctx.clock.now()
        self.detacher = PodDetacher(ctx)
        self.on_ready: Callable[[], None] = lambda: None
        """Called when a displaced replica has a Ready successor."""
        self._active = ObjectIndex[Pod](lambda pod: workload_of(pod) if _is_replica(pod) else "")
        self._displaced: dict[str, ExpectedSuccessors] = {}  # by workload
        self._asked: dict[str, Departure] = {}  # by UID, while the request is in flight
        self._put_back: dict[str, datetime] = {}  # by workload, until when its ReplicaSet may have yet to react
        self._detached: dict[str, tuple[Pod, datetime | None]] = {}  # by UID, and until when once it is no longer there
        ctx.store.subscribe(kinds.POD, self._active.update)
        ctx.store.subscribe(kinds.POD, self._on_pod)

    def departures(self, terms: DrainTerms) -> Departures:
        """Returns the rules as of now."""
        now = self._ctx.clock.now()
        self._detached = {uid: (pod, until) for uid, (pod, until) in self._detached.items() if not until or now < until}
        detached = [*(pod for pod, _ in self._detached.values()), *(d.pod for d in self._asked.values() if d.detaches)]
        terms = replace(terms, denials=self.detacher.denials, detached=detached)
        return Departures(self.detacher.rules(), partial(self._replicas, began=terms.began), self.verdict_on, terms)

    @contextmanager
    def asking(self, departures: Iterable[Departure]) -> Iterator[None]:
        """Counts the pods as on their way while they are told to go. Enter it before any await after deciding."""
        asked = {departure.pod.metadata.uid: departure for departure in departures}
        self._asked |= asked
        try:
            yield
        finally:
            for uid in asked:
                self._asked.pop(uid, None)

    def active(self, workload: str) -> list[Pod]:
        """Returns its pods that have not been told to go, and those that are detached."""
        return self._active[workload]

    def siblings_of(self, pod: Pod) -> list[Pod]:
        return [other for other in self._active[workload_of(pod)] if other.controller and other.key != pod.key]

    def verdict_on(self, pod: Pod) -> EvictionVerdict:
        return EvictionVerdict(pod, self._ctx.store.all(kinds.PDB), self._ctx.clock.now(), self.settings_of(pod))

    def settings_of(self, pod: Pod) -> PoolSettings:
        claim = managed_claim(self._ctx, pod.spec.node_name)
        return pool_settings(self._ctx.store.get(kinds.NODE_POOL, claim.pool_name) if claim else None)

    def needs_load_balancers(self, node_name: str) -> bool:
        """Whether a Service that sends traffic only to its pods' own nodes has none left but nodes that are going."""
        store = self._ctx.store
        local = [s for s in store.all(kinds.SERVICE) if s.spec.external_traffic_policy == "Local" and s.spec.selector]
        pods = (pod for pod in (store.pods_on(node_name) if local else ()) if pod.ready and _is_replica(pod))
        return any(
            service.metadata.namespace == pod.metadata.namespace
            and service.spec.selector.items() <= pod.metadata.labels.items()
            and not any(map(self._stays_ready, self.siblings_of(pod)))
            for pod in pods
            for service in local
        )

    def sibling_leaving(self, node_name: str, deleted: Container[str]) -> Pod | None:
        """Returns a pod of the node whose Ready siblings are all on `deleted` nodes, or on their way from them."""
        for pod in filter(serves, self._ctx.store.pods_on(node_name)):
            elsewhere = [other for other in self._active[workload_of(pod)] if other.spec.node_name != node_name]
            hosts = {other.spec.node_name for other in elsewhere if other.ready}
            if all(name in deleted for name in hosts) and (hosts or self._replicas(workload_of(pod), None).displaced):
                return pod
        return None

    def _stays_ready(self, pod: Pod) -> bool:
        node = self._ctx.store.get(kinds.NODE, pod.spec.node_name)
        return pod.ready and node is not None and not among(DISRUPTED_TAINT, node.spec.taints)

    def _replicas(self, workload: str, began: datetime | None) -> Replicas:
        now, pods = self._ctx.clock.now(), self._active[workload]
        asked = [pod for pod in pods if pod.metadata.uid in self._asked and not pod.detached_from]
        active = [pod for pod in pods if pod.metadata.uid not in self._asked or pod.detached_from]
        entries = (entry for entry in self._displaced.get(workload, ()) if self._is_on_its_way(entry, began))
        displaced = [Displaced(entry.predecessor, entry.pod, entry.since) for entry in entries]
        displaced += (Displaced(pod, None, now) for pod in asked if pod.ready)
        starting = [pod for pod in active if pod.controller and not pod.ready and self._is_young(pod, None, pod)]
        replicas = Replicas(active, displaced, starting, now < self._put_back.get(workload, now))
        # An earlier controller may have evicted pods whose successors a quota or a webhook still holds up.
        if pods and now < self._started + UNKNOWN_OWNER_TIMEOUT:
            deployment = self.detacher.rules().deployment_of(next(iter(pods)))
            missing = deployment.spec.replicas - replicas.total if deployment else 0
            return replace(replicas, displaced=[*displaced, *[Displaced(None, None, self._started)] * missing])
        return replicas

    def _is_on_its_way(self, entry: ExpectedSuccessor, began: datetime | None) -> bool:
        if entry.pod is None:
            # A StatefulSet makes each pod only once the one before is Ready.
            in_turn = keeps_its_name(entry.predecessor)
            timeout = self.settings_of(entry.predecessor).drain_timeout if in_turn else UNKNOWN_OWNER_TIMEOUT
            return self._ctx.clock.now() < entry.since + timeout
        return self._is_young(entry.pod, began, entry.predecessor)

    def _is_young(self, pod: Pod, began: datetime | None, predecessor: Pod) -> bool:
        """Whether a pod that is not Ready may still be starting, rather than broken. Either may have no node."""
        hosted = [own for own in (pod, predecessor) if managed_claim(self._ctx, own.spec.node_name)]
        now, timeout = self._ctx.clock.now(), max(self.settings_of(own).drain_timeout for own in hosted or [pod])
        oldest = min(now - timeout, began or now)
        return (pod.metadata.creation_timestamp or oldest) >= oldest

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if old and new and old.metadata.uid != new.metadata.uid:  # a list can show a namesake in a pod's place
            self._on_pod(old, None)
            old = None
        if new and new.detached_from:
            self._detached[new.metadata.uid] = new, None
        elif old and old.detached_from:
            now = self._ctx.clock.now()
            self._detached[old.metadata.uid] = old, now + KUBERNETES_REACTS_WITHIN
            self._put_back = {name: until for name, until in self._put_back.items() if now < until}
            self._put_back |= {workload_of(old): now + KUBERNETES_REACTS_WITHIN} if new else {}
        if (pod := old or new) is None or not (self._displaced or self._asked or old is None):
            return
        expected = self._displaced.get(workload := workload_of(pod)) or ExpectedSuccessors()
        if old:
            self._note_change(expected, old, new)
        else:
            self._note_arrival(expected, pod)
        if expected:
            self._displaced[workload] = expected
        else:
            self._displaced.pop(workload, None)

    def _note_arrival(self, expected: ExpectedSuccessors, pod: Pod) -> None:
        created = pod.metadata.creation_timestamp
        if created and not self._ctx.store.listed:
            # What an earlier controller displaced is not recorded, so any pod that is stopping or starting may be it.
            if pod.deleting and pod.status.is_true("DisruptionTarget") and _replaced_once_gone(pod):
                expected.add(pod, pod.metadata.deletion_timestamp or created)
            elif _is_replica(pod) and not pod.ready and pod.controller:
                expected.add(pod, created).pod = pod
        elif entry := expected.match(pod, lambda entry: self._is_on_its_way(entry, None)) or expected.match(pod):
            entry.pod = pod
            for other in expected.with_owner_of(pod) if keeps_its_name(pod) else ():
                other.since = max(other.since, self._ctx.clock.now())  # their turn is coming
            if pod.ready:
                expected.discard(entry)

    def _note_change(self, expected: ExpectedSuccessors, old: Pod, new: Pod | None) -> None:
        now, uid = self._ctx.clock.now(), old.metadata.uid
        leaves = _is_replica(old) and old.controller and not (new and _is_replica(new) and new.controller)
        succeeds = None if old.ready else expected.with_successor(old)
        if succeeds and new and not (leaves or new.ready):
            succeeds.pod = new
        elif succeeds:
            expected.discard(succeeds)
            self.on_ready()
        if leaves and uid in self._asked and (succeeds or serves(self._asked[uid].pod)):
            due = new.metadata.deletion_timestamp if new and _replaced_once_gone(old) else None
            expected.add(old, due or now)
        elif new is None and (entry := expected.get(old)) and entry.pod is None:
            entry.since = min(entry.since, now)
        elif old.detached_from and new and (entry := expected.get(new)):  # it has been put back
            expected.discard(entry)
        for entry in expected if leaves else ():  # or the entries of scale-downs would gather for ever
            if entry.pod is None and not self._is_on_its_way(entry, None):
                expected.discard(entry)


def _is_replica(pod: Pod) -> bool:
    owned = pod.controller or pod.detached_from
    return bool(owned) and not pod.deleting and pod.is_workload and not runs_to_completion(pod)


def _replaced_once_gone(pod: Pod) -> bool:
    """Whether its successor may come only after its grace period. A ReplicaSet makes one at once."""
    return pod.controller is not None and pod.controller.kind != kinds.REPLICA_SET.name and not pod.is_daemon
