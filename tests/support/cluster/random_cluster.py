"""Seeded nodes, volumes and pods that between them use every scheduling rule. The API server accepts them all."""

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support.cluster.model import plain_node

NAMESPACES = {"north": {"tier": "gold"}, "south": {"tier": "gold", "env": "test"}, "west": {}}
APPS = ("red", "green", "blue")
OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
NODE_LABELS = {keys.ZONE: m.ZONES, "rack": ("r1", "r2"), "size": ("2", "7", "10", "large"), OLD_ZONE: m.ZONES}
TOPOLOGY_KEYS = (keys.HOSTNAME, keys.ZONE, keys.ZONE, "rack")
EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")
DRIVERS = ("disk.test", "file.test")
GPU = "device.test/gpu"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def namespace(name, labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def storage_class(name, driver=DRIVERS[0], zones=(), mode="WaitForFirstConsumer"):
    terms = [{"matchLabelExpressions": [{"key": keys.ZONE, "values": [zone]}]} for zone in zones]
    head = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": name}}
    return head | {"provisioner": driver, "volumeBindingMode": mode, "allowedTopologies": terms}


def volume_claim(name, namespace="default", mode="ReadWriteOnce", **spec):
    spec |= {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
    meta = {"name": name, "namespace": namespace}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": meta, "spec": spec}


def bound_volume(name, *terms, namespace="default", mode="ReadWriteOnce", driver=DRIVERS[0], labels=None):
    """`[volume, claim]`, both with this name. The terms are node selector terms."""
    spec = {"capacity": {"storage": "1Gi"}, "accessModes": [mode], "csi": {"driver": driver, "volumeHandle": name}}
    spec["claimRef"] = {"namespace": namespace, "name": name}
    if terms:
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": list(terms)}}
    meta = {"name": name, "labels": labels or {}}
    claim = volume_claim(name, namespace, mode, volumeName=name)
    claim["metadata"]["annotations"] = {"pv.kubernetes.io/bind-completed": "yes"}
    volume = {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": meta, "spec": spec}
    return [volume, claim | {"status": {"phase": "Bound"}}]


def in_zone(*zones):
    return {"matchExpressions": [m.among(keys.ZONE, *zones)]}


def mounts(*claims):
    """For `volumes=...`."""
    return [{"name": f"v{i}", "persistentVolumeClaim": {"claimName": claim}} for i, claim in enumerate(claims)]


def csi_node(name, limits):
    drivers = [{"name": driver, "nodeID": name, "allocatable": {"count": n}} for driver, n in limits.items()]
    head = {"apiVersion": "storage.k8s.io/v1", "kind": "CSINode", "metadata": {"name": name}}
    return head | {"spec": {"drivers": drivers}}


class Maker:
    """Its nodes and volumes have names that start with the prefix."""

    def __init__(self, random, prefix, nodes=5, volumes=8):
        self.random = random
        self.node_names = [f"{prefix}-n{i}" for i in range(nodes)]
        self.volume_homes = {f"{prefix}-v{i}": self.namespace() for i in range(volumes)}

    def chance(self, probability):
        return self.random.random() < probability

    def one(self, *choices):
        return self.random.choice(choices)

    def some(self, choices, most=2):
        return self.random.sample(list(choices), self.random.randint(1, min(most, len(choices))))

    def several(self, make):
        return [make() for _ in range(self.one(1, 1, 2))]

    def maybe(self, **fields):
        """Each field is `(probability, maker of its value)`."""
        return {name: make() for name, (probability, make) in fields.items() if self.chance(probability)}

    def namespace(self):
        return self.one("north", "north", "north", "north", "south", "west")

    def node(self, name):
        shares = {keys.ZONE: 0.85, "rack": 0.8, "size": 0.7, OLD_ZONE: 0.2}
        labels = {key: self.one(*values) for key, values in NODE_LABELS.items() if self.chance(shares[key])}
        size = {"memory": self.one("4Gi", "16Gi"), "ephemeral-storage": "4Gi", "pods": self.one("4", "30", "30", "30")}
        size |= {GPU: self.one("1", "3")} if self.chance(0.6) else {}
        taints = [
            {"key": key, "value": self.one("", "x"), "effect": self.one(*EFFECTS)} for key in "tu" if self.chance(0.09)
        ]
        cpu = self.one("4", "8", "16")
        return plain_node(name, cpu, labels=labels, allocatable=size, taints=taints, unschedulable=self.chance(0.04))

    def csi_node(self, name):
        return csi_node(name, {driver: self.one(0, 1, 1, 2) for driver in DRIVERS if self.chance(0.6)})

    def volume(self, name):
        terms = self.several(lambda: self.node_term(empty=0)) if self.chance(0.35) else ()
        labels = {self.one(keys.ZONE, OLD_ZONE): "__".join(self.some(m.ZONES))} if self.chance(0.3) else {}
        mode = "ReadWriteOncePod" if self.chance(0.25) else "ReadWriteMany"
        home = self.volume_homes[name]
        return bound_volume(name, *terms, namespace=home, mode=mode, driver=self.one(*DRIVERS), labels=labels)

    def pod(self, name):
        """It has one kind of constraint for sure and few others, so that one rule seldom hides another."""
        home = self.namespace()
        own_volumes = [volume for volume, there in self.volume_homes.items() if there == home] or ["missing"]
        makers = {
            "nodeSelector": self.node_selector,
            "topologySpreadConstraints": lambda: [*map(self.spread, self.some((keys.HOSTNAME, keys.ZONE, "rack")))],
            "volumes": lambda: mounts(*self.some(own_volumes), *["missing"] * self.chance(0.05)),
            "hostNetwork": lambda: True,
        }
        affinities = {"nodeAffinity": self.node_affinity, "podAffinity": self.pod_affinity}
        affinities["podAntiAffinity"] = self.pod_affinity
        focus = self.one(*makers, *affinities, *affinities, "volumes", "ports", *["topologySpreadConstraints"] * 3)

        def drawn(fields):
            return {field: make() for field, make in fields.items() if field == focus or self.chance(0.05)}

        spec = drawn(makers) | {"affinity": drawn(affinities)}
        spec |= self.maybe(
            initContainers=(0.35, lambda: [self.init_container(f"init{i}") for i in range(self.one(1, 2, 3))]),
            tolerations=(0.5, lambda: self.several(self.toleration)),
        )
        spec["containers"] = [self.container(f"main{i}") for i in range(self.one(1, 1, 2))]
        self._open_ports(spec, 1 if focus in ("ports", "hostNetwork") else 0.3)
        if self.chance(0.1):
            self._size_as_a_whole(spec)
        labels = {"app": self.one(*APPS)} | self.maybe(rev=(0.7, lambda: self.one("1", "2")))
        meta = {"name": name, "namespace": home, "labels": labels}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}

    def container(self, name):
        size = {"cpu": self.one("0", "100m", "250m", "0.5", "1"), "memory": self.one("0", "64Mi", "200M", "1Gi")}
        size |= {"ephemeral-storage": "1500Mi"} if self.chance(0.08) else {}
        resources = {self.one("requests", "requests", "limits"): size}
        if self.chance(0.05):
            resources["limits"] = resources.get("limits", {}) | {GPU: "1"}
        return {"name": name, "image": "pause", "resources": resources}

    def init_container(self, name):
        container = self.container(name)
        if self.chance(0.5):
            return container | {"restartPolicy": "Always"}
        return container | {"resources": {"requests": {"cpu": self.one("1", "2", "3")}}}

    def _open_ports(self, spec, share):
        containers = [*spec["containers"], *spec.get("initContainers", ())]
        for number, container in zip(self.random.sample((80, 81), 2), self.some(containers), strict=False):
            if self.chance(share):
                port = {"containerPort": number} | ({"hostPort": number} if self.chance(0.8) else {})
                port |= self.maybe(
                    protocol=(0.25, lambda: self.one("UDP", "TCP")),
                    hostIP=(0.4, lambda: self.one("0.0.0.0", "192.0.2.1", "192.0.2.2")),
                )
                container["ports"] = [port]

    def _size_as_a_whole(self, spec):
        for container in (*spec["containers"], *spec.get("initContainers", ())):
            container["resources"] = self.maybe(requests=(0.4, lambda: {"cpu": "100m"}))
        size = {"cpu": self.one("1", "2", "4")} | self.maybe(memory=(0.5, lambda: "3Gi"))
        spec["resources"] = {self.one("requests", "limits"): size}

    def node_selector(self):
        return {key: self.one(*NODE_LABELS[key]) for key in self.some((keys.ZONE, "rack"), 1)}

    def toleration(self):
        key = self.one("t", "u", "t", "u", keys.UNSCHEDULABLE, "")
        match = {"operator": "Exists"} if not key or self.chance(0.5) else {"value": self.one("", "x")}
        return {"key": key, **match} | self.maybe(effect=(0.4, lambda: self.one(*EFFECTS)))

    def expression(self, labels):
        key, operator = self.one(*labels), self.one("In", "In", "NotIn", "NotIn", "Exists", "Exists", "DoesNotExist")
        return {"key": key, "operator": operator} | ({"values": self.some(labels[key])} if "In" in operator else {})

    def node_expression(self):
        if self.chance(0.25):
            return {"key": "size", "operator": self.one("Gt", "Lt"), "values": [self.one("2", "7", "9")]}
        return self.expression(NODE_LABELS)

    def node_term(self, empty=0.08):
        if self.chance(empty):
            return {}
        if self.chance(0.8):
            return {"matchExpressions": self.several(self.node_expression)}
        field = {"key": "metadata.name", "operator": self.one("In", "NotIn"), "values": [self.one(*self.node_names)]}
        return {"matchFields": [field]} | self.maybe(matchExpressions=(0.3, lambda: [self.node_expression()]))

    def node_affinity(self):
        if self.chance(0.1):
            return {PREFERRED: [{"weight": 10, "preference": self.node_term()}]}
        return {REQUIRED: {"nodeSelectorTerms": self.several(self.node_term)}}

    def pod_selection(self, *own_label_fields):
        if self.chance(0.04):
            return {}
        selector = self.one(
            {},
            *map(m.selects, APPS * 2),
            *({"matchExpressions": [self.expression({"app": APPS})]} for _ in range(5)),
        )
        return {"labelSelector": selector} | ({self.one(*own_label_fields): ["rev"]} if self.chance(0.25) else {})

    def pod_term(self):
        term = {"topologyKey": self.one(*TOPOLOGY_KEYS), **self.pod_selection("matchLabelKeys", "mismatchLabelKeys")}
        by_label = {"matchExpressions": [self.expression({"tier": ("gold",), "env": ("test",)})]}
        return term | self.maybe(
            namespaces=(0.2, lambda: self.some(NAMESPACES)), namespaceSelector=(0.25, lambda: self.one({}, by_label))
        )

    def pod_affinity(self):
        if self.chance(0.1):
            return {PREFERRED: [{"weight": 10, "podAffinityTerm": self.pod_term()}]}
        return {REQUIRED: self.several(self.pod_term)}

    def spread(self, key):
        hard = self.chance(0.9)
        constraint = {"topologyKey": key, "maxSkew": self.one(1, 1, 1, 2), **self.pod_selection("matchLabelKeys")}
        constraint["whenUnsatisfiable"] = "DoNotSchedule" if hard else "ScheduleAnyway"
        return constraint | self.maybe(
            minDomains=(0.25 * hard, lambda: self.one(1, 2, 3, 6)),
            nodeAffinityPolicy=(0.4, lambda: self.one("Honor", "Ignore")),
            nodeTaintsPolicy=(0.4, lambda: self.one("Honor", "Ignore")),
        )
