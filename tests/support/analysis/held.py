"""Seeded clusters whose nodes are held in many ways, with a judge of reasons that reads only their description."""

import copy
import itertools
from dataclasses import dataclass, field
from datetime import timedelta
from random import Random

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support.cluster import model

HOUR = timedelta(hours=1)
PLACEMENT = {"NoCheaperOption", "NoPlaceForPod", "NoSafeOrder"}


@dataclass
class Pod:
    name: str
    app: str
    cpu: int
    bare: bool = False
    protection: str = ""


@dataclass
class Node:
    name: str
    pool: str
    type: str
    pods: list
    annotated: bool = False
    drifted: bool = False
    forced: bool = False
    busy: bool = False
    backing_off: bool = False
    ready: bool = True
    minutes_unready: int = 1

    @property
    def free(self):
        return int(self.type[1:]) - sum(pod.cpu for pod in self.pods)


@dataclass
class Pool:
    after: str = "10m"
    only_empty: bool = False
    budget: str = "100%"
    closed_for: tuple = ()
    karpenters: bool = False
    keeps_bare_pods: bool = True


@dataclass
class Description:
    pools: dict
    nodes: dict
    pdbs: dict = field(default_factory=dict)
    """By name, the app that it covers, and `never`, `exhausted` or `open`."""
    spare_room: bool = False
    going: list = field(default_factory=list)
    """The nodes that the plan removes."""

    def build(self):
        return model.build(
            [_pool(name, pool) for name, pool in self.pools.items()],
            [_node(node) for node in self.nodes.values()],
            [_pdb(name, *pdb) for name, pdb in self.pdbs.items()],
            [model.plain_node("spare", "64")] * self.spare_room,
        )

    def lifted(self, name, reasons):
        """As a user would leave it who had followed each reason's fix, or waited for its end."""
        edited = copy.deepcopy(self)
        for why in reasons:
            edited._lift(edited.nodes[name], why.code, why.object.rpartition("/")[2], why.object)
        return edited

    def _lift(self, node, code, name, ref):
        pool, pod = self.pools[node.pool], next((pod for pod in node.pods if pod.name == name), None)
        edits = {
            "DoNotDisrupt": (pod, "protection", "") if ref.startswith("pod/") else (node, "annotated", False),
            "BarePod": (pool, "keeps_bare_pods", False),
            "Backoff": (node, "backing_off", False),
            "NotReady": (node, "minutes_unready", 60),
            "ConsolidationOff": (pool, "after", "0s"),
            "ConsolidateAfter": (node, "busy", False),
            "OnlyWhenEmpty": (pool, "only_empty", False),
            "TakeoverGrace": (pool, "karpenters", False),
        }
        if code in edits:
            setattr(*edits[code])
        elif code in ("PdbNeverAllows", "PdbExhausted"):
            self.pdbs[name] = self.pdbs[name][0], "open"
        elif code == "SeveralPdbs":
            self.pdbs.pop(f"{pod.app}-too", None)
        elif code == "NodeRepairBlocked":
            for other in self.nodes.values():
                other.ready |= other is not node
        elif code == "BudgetZero":
            pool.closed_for = ()
        elif code == "BudgetInUse":
            pool.budget = "9"
        else:
            assert code in PLACEMENT, code
            self.spare_room = True

    def is_true(self, name, why):
        node = self.nodes[name]
        pool, (kind, *_, named) = self.pools[node.pool], why.object.split("/")
        pod = next((pod for pod in node.pods if kind == "pod" and pod.name == named), None)
        covered = kind == "pdb" and any(pod.app == self.pdbs[named][0] for pod in node.pods)
        of_pool, of_node = why.object == f"nodepool/{node.pool}", why.object == f"node/{name}"
        way = ("Drifted" if node.drifted else "Underutilized") if node.pods and node.ready else "Empty"
        ends = {"true": None, "2h": model.NOW + HOUR}
        unready = [other.name for other in self.nodes.values() if other.pool == node.pool and not other.ready]
        going = [other for other in self.going if self.nodes[other].pool == node.pool]
        members = sum(other.pool == node.pool for other in self.nodes.values())
        allowed = members if pool.budget == "100%" else int(pool.budget)
        facts = {
            "DoNotDisrupt": lambda: (
                ends.get(pod.protection, "over") == why.until if pod else of_node and node.annotated
            ),
            "BarePod": lambda: pod.bare and pool.keeps_bare_pods,
            "Backoff": lambda: node.backing_off and named == name and why.until == model.NOW + HOUR,
            "NotReady": lambda: (
                not node.ready and why.until == model.NOW + timedelta(minutes=60 - node.minutes_unready)
            ),
            "NodeRepairBlocked": lambda: not node.ready and len(unready) > 1,
            "PdbNeverAllows": lambda: covered and self.pdbs[named][1] == "never",
            "PdbExhausted": lambda: covered and self.pdbs[named][1] == "exhausted",
            "SeveralPdbs": lambda: sum(app == pod.app for app, _ in self.pdbs.values()) > 1,
            "ConsolidationOff": lambda: of_pool and pool.after == "Never",
            "ConsolidateAfter": lambda: of_pool and node.busy and why.until == model.NOW + timedelta(minutes=9),
            "OnlyWhenEmpty": lambda: of_pool and pool.only_empty and node.pods,
            "TakeoverGrace": lambda: of_pool and pool.karpenters and why.until == model.NOW + HOUR,
            "BudgetZero": lambda: of_pool and way in pool.closed_for and why.until == model.NOW + 2 * HOUR,
            "BudgetInUse": lambda: (of_pool or named in unready) and len({*unready, *going}) >= allowed,
            "NoCheaperOption": lambda: of_node and not self._has_a_cheaper_way(node),
        }
        return bool(facts[why.code]())

    def _has_a_cheaper_way(self, node):
        """Onto the other occupied nodes that are to stay, or wholly onto one cheaper node."""
        sizes = [pod.cpu for pod in node.pods if not pod.bare]
        others = (n for n in self.nodes.values() if n is not node and n.pods and n.ready and not n.drifted)
        holes = [other.free for other in others]
        fits = any(
            all(sum(size for size, at in zip(sizes, places, strict=True) if at == i) <= holes[i] for i in places)
            for places in itertools.product(range(len(holes)), repeat=len(sizes))
        )
        return fits or any(sum(sizes) <= int(type_[1:]) < int(node.type[1:]) for type_ in m.PRICES)


