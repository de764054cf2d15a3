"""Small seeded clusters in which one or two nodes' pods only just fit on the others, or only just fail to."""

from random import Random

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support.cluster.model import build, conditions, deleting, ready_node, replicas
from tests.support.cluster.random_cluster import DRIVERS, bound_volume, csi_node, mounts

RACK = "rack"
TAINT = {"key": "team", "value": "x", "effect": "NoSchedule"}
RULES = ("ports", "apart", "zone apart", "host spread", "spread", "spread", "near", "selector", "volumes", "tolerant")


def random_drain(seed):
    """The model, and the nodes to drain. Ballast that may not be disrupted holds every other node."""
    maker = _Maker(Random(seed))
    cluster = build(maker.manifests())
    return cluster, [cluster.nodes[name] for name in maker.sources]


class _Maker:
    def __init__(self, random):
        self._random, self._one = random, random.choice
        self._rules = random.sample(RULES, self._one((0, 1, 1, 2, 2, 3)))
        self._zones = m.ZONES[: self._one((1, 2, 2, 3, 3))]
        self._apps = ["a", "b", "c", "d"][: self._one((2, 2, 3, 3, 4))]
        self._templates = {app: self._template(app) for app in self._apps}
        self._volumes, self._made = [], 0
        self.sources = ["source-0", "source-1"][: self._one((1, 2))]

    def manifests(self):
        moving = [self._one(self._apps) for _ in range(self._one((2, 3, 3, 4, 4, 5)))]
        nodes = [self._source(name, moving[n :: len(self.sources)]) for n, name in enumerate(self.sources)]
        rooms = [[] for _ in range(self._one((2, 2, 3, 3, 4)))]
        for app in [*moving, *self._random.choices(moving, k=self._one((0, 0, 1, 2, 3)))]:
            if len(room_for := self._one(rooms)) < 4:
                room_for.append(app)
        nodes += (self._destination(f"node-{n}", room_for) for n, room_for in enumerate(rooms))
        return [m.pool("default", m.among(keys.ZONE, *self._zones)), nodes, self._volumes]

    def _chance(self, probability):
        return self._random.random() < probability

    def _template(self, app):
        options = {"cpu": self._one((1, 1, 2, 2, 3)), "memory": self._one((1, 1, 1, 4, 8))}
        options["labels"] = {"tier": self._one("xy")}
        for rule in self._rules:
            if self._chance(0.3 if rule in ("near", "tolerant") else 0.6):
                for field, value in self._rule(rule, app).items():
                    options[field] = _merged(options.get(field), value)
        return options

    def _rule(self, rule, app):
        one = self._one
        whom = {
            "labelSelector": one((m.selects(app),) * 2 + (m.selects(one(self._apps)), {"matchLabels": {"tier": "x"}}))
        }
        skew = {"maxSkew": one((1, 1, 2)), "nodeTaintsPolicy": one(("Ignore", "Ignore", "Honor")), **whom}
        wide = [m.spread(app, key, minDomains=one((1, 1, 1, 2, 3)), **skew) for key in (keys.ZONE, RACK)]
        return {
            "ports": {"host_port": one((80, 80, 81))},
            "apart": {"affinity": m.apart_from(app, **whom)},
            "zone apart": {"affinity": m.apart_from(app, one((keys.ZONE, keys.ZONE, RACK)), **whom)},
            "host spread": {"topologySpreadConstraints": [m.spread(app, keys.HOSTNAME, **skew)]},
            "spread": {"topologySpreadConstraints": wide[: one((1, 1, 1, 2))]},
            "near": {"affinity": m.near(app, one((keys.HOSTNAME, keys.ZONE, keys.ZONE)), **whom)},
            "selector": one(
                (
                    {"nodeSelector": {RACK: one(("r1", "r2"))}},
                    {"nodeSelector": {keys.ZONE: one(self._zones)}},
                    {"tolerations": [TAINT]},
                )
            ),
            "volumes": {"volumes": one((1, 1, 2))},
            "tolerant": {
                "tolerations": [one(({"operator": "Exists"},) * 3 + ({"key": keys.FENCE, "operator": "Exists"},))]
            },
        }[rule]

    def _pod(self, app):
        options = dict(self._templates[app])
        self._made += 1
        names = [f"disk-{self._made}-{n}" for n in range(options.pop("volumes", 0))]
        self._volumes += map(bound_volume, names)
        options |= {"cpu": str(options["cpu"]), "memory": f"{options['memory']}Gi", "volumes": mounts(*names)}
        return replicas(app, 1, first=self._made, **options)[0]

    def _node(self, name, type_, pods, taints=()):
        labels = {RACK: self._one(("r1", "r2"))}
        return ready_node(name, type_, zone=self._one(self._zones), pods=pods, labels=labels, taints=taints)

    def _source(self, name, apps):
        enough = "s8" if sum(self._templates[app]["cpu"] for app in apps) <= 8 else "s16"
        claim, *rest = self._node(name, self._one((enough, "s16")), [*map(self._pod, apps)])
        claim["status"]["conditions"] += conditions("Consolidatable")
        return [claim, *rest]

    def _destination(self, name, room_for):
        """It has room for the apps given, and perhaps a little more."""
        residents = [self._one(self._apps) for _ in range(self._one((0, 0, 1, 1, 2)))]
        used = {r: sum(self._templates[app][r] for app in (*room_for, *residents)) for r in ("cpu", "memory")}
        cpu = max(0, 16 - used["cpu"] - self._one((0, 0, 0.5, 1)))
        memory = max(0, 64 - used["memory"] - self._one((0, 3, 32, 32)))
        ballast = replicas(
            f"{name}-ballast", 1, str(cpu), memory=f"{memory}Gi", annotations={keys.DO_NOT_DISRUPT: "true"}
        )
        pods = [deleting(pod, 600) if self._chance(0.06) else pod for pod in map(self._pod, residents)]
        node = self._node(name, "s16", [ballast, pods], [TAINT] * ("selector" in self._rules and self._chance(0.25)))
        return [node, [csi_node(name, {DRIVERS[0]: self._one((2, 3, 4, 6))})] * ("volumes" in self._rules)]


def _merged(old, new):
    if isinstance(old, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    if isinstance(old, list):
        spread_keys = {item["topologyKey"] for item in old if "maxSkew" in item}
        return [*old, *(item for item in new if item.get("topologyKey") not in spread_keys)]
    return new
