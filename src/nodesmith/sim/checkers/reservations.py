"""Safe, for capacity reservations: no claim counts on a place that is taken."""

from collections import Counter

from nodesmith.api import keys
from nodesmith.api.core.selectors import satisfied
from nodesmith.sim.checkers.base import Checker
from nodesmith.sim.checkers.history import Unit
from nodesmith.sim.observer import VirtualMachine

_KEYS = (keys.INSTANCE_TYPE, keys.ZONE, keys.CAPACITY_TYPE)


class Reservations(Checker):
    promise = "Safe"

    def bought(self, unit: Unit) -> None:
        """The cloud would refuse the launch, so the fault shows only in the claim."""
        history = self.history
        if not _needs_a_reservation(unit) or not (allowed := self._allowed(unit)):
            return
        claims = history.units.values()
        launched = (history.machines[o.uid] for o in claims if o.claim.status.provider_id and history.runs(o))
        taken = Counter[tuple[str, ...]](machine.offering for machine in launched)
        left = sum(max(0, size - taken[key]) for key, size in allowed.items())
        waiting = (o for o in claims if not (o.claim.status.provider_id or o.deleted_at) and _needs_a_reservation(o))
        if (wanted := sum(self._allowed(other).keys() <= allowed.keys() for other in waiting)) > left:
            self.broken(f"with {unit}, {wanted} claims wait for the {left} places that their reservations have left")

    def launched(self, machine: VirtualMachine) -> None:
        history = self.history
        if machine.offering.capacity_type == keys.RESERVED and machine.offering in (sizes := history.reservations()):
            used = sum(m.offering == machine.offering and m.gone_at is None for m in history.machines.values())
            if used > (size := sizes[machine.offering]):
                self.broken(f"{used} instances run in the reservation {'/'.join(machine.offering)}, of {size} places")

    def _allowed(self, unit: Unit) -> dict[tuple[str, ...], int]:
        requirements = [r for r in unit.claim.spec.requirements if r.key in _KEYS]
        sizes = self.history.reservations().items()
        return {key: size for key, size in sizes if satisfied(requirements, dict(zip(_KEYS, key, strict=True)))}


def _needs_a_reservation(unit: Unit) -> bool:
    markets = (r for r in unit.claim.spec.requirements if r.key == keys.CAPACITY_TYPE and r.operator == "In")
    return any(r.values == (keys.RESERVED,) for r in markets)
