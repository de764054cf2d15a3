"""The simulated scheduler, with its choice of pods to preempt."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Literal, NamedTuple

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.reasons import Reason
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.scheduling.rules import fixed_refusal, inter_pod_refusal, refusal, refusal_everywhere, resource_refusal
from nodesmith.sim.apiserver.eviction import budgets_over, disrupt
from nodesmith.sim.cluster.context import SimContext
from nodesmith.sim.cluster.volumes import VolumeController
from nodesmith.sim.observer import SCHEDULER
from nodesmith.sim.scheduler.scoring import relative_scores, resource_score, soft_taints
from nodesmith.sim.scheduler.state import SchedulerCache, SchedulingQueue, assumed_requests

SchedulerMode = Literal["default", "most-allocated", "adversary", "heedless"]
"""An adversary takes pods in any order to any legal node. Unless it is heedless, it avoids PreferNoSchedule taints."""

REFUSED_FOR = keys.OWN_PREFIX + "refused-for"
"""On a pod: a complaint that every otherwise suitable node makes, as from a plugin that planners know nothing of."""

_ADVERSARIES = ("adversary", "heedless")
_ALWAYS_SCORED = 100  # kube-scheduler looks for at least this many feasible nodes
_NOMINATED_FIRST = "HeldForNominatedPod"


class PreemptionCandidate(NamedTuple):
    """A node on which a pod would fit once the victims are gone, and how many PDBs that violates."""

    node: NodeState
    victims: list[Pod]
    violations: int


class SimScheduler:
    """A scheduler that filters, scores, binds and preempts for one pod at a time, as kube-scheduler does."""

    def __init__(self, context: SimContext, volumes: VolumeController, mode: SchedulerMode) -> None:
        self._context, self._server, self._volumes, self._mode = context, context.server, volumes, mode
        self._cache = SchedulerCache(context.server)
        self._model = self._cache.model
        self._nominated: dict[str, dict[str, None]] = {}  # pods by node
        self._failed_alike: dict[Hashable, str] = {}  # pods like these have failed since anything last changed
        self._next_node = 0
        self.queue = SchedulingQueue(context, self._work)
        context.server.subscribe(kinds.POD, self._note_nomination)

    def _note_nomination(self, old: Pod | None, new: Pod | None) -> None:
        if old and (name := old.status.nominated_node_name):
            del self._nominated[name][old.key]
            if not self._nominated[name]:
                del self._nominated[name]
        if new and (name := new.status.nominated_node_name):
            self._nominated.setdefault(name, {})[new.key] = None

    def _work(self) -> None:
        taken = self.queue.take()
        if self._mode in _ADVERSARIES:
            self._context.random.shuffle(taken)
        self._failed_alike.clear()
        for key in taken:
            self._cache.catch_up()
            self._schedule(self._server.all(kinds.POD)[key], self._model.pods.all[key])

    def _schedule(self, pod: Pod, state: PodState) -> None:
        nominee = self._model.nodes.get(pod.status.nominated_node_name)
        veto = pod.metadata.annotations.get(REFUSED_FOR)
        signature = state.cls, state.volumes, pod.spec.priority, pod.spec.preemption_policy, nominee and pod.key, veto
        if (message := self._failed_alike.get(signature)) is not None:
            self._refuse(pod, state, message, "")
            return
        if nominee and not veto and self._fits(state, nominee):
            self._bind(pod, nominee)
            return
        scores, refusals = self._filter(state)
        if veto:
            refusals += [veto] * len(scores)
        elif scores:
            self._bind(pod, self._choose(state, scores))
            return
        counts = ", ".join(f"{count} {code}" for code, count in sorted(Counter(refusals).items()))
        message = f"0/{len(self._model.nodes)} nodes are available: {counts or 'there is none to try'}."
        if nomination := "" if veto else self._preempt(pod, state, nominee):
            self._failed_alike.clear()
        else:
            self._failed_alike[signature] = message
        self._refuse(pod, state, message, nomination)

    def _nodes_for(self, pod: Pod) -> list[NodeState]:
        if name := pod.pinned_node:
            return [self._model.nodes[name]] if name in self._model.nodes else []
        return list(self._model.nodes.values())

    def _filter(self, state: PodState) -> tuple[dict[NodeState, int], list[str]]:
        """The nodes that would do, with their resource scores, and the codes of the others' refusals."""
        model, needs, nodes = self._model, state.cls.needs, self._nodes_for(state.pod)
        if reason := refusal_everywhere(model, state):
            return {}, [reason.code] * len(nodes)
        enough = len(nodes)
        if enough > _ALWAYS_SCORED and self._mode not in _ADVERSARIES:  # a large cluster is searched in part, by turns
            enough = max(_ALWAYS_SCORED, len(nodes) * max(5, 50 - len(nodes) // 125) // 100)
            self._next_node %= len(nodes)
            nodes = nodes[self._next_node :] + nodes[: self._next_node]
        question, verdicts = (needs, assumed_requests(state.pod)), self._cache.verdicts
        inter_pod = self._inter_pod_check(state)
        packs = self._mode == "most-allocated"
        scores: dict[NodeState, int] = {}
        refusals: list[str] = []
        for node in nodes:
            known = verdicts.get(node.name) or verdicts.setdefault(node.name, {})
            if (verdict := known.get(question)) is None:
                reason = fixed_refusal(needs, needs.required, node.shape) or resource_refusal(needs, node)
                verdict = reason.code if reason else resource_score(self._cache, *question, node, packs)
                known[question] = verdict
            if isinstance(verdict, str):
                refusals.append(verdict)
            elif inter_pod and (reason := inter_pod(node)):
                refusals.append(reason.code)
            elif node.name in self._nominated and not self._fits(state, node):
                refusals.append(_NOMINATED_FIRST)
            else:
                scores[node] = verdict
                if len(scores) == enough:
                    break
        self._next_node += len(scores) + len(refusals)
        return scores, refusals

    def _inter_pod_check(self, state: PodState) -> Callable[[NodeState], Reason | None] | None:
        """The rules about other pods, if any apply. Where only domains matter, each is judged once."""
        required = state.cls.needs.required
        check = partial(inter_pod_refusal, self._model, state, required)
        topology_keys = {query.key for query in (*required.queries(), *state.cls.counted_by)}
        if state.cls.needs.ports or state.volumes.attachments or len(topology_keys) > 1:
            return check
        if not topology_keys:
            return None
        key, known = topology_keys.pop(), dict[str | None, Reason | None]()

        def by_domain(node: NodeState) -> Reason | None:
            domain = node.shape.labels.get(key)
            return known[domain] if domain in known else known.setdefault(domain, check(node))

        return by_domain

    def _fits(self, state: PodState, node: NodeState) -> bool:
        """Whether the pod fits both with and without the pods of its priority or higher that are nominated there."""
        if refusal(self._model, state, node):
            return False
        with self._model.trial():
            for other in self._nominated_to(node):
                if other is not state and other.pod.spec.priority >= state.pod.spec.priority:
                    self._model.put(other, node)
            return refusal(self._model, state, node) is None

    def _nominated_to(self, node: NodeState) -> list[PodState]:
        states = (self._model.pods.all.get(key) for key in self._nominated.get(node.name, ()))
        return [state for state in states if state and not state.pod.spec.node_name]

    def _choose(self, state: PodState, scores: dict[NodeState, int]) -> NodeState:
        nodes, totals = list(scores), list(scores.values())
        if self._mode in _ADVERSARIES:
            totals = [-soft_taints(state.pod, node) if self._mode == "adversary" else 0 for node in nodes]
        elif len(nodes) > 1:
            for weight, more in relative_scores(self._cache, state, nodes):
                totals = [total + weight * score for total, score in zip(totals, more, strict=True)]
        best = max(totals)
        return self._context.random.choice([node for node, total in zip(nodes, totals, strict=True) if total == best])

    def _bind(self, pod: Pod, node: NodeState) -> None:
        self._failed_alike.clear()
        if pod.spec.volumes:
            self._volumes.provision_for(pod, self._server.all(kinds.NODE)[node.name])
        self._server.bind(pod.key, node.name, SCHEDULER)
        if pod.status.nominated_node_name not in ("", node.name):
            self.queue.retry_all()

    def _refuse(self, pod: Pod, state: PodState, message: str, nomination: str) -> None:
        said = pod.status.condition("PodScheduled")
        if said is None or (said.message, pod.status.nominated_node_name) != (message, nomination):
            condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
            nominated = nomination or None
            self._server.set_conditions(kinds.POD, pod.key, [condition], SCHEDULER, nominatedNodeName=nominated)
        if pod.status.nominated_node_name not in ("", nomination):
            self.queue.retry_all()
        required = state.cls.needs.required
        self.queue.refuse(pod.key, has_pod_rules=bool(required.spreads or required.affinity or required.anti_affinity))

    def _preempt(self, pod: Pod, state: PodState, nominee: NodeState | None) -> str:
        """Preempts for the pod, and returns the node that it is nominated for, if any."""
        priority, needs = pod.spec.priority, state.cls.needs
        if pod.spec.preemption_policy == "Never" or min(self._cache.priorities, default=priority) >= priority:
            return ""
        nodes = [node for node in self._nodes_for(pod) if not fixed_refusal(needs, needs.required, node.shape)]
        if nominee and nominee in nodes and self._awaits_victims(pod, nominee):
            return nominee.name
        self._context.random.shuffle(nodes)
        candidates = (self._candidate(pod, state, node) for node in nodes)
        found = min(filter(None, candidates), key=self._preemption_rank, default=None)
        if found is None:
            return ""
        for victim in found.victims:
            disrupt(self._server, self._server.all(kinds.POD)[victim.key], "preemption", SCHEDULER, pod)
        for key in [other.pod.key for other in self._nominated_to(found.node) if other.pod.spec.priority < priority]:
            self._server.patch(kinds.POD, key, {"status": {"nominatedNodeName": None}}, SCHEDULER, status=True)
            self.queue.retry_all()
        return found.node.name

    def _awaits_victims(self, pod: Pod, node: NodeState) -> bool:
        leaving = (p for p in self._context.pods_on(node.name) if p.deleting and p.spec.priority < pod.spec.priority)
        causes = (other.status.condition("DisruptionTarget") for other in leaving)
        return any(cause and cause.reason == "PreemptionByScheduler" for cause in causes)

    def _candidate(self, pod: Pod, preemptor: PodState, node: NodeState) -> PreemptionCandidate | None:
        """Removes every lesser pod, then spares as many as it can: first those that a budget protects, then by rank."""
        lesser = [state for state in node.pods.values() if state.pod.spec.priority < pod.spec.priority]
        if not lesser:
            return None
        model, victims = self._model, []
        with model.trial():
            for state in lesser:
                model.lift(state, node)
            if not self._fits(preemptor, node):
                return None
            lesser.sort(key=lambda state: (-state.pod.spec.priority, self._started(state.pod)))
            protected = self._protected(lesser)
            for state in sorted(lesser, key=lambda state: state not in protected):
                model.put(state, node)
                if not self._fits(preemptor, node):
                    model.lift(state, node)
                    victims.append(state)
        violations = sum(state in protected for state in victims)
        return PreemptionCandidate(node, [state.pod for state in victims], violations) if victims else None

    def _protected(self, pods: Sequence[PodState]) -> set[PodState]:
        """Those whose deletion, in this order, would overdraw a budget."""
        spent: Counter[str] = Counter()
        protected = set()
        for state in pods:
            for pdb in budgets_over(self._server, state.pod):
                if (
                    pdb.spec.selector
                    and pdb.spec.selector.requirements
                    and state.pod.name not in pdb.status.disrupted_pods
                ):
                    spent[pdb.key] += 1
                    if spent[pdb.key] > pdb.status.disruptions_allowed:
                        protected.add(state)
        return protected

    def _preemption_rank(self, candidate: PreemptionCandidate) -> tuple[float, ...]:
        priorities = [victim.spec.priority for victim in candidate.victims]
        highest = max(priorities)
        oldest = min(self._started(victim) for victim in candidate.victims if victim.spec.priority == highest)
        # The offset makes every victim add to the sum, whatever its sign.
        return candidate.violations, highest, sum(p + 2**31 for p in priorities), len(priorities), -oldest

    def _started(self, pod: Pod) -> float:
        return (self._server.all(kinds.POD)[pod.key].status.start_time or self._server.clock.now()).timestamp()
