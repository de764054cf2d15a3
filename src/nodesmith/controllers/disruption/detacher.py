"""Takes pods from their ReplicaSets, and knows whether the controller may."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from nodesmith.api import kinds
from nodesmith.api.pool_settings import PoolSettings
from nodesmith.controllers.runtime.context import Context
from nodesmith.controllers.runtime.queue import until_current
from nodesmith.controllers.runtime.requests import edit
from nodesmith.kube.port import DENIED, ApiError, NotFound
from nodesmith.planning.rules.departures import Departure
from nodesmith.planning.rules.detached import detaching
from nodesmith.planning.rules.successor_first import SuccessorFirstRules

CHECK_RIGHTS_SECONDS = 60
MOST_DENIALS = 1000
_NO_SUCH_POD = "nodesmith-checks-its-right-to-patch"


class PodDetacher:
    """Detaches pods. Once a right turns out to be missing, it has them evicted plainly until that is granted."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self.denials: dict[str, str] = {}
        """By UID, why admission refused to let a pod be detached."""
        self.listeners: list[Callable[[], None]] = []
        """Each is called when `missing_right` has changed."""
        self._forbidden_in = self._announced = ""  # a namespace, and a right
        self._has_warned = False

    @property
    def missing_right(self) -> str:
        if unseen := [kind.plural for kind in kinds.FOR_DETACHING if self._ctx.store.is_forbidden(kind)]:
            return f"watch {', '.join(unseen)}"
        return "patch pods" if self._forbidden_in else ""

    def rules(self) -> SuccessorFirstRules:
        return SuccessorFirstRules(self._ctx.store, self._ctx.clock.now(), self.missing_right)

    async def run(self) -> None:
        while True:
            await until_current(self._ctx)
            if self._forbidden_in:
                await self._ask_again()
            self._announce()
            await asyncio.sleep(CHECK_RIGHTS_SECONDS)

    async def detach(self, departure: Departure, settings: PoolSettings) -> None:
        """Detaches the pod, provided that it is still as it was seen. Raises ApiError."""
        ctx, pod = self._ctx, departure.pod
        if (deployment := self.rules().deployment_of(pod)) is None:
            raise NotFound("its Deployment is gone", 404)
        metadata = detaching(pod, deployment, departure.ready, ctx.clock.now(), settings.drain_timeout)
        try:
            await edit(ctx, kinds.POD, pod, **metadata)
        except ApiError as error:
            if _is_for_want_of_a_right(error):
                self._forbidden_in = pod.metadata.namespace
                self._announce()
            elif error.status in DENIED:
                self.denials[pod.metadata.uid] = f"the API server refused to detach it: {error}"
                if len(self.denials) > MOST_DENIALS:
                    del self.denials[next(iter(self.denials))]
            raise

    async def _ask_again(self) -> None:
        """Patches a pod that does not exist. The server looks for it only if the right is there."""
        with suppress(ApiError):
            try:
                await self._ctx.api.patch(kinds.POD, f"{self._forbidden_in}/{_NO_SUCH_POD}", {})
            except NotFound:
                self._forbidden_in = ""

    def _announce(self) -> None:
        if (right := self.missing_right) == self._announced:
            return
        self._announced = right
        if right and not self._has_warned:
            self._has_warned = True
            fix = "grant patch on pods, and list and watch on " + ", ".join(k.plural for k in kinds.FOR_DETACHING)
            self._ctx.log.warning(f"not allowed to {right}, so no successor starts before an eviction", fix=fix)
        for listener in self.listeners:
            listener()


def _is_for_want_of_a_right(error: ApiError) -> bool:
    """Whether authorization refused the patch. Admission may answer with the same status."""
    return error.status == 403 and "cannot patch resource" in str(error)
