"""Seeded pools and workloads, and a judge of what the planner makes of them.

The judge shares only the scheduling rules with the planner, and those are checked against kube-scheduler.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from nodesmith.api import keys
from nodesmith.api.core.quantity import format_resources, parse_resources
from nodesmith.api.core.selectors import satisfied
from nodesmith.controllers.provisioning.claims import claim_manifest
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from nodesmith.scheduling.rules import refusal
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster.random_cluster import GPU, PREFERRED, Maker

TYPES = (
    m.instance_type("c2", 2, 4, 0.08, spot=0.03, labels={"family": "c"}, pods=8),
    m.instance_type("c8", 8, 16, 0.31, zones=("za", "zb"), spot=0.13, labels={"family": "c"}),
    m.instance_type("m2", 2, 8, 0.10, labels={"family": "m"}),
    m.instance_type("m4", 4, 16, 0.19, spot=0.08, labels={"family": "m"}),
    m.instance_type("m16", 16, 64, 0.70, zones=("zb", "zc"), labels={"family": "m"}),
    m.instance_type("a4", 4, 16, 0.15, zones=("zc",), labels={"family": "a", keys.ARCH: "arm64"}),
    m.instance_type("g8", 8, 32, 0.90, zones=("za", "zc"), labels={"gpu": "t4"}, extended={GPU: 2}),
)
OFFERINGS = [(type_, offering) for type_ in TYPES for offering in type_.offerings]
CHOICES = {
    keys.ZONE: m.ZONES,
    keys.CAPACITY_TYPE: (keys.SPOT, keys.ON_DEMAND),
    keys.ARCH: ("amd64", "arm64"),
    keys.INSTANCE_TYPE: tuple(type_.name for type_ in TYPES),
    "family": ("c", "m", "a"),
    "team": ("x", "y", "z"),
}
APPS = ("one", "two", "three", "four", "five")
DEDICATED = {"key": "dedicated", "effect": "NoSchedule"}


def plan_for(*manifests, policy=None, **options):
    """Other keywords are those of `model.build`."""
    return plan_provisioning(model.build(manifests, **options), policy or Policy(), ObservedState())


def bought(plan):
    return sorted(launch.offering.instance_type for launch in plan.launches)


def codes(plan):
    return {why.code for item in plan.unschedulable for why in item.reasons}


def allowed_values(launch, key):
    return next(list(r.values) for r in launch.requirements if r.key == key)


def claims_for(plan):
    head = {"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim"}
    return [head | claim_manifest(launch, f"new-{i}", {}) for i, launch in enumerate(plan.launches)]


def launched(claim, type_, offering):
    sizes = {"capacity": format_resources(type_.capacity), "allocatable": format_resources(type_.allocatable)}
    status = {"providerID": f"test://{claim['metadata']['name']}", "conditions": model.conditions("Launched"), **sizes}
    labels = type_.node_labels(offering) | claim["metadata"]["labels"]
    return model.with_metadata(claim, labels=labels) | {"status": status}


@dataclass
class Scenario:
    manifests: list = field(default_factory=list)
    unavailable: list = field(default_factory=list)

    def build(self, *more):
        return model.build(self.manifests, more, types=TYPES, unavailable=self.unavailable)

    def plan(self, *more):
        return plan_provisioning(self.build(*more), Policy(), ObservedState())

    def allowed(self, requirements, labels):
        """Cheapest first, and whether or not they are available."""
        rows = [(t, o) for t, o in OFFERINGS if satisfied(requirements, t.node_labels(o) | labels)]
        return sorted(rows, key=lambda row: row[1].price)

    def on_sale(self, requirements, labels):
        return [(t, o) for t, o in self.allowed(requirements, labels) if t.key(o) not in self.unavailable]


class ScenarioMaker(Maker):
    def __init__(self, seed):
        super().__init__(Random(seed), "old", nodes=2, volumes=0)

    def scenario(self):
        pools = [self.pool(name) for name in ("p", "q", "r")[: self.one(1, 1, 2, 3)]]
        daemons = [self.daemon_set(name) for name in ("agent", "logs") if self.chance(0.3)]
        pods = [self.replicas(app, self.one(1, 2, 3, 5, 9)) for app in APPS[: self.one(1, 2, 3, 5)]]
        nodes = [self.old_node(name) for name in self.node_names if self.chance(0.25)]
        unavailable = [t.key(o) for t, o in OFFERINGS if self.chance(0.3)] if self.chance(0.3) else []
        scenario = Scenario(list(model.flat([pools, daemons, nodes])), unavailable)
        scenario.manifests += _after_the_scheduler(scenario, list(model.flat(pods)))
        return scenario

    def old_node(self, name):
        pod = m.pod(f"{name}-pod", "1", app=self.one(*APPS))
        return model.ready_node(name, "m4", pool="p", zone=self.one(*m.ZONES), pods=[pod], types=TYPES)

    def pool(self, name):
        requirements = [m.among(key, *self.some(values, 4)) for key, values in CHOICES.items() if self.chance(0.2)]
        if self.chance(0.15):
            requirements.append({"key": keys.INSTANCE_TYPE, "operator": "Exists", "minValues": self.one(2, 3)})
        template = self.maybe(
            taints=(0.15, lambda: [DEDICATED | {"effect": self.one("NoSchedule", "PreferNoSchedule")}])
        )
        limits = self.maybe(cpu=(0.2, lambda: self.one("4", "10", "20")), nodes=(0.15, lambda: self.one("1", "3", "6")))
        weight = self.maybe(weight=(0.4, lambda: self.one(10, 20)))
        return m.pool(name, *requirements, template=template, limits=limits, **weight)

    def daemon_set(self, name):
        options = self.maybe(
            affinity=(0.4, lambda: m.on_nodes([self.expression(CHOICES)])),
            host_port=(0.2, lambda: 80),
            tolerations=(0.5, lambda: [{"operator": "Exists"}]),
        )
        return m.daemon_set(name, self.one("100m", "600m"), **options)

    def replicas(self, app, count):
        options = self.maybe(
            host_port=(0.1, lambda: self.one(80, 81)),
            requests=(0.06, lambda: {GPU: "1"}),
            tolerations=(0.3, lambda: [{"key": "dedicated", "operator": "Exists"}]),
            topologySpreadConstraints=(0.35, lambda: [self.own_spread(app, key) for key in self.some(self.keys)]),
        )
        affinity = {}
        for share, make in ((0.25, self.on_nodes), (0.15, m.near), (0.2, m.apart_from)):
            if self.chance(share):
                affinity |= make(self.one(app, app, *APPS[:3], "agent"), self.one(*self.keys[:2]))
        for rules in affinity.values():
            if self.chance(0.2):
                rules[PREFERRED] = _as_preferences(rules.popitem()[1])
        size = {"cpu": self.one("100m", "500m", "1", "1500m", "3", "7"), "memory": self.one("128Mi", "1Gi", "5Gi")}
        return model.replicas(app, count, affinity=affinity, **size, **options)

    keys = (keys.HOSTNAME, keys.ZONE, keys.CAPACITY_TYPE)

    def on_nodes(self, *_):
        return m.on_nodes(*self.several(lambda: [self.expression(CHOICES)]))

    def own_spread(self, app, key):
        options = self.maybe(whenUnsatisfiable=(0.2, lambda: "ScheduleAnyway"), maxSkew=(0.2, lambda: 2))
        return m.spread(app, key, **options)


def _after_the_scheduler(scenario, pods):
    """The pods, with those bound that fit a node already."""
    cluster = scenario.build(pods)
    homes = {}
    for state, node in list(itertools.product(cluster.unbound, cluster.nodes.values())) * 3:
        if state.pod.name not in homes and not refusal(cluster, state, node):
            cluster.put(state, node)
            homes[state.pod.name] = node.name
    return [model.bound(pod, homes[name]) if (name := pod["metadata"]["name"]) in homes else pod for pod in pods]


def _as_preferences(required):
    if isinstance(required, dict):
        return [{"weight": 1, "preference": term} for term in required["nodeSelectorTerms"]]
    return [{"weight": 1, "podAffinityTerm": term} for term in required]


def _node(name, type_, offering, labels, pool):
    """The model holds room on it for the DaemonSets' pods."""
    taints = [{"key": t.key, "effect": t.effect} for t in pool.spec.template.spec.taints or ()]
    where = {"zone": offering.zone, "capacity_type": offering.capacity_type, "pool": pool.name}
    return model.ready_node(name, type_.name, labels=labels, taints=taints, types=TYPES, **where)


