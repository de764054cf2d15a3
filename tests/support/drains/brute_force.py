"""Tries everything that could happen in a drain. It knows the scheduling rules, and nothing of the proofs."""

from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import NamedTuple

import msgspec

from nodesmith.api.core.taints import DISRUPTED_TAINT, FENCE_TAINT, tolerated
from nodesmith.scheduling.rules import refusal

ABOARD, PENDING = "(not evicted)", "(pending)"
NOT_BEGUN = -1


@dataclass
class Drain:
    sources: list
    waves: list
    """Lists of PodStates. A wave may begin once every successor of the one before is bound."""
    replacements: list = field(default_factory=list)
    """NodeStates that are not in the model yet. They are fenced off from other drains."""
    finishes: bool = True
    """Whether the sources are deleted after the last wave."""


class State(NamedTuple):
    phases: tuple
    """For each drain, the number of its wave. One past the last, its sources are gone."""
    places: tuple
    lingering: frozenset
    """Keys of the pods that are terminating."""


@contextmanager
def tainted(cluster, nodes):
    shapes = {node: node.shape for node in nodes}
    for node, shape in shapes.items():
        cluster.reshape(node, replace(shape, taints=(*shape.taints, DISRUPTED_TAINT), leaving=True))
    try:
        yield
    finally:
        for node, shape in shapes.items():
            cluster.reshape(node, shape)


def stranding(cluster, *drains):
    """A story that ends with a successor that fits nowhere although no pod is terminating, or None.

    The sources must be tainted, with their pods still on them.
    """
    search = _Search(cluster, drains)
    try:
        return search.run()
    finally:
        search.restore()


def has_safe_order(cluster, sources, pods):
    """Whether some fixed order, one pod at a time, is safe. Pods that may come back go last, as they must."""
    tried = set()
    for order in permutations(pods):
        alike = tuple(map(_likeness, order))
        returning = [tolerated(DISRUPTED_TAINT, pod.cls.needs.tolerations) for pod in order]
        if alike not in tried and returning == sorted(returning):
            tried.add(alike)
            if not stranding(cluster, Drain(sources, [[pod] for pod in order])):
                return True
    return False


