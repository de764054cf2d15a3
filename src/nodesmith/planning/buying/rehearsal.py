"""Whether kube-scheduler would leave room for whole groups on new nodes that arrive together.

It sends a group's first pod to the emptiest node, and takes no account of those that must follow.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from nodesmith.api.pods import Pod
from nodesmith.api.quantity import CPU, MEMORY
from nodesmith.cluster.market import Ints
from nodesmith.planning.backlog import Backlog
from nodesmith.planning.buying.sites import Site
from nodesmith.planning.buying.storefront import Storefront
from nodesmith.planning.host_groups import Members, may_start_anywhere
from nodesmith.planning.packing.replay import crowding_penalty

Fleet = Sequence[tuple[Site, int]]
"""New nodes, each as a position in its site's rows."""

SCORE_NOISE = 0.02  # two scores are each rounded to a whole percent, and the scheduler breaks ties at random
REPEATS = 10


class Rehearsal:
    def __init__(self, store: Storefront, groups: Sequence[Members], others: Members) -> None:
        """Make it while the pods are still in their backlogs."""
        turns: list[tuple[tuple[object, ...], Backlog, int | None]] = []
        for number, members in enumerate(groups):
            # Followers that come before their anchor are refused, and go to the back of the queue.
            leader = next(iter(members))
            first = () if may_start_anywhere(leader) else min(_turn(state.pod) for state in leader.pods)
            for backlog, count in members.items():
                own = sorted(_turn(state.pod) for state in backlog.pods)[:count]
                turns += (((turn < first, *turn), backlog, number) for turn in own)
        for backlog, count in others.items():
            turns += (((False, *_turn(state.pod)), backlog, None) for state in list(backlog.pods)[-count:])
        self.queue = [(backlog, group) for _, backlog, group in sorted(turns, key=lambda turn: turn[0])]
        backlogs = dict.fromkeys(backlog for backlog, _ in self.queue)
        self._needs = {b: store.need(b.cls, b.own_volumes()) for b in backlogs}
        self._suitable = {b: set(store.suitable(b.cls, b.cls.needs.required)) for b in backlogs}

    def outcome(self, fleet: Fleet, *, backwards: bool = False) -> list[Members] | None:
        """Each node's pods, or None if a group may be cut short."""
        queue = self.queue[::-1] if backwards else self.queue
        for seed in range(REPEATS if fleet[1:] else 1):
            if (hosts := self._play(fleet, queue, seed)) is None:
                return None
        return (
            [{b: int(counts[i]) for b, counts in hosts.items() if counts[i]} for i in range(len(fleet))]
            if hosts
            else None
        )

    def _play(
        self, fleet: Fleet, queue: Sequence[tuple[Backlog, int | None]], seed: int
    ) -> Mapping[Backlog, Ints] | None:
        free = np.array([site.room[position] for site, position in fleet]).T.copy()
        size = np.maximum(free[:2] + [[site.overhead.get(r, 0) for site, _ in fleet] for r in (CPU, MEMORY)], 1)
        noise, host_weight = np.random.default_rng(seed), math.log(len(fleet) + 2)
        counts = {backlog: np.zeros(len(fleet), dtype=np.int64) for backlog in self._needs}
        allowed: dict[Backlog, Ints] = {}
        host_of: dict[int | None, int] = {}
        for backlog, group in queue:
            need = self._needs[backlog]
            if (host := host_of.get(group)) is None:
                if backlog not in allowed:
                    allowed[backlog] = np.array([site in self._suitable[backlog] for site, _ in fleet])
                after = free - need[:, None]
                open_ = ((after >= 0).all(axis=0) & allowed[backlog]).nonzero()[0]
                if not len(open_):
                    if group is None:
                        continue  # it can have a node later
                    return None
                score = (after[:2] / size).min(axis=0)[open_] + SCORE_NOISE * noise.random(len(open_))
                score -= crowding_penalty(counts[backlog][open_] * host_weight, int(counts[backlog].sum()))
                host = int(open_[score.argmax()])
                if group is not None:
                    host_of[group] = host
            elif (free[:, host] < need).any():
                return None
            free[:, host] -= need
            counts[backlog][host] += 1
        return counts


def _turn(pod: Pod) -> tuple[object, ...]:
    """Timestamps are whole seconds. The last write to a waiting pod is as a rule the scheduler's refusal."""
    version = pod.metadata.resource_version
    return -pod.spec.priority, len(version), version, pod.age_order