class Judge:
    """Each check returns what is wrong."""

    def __init__(self, seed):
        self.scenario, self.random = ScenarioMaker(seed).scenario(), Random(seed)
        self.plan = self.scenario.plan()
        self.claims = claims_for(self.plan)

    def pods_are_accounted_for_once(self):
        places = [*(launch.pods for launch in self.plan.launches), *self.plan.held.values(), self.plan.unschedulable]
        counts = Counter(item.pod.key for place in places for item in place)
        wrong = [state.pod.key for state in self.scenario.build().unbound if counts[state.pod.key] != 1]
        codes = {item.pod.key: {why.code for why in item.reasons} for item in self.plan.unschedulable}
        return wrong + [f"no reason for {key}" for key in codes if not codes[key] - {"NoNodePool"}]

    def every_allowed_offering_holds_its_pods(self):
        wrong = []
        for launch in self.plan.launches:
            for type_, offering in self.scenario.allowed(launch.requirements, launch.labels):
                cluster = self.scenario.build(_node("new", type_, offering, launch.labels, launch.pool))
                for state in (cluster.pods.all[planned.pod.key] for planned in launch.pods):
                    why = refusal(cluster, state, cluster.nodes["new"])
                    if why and why.code not in ("TopologySpread", "PodAffinity"):  # those depend on the other nodes
                        wrong.append(f"{state.pod.key} on {type_.key(offering)}: {why.message}")
                    cluster.put(state, cluster.nodes["new"])
        return wrong

    def claims_keep_to_their_pools(self):
        wrong = []
        for launch in self.plan.launches:
            asked = launch.pool.spec.template.spec.requirements
            rows = self.scenario.allowed(launch.requirements, launch.labels)
            wrong += [t.key(o) for t, o in rows if not satisfied(asked, t.node_labels(o) | launch.labels)]
            wrong += [f"too few types for {r}" for r in asked if len({t for t, _ in rows}) < (r.min_values or 0)]
            if self._on_sale(launch)[0][1].price != launch.price:
                wrong.append(f"{launch.offering} is not the cheapest that its claim allows")
        return wrong

    def limits_hold_whichever_launches(self):
        def largest(rows):
            return max(rows, key=lambda row: row[0].capacity["cpu"])

        cluster = self.scenario.build(self._nodes(largest))
        pools = {launch.pool.name for launch in self.plan.launches}
        return [name for name in sorted(pools) if _over_limit(cluster, name)]

    def the_scheduler_can_follow_the_plan(self):
        return [why for choose in (_first, self.random.choice) for why in self._carried_out(choose)[1]]

    def nothing_is_bought_twice(self):
        stages = {"created": self.claims}
        for name, choose in (("launched", _first), ("fallen back", self.random.choice)):
            pairs = zip(self.claims, self.plan.launches, strict=True)
            stages[name] = [launched(claim, *choose(self._on_sale(launch))) for claim, launch in pairs]
        if any(_reserves(launch.pool) for launch in self.plan.launches):
            stages = {"created": self.claims}
        if self.plan.unschedulable:  # a node in another domain may give those pods a place
            stages.pop("fallen back", None)
        again = {stage: self.scenario.plan(claims).launches for stage, claims in stages.items()}
        return [f"{stage}: {[s.pod.name for s in launch.pods]}" for stage in again for launch in again[stage]]

    def no_new_node_would_take_an_unschedulable_pod(self):
        cluster, _ = self._carried_out(_first)
        stuck = {cluster.pods.all[item.pod.key].cls: item.pod.key for item in self.plan.unschedulable}
        wrong, pools = [], [pool for pool in cluster.pools.values() if not _reserves(pool)]
        for key, pool, team in itertools.product(stuck.values(), pools, CHOICES["team"]):
            asked = pool.spec.template.spec.requirements
            labels = {"team": team} if any(r.key == "team" for r in asked) else {}
            takers = []
            for type_, offering in self.scenario.on_sale(asked, labels) if labels or team == "x" else ():
                node = _node("extra", type_, offering, labels, pool)
                model.apply(cluster, node)
                if not refusal(cluster, cluster.pods.all[key], cluster.nodes["extra"]):
                    takers += [] if _over_limit(cluster, pool.name) else [type_.key(offering)]
                model.remove(cluster, node)
            types_in_one_place = Counter(taker[1:] for taker in takers).values()
            if max(types_in_one_place, default=0) >= max([1, *(r.min_values or 0 for r in asked)]):
                wrong.append(f"{key} fits {takers[0]} of {pool.name}")
        return wrong

    def _on_sale(self, launch):
        return self.scenario.on_sale(launch.requirements, launch.labels)

    def _nodes(self, choose):
        return [
            _node(f"new-{i}", *choose(self._on_sale(launch)), launch.labels, launch.pool)
            for i, launch in enumerate(self.plan.launches)
        ]

    def _carried_out(self, choose):
        """The cluster with the new nodes and with the pods in their places, and why any could not get there."""
        cluster = self.scenario.build(self._nodes(choose))
        places = {node.name: pods for node, pods in self.plan.held.items()}
        places |= {f"new-{i}": launch.pods for i, launch in enumerate(self.plan.launches)}
        moves = [(cluster.pods.all[s.pod.key], cluster.nodes[name]) for name, pods in places.items() for s in pods]
        for _ in range(20):  # the order matters, so try several
            with cluster.trial():
                if not _bind(cluster, moves):
                    break
            self.random.shuffle(moves)
        left = [move for move in _bind(cluster, moves) if not _fits_if_its_nodes_join_first(cluster, *move)]
        return cluster, [f"{s.pod.key} on {n.name}: {refusal(cluster, s, n).message}" for s, n in left]


