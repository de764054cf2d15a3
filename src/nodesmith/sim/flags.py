"""The flags of `run` that change decisions, for the controller in a simulation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nodesmith.api import kinds
from nodesmith.api.karpenter import NodePool
from nodesmith.files.errors import InputError
from nodesmith.planning.bulletin import bulletin_of
from nodesmith.planning.policy import Policy
from nodesmith.sim.intake.items import Item, of_kind, some


@dataclass(frozen=True)
class Flags:
    """None is a flag that was not given."""

    feature_gates: Mapping[str, bool] = field(default_factory=dict)
    preference_policy: str | None = None
    min_values_policy: str | None = None
    ignore_dra_requests: bool | None = None

    def policy(self, pools: Iterable[NodePool]) -> Policy:
        """What no flag sets is as the pools' own controller has posted it. Raises InputError."""
        bulletins = (bulletin_of(pool) for pool in sorted(pools, key=lambda pool: pool.name))
        posted = next((bulletin.policy for bulletin in bulletins if bulletin.policy != Policy()), Policy())
        preferences = _is_first("--preference-policy", self.preference_policy, "Respect", "Ignore")
        min_values = _is_first("--min-values-policy", self.min_values_policy, "Strict", "BestEffort")
        dra = self.ignore_dra_requests
        return replace(
            posted.with_gates(self.feature_gates),
            respect_preferences=posted.respect_preferences if preferences is None else preferences,
            strict_min_values=posted.strict_min_values if min_values is None else min_values,
            ignore_dra_requests=posted.ignore_dra_requests if dra is None else dra,
            canary=False,  # no Karpenter runs beside it here
        )


def gate_warnings(items: Sequence[Item], policy: Policy) -> Iterator[str]:
    static = [item for item, pool in of_kind(items, kinds.NODE_POOL) if pool.spec.replicas is not None]
    overlays, buffers = ([i for i in items if i.kind is kind] for kind in (kinds.NODE_OVERLAY, kinds.CAPACITY_BUFFER))
    for gate, on, found, effect in (
        ("StaticCapacity", policy.static_capacity, static, "nothing is launched or removed for"),
        ("NodeOverlay", policy.node_overlay, overlays, "nothing is changed by"),
        ("CapacityBuffer", policy.capacity_buffer, buffers, "no room is kept for"),
    ):
        if found and not on:
            names = some(f"{item.kind.name.lower()}/{item.key}" for item in found)
            yield f"{effect} {names} without --feature-gates {gate}=true"


def _is_first(flag: str, value: str | None, first: str, second: str) -> bool | None:
    if value not in (None, first, second):
        raise InputError(f"{flag}: {value!r} is neither {first} nor {second}")
    return None if value is None else value == first
