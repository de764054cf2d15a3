"""Tells the owners of pods on our nodes how their do-not-disrupt annotation is read."""

from datetime import timedelta

from nodesmith.api import keys
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import POD
from nodesmith.controllers.disruption.marks import managed_claim
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import WorkQueue
from nodesmith.planning.rules.eviction import do_not_disrupt, protection_period

_SELF_EVIDENT = ("true", "false")


class DoNotDisruptReporter:
    """Emits an event when a pod's do-not-disrupt is invalid, starts to run out, or has run out."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._queue = WorkQueue(ctx, "pod.protection", self._reconcile, workers=1)
        self._running_out: set[str] = set()  # so that a restart does not announce every protection that ever ended

    async def run(self) -> None:
        self._ctx.store.subscribe(POD, self._on_pod)
        await self._queue.run()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        if (pod := new or old) and _terms(old) != _terms(new):
            self._running_out.discard(pod.key)
            self._queue.add(pod.key)

    async def _reconcile(self, key: str) -> timedelta | None:
        ctx, now = self._ctx, self._ctx.clock.now()
        pod = ctx.store.get(POD, key)
        if pod is None or _terms(pod) is None or not managed_claim(ctx, pod.spec.node_name):
            return None
        text = pod.metadata.annotations[keys.DO_NOT_DISRUPT]
        if protection_period(text) is None:
            message = f'{keys.DO_NOT_DISRUPT} protects nothing: {text!r} is neither "true" nor a duration such as 30m'
            ctx.events.warning(POD, pod, "InvalidDoNotDisruptAnnotation", message)
        elif (protection := do_not_disrupt(pod, now)) and protection.until:
            self._running_out.add(key)
            ctx.events.normal(POD, pod, "DoNotDisruptUntil", f"Protected until {format_time(protection.until)}")
            return protection.until - now
        elif key in self._running_out:
            self._running_out.remove(key)
            message = f"No longer protected: the {text} of {keys.DO_NOT_DISRUPT} have passed"
            ctx.events.normal(POD, pod, "DoNotDisruptGracePeriodElapsed", message)
        return None


def _terms(pod: Pod | None) -> tuple[object, ...] | None:
    """What the events depend on, if the pod calls for any."""
    if pod is None or pod.finished or pod.deleting or pod.status.start_time is None:
        return None
    text = pod.metadata.annotations.get(keys.DO_NOT_DISRUPT)
    return None if text is None or text in _SELF_EVIDENT else (pod.metadata.uid, text, pod.status.start_time)
