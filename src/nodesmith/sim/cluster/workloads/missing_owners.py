"""Simulated behaviour for the owners of pods that have no controller of their own here."""

from collections import Counter
from functools import partial

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import DETACHED
from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import REPLICA_SET, STATEFUL_SET
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import merged, over_the_wire
from nodesmith.kube.port import Refused
from nodesmith.planning.rules.detached import putting_back
from nodesmith.sim.apiserver.eviction import budgets_over
from nodesmith.sim.apiserver.server import view_of
from nodesmith.sim.cluster.context import LAST_RETRY_SECONDS, REACTION_SECONDS, SimContext
from nodesmith.sim.cluster.kubelets import OPERATOR_TIME, seconds_of
from nodesmith.sim.cluster.workloads.base import controller_of, is_active
from nodesmith.sim.cluster.workloads.replicated import deletion_rank
from nodesmith.sim.observer import OPERATOR, WORKLOADS, SimObserver

_JOB = kinds.JOB.api_version, kinds.JOB.name


class MissingOwnerController:
    """The controller for owners that the input leaves out, or whose kind is not simulated.

    It replaces a lost pod with a copy. One with `restartPolicy: Never` is not replaced, unless it is a Job's. A pod
    that is taken from its owner is lost too, and when it comes back the owner has one too many.
    """

    def __init__(self, context: SimContext) -> None:
        self._context, self._server = context, context.server
        self._missing: Counter[str] = Counter()  # by the owner's UID, and negative while it has too many
        self._awaited: dict[str, Json] = {}  # by key: StatefulSet pods, whose successors need their names
        self._bodies: dict[str, Json] = {}
        context.server.subscribe(kinds.POD, self._pod_changed)

    def serves(self, pod: Pod) -> bool:
        owner = pod.controller
        if owner is None or pod.is_daemon or pod.is_static or not self._server.ownership.exists(owner):
            return False
        return not any(controller_of(self._server, pod, kind) for kind in (REPLICA_SET, STATEFUL_SET, kinds.JOB))

    def replicas(self, owner_uid: str) -> int:
        return self._missing[owner_uid] + sum(map(is_active, self._server.ownership.owned(owner_uid, kinds.POD)))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and is_active(new):
            if new.controller and not (old and old.controller):
                self._bodies[new.key] = self._server.body(kinds.POD, new.key)
                if old and self.serves(new):
                    self._missing[new.controller.uid] -= 1
                    self._context.timers.after(REACTION_SECONDS, self._shrink, new.controller.uid)
            elif old is None and new.detached_from:  # by then a Deployment has rebuilt its ReplicaSets
                self._context.timers.after(2 * REACTION_SECONDS, self._make_up_for, new)
        if old is None or (new and is_active(new) and new.controller) or (owner := old.controller) is None:
            return
        body = self._bodies.pop(old.key, None)
        comes_back = old.spec.restart_policy != "Never" or (owner.api_version, owner.kind) == _JOB
        if body and not (new and new.status.phase == "Succeeded") and self.serves(old) and comes_back:
            self._missing[owner.uid] += 1
            if owner.kind == STATEFUL_SET.name:
                self._awaited[old.key] = body
            else:
                self._context.timers.after(REACTION_SECONDS, self._replace, old, body, "")
        if new is None and (body := self._awaited.pop(old.key, None)):
            self._context.timers.after(REACTION_SECONDS, self._replace, old, body, old.name)

    def _shrink(self, owner_uid: str) -> None:
        pods = [pod for pod in self._server.ownership.owned(owner_uid, kinds.POD) if is_active(pod)]
        if pods and self._missing[owner_uid] < 0:
            rank = partial(deletion_rank, self._context, Counter(pod.spec.node_name for pod in pods))
            self._server.delete(kinds.POD, min(pods, key=rank).key, WORKLOADS)

    def _make_up_for(self, detached: Pod) -> None:
        """Makes the successor of a pod that was detached in the dump, if the dump has none."""
        record, before = DETACHED.read(detached), putting_back(detached)
        if record and before and self._context.current(detached):
            body = merged(self._server.body(kinds.POD, detached.key), over_the_wire({"metadata": before}))
            if self.serves(lost := view_of(kinds.POD, body)) and self.replicas(record.replica_set_uid) < record.ready:
                self._missing[record.replica_set_uid] += 1
                self._replace(lost, body, "")

    def _replace(self, lost: Pod, body: Json, name: str, waited: float = 0.5) -> None:
        owner, timers = lost.controller, self._context.timers
        assert owner is not None
        timers.refusals.pop(f"pod/{lost.key}", None)
        if self._missing[owner.uid] <= 0:  # another pod has come back
            return
        self._missing[owner.uid] -= 1
        if not self.serves(lost):
            return
        meta = {part: body["metadata"].get(part) for part in ("namespace", "labels", "annotations", "ownerReferences")}
        copy = {"metadata": merged({"name": name, "generateName": f"{owner.name}-"}, meta)}
        try:
            # Restored, not created: the input may lack the pod's PriorityClass too.
            reviewed = self._server.review_pod(copy | {"spec": merged(body["spec"], {"nodeName": None})})
            self._server.restore(kinds.POD, reviewed, WORKLOADS)
        except Refused as error:
            timers.refusals[f"pod/{lost.key}"] = str(error)
            self._missing[owner.uid] += 1
            wait = min(2 * waited, LAST_RETRY_SECONDS)
            timers.after(wait, self._replace, lost, body, name, wait)


DEFAULT_OPERATOR_SECONDS = 30


class SimDatabaseOperator(SimObserver):
    """An operator that moves its own pod after a refused eviction, as CloudNativePG and Strimzi do."""

    def __init__(self, context: SimContext) -> None:
        self._context = context
        self._asked: set[str] = set()
        context.server.observers.append(self)

    def refused_eviction(self, pod: Pod) -> None:
        objects = (pod, *budgets_over(self._context.server, pod))
        opted_in = any(obj.metadata.annotations.get(keys.MOVED_BY_OPERATOR) == "true" for obj in objects)
        seconds = seconds_of(pod, OPERATOR_TIME, DEFAULT_OPERATOR_SECONDS)
        if opted_in and seconds is not None and pod.metadata.uid not in self._asked:
            self._asked.add(pod.metadata.uid)
            self._context.timers.after(seconds, self._move, pod)

    def _move(self, pod: Pod) -> None:
        self._asked.discard(pod.metadata.uid)
        if self._context.current(pod):
            self._context.server.delete(kinds.POD, pod.key, OPERATOR)