def described(seed):
    random, numbers = Random(seed), itertools.count()

    def rarely(chance=0.15):
        return random.random() < chance

    def pool():
        closed = (
            random.choice([("Empty",), ("Drifted",), ("Underutilized",), ("Empty", "Drifted")]) if rarely(0.3) else ()
        )
        return Pool("Never" if rarely() else "10m", rarely(), "1" if rarely(0.3) else "100%", closed, rarely())

    def pod():
        protection = random.choice(["true", "2h", "30m", "false"]) if rarely(0.2) else ""
        return Pod(f"pod-{next(numbers)}", random.choice("abcdef"), random.randint(1, 2), rarely(0.1), protection)

    def node(name):
        made = Node(name, random.choice(["one", "two"]), random.choice(["s2", "s4", "s4", "s8"]), [])
        for candidate in (pod() for _ in range(random.randint(0, 3))):
            made.pods += [candidate] * (candidate.cpu <= made.free)
        made.annotated, made.drifted, made.busy, made.backing_off = rarely(), rarely(0.25), rarely(), rarely()
        made.forced, made.ready = rarely(0.3), not rarely(0.1)
        return made

    pdbs = {app: (app, random.choice(["never", "exhausted", "open"])) for app in "ab"}
    pdbs |= {"a-too": ("a", "open")} if rarely(0.3) else {}
    return Description(
        {"one": pool(), "two": pool()}, {name: node(name) for name in "vwxyz"[: random.randint(2, 5)]}, pdbs
    )


def _pool(name, pool):
    closed = {"nodes": "0", "reasons": list(pool.closed_for), "schedule": "0 10 * * *", "duration": "4h"}
    budgets = [{"nodes": pool.budget}, *[closed] * bool(pool.closed_for)]
    settings = {"eviction-price": "0"} | ({} if pool.keeps_bare_pods else {"consolidate-bare-pods": "true"})
    manifest = m.pool(name, after=pool.after, budgets=budgets, settings=settings)
    if pool.only_empty:
        manifest["spec"]["disruption"]["consolidationPolicy"] = "WhenEmpty"
    if pool.karpenters:
        manifest["metadata"]["annotations"][keys.POOL_HASH] = "1"
    return manifest


def _pod(pod):
    annotations = {keys.DO_NOT_DISRUPT: pod.protection} if pod.protection else {}
    manifest = m.pod(pod.name, str(pod.cpu), app=pod.app, annotations=annotations)
    return manifest if pod.bare else model.owned(manifest, "ReplicaSet", pod.app)


def _node(node):
    annotations = {keys.DO_NOT_DISRUPT: "true"} if node.annotated else {}
    claim, manifest, *pods = model.ready_node(
        node.name, node.type, pool=node.pool, pods=list(map(_pod, node.pods)), annotations=annotations
    )
    if node.drifted:
        claim["status"]["conditions"] += model.conditions("Drifted")
    if node.forced:
        claim["spec"]["terminationGracePeriod"] = "1m"
    if node.busy:
        claim["status"]["lastPodEventTime"] = model.stamp(-60)
    if node.backing_off:
        record = f'{{"version":1,"failures":1,"until":"{model.stamp(3600)}","cause":"it stalled"}}'
        claim["metadata"]["annotations"][keys.BACKOFF] = record
    if not node.ready:
        since = model.stamp(-60 * node.minutes_unready)
        manifest["status"]["conditions"][0] |= {"status": "False", "lastTransitionTime": since}
        manifest["spec"]["taints"] = [{"key": keys.NOT_READY, "effect": "NoSchedule"}]
    return [claim, manifest, *pods]


def _pdb(name, app, state):
    healthy, wanted = {"never": (3, 3), "exhausted": (2, 2), "open": (3, 2)}[state]
    status = {"expectedPods": 3, "currentHealthy": healthy, "desiredHealthy": wanted}
    manifest = model.with_metadata(m.pdb(app, minAvailable=wanted), name=name)
    return manifest | {"status": status | {"disruptionsAllowed": healthy - wanted}}
