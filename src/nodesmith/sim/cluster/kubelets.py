"""The simulated kubelets: their nodes, their pods, and the annotations that say how long a pod takes."""

import math
from collections.abc import Callable, Mapping, Sequence

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import NEVER, format_time, parse_optional_duration
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.core.quantity import MEMORY, format_resources
from nodesmith.api.core.storage import VolumeAttachment
from nodesmith.api.core.taints import UNREGISTERED_TAINT, Taint, among
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.keys import RUN_TIME, START_TIME
from nodesmith.api.unstructured import owner_reference
from nodesmith.cluster.features import FEATURES
from nodesmith.inputs.objects import KUBELET_READY
from nodesmith.providers.kwok.nodes import reported_sizes
from nodesmith.sim.cluster.context import REACTION_SECONDS, NodeBootSettings, SimContext
from nodesmith.sim.cluster.node_lifecycle import NodeLifecycleController, set_taints
from nodesmith.sim.cluster.volumes import VolumeController
from nodesmith.sim.observer import AGENT, KUBELET, SYSTEM, VirtualMachine

_STARTING = {"type": "Ready", "status": "False", "reason": "KubeletNotReady"}
_SILENT = {"type": "Ready", "status": "Unknown", "reason": "NodeStatusUnknown"}
_UNCLAIMED_SECONDS = 300  # leaves the controller time to remove the node itself

# Annotations on a pod, each a duration or `Never`, as are START_TIME and RUN_TIME
READY_TIME = keys.OWN_PREFIX + "ready-time"  # from its start until it is Ready
STOP_TIME = keys.OWN_PREFIX + "stop-time"  # from its deletion until it has stopped, if the grace period lasts
OPERATOR_TIME = keys.OWN_PREFIX + "operator-time"  # from a refused eviction until its operator deletes it
HOLDS_LOCK = keys.OWN_PREFIX + "holds-lock"  # "true": it is Ready only once no other pod of its workload has the lock


def check_times(annotations: Mapping[str, str]) -> None:
    """Raises ValueError if one of the annotations above has a bad value."""
    if annotations.get(HOLDS_LOCK, "true") not in ("true", "false"):
        raise ValueError(f"annotation {HOLDS_LOCK}: {annotations[HOLDS_LOCK]!r} is not true or false")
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


