"""A simulated day of about 100 nodes and 2,000 pods, scaled every hour. The target is 60 CPU seconds.

python benchmarks/simulate_day.py
python benchmarks/simulate_day.py --policy WhenEmptyOrUnderutilized
python -m cProfile -s cumtime benchmarks/simulate_day.py
"""

import argparse
import math
import resource
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

from nodesmith.files.yaml_writer import dump_documents
from nodesmith.sim.run import simulate

TARGET_SECONDS = 60
SERVICES, MEAN_REPLICAS, SWING = 40, 50, 0.3
SIZES = (("100m", "256Mi"), ("250m", "512Mi"), ("250m", "1Gi"), ("500m", "1Gi"), ("750m", "2Gi"))


def replicas(service, hour):
    """One wave a day, which reaches the services up to four hours apart."""
    return round(MEAN_REPLICAS * (1 + SWING * math.sin(2 * math.pi * (hour + service % 5) / 24)))


def manifest(api_version, kind, name, **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def workload(kind, name, cpu, memory, pod_spec, **spec):
    container = {"name": "main", "image": name, "resources": {"requests": {"cpu": cpu, "memory": memory}}}
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container], **pod_spec}}
    return manifest("apps/v1", kind, name, selector={"matchLabels": {"app": name}}, template=template, **spec)


def manifests(policy):
    requirements = [
        {"key": "karpenter.k8s.aws/instance-category", "operator": "In", "values": ["c", "m", "r"]},
        {"key": "karpenter.k8s.aws/instance-cpu", "operator": "In", "values": ["8"]},
        {"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["on-demand"]},
    ]
    class_ref = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
    template = {"spec": {"nodeClassRef": class_ref, "requirements": requirements}}
    disruption = {"consolidateAfter": "1m", "consolidationPolicy": policy}
    yield manifest("karpenter.sh/v1", "NodePool", "default", template=template, disruption=disruption)
    yield workload("DaemonSet", "agent", "100m", "128Mi", {"priorityClassName": "system-node-critical"})
    steps = []
    for service in range(SERVICES):
        name = f"service-{service}"
        selector = {"matchLabels": {"app": name}}
        spread = {"topologyKey": "topology.kubernetes.io/zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
        rules = {"topologySpreadConstraints": [spread | {"labelSelector": selector}]} if service % 4 == 0 else {}
        yield workload("Deployment", name, *SIZES[service % len(SIZES)], rules, replicas=replicas(service, 0))
        if service % 2 == 0:
            yield manifest("policy/v1", "PodDisruptionBudget", name, selector=selector, maxUnavailable="10%")
        sizes = [replicas(service, hour) for hour in range(1, 24)]
        steps.append({"at": "1h", "every": "1h", "scale": {"target": f"deployment/{name}", "replicas": sizes}})
    yield manifest("nodesmith.dev/v1alpha1", "Scenario", "day", duration="24h", steps=steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--policy", choices=("WhenEmpty", "WhenEmptyOrUnderutilized"), default="WhenEmpty")
    policy = parser.parse_args().policy
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "day.yaml")
        path.write_text(dump_documents(manifests(policy)))
        began = time.process_time()
        outcome = simulate([path])
        seconds = time.process_time() - began
    changes = ({"launch": 1, "terminate": -1}.get(moment.event, 0) for moment in outcome.timeline)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
    print(f"{seconds:.1f} CPU seconds (target {TARGET_SECONDS}), {peak_mib:.0f} MiB at most")
    print(f"{len(outcome.nodes)} nodes at the end and {max(accumulate(changes))} at most")
    print(f"{sum(node.pods for node in outcome.nodes)} pods at the end, {len(outcome.pending_pods)} of them pending")
    print(f"{outcome.launches} launches, {outcome.deletions} deletions, {outcome.evictions} evictions")
    print(f"${outcome.cost.total:.2f}, {outcome.rebuys} rebuys, {len(outcome.violations)} violations")
    return seconds > TARGET_SECONDS or bool(outcome.violations)


if __name__ == "__main__":
    sys.exit(main())
