"""Rolls 1,000 drifted nodes in the simulator, twice.

Half of them empty, with budgets of 1 for Drifted and 500 for Empty: the empty ones should go within a minute.
All occupied, with a budget of 10%: the roll should end within 90 minutes, and under a tenth of the pods move twice.

With --roomy it rolls smaller, emptier pools instead, and counts the evictions for each pod.

python benchmarks/rolls.py [--nodes 1000] [--roomy]
"""

import argparse
import sys
from random import Random

from builders import manifest, on_demand_pool, pdb, timed_simulation, workload

EDIT_AT = 60
SERVICES = 10
SIZES = ("1500m", "1", "500m", "250m")  # each node has one pod of each size, and 670m to spare


def edit_and(nodes, minutes):
    edit = {"target": "nodepool/default", "merge": {"spec": {"template": {"metadata": {"labels": {"image": "v2"}}}}}}
    steps = [{"at": f"{EDIT_AT}s", "patch": edit}]
    return manifest("nodesmith.dev/v1alpha1", "Scenario", "roll", duration=f"{minutes}m", nodes=nodes, steps=steps)


def manifests(occupied, empty, budgets, minutes):
    yield on_demand_pool(
        {"node.kubernetes.io/instance-type": ["m6i.xlarge"]}, consolidateAfter="Never", budgets=budgets
    )
    node, each = {"nodePool": "default", "instanceType": "m6i.xlarge"}, occupied // SERVICES
    nodes = [node | {"name": "empty", "count": empty}] if empty else []
    for group in range(SERVICES):
        apps = {f"app-{group}-{number}": cpu for number, cpu in enumerate(SIZES)}
        nodes.append(node | {"name": f"old-{group}", "count": each, "pods": {f"deployment/{app}": 1 for app in apps}})
        for app, cpu in apps.items():
            yield workload("Deployment", app, cpu, "1Gi", {}, replicas=each)
            if group % 2:
                yield pdb(app)
    yield edit_and(nodes, minutes)


def run(*layout):
    outcome, seconds = timed_simulation(manifests(*layout))
    print(f"  {outcome.launches} launches, {outcome.evictions} evictions, {outcome.rollbacks} rollbacks, ", end="")
    print(f"{len(outcome.violations)} broken promises, {seconds:.0f} CPU s")
    return outcome


def gone_after(outcome, prefix):
    return [m.second - EDIT_AT for m in outcome.timeline if m.event == "terminate" and m.node.startswith(prefix)]


def empty_nodes_first(nodes):
    print(f"{nodes} drifted nodes, half of them empty")
    budgets = [{"nodes": "1", "reasons": ["Drifted"]}, {"nodes": str(nodes // 2), "reasons": ["Empty"]}]
    outcome = run(nodes // 2, nodes // 2, budgets, 4)
    gone = gone_after(outcome, "empty")
    print(f"  {len(gone)} empty nodes gone after {max(gone, default=0):.0f} s")
    return len(gone) == nodes // 2 and max(gone) <= 60 and not outcome.violations


def whole_roll(nodes):
    print(f"{nodes} drifted nodes, all occupied")
    outcome = run(nodes, 0, [{"nodes": "10%"}], 91)
    gone, twice = gone_after(outcome, "old"), outcome.evictions + outcome.preemptions - nodes * len(SIZES)
    minutes = max(gone, default=0) / 60
    print(f"  {len(gone)} gone after {minutes:.1f} min, {twice} second moves, {len(outcome.nodes)} nodes left")
    return len(gone) == nodes and twice < nodes * len(SIZES) / 10 and not (outcome.violations or outcome.pending_pods)


def roomy_roll(nodes, share):
    random, apps, millicores = Random(0), [], 0
    while millicores < nodes * 8000 * share:
        cpu, replicas = random.choice([250, 500, 1000]), random.choice([1, 2, 3, 6])
        apps.append(workload("Deployment", f"app-{len(apps)}", f"{cpu}m", "256Mi", {}, replicas=replicas))
        millicores += cpu * replicas
    pool = on_demand_pool({"node.kubernetes.io/instance-type": ["m6i.2xlarge"]}, consolidateAfter="Never")
    each = {"nodePool": "default", "instanceType": "m6i.2xlarge", "count": nodes // 3}
    zones = [each | {"name": f"old-{zone}", "zone": f"us-east-1{zone}"} for zone in "abc"]
    outcome, _ = timed_simulation([pool, *apps, edit_and(zones, 90)])
    pods = sum(app["spec"]["replicas"] for app in apps)
    print(f"{nodes} nodes, {share:.0%} full: {outcome.evictions / pods:.2f} evictions for each pod")
    return len(gone_after(outcome, "old")) == nodes and not outcome.violations


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nodes", type=int, default=1000, help="a multiple of 20")
    parser.add_argument("--roomy", action="store_true")
    args = parser.parse_args()
    if args.roomy:
        results = [roomy_roll(nodes, share) for nodes in (6, 12, 45) for share in (0.55, 0.85)]
    else:
        results = [empty_nodes_first(args.nodes), whole_roll(args.nodes)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