class _Search:
    """A terminating pod lingers here only if it meets some pod's affinity.

    Any other only closes nodes, so whatever the scheduler can do while it lingers, it can also do once it has left.
    """

    def __init__(self, cluster, drains):
        self._cluster, self._drains = cluster, drains
        self._turns = [(d, w) for d, drain in enumerate(drains) for w, wave in enumerate(drain.waves) for _ in wave]
        self._pods = [pod for drain in drains for wave in drain.waves for pod in wave]
        self._nodes = cluster.nodes | {node.name: node for drain in drains for node in drain.replacements}
        self._stopping = dict(cluster.pods.terminating)
        self._ghosts = {
            pod.pod.key: replace(pod, cls=cluster.topology.acquire(pod.cls.needs, _terminating(pod.cls.identity)))
            for pod in self._pods
        }
        needs = [pod.cls.needs for pod in self._pods]
        sought = [query for one in needs for group in one.required.affinity for query in group]
        everyone = (*self._pods, *self._stopping.values())
        self._sought = {pod.pod.key for pod in everyone if any(query.counts(pod.cls.identity) for query in sought)}
        # If no rule looks at a source, nothing that can happen before an eviction cannot also happen after it.
        self._source_is_unseen = not any(any(one.required.queries()) or one.tolerations for one in needs)
        alike = {}
        for i, pod in enumerate(self._pods):
            if pod.pod.key not in self._sought:
                alike.setdefault((self._turns[i], _likeness(pod)), []).append(i)
        self._twins = [twins for twins in alike.values() if len(twins) > 1]
        phases = tuple(NOT_BEGUN if drain.replacements else 0 for drain in drains)
        self._start = State(phases, (ABOARD,) * len(self._pods), frozenset(self._stopping))
        self._shown = self._picture(self._start)
        self._answers = {}

    def run(self):
        start = self._start._replace(lingering=self._start.lingering & self._sought)
        stories, queue = {start: ()}, [start]
        while queue:
            state = queue.pop()
            for i, place in enumerate(state.places):
                if place == PENDING and not state.lingering and not self._legal(i, state):
                    return [*stories[state], f"{self._pods[i].pod.name} is stranded"]
            for event, after in self._events(state):
                if (after := self._in_order(after)) not in stories:
                    stories[after] = (*stories[state], event)
                    queue.append(after)
        return None

    def restore(self):
        self._show(self._start)
        for ghost in self._ghosts.values():
            self._cluster.topology.release(ghost.cls)

    def _in_order(self, state):
        """Pods that are alike can swap places, so one of those states stands for them all."""
        places = list(state.places)
        for twins in self._twins:
            for i, place in zip(twins, sorted(places[i] for i in twins), strict=True):
                places[i] = place
        return State(state.phases, tuple(places), state.lingering)

    def _events(self, state):
        for i, (place, (d, wave), pod) in enumerate(zip(state.places, self._turns, self._pods, strict=True)):
            if place == ABOARD and state.phases[d] == wave:
                lingering = state.lingering | ({pod.pod.key} & self._sought)
                yield f"evict {pod.pod.name}", State(state.phases, _with(state.places, i, PENDING), lingering)
                if self._source_is_unseen:
                    return
            elif place == PENDING:
                for name in self._choices(i, state):
                    yield f"bind {pod.pod.name} to {name}", state._replace(places=_with(state.places, i, name))
        for d, phase in enumerate(state.phases):
            yield from self._next_phase(d, phase, state)
        for key in sorted(state.lingering):
            yield f"{key} has stopped", state._replace(lingering=state.lingering - {key})

    def _next_phase(self, d, phase, state):
        drain = self._drains[d]
        busy = any(t == (d, phase) and p in (ABOARD, PENDING) for t, p in zip(self._turns, state.places, strict=True))
        if busy or phase + 1 >= len(drain.waves) + drain.finishes:
            return
        after = state._replace(phases=_with(state.phases, d, phase + 1))
        if phase + 1 < len(drain.waves):
            yield f"drain {d} begins wave {phase + 1}", after
        else:
            gone = {node.name for node in drain.sources}
            ghosts = self._ghosts | self._stopping
            if not any(ghosts[key].pod.spec.node_name in gone for key in state.lingering):
                places = tuple(PENDING if place in gone else place for place in state.places)
                yield f"drain {d} deletes its sources", after._replace(places=places)

    def _choices(self, i, state):
        legal = self._legal(i, state)
        if tolerated(FENCE_TAINT, self._pods[i].cls.needs.tolerations):
            return legal
        others = (drain for d, drain in enumerate(self._drains) if d != self._turns[i][0])
        fenced = {node.name for drain in others for node in drain.replacements}
        return [name for name in legal if name not in fenced] or legal

    def _legal(self, i, state):
        if (i, state) not in self._answers:
            self._show(state)
            cluster, pod = self._cluster, self._pods[i]
            self._answers[i, state] = [name for name, node in cluster.nodes.items() if not refusal(cluster, pod, node)]
        return self._answers[i, state]

    def _picture(self, state):
        """The nodes that are absent, and where each pod is."""
        absent = set()
        for drain, phase in zip(self._drains, state.phases, strict=True):
            absent.update(drain.replacements if phase == NOT_BEGUN else drain.sources * (phase == len(drain.waves)))
        hosts = {
            (pod, pod.pod.spec.node_name if place == ABOARD else place)
            for pod, place in zip(self._pods, state.places, strict=True)
            if place != PENDING
        }
        ghosts = (self._ghosts.get(key) or self._stopping[key] for key in state.lingering)
        hosts.update((ghost, ghost.pod.spec.node_name) for ghost in ghosts)
        return absent, hosts

    def _show(self, state):
        """Brings the model into that state."""
        cluster, (were_absent, old), (absent, new) = self._cluster, self._shown, self._picture(state)
        for pod, name in old - new:
            cluster.lift(pod, self._nodes[name])
        for node in absent - were_absent:
            cluster.remove_node(node)
        for node in sorted(were_absent - absent, key=lambda node: node.name):
            cluster.add_node(node)
        for pod, name in new - old:
            cluster.put(pod, self._nodes[name])
        self._shown = absent, new


def _likeness(pod):
    return pod.cls, pod.pod.spec.node_name, len(pod.volumes.attachments)


def _terminating(identity):
    return msgspec.structs.replace(identity, terminating=True)


def _with(values, index, value):
    return (*values[:index], value, *values[index + 1 :])
