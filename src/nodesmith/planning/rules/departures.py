"""How each pod of a drain leaves, so that its workload stays up: at once, after a sibling, or after its successor."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple

from nodesmith.api.annotations import DETACHED
from nodesmith.api.core.pods import Pod, workload_of
from nodesmith.api.grouping import grouped
from nodesmith.api.reasons import Reason
from nodesmith.planning.rules.detached import awaited_by
from nodesmith.planning.rules.drain import DrainStep
from nodesmith.planning.rules.eviction import EvictionVerdict, covering
from nodesmith.planning.rules.lost_work import runs_to_completion
from nodesmith.planning.rules.successor_first import SuccessorFirstRules

REPLICA_STARTING = "ReplicaStarting"
ONE_IN = 4  # of a workload without a PDB, one replica in so many may be on its way
LOOK_AGAIN_AFTER = timedelta(seconds=2)  # no change to a pod on another node wakes a termination


class Displaced(NamedTuple):
    """A replica that is on its way: it has been told to go, and its successor is not Ready yet."""

    pod: Pod | None
    """None if it went before a restart."""
    successor: Pod | None
    since: datetime


@dataclass
class Replicas:
    """One workload's pods, as a drain sees them."""

    active: Sequence[Pod]
    """Those that have not been told to go, and those that are detached."""
    displaced: list[Displaced] = field(default_factory=list)
    starting: Sequence[Pod] = ()
    """Those that are young and not Ready, whatever they were made for."""
    has_one_too_many: bool = False
    """Whether a pod has just been put back, so that its ReplicaSet is about to delete one of its own choice."""

    def __post_init__(self) -> None:
        own = [pod for pod in self.active if not pod.detached_from]
        self.detached = next((pod for pod in self.active if pod.detached_from), None)
        self.ready = sum(pod.ready for pod in own)
        self.total = len(own) + sum(entry.successor is None for entry in self.displaced)


@dataclass(frozen=True)
class Departure:
    """How one pod leaves."""

    pod: Pod
    wait: Reason | None = None
    """Why it may not go yet."""
    moving_since: datetime | None = None
    """When a sibling that it waits for last set out. The workload's progress is the drain's too."""
    awaited: Pod | None = None
    """The successor of such a sibling."""
    dry_run: bool = False
    """Whether it must wait, but its PDB refuses too. It is then asked for all the same, since refusals are counted."""
    detaches: bool = False
    past_pdb: bool = False
    """Whether its PDB lets it go only beside its successor."""
    ready: int = 0
    """Its workload's Ready replicas, itself included."""
    goes_down: str = ""
    """Why its workload's last Ready replica is evicted before a successor has started."""


@dataclass(frozen=True)
class DrainTerms:
    """What a drain knows beyond the objects."""

    began: datetime | None = None
    """When its move began. It waits for any successor made since."""
    patient: bool = False
    """Whether it has time for any sibling that is starting."""
    consolidates: bool = False
    obstacle: str = ""
    """Why it can wait for no successor at all."""
    denials: Mapping[str, str] = field(default_factory=dict)
    """By UID, why a pod could not be patched."""
    detached: Sequence[Pod] = ()
    """Any drain's detached pods, for as long as quotas may count them."""


def serves(pod: Pod) -> bool:
    """Whether the pod is a Ready replica that another would replace."""
    return pod.ready and not pod.deleting and bool(pod.controller) and pod.is_workload and not runs_to_completion(pod)


