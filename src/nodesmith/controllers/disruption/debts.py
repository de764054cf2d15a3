"""The successors that a move is owed for the pods that it evicted."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.controllers.disruption.owners import Owners, owner_of
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.rules.drain import keeps_its_name

LAPSE_AFTER = timedelta(seconds=60)
ASK_OWNER_EVERY = timedelta(seconds=10)
CLOCKS_DIFFER_BY = timedelta(seconds=2)  # creation times are also rounded down to the second


@dataclass(eq=False)
class Debt:
    pod: Pod
    booked_at: datetime
    ask_owner_at: datetime
    gone_at: datetime | None = None
    successor: Pod | None = None
    wanted: bool = False
    """Whether its owner is known to want a successor still, however long that takes."""


class Debts:
    def __init__(self, ctx: Context, owners: Owners) -> None:
        self._ctx, self._owners = ctx, owners
        self._by_owner: dict[str, list[Debt]] = {}

    @property
    def open(self) -> list[Debt]:
        return [debt for debts in self._by_owner.values() for debt in debts]

    def book(self, pods: Iterable[Pod]) -> None:
        """Before the eviction, so that no successor can be missed."""
        now = self._ctx.clock.now()
        for pod in pods:
            self._by_owner.setdefault(owner_of(pod), []).append(Debt(pod, now, now + ASK_OWNER_EVERY))

    def book_once(self, pod: Pod) -> None:
        if pod.controller and not any(_same(debt.pod, pod) for debt in self._by_owner.get(owner_of(pod), ())):
            self.book([pod])

    def cancel_unevicted(self) -> None:
        for debt in self.open:
            if not self._is_evicted(debt):
                self._close(debt)

    def concern(self, pod: Pod) -> bool:
        return owner_of(pod) in self._by_owner

    def note(self, old: Pod | None, new: Pod | None) -> Debt | None:
        """Takes in a change to a pod. Returns the debt whose successor it is, if any."""
        if old is not None and (new is None or new.metadata.uid != old.metadata.uid):
            self._note_gone(old)
            old = None
        if new is None:
            return None
        debts = self._by_owner.get(owner_of(new), [])
        debt = next((d for d in debts if (_same(d.successor, new) if old else self._awaits(d, new))), None)
        if debt is None:
            return None
        debt.successor = new
        if new.spec.node_name or new.deleting or new.finished:
            self._close(debt)
        return debt

    async def write_off(self) -> None:
        """Closes the debts whose successors will not come."""
        now, answers = self._ctx.clock.now(), dict[str, bool | None]()
        for debt in self.open:
            if debt.successor is None and not debt.wanted and debt.gone_at and now >= debt.gone_at + LAPSE_AFTER:
                self._close(debt)
            elif debt.successor is None and now >= debt.ask_owner_at:
                debt.ask_owner_at = now + ASK_OWNER_EVERY
                if (question := debt.pod.key if keeps_its_name(debt.pod) else owner_of(debt.pod)) not in answers:
                    answers[question] = await self._owners.is_wanted(debt.pod)
                if (wanted := answers[question]) is False and debt.successor is None:
                    self._close(debt)
                debt.wanted = debt.wanted if wanted is None else wanted

    def are_near(self) -> bool:
        """Whether some successor is about to be bound, as far as can be told."""
        overdue = {pod.metadata.uid for pod in self.overdue()}
        return any(debt.pod.metadata.uid not in overdue for debt in self.open)

    def overdue(self) -> list[Pod]:
        """The pods whose successors should have been created by now."""
        now = self._ctx.clock.now()
        return [
            debt.pod for debt in self.open if debt.wanted and (due := self._due(debt)) and now >= due + ASK_OWNER_EVERY
        ]

    def expected_by(self) -> list[datetime]:
        """When each successor that has not appeared is to be created at the latest."""
        return list(filter(None, map(self._due, self.open)))

    def _due(self, debt: Debt) -> datetime | None:
        return debt.gone_at + self._owners.longest_backoff(debt.pod) if debt.gone_at and not debt.successor else None

    def _is_evicted(self, debt: Debt) -> bool:
        pod = self._ctx.store.get(kinds.POD, debt.pod.key)
        return pod is None or pod.deleting or not _same(debt.pod, pod)

    def _awaits(self, debt: Debt, newcomer: Pod) -> bool:
        if keeps_its_name(debt.pod):
            follows = debt.pod.name == newcomer.name
        else:  # a watch that is behind shows pods that were created before the eviction
            follows = (newcomer.metadata.creation_timestamp or debt.booked_at) > debt.booked_at - CLOCKS_DIFFER_BY
        return debt.successor is None and follows and self._is_evicted(debt)

    def _note_gone(self, pod: Pod) -> None:
        for debt in list(self._by_owner.get(owner_of(pod), ())):
            if _same(debt.successor, pod):
                self._close(debt)
            elif _same(debt.pod, pod):
                debt.gone_at = self._ctx.clock.now()

    def _close(self, debt: Debt) -> None:
        owner = owner_of(debt.pod)
        self._by_owner[owner] = [other for other in self._by_owner.get(owner, ()) if other is not debt]
        if not self._by_owner[owner]:
            del self._by_owner[owner]


def _same(pod: Pod | None, other: Pod) -> bool:
    return pod is not None and pod.metadata.uid == other.metadata.uid
