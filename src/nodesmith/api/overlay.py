"""NodeOverlays: the user's corrections to the prices and capacities of a catalogue."""

import re
from collections.abc import Iterator

from msgspec import field

from nodesmith.api import keys
from nodesmith.api.core.quantity import CPU, EPHEMERAL_STORAGE, MEMORY, PODS, Quantity, readable_resources
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.meta import ConditionedStatus, Object, Record
from nodesmith.api.validation import check_requirement

_NUMBER = r"[0-9]{1,18}(\.[0-9]{1,18})?"
_CHANGE = rf"[+-]({_NUMBER}|\.[0-9]{{1,18}})%?"
_OWN_RESOURCES = (CPU, MEMORY, EPHEMERAL_STORAGE, PODS)


class NodeOverlaySpec(Record, frozen=True):
    """The offerings that an overlay matches, and what it changes in them."""

    requirements: tuple[Requirement, ...] = ()
    price: str | None = None
    price_adjustment: str | None = None
    capacity: dict[str, Quantity] = field(default_factory=dict)
    weight: int = 0

    @property
    def sets_price(self) -> bool:
        return self.price is not None or self.price_adjustment is not None

    def priced(self, listed: float) -> float:
        if self.price is not None:
            return float(self.price)
        change = self.price_adjustment or "0"
        return max(0.0, listed + (listed * float(change[:-1]) / 100 if change.endswith("%") else float(change)))


class NodeOverlay(Object, frozen=True):
    """Karpenter's NodeOverlay: a correction to the price or capacity of instance types."""

    spec: NodeOverlaySpec = NodeOverlaySpec()
    status: ConditionedStatus = ConditionedStatus()


def overlay_problems(overlay: NodeOverlay) -> list[str]:
    """Returns one message for each fault, starting with the field's path."""
    return list(_problems(overlay.spec))


def _problems(spec: NodeOverlaySpec) -> Iterator[str]:
    for position, requirement in enumerate(spec.requirements):
        for name, problem in check_requirement(requirement, also_allowed=keys.NODE_POOL):
            if problem:
                yield f"spec.requirements[{position}].{name}: {problem}"
        if requirement.operator == "NotIn" and not requirement.values:
            yield f"spec.requirements[{position}].values: NotIn needs at least one value"
    if spec.price is not None and spec.price_adjustment is not None:
        yield "spec.priceAdjustment: it cannot be given together with price"
    if spec.price is not None and not re.fullmatch(_NUMBER, spec.price):
        yield f"spec.price: {spec.price!r} is not an amount of dollars an hour, such as 0.25"
    if spec.price_adjustment is not None and not re.fullmatch(_CHANGE, spec.price_adjustment):
        yield f"spec.priceAdjustment: {spec.price_adjustment!r} is not a signed amount or share, such as +0.1 or -20%"
    elif (change := spec.price_adjustment or "").endswith("%") and float(change[:-1]) < -100:
        yield f"spec.priceAdjustment: {change!r} takes off more than the whole price"
    for resource, quantity in spec.capacity.items():
        if resource in _OWN_RESOURCES:
            yield f"spec.capacity[{resource}]: only extended resources can be added"
        elif readable_resources({resource: quantity}).get(resource, -1) < 0:
            yield f"spec.capacity[{resource}]: {quantity!r} is not a quantity of 0 or more"
