"""Everything that goes wrong around the controller: its own death, the API server, its watches and the cloud."""

import asyncio

from nodesmith.api import kinds
from nodesmith.api.core.taints import NO_SCHEDULE, Taint
from nodesmith.kube.port import ApiError, Expired, Refused
from nodesmith.sim.apiserver.client import SimNetwork
from nodesmith.sim.cluster.cloud import Shortage
from nodesmith.sim.cluster.context import NodeBootSettings, UndeclaredTaint
from nodesmith.sim.observer import CONTROLLER, SYSTEM, SimObserver
from tests.support.manifests import PRICES, ZONES

_BUSY_KINDS = (kinds.POD, kinds.NODE, kinds.NODE_CLAIM, kinds.NODE_POOL, kinds.PDB)
_UNDECLARED = Taint("example.com/undeclared", effect=NO_SCHEDULE)
_BOOTS = {
    "never joins": NodeBootSettings(joins=False),
    "never ready": NodeBootSettings(becomes_ready=False),
    "slow": NodeBootSettings(seconds=200),
    "passing taint": NodeBootSettings(taints=(UndeclaredTaint(_UNDECLARED, lasts=90),)),
    "lasting taint": NodeBootSettings(taints=(UndeclaredTaint(_UNDECLARED),)),
}


class FaultInjector(SimNetwork, SimObserver):
    """A network and observer that injects faults. Each seed turns on only some, so the rare ones show too."""

    def __init__(self, cluster, random, trace):
        super().__init__()
        self.cluster, self.random, self.trace = cluster, random, trace
        self.simulation, self._rates, self._lags, self._outage = None, {}, {}, False
        self._restart = None

    def begin(self, simulation):
        usual = {"kill": 0.03, "error": 0.08, "lost reply": 0.08, "conflict": 0.1, "launch": 0.25, "boot": 0.15}
        self._rates = {fault: rate * self.random.choice([0, 0.3, 1, 2]) for fault, rate in usual.items()}
        self.simulation, cloud = simulation, self.cluster.provider
        launch_faults = ["fails", "hangs", "unreported", "throttled"]
        cloud.launch_fault = lambda claim: self._choose("launch", launch_faults, claim.name)
        cloud.boot_for = lambda machine: _BOOTS.get(self._choose("boot", list(_BOOTS), machine.node_name))
        self.cluster.observe(self)

    def heal(self):
        self._rates, self._lags, self._outage = {}, {}, False
        self.cluster.provider.shortages.clear()
        if self._restart:
            self._restart.cancel()
        self.simulation.start()

    async def send(self, request, perform):
        await asyncio.sleep(self.latency)
        what = f"{request.verb} {request.kind.name} {request.key}"
        if self._outage:
            raise ApiError("the API server is out of reach")
        if self._happens("error", what):
            raise self.random.choice([ApiError("internal error", 500), Refused("slow down", 429), ApiError("timeout")])
        if not request.writes:
            return perform()
        may_die = request.kind is not kinds.EVENT or self.random.random() < 0.2
        if may_die and self._happens("kill", what, "kill before a write"):
            await self._die()
        if request.verb == "patch" and request.kind in _BUSY_KINDS and self._happens("conflict", what):
            self._touch(request)
        reply = perform()
        if may_die and self._happens("kill", what, "kill after a write"):
            await self._die()
        if self._happens("lost reply", what):
            raise ApiError("the reply was lost")
        return reply

    def lag(self, kind):
        return self._lags.get(kind, self.watch_lag)

    def launched(self, machine):
        if self._happens("kill", machine.node_name, "kill during a cloud call"):
            self._kill()

    def terminating(self, machine, author):
        if author == CONTROLLER:
            self.launched(machine)

    def change_lasting_fault(self):
        """Begins or ends one lasting fault."""
        random, kind = self.random, self.random.choice(_BUSY_KINDS)
        match random.choice(["stale watch"] * 3 + ["broken watch"] * 3 + ["outage", "shortage", "calm"]):
            case "stale watch":
                self._lags[kind] = random.choice([1, 5, 15])
                self.trace.count("stale watch", f"{kind.name} by {self._lags[kind]}s")
            case "broken watch":
                error = random.choice([None, ApiError("connection reset"), Expired("too old", 410)])
                self.simulation.client.end_watches(random.choice([kind, None]), error)
                self.trace.count("broken watch", repr(error))
            case "outage":
                self._outage, seconds = True, random.choice([5, 30, 120])
                self.simulation.client.end_watches(error=ApiError("connection refused"))
                asyncio.get_running_loop().call_later(seconds, setattr, self, "_outage", False)
                self.trace.count("outage", f"{seconds}s")
            case "shortage":
                scopes = [{"zone": random.choice(ZONES)}, {"instance_type": random.choice(list(PRICES))}, {}]
                shortage = Shortage(**random.choice([*scopes, {"capacity_type": "spot"}]), named=random.random() < 0.7)
                self.cluster.provider.shortages[:] = [shortage]
                self.trace.count("shortage", shortage)
            case _:
                self._lags.clear()
                self.cluster.provider.shortages.clear()
                self.trace.say("watches and capacity recover")

    def _happens(self, fault, what, title=""):
        happened = self.random.random() < self._rates.get(fault, 0)
        if happened:
            self.trace.count(title or fault, what)
        return happened

    def _choose(self, fault, forms, what):
        form = self.random.choice(forms)
        return form if self._happens(fault, what, f"{fault}: {form}") else None

    def _touch(self, request):
        """Someone else writes first, so a patch that names a version meets a true conflict."""
        if self.cluster.get(request.kind, request.key):
            stamp = {"annotations": {"example.com/touched": str(self.cluster.server.version)}}
            self.cluster.server.patch(request.kind, request.key, {"metadata": stamp}, SYSTEM)

    async def _die(self):
        self._kill()
        await asyncio.Event().wait()  # for the cancellation to arrive

    def _kill(self):
        if self.simulation.operator:
            self.simulation.kill()
            down = self.random.choice([0.5, 2, 15, 15, 100])
            self._restart = asyncio.get_running_loop().call_later(down, self.simulation.start)
            self.trace.say(f"the controller is down for {down}s")
