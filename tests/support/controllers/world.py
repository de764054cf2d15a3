"""The operator in a simulated cluster, for tests in virtual time.

    @virtual
    async def test_a_pod_gets_a_node():
        world = World(deployment("web", 1, "500m"))
        await world.run(minutes=5)
        assert len(world.running("web")) == 1

By default it is the small world of tests/support/manifests.py: types s2 to s16 in three zones, one class and one pool
that allows everything, nodes that are Ready 30 s after launch, and pods that are Ready 5 s after binding.
`world.cluster` and `world.cloud` have the simulator's other knobs. A crash in any controller fails the test.
"""

import asyncio
import functools
import traceback
from random import Random

import structlog

from nodesmith.api import keys
from nodesmith.api.kinds import EVENT, NODE, NODE_CLAIM, POD
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.operator import Operator
from nodesmith.inputs.objects import DEFAULT_START
from nodesmith.sim.apiserver.client import SimNetwork
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.loop import VirtualClock, run_virtual
from nodesmith.sim.observer import USER, SimObserver
from tests.support import manifests as m


def virtual(test):
    """Runs an async test in virtual time."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        run_virtual(test(*args, **kwargs))

    return run


def claim(name, instance_type="s2", *, pool=None, zone=None, labels=None, annotations=None, **spec):
    """A hand-made NodeClaim. Other keywords go into its spec."""
    requirements = [m.among(keys.INSTANCE_TYPE, instance_type), *([m.among(keys.ZONE, zone)] if zone else [])]
    labels = (labels or {}) | ({keys.NODE_POOL: pool} if pool else {})
    return {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": {"name": name, "labels": labels, "annotations": annotations or {}},
        "spec": {"nodeClassRef": m.CLASS_REF, "expireAfter": "Never", "requirements": requirements}
        | {field: value for field, value in spec.items() if value is not None},
    }


def idle_pool(**options):
    """A pool for hand-made claims: it buys nothing and removes nothing."""
    return m.pool(limits={"cpu": "0"}, budgets=[{"nodes": "0"}], **options)


class WatchedNetwork(SimNetwork):
    """Between the operator and the API server. A hook is given each request, and may raise ApiError."""

    def __init__(self):
        super().__init__()
        self.requests = []
        self.before, self.after = [], []
        self.lags = {}
        """Seconds that a kind's watch runs behind."""

    @property
    def writes(self):
        """Other than of events."""
        return [request for request in self.requests if request.writes and request.kind is not EVENT]

    async def send(self, request, perform):
        await asyncio.sleep(self.latency)
        await self._call(self.before, request)
        self.requests.append(request)
        reply = perform()
        await self._call(self.after, request)
        return reply

    def lag(self, kind):
        return self.lags.get(kind, self.watch_lag)

    async def _call(self, hooks, request):
        for hook in hooks:
            hook(request)
        if hooks:
            await asyncio.sleep(0.001)  # a kill that a hook has ordered takes effect here


class _Recorder(SimObserver):
    def __init__(self, world):
        self._world = world

    def changed(self, change):
        self._world.changes.append((self._world.seconds, change))

    def evicted(self, pod, cause, author, preemptor):
        self._world.evicted.append((self._world.seconds, pod))


