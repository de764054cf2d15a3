"""Which pods the scheduler tries next, and what makes it try a refused one again."""

from collections.abc import Callable
from dataclasses import dataclass

from nodesmith.api import kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod
from nodesmith.sim.cluster.context import REACTION_SECONDS, SimContext
from nodesmith.sim.scheduler.cache import STORAGE_KINDS, affects_scheduling

# kube-scheduler's defaults
FIRST_BACKOFF_SECONDS, LAST_BACKOFF_SECONDS = 1, 10
FLUSH_SECONDS = 300


@dataclass(eq=False)
class _Entry:
    key: str
    priority: int
    since: float
    backoff: float = 0


class SchedulingQueue:
    """The pods that the simulated scheduler has to try, and the refused ones that wait for a change."""

    def __init__(self, context: SimContext, work: Callable[[], None]) -> None:
        self.names = {"default-scheduler"}  # pods that ask for any other scheduler are left alone
        self._context, self._work = context, work
        self._active: dict[str, _Entry] = {}
        self._refused: dict[str, _Entry] = {}
        self._with_pod_rules: dict[str, None] = {}  # refused pods that another pod's arrival might help
        self._taken: dict[str, _Entry] = {}
        self._flush_due = False
        context.server.subscribe(kinds.POD, self._pod_changed)
        context.server.subscribe(kinds.NODE, self._node_changed)
        for kind in STORAGE_KINDS:
            context.server.subscribe(kind, lambda old, new: self.retry_all())

    def take(self) -> list[str]:
        """Takes the active pods, by priority and age.

        As in kube-scheduler, a back-off only puts a pod behind others.
        """
        now = self._now()
        self._taken, self._active = self._active, {}
        entries = sorted(self._taken.values(), key=lambda e: (e.since + e.backoff > now, -e.priority, e.since))
        return [entry.key for entry in entries]

    def refuse(self, key: str, *, has_pod_rules: bool) -> None:
        entry = self._refused[key] = self._taken.pop(key)
        entry.since = self._now()
        entry.backoff = min(2 * entry.backoff or FIRST_BACKOFF_SECONDS, LAST_BACKOFF_SECONDS)
        if has_pod_rules:
            self._with_pod_rules[key] = None
        if not self._flush_due:
            self._flush_due = True
            self._context.timers.after(FLUSH_SECONDS, self._flush)

    def retry_all(self) -> None:
        for key in list(self._refused):
            self._retry(key)

    def _retry(self, key: str) -> None:
        self._with_pod_rules.pop(key, None)
        self._activate(self._refused.pop(key))

    def _activate(self, entry: _Entry) -> None:
        if not self._active:
            self._context.timers.after(REACTION_SECONDS, self._work)
        self._active[entry.key] = entry

    def _flush(self) -> None:
        now = self._now()
        for key in [key for key, entry in self._refused.items() if now - entry.since > FLUSH_SECONDS - 1]:
            self._retry(key)
        self._flush_due = bool(self._refused)
        if self._refused:
            self._context.timers.after(next(iter(self._refused.values())).since + FLUSH_SECONDS - now, self._flush)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if (pod := new or old) is None or not affects_scheduling(old, new):
            return
        key = pod.key
        entry = self._active.pop(key, None) or self._refused.pop(key, None)
        self._with_pod_rules.pop(key, None)
        if new and self._is_ours(new):
            self._activate(entry or _Entry(key, new.spec.priority, self._now()))
        elif (new is None or new.finished) and (pod.spec.node_name or pod.status.nominated_node_name):
            self.retry_all()
        elif pod.spec.node_name:
            for waiting in list(self._with_pod_rules):
                self._retry(waiting)

    def _is_ours(self, pod: Pod) -> bool:
        spec = pod.spec
        waits = not (spec.node_name or spec.scheduling_gates or pod.deleting or pod.finished)
        return waits and spec.scheduler_name in self.names

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        if old is None or new is None or _scheduling_fields(old) != _scheduling_fields(new):
            self.retry_all()

    def _now(self) -> float:
        return self._context.server.clock.now().timestamp()


def _scheduling_fields(node: Node) -> tuple[object, ...]:
    return node.metadata.labels, node.spec.taints, node.spec.unschedulable, node.status.allocatable
