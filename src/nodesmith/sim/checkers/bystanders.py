"""Does no harm, to the pods that no move displaces."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.core.duration import format_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, PodAffinityTerm
from nodesmith.api.core.quantity import readable_resources
from nodesmith.api.core.taints import FENCE_TAINT, PREFER_NO_SCHEDULE, among, tolerated
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.demand import Replica
from nodesmith.sim.checkers.history import LONG_AGO, STALE
from nodesmith.sim.checkers.lost_work import DOES_NO_HARM
from nodesmith.sim.checkers.owners import comes_back
from nodesmith.sim.checkers.rules import is_plain, requests_of, selects_node
from nodesmith.sim.observer import CONTROLLER, ApiChange

A_PILE = 3
"""Replicas in one place."""


class Taints(Checker):
    """A node that stays is never closed, and is fenced only while an evicted pod waits to be bound."""

    promise = DOES_NO_HARM

    def start(self) -> None:
        self._fenced_at: dict[str, datetime] = {}
        self._uncertain: set[str] = set()  # by UID, evicted pods whose owners may or may not run them again
        self._uncertain_until = LONG_AGO

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(old, Pod) and new is None and old.metadata.uid in self._uncertain:
            self._uncertain.remove(old.metadata.uid)
            self._uncertain_until = self.history.now + STALE
        if not isinstance(old, Node) or (isinstance(new, Node) and new.spec.taints == old.spec.taints):
            return
        if not (isinstance(new, Node) and among(FENCE_TAINT, new.spec.taints)):
            self._check_fence(old.name)
            self._fenced_at.pop(old.name, None)
        elif not among(FENCE_TAINT, old.spec.taints) and change.author == CONTROLLER:
            self._fenced_at[old.name] = self.history.now
        if isinstance(new, Node) and change.author == CONTROLLER:
            self._check_closing(old, new)

    def removed_pod(self, pod: Pod, *, evicted: bool) -> None:
        if len(self.demand.displaced) == 1 and self.demand.wanting.get(pod.metadata.uid) in self.demand.displaced:
            self._check_fences()  # they have stood idle until this eviction
        unit = self.history.unit_on(pod.spec.node_name)
        if unit and unit.move and pod.is_workload and pod.controller and not comes_back(pod):
            self.review()
            if pod.key in self.history.pods:
                self._uncertain.add(pod.metadata.uid)
            else:
                self._uncertain_until = self.history.now + STALE

    def review(self) -> None:
        if not self.demand.displaced:
            self._check_fences()

    def _check_closing(self, old: Node, new: Node) -> None:
        unit = self.history.unit_on(new.name)
        if unit and (unit.leaving or unit.back_at >= self.history.now - STALE):
            return
        declared = unit.claim.spec.all_taints if unit else ()
        for taint in new.spec.taints:
            ours = taint.key.startswith(keys.OWN_PREFIX) or (unit and taint.key == keys.DISRUPTED)
            if ours and taint.effect != PREFER_NO_SCHEDULE and not among(taint, (*old.spec.taints, *declared)):
                self.broken(f"node {new.name} is not going, and was given the taint {taint}")

    def _check_fence(self, name: str) -> None:
        if name in self._fenced_at and not self.demand.displaced and self._is_idle(name):
            self._report_idle([name])

    def _check_fences(self) -> None:
        if idle := list(filter(self._is_idle, self._fenced_at)):
            self._report_idle(idle)

    def _is_idle(self, name: str) -> bool:
        history = self.history
        since = max(self._fenced_at[name], self.demand.all_bound_at, history.resumed_at, self._uncertain_until)
        return history.timing and not self._uncertain and history.now - since > STALE

    def _report_idle(self, names: list[str]) -> None:
        """Once for all the fences that stand together."""
        self._fenced_at.clear()
        self.broken(f"node {names[0]} stayed fenced for over {format_duration(STALE)} with no evicted pod to steer")


class Piles(Checker):
    """Fences leave a workload that is deployed or scaled meanwhile more than one node, and more than one zone."""

    promise = DOES_NO_HARM

    def start(self) -> None:
        self._fenced: set[str] = set()
        self._cornered: dict[tuple[str, str, str], list[Pod]] = defaultdict(list)  # by owner, topology key and domain

    def changed(self, change: ApiChange) -> None:
        if isinstance(node := change.new or change.old, Node):
            fenced = change.new is not None and among(FENCE_TAINT, node.spec.taints)
            (self._fenced.add if fenced else self._fenced.discard)(node.name)

    def landed(self, pod: Pod, replica: Replica | None) -> None:
        history = self.history
        if not self._fenced or pod.spec.node_name in self._fenced or (replica and replica.move):
            return
        owner, host = pod.controller, history.nodes.get(pod.spec.node_name)
        if not (owner and host and pod.is_workload and is_plain(pod)) or tolerated(FENCE_TAINT, pod.spec.tolerations):
            return
        for key, what in ((keys.HOSTNAME, "node"), (keys.ZONE, "zone")):
            domain = host.metadata.labels.get(key, "")
            others = [node for node in history.nodes.values() if node.metadata.labels.get(key, domain) != domain]
            if any(self._fits(pod, node) for node in others if node.name not in self._fenced):
                continue
            if any(self._fits(pod, node) and not self._hosts(node, owner.uid) for node in others):
                pile = self._cornered[owner.uid, key, domain]
                pile[:] = [*(other for other in pile if other.key in history.pods), pod]
                if len(pile) == A_PILE:
                    replicas = f"{A_PILE} replicas of {owner.kind} {pod.metadata.namespace}/{owner.name}"
                    self.broken(f"{replicas} went to {what} {domain}, since every other with room was fenced")
                return

    def _hosts(self, node: Node, owner_uid: str) -> bool:
        return any(pod.controller and pod.controller.uid == owner_uid for pod in self.history.pods_on(node))

    def _fits(self, pod: Pod, node: Node) -> bool:
        closed = (taint for taint in node.spec.taints if taint.effect != PREFER_NO_SCHEDULE)
        if not selects_node(pod, node) or not all(tolerated(taint, pod.spec.tolerations) for taint in closed):
            return False
        load = Counter(asked := requests_of(pod))
        for other in self.history.pods_on(node):
            if any(_matches(term, other, pod) for term in other.spec.affinity.pod_anti_affinity.required):
                return False
            load.update({} if other.finished else requests_of(other))
        room = readable_resources(node.status.allocatable)
        return all(load[resource] <= room.get(resource, 0) for resource in asked)


class Partners(Checker):
    """A move does not take the last pod that another requires out of a domain which that other cannot leave."""

    promise = DOES_NO_HARM

    def start(self) -> None:
        self._dependants: dict[str, Pod] = {}

    def changed(self, change: ApiChange) -> None:
        if isinstance(pod := change.new or change.old, Pod) and pod.spec.affinity.pod_affinity.required:
            self._dependants.pop(pod.key, None)
            if change.new and pod.spec.node_name and not (pod.deleting or pod.finished):
                self._dependants[pod.key] = pod

    def landed(self, pod: Pod, replica: Replica | None) -> None:
        history = self.history
        if not (self._dependants and replica and (move := replica.move) and (left := replica.left)):
            return
        forced = not move.consolidates and any(
            history.by_uid[uid].claim.spec.termination_grace_period is not None for uid in move.sources
        )
        if forced or history.disturbed_at >= move.began:
            return
        for dependant in self._dependants.values():
            for term, domain in self._ties(dependant):
                was_here = left.metadata.labels.get(term.topology_key) == domain
                if was_here and _matches(term, dependant, pod) and not self._is_met(dependant, term, domain):
                    requires = f"pod {dependant.key} requires it there and cannot follow"
                    self.broken(f"move {move.id} took pod {pod.key} out of {domain}, though {requires}")

    def _ties(self, pod: Pod) -> Iterator[tuple[PodAffinityTerm, str]]:
        """Its terms whose domain a selector or a volume keeps it in."""
        history, node = self.history, self.history.nodes.get(pod.spec.node_name)
        for term in pod.spec.affinity.pod_affinity.required:
            key = term.topology_key
            if node and (domain := node.metadata.labels.get(key)) and not _matches(term, pod, pod):
                claims = (volume.persistent_volume_claim for volume in pod.spec.volumes)
                names = (f"{pod.metadata.namespace}/{claim.claim_name}" for claim in claims if claim)
                if key in pod.spec.node_selector or any(history.domains_of(name, key) == {domain} for name in names):
                    yield term, domain

    def _is_met(self, dependant: Pod, term: PodAffinityTerm, domain: str) -> bool:
        """Or may yet be, by a pod that has no node."""
        history = self.history
        if any(_matches(term, dependant, replica.pod) for replica in self.demand.displaced):
            return True
        partners = (pod for pod in history.pods.values() if not pod.finished and _matches(term, dependant, pod))
        hosts = (history.nodes.get(pod.spec.node_name) for pod in partners if not pod.deleting)
        return any(node is None or node.metadata.labels.get(term.topology_key) == domain for node in hosts)


def _matches(term: PodAffinityTerm, holder: Pod, other: Pod) -> bool:
    """A namespace selector is taken to select all."""
    namespaces = term.namespaces or (holder.metadata.namespace,)
    within = term.namespace_selector is not None or other.metadata.namespace in namespaces
    return within and term.label_selector is not None and term.label_selector.matches(other.metadata.labels)
