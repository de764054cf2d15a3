"""How each pod of a drain leaves, so that its workload stays up: at once, after a sibling, or after its successor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cache
from typing import NamedTuple

from nodesmith.api.core.pods import Pod, workload_of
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
    starting: Pod | None = None
    """One that is young, has a node and is not Ready, whatever it was made for."""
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
    dry_run: bool = False
    """Whether it must wait, but its PDB refuses too. It is then asked for all the same, since refusals are counted."""
    detaches: bool = False
    past_pdb: bool = False
    """Whether its PDB lets it go only beside its successor."""
    ready: int = 0
    """Its workload's Ready replicas, itself included."""
    goes_down: str = ""
    """Why its workload's last Ready replica is evicted before a successor has started."""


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
        denials: Mapping[str, str],
        *,
        patient: bool,
        consolidates: bool,
    ) -> None:
        """`denials` says by UID why a pod could not be patched. A `patient` drain has time for any starting sibling."""
        self._rules, self._replicas_of, self._verdict_on = rules, cache(replicas_of), verdict_on
        self._denials, self._patient, self._consolidates = denials, patient, consolidates

    def of(self, pod: Pod, *, may_wait: bool = True) -> Departure:
        """Returns how the pod would leave if it were the next to go."""
        if pod.detached_from:
            siblings = (other for other in self._replicas_of(workload_of(pod)).active if not other.detached_from)
            return Departure(pod, Reason(REPLICA_STARTING, awaited_by(pod, siblings), f"pod/{pod.key}"))
        if not serves(pod):
            return Departure(pod)
        replicas, verdict = self._replicas_of(workload_of(pod)), self._verdict_on(pod)
        if may_wait and (message := self._sibling_ahead(verdict, replicas)):
            if verdict.pdb_refusal and not self._rules.frees(verdict):
                return Departure(pod, dry_run=True)
            since = max((entry.since for entry in replicas.displaced), default=None)
            return Departure(pod, Reason(REPLICA_STARTING, message, f"pod/{pod.key}"), since)
        last, frees = replicas.ready <= 1, self._rules.frees(verdict)
        if last and self._consolidates and (failure := self._rules.failure(verdict)):
            return Departure(pod, failure)
        if (last or frees) and (why := self._denials.get(pod.metadata.uid) or self._rules.obstacle(verdict)):
            return Departure(pod, goes_down=why if last else "")
        return Departure(pod, detaches=last or frees, past_pdb=frees, ready=replicas.ready)

    def take(self, pod: Pod, *, may_wait: bool = True) -> Departure:
        """Returns how the pod leaves, and has later answers count it as on its way."""
        if (departure := self.of(pod, may_wait=may_wait)).wait is None and not departure.dry_run and serves(pod):
            replicas = self._replicas_of(workload_of(pod))
            replicas.displaced.append(Displaced(pod, None, self._verdict_on(pod).now))
            replicas.ready -= 1
            replicas.detached = pod if departure.detaches else replicas.detached
        return departure

    def pace(self, step: DrainStep, now: datetime, *, may_wait: bool) -> list[Departure]:
        """Takes the evictions out of a termination's step. Returns those that go now, and has it wait for the rest."""
        departures, step.evict = [self.take(pod, may_wait=may_wait) for pod in step.evict], []
        if waits := [departure.wait for departure in departures if departure.wait]:
            step.held += waits
            step.look_by(now + LOOK_AGAIN_AFTER)
        return [departure for departure in departures if not departure.wait]

    def _sibling_ahead(self, verdict: EvictionVerdict, replicas: Replicas) -> str:
        pod, displaced, last = verdict.pod, replicas.displaced, replicas.ready <= 1
        if replicas.detached:
            return f"pod {pod.key} goes once pod {replicas.detached.key} has a successor"
        if replicas.has_one_too_many:
            return f"pod {pod.key} goes once its ReplicaSet has deleted the pod that it has too many"
        if displaced and (last or (len(displaced) >= replicas.total // ONE_IN and not covering(pod, verdict.pdbs))):
            earlier, successor, _ = displaced[0]
            missing = f"the successor of pod {earlier.key}" if earlier else "its Deployment's missing replica"
            awaited = f"pod {successor.key}" if successor else missing
            return f"pod {pod.key} goes once {awaited} is Ready"
        if last and self._patient and replicas.starting:
            return f"pod {pod.key} goes once pod {replicas.starting.key} is Ready"
        return ""