def _bind(cluster, moves):
    """Returns the moves that the rules never allowed."""
    left = list(moves)
    while move := next((move for move in left if not refusal(cluster, *move)), None):
        cluster.put(*move)
        left.remove(move)
    return left


def _fits_if_its_nodes_join_first(cluster, state, node):
    """A node that is bought for other pods may open a domain that this pod's spread counts and cannot use."""
    with cluster.trial():
        for other in list(cluster.nodes.values()):
            if other is not node and other.name.startswith("new-") and state.cls not in other.classes:
                cluster.remove_node(other)
        fits = not refusal(cluster, state, node)
    if fits:
        cluster.put(state, node)
    return fits


def _reserves(pool):
    """Until its claims launch, they keep more of its limit than they will use. That may delay other pods."""
    return pool.spec.limits and any(r.min_values for r in pool.spec.template.spec.requirements)


def _first(rows):
    return rows[0]


def _over_limit(cluster, pool_name):
    nodes = [node for node in cluster.nodes.values() if node.pool_name == pool_name]
    used = {"nodes": len(nodes), "cpu": sum(node.shape.capacity["cpu"] for node in nodes)}
    return any(used[name] > limit for name, limit in parse_resources(cluster.pools[pool_name].spec.limits).items())


CHECKS = [check for name, check in vars(Judge).items() if not name.startswith("_")]
