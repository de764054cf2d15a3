"""The simulated controller of HorizontalPodAutoscalers and ScaledObjects."""

from datetime import datetime
from functools import partial

from nodesmith.api import kinds
from nodesmith.api.core.autoscalers import Autoscaler
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.inputs.autoscaling import SCALED_KINDS, Scaled, by_target
from nodesmith.inputs.stand_ins import scale_name
from nodesmith.inputs.workloads import is_shape_only
from nodesmith.sim.cluster.context import ReconcileQueue, SimContext
from nodesmith.sim.observer import USER


class AutoscalerController:
    """The controller that keeps workloads within their autoscalers' bounds and schedules.

    The replicas that anyone else last gave a workload stand for its load. Workloads go by their `scale_name`.
    """

    def __init__(self, context: SimContext) -> None:
        self._server = context.server
        self._queue = ReconcileQueue(context.timers, "autoscaler", self._reconcile)
        self._scalers: dict[str, dict[tuple[type, str], Autoscaler]] = {}
        self._workloads: dict[str, tuple[Kind[Object], str]] = {}
        self._asked: dict[str, int] = {}
        self._wakes_at: dict[str, datetime] = {}
        self._unsettled: dict[str, None] = {}
        self._is_writing = False
        for kind in kinds.AUTOSCALERS:
            self._server.subscribe(kind, self._scaler_changed)
        for scaled in SCALED_KINDS:
            self._server.subscribe(scaled, partial(self._workload_changed, scaled))

    def ask(self, kind: Kind[Object], workload: Object, replicas: int) -> None:
        """Notes a workload's load, which may call for the very replicas that it has."""
        self._asked[name := scale_name(kind, workload)] = replicas
        self._unsettle(name)

    def settle(self) -> None:
        """Acts now on what has changed, so that no pod is made only to be deleted. Raises Refused."""
        for name in list(self._unsettled):
            self._reconcile(name)

    def _scaler_changed(self, old: Autoscaler | None, new: Autoscaler | None) -> None:
        if old:
            del self._scalers[old.target][type(old), old.key]
        if new:
            self._scalers.setdefault(new.target, {})[type(new), new.key] = new
            self._unsettle(new.target)

    def _workload_changed(self, kind: Kind[Object], old: Scaled | None, new: Scaled | None) -> None:
        if old and new is None:
            self._workloads.pop(name := scale_name(kind, old), None)
            self._asked.pop(name, None)
        elif new is None or self._is_writing or is_shape_only(new):
            return
        elif old is None or is_shape_only(old) or old.spec.replicas != new.spec.replicas:
            self._workloads[name := scale_name(kind, new)] = kind, new.key
            is_stated = old is None or "replicas" in self._server.body(kind, new.key)["spec"]
            self.ask(kind, new, new.spec.replicas if is_stated else self._asked.get(name, 1))

    def _unsettle(self, name: str) -> None:
        if self._scalers.get(name):
            self._unsettled[name] = None
            self._queue.add(name)

    def _reconcile(self, name: str) -> None:
        self._unsettled.pop(name, None)
        scaler, now = by_target(self._scalers[name].values()).get(name), self._server.clock.now()
        if scaler is None or name not in self._workloads:
            return
        if (wakes_at := scaler.next_change(now)) and wakes_at != self._wakes_at.get(name):
            self._wakes_at[name] = wakes_at
            self._queue.add_after((wakes_at - now).total_seconds(), name)
        kind, key = self._workloads[name]
        self._is_writing = True
        try:  # as the user, since it is a change of load that the checkers must allow for
            self._server.patch(kind, key, {"spec": {"replicas": scaler.replicas(self._asked[name], now)}}, USER)
        finally:
            self._is_writing = False
