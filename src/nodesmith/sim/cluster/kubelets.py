"""The simulated kubelets, and the annotations that say how long a pod takes."""

from collections.abc import Callable, Mapping

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import NEVER, format_time, parse_optional_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.storage import VolumeAttachment
from nodesmith.sim.cluster.context import REACTION_SECONDS, SimContext
from nodesmith.sim.cluster.nodes import SimNodes
from nodesmith.sim.cluster.volumes import VolumeController
from nodesmith.sim.observer import KUBELET

# Annotations on a pod, each a duration or `Never`
START_TIME = keys.OWN_PREFIX + "start-time"  # from binding until it runs
READY_TIME = keys.OWN_PREFIX + "ready-time"  # from then until it is Ready
RUN_TIME = keys.OWN_PREFIX + "run-time"  # from its start until it succeeds
STOP_TIME = keys.OWN_PREFIX + "stop-time"  # from its deletion until it has stopped, if the grace period lasts
OPERATOR_TIME = keys.OWN_PREFIX + "operator-time"  # from a refused eviction until its operator deletes it


def check_times(annotations: Mapping[str, str]) -> None:
    """Raises ValueError if one of the annotations above is not a duration or `Never`."""
    for key in (START_TIME, READY_TIME, RUN_TIME, STOP_TIME, OPERATOR_TIME):
        try:
            parse_optional_duration(annotations.get(key, NEVER))
        except ValueError as error:
            raise ValueError(f"annotation {key}: {error}") from None


def seconds_of(pod: Pod, key: str, default: float | None) -> float | None:
    try:
        duration = parse_optional_duration(pod.metadata.annotations[key])
    except (KeyError, ValueError):
        return default
    return None if duration is None else duration.total_seconds()


class SimKubelets:
    """The kubelets of all simulated nodes, which start, finish and stop their pods."""

    def __init__(self, context: SimContext, nodes: SimNodes, volumes: VolumeController) -> None:
        self._context, self._server, self._nodes, self._volumes = context, context.server, nodes, volumes
        self._broken_images: set[str] = set()
        self.broken_nodes: set[str] = set()  # those whose image lets no pod start
        self._stalled: dict[str, list[Pod]] = {}  # by node: pods that wait for it, for a volume or for an image
        self._missed: dict[str, list[tuple[Callable[[Pod], None], Pod]]] = {}  # by node, while it is out of reach
        context.server.subscribe(kinds.POD, self._pod_changed)
        context.server.subscribe(kinds.NODE, self._node_changed)
        context.server.subscribe(kinds.VOLUME_ATTACHMENT, self._attachment_changed)

    def break_image(self, image: str) -> None:
        """Keeps the pods that have yet to start with this image Pending."""
        self._broken_images.add(image)

    def fix_image(self, image: str) -> None:
        self._broken_images.discard(image)
        for node_name in list(self._stalled):
            self._try_again(node_name)

    def fix_nodes(self) -> None:
        self.broken_nodes.clear()
        self.fix_image("")

    def set_ready(self, key: str, ready: bool) -> None:
        """Makes a running pod's readiness probe pass or fail."""
        self._server.set_conditions(kinds.POD, key, [{"type": "Ready", "status": str(ready)}], KUBELET)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new is None or not new.spec.node_name:
            return
        if new.deleting:
            grace = new.metadata.deletion_grace_period_seconds or 0
            if old is None or old.metadata.deletion_grace_period_seconds != grace:
                left = grace if old else -self._context.seconds_since(new.metadata.deletion_timestamp)
                usual = self._context.timings.pod_stop
                needed = 0 if new.status.phase == "Pending" else seconds_of(new, STOP_TIME, usual)
                seconds = left if needed is None else min(needed, left)
                self._context.timers.after(max(seconds, REACTION_SECONDS), self._stop, new)
        elif old is None or not old.spec.node_name:
            if new.status.phase == "Pending":
                self._start_later(new)
            elif new.status.phase == "Running":
                self._finish_later(new, self._context.seconds_since(new.status.start_time))

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new and new.ready and not (old and old.ready):
            self._try_again(new.name)
            for action, pod in self._missed.pop(new.name, ()):
                self._context.timers.after(REACTION_SECONDS, action, pod)
        elif old and new is None:
            self._stalled.pop(old.name, None)
            self._missed.pop(old.name, None)

    def _attachment_changed(self, old: VolumeAttachment | None, new: VolumeAttachment | None) -> None:
        if new:
            self._try_again(new.spec.node_name)

    def _try_again(self, node_name: str) -> None:
        for pod in self._stalled.pop(node_name, ()):
            self._start_later(pod)

    def _start_later(self, pod: Pod) -> None:
        if (seconds := seconds_of(pod, START_TIME, self._context.timings.pod_start)) is not None:
            self._context.timers.after(seconds, self._start, pod)

    def _finish_later(self, pod: Pod, ran_for: float) -> None:
        if (seconds := seconds_of(pod, RUN_TIME, None)) is not None:
            self._context.timers.after(seconds - ran_for, self._finish, pod)

    def _start(self, known: Pod) -> None:
        pod = self._context.current(known)
        if pod is None or pod.deleting or pod.status.phase != "Pending":
            return
        if not self._can_start(pod):
            self._stalled.setdefault(pod.spec.node_name, []).append(pod)
            return
        warm_up = seconds_of(pod, READY_TIME, 0)
        ready = {"type": "Ready", "status": str(warm_up == 0)}
        started = format_time(pod.status.start_time or self._server.clock.now())
        self._server.set_conditions(kinds.POD, pod.key, [ready], KUBELET, phase="Running", startTime=started)
        if warm_up:
            self._context.timers.after(warm_up, self._warm, pod)
        self._finish_later(pod, 0)

    def _can_start(self, pod: Pod) -> bool:
        name = pod.spec.node_name
        if name in self.broken_nodes or not self._nodes.has_kubelet(name) or not self._volumes.attached(pod):
            return False
        if not (self._server.all(kinds.NODE)[name].ready or pod.spec.host_network):
            return False
        spec = self._server.body(kinds.POD, pod.key)["spec"]
        containers = (*spec["containers"], *spec.get("initContainers", ()))
        return not any(container.get("image") in self._broken_images for container in containers)

    def _with_kubelet(self, known: Pod, action: Callable[[Pod], None]) -> Pod | None:
        """The current pod, if its kubelet can be reached. If not, the action waits for the kubelet's return."""
        pod = self._context.current(known)
        if pod and not self._nodes.has_kubelet(pod.spec.node_name):
            self._missed.setdefault(pod.spec.node_name, []).append((action, pod))
            return None
        return pod

    def _warm(self, known: Pod) -> None:
        if (pod := self._with_kubelet(known, self._warm)) and not pod.finished:
            self.set_ready(pod.key, True)

    def _finish(self, known: Pod, phase: str = "Succeeded") -> None:
        if (pod := self._with_kubelet(known, self._finish)) and not pod.finished:
            done = {"type": "Ready", "status": "False", "reason": "PodCompleted"}
            self._server.set_conditions(kinds.POD, pod.key, [done], KUBELET, phase=phase)

    def _stop(self, known: Pod) -> None:
        if pod := self._with_kubelet(known, self._stop):
            if pod.metadata.finalizers:
                self._finish(pod, "Failed")
            self._server.delete(kinds.POD, pod.key, KUBELET, grace_seconds=0)
