"""Why a pool cannot launch a node for a pending group, read from the verdicts that the launch planner went by."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from nodesmith.api.core.quantity import format_quantity
from nodesmith.api.karpenter import NodePool
from nodesmith.api.reasons import Reason
from nodesmith.cluster.offerings import Mask
from nodesmith.planning.launch.limits import limit_in_words
from nodesmith.planning.launch.offering_groups import OfferingGroup
from nodesmith.planning.launch.options import LaunchOptions
from nodesmith.planning.placement.pending import PendingGroup
from nodesmith.scheduling.rules import inter_pod_refusal

NO_TYPES = "NoCompatibleInstanceTypes"


def pool_refusals(options: LaunchOptions, pool: NodePool, group: PendingGroup) -> list[Reason]:
    """One reason for each rule that rules out some part of the pool."""
    verdicts = zip(options.offering_groups, options.verdicts(group.cls, group.constraints), strict=True)
    judged = {offerings: why for offerings, why in verdicts if offerings.template.pool is pool}
    if not judged:
        found = [Reason(NO_TYPES, "no instance type meets its requirements")]
    else:
        found = [why for why in judged.values() if why]
        found += _size_and_capacity_refusals(options, group, [own for own, why in judged.items() if why is None])
        # That a pod does not select the other offerings goes without saying, unless it selects none.
        found = [why for why in found if why.code != "NodeAffinity"] or found
    first_of_each = {why.code: why for why in reversed(found)}
    return [
        replace(why, message=f"nodepool {pool.name}: {why.message}", object=why.object or f"nodepool/{pool.name}")
        for why in reversed(first_of_each.values())
    ]


def _size_and_capacity_refusals(
    options: LaunchOptions, group: PendingGroup, suitable: list[OfferingGroup]
) -> Iterator[Reason]:
    cls, volumes = group.cls, group.volumes
    large_enough = [offerings for offerings in suitable if offerings.holding(options.need(cls, volumes)).any()]
    if suitable and not large_enough:
        yield _too_small(options, group, suitable)
    for offerings in large_enough:
        rows = options.launchable(offerings, cls, volumes)
        if why := _inter_pod_refusal(options, group, offerings):
            yield why
        elif not options.holding(offerings, cls, volumes).any():
            yield Reason("InsufficientCapacity", "every offering that would do is out of capacity for now")
        elif not rows.any():
            yield over_limit(options, offerings, options.holding(offerings, cls, volumes))
        elif offerings.template.min_values:
            yield _too_few_types(options, group, offerings)


def _inter_pod_refusal(options: LaunchOptions, group: PendingGroup, offerings: OfferingGroup) -> Reason | None:
    with options.cluster.trial():
        node = offerings.stand_in()
        options.cluster.add_node(node)
        offerings.add_daemons(options.cluster, node)
        return inter_pod_refusal(options.cluster, group.pods[0], group.constraints, node, options.reach(group))


def _too_few_types(options: LaunchOptions, group: PendingGroup, offerings: OfferingGroup) -> Reason:
    suitable = options.alternatives(offerings, {group.cls: group.constraints})
    need = options.need(group.cls, group.volumes)
    for key, count in options.shortfall(suitable, need, refund=np.inf).items():
        least = offerings.template.min_values[key]
        return Reason("MinValues", f"minValues asks for {least} values of {key}, and the types that fit have {count}")
    for other in suitable if options.shortfall(suitable, need) else ():
        rows = options.holding(other, group.cls, group.volumes)
        if (rows & ~options.limits.affordable(other)).any():
            return over_limit(options, other, rows)
    return Reason("MinValues", "beside the other launches, a claim could not keep enough types for minValues")


def _too_small(options: LaunchOptions, group: PendingGroup, suitable: list[OfferingGroup]) -> Reason:
    if any(offerings.holding(options.need(group.cls)).any() for offerings in suitable):
        volumes = ", ".join(f"{count} volumes of {driver}" for driver, count in group.volumes)
        return Reason("VolumeAttachLimit", f"the pod has {volumes}, and no type with room for it attaches so many")
    most = np.concatenate([offerings.room for offerings in suitable]).max(axis=0)
    requests = group.cls.requests
    beside = " beside its DaemonSet pods" if any(offerings.daemons for offerings in suitable) else ""
    for resource, largest in zip(options.resources, most, strict=True):
        if requests.get(resource, 0) > largest:
            wanted, room = (format_quantity(amount, resource) for amount in (requests[resource], max(int(largest), 0)))
            message = f"the pod requests {wanted} {resource}, and no type that it may use has more than {room}{beside}"
            return Reason("InsufficientResources", message)
    wanted = ", ".join(f"{format_quantity(amount, resource)} {resource}" for resource, amount in requests.items())
    return Reason("InsufficientResources", f"no type that the pod may use has room for all of {wanted}{beside}")


def over_limit(options: LaunchOptions, offerings: OfferingGroup, rows: Mask) -> Reason:
    """Names the limit that rules out the most of these rows of the offering group."""
    limits = options.limits
    over = limits.draw(offerings)[rows] > limits.left
    if (account := int(over.sum(axis=0).argmax())) >= len(limits.accounts):
        type_name, zone, _ = list(limits.reservations)[account - len(limits.accounts)]
        message = f"the reservation of {type_name} in {zone} is full"
        return Reason("ReservationFull", message, fix="enlarge it, or allow another capacity type")
    _, resource = limits.accounts[account]
    limit, fix = limit_in_words(offerings.template.pool, resource)
    return Reason("LimitReached", f"another node would exceed its limit of {limit}", fix=fix)
