"""What a pod asks of a node in all, summed as kube-scheduler sums it."""

from collections.abc import Callable

from nodesmith.api.core.pods import Container, ContainerStatus, PodSpec, PodStatus
from nodesmith.api.core.quantity import CPU, MEMORY, PODS, Resources, add_resources, parse_resources, raise_resources

_POD_LEVEL = (CPU, MEMORY, "hugepages-")


def pod_requests(spec: PodSpec, status: PodStatus | None = None) -> Resources:
    """The pod's requests, with one of the node's pod slots. A template gets the defaults that its pods would get."""
    status = status or PodStatus()
    granted = {s.name: s for s in (*status.container_statuses, *status.init_container_statuses)}
    resize = status.condition("PodResizePending")
    resize_refused = resize is not None and resize.reason == "Infeasible"

    def requests_of(container: Container) -> Resources:
        wanted = parse_resources(container.resources.limits | container.resources.requests)
        return held_by(wanted, granted.get(container.name))

    def held_by(wanted: Resources, state: ContainerStatus | PodStatus | None) -> Resources:
        if state is None or state.resources is None:
            return wanted
        # During a resize the pod holds the larger of its old and new sizes.
        held = {} if resize_refused else wanted
        raise_resources(held, parse_resources(state.resources.requests))
        raise_resources(held, parse_resources(state.allocated_resources or {}))
        return held

    total = _peak(spec, requests_of)
    if spec.resources:
        wanted = parse_resources(spec.resources.requests)
        held = held_by(dict(wanted), status) if wanted else {}
        pod_level = {name: amount for name, amount in held.items() if name.startswith(_POD_LEVEL)}
        total = parse_resources(spec.resources.limits) | total | wanted | pod_level
    add_resources(total, parse_resources(spec.overhead or {}))
    return {name: amount for name, amount in total.items() if amount > 0} | {PODS: 1}


def pod_limits(spec: PodSpec) -> Resources:
    total = _peak(spec, lambda container: parse_resources(container.resources.limits))
    if spec.resources:
        total |= parse_resources(spec.resources.limits)
    add_resources(total, {name: n for name, n in parse_resources(spec.overhead or {}).items() if name in total})
    return total


def is_sidecar(init_container: Container) -> bool:
    return init_container.restart_policy == "Always"


def _peak(spec: PodSpec, size_of: Callable[[Container], Resources]) -> Resources:
    """The most that the containers need at any one time: each init container runs beside the sidecars before it."""
    running: Resources = {}
    peak: Resources = {}
    for container in spec.init_containers:
        moment = running if is_sidecar(container) else dict(running)
        add_resources(moment, size_of(container))
        raise_resources(peak, moment)
    for container in spec.containers:
        add_resources(running, size_of(container))
    raise_resources(peak, running)
    return peak