class Departures:
    """Decides how a drain's pods leave, at one moment."""

    def __init__(
        self,
        rules: SuccessorFirstRules,
        replicas_of: Callable[[str], Replicas],
        verdict_on: Callable[[Pod], EvictionVerdict],
        terms: DrainTerms,
    ) -> None:
        self._rules, self._replicas_of, self._verdict_on = rules, cache(replicas_of), verdict_on
        self._terms, self._detached = terms, defaultdict(list, grouped(terms.detached, _namespace))

    def of(self, pod: Pod, *, may_wait: bool = True) -> Departure:
        """Returns how the pod would leave if it were the next to go."""
        if pod.detached_from and self._terms.obstacle:
            return Departure(pod, goes_down=self._terms.obstacle)
        if pod.detached_from:
            siblings = (other for other in self._replicas_of(workload_of(pod)).active if not other.detached_from)
            return Departure(pod, Reason(REPLICA_STARTING, awaited_by(pod, siblings), f"pod/{pod.key}"))
        if not serves(pod):
            return Departure(pod)
        replicas, verdict = self._replicas_of(workload_of(pod)), self._verdict_on(pod)
        last, frees, terms = replicas.ready <= 1, self._rules.frees(verdict), self._terms
        refused = terms.obstacle or terms.denials.get(pod.metadata.uid)
        why = (refused or self._rules.obstacle(verdict)) if last or frees else ""
        if may_wait and not terms.obstacle and (wait := self._wait(verdict, replicas, goes_down=bool(last and why))):
            return Departure(pod, dry_run=True) if verdict.pdb_refusal and not frees else wait
        if last and terms.consolidates and (failure := self._rules.failure(verdict)):
            return Departure(pod, failure)
        if why:
            return Departure(pod, goes_down=why if last else "")
        return Departure(pod, detaches=last or frees, past_pdb=frees, ready=replicas.ready)

    def take(self, pod: Pod, *, may_wait: bool = True) -> Departure:
        """Returns how the pod leaves, and has later answers count it as on its way."""
        if (departure := self.of(pod, may_wait=may_wait)).wait is None and not departure.dry_run and serves(pod):
            replicas = self._replicas_of(workload_of(pod))
            replicas.displaced.append(Displaced(pod, None, self._verdict_on(pod).now))
            replicas.ready -= 1
            if departure.detaches:
                replicas.detached = pod
                self._detached[_namespace(pod)].append(pod)
        return departure

    def pace(self, step: DrainStep, now: datetime, *, may_wait: bool) -> list[Departure]:
        """Takes the evictions out of a termination's step. Returns those that go now, and has it wait for the rest."""
        departures, step.evict = [self.take(pod, may_wait=may_wait) for pod in step.evict], []
        if waits := [departure.wait for departure in departures if departure.wait]:
            step.held += waits
            step.look_by(now + LOOK_AGAIN_AFTER)
        return [departure for departure in departures if not departure.wait]

    def _wait(self, verdict: EvictionVerdict, replicas: Replicas, *, goes_down: bool) -> Departure | None:
        pod, displaced, last = verdict.pod, replicas.displaced, replicas.ready <= 1

        def until(what: str, since: datetime | None = None, awaited: Pod | None = None) -> Departure:
            why = Reason(REPLICA_STARTING, f"pod {pod.key} goes once {what}", f"pod/{pod.key}")
            return Departure(pod, why, since, awaited)

        since = max((entry.since for entry in displaced), default=None)
        if replicas.detached:
            return until(f"pod {replicas.detached.key} has a successor", since)
        if replicas.has_one_too_many:
            return until("its ReplicaSet has deleted the pod that it has too many")
        if displaced and (last or (len(displaced) >= replicas.total // ONE_IN and not covering(pod, verdict.pdbs))):
            earlier, successor, _ = displaced[0]
            missing = f"the successor of pod {earlier.key}" if earlier else "its Deployment's missing replica"
            return until(f"{f'pod {successor.key}' if successor else missing} is Ready", since, successor)
        for other in replicas.starting if last else ():
            if self._is_worth_waiting_for(other, goes_down=goes_down):
                return until(f"pod {other.key} is Ready")
        others = self._detached[_namespace(pod)]
        if last and (quota := self._rules.waits_for_quota(pod, others)):
            since = max((record.since for record in map(DETACHED.read, others) if record), default=None)
            return until(f"ResourceQuota {quota} no longer counts the detached pod {others[0].key}", since)
        return None

    def _is_worth_waiting_for(self, sibling: Pod, *, goes_down: bool) -> bool:
        """Whether to wait for a starting sibling. One from before the move stops counting before its deadline."""
        began, created = self._terms.began, sibling.metadata.creation_timestamp
        if goes_down:
            return self._terms.patient or bool(began and created and created < began)
        return self._terms.patient and bool(sibling.spec.node_name)


def _namespace(pod: Pod) -> str:
    return pod.metadata.namespace
