"""Karpenter's gated features and flags, added to a seed's cluster from a random stream of their own."""

import asyncio
from collections import Counter
from dataclasses import replace

from nodesmith.api import keys, kinds
from nodesmith.cluster.catalogue import Offering
from nodesmith.planning.policy import Policy
from nodesmith.sim.observer import CONTROLLER, USER, SimObserver
from tests.support import manifests as m
from tests.support.faults.layout import CATALOGUE, FOREIGN, SIZES, is_full

FEATURES = ("static", "overlays", "buffers", "repair", "reservations", "preferences", "min-values", "dra")
STATIC = "fixed"
CARD = "example.com/card"
HEALTH = "NodeRegistrationHealthy"
_PRICINGS = (
    *({"price": price} for price in ("0", "0.05", "0.15", "0.9")),
    *({"priceAdjustment": change} for change in ("-50%", "-90%", "+40%", "+300%", "-0.03", "+0.2")),
)


class RandomFeatures(SimObserver):
    """Each seed draws some of them. The gates of the others are on or off by chance."""

    def __init__(self, random, wanted):
        """`wanted` are the features to draw from."""
        self.random = random
        drawn = [name for name in FEATURES if random.random() < 0.45]
        self.chosen = [name for name in drawn if name in wanted] or ([random.choice(wanted)] if wanted else [])
        gates = {"static_capacity": "static", "node_overlay": "overlays", "capacity_buffer": "buffers"}
        self.policy, self.catalogue = Policy(), CATALOGUE
        if wanted:
            self.policy = Policy(
                **{gate: name in self.chosen or self._chance(0.5) for gate, name in gates.items()},
                node_repair="repair" in self.chosen,
                respect_preferences=not ("preferences" in self.chosen and self._chance(0.5)),
                strict_min_values=not ("min-values" in self.chosen and self._chance(0.5)),
                ignore_dra_requests=not ("dra" in self.chosen and self._chance(0.5)),
            )
        if "reservations" in self.chosen:
            self.catalogue = tuple(map(self._with_reservations, CATALOGUE))
        self._verdicts, self._registered, self._lost = [], Counter(), Counter()

    def add_to(self, cluster, layout, trace):
        """Call it before the layout is applied."""
        self.cluster, self.layout, self.trace = cluster, layout, trace
        cluster.observe(self)
        for name in self.chosen:
            trace.count(f"feature: {name}")
            if add := getattr(self, f"_add_{name.replace('-', '_')}", None):
                layout.others += add()
        trace.say(self.policy)

    def act(self):
        """One thing that a user, or a node, might do with the chosen features."""
        actions = {
            "static": [self.scale_static, self.scale_static, self.drift_static, self.limit_static],
            "overlays": [self.set_overlay, self.set_overlay, self.delete_overlay],
            "buffers": [self.set_buffer, self.resize_buffer, self.resize_buffer, self.delete_buffer],
            "repair": [self.sicken, self.sicken, self.sicken_many],
        }
        if open_ := [action for name in self.chosen for action in actions.get(name, ())]:
            action = self.random.choice(open_)
            if what := action():
                self.trace.count(f"user: {action.__name__}", what)

    def scale_static(self):
        return self._edit_static({"replicas": self.random.randint(0, 4)})

    def drift_static(self):
        return self._edit_static({"template": {"metadata": {"labels": {"revision": str(self.random.randrange(99))}}}})

    def limit_static(self):
        replicas = self.cluster.get(kinds.NODE_POOL, STATIC).spec.replicas
        return self._edit_static({"limits": {"nodes": max(0, replicas + self.random.choice([-1, 0, 1, 1, 5]))}})

    def set_overlay(self):
        return self._apply(self._overlay())

    def delete_overlay(self):
        return self._delete(kinds.NODE_OVERLAY)

    def set_buffer(self):
        return self._apply(*self._buffer())

    def resize_buffer(self):
        if buffer := self._any(kinds.CAPACITY_BUFFER):
            self.cluster.scale(buffer.key, replicas := self.random.randint(0, 5), kinds.CAPACITY_BUFFER)
        return buffer and f"{buffer.key} to {replicas}"

    def delete_buffer(self):
        return self._delete(self.random.choice([kinds.CAPACITY_BUFFER, kinds.CAPACITY_BUFFER, kinds.POD_TEMPLATE]))

    def sicken(self, count=1):
        """An illness ends within the hour, since nothing else would end one that holds up all repairs."""
        nodes = self.cluster.nodes
        well = [
            n.name
            for n in self.cluster.all(kinds.NODE)
            if n.name != FOREIGN and nodes.can_set_unhealthy(n.name, "Ready")
        ]
        cases = {
            name: (self.random.choice(["False", "Unknown"]), self.random.choice([60, 400, 595, 605, 900, 1500, 1500]))
            for name in self.random.sample(well, min(count, len(well)))
        }
        for name, (status, seconds) in cases.items():
            nodes.set_unhealthy(name, "Ready", status, seconds)
        return cases

    def sicken_many(self):
        return self.sicken(3)

    def changed(self, change):
        """Holds each change of a pool's health against what became of its claims."""
        old, new = change.old, change.new
        if change.kind is kinds.NODE_CLAIM and old and not old.status.is_true("Registered"):
            self._registered[old.pool_name] += bool(new and new.status.is_true("Registered"))
            self._lost[old.pool_name] += new is None
        elif change.kind is kinds.NODE_POOL and old and new and change.author == CONTROLLER:
            before, after = (c and c.status for c in (pool.status.condition(HEALTH) for pool in (old, new)))
            if before != after and after != "Unknown":
                self.trace.count(f"pool's health {after}", new.name)
                self._verdicts.append((new.name, after))

    async def leftovers(self, simulation):
        """Once the cluster is quiet. It ends the controller, and then tries each buffer's room with real pods."""
        problems = [*self._unfounded_health(), *self._static_off_its_size()]
        simulation.kill()
        for buffer in self.cluster.all(kinds.CAPACITY_BUFFER):
            if buffer.status.is_true("Provisioning"):
                problems += await self._try_room(buffer)
            elif buffer.status.is_true("ReadyForProvisioning") and buffer.status.replicas and self._could_buy(buffer):
                problems.append(f"buffer {buffer.name} lacks room: {buffer.status.condition('Provisioning').message}")
        return problems

    def _unfounded_health(self):
        for pool, status in self._verdicts:
            if self._lost[pool] < 2 if status == "False" else not self._registered[pool]:
                yield f"the {HEALTH} of {pool} was {status} for no cause"
        for pool in self.cluster.all(kinds.NODE_POOL):
            if (
                health := pool.status.condition(HEALTH)
            ) is None or health.observed_generation != pool.metadata.generation:
                yield f"the {HEALTH} of {pool.name} is out of date"

    def _static_off_its_size(self):
        if (pool := self.cluster.get(kinds.NODE_POOL, STATIC)) is None:
            return
        claims = [claim for claim in self.cluster.all(kinds.NODE_CLAIM) if claim.pool_name == STATIC]
        nodes = [self.cluster.get(kinds.NODE, claim.status.node_name) for claim in claims if not claim.deleting]
        at_limit = len(claims) >= int(pool.spec.limits.get("nodes", 999))
        protected = all(node and keys.DO_NOT_DISRUPT in node.metadata.annotations for node in nodes)
        if len(nodes) != pool.spec.replicas and not (protected if len(nodes) > pool.spec.replicas else at_limit):
            yield f"pool {STATIC} has {len(nodes)} nodes for {pool.spec.replicas} replicas"

    async def _try_room(self, buffer):
        cluster, ref = self.cluster, buffer.spec.scalable_ref
        if ref:
            template = cluster.server.body(kinds.SCALABLE[ref.kind], f"default/{ref.name}")["spec"]["template"]
        else:
            template = cluster.server.body(kinds.POD_TEMPLATE, buffer.key)["template"]
        spec = template["spec"] | {"priorityClassName": "humble", "terminationGracePeriodSeconds": 0}
        names = [f"probe-{n}" for n in range(buffer.status.replicas)]
        cluster.apply(_HUMBLE)
        for name in names:
            cluster.apply(
                {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": name}, "spec": spec}
            )
        await asyncio.sleep(30)
        unbound = sum(not cluster.get(kinds.POD, f"default/{name}").spec.node_name for name in names)
        for name in names:
            cluster.delete(kinds.POD, name)
        await asyncio.sleep(5)
        self.trace.count("buffer's room tried", buffer.name)
        return [f"{unbound} of the {len(names)} pods of buffer {buffer.name} found no room"] if unbound else []

    def _could_buy(self, buffer):
        return (
            buffer.spec.pod_template_ref is not None
            and not self.may_block_launches()
            and not is_full(self.cluster, "default")
        )

    def may_block_launches(self):
        """Whether minValues and a limit together may leave the pool `default` nothing to launch."""
        pool = self.cluster.get(kinds.NODE_POOL, "default")
        asks = any(r.min_values for r in pool.spec.template.spec.requirements)
        return asks and self.policy.strict_min_values and bool(pool.spec.limits)

    def _add_static(self):
        random, replicas = self.random, self.random.randint(1, 3)
        types = m.among(keys.INSTANCE_TYPE, *random.choice([["s2"], ["s4"], ["s2", "s4", "s8"]]))
        limit = {"limits": {"nodes": replicas + random.choice([0, 1, 1, 3])}} if self._chance(0.6) else {}
        template = {"terminationGracePeriod": "6m"} if self._chance(0.25) else {}
        template |= {"expireAfter": "15m"} if not self.layout.steady and self._chance(0.15) else {}
        budgets = [{"nodes": random.choice(["1", "1", "50%", "100%"])}]
        return [m.pool(STATIC, types, replicas=replicas, budgets=budgets, template=template, **limit)]

    def _add_overlays(self):
        manifests = [self._overlay() for _ in range(self.random.randint(1, 3))]
        if self._chance(0.3):
            where = m.among(keys.INSTANCE_TYPE, "s4", "s8"), m.among(keys.ZONE, *m.ZONES[: self.random.randint(1, 3)])
            manifests.append(m.overlay("cards", *where, capacity={CARD: "2"}))
            manifests.append(app := self.layout.plain_app(self.random.randint(1, 3), "500m", requests={CARD: "1"}))
            self._may_wait(app, lambda cluster, pod: not cluster.get(kinds.NODE_OVERLAY, "cards"))
        return manifests

    def _add_buffers(self):
        return [manifest for _ in range(self.random.randint(1, 2)) for manifest in self._buffer()]

    def _add_reservations(self):
        markets = self.layout.pools["default"]["spec"]["template"]["spec"]["requirements"][0]["values"]
        markets += [keys.RESERVED] if self._chance(0.7) else []
        only = m.pool("reserved", m.among(keys.CAPACITY_TYPE, keys.RESERVED), weight=80)
        return [only] if keys.RESERVED not in markets or self._chance(0.3) else []

    def _add_preferences(self):
        def likes(key, *values):
            term = {"weight": 50, "preference": {"matchExpressions": [m.among(key, *values)]}}
            return {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}

        def app():
            name = f"app{len(self.layout.apps)}"
            term = {"weight": 50, "podAffinityTerm": {"labelSelector": m.selects(name), "topologyKey": keys.HOSTNAME}}
            rules = [
                {"affinity": likes(keys.ZONE, self.random.choice([*m.ZONES, "nowhere"]))},
                {"affinity": likes(keys.INSTANCE_TYPE, "s8")},
                {"affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}},
                {"topologySpreadConstraints": [m.spread(name, keys.ZONE, whenUnsatisfiable="ScheduleAnyway")]},
            ]
            return self.layout.plain_app(
                self.random.randint(1, 4), self.random.choice(SIZES), **self.random.choice(rules)
            )

        return [app() for _ in range(self.random.randint(1, 2))]

    def _add_min_values(self):
        """Three types hold any one pod. Only a best effort may be asked for more than that."""
        least = self.random.choice([2, 3] if self.policy.strict_min_values else [2, 4])
        requirements = self.layout.pools["default"]["spec"]["template"]["spec"]["requirements"]
        requirements.append(m.among(keys.INSTANCE_TYPE, *m.PRICES, minValues=2 if "overlays" in self.chosen else least))
        return []

    def _add_dra(self):
        claims = [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]
        app = self.layout.plain_app(self.random.randint(1, 3), self.random.choice(SIZES[:4]), resourceClaims=claims)
        self._may_wait(app, lambda cluster, pod: self.policy.ignore_dra_requests)
        return [app]

    def _may_wait(self, manifest, grounds):
        self.layout.apps[manifest["metadata"]["name"]].may_wait = grounds

    def _with_reservations(self, type_):
        if type_.name not in ("s2", "s4") and self._chance(0.7):
            return type_
        offering = Offering(
            self.random.choice(m.ZONES), keys.RESERVED, 1e-4, reservation_size=self.random.randint(1, 2)
        )
        return replace(type_, offerings=(*type_.offerings, offering))

    def _overlay(self):
        """Few names and weights, so that one is often edited, and two often conflict."""
        random = self.random
        scopes = [
            m.among(keys.INSTANCE_TYPE, *random.sample(list(m.PRICES), random.randint(1, 2))),
            m.among(keys.ZONE, random.choice(m.ZONES)),
            m.among(keys.CAPACITY_TYPE, random.choice([keys.SPOT, keys.ON_DEMAND])),
            m.among(keys.NODE_POOL, "default"),
        ]
        requirements = [scope for scope, odds in zip(scopes, (0.8, 0.25, 0.2, 0.15), strict=True) if self._chance(odds)]
        return m.overlay(
            random.choice("abc"), *requirements, weight=random.choice([1, 1, 2]), **random.choice(_PRICINGS)
        )

    def _buffer(self):
        random, name = self.random, f"spare{self.random.randrange(2)}"
        size = random.choice([{"replicas": random.randint(1, 4)}] * 3 + [{"replicas": 4, "limits": {"cpu": "3"}}])
        apps = [app for app in self.layout.apps.values() if app.kind in ("Deployment", "StatefulSet")]
        if apps and self._chance(0.5):
            app = random.choice(apps)
            buffer = m.buffer(
                name, deployment=app.name, **random.choice([size, {"percentage": random.choice([30, 100])}])
            )
            buffer["spec"]["scalableRef"]["kind"] = app.kind
            return [buffer]
        rules = [
            *[{}] * 3,
            {"topologySpreadConstraints": [m.spread(name, keys.ZONE)]},
            {"topologySpreadConstraints": [m.spread(name, keys.HOSTNAME)]},
            {"affinity": m.apart_from(name)},
            {"affinity": m.apart_from(random.choice(list(self.layout.apps)))},
            {"nodeSelector": {keys.ZONE: random.choice(m.ZONES)}},
        ]
        return [m.stored_template(name, random.choice(SIZES), **random.choice(rules)), m.buffer(name, **size)]

    def _edit_static(self, spec):
        self.cluster.server.patch(kinds.NODE_POOL, STATIC, {"spec": spec}, USER)
        return spec

    def _apply(self, *manifests):
        self.cluster.apply(*manifests)
        self.trace.show(manifests)
        return manifests[0]["metadata"]["name"]

    def _delete(self, kind):
        if obj := self._any(kind):
            self.cluster.delete(kind, obj.key)
        return obj and f"{kind.name} {obj.key}"

    def _any(self, kind):
        return self.random.choice(found) if (found := self.cluster.all(kind)) else None

    def _chance(self, probability):
        return self.random.random() < probability


_HUMBLE = {
    "apiVersion": "scheduling.k8s.io/v1",
    "kind": "PriorityClass",
    "metadata": {"name": "humble"},
    "value": -1000,
}
