"""Manifests, and a way to simulate them, for the benchmarks that run in virtual time."""

import tempfile
import time
from pathlib import Path

from nodesmith.api.unstructured import merged
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.sim.run import simulate


def manifest(api_version, kind, name, **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def selector(app):
    return {"matchLabels": {"app": app}}


def workload(kind, name, cpu, memory, pod_spec, **spec):
    container = {"name": "main", "image": name, "resources": {"requests": {"cpu": cpu, "memory": memory}}}
    template = {"metadata": {"labels": {"app": name}}, "spec": {"containers": [container], **pod_spec}}
    return manifest("apps/v1", kind, name, selector=selector(name), template=template, **spec)


def pdb(app):
    return manifest("policy/v1", "PodDisruptionBudget", app, selector=selector(app), maxUnavailable="10%")


def on_demand_pool(allowed, **disruption):
    allowed = allowed | {"karpenter.sh/capacity-type": ["on-demand"]}
    requirements = [{"key": key, "operator": "In", "values": values} for key, values in allowed.items()]
    class_ref = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
    template = {"spec": {"nodeClassRef": class_ref, "requirements": requirements}}
    return manifest("karpenter.sh/v1", "NodePool", "default", template=template, disruption=disruption)


def with_eviction_price(pool, dollars):
    return merged(pool, {"metadata": {"annotations": {"nodesmith.dev/eviction-price": dollars}}})


def timed_simulation(manifests):
    """The outcome, and the CPU seconds that it took."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input.yaml")
        path.write_text(dump_documents(list(manifests)))
        began = time.process_time()
        return simulate([path]), time.process_time() - began
