"""The workload of moving_cluster.py: a seeded day of about 300 pods, as a script of writes to the Kubernetes API."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import count, pairwise
from random import Random
from typing import NamedTuple

import packing
from builders import manifest, pdb, selector, workload

from nodesmith.api import keys, kinds
from nodesmith.api.core.quantity import format_resources
from nodesmith.api.unstructured import merged

MOST_TICKS, SHORTEST_TICK = 288, 30  # the autoscalers act every five minutes of a whole day
TOLERANCE = 0.1  # a HorizontalPodAutoscaler's default
NOISE_KEPT = 0.8  # from one tick to the next
ROLLOUT_CHANCE, JOB_CHANCE = 0.08, 0.1  # in each tick
NODE_BOOT, POD_START = "30s", "10s"
AGENTS = {"network-agent": ("50m", "64Mi"), "log-agent": ("150m", "192Mi")}  # together, the bound's packing.AGENT


class Tier(NamedTuple):
    """A group of services that are alike. Each draws its own size and replicas."""

    name: str
    services: int
    replicas: tuple[int, int]  # the range at the day's peak
    millicores: tuple[int, ...]
    peak_hours: tuple[int, int] = (0, 0)
    night_share: float = 1  # of the peak's load
    noise: float = 0
    spread_over: str = ""  # with a PDB too


TIERS = (
    Tier("web", 12, (10, 36), (200, 250, 500, 500, 1000), (12, 17), 0.35, 0.1, keys.ZONE),
    Tier("worker", 6, (6, 20), (500, 1000, 1500, 2000), (8, 23), 0.2, 0.2),
    Tier("internal", 14, (2, 4), (100, 250, 500, 1000), spread_over=keys.HOSTNAME),
    Tier("single", 10, (1, 1), (50, 100, 250, 500)),
)


class Write(NamedTuple):
    """One step of the script. It creates the object if the body is a whole manifest, and otherwise patches it."""

    second: float
    kind: kinds.Kind
    name: str
    body: dict


class Demand(NamedTuple):
    """Pods of one size that are wanted for a span of the run."""

    start: float
    end: float
    millicores: int
    mib: int
    pods: int


@dataclass(frozen=True)
class Script:
    """A run's writes in order, and the pods that they ask for."""

    seconds: float
    writes: list[Write]
    demand: list[Demand]
    singles: frozenset[str]  # the services with one replica

    def lower_bound(self, types):
        """The least that any fleet could cost over the run, in dollars."""
        changes = defaultdict(list)
        for number, wanted in enumerate(self.demand):
            changes[wanted.start].append((number, (wanted.millicores, wanted.mib, wanted.pods, {})))
            changes[min(wanted.end, self.seconds)].append((number, None))
        current, dollars = {}, 0
        for start, end in pairwise(sorted(changes)):
            current = {number: pods for number, pods in (current | dict(changes[start])).items() if pods}
            dollars += packing.lower_bound(types, current) * (end - start) / 3600
        return dollars


def catalogue():
    """A kwok instance types file of EC2's on-demand amd64 types in categories c, m and r, with their usable sizes."""

    def offering(offered):
        labels = {keys.ZONE: offered.zone, keys.CAPACITY_TYPE: offered.capacity_type}
        return {"Price": offered.price, "Available": True, "Requirements": _requirements(labels)}

    return [
        {
            "name": type_.name,
            "architecture": "amd64",
            "operatingSystems": ["linux"],
            "resources": format_resources({name: type_.allocatable[name] for name in ("cpu", "memory", "pods")}),
            "offerings": [offering(offered) for offered in type_.offerings],
        }
        for type_ in packing.catalogue()
        if type_.labels[keys.ARCH] == "amd64"
    ]


def node_class():
    return manifest("karpenter.kwok.sh/v1alpha1", "KWOKNodeClass", "default", nodeRegistrationDelay=NODE_BOOT)


def pool(policy):
    """A pool as one first writes it: any type, the default budget, and consolidation after a minute."""
    spec = {
        "nodeClassRef": {"group": "karpenter.kwok.sh", "kind": "KWOKNodeClass", "name": "default"},
        "requirements": _requirements({keys.ARCH: "amd64", keys.OS: "linux", keys.CAPACITY_TYPE: keys.ON_DEMAND}),
    }
    disruption = {"consolidationPolicy": policy, "consolidateAfter": "1m"}
    return manifest("karpenter.sh/v1", "NodePool", "default", template={"spec": spec}, disruption=disruption)


