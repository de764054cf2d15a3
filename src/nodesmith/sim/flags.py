"""The flags of `run` that change decisions, for the controller in a simulation."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from nodesmith.api import kinds
from nodesmith.api.karpenter import NodePool
from nodesmith.files.errors import InputError
from nodesmith.inputs.items import InputObject, of_kind, some
from nodesmith.planning.controller_status import policy_posted_on
from nodesmith.planning.policy import Policy


def simulated_policy(
    pools: Iterable[NodePool],
    gates: Mapping[str, bool],
    preferences: str | None,
    min_values: str | None,
    ignore_dra: bool | None,
) -> Policy:
    """What no flag sets is as the pools' own controller has posted it. Raises InputError."""
    _check("--preference-policy", preferences, "Respect", "Ignore")
    _check("--min-values-policy", min_values, "Strict", "BestEffort")
    policy = policy_posted_on(pools).with_gates(gates).with_flags(preferences, min_values, ignore_dra)
    return replace(policy, canary=False)  # no Karpenter runs beside it here


def gate_warnings(items: Sequence[InputObject], policy: Policy) -> Iterator[str]:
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


def _check(flag: str, value: str | None, first: str, second: str) -> None:
    if value not in (None, first, second):
        raise InputError(f"{flag}: {value!r} is neither {first} nor {second}")
