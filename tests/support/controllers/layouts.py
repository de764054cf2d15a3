"""Puts pods on chosen nodes of a simulated cluster, with disruption held off until the layout is complete."""

from nodesmith.api import keys
from nodesmith.api.kinds import NODE, NODE_CLAIM, NODE_POOL
from nodesmith.sim.checkers.suite import CheckerSuite
from tests.support import manifests as m
from tests.support.controllers.world import World, claim

FROZEN = [{"nodes": "0"}]


def frozen_pool(name="default", *requirements, **options):
    return m.pool(name, *requirements, budgets=FROZEN, **options)


class Layout(World):
    """A World whose promises are checked."""

    def __init__(self, *manifests, **options):
        has_pool = any(manifest["kind"] == "NodePool" for manifest in manifests)
        super().__init__(*manifests, *([] if has_pool else [frozen_pool()]), **options)
        self.checkers = CheckerSuite(self.cluster)
        self._claims_before = self._evictions_before = 0

    async def add_nodes(self, *types, pool="default", zone="za", market=keys.ON_DEMAND):
        """Returns the nodes' names."""
        await self.run(seconds=1)
        owner = self.cluster.get(NODE_POOL, pool)
        template = self.cluster.server.body(NODE_POOL, pool)["spec"]["template"]
        hashes = {key: owner.metadata.annotations[key] for key in (keys.POOL_HASH, keys.POOL_HASH_VERSION)}
        inherited = {key: value for key, value in template["spec"].items() if key != "requirements"}
        names = [f"{pool}-{len(self.claims_ever) + number}" for number in range(len(types))]
        for name, type_ in zip(names, types, strict=True):
            labels = template.get("metadata", {}).get("labels")
            made = claim(name, type_, pool=pool, zone=zone, labels=labels, annotations=hashes, **inherited)
            made["spec"]["requirements"].append(m.among(keys.CAPACITY_TYPE, market))
            self.apply(made)
        await self.until(lambda: all(self.cluster.get(NODE_CLAIM, name).status.is_true("Ready") for name in names))
        return [self.cluster.get(NODE_CLAIM, name).status.node_name for name in names]

    async def place(self, node, *workloads):
        """Applies or scales up the workloads while only this node takes pods."""
        others = [other.name for other in self.nodes if other.name != node]
        self._cordon(others, True)
        self.apply(*workloads)
        await self.run(seconds=0.5)
        assert not self.pending()
        self._cordon(others, False)

    async def thaw(self, *budgets):
        """Starts the record afresh, and gives every pool these budgets or else 100%."""
        await self.run(seconds=10)
        self._claims_before, self._evictions_before = len(self.claims_ever), len(self.evicted)
        for pool in self.cluster.all(NODE_POOL):
            self.edit_pool(pool.name, {"disruption": {"budgets": list(budgets) or [{"nodes": "100%"}]}})

    async def restart(self, *, down_seconds=0):
        await super().restart(down_seconds=down_seconds)
        self.checkers.resume_deadlines(restarted=True)

    def edit_pool(self, name, spec):
        self.patch(NODE_POOL, name, {"spec": spec})

    def drift(self, pool="default"):
        self.edit_pool(pool, {"template": {"metadata": {"annotations": {"edited": str(self.seconds)}}}})

    async def settles(self, *, minutes=30):
        await self.run(minutes=minutes)
        await self.stays_quiet()
        assert not self.pending()
        assert not self.marked
        self.checkers.finish()
        assert self.checkers.violations == []

    @property
    def launches(self):
        return len(self.claims_ever) - self._claims_before

    @property
    def evictions(self):
        """Of workloads' pods, since the thaw."""
        return [pod for _, pod in self.evicted[self._evictions_before :] if not pod.is_daemon]

    @property
    def rollbacks(self):
        return [line for line in self.logs if line["event"] == "rolling back move"]

    @property
    def marked(self):
        """The nodes that carry a move's taint or a fence."""
        return [n.name for n in self.nodes if any(t.key in (keys.DISRUPTED, keys.FENCE) for t in n.spec.taints)]

    def staying(self):
        """The codes of the reasons that hold nodes now."""
        families = (f for f in self.context.metrics.registry.collect() if f.name == "nodesmith_nodes_staying")
        return {sample.labels["code"] for family in families for sample in family.samples}

    def waits_until(self, node):
        """When a move of the node will pay, by the latest plan."""
        (wait,) = (why for why in self.operator.disruption.reasons.latest[node] if why.code == "NotYetWorthMoving")
        return wait.until

    def _cordon(self, names, on):
        for name in names:
            self.patch(NODE, name, {"spec": {"unschedulable": on}})
