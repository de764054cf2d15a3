"""Simulated bills for 1,000 pods: at launch, once quiet, and after every service halves. `python benchmarks/bills.py`

Each is given over the least that any fleet could cost. The eviction price is 0, to show how low the bill can go. It
exits with 1 on a rebuy or any other broken promise.
"""

import argparse
import sys
from collections import Counter

import packing
from builders import manifest, on_demand_pool, timed_simulation, with_eviction_price, workload

from nodesmith.api import keys

THAW, HALVE, END = 200, 1200, 2400
LABEL = "karpenter.k8s.aws/instance-"
CASES = {"mix": (False, 1024), "at most 32 vCPUs": (False, 32), "constrained": (True, 1024)}


def budget(second, nodes):
    merge = {"spec": {"disruption": {"budgets": [{"nodes": nodes}]}}}
    return {"at": f"{second}s", "patch": {"target": "nodepool/default", "merge": merge}}


def manifests(types, services, halved):
    allowed = {keys.INSTANCE_TYPE: [t.name for t in types]}
    yield with_eviction_price(on_demand_pool(allowed, consolidateAfter="10s", budgets=[{"nodes": "0"}]), "0")
    yield workload("DaemonSet", "agent", "200m", "256Mi", {"priorityClassName": "system-node-critical"})
    steps = [budget(THAW, "100%")]
    for app, (millicores, mib, replicas, rules) in services.items():
        yield workload("Deployment", app, f"{millicores}m", f"{mib}Mi", rules, replicas=replicas)
        steps.append({"at": f"{HALVE}s", "scale": {"target": f"deployment/{app}", "replicas": halved[app][2]}})
    yield manifest("nodesmith.dev/v1alpha1", "Scenario", "halving", duration=f"{END}s", steps=steps)


def run(case, seed):
    constrained, most_vcpus = CASES[case]
    types = [t for t in packing.catalogue() if int(t.labels[LABEL + "cpu"]) <= most_vcpus]
    services = packing.services(seed, 1000, 50, constrained)
    halved = {app: (cpu, mib, replicas - replicas // 2, rules) for app, (cpu, mib, replicas, rules) in services.items()}
    outcome, _ = timed_simulation(manifests(types, services, halved))
    parts = []
    for end, demand in ((THAW, services), (HALVE, services), (END, halved)):
        so_far = [moment for moment in outcome.timeline if moment.second < end]
        events = Counter(moment.event for moment in so_far)
        ratio = so_far[-1].cost / packing.lower_bound(types, demand)
        parts.append(f"{ratio:.3f} on {events['launch'] - events['terminate']} nodes")
    print(f"{case}, seed {seed}: {', '.join(parts)}; {outcome.evictions} evictions, {outcome.rollbacks} rollbacks")
    return outcome.violations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    violations = [found for case in CASES for seed in range(parser.parse_args().seeds) for found in run(case, seed)]
    print(*violations or ["no promise was broken"], sep="\n")
    return bool(violations)


if __name__ == "__main__":
    sys.exit(main())