class SimNodes:
    """The Node objects of the simulated instances, with their conditions and their agents' taints."""

    def __init__(self, context: SimContext) -> None:
        self._context, self._server = context, context.server
        self.driver_seconds = 2.0  # from a node's joining until its CSI drivers have registered
        self._silent: set[str] = set()
        self._unhealthy: set[tuple[str, str]] = set()  # nodes, each with a type of condition
        self._names: dict[str, str] = {}  # by provider ID, of every node that has joined
        self._cut_off: dict[str, float] = {}  # by zone, for how many seconds from `_began`
        self._began = context.server.clock.now()
        NodeLifecycleController(context)
        context.server.subscribe(kinds.NODE, self._node_changed)

    def has_kubelet(self, name: str) -> bool:
        node = self._server.get(kinds.NODE, name)
        ready = node.status.condition("Ready") if node and name not in self._silent else None
        return ready is not None and ready.status != "Unknown"

    def boot(self, machine: VirtualMachine, claim: NodeClaim, boot: NodeBootSettings, seconds: float) -> None:
        if boot.joins:
            unready = max(0, min(boot.unready_seconds, seconds))
            self._context.timers.after(seconds - unready, self._join, machine, claim, boot, unready)

    def silence(self, machine: VirtualMachine) -> None:
        """Ends the instance's kubelet for good."""
        name = self._names.get(machine.instance.provider_id, machine.node_name)
        self._silent.add(name)
        self._context.timers.after(self._context.timings.node_silence, self._mark_unreachable, name)

    def can_set_unhealthy(self, name: str, condition: str) -> bool:
        node = self._server.get(kinds.NODE, name)
        return node is not None and node.ready and name not in self._silent and (name, condition) not in self._unhealthy

    def set_unhealthy(self, name: str, condition: str, status: str, seconds: float | None = None) -> None:
        """Sets a bad condition on a running node. While Ready is Unknown, its pods are unready too."""
        self._unhealthy.add((name, condition))
        self._server.set_conditions(kinds.NODE, name, [{"type": condition, "status": status}], AGENT)
        unready = [] if self.has_kubelet(name) else self._mark_pods_unready(name)
        if seconds is not None:
            self._context.timers.after(seconds, self._recover, name, condition, status, unready)

    def cut_off(self, zone: str, seconds: float | None = None) -> list[str]:
        """Keeps a zone's kubelets from the API server, new ones included, and returns the nodes that are there."""
        end = self._context.seconds_since(self._began) + (math.inf if seconds is None else seconds)
        self._cut_off[zone] = max(end, self._cut_off.get(zone, 0))
        within = (n.name for n in self._server.all(kinds.NODE).values() if n.metadata.labels.get(keys.ZONE) == zone)
        names = [name for name in within if self.has_kubelet(name) and (name, "Ready") not in self._unhealthy]
        for name in names:
            self.set_unhealthy(name, "Ready", "Unknown", seconds)
        return names

    def taint(self, name: str, taint: Taint, author: str = AGENT) -> None:
        if (node := self._server.get(kinds.NODE, name)) and not among(taint, node.spec.taints):
            set_taints(self._server, node, (*node.spec.taints, taint), author)

    def untaint(self, name: str, taint: Taint, author: str = AGENT) -> None:
        if node := self._server.get(kinds.NODE, name):
            set_taints(self._server, node, [other for other in node.spec.taints if not other.same_as(taint)], author)

    def _join(self, machine: VirtualMachine, claim: NodeClaim, boot: NodeBootSettings, unready_seconds: float) -> None:
        name, instance, after = machine.node_name, machine.instance, self._context.timers.after
        if machine.stopping or instance.provider_id in self._names:
            return
        if (left := self._cut_off.get(machine.offering.zone, 0) - self._context.seconds_since(self._began)) > 1e-3:
            if left < math.inf:
                after(left, self._join, machine, claim, boot, unready_seconds)
            return
        taints = [*claim.spec.all_taints, *(t.taint for t in boot.taints if not t.appears), UNREGISTERED_TAINT]
        capacity, allocatable = reported_sizes(self._server.get(kinds.NODE_CLAIM, claim.name) or claim, instance)
        if machine.memory:  # as differences, since an overlay's huge pages come out of the allocatable
            capacity = capacity | {MEMORY: machine.memory.capacity}
            more = machine.memory.allocatable - instance.allocatable[MEMORY]
            allocatable = allocatable | {MEMORY: allocatable[MEMORY] + more}
        smaller = boot.allocatable.get(machine.offering.instance_type, {})
        labels = keys.with_aliases({**claim.metadata.labels, **instance.labels, keys.HOSTNAME: name})
        body = {
            "metadata": {"name": name, "labels": labels},
            "spec": {
                "providerID": instance.provider_id,
                "taints": list({(t.key, t.effect): msgspec.to_builtins(t) for t in taints}.values()),
            },
            "status": {
                "capacity": format_resources(capacity),
                "allocatable": format_resources(allocatable | smaller),
                "declaredFeatures": list(FEATURES),
                "conditions": [_STARTING | {"lastTransitionTime": self._server.timestamp()}],
            },
        }
        self._server.create(kinds.NODE, body, KUBELET)
        after(self.driver_seconds, self.register_drivers, name, boot.volume_limits)
        if boot.becomes_ready:
            after(unready_seconds, self._mark_ready, name)
        delays = boot.startup_taint_seconds
        for taint in claim.spec.startup_taints or ():
            if (delay := delays.get(taint.key) if isinstance(delays, Mapping) else delays) is not None:
                after(delay, self.untaint, name, taint)
        for passing in boot.taints:
            if passing.appears:
                after(passing.appears, self.taint, name, passing.taint)
            if passing.lasts is not None:
                after(passing.appears + passing.lasts, self.untaint, name, passing.taint)

    def register_drivers(self, name: str, limits: Mapping[str, int]) -> None:
        """Gives the node a CSINode, unless it has one."""
        if limits and (node := self._server.get(kinds.NODE, name)) and not self._server.get(kinds.CSI_NODE, name):
            drivers = [{"name": n, "nodeID": node.name, "allocatable": {"count": c}} for n, c in limits.items()]
            meta = {"name": node.name, "ownerReferences": [owner_reference(kinds.NODE, node)]}
            self._server.create(kinds.CSI_NODE, {"metadata": meta, "spec": {"drivers": drivers}}, KUBELET)

    def _mark_ready(self, name: str) -> None:
        if self.has_kubelet(name) and (name, "Ready") not in self._unhealthy:
            self._server.set_conditions(kinds.NODE, name, [KUBELET_READY], KUBELET)

    def _mark_unreachable(self, name: str) -> None:
        if self._server.get(kinds.NODE, name):
            self._server.set_conditions(kinds.NODE, name, [_SILENT], SYSTEM)
            self._mark_pods_unready(name)
            self._context.timers.after(_UNCLAIMED_SECONDS, self._remove_if_unclaimed, name)

    def _mark_pods_unready(self, name: str) -> list[Pod]:
        pods = [pod for pod in self._context.pods_on(name) if pod.ready]
        for pod in pods:
            self._server.set_conditions(kinds.POD, pod.key, [{"type": "Ready", "status": "False"}], SYSTEM)
        return pods

    def _recover(self, name: str, condition: str, status: str, unready: Sequence[Pod]) -> None:
        self._unhealthy.discard((name, condition))
        if self._server.get(kinds.NODE, name) and name not in self._silent:
            healthy = {"type": condition, "status": str(status != "True")}
            self._server.set_conditions(kinds.NODE, name, [healthy], AGENT)
            for pod in filter(None, map(self._context.current, unready)):
                self._server.set_conditions(kinds.POD, pod.key, [{"type": "Ready", "status": "True"}], KUBELET)

    def _remove_if_unclaimed(self, name: str) -> None:
        """Deletes a dead node as the cloud controller manager would, unless a claim names it."""
        node, claims = self._server.get(kinds.NODE, name), self._server.all(kinds.NODE_CLAIM).values()
        unregistered = node is not None and among(UNREGISTERED_TAINT, node.spec.taints)
        if node and unregistered and all(claim.status.provider_id != node.spec.provider_id for claim in claims):
            self._server.delete(kinds.NODE, name, SYSTEM)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if new:
            self._names[new.spec.provider_id] = new.name


