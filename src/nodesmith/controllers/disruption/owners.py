"""What a pod's owner will do about its loss."""

from datetime import timedelta

from nodesmith.api import kinds
from nodesmith.api.pods import Pod
from nodesmith.controllers.context import Context
from nodesmith.kube.port import ApiError, NotFound
from nodesmith.planning.lost_work import job_key

FIRST_JOB_BACKOFF, LONGEST_JOB_BACKOFF = timedelta(seconds=10), timedelta(minutes=10)


async def is_wanted(ctx: Context, pod: Pod) -> bool | None:
    """Whether the owner still wants a successor for the pod, if that can be known."""
    if key := job_key(pod):
        job = ctx.store.get(kinds.JOB, key)
        return None if job is None else _active_siblings(ctx, pod) < job.pods_wanted
    ref = pod.controller
    kind = next((k for k in kinds.REPLICATED if ref and (ref.api_version, ref.kind) == (k.api_version, k.name)), None)
    if ref is None or kind is None:
        return None
    try:
        owner = await ctx.api.get(kind, f"{pod.metadata.namespace}/{ref.name}")
    except ApiError as error:
        return False if isinstance(error, NotFound) else None
    if owner.deleting or owner.metadata.uid != ref.uid:
        return False
    if ref.kind == "StatefulSet":
        ordinal = pod.name.rpartition("-")[2]
        return not ordinal.isdecimal() or 0 <= int(ordinal) - owner.spec.ordinals.start < owner.spec.replicas
    return _active_siblings(ctx, pod) < owner.spec.replicas


def longest_backoff(ctx: Context, pod: Pod) -> timedelta:
    """How long the owner may wait before it makes a successor. A Job doubles that with each failure."""
    if not (key := job_key(pod)):
        return timedelta(0)
    job = ctx.store.get(kinds.JOB, key)
    if job is None or job.spec.pod_failure_policy:  # the failures that it ignores count here, but not in its status
        return LONGEST_JOB_BACKOFF
    backoff: timedelta = FIRST_JOB_BACKOFF * 2 ** min(job.failures, 16)
    return min(backoff, LONGEST_JOB_BACKOFF)


def owner_of(pod: Pod) -> str:
    return owner.uid if (owner := pod.controller) else ""


def _active_siblings(ctx: Context, pod: Pod) -> int:
    owner = owner_of(pod)
    return sum(
        owner_of(other) == owner and not (other.deleting or other.finished) for other in ctx.store.all(kinds.POD)
    )
