"""One seed's run: changes and faults with the checkers on, then recovery, after which the cluster must go quiet."""

import asyncio
import traceback
from collections import Counter
from dataclasses import dataclass, field
from random import Random

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import workload_of
from nodesmith.controllers.runtime.context import Settings
from nodesmith.sim.checkers.suite import CheckerSuite
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.cluster.context import Timings
from nodesmith.sim.loop import VirtualClock, run_virtual
from nodesmith.sim.observer import USER
from nodesmith.sim.simulation import Simulation
from tests.support.faults.features import FEATURES, RandomFeatures
from tests.support.faults.hardware import as_on_ec2
from tests.support.faults.history_audit import HistoryAuditor
from tests.support.faults.incidents import ScriptedIncidents
from tests.support.faults.injector import FaultInjector
from tests.support.faults.layout import FOREIGN, RandomClusterLayout, is_full
from tests.support.faults.single_replicas import SingleReplicas
from tests.support.faults.trace import RunTrace
from tests.support.faults.users import RandomUserActions
from tests.support.sim.checked import gates_of

SCHEDULERS = ("default", "most-allocated", "adversary", "heedless")
QUIET_SECONDS = 30 * 60  # longer than any wait that the checkers allow here, so none goes unjudged
NOT_READY_SECONDS = 3600  # the one longer wait
QUIET_WITHIN_SECONDS = 4 * 3600
WAITS_SEEN_SECONDS = 3600  # a steady run lasts until the moves that were said to pay within this time are overdue


@dataclass(frozen=True)
class Trial:
    """A seed, and how to run it."""

    seed: int
    scheduler: str | None = None
    """None lets the seed choose."""
    faults: bool = True
    steady: bool = False
    features: tuple[str, ...] = ()
    """Those that the seed may draw."""

    def __str__(self):
        flags = [f"--scheduler {self.scheduler}"] if self.scheduler else []
        flags += ["--steady"] if self.steady else [] if self.faults else ["--no-faults"]
        if self.features:
            flags += ["--features", *(() if self.features == FEATURES else self.features)]
        return " ".join(["python benchmarks/fault_seeds.py --replay", str(self.seed), *flags])


@dataclass
class TrialResult:
    """The problems that a seed's run found, and the counts of what it exercised."""

    trial: Trial
    problems: list[str] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)

    def __str__(self):
        lines = [f"seed {self.trial.seed}: {problem}" for problem in self.problems[:3]]
        return "\n".join([*lines, f"  replay: {self.trial}"])


def run_trial(trial, write=None):
    """`write` gets the trace, line by line."""
    outcome = TrialResult(trial)
    try:
        run_virtual(_Run(outcome, write).play())
    except Exception:
        outcome.problems.append(f"the run crashed:\n{traceback.format_exc()}")
    return outcome


