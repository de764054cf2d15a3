"""The planners at full size, with no control plane and 600 types: `python benchmarks/scale.py [pending|fleets]`.

Each row has a process of its own, for the sake of its peak memory. It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import resource
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from random import Random

import packing
import structlog
from fleets import Fleet, model

from nodesmith.api import kinds
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.api.meta import Object, ObjectMeta
from nodesmith.cli.service.process import collect_less_often
from nodesmith.controllers.disruption.reasons import ReasonPublisher
from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.controllers.runtime.context import Settings
from nodesmith.controllers.runtime.operator import assemble
from nodesmith.controllers.runtime.shared_model import SharedModel
from nodesmith.kube.port import Listing, WatchEvent
from nodesmith.planning.disruption.effort import SearchCache
from nodesmith.planning.disruption.plan import plan_disruption
from nodesmith.sim.cluster.cluster import SimCluster

POOLS = 20
MOST_PLANS = 5


class StoppedClock:
    def now(self):
        return model.NOW


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def pending(pods, services, *, constrained=False, different=False):
    types, workload = packing.catalogue(), packing.services(0, pods, services, constrained)
    workload = packing.all_different(workload) if different else workload
    packing.measure(types, packing.services(0, 100, 5, False))  # pays for imports
    plan, modelling, planning = packing.measure(types, workload)
    packing.check(plan, types, workload)
    ratio = sum(launch.price for launch in plan.launches) / packing.lower_bound(types, workload)
    return {"s": planning, "x bound": ratio, "nodes": len(plan.launches), "s to model": modelling}


def disruption_planned(nodes, **options):
    return asyncio.run(_plan_disruption(nodes, options))


async def _plan_disruption(nodes, options):
    """With the store, the model, the worker thread and the reporting of reasons that `run` has."""
    ctx = _context(types := packing.catalogue())
    planner, reasons, memory = SharedModel(ctx), ReasonPublisher(ctx), SearchCache()
    _fill(ctx.store, Fleet(types, nodes, POOLS, **options))
    began = time.process_time()
    await planner.ask(lambda cluster: None)
    figures = {"s to model": time.process_time() - began}

    async def look(**more):
        found = await planner.plan(partial(plan_disruption, cache=memory, **more))
        reasons.publish(found)
        return found

    stalls, began = [0.0], time.process_time()
    watching = asyncio.create_task(_watch_for_stalls(stalls))
    for _ in range(MOST_PLANS):
        if (found := await look()).moves or not found.cut_short:
            break
    figures = {"s": time.process_time() - began, "MB": peak_megabytes()} | figures
    await asyncio.sleep(0.02)
    watching.cancel()
    codes = Counter(why.code for own in found.reasons.values() for why in own)
    figures |= {"ms stall": 1000 * max(stalls), "moves": len(found.moves), "not judged": codes["NotYetJudged"]}
    figures["behind other moves"] = sum({why.code for why in own} == {"OtherMoves"} for own in found.reasons.values())
    figures["nodes going"] = sum(len(move.sources) for move in found.moves)

    pod, began = next(pod for pod in ctx.store.all(kinds.POD) if pod.is_workload), time.process_time()
    ctx.store.apply(kinds.POD, WatchEvent("DELETED", pod))
    await look(only={pod.spec.node_name})
    return figures | {"ms for one pod gone": 1000 * (time.process_time() - began)}


def _context(types):
    async def offload(plan):
        return await asyncio.get_running_loop().run_in_executor(None, plan)

    cloud = SimCluster(clock := StoppedClock(), Random(0), types, class_kind=EC2_NODE_CLASS)
    log = structlog.get_logger()
    return assemble(cloud.client(), cloud.provider, clock, Random(0), Settings(), log, Metrics(), offload)


def _fill(store, fleet):
    objects = defaultdict(list)
    for kind, obj in fleet:
        objects[kind].append(obj)
    for kind in store.kinds:
        store.replace(kind, Listing(objects.pop(kind, []), "1"))
        store.apply(kind, WatchEvent("BOOKMARK", Object(ObjectMeta(resource_version="1"))))


async def _watch_for_stalls(stalls):
    while True:
        began = time.monotonic()
        await asyncio.sleep(0.005)
        stalls.append(time.monotonic() - began - 0.005)


def row(title, measure, targets):
    """Prints the figures, and returns them with whether all are within their targets."""
    with ProcessPoolExecutor(1, get_context("spawn"), collect_less_often) as process:
        figures = process.submit(measure).result()
    missed = [f"{name} above {most}" for name, most in targets.items() if figures[name] > most]
    shown = ", ".join(f"{value:.4g} {name}" for name, value in figures.items())
    print(f"{title}: {shown}" + (f"; MISSED: {', '.join(missed)}" if missed else ""), flush=True)
    return figures, not missed


def pending_rows():
    yield row("100,000 pods of 1,000 services", partial(pending, 100_000, 1000), {"s": 2, "x bound": 1.05})[1]
    yield row("three in five spread or repel", partial(pending, 100_000, 1000, constrained=True), {"s": 10})[1]
    yield row("10,000 pods, all different", partial(pending, 10_000, 10_000, different=True), {"s": 3})[1]
    yield row("10,000 pods of 300 services", partial(pending, 10_000, 300), {})[1]


def fleet_rows():
    targets = {"s": 5, "MB": 600, "ms stall": 200, "not judged": 0}
    tenth, _ = row("500 nodes that have shed a fifth", partial(disruption_planned, 500, shed=0.2), {})
    growth = {"s": min(5, 12 * tenth["s"]), "MB": min(600, 12 * tenth["MB"])}
    yield row("5,000 such nodes", partial(disruption_planned, 5000, shed=0.2), targets | growth)[1]
    yield row("any pod may run in any pool", partial(disruption_planned, 5000, shed=0.2, apart=False), targets)[1]
    yield row("each node is the cheapest for its pods", partial(disruption_planned, 5000), targets)[1]
    yield row("every node is full", partial(disruption_planned, 5000, full=True), targets)[1]


def main():
    parts = {"pending": pending_rows, "fleets": fleet_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    results = [met for name, rows in parts.items() if chosen in (None, name) for met in rows()]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
