"""The simulated DaemonSet controller."""

import msgspec

from nodesmith.api import kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import Pod, PodStatus
from nodesmith.api.core.taints import NO_EXECUTE
from nodesmith.api.core.workloads import DaemonSet
from nodesmith.api.meta import Json
from nodesmith.api.unstructured import share_of
from nodesmith.cluster.needs import NODE_NAME, PodNeeds
from nodesmith.cluster.pod_index import daemon_pod
from nodesmith.cluster.pod_needs import NeedsReader
from nodesmith.scheduling.rules import taint_refusal
from nodesmith.sim.cluster.context import SimContext
from nodesmith.sim.cluster.workloads.base import WorkloadController


class DaemonSetController(WorkloadController[DaemonSet]):
    """The controller that keeps a DaemonSet's pod on each node that suits it, and rolls it."""

    def __init__(self, context: SimContext) -> None:
        super().__init__(context, kinds.DAEMON_SET)
        self._reader = NeedsReader()
        self._stale: dict[str, dict[str, None]] = {}  # by DaemonSet, the nodes to look at
        self._pods: dict[tuple[str, str], dict[str, Pod]] = {}  # by owner's UID and node
        self._wanted: dict[str, set[str]] = {}  # by owner's UID, the nodes on which it would make a pod
        context.server.subscribe(kinds.DAEMON_SET, self._set_changed)
        context.server.subscribe(kinds.NODE, self._node_changed)
        context.server.subscribe(kinds.POD, self._index)

    def _set_changed(self, old: DaemonSet | None, new: DaemonSet | None) -> None:
        if new:
            self._stale.setdefault(new.key, {}).update(dict.fromkeys(self.server.all(kinds.NODE)))
            self.queue.add(new.key)

    def _node_changed(self, old: Node | None, new: Node | None) -> None:
        same = old and new and (old.metadata.labels, old.spec.taints) == (new.metadata.labels, new.spec.taints)
        if (node := new or old) and not same:
            for key in self.server.all(kinds.DAEMON_SET):
                self._stale.setdefault(key, {})[node.name] = None
                self.queue.add(key)

    def _index(self, old: Pod | None, new: Pod | None) -> None:
        if (pod := new or old) and pod.is_daemon and (owner := pod.controller):
            place = owner.uid, _node_of(pod)
            pods = self._pods.setdefault(place, {})
            pods[pod.key] = pod
            if new is None:
                del pods[pod.key]
                if not pods:
                    del self._pods[place]
            self._stale.setdefault(f"{pod.metadata.namespace}/{owner.name}", {})[place[1]] = None

    def reconcile(self, owner: DaemonSet) -> None:
        needs = self._reader.read(*daemon_pod(owner), PodStatus())
        lacking = [name for name in list(self._stale.get(owner.key, ())) if self._reconcile_node(owner, needs, name)]
        self._stale[owner.key] = dict.fromkeys(lacking)  # for the next try, should their pods be refused
        for name in lacking:
            self.create_pod(owner, _pinned(needs, name))
        del self._stale[owner.key]
        if self.outdated:
            self._roll(owner, needs)

    def _reconcile_node(self, owner: DaemonSet, needs: PodNeeds, name: str) -> bool:
        """Deletes the pods that may not stay, and says whether the node lacks one."""
        place, wanted = (owner.metadata.uid, name), self._wanted.setdefault(owner.metadata.uid, set())
        pods = list(self._pods.get(place, {}).values())
        wanted.discard(name)
        if (node := self.server.get(kinds.NODE, name)) is None:
            for pod in pods:
                if not pod.spec.node_name:  # the rest are the pod collector's
                    self.delete_pod(pod)
            return False
        labels, taints = node.metadata.labels | {NODE_NAME: name}, node.spec.taints
        selected = all(node_filter.passes(labels) for node_filter in needs.required.filters)
        may_stay = selected and not taint_refusal(needs, (taint for taint in taints if taint.effect == NO_EXECUTE))
        for pod in pods:
            if pod.finished or not may_stay:
                self.delete_pod(pod)
        if selected and not taint_refusal(needs, taints):
            wanted.add(name)
        return name in wanted and place not in self._pods

    def _roll(self, owner: DaemonSet, needs: PodNeeds) -> None:
        """Replaces outdated pods. Where no new one is wanted, the old one's absence uses none of `maxUnavailable`."""
        strategy = self.server.body(self.kind, owner.key)["spec"].get("updateStrategy", {})
        if strategy.get("type") == "OnDelete":
            return
        limits, wanted = strategy.get("rollingUpdate", {}), self._wanted.get(owner.metadata.uid, set())
        pods = self.pods_of(owner)
        old = {_node_of(pod): pod for pod in pods if not pod.deleting and self.is_outdated(pod)}
        new = {_node_of(pod): pod for pod in pods if not pod.deleting and not self.is_outdated(pod)}
        if surge := share_of(limits.get("maxSurge", 0), len(wanted), round_up=True):
            self._surge(owner, needs, old, new, surge)
            return
        limit = max(1, share_of(limits.get("maxUnavailable", 1), len(wanted), round_up=True))
        serving = {name for name, pod in (old | new).items() if pod.ready}
        spare = limit - len(wanted.union(map(_node_of, pods)) - serving)
        ready = [pod for pod in old.values() if pod.ready]
        for pod in [pod for pod in old.values() if not pod.ready] + ready[: max(spare, 0)]:
            self.delete_pod(pod)

    def _surge(self, owner: DaemonSet, needs: PodNeeds, old: dict[str, Pod], new: dict[str, Pod], limit: int) -> None:
        spare = limit - sum(name in old and not pod.ready for name, pod in new.items())
        for name, pod in old.items():
            if name not in self._wanted[owner.metadata.uid] or (name in new and new[name].ready):
                self.delete_pod(pod)
            elif name not in new and (spare > 0 or not pod.ready):
                spare -= pod.ready
                self.create_pod(owner, _pinned(needs, name))


def _node_of(pod: Pod) -> str:
    return pod.spec.node_name or pod.pinned_node


def _pinned(needs: PodNeeds, node_name: str) -> Json:
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node_name]}]}
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    return {"spec": {"affinity": affinity, "tolerations": msgspec.to_builtins(list(needs.tolerations))}}
