"""An index of each Deployment's pods by ReplicaSet."""

from typing import Any

from nodesmith.api.core.pods import Pod, deployment_of


class ReplicaSetIndex:
    """The unfinished pods of each Deployment, by ReplicaSet. The model has one, and a watch can feed another."""

    def __init__(self) -> None:
        self.mixed: dict[str, dict[str, dict[str, Pod]]] = {}
        """The Deployments that have pods of several ReplicaSets, each with its pods by ReplicaSet and name."""
        self.notes: dict[str, Any] = {}
        """By Deployment, what planners have worked out from its pods. It is dropped whenever one of them changes."""
        self._all: dict[str, dict[str, dict[str, Pod]]] = {}

    def note(self, old: Pod | None, new: Pod | None) -> None:
        """Applies a change to one pod."""
        if old is not None:
            self._file(old, present=False)
        if new is not None and not new.finished:
            self._file(new, present=True)

    def _file(self, pod: Pod, *, present: bool) -> None:
        if not (deployment := deployment_of(pod)) or (owner := pod.controller) is None:
            return
        sets = self._all.setdefault(deployment, {})
        pods = sets.setdefault(owner.name, {})
        if present:
            pods[pod.name] = pod
        else:
            pods.pop(pod.name, None)
        if not pods:
            del sets[owner.name]
        if not sets:
            del self._all[deployment]
        if len(sets) > 1:
            self.mixed[deployment] = sets
        else:
            self.mixed.pop(deployment, None)
        self.notes.pop(deployment, None)
