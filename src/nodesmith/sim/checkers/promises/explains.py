"""Explains: whatever waits or stays has a reason, and what the reason names is still there."""

import re
from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.buffer import PROVISIONING, READY_FOR_PROVISIONING
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, PodTemplate
from nodesmith.api.core.quantity import readable_resources
from nodesmith.api.karpenter import DRAINED, INSTANCE_TERMINATING
from nodesmith.sim.checkers.base import SLACK, BoundedWait, Checker
from nodesmith.sim.checkers.record.cluster import ClusterHistory, TrackedClaim
from nodesmith.sim.checkers.record.demand import TrackedReplica
from nodesmith.sim.checkers.record.events import ExplanationEvent
from nodesmith.sim.checkers.record.rules import requests_of, tolerates_node
from nodesmith.sim.observer import ApiChange

_NAMED_POD = re.compile(r"\bpod[ /]([a-z0-9-]+/[a-z0-9.-]*[a-z0-9])")
_CALLED_BARE = re.compile(r"\bpod (\S+) has no controller")
_OLD_CAUSE = re.compile(r"a move was rolled back, because .*?(?=\(until |$)")  # true even once its pod has gone
_NAMED_END = re.compile(r"\(until (\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)\)")


class ExplanationChecker(Checker, promise="Explains"):
    """Reports a pod or node with no event that says why it waits or stays, or with one that is stale or false."""

    def start(self) -> None:
        self._detached: set[str] = set()  # the keys of those that are or were

    def changed(self, change: ApiChange) -> None:
        if isinstance(pod := change.new, Pod) and pod.detached_from:
            self._detached.add(pod.key)

    def said(self, uid: str, event: ExplanationEvent) -> None:
        for key in self._detached.intersection(_CALLED_BARE.findall(event.message)):
            self._detached.remove(key)
            self.report(f"pod {key} is detached, and was said to have no controller")

    def waits(self) -> Iterator[BoundedWait]:
        for replica in self.demand.wanting.values():
            pod = replica.pod
            if pod.unschedulable and not (pod.deleting or replica.gone_at or pod.status.nominated_node_name):
                yield from self._waiting(replica)
        for claim in self.record.claims.values():
            if claim.deleted_at:
                yield from self._draining(claim)
            elif not claim.move and claim.node and claim.node.initialized and self.record.pool_of(claim):
                yield from self._staying(claim)

    def _waiting(self, replica: TrackedReplica) -> Iterator[BoundedWait]:
        record, pod = self.record, replica.pod
        event = record.events.get(pod.metadata.uid)
        if event is None:
            yield BoundedWait(pod.metadata.uid, SLACK, f"pod {pod.key} waits with no event that says why")
        elif event.place:
            kind, _, name = event.place.partition("/")
            if name not in (record.claims if kind == "nodeclaim" else record.nodes):
                message = f"pod {pod.key} is said to wait for {event.place}, now gone"
                yield BoundedWait((replica, event.place), SLACK, message)

    def _staying(self, claim: TrackedClaim) -> Iterator[BoundedWait]:
        if event := self.record.events.get(claim.uid):
            yield from self._still_true(claim, event.message)
        else:
            yield BoundedWait(("stay", claim), 2 * SLACK, f"{claim} stays with no event that says why")

    def _draining(self, claim: TrackedClaim) -> Iterator[BoundedWait]:
        status = claim.latest.status
        if status.is_true(INSTANCE_TERMINATING) or status.is_true(DRAINED):
            return
        if (condition := status.condition(DRAINED)) and condition.message:
            yield from self._still_true(claim, condition.message)
        elif any(pod.is_workload for pod in self.record.pods_on(claim.node)):
            yield BoundedWait(("drain", claim), SLACK, f"{claim} is deleted and stays, with no condition that says why")

    def _still_true(self, claim: TrackedClaim, message: str) -> Iterator[BoundedWait]:
        for key in _NAMED_POD.findall(_OLD_CAUSE.sub("", message)):
            if key not in self.record.pods and all(replica.pod.key != key for replica in self.demand.wanting.values()):
                yield BoundedWait((claim, key), 2 * SLACK, f"{claim} is said to stay for pod {key}, now gone")
        for moment in _NAMED_END.findall(message):
            if datetime.fromisoformat(moment) < self.record.now:
                yield BoundedWait((claim, moment), 2 * SLACK, f"{claim} is said to stay until {moment}, now past")


class BufferStatusChecker(Checker, promise="Explains"):
    """Reports a CapacityBuffer whose status claims room or a template that it does not have."""

    def waits(self) -> Iterator[BoundedWait]:
        record = self.record
        for buffer in record.buffers.values():
            template = record.template_of(buffer)
            places = max(buffer.status.replicas or 0, 0 if buffer.spec.limits else buffer.spec.replicas or 0)
            if template and buffer.status.is_true(PROVISIONING) and (room := _most_room(record, template)) < places:
                message = f"capacitybuffer {buffer.key} is said to have its {places} places, and has at most {room}"
                yield BoundedWait((buffer.metadata.uid, record.input_at), SLACK, message)
            elif template is None and buffer.status.is_true(READY_FOR_PROVISIONING):
                yield BoundedWait(buffer.metadata.uid, SLACK, f"capacitybuffer {buffer.key} is said to have a template")


def _most_room(record: ClusterHistory, template: PodTemplate) -> int:
    """An upper bound on the template's pods that fit, by size, selectors, taints and anti-affinity alone."""
    need, spec = requests_of(template.spec), template.spec
    one_a_host = any(
        term.topology_key == keys.HOSTNAME
        and not (term.namespaces or term.namespace_selector)
        and term.label_selector is not None
        and term.label_selector.matches(template.metadata.labels)
        for term in spec.affinity.pod_anti_affinity.required
    )

    def room_on(node: Node) -> int:
        free = Counter(readable_resources(node.status.allocatable))
        for pod in record.pods_on(node):
            free.subtract(() if pod.finished or pod.deleting else requests_of(pod.spec))
        copies = max(0, min(free[resource] // amount for resource, amount in need.items() if amount))
        return min(copies, 1) if one_a_host else copies

    selected = (node for node in record.nodes.values() if spec.node_selector.items() <= node.metadata.labels.items())
    return sum(room_on(node) for node in selected if tolerates_node(spec, node))
