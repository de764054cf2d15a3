"""A CapacityBuffer ends up with its room, and its status tells the truth about that."""

from collections import Counter
from collections.abc import Iterator
from datetime import timedelta

from nodesmith.api import keys
from nodesmith.api.buffer import PROVISIONING, READY_FOR_PROVISIONING, CapacityBuffer
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import PodSpec, PodTemplate
from nodesmith.api.core.quantity import PODS, readable_resources
from nodesmith.api.core.taints import PREFER_NO_SCHEDULE, tolerated
from nodesmith.sim.checkers.base import SLACK, Checker, Wait
from nodesmith.sim.checkers.history import History

TO_ARRIVE = timedelta(minutes=30)


class BufferRoom(Checker):
    promise = "Never stuck"

    def waits(self) -> Iterator[Wait]:
        history = self.history
        starting = frozenset(u for u in history.units.values() if u.move or not (u.node and u.node.initialized))
        for buffer in history.buffers.values():
            condition, key = buffer.status.condition(PROVISIONING), (buffer.metadata.uid, history.disturbed_at)
            if condition is None or condition.observed_generation != buffer.metadata.generation:
                yield Wait((key, "status"), SLACK, f"capacitybuffer {buffer.key} has no current status")
            elif condition.reason == "RequiresNewCapacity" and "no node can be launched" not in condition.message:
                yield Wait((key, starting), TO_ARRIVE + SLACK, f"capacitybuffer {buffer.key} still waits for its room")


class BufferStatus(Checker):
    promise = "Explains"

    def waits(self) -> Iterator[Wait]:
        history = self.history
        for buffer in history.buffers.values():
            template, places = history.template_of(buffer), _least_places(buffer)
            if template and buffer.status.is_true(PROVISIONING) and (room := _most_room(history, template)) < places:
                message = f"capacitybuffer {buffer.key} is said to have its {places} places, and has at most {room}"
                yield Wait((buffer.metadata.uid, history.disturbed_at), SLACK, message)
            elif template is None and buffer.status.is_true(READY_FOR_PROVISIONING):
                yield Wait(buffer.metadata.uid, SLACK, f"capacitybuffer {buffer.key} is said to have a template")


def _least_places(buffer: CapacityBuffer) -> int:
    return max(buffer.status.replicas or 0, 0 if buffer.spec.limits else buffer.spec.replicas or 0)


def _most_room(history: History, template: PodTemplate) -> int:
    """By size, node selectors, taints and the pods' dislike of their own kind. Other rules could only lower it."""
    need, spec = _requests(template.spec), template.spec
    one_a_host = any(
        term.topology_key == keys.HOSTNAME
        and not (term.namespaces or term.namespace_selector)
        and term.label_selector is not None
        and term.label_selector.matches(template.metadata.labels)
        for term in spec.affinity.pod_anti_affinity.required
    )

    def room_on(node: Node) -> int:
        free = Counter(readable_resources(node.status.allocatable))
        for pod in history.pods_on(node):
            free.subtract(() if pod.finished or pod.deleting else _requests(pod.spec))
        copies = max(0, min(free[resource] // amount for resource, amount in need.items() if amount))
        return min(copies, 1) if one_a_host else copies

    def admits(node: Node) -> bool:
        hard = (taint for taint in node.spec.taints if taint.effect != PREFER_NO_SCHEDULE)
        selected = spec.node_selector.items() <= node.metadata.labels.items()
        return selected and all(tolerated(taint, spec.tolerations) for taint in hard)

    return sum(map(room_on, filter(admits, history.nodes.values())))


def _requests(spec: PodSpec) -> Counter[str]:
    total = Counter({PODS: 1})
    for container in spec.containers:
        total.update(readable_resources(container.resources.requests))
    return total
