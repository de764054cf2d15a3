"""Seeded pools with little room to spare, and the most that deleting nodes could save in each.

The search has its own small copy of the scheduling rules, so that it owes nothing to the planner.
"""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations
from random import Random
from typing import NamedTuple

from nodesmith.api import keys
from tests.support import manifests as m

TYPE_MIXES = (("s8",), ("s8",), ("s4", "s8"), ("s8", "s16"))
RULES = ("", "", "", "host spread", "zone spread", "zone spread", "host apart", "host apart", "zone apart")


class App(NamedTuple):
    name: str
    millicores: int
    gib: int
    rule: str
    skew: int
    avoids: str
    """The app that its anti-affinity names."""


class Host(NamedTuple):
    type: str
    zone: str
    pods: tuple[App, ...] = ()

    @property
    def free(self):
        cores = int(self.type[1:])
        return 1000 * cores - sum(p.millicores for p in self.pods), 4 * cores - sum(p.gib for p in self.pods)


@dataclass(frozen=True)
class Tight:
    name: str
    types: tuple[str, ...]
    zones: tuple[str, ...]
    hosts: tuple[Host, ...]
    removable: tuple[int, ...] = ()
    """The hosts whose deletion saves the most."""

    @property
    def saving(self):
        return _price(self.hosts[n] for n in self.removable)

    @property
    def bill(self):
        return _price(self.hosts)


def tight_layout(seed):
    """3 to 8 nodes. The best deletion moves 2 to 8 pods, some with a rule, and leaves under 15% of the CPU free."""
    random = Random(seed)
    while True:
        layout = _filled(f"t{seed}", random)
        layout = replace(layout, removable=best_deletion(layout.hosts, layout.zones))
        moved = [pod for n in layout.removable for pod in layout.hosts[n].pods]
        size = sum(1000 * int(host.type[1:]) for n, host in enumerate(layout.hosts) if n not in layout.removable)
        used = sum(pod.millicores for host in layout.hosts for pod in host.pods)
        occupied = all(host.pods for host in layout.hosts)
        if occupied and 2 <= len(moved) <= 8 and any(pod.rule for pod in moved) and used > 0.85 * size:
            return layout


def best_deletion(hosts, zones):
    """The costliest set of hosts whose pods can all be placed on the rest, with the fewest pods on a tie."""
    sets = [gone for size in range(1, len(hosts)) for gone in combinations(range(len(hosts)), size)]
    sets.sort(key=lambda gone: (-_price(hosts[n] for n in gone), sum(len(hosts[n].pods) for n in gone)))
    for gone in sets:
        pods = tuple(sorted((pod for n in gone for pod in hosts[n].pods), key=lambda pod: (-pod.millicores, pod)))
        if _can_place(pods, tuple(host for n, host in enumerate(hosts) if n not in gone), zones, set()):
            return gone
    return ()


def _can_place(pods, hosts, zones, failed):
    """In some order, each onto a host that would take it then."""
    if not pods:
        return True
    if hosts in failed or sum(pod.millicores for pod in pods) > sum(host.free[0] for host in hosts):
        return False
    if not all(_has_slots(hosts, pod, count) for pod, count in Counter(pods).items()):
        return False
    for n, host in enumerate(hosts):  # a spread counts only its own app, so the order of the apps does not matter
        if _admits(hosts, host, pods[0], zones) and _can_place(pods[1:], _with(hosts, n, pods[0]), zones, failed):
            return True
    failed.add(hosts)
    return False


def _has_slots(hosts, pod, count):
    def slots(host):
        cpu, gib = host.free
        alone = pod.rule.endswith("apart") and pod.avoids == pod.name
        most = pod.skew if pod.rule == "host spread" else 1 if alone else count + len(host.pods)
        return min(cpu // pod.millicores, gib // pod.gib, most - host.pods.count(pod))

    return sum(map(slots, hosts)) >= count


def _admits(hosts, host, pod, zones):
    """A spread counts every zone of the pool, and takes the emptiest host to have no pod."""
    cpu, gib = host.free
    if pod.millicores > cpu or pod.gib > gib:
        return False
    in_zone = {zone: [other for each in hosts if each.zone == zone for other in each.pods] for zone in zones}
    for rule, neighbours in (("host apart", host.pods), ("zone apart", in_zone[host.zone])):
        if any(a.rule == rule and a.avoids == b.name for other in neighbours for a, b in ((pod, other), (other, pod))):
            return False
    if pod.rule == "zone spread":
        return in_zone[host.zone].count(pod) + 1 - min(there.count(pod) for there in in_zone.values()) <= pod.skew
    return pod.rule != "host spread" or host.pods.count(pod) + 1 <= pod.skew


def _filled(name, random):
    """Pods arrive at random legal hosts until about one or two hosts' worth of room is left."""
    one = random.choice
    types, zones = one(TYPE_MIXES), m.ZONES[: one((2, 3))]
    hosts = tuple(Host(one(types), zones[n % len(zones)]) for n in range(random.randint(3, 8)))
    names = [f"{name}-{letter}" for letter in "abcdef"[: random.randint(3, 6)]]
    apps = [
        App(
            app,
            250 * random.randint(2, 14),
            one((1, 2, 4, 8, 12)),
            one(RULES),
            one((1, 1, 2)),
            one((app, app, one(names))),
        )
        for app in names
    ]
    room = 1000 * int(one(hosts).type[1:]) * random.uniform(1.1, 2.6)
    for pod in random.choices(apps, k=60):
        legal = [n for n, host in enumerate(hosts) if _admits(hosts, host, pod, zones)]
        if legal and sum(host.free[0] for host in hosts) - pod.millicores >= room:
            hosts = _with(hosts, one(legal), pod)
    return Tight(name, types, zones, hosts)


def _with(hosts, n, pod):
    return (*hosts[:n], hosts[n]._replace(pods=(*hosts[n].pods, pod)), *hosts[n + 1 :])


def _price(hosts):
    return round(sum(m.PRICES[host.type] for host in hosts), 6)


def pool_of(layout):
    """Its budget is 0 until the layout stands."""
    wanted = {keys.INSTANCE_TYPE: layout.types, keys.ZONE: layout.zones, keys.CAPACITY_TYPE: (keys.ON_DEMAND,)}
    requirements = (m.among(key, *values) for key, values in wanted.items())
    return m.pool(layout.name, *requirements, after="0s", budgets=[{"nodes": "0"}], settings=m.EVERY_SAVING)


def replica_set_of(layout, app):
    key = keys.HOSTNAME if app.rule.startswith("host") else keys.ZONE
    options = {"memory": f"{app.gib}Gi", "nodeSelector": {keys.NODE_POOL: layout.name}}
    if app.rule.endswith("apart"):
        options["affinity"] = m.apart_from(app.avoids, key)
    elif app.rule:
        options["topologySpreadConstraints"] = [m.spread(app.name, key, maxSkew=app.skew)]
    replicas = sum(host.pods.count(app) for host in layout.hosts)
    return m.workload("ReplicaSet", app.name, f"{app.millicores}m", {"replicas": replicas}, **options)
