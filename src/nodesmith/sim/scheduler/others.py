"""What the simulated scheduler does in the place of other schedulers."""

from collections.abc import Sequence

from nodesmith.api import kinds
from nodesmith.api.core.pods import DEFAULT_SCHEDULER, Pod
from nodesmith.api.reasons import some
from nodesmith.inputs.assumptions import pod_specs
from nodesmith.inputs.items import InputObject, Warn, of_kind
from nodesmith.sim.scheduler.state import SchedulingQueue


def serve_other_schedulers(queue: SchedulingQueue, items: Sequence[InputObject], warn: Warn) -> None:
    """Has their pods placed too, but for those of a dump that they are holding back."""
    if names := some(spec.scheduler_name for _, spec in pod_specs(items) if spec.scheduler_name != DEFAULT_SCHEDULER):
        warn(f"the pods of these schedulers are placed by kube-scheduler's rules, with no queues or gangs: {names}")
    queue.serves_other_schedulers = True
    queue.held = {pod.metadata.uid for _, pod in of_kind(items, kinds.POD) if _is_held(pod)}


def _is_held(pod: Pod) -> bool:
    tried = pod.spec.node_name or pod.unschedulable or pod.status.nominated_node_name
    return bool(pod.metadata.uid) and pod.spec.scheduler_name != DEFAULT_SCHEDULER and not tried
