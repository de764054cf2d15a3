"""Owners that the input leaves out, or whose controller is not simulated. They replace lost pods like for like.

A pod with `restartPolicy: Never` is not replaced, unless it is a Job's.
"""

from collections import Counter

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.meta import Json
from nodesmith.kube.port import Refused
from nodesmith.sim.apiserver.documents import merged
from nodesmith.sim.apiserver.kinds import REPLICA_SET, STATEFUL_SET
from nodesmith.sim.cluster.agenda import LAST_RETRY_SECONDS, REACTION_SECONDS
from nodesmith.sim.cluster.workloads.base import controller_of, is_active
from nodesmith.sim.cluster.world import World
from nodesmith.sim.observer import WORKLOADS

_JOB = kinds.JOB.api_version, kinds.JOB.name


class StandIns:
    def __init__(self, world: World) -> None:
        self._world, self._server = world, world.server
        self._owed: Counter[str] = Counter()
        self._awaited: dict[str, Json] = {}  # by key: StatefulSet pods, whose successors need their names
        self._bodies: dict[str, Json] = {}
        world.server.subscribe(kinds.POD, self._pod_changed)

    def serves(self, pod: Pod) -> bool:
        owner = pod.controller
        if owner is None or pod.is_daemon or pod.is_static or not self._server.ownership.exists(owner):
            return False
        return not any(controller_of(self._server, pod, kind) for kind in (REPLICA_SET, STATEFUL_SET, kinds.JOB))

    def replicas(self, owner_uid: str) -> int:
        return self._owed[owner_uid] + sum(map(is_active, self._server.ownership.owned(owner_uid, kinds.POD)))

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        if new and old is None and new.controller and is_active(new):
            self._bodies[new.key] = self._server.body(kinds.POD, new.key)
        if old is None or (new and is_active(new)) or (owner := old.controller) is None:
            return
        body = self._bodies.pop(old.key, None)
        if body and not (new and new.status.phase == "Succeeded") and self.serves(old) and _comes_back(old):
            self._owed[owner.uid] += 1
            if owner.kind == STATEFUL_SET.name:
                self._awaited[old.key] = body
            else:
                self._world.agenda.after(REACTION_SECONDS, self._replace, old, body, "")
        if new is None and (body := self._awaited.pop(old.key, None)):
            self._world.agenda.after(REACTION_SECONDS, self._replace, old, body, old.name)

    def _replace(self, lost: Pod, body: Json, name: str, waited: float = 0.5) -> None:
        owner, agenda = lost.controller, self._world.agenda
        assert owner is not None
        self._owed[owner.uid] -= 1
        agenda.refusals.pop(f"pod/{lost.key}", None)
        if not self.serves(lost):
            return
        meta = {part: body["metadata"].get(part) for part in ("namespace", "labels", "annotations", "ownerReferences")}
        copy = {"metadata": merged({"name": name, "generateName": f"{owner.name}-"}, meta)}
        try:
            # Restored, not created: the input may lack the pod's PriorityClass too.
            reviewed = self._server.review_pod(copy | {"spec": merged(body["spec"], {"nodeName": None})})
            self._server.restore(kinds.POD, reviewed, WORKLOADS)
        except Refused as error:
            agenda.refusals[f"pod/{lost.key}"] = str(error)
            self._owed[owner.uid] += 1
            wait = min(2 * waited, LAST_RETRY_SECONDS)
            agenda.after(wait, self._replace, lost, body, name, wait)


def _comes_back(pod: Pod) -> bool:
    owner = pod.controller
    return pod.spec.restart_policy != "Never" or (owner is not None and (owner.api_version, owner.kind) == _JOB)