def make_script(seed, seconds):
    """One day's curve, from midnight, fitted into those seconds. A seed has the same services at any length."""
    ticks = max(1, min(MOST_TICKS, int(seconds // SHORTEST_TICK)))
    times = [seconds * tick / ticks for tick in range(ticks + 1)]
    writes = [_create(0, kinds.DAEMON_SET, _agent(name, *size)) for name, size in AGENTS.items()]
    demand, names, singles = [], [], set()
    for tier in TIERS:
        for number in range(tier.services):
            name = f"{tier.name}-{number}"
            random = Random(f"{name} {seed}")
            size = _size(random, tier.millicores)
            replicas = _replicas(random, tier, ticks)
            writes += _service(name, tier, size, replicas, times)
            demand += [Demand(*span, *size, pods) for span, pods in zip(pairwise(times), replicas, strict=True)]
            names.append(name)
            if max(replicas) == 1:
                singles.add(name)
    random, numbers = Random(f"events {seed}"), count(1)
    for second in times[1:-1]:
        if random.random() < ROLLOUT_CHANCE:
            release = {"metadata": {"annotations": {"release": str(next(numbers))}}}
            writes.append(Write(second, kinds.DEPLOYMENT, random.choice(names), {"spec": {"template": release}}))
        if random.random() < JOB_CHANCE:
            size, pods = _size(random, (500, 1000, 2000)), random.randint(1, 6)
            lasts = round(random.randint(2, 8) * times[1])
            writes.append(_create(second, kinds.JOB, _job(f"job-{next(numbers)}", size, pods, lasts)))
            demand.append(Demand(second, second + lasts, *size, pods))
    return Script(seconds, sorted(writes, key=lambda write: write.second), demand, frozenset(singles))


def _size(random, millicores):
    cpu = random.choice(millicores)
    return cpu, round(cpu * random.choice((1, 2, 2, 4, 4, 8)) * 1.024)


def _replicas(random, tier, ticks):
    """The replicas in each tick, as an autoscaler sets them: it ignores small changes, and shrinks a tick late."""
    peak, peak_hour = random.randint(*tier.replicas), random.uniform(*tier.peak_hours)
    sizes, noise, asked_before = [], 0, 0
    for tick in range(ticks):
        daylight = (1 + math.cos(2 * math.pi * (tick / ticks - peak_hour / 24))) / 2
        noise = NOISE_KEPT * noise + random.gauss(0, tier.noise * math.sqrt(1 - NOISE_KEPT**2))
        load = peak * (1 - (1 - tier.night_share) * (1 - daylight)) * math.exp(noise)
        asked = sizes[-1] if sizes and abs(load / sizes[-1] - 1) <= TOLERANCE else math.ceil(load)
        sizes.append(max(asked, asked_before, min(peak, 2)))
        asked_before = asked
    return sizes


def _service(name, tier, size, replicas, times):
    spread = {"topologyKey": tier.spread_over, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    rules = {"topologySpreadConstraints": [spread | {"labelSelector": selector(name)}]} if tier.spread_over else {}
    yield _create(0, kinds.DEPLOYMENT, _workload("Deployment", name, size, rules, {}, replicas=replicas[0]))
    if tier.spread_over:
        yield _create(0, kinds.PDB, pdb(name))
    for second, (before, after) in zip(times[1:], pairwise(replicas), strict=False):
        if after != before:
            yield Write(second, kinds.DEPLOYMENT, name, {"spec": {"replicas": after}})


def _job(name, size, pods, lasts):
    times = {keys.RUN_TIME: f"{lasts}s"}
    job = _workload("Job", name, size, {"restartPolicy": "Never"}, times, parallelism=pods, completions=pods)
    return merged(job, {"apiVersion": "batch/v1", "spec": {"selector": None}})


def _agent(name, cpu, memory):
    rules = {"priorityClassName": "system-node-critical", "tolerations": [{"operator": "Exists"}]}
    return workload("DaemonSet", name, cpu, memory, rules)


def _workload(kind, name, size, rules, times, **spec):
    marks = {"metadata": {"annotations": {keys.START_TIME: POD_START} | times}}
    return merged(workload(kind, name, f"{size[0]}m", f"{size[1]}Mi", rules, **spec), {"spec": {"template": marks}})


def _create(second, kind, body):
    return Write(second, kind, body["metadata"]["name"], merged(body, {"metadata": {"namespace": "default"}}))


def _requirements(labels):
    return [{"key": key, "operator": "In", "values": [value]} for key, value in labels.items()]
