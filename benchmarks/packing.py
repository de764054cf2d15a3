"""Plans nodes for pending pods on 600 EC2 types, and checks the plan. Each run starts from a fresh model.

python benchmarks/packing.py [--pods 10000] [--services 300] [--seeds 5] [--constrained]
"""

import argparse
import gc
import itertools
import re
import time
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from random import Random

import msgspec
import numpy as np

from nodesmith.api import keys, kinds
from nodesmith.api.karpenter import NodeClassRef
from nodesmith.cluster.model import Change, Cluster
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from nodesmith.providers.aws.catalogue.offline import ec2_types

TYPES = 600
CLASS = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
RUNS = 3  # the fastest counts, since a busy machine only ever adds time
MIB = 2**20
AGENT = np.array([200, 256 * MIB, 1])
REFUSED = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


def catalogue():
    """On-demand types of categories c, m and r from generation 3 on: all the amd64 ones, and then Arm ones."""
    general = [t for t in ec2_types() if re.match(r"[cmr][3-9]", t.name) and "metal" not in t.name]
    general.sort(key=lambda t: t.labels[keys.ARCH])
    on_demand = (replace(t, offerings=[o for o in t.offerings if o.capacity_type == keys.ON_DEMAND]) for t in general)
    return list(on_demand)[:TYPES]


def rules_of(number, app):
    """Three services in five spread over zones, spread over hosts, or allow one pod on a host."""
    selector = {"labelSelector": {"matchLabels": {"app": app}}}
    spread = selector | {"whenUnsatisfiable": "DoNotSchedule"}
    apart = {"requiredDuringSchedulingIgnoredDuringExecution": [selector | {"topologyKey": keys.HOSTNAME}]}
    return [
        {},
        {},
        {"topologySpreadConstraints": [spread | {"topologyKey": keys.ZONE, "maxSkew": 1}]},
        {"topologySpreadConstraints": [spread | {"topologyKey": keys.HOSTNAME, "maxSkew": 3}]},
        {"affinity": {"podAntiAffinity": apart}},
    ][number % 5]


def pod_spec(millicores, mib, rules):
    return {"containers": [{"resources": {"requests": {"cpu": f"{millicores}m", "memory": f"{mib}Mi"}}}], **rules}


def services(seed, pods, count, constrained):
    """By name, the size, replicas and rules. Sizes are in steps of 10m and 16Mi, so few services share one."""
    random = Random(seed)
    shares = [random.lognormvariate(0, 0.8) for _ in range(count)]
    replicas = Counter([*range(count), *random.choices(range(count), shares, k=pods - count)])
    made = {}
    for number in range(count):
        millicores = 10 * min(max(round(random.lognormvariate(3.6, 1.1)), 5), 400)
        mib = 16 * max(4, round(millicores * random.choice([1, 2, 2, 4, 4, 8]) / 16))
        app = f"service-{number}"
        made[app] = millicores, mib, replicas[number], rules_of(number, app) if constrained else {}
    return made


def changes(workload):
    agent = {"template": {"spec": pod_spec(200, 256, {})}}
    manifests = [
        (kinds.NODE_POOL, {"metadata": {"name": "default"}, "spec": {"template": {"spec": {"nodeClassRef": CLASS}}}}),
        (kinds.DAEMON_SET, {"metadata": {"name": "agent", "namespace": "default"}, "spec": agent}),
    ]
    for app, (millicores, mib, replicas, rules) in workload.items():
        for number in range(replicas):
            meta = {"name": f"{app}-{number}", "namespace": "default", "uid": f"{app}-{number}", "labels": {"app": app}}
            manifests.append(
                (kinds.POD, {"metadata": meta, "spec": pod_spec(millicores, mib, rules), "status": REFUSED})
            )
    objects = ((kind, msgspec.convert(manifest, kind.type)) for kind, manifest in manifests)
    return [Change(kind, obj.key, obj) for kind, obj in objects]


def room_of(type_):
    return np.array([type_.allocatable[resource] for resource in ("cpu", "memory", "pods")]) - AGENT


def lower_bound(types, workload):
    """Under any weighting of CPU and memory, no fleet costs less than the demand at the best type's rate."""
    demand = sum(np.array([cpu, mib * MIB]) * replicas for cpu, mib, replicas, _ in workload.values())
    room, price = np.array([room_of(t)[:2] for t in types]), np.array([t.offerings[0].price for t in types])
    weights = np.column_stack([np.ones(4000), np.geomspace(1e-3, 1e2, 4000) / MIB])
    return float(((weights @ demand) * (price / np.maximum(weights @ room.T, 1e-9)).min(axis=1)).max())


def all_different(workload):
    """No two services are of the same size."""
    made, taken = {}, set()
    for app, (millicores, mib, *rest) in workload.items():
        size = next(own for n in itertools.count() if (own := (millicores + n % 10, mib + n // 10)) not in taken)
        taken.add(size)
        made[app] = *size, *rest
    return made


def check(plan, types, workload):
    """Every pod has a place, every node holds its pods, and every rule is kept."""
    by_name, zones = {type_.name: type_ for type_ in types}, {app: Counter() for app in workload}
    for launch in plan.launches:
        apps = Counter(state.pod.metadata.labels["app"] for state in launch.pods)
        used = sum(np.array([workload[app][0], workload[app][1] * MIB, 1]) * count for app, count in apps.items())
        assert (used <= room_of(by_name[launch.offering.instance_type])).all()
        for app, count in apps.items():
            zones[app][launch.offering.zone] += count
            assert "affinity" not in workload[app][3] or count == 1
            assert keys.HOSTNAME not in str(workload[app][3]) or count <= 3
    for app, (*_, replicas, rules) in workload.items():
        assert zones[app].total() == replicas
        assert keys.ZONE not in str(rules) or max(zones[app].values()) <= -(-replicas // 3)


def measure(types, workload):
    news, cluster = changes(workload), Cluster()
    gc.collect()  # of the manifests
    began = time.process_time()
    cluster.catalogues.update({NodeClassRef(**CLASS): types})
    cluster.catch_up(news, datetime.now(UTC))
    modelled = time.process_time()
    plan = plan_provisioning(cluster, Policy(), ObservedState())
    return plan, modelled - began, time.process_time() - modelled


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pods", type=int, default=10_000)
    parser.add_argument("--services", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--constrained", action="store_true")
    options, types = parser.parse_args(), catalogue()
    measure(types, services(0, 10, 2, False))  # pays for imports
    print(f"{options.pods} pods, {options.services} services, {len(types)} types")
    for seed in range(options.seeds):
        workload = services(seed, options.pods, options.services, options.constrained)
        plan, modelling, planning = min((measure(types, workload) for _ in range(RUNS)), key=lambda run: run[2])
        check(plan, types, workload)
        cost = sum(launch.price for launch in plan.launches)
        ratio = cost / lower_bound(types, workload)
        print(
            f"seed {seed}: ${cost:.2f}/h on {len(plan.launches)} nodes, {ratio:.3f} times the bound; "
            f"{planning:.2f} CPU s to plan, after {modelling:.2f} to build the model"
        )


if __name__ == "__main__":
    main()