class _Run:
    def __init__(self, outcome, write):
        self.outcome, self.trial = outcome, outcome.trial
        self.random = random = self._random("pace")
        timings = Timings(termination=random.choice([0, 0, 20, 90]), volume_detach=random.choice([5, 40]))
        scheduler = random.choice(SCHEDULERS)
        self.features = features = RandomFeatures(self._random("features"), self.trial.features)
        if scheduler == "heedless" and "buffers" in features.chosen:  # only fences guard a buffer's room
            scheduler = "adversary"
        options = {"scheduler": self.trial.scheduler or scheduler, "timings": timings}
        self.layout = RandomClusterLayout(self._random("layout"), self._random("prices"), steady=self.trial.steady)
        catalogue = as_on_ec2(self.layout.with_attach_limits(features.catalogue), self._random("hardware"))
        self.cluster = cluster = SimCluster(VirtualClock(), self._random("cluster"), catalogue, **options)
        self.checkers, self.trace = CheckerSuite(cluster, gates_of(features.policy)), RunTrace(cluster, write)
        features.add_to(cluster, self.layout, self.trace)
        self.singles = SingleReplicas(cluster, self.layout, self._random("single replicas"), self.trace)
        self.users = RandomUserActions(cluster, self.layout, self._random("users"), self.trace)
        self.injector = FaultInjector(cluster, self._random("mishaps"), self.trace)
        self.incidents = ScriptedIncidents(cluster, self.layout, self._random("drills"), self.trace, self.users)
        outcome.counts = self.trace.counts
        self.trace.say(options)

    def _random(self, purpose):
        return Random(f"{purpose} {self.trial.seed}")

    async def play(self):
        self.trace.show(self.layout.manifests)
        self.cluster.apply(*self.layout.manifests)
        foreign, auditor = self._foreign_objects(), HistoryAuditor(self.cluster, self.trace)
        settings = Settings(policy=self.features.policy)
        async with Simulation(self.cluster, self.trial.seed, settings=settings, network=self.injector) as simulation:
            simulation.on_log = auditor.read
            await (self._fragment() if self.trial.steady else self._change_and_fail(simulation))
            self.trace.say("from here on nothing changes and nothing fails")
            cost = self.cluster.provider.hourly_cost
            if any(self.cluster.get(kinds.NODE, name) for name in self.users.unhealthy_for_good):
                await asyncio.sleep(NOT_READY_SECONDS)
            quiet = await self._await_quiet()
            violations = list(self.checkers.finish())
            counts = {"rebuys": self.checkers.record.rebuys, "rollbacks": self.checkers.record.rollbacks}
            leftovers = [f"not quiet after {QUIET_WITHIN_SECONDS // 3600} h"]
            if quiet and not violations:
                leftovers = [*self._leftovers(), *await self.features.leftovers(simulation)]
        problems = [f"{v.time:%H:%M:%S} {v.promise}: {v.message}" for v in violations]
        problems += dict.fromkeys(f"{e['event']}:\n{e['exception']}" for e in simulation.errors if "exception" in e)
        problems += [] if violations else leftovers
        problems += [] if self._foreign_objects() == foreign else ["a node or claim that is not ours has gone"]
        self.outcome.problems += problems + auditor.gaps()
        self.trace.counts.update(counts)
        self.trace.counts.update(self.layout.drawn)
        if self.trial.steady:
            self.trace.counts.update({"$/h fragmented": cost, "$/h settled": self.cluster.provider.hourly_cost})

    async def _change_and_fail(self, simulation):
        random, loop, woken = self.random, asyncio.get_running_loop(), asyncio.Event()
        if self.trial.faults:
            self.checkers.suspend_deadlines()
            self.injector.begin(simulation)
        self.singles.begin(simulation, self.checkers)
        self.trace.on_move = lambda: woken.set() if random.random() < 0.4 else None
        for _ in range(random.randint(3, 10)):
            woken.clear()
            timer = loop.call_later(random.expovariate(1 / 120), woken.set)
            await woken.wait()
            if timer.when() > loop.time() + 1e-3:
                timer.cancel()
                await asyncio.sleep(random.choice([0.02, 0.3, 2, 10, 35]))
                self.trace.count("user acts just after a move began")
            self.users.act()
            self.features.act()
            if self.trial.faults and random.random() < 0.6:
                self.injector.change_lasting_fault()
        await asyncio.sleep(random.uniform(1, 120))
        await self.incidents.maybe_one()
        if self.trial.features and self._random("health").random() < 0.12:
            await self.incidents.no_node_joins()
        await self.singles.maybe_roll(healed=False)
        self.users.end_expiry()
        self.users.fix_what_is_left()
        if self.trial.faults:
            self.injector.heal()
            self.checkers.resume_deadlines()
            await self.singles.maybe_roll(healed=True)
        self.singles.end()

    async def _fragment(self):
        """Grows in small steps with disruption off, so that many small nodes are bought, and then shrinks."""
        budgets = {name: pool["spec"]["disruption"]["budgets"] for name, pool in self.layout.pools.items()}
        self._set_budgets({name: [{"nodes": "0"}] for name in budgets})
        for _ in range(self.random.randint(2, 4)):
            await asyncio.sleep(60)
            self.users.resize_all(lambda replicas: replicas + self.random.randint(0, 2))
            self.features.act()
        await asyncio.sleep(60)
        self.users.resize_all(lambda replicas: self.random.randint(1, replicas))
        if self._random("crowd").random() < 0.1:
            await self.incidents.grow_pod_by_pod()
        await asyncio.sleep(180)
        self._set_budgets(budgets)

    def _set_budgets(self, budgets):
        for name, chosen in budgets.items():
            self.cluster.server.patch(kinds.NODE_POOL, name, {"spec": {"disruption": {"budgets": chosen}}}, USER)

    async def _await_quiet(self):
        loop = asyncio.get_running_loop()
        began = loop.time()
        while (left := max(began, self.trace.acted_at, *self._waits_end(began)) + QUIET_SECONDS - loop.time()) > 1:
            if self.checkers.violations or self.trace.acted_at > began + QUIET_WITHIN_SECONDS:
                return False
            await asyncio.sleep(min(left, 300))
        return True

    def _waits_end(self, began):
        """The loop's times at which the announced moves will pay."""
        waits = (event.wait for event in self.checkers.record.events.values() if self.trial.steady)
        now, seconds = self.cluster.clock.now(), asyncio.get_running_loop().time()
        ends = (seconds + (wait.until - now).total_seconds() for wait in waits if wait and wait.until)
        return [end for end in ends if end < began + WAITS_SEEN_SECONDS]

    def _foreign_objects(self):
        found = (self.cluster.get(kind, FOREIGN) for kind in (kinds.NODE, kinds.NODE_CLAIM))
        return [obj and (obj.deleting, obj.metadata.finalizers) for obj in found]

    def _leftovers(self):
        cluster = self.cluster
        claimed = {claim.status.provider_id for claim in cluster.all(kinds.NODE_CLAIM) if claim.name != FOREIGN}
        running = {provider_id for provider_id, machine in cluster.provider.machines.items() if not machine.gone_at}
        # A deleted claim's node is never registered, and a pod that tolerates this may hold up its drain.
        deleted = {claim.status.provider_id for claim in cluster.all(kinds.NODE_CLAIM) if claim.deleting}
        nodes = (node for node in cluster.all(kinds.NODE) if node.name != FOREIGN)
        joined = {node.spec.provider_id for node in nodes if node.registered or node.spec.provider_id in deleted}
        if not claimed == running == joined:
            yield f"claims, instances and nodes disagree on {sorted((claimed ^ running) | (running ^ joined))}"
        yield from (f"the cluster refuses {what}: {why}" for what, why in cluster.refusals.items())
        unbound = {workload_of(pod) for pod in cluster.all(kinds.POD) if not pod.spec.node_name}
        going = {node.name for node in cluster.all(kinds.NODE) if node.deleting}
        for pod in cluster.all(kinds.POD):
            # On a deleted node it waits for its successor's node until a later deadline, which the checkers time.
            waits = pod.spec.node_name in going and workload_of(pod) in unbound
            if keys.DETACHED in pod.metadata.annotations and not (pod.deleting or waits):
                yield f"pod {pod.key} is still detached"
            if pod.spec.node_name in self.users.unhealthy_for_good:
                continue  # the checkers say whether its node may stay
            if pod.deleting:
                yield f"pod {pod.key} is still terminating"
            elif pod.is_workload and pod.status.phase == "Pending" and not self._may_wait(pod):
                yield f"pod {pod.key} could run, and does not"

    def _may_wait(self, pod):
        if node := self.cluster.get(kinds.NODE, pod.spec.node_name):
            others = (other for other in self.cluster.all(kinds.POD) if other.spec.node_name not in ("", node.name))
            if any(set(pod.claim_keys) & set(other.claim_keys) for other in others):
                return True  # only one node can mount its volume
            return not node.ready and (node.deleting or keys.DO_NOT_DISRUPT in node.metadata.annotations)
        app = self.layout.apps[pod.metadata.labels["app"]]
        needs_default = keys.NODE_POOL not in pod.spec.node_selector
        full = is_full(self.cluster, "default") or self.features.may_block_launches()
        return app.may_wait(self.cluster, pod) or (needs_default and full)
