"""A random cluster: pools, workloads and foreign nodes, with the grounds on which each workload may be left waiting."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

from nodesmith.api import keys, kinds
from tests.support import manifests as m

CATALOGUE = tuple(
    m.instance_type(name, int(name[1:]), 4 * int(name[1:]), price, spot=round(0.4 * price, 3))
    for name, price in m.PRICES.items()
)
SIZES = ("100m", "250m", "500m", "700m", "1", "1200m", "1500m", "2", "3")
TEAM_TAINT = {"key": "team", "value": "blue", "effect": "NoSchedule"}
FOREIGN = "stranger"
DISKS = "disks.example.com"
_DISRUPTED = {"onPodConditions": [{"type": "DisruptionTarget"}]}
_JOBS = {
    "plain": {},
    "one-shot": {"backoffLimit": 0},
    "many pods": {"parallelism": 8, "completions": 8},
    "ignores disruption": {"backoffLimit": 0, "podFailurePolicy": {"rules": [{"action": "Ignore", **_DISRUPTED}]}},
    "fails on disruption": {"podFailurePolicy": {"rules": [{"action": "FailJob", **_DISRUPTED}]}},
    "replaces only failed pods": {"backoffLimit": 2, "podReplacementPolicy": "Failed"},
    "limit per index": {"completionMode": "Indexed", "backoffLimitPerIndex": 1},
    "deadline": {"activeDeadlineSeconds": 1800},
}
_BUDGETS = (
    [{"nodes": "100%"}],
    [{"nodes": "100%"}],
    [{"nodes": "10%"}],
    [{"nodes": "50%"}],
    [{"nodes": "2"}],
    [{"nodes": "1", "reasons": ["Drifted"]}, {"nodes": "3"}],
    [{"nodes": "0", "reasons": ["Underutilized"]}, {"nodes": "34%"}],
    [{"nodes": "0", "schedule": "5 12 * * *", "duration": "10m"}, {"nodes": "2"}],
)
_EVICTION_PRICES = ("0", "0", "0", "0", None, None, None, None, "0.005", "0.5")
_SETTINGS = {
    "drain-timeout": "3m",
    "on-drain-timeout": "Force",
    "node-fee": "0.03",
    "roll-ramp": "true",
    "roll-ready-timeout": "1m",
    "expiry-grace": "10m",
    "drift-on-daemonsets": "true",
    "time-zone": "Asia/Kathmandu",
    "least-saving": "0.08",
}


@dataclass
class App:
    name: str
    kind: str
    manifest: dict
    may_wait: Callable = lambda cluster, pod: False
    """Whether no purchase could give this pod a place. It follows from how the app was made, not from the planner."""


class RandomClusterLayout:
    """The pool `default` sells everything, so only its limit or the pod's own rules can leave a pod waiting."""

    def __init__(self, random, prices=None, *, steady):
        """`prices` is the random source for what evictions cost. Without it they cost the default."""
        self.random, self._prices, self.steady = random, prices, steady
        self.pools, self.apps, self.others = {}, {}, []
        self.drawn = Counter()
        self.attach_limit = random.choice([None, None, 2, 3])
        self._add_pools()
        self._add_surroundings()
        for _ in range(random.randint(2, 5) if steady else random.randint(1, 4)):
            self.others += self.new_app()

    @property
    def manifests(self):
        return [m.node_class(), *self.pools.values(), *self.others]

    def chance(self, probability):
        return self.random.random() < probability

    def with_attach_limits(self, catalogue):
        limits = {DISKS: self.attach_limit} if self.attach_limit else {}
        return tuple(replace(type_, attach_limits=limits) for type_ in catalogue)

    def new_app(self, kind=None):
        random, name = self.random, f"app{len(self.apps)}"
        kinds_ = ["Deployment"] * 6 + ["StatefulSet"] * 2 + ["Custom"]
        kinds_ += [] if self.steady else ["Job", "Job", "Job", "Pod", "Workflow"]
        kind, options = kind or random.choice(kinds_), self._traits()
        has_volumes = kind == "StatefulSet" and self.chance(0.6)
        rule, may_wait = ({}, App.may_wait) if has_volumes else self._rule(name)
        options["tolerations"] = options.get("tolerations", []) + rule.pop("tolerations", [])
        manifest = self._workload(kind, name, random.randint(1, 5), {"cpu": random.choice(SIZES)} | options | rule)
        if has_volumes:
            claim = {"storageClassName": "zonal", "accessModes": ["ReadWriteOnce"]}
            names = random.choice([["data"], ["data", "log"]])
            manifest["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": name}, "spec": claim} for name in names]
        self.apps[name] = App(name, kind, manifest, may_wait)
        if kind in ("Deployment", "StatefulSet") and self.chance(0.4):
            limits = [{"maxUnavailable": 1}] * 3 + [{"minAvailable": "50%"}, {"minAvailable": 1}, {"maxUnavailable": 0}]
            return [manifest, m.pdb(name, **random.choice(limits))]
        if kind == "StatefulSet" and self.chance(0.3):
            delay = {
                keys.MOVED_BY_OPERATOR: "true",
                keys.OWN_PREFIX + "operator-time": random.choice(["5s", "2m", "Never"]),
            }
            manifest["spec"]["template"]["metadata"]["annotations"] |= delay
            return [manifest, m.pdb(name, maxUnavailable=0)]
        return [manifest]

    def plain_app(self, replicas, cpu, **options):
        name = f"app{len(self.apps)}"
        self.apps[name] = App(name, "Deployment", m.deployment(name, replicas, cpu, **options))
        return self.apps[name].manifest

    def _workload(self, kind, name, replicas, options):
        if kind in ("Deployment", "StatefulSet"):
            return (m.deployment if kind == "Deployment" else m.stateful_set)(name, replicas, **options)
        if kind in ("Job", "Workflow"):
            seconds = self.random.randint(20, self.random.choice([400, 1500]))
            options["annotations"][keys.OWN_PREFIX + "run-time"] = f"{seconds}s"
            options["restartPolicy"] = "Never"
        if kind == "Job":
            self.drawn[f"job: {(form := self.random.choice(list(_JOBS)))}"] += 1
            spec = {
                "template": m.pod_template(name, **options),
                "parallelism": min(replicas, 3),
                "completions": replicas,
            }
            return _object("batch/v1", "Job", name, spec=spec | _JOBS[form])
        pod = m.pod(name, **options)
        self.drawn["workflow step"] += kind == "Workflow"
        if kind != "Pod":
            owner = {"apiVersion": "example.com/v1", "kind": kind, "name": name, "uid": name, "controller": True}
            pod["metadata"]["ownerReferences"] = [owner]
        return pod

    def _traits(self):
        random, options = self.random, {"annotations": {}}
        if self.chance(0.04 if self.steady else 0.12):
            options["annotations"][keys.DO_NOT_DISRUPT] = random.choice(["true", "8m"])
        if self.chance(0.4):
            options["annotations"][keys.OWN_PREFIX + "stop-time"] = random.choice(["3s", "20s", "Never"])
            options["terminationGracePeriodSeconds"] = random.choice([5, 30, 120])
        if self.chance(0.2):
            options["annotations"][keys.OWN_PREFIX + "ready-time"] = random.choice(["10s", "90s"])
        if self.chance(0.12):
            options["tolerations"] = [{"operator": "Exists"}]
        if self.chance(0.25):
            options["priorityClassName"] = random.choice(["low", "high", "system-cluster-critical"])
        if self.chance(0.08):
            options["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "true"
        if self.chance(0.2):
            options["memory"] = random.choice(["2Gi", "6Gi"])
        if self._prices and self._prices.random() < 0.15:
            options["annotations"][keys.DISRUPTION_COST] = str(self._prices.choice([-(2**31), 2**28, 2**31 - 1]))
        return options

    def _rule(self, name):
        random, never = self.random, App.may_wait
        other = random.choice(list(self.apps) or [name])
        rules = [
            *[({}, never)] * 6,
            ({"topologySpreadConstraints": [m.spread(name, keys.ZONE)]}, never),
            ({"topologySpreadConstraints": [m.spread(name, keys.HOSTNAME)]}, never),
            ({"topologySpreadConstraints": [m.spread(name, keys.ZONE, whenUnsatisfiable="ScheduleAnyway")]}, never),
            ({"affinity": m.apart_from(name)}, never),
            ({"affinity": m.apart_from(other)}, never),
            ({"affinity": m.apart_from(name, keys.ZONE)}, lambda c, pod: len(_zones_of(c, name)) == len(m.ZONES)),
            ({"affinity": m.near(name, keys.ZONE)}, never),
            ({"affinity": m.near(other, keys.ZONE)}, lambda cluster, pod: not _zones_of(cluster, other)),
            ({"nodeSelector": {keys.ZONE: random.choice(m.ZONES)}}, never),
            ({"nodeSelector": {keys.CAPACITY_TYPE: keys.ON_DEMAND}}, never),
            ({"host_port": 8000 + random.randrange(2)}, never),
        ]
        if "team" in self.pools:
            dedicated = {"nodeSelector": {keys.NODE_POOL: "team"}, "tolerations": [TEAM_TAINT]}
            rules += [(dedicated, lambda cluster, pod: is_full(cluster, "team"))] * 3
        if self.chance(0.03):
            return {"cpu": "64"}, lambda cluster, pod: True
        return random.choice(rules)

    def _add_pools(self):
        random = self.random
        markets = [keys.ON_DEMAND, keys.SPOT] if self.chance(0.4) else [keys.ON_DEMAND]
        self._add_pool("default", m.among(keys.CAPACITY_TYPE, *markets), limited=0.15)
        if self.chance(0.3):
            spot = (
                m.among(keys.CAPACITY_TYPE, keys.SPOT),
                m.among(keys.INSTANCE_TYPE, *random.sample(list(m.PRICES), 2)),
            )
            self._add_pool("spot", *spot, weight=random.choice([10, 50]))
        if self.chance(0.2):
            self.drawn["prepaid pool"] += 1
            prepaid = m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND), m.among(keys.INSTANCE_TYPE, "s4")
            self._add_pool("prepaid", *prepaid, limited=0, weight=70, limits={"cpu": random.choice([4, 8])})
        if self.chance(0.25):
            self._add_pool("team", taints=[TEAM_TAINT])
        if self.chance(0.15):
            for zone in m.ZONES:
                self._add_pool(zone, m.among(keys.ZONE, zone), weight=10)

    def _add_pool(self, name, *requirements, limited=0.4, taints=(), **spec):
        random, template = self.random, {"taints": list(taints)} if taints else {}
        if not self.steady and self.chance(0.25):
            template["expireAfter"] = random.choice(["8m", "15m"])
        if self.chance(0.25):
            template["terminationGracePeriod"] = random.choice(["1m", "6m"])
        if self.chance(0.2):
            template["startupTaints"] = [{"key": "example.com/agent", "effect": "NoSchedule"}]
        if self.chance(limited):
            spec["limits"] = random.choice([{"cpu": 8}, {"cpu": 20}, {"memory": "64Gi"}, {"nodes": 3}])
        settings = {setting: value for setting, value in _SETTINGS.items() if self.chance(0.12)}
        if name not in ("default", "team") and self.chance(0.3):
            settings["hourly-limit"] = random.choice(["0.1", "0.3"])
        if price := self._prices and self._prices.choice(_EVICTION_PRICES):
            settings["eviction-price"] = price
        self.drawn[f"eviction price: {price or 'default'}"] += 1
        after = random.choice(["0s", "30s", "30s", "2m"] + ([] if self.steady else ["Never"]))
        options = {"after": after, "budgets": random.choice(_BUDGETS), "settings": settings, "template": template}
        pool = self.pools[name] = m.pool(name, *requirements, **options, **spec)
        policies = ["WhenEmptyOrUnderutilized"] * 6 + ["Balanced"] + ([] if self.steady else ["WhenEmpty"])
        pool["spec"]["disruption"]["consolidationPolicy"] = random.choice(policies)

    def _add_surroundings(self):
        for name, value in (("low", -10), ("high", 1000)):
            self.others.append(_object("scheduling.k8s.io/v1", "PriorityClass", name, value=value))
        storage = {"provisioner": DISKS, "volumeBindingMode": "WaitForFirstConsumer"}
        self.others.append(_object("storage.k8s.io/v1", "StorageClass", "zonal", **storage))
        if self.chance(0.35):
            tolerations = [{"operator": "Exists"}] if self.chance(0.7) else []
            agent = m.daemon_set("agent", "150m", tolerations=tolerations, priorityClassName="system-node-critical")
            self.others.append(agent)
        if self.chance(0.4):
            self.others += self._foreign_objects()

    def _foreign_objects(self):
        """An empty node that is not ours. It may look ours, by its labels or by a claim of another provider's."""
        labels, provider_id = {keys.ZONE: self.random.choice(m.ZONES)}, "elsewhere://stranger"
        status = {"allocatable": {"cpu": 2, "memory": "8Gi", "pods": 110}}
        node = _object("v1", "Node", FOREIGN, spec={"providerID": provider_id}, status=status)
        node["metadata"]["labels"] = labels
        if self.chance(0.5):
            return [node]
        labels |= {keys.NODE_POOL: "theirs", keys.REGISTERED: "true", keys.INITIALIZED: "true"}
        spec = {"nodeClassRef": {"group": "example.com", "kind": "OtherClass", "name": "default"}, "requirements": []}
        status = {"providerID": provider_id, "nodeName": FOREIGN}
        claim = _object("karpenter.sh/v1", "NodeClaim", FOREIGN, spec=spec | {"expireAfter": "1m"}, status=status)
        for owned in (node, claim):
            owned["metadata"] |= {"labels": labels, "finalizers": [keys.TERMINATION]}
        return [node, claim]


def is_full(cluster, pool_name):
    """Whether the pool's limits leave no room for an s4, which holds any one pod."""
    limits = cluster.get(kinds.NODE_POOL, pool_name).spec.limits
    claims = [claim for claim in cluster.all(kinds.NODE_CLAIM) if claim.pool_name == pool_name and not claim.deleting]
    cpus = 4 + sum(int(claim.status.capacity.get("cpu", 0)) for claim in claims)
    most = cluster.provider.types[0]  # a type's memory may count at its nominal size
    gib = 4 * cpus * max(1, most.nominal_memory / most.capacity["memory"])
    needed = {"cpu": cpus, "memory": gib, "nodes": len(claims) + 1}
    return any(needed[resource] > int(str(limit).removesuffix("Gi")) for resource, limit in limits.items())


def _zones_of(cluster, app):
    pods = (pod for pod in cluster.all(kinds.POD) if pod.metadata.labels.get("app") == app and not pod.finished)
    return {node.metadata.labels[keys.ZONE] for pod in pods if (node := cluster.get(kinds.NODE, pod.spec.node_name))}


def _object(api_version, kind, name, **parts):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **parts}
