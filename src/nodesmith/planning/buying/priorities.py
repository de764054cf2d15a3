"""Whether pods of low priority have taken a share of a limit that keeps more important pods waiting."""

from collections.abc import Mapping, Sequence

import numpy as np

from nodesmith.cluster.needs import Query
from nodesmith.planning.backlog import Backlog, waiting
from nodesmith.planning.buying.drafts import Drafts
from nodesmith.planning.buying.storefront import Storefront
from nodesmith.planning.seating import Seating


def priorities_of(backlogs: Sequence[Backlog]) -> dict[Backlog, int]:
    """Pods that others require beside them are as important as those others."""
    priorities = {backlog: backlog.priority for backlog in backlogs}
    while True:
        needed: dict[Query, int] = {}
        for backlog, priority in priorities.items():
            for query in (query for group in backlog.cls.needs.required.affinity for query in group):
                needed[query] = max(priority, needed.get(query, priority))
        raised = {b: max([own, *(needed.get(q, own) for q in b.cls.counted_by)]) for b, own in priorities.items()}
        if raised == priorities:
            return priorities
        priorities = raised


def passed_over(store: Storefront, seating: Seating, drafts: Drafts, priorities: Mapping[Backlog, int]) -> int | None:
    """The highest priority of the pods that still wait, where less important ones use a limit that they need."""
    counted_as = {(backlog.cls, backlog.priority): priority for backlog, priority in priorities.items()}
    lowest = np.full(len(store.limits.left), np.inf)
    for draft in drafts if waiting(priorities) else ():
        guests = (counted_as.get((s.cls, s.pod.spec.priority), np.inf) for s in seating.guests[draft.node])
        np.minimum(lowest, min(guests), out=lowest, where=drafts.draw(draft) > 0)

    def is_passed_over(backlog: Backlog) -> bool:
        taken, cls = lowest < priorities[backlog], backlog.cls
        sites = store.suitable(cls, cls.needs.required) if taken.any() else ()
        return any(store.limits.draw(s)[store.holding(s, cls, backlog.volumes)][:, taken].any() for s in sites)

    return max((priorities[backlog] for backlog in waiting(priorities) if is_passed_over(backlog)), default=None)
