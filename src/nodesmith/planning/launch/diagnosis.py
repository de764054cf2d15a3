"""Why a pool cannot give a backlog a node, read from the same verdicts and masks that the buyer went by."""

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
from nodesmith.scheduling.rules import company_refusal

NO_TYPES = "NoCompatibleInstanceTypes"


def pool_refusals(store: LaunchOptions, pool: NodePool, backlog: PendingGroup) -> list[Reason]:
    """One reason for each rule that rules out some part of the pool."""
    verdicts = zip(store.sites, store.verdicts(backlog.cls, backlog.constraints), strict=True)
    judged = {site: why for site, why in verdicts if site.shelf.pool is pool}
    if not judged:
        found = [Reason(NO_TYPES, "no instance type meets its requirements")]
    else:
        found = [why for why in judged.values() if why]
        found += _past_the_rules(store, backlog, [site for site, why in judged.items() if why is None])
        # That a pod does not select the other offerings goes without saying, unless it selects none.
        found = [why for why in found if why.code != "NodeAffinity"] or found
    first_of_each = {why.code: why for why in reversed(found)}
    return [
        replace(why, message=f"nodepool {pool.name}: {why.message}", object=why.object or f"nodepool/{pool.name}")
        for why in reversed(first_of_each.values())
    ]


def _past_the_rules(store: LaunchOptions, backlog: PendingGroup, sites: list[OfferingGroup]) -> Iterator[Reason]:
    cls, volumes = backlog.cls, backlog.volumes
    large_enough = [site for site in sites if site.holding(store.need(cls, volumes)).any()]
    if sites and not large_enough:
        yield _too_small(store, backlog, sites)
    for site in large_enough:
        rows = store.within_reach(site, cls, volumes)
        if why := _neighbours(store, backlog, site):
            yield why
        elif not store.holding(site, cls, volumes).any():
            yield Reason("InsufficientCapacity", "every offering that would do is out of capacity for now")
        elif not rows.any():
            yield over_limit(store, site, store.holding(site, cls, volumes))
        elif site.shelf.min_values:
            yield _too_few_types(store, backlog, site)


def _neighbours(store: LaunchOptions, backlog: PendingGroup, site: OfferingGroup) -> Reason | None:
    with store.cluster.trial():
        node = site.stand_in()
        store.cluster.add_node(node)
        site.add_daemons(store.cluster, node)
        return company_refusal(store.cluster, backlog.pods[0], backlog.constraints, node, store.reach(backlog))


def _too_few_types(store: LaunchOptions, backlog: PendingGroup, site: OfferingGroup) -> Reason:
    sites = store.alternatives(site, {backlog.cls: backlog.constraints})
    need = store.need(backlog.cls, backlog.volumes)
    for key, count in store.shortfall(sites, need, refund=np.inf).items():
        least = site.shelf.min_values[key]
        return Reason("MinValues", f"minValues asks for {least} values of {key}, and the types that fit have {count}")
    for other in sites if store.shortfall(sites, need) else ():
        rows = store.holding(other, backlog.cls, backlog.volumes)
        if (rows & ~store.limits.affordable(other)).any():
            return over_limit(store, other, rows)
    return Reason("MinValues", "beside the other launches, a claim could not keep enough types for minValues")


def _too_small(store: LaunchOptions, backlog: PendingGroup, sites: list[OfferingGroup]) -> Reason:
    if any(site.holding(store.need(backlog.cls)).any() for site in sites):
        volumes = ", ".join(f"{count} volumes of {driver}" for driver, count in backlog.volumes)
        return Reason("VolumeAttachLimit", f"the pod has {volumes}, and no type with room for it attaches so many")
    most = np.concatenate([site.room for site in sites]).max(axis=0)
    requests = backlog.cls.requests
    beside = " beside its DaemonSet pods" if any(site.daemons for site in sites) else ""
    for resource, largest in zip(store.resources, most, strict=True):
        if requests.get(resource, 0) > largest:
            wanted, room = (
                format_quantity(requests[resource], resource),
                format_quantity(max(int(largest), 0), resource),
            )
            message = f"the pod requests {wanted} {resource}, and no type that it may use has more than {room}{beside}"
            return Reason("InsufficientResources", message)
    wanted = ", ".join(f"{format_quantity(amount, resource)} {resource}" for resource, amount in requests.items())
    return Reason("InsufficientResources", f"no type that the pod may use has room for all of {wanted}{beside}")


def over_limit(store: LaunchOptions, site: OfferingGroup, rows: Mask) -> Reason:
    """The limit that rules out the most of these rows of the site."""
    limits = store.limits
    over = limits.draw(site)[rows] > limits.left
    if (account := int(over.sum(axis=0).argmax())) >= len(limits.accounts):
        type_name, zone, _ = list(limits.reservations)[account - len(limits.accounts)]
        message = f"the reservation of {type_name} in {zone} is full"
        return Reason("ReservationFull", message, fix="enlarge it, or allow another capacity type")
    _, resource = limits.accounts[account]
    limit, fix = limit_in_words(site.shelf.pool, resource)
    return Reason("LimitReached", f"another node would exceed its limit of {limit}", fix=fix)
