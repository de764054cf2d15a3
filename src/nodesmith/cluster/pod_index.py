"""Sorts pods into classes, and keeps them sorted as pods, DaemonSets, selectors, namespaces and volumes change."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from nodesmith.api.core.pods import NodeAffinity, Pod, PodSpec, PodStatus
from nodesmith.api.core.taints import NO_EXECUTE, NO_SCHEDULE, Taint, Toleration
from nodesmith.api.core.workloads import DaemonSet
from nodesmith.api.meta import ObjectMeta
from nodesmith.cluster.features import FEATURE
from nodesmith.cluster.layout import PodLayout
from nodesmith.cluster.needs import DomainCountQuery, PodIdentity, PodNeeds, tolerates_all
from nodesmith.cluster.pod_needs import NeedsReader
from nodesmith.cluster.replica_sets import ReplicaSetIndex
from nodesmith.cluster.state import NodeShape, NodeState, PodClass, PodState, bump
from nodesmith.cluster.volumes import VolumeIndex, VolumeNeeds

Groups = dict[str, dict[str, PodState]]
_ANY_OTHER = "(any other value)"  # for a key whose mere presence is selected on
_CONDITIONS = {"not-ready": NO_EXECUTE, "unreachable": NO_EXECUTE} | dict.fromkeys(
    ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable"), NO_SCHEDULE
)


@dataclass(frozen=True, eq=False)
class DaemonSetPod:
    """The pod that a DaemonSet will put on each node that suits it."""

    key: str
    cls: PodClass

    def tolerates(self, taints: Iterable[Taint]) -> bool:
        return tolerates_all(self.cls.needs.tolerations, taints)

    def runs_on(self, shape: NodeShape) -> bool:
        return self.tolerates(shape.taints) and all(f.passes(shape.labels) for f in self.cls.needs.required.filters)


def daemon_pod(daemon_set: DaemonSet) -> tuple[ObjectMeta, PodSpec]:
    """The template, with the tolerations that the DaemonSet controller adds."""
    template = daemon_set.spec.template
    conditions = _CONDITIONS | ({"network-unavailable": NO_SCHEDULE} if template.spec.host_network else {})
    added = (Toleration(f"node.kubernetes.io/{name}", "Exists", effect=effect) for name, effect in conditions.items())
    meta = replace(template.metadata, namespace=daemon_set.metadata.namespace)
    return meta, replace(template.spec, tolerations=(*template.spec.tolerations, *added))


class PodIndex:
    """The model's pods, each in its class, and indexed by node, volume claim and owner."""

    def __init__(self, layout: PodLayout) -> None:
        self.all: dict[str, PodState] = {}
        self.by_node: Groups = {}
        """Unbound pods are under the empty name."""
        self.by_claim: Groups = {}
        self.presumed_agents: Groups = {}
        """Pods that are taken to run on every node although no DaemonSet owns them, by owner."""
        self.replica_sets = ReplicaSetIndex()
        self.terminating: dict[str, PodState] = {}
        self.succeeded: dict[str, Pod] = {}
        """Pods that have run to completion. They are among no other pods."""
        self.daemons: dict[str, DaemonSetPod] = {}
        self.placeholders: dict[str, PodState] = {}
        """One for each CapacityBuffer, by its key. They are among no other pods."""
        self.volumes = VolumeIndex()
        self.namespace_labels: dict[str, tuple[tuple[str, str], ...]] = {}
        self.daemons_changed = False
        self.daemons_moved_on: dict[str, None] = {}
        self.features_needed = False
        """Whether any pod so far has needed a kubelet feature."""
        self._layout = layout
        self._priorities: dict[int, int] = {}
        self._reader = NeedsReader()
        self._by_daemon_set: Groups = {}
        self._daemon_sets: dict[str, DaemonSet] = {}
        self._stale_daemon_sets: dict[str, None] = {}
        # Only labels that some selector names tell classes apart. Otherwise each StatefulSet pod would be its own.
        self._selected: set[tuple[str, str]] = set()

    def copy_from(self, other: "PodIndex") -> None:
        """Fills a new index from another, without working out each pod's class again."""
        self.namespace_labels, self._selected = dict(other.namespace_labels), set(other._selected)
        self.features_needed, self.succeeded = other.features_needed, dict(other.succeeded)
        for key, daemon_set in other._daemon_sets.items():
            self.set_daemon_set(key, daemon_set)
        classes: dict[PodClass, PodClass] = {}
        for key, state in other.all.items():
            if cls := classes.get(state.cls):
                cls.users += 1
            else:
                cls = classes[state.cls] = self._layout.topology.acquire(state.cls.needs, state.cls.identity)
            self._set(key, PodState(state.pod, cls, state.volumes))

    def set_daemon_set(self, key: str, daemon_set: DaemonSet | None) -> None:
        old = self._daemon_sets.pop(key, None)
        if daemon_set is not None and not daemon_set.deleting:
            self._daemon_sets[key] = daemon_set
        if old is None or key not in self._daemon_sets or old.spec != self._daemon_sets[key].spec:
            self._stale_daemon_sets[key] = None

    def set_namespace(self, name: str, labels: Mapping[str, str]) -> dict[str, Pod]:
        """Records the namespace's labels, and returns the pods to be sorted again."""
        old = self.namespace_labels.pop(name, ())
        if labels:
            self.namespace_labels[name] = tuple(sorted(labels.items()))
        if old == self.namespace_labels.get(name, ()):
            return {}
        self._stale_daemon_sets |= dict.fromkeys(self._daemon_sets)
        return {key: state.pod for key, state in self.all.items() if state.cls.identity.namespace == name}

    def update(self, changed: Mapping[str, Pod | None], placeholders: Mapping[str, Pod] | None = None) -> None:
        """Applies the changes to pods. `placeholders` are all that the buffers have, changed or not."""
        self._reader.forget_beyond(len(self.all) + len(self._daemon_sets) + len(self.placeholders))
        live = {key: pod for key, pod in changed.items() if pod is not None and not pod.finished}
        for key, pod in changed.items():
            if key not in live and key in self.all:
                self._drop(key)
            if pod is not None and pod.status.phase == "Succeeded":
                self.succeeded[key] = pod
            else:
                self.succeeded.pop(key, None)
        read = {key: (pod, *self._needs_of(pod)) for key, pod in live.items()}
        stale = filter(None, map(self._daemon_sets.get, self._stale_daemon_sets))
        buffered = {key: (pod, *self._needs_of(pod)) for key, pod in (placeholders or {}).items()}
        distinct = {*(needs for _, needs, _ in (*read.values(), *buffered.values())), *map(self._template_needs, stale)}
        self.features_needed |= any(f.source == FEATURE for needs in distinct for f in needs.required.filters)
        if newly_selected := self._select(distinct):
            self._stale_daemon_sets |= dict.fromkeys(self._daemon_sets)
            for key, state in self.all.items():
                if key not in read and any(_as_selected(state.pod.metadata.labels, newly_selected)):
                    read[key] = state.pod, state.cls.needs, state.volumes
        for key, (pod, needs, volumes) in read.items():
            self._set(key, PodState(pod, self._acquire(needs, pod.metadata), volumes))
        earlier, self.placeholders = self.placeholders, {}
        for key, (pod, needs, volumes) in buffered.items():
            self.placeholders[key] = PodState(pod, self._acquire(needs, pod.metadata), volumes)
        for state in earlier.values():
            self._layout.topology.release(state.cls)

    def refresh_daemons(self) -> list[PodClass]:
        """Returns the classes of daemons that changed, to be released once no node awaits them."""
        retired = []
        for key in self._stale_daemon_sets:
            old = self.daemons.pop(key, None)
            if daemon_set := self._daemon_sets.get(key):
                needs = self._template_needs(daemon_set)
                # A real pod shows what admission added to the template.
                if pods := self._by_daemon_set.get(key):
                    newest = max(pods.values(), key=lambda state: state.pod.age_order)
                    needs = replace(needs, requests=newest.cls.needs.requests)
                self.daemons[key] = DaemonSetPod(key, self._acquire(needs, daemon_pod(daemon_set)[0]))
            self.daemons_changed |= old is None or key not in self.daemons or old.cls is not self.daemons[key].cls
            retired += [old.cls] if old else []
        self._stale_daemon_sets.clear()
        return retired

    def may_preempt(self, pod: Pod) -> bool:
        """Whether there is any pod that the scheduler would remove for this one."""
        return pod.spec.preemption_policy != "Never" and pod.spec.priority > min(self._priorities, default=0)

    @contextmanager
    def successor_of(self, pod: Pod) -> Iterator[PodState]:
        """A stand-in for the pod that will replace this one, which may be gone already."""
        fresh = replace(pod, metadata=replace(pod.metadata, deletion_timestamp=None))
        needs, volumes = self._needs_of(fresh)
        cls = self._acquire(needs, fresh.metadata)
        try:
            yield PodState(fresh, cls, volumes)
        finally:
            self._layout.topology.release(cls)

    def add_bound_pods(self, node: NodeState) -> None:
        """Puts on a node that has just appeared the pods that were already bound to it."""
        for key, state in self.by_node.get(node.name, {}).items():
            node.pods[key] = state
            self._layout.put(state, node)
        node.notes.clear()

    def _needs_of(self, pod: Pod) -> tuple[PodNeeds, VolumeNeeds]:
        spec, volumes = pod.spec, self.volumes.needs_of(pod)
        if spec.node_name and spec.affinity.node_affinity.required and pod.is_daemon:
            # Each is tied to its own node by name, which no longer matters and would make it a class of one.
            spec = replace(spec, affinity=replace(spec.affinity, node_affinity=NodeAffinity()))
        return self._reader.read(pod.metadata, spec, pod.status, volumes.filters, daemon_set_key(pod) or ""), volumes

    def _template_needs(self, daemon_set: DaemonSet) -> PodNeeds:
        return self._reader.read(*daemon_pod(daemon_set), PodStatus(), daemon_set=daemon_set.key)

    def _select(self, needs: Iterable[PodNeeds]) -> set[tuple[str, str]]:
        """Notes the labels that these needs select on, and returns the new ones."""
        wanted = _selected_by(query for one in needs for query in one.queries())
        if new := wanted - self._selected:
            self._selected = wanted | _selected_by(self._layout.topology.tallies)  # forgets those of past rollouts
        return new

    def _acquire(self, needs: PodNeeds, meta: ObjectMeta) -> PodClass:
        labels = tuple(sorted(_as_selected(meta.labels, self._selected)))
        namespace_labels = self.namespace_labels.get(meta.namespace, ())
        identity = PodIdentity(meta.namespace, namespace_labels, labels, meta.deletion_timestamp is not None)
        return self._layout.topology.acquire(needs, identity)

    def _set(self, key: str, state: PodState) -> None:
        old = self.all.get(key)
        if old is not None:
            was, pod = old.pod, state.pod
            same_pod = was.metadata.uid == pod.metadata.uid and was.spec.node_name == pod.spec.node_name
            if same_pod and old.cls is state.cls and old.volumes == state.volumes:
                self.replica_sets.note(was, pod)
                old.pod = state.pod
                if node := self._layout.nodes.get(state.pod.spec.node_name):
                    node.notes.clear()
                self._layout.topology.release(state.cls)
                return
            self._drop(key)
        self.all[key] = state
        self.replica_sets.note(None, state.pod)
        bump(self._priorities, state.pod.spec.priority, 1)
        if state.pod.deleting:
            self.terminating[key] = state
        for groups, name in self._groups_of(state.pod):
            groups.setdefault(name, {})[key] = state
        if node := self._note_move(state):
            node.pods[key] = state
            self._layout.put(state, node)

    def _drop(self, key: str) -> None:
        state = self.all.pop(key)
        self.replica_sets.note(state.pod, None)
        bump(self._priorities, state.pod.spec.priority, -1)
        self.terminating.pop(key, None)
        for groups, name in self._groups_of(state.pod):
            del groups[name][key]
            if not groups[name]:
                del groups[name]
        if node := self._note_move(state):
            del node.pods[key]
            self._layout.lift(state, node)
        self._layout.topology.release(state.cls)

    def _groups_of(self, pod: Pod) -> list[tuple[Groups, str]]:
        groups = [(self.by_node, pod.spec.node_name)]
        if pod.spec.volumes:
            groups += [(self.by_claim, claim) for claim in dict.fromkeys(pod.claim_keys)]
        if owner := daemon_set_key(pod):
            groups.append((self._by_daemon_set, owner))
        elif pod.is_presumed_agent:
            groups.append((self.presumed_agents, presumed_agents_key(pod)))
        return groups

    def _note_move(self, state: PodState) -> NodeState | None:
        """Notes what a pod's coming or going means for DaemonSets and for its node, which it returns."""
        node_name = state.pod.spec.node_name
        if owner := daemon_set_key(state.pod):
            self._stale_daemon_sets[owner] = None
            self.daemons_moved_on[node_name] = None
        if node := self._layout.nodes.get(node_name):
            node.notes.clear()
        return node


def _selected_by(queries: Iterable[DomainCountQuery]) -> set[tuple[str, str]]:
    requirements = (r for query in queries for match in query.matches for r in match.labels or ())
    return {(r.key, value) for r in requirements for value in r.values or (_ANY_OTHER,)}


def _as_selected(labels: Mapping[str, str], selected: set[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    for label in labels.items():
        if label in selected:
            yield label
        elif (label[0], _ANY_OTHER) in selected:
            yield label[0], _ANY_OTHER


def daemon_set_key(pod: Pod) -> str | None:
    for owner in pod.metadata.owner_references:
        if owner.kind == "DaemonSet":
            return f"{pod.metadata.namespace}/{owner.name}"
    return None


def presumed_agents_key(pod: Pod) -> str:
    owner = pod.controller
    return f"{pod.metadata.namespace}/{owner.kind}/{owner.name}" if owner else ""
