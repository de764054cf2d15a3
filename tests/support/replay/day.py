"""A small shop's day: services that follow a wave, rollouts, a database and reports."""

import math
from random import Random

from nodesmith.api import keys
from nodesmith.api.unstructured import merged
from tests.support import manifests as m
from tests.support.sim.simulating import scenario

SIZES = (("250m", "512Mi"), ("500m", "1Gi"), ("750m", "2Gi"), ("1", "2Gi"))


def shop_day(services, mean_replicas, seconds, seed=0, *, one_pod_a_node=False):
    """Returns the manifests, and a Scenario with one wave in that many seconds."""
    random = Random(seed)
    cpus, sizes = (["2"], [("1200m", "1Gi")]) if one_pod_a_node else (["2", "4", "8"], SIZES)
    policy = {"consolidationPolicy": "WhenEmpty" if one_pod_a_node else "WhenEmptyOrUnderutilized"}
    family, size = "karpenter.k8s.aws/instance-family", "karpenter.k8s.aws/instance-cpu"
    rules = m.among(family, "c6a", "m6a"), m.among(size, *cpus), m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND)
    manifests = [
        m.node_class(delay="30s"),
        merged(m.pool("default", *rules), {"spec": {"disruption": policy}}),
        m.daemon_set("agent"),
        m.stateful_set("db", 2, "1"),
    ]
    steps = []
    for number in range(services):
        name, (cpu, memory), phase = f"service-{number}", sizes[number % len(sizes)], random.uniform(0, 1.5)

        def replicas(second, phase=phase):
            return max(1, round(mean_replicas * (1 + 0.5 * math.sin(2 * math.pi * second / seconds + phase))))

        manifests += [m.deployment(name, replicas(0), cpu, memory=memory), m.pdb(name, maxUnavailable=1)]
        for second in sorted(random.sample(range(1, seconds), 12)):
            steps.append({"at": f"{second}s", "scale": {"target": f"deployment/{name}", "replicas": replicas(second)}})
        steps.append({"at": f"{random.randrange(seconds)}s", "rollout": {"target": f"deployment/{name}"}})
    for number in range(services):
        report = m.job(f"report-{number}", 2, "1", run_time=f"{random.randrange(300, 900)}s")
        steps.append({"at": f"{random.randrange(seconds)}s", "apply": {"objects": [report]}})
    return manifests, scenario(*steps)
