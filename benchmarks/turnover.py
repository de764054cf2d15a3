"""The controller's memory over a simulated day of rollouts, scaling and expiry: `python benchmarks/turnover.py`.

It counts every object that the controller can reach, short of the simulated cluster. It exits with 1 if the last six
hours hold a twentieth more than the six before noon. Medians are compared, since the last hour's events are
remembered, and one hour can be twice as busy as another.
"""

import asyncio
import gc
import sys
import types
from random import Random
from statistics import median

import msgspec
import packing
from builders import on_demand_pool, workload
from fleets import model

from nodesmith.api import kinds
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.loop import VirtualClock, run_virtual
from nodesmith.sim.simulation import Simulation

SERVICES, REPLICAS, CHANGES_AN_HOUR = 12, 15, 12


def megabytes_within(root):
    seen, todo, total = set(), [root], 0
    while todo:
        obj = todo.pop()
        shared = isinstance(obj, type | types.ModuleType | asyncio.AbstractEventLoop | types.FunctionType)
        if id(obj) in seen or shared or type(obj).__module__.startswith("nodesmith.sim"):
            continue
        seen.add(id(obj))
        total += sys.getsizeof(obj)
        # The collector is not told what a Struct holds, nor a dict's keys if all are text.
        todo += msgspec.structs.astuple(obj) if isinstance(obj, msgspec.Struct) else gc.get_referents(obj)
        todo += obj.keys() if isinstance(obj, dict) else ()
        todo += [obj.get_coro()] if isinstance(obj, asyncio.Task) else []
    return total / 1e6


async def day():
    random = Random(0)
    cluster = SimCluster(VirtualClock(), Random(0), packing.catalogue()[:100], class_kind=EC2_NODE_CLASS)
    pool = on_demand_pool({"karpenter.k8s.aws/instance-cpu": ["4", "8"]}, consolidateAfter="1m")
    pool["spec"]["template"]["spec"]["expireAfter"] = "3h"
    node_class = {
        "apiVersion": EC2_NODE_CLASS.api_version,
        "kind": "EC2NodeClass",
        "metadata": {"name": "default"},
    }
    cluster.apply(node_class | {"status": {"conditions": model.conditions("Ready")}}, pool)
    services = packing.services(0, SERVICES, SERVICES, constrained=True)
    for app, (millicores, mib, _, rules) in services.items():
        cluster.apply(workload("Deployment", app, f"{millicores}m", f"{mib}Mi", rules, replicas=REPLICAS))
    sizes = []
    async with Simulation(cluster) as simulation:
        for hour in range(1, 25):
            for _ in range(CHANGES_AN_HOUR):
                await asyncio.sleep(3600 / CHANGES_AN_HOUR)
                cluster.restart(random.choice(list(services)))
                cluster.scale(random.choice(list(services)), random.randint(REPLICAS - 4, REPLICAS + 4))
            sizes.append(megabytes_within([simulation.operator, *asyncio.all_tasks() - {asyncio.current_task()}]))
            nodes, launched = len(cluster.all(kinds.NODE)), len(cluster.provider.machines)
            print(f"hour {hour:2}: {sizes[-1]:.2f} MB, {nodes} nodes, {launched} launched so far", flush=True)
    return sizes


def main():
    sizes = run_virtual(day())
    growth = median(sizes[18:]) / median(sizes[6:12])
    print(f"the last six hours hold {growth:.2f} times as much as the six before noon")
    return growth > 1.05


if __name__ == "__main__":
    sys.exit(main())