class World:
    def __init__(self, *manifests, pool="default", types=None, seed=0, start=DEFAULT_START, settings=None, **cluster):
        """Make it inside a `@virtual` test. Further keywords, such as `boot` and `timings`, go to SimCluster.

        The default pool is left out if the manifests have a pool, or with `pool=None`.
        """
        self.clock, self.network = VirtualClock(start), WatchedNetwork()
        self.cluster = SimCluster(self.clock, Random(seed), types or m.small_catalogue(), **cluster)
        self.cloud = self.cluster.provider
        self.changes, self.evicted = [], []
        """Every committed Change and every pod evicted or preempted, each as `(second, it)`."""
        self.logs = []
        self._random, self._settings, self._crashes = Random(seed + 1), settings or Settings(), []
        self.cluster.observe(_Recorder(self))
        has_pool = any(manifest["kind"] == "NodePool" for manifest in manifests)
        self.apply(m.node_class(), *([m.pool(pool)] if pool and not has_pool else []), *manifests)
        self._cluster_task = self._spawn(self.cluster.run())
        self.start()

    # Acting, as the user

    def apply(self, *manifests):
        self.cluster.apply(*manifests)

    def patch(self, kind, key, patch, *, status=False):
        self.cluster.server.patch(kind, key, patch, USER, status=status)

    def delete(self, kind, key):
        self.cluster.delete(kind, key)

    def scale(self, deployment, replicas):
        self.cluster.scale(deployment, replicas)

    # Time

    @property
    def seconds(self):
        return asyncio.get_running_loop().time()

    async def run(self, *, minutes=0, seconds=0):
        await asyncio.sleep(60 * minutes + seconds)
        assert not self._crashes, self._crashes[0]

    async def until(self, holds, *, seconds=1800):
        deadline = self.seconds + seconds
        while not holds():
            assert self.seconds < deadline, f"still waiting after {seconds} s; the last log lines: {self.logs[-5:]}"
            await self.run(seconds=0.25)

    async def stays_quiet(self, *, minutes=30):
        """Fails on any new claim, deletion of one, or eviction in that time."""

        def activity():
            return self.claims_ever, [made.name for made in self.claims if not made.deleting], len(self.evicted)

        before = activity()
        await self.run(minutes=minutes)
        assert activity() == before

    # The operator

    def start(self):
        """Starts an operator with no memory of any before it."""

        async def inline(planner):
            return planner()

        operator = Operator(
            api=self.cluster.client(network=self.network),
            provider=self.cloud,
            clock=self.clock,
            random=self._random,
            settings=self._settings,
            log=structlog.wrap_logger(structlog.ReturnLogger(), [self._log], structlog.make_filtering_bound_logger(0)),
            metrics=Metrics(),
            offload=inline,
        )
        self.operator, self.context, self._operator_task = operator, operator.context, self._spawn(operator.run())

    async def kill(self):
        self._operator_task.cancel()
        await asyncio.wait([self._operator_task])

    async def restart(self, *, down_seconds=0):
        await self.kill()
        await self.run(seconds=down_seconds)
        self.start()

    def restart_soon(self, *, down_seconds=1):
        """For a network hook: the operator dies before its request goes any further."""
        self._operator_task.cancel()
        asyncio.get_running_loop().call_later(down_seconds, self.start)

    # Looking, at the API server rather than at what the operator believes

    @property
    def claims(self):
        return _by_key(self.cluster.all(NODE_CLAIM))

    @property
    def nodes(self):
        return _by_key(self.cluster.all(NODE))

    @property
    def claims_ever(self):
        return [change.new.name for _, change in self.changes if change.kind is NODE_CLAIM and change.old is None]

    @property
    def launched(self):
        """Every Machine there has been, oldest first."""
        return list(self.cloud.machines.values())

    @property
    def instances(self):
        """The Machines that are not gone."""
        return [machine for machine in self.launched if machine.gone_at is None]

    @property
    def fleet(self):
        """Their instance types, sorted."""
        return sorted(machine.offering.instance_type for machine in self.instances)

    def pods(self, app=None):
        return _by_key(pod for pod in self.cluster.all(POD) if app in (None, pod.metadata.labels.get("app")))

    def running(self, app=None):
        return [pod for pod in self.pods(app) if pod.status.phase == "Running" and not pod.deleting]

    def pending(self, app=None):
        return [pod for pod in self.pods(app) if not pod.spec.node_name]

    def versions(self, kind):
        """Every version of every object of the kind, as `(second, object)`."""
        return [(second, change.new) for second, change in self.changes if change.kind is kind and change.new]

    def events(self, reason):
        """The messages of the events with this reason, oldest first."""
        server = self.cluster.server
        bodies = (server.body(EVENT, key) for key in server.all(EVENT))
        return [body["message"] for body in bodies if body["reason"] == reason]

    def metric(self, name, **labels):
        """The sum of the running operator's samples that have these labels."""
        samples = (sample for family in self.context.metrics.snapshot().collect() for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def _spawn(self, coroutine):
        def note_crash(task):
            if not task.cancelled():
                self._crashes.append("".join(traceback.format_exception(task.exception())))

        task = asyncio.create_task(coroutine)
        task.add_done_callback(note_crash)
        return task

    def _log(self, _, level, line):
        if line.get("exc_info"):
            self._crashes.append(traceback.format_exc())
        self.logs.append({"second": round(self.seconds, 3), "level": level, **line})
        raise structlog.DropEvent


def _by_key(objects):
    return sorted(objects, key=lambda obj: obj.key)