class SimKubelets:
    """The kubelets of all simulated nodes, which start, finish and stop their pods."""

    def __init__(self, context: SimContext, nodes: SimNodes, volumes: VolumeController) -> None:
        self._context, self._server, self._nodes, self._volumes = context, context.server, nodes, volumes
        self._broken_images: set[str] = set()
        self.broken_nodes: set[str] = set()  # those whose image lets no pod start
        self._stalled: dict[str, list[Pod]] = {}  # by node: pods that wait for it, for a volume or for an image
        self._missed: dict[str, list[tuple[Callable[[Pod], None], Pod]]] = {}  # by node, while it is out of reach
        self._locks: dict[str, str] = {}  # by the UID of the pod that holds it, the workload whose lock it is
        self._locked_out: list[Pod] = []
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

    def set_ready(self, key: str, ready: bool) -> None:
        """Makes a running pod's readiness probe pass or fail."""
        self._server.set_conditions(kinds.POD, key, [{"type": "Ready", "status": str(ready)}], KUBELET)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if old and (new is None or new.finished) and self._locks.pop(old.metadata.uid, None):
            while self._locked_out:
                self._context.timers.after(REACTION_SECONDS, self._warm, self._locked_out.pop(0))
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
                if new.metadata.annotations.get(HOLDS_LOCK) == "true":
                    self._resume_locking(new)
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
        ready = {"type": "Ready", "status": str(warm_up == 0 and self._takes_lock(pod))}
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
        if (pod := self._with_kubelet(known, self._warm)) and not pod.finished and self._takes_lock(pod):
            self.set_ready(pod.key, True)

    def _takes_lock(self, pod: Pod) -> bool:
        """Whether the pod needs no lock, or gets it. If not, it tries again when a holder has stopped."""
        if pod.metadata.annotations.get(HOLDS_LOCK) != "true":
            return True
        if workload_of(pod) in self._locks.values():
            self._locked_out.append(pod)
            return False
        self._locks[pod.metadata.uid] = workload_of(pod)
        return True

    def _resume_locking(self, running: Pod) -> None:
        if running.ready:
            self._locks[running.metadata.uid] = workload_of(running)
        else:
            self._context.timers.after(REACTION_SECONDS, self._warm, running)

    def _finish(self, known: Pod, phase: str = "Succeeded") -> None:
        if (pod := self._with_kubelet(known, self._finish)) and not pod.finished:
            done = {"type": "Ready", "status": "False", "reason": "PodCompleted"}
            self._server.set_conditions(kinds.POD, pod.key, [done], KUBELET, phase=phase)

    def _stop(self, known: Pod) -> None:
        if pod := self._with_kubelet(known, self._stop):
            if pod.metadata.finalizers:
                self._finish(pod, "Failed")
            self._server.delete(kinds.POD, pod.key, KUBELET, grace_seconds=0)
