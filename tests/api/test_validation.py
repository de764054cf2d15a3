import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_POOL
from nodesmith.api.validation import pool_problems
from tests.support.manifests import CLASS_REF, among, pool, typed

TAINT = {"key": "gpu", "effect": "NoSchedule"}
SPEC = "spec.template.spec"
FIRST = f"{SPEC}.requirements[0]"


def compare(operator, *values):
    return {"key": "size", "operator": operator, "values": values}


def annotated(annotations):
    manifest = pool()
    manifest["spec"]["template"]["metadata"] = {"annotations": annotations}
    return manifest


@pytest.mark.parametrize(
    "manifest",
    [
        pool(),
        pool("p", among(keys.CAPACITY_TYPE, "spot", "preemptible"), compare("Gte", "0"), compare("Exists")),
        pool("p", among("beta.kubernetes.io/arch", "amd64", "arm64", minValues=2)),
        pool(labels={"node-role.kubernetes.io/worker": "", keys.CAPACITY_TYPE: "spot"}),
        pool(template={"taints": [TAINT], "startupTaints": [TAINT | {"effect": "NoExecute"}]}),
        pool(limits={"cpu": 100, "memory": "1Ti", "nodes": "0"}, after="Never"),
        pool(budgets=[{"nodes": "1", "schedule": "a b c d e", "duration": "1h"}]),
        annotated({"Example.com/Note": "any text at all"}),
    ],
)
def test_usable_pools(manifest):
    assert pool_problems(typed(NODE_POOL, manifest)) == []


@pytest.mark.parametrize(
    ("manifest", "field"),
    [
        (pool("p" * 64), "metadata.name"),
        (pool(labels={"a b": "c"}), "spec.template.metadata.labels[a b]"),
        (pool(labels={"a": "c\n"}), "spec.template.metadata.labels[a]"),
        (pool(labels={keys.HOSTNAME: "c"}), f"spec.template.metadata.labels[{keys.HOSTNAME}]"),
        (annotated({"a/b/c": ""}), "spec.template.metadata.annotations[a/b/c]"),
        (annotated({"a": "x" * 2**18}), "spec.template.metadata.annotations"),
        (pool("p", among(keys.NODE_POOL, "p")), f"{FIRST}.key"),
        (pool("p", among("sub.karpenter.sh/a", "p")), f"{FIRST}.key"),
        (pool("p", among("example.com/" + "a" * 64, "p")), f"{FIRST}.key"),
        (pool("p", among("team", "a", "not ok")), f"{FIRST}.values[1]"),
        (pool("p", among("team")), f"{FIRST}.values"),
        (pool("p", among("team", "a", "a", minValues=2)), f"{FIRST}.minValues"),
        (pool("p", among("team", "a", minValues=0)), f"{FIRST}.minValues"),
        (pool("p", among(keys.CAPACITY_TYPE, "ondemand")), f"{FIRST}.values"),
        (pool("p", among(keys.CAPACITY_TYPE, "spot", "ondemand", minValues=2)), f"{FIRST}.minValues"),
        (pool("p", compare("Equals", "1")), f"{FIRST}.operator"),
        (pool("p", compare("Gt", "-1")), f"{FIRST}.values"),
        (pool("p", compare("Lte", "1", "2")), f"{FIRST}.values"),
        (pool(template={"taints": [TAINT], "startupTaints": [TAINT]}), f"{SPEC}.startupTaints[0].key"),
        (pool(template={"taints": [TAINT | {"value": "a/b"}]}), f"{SPEC}.taints[0].value"),
        (pool(template={"taints": [TAINT | {"effect": ""}]}), f"{SPEC}.taints[0].effect"),
        (pool(template={"nodeClassRef": CLASS_REF | {"group": "a/v1"}}), f"{SPEC}.nodeClassRef.group"),
        (pool(template={"nodeClassRef": CLASS_REF | {"name": ""}}), f"{SPEC}.nodeClassRef.name"),
        (pool(template={"expireAfter": "9999999h"}), f"{SPEC}.expireAfter"),
        (pool(template={"terminationGracePeriod": "Never"}), f"{SPEC}.terminationGracePeriod"),
        (pool(after="-1s"), "spec.disruption.consolidateAfter"),
        (pool(disruption={"consolidationPolicy": "WhenUnderutilized"}), "spec.disruption.consolidationPolicy"),
        (pool(limits={"cpu": "1e1.5"}), "spec.limits[cpu]"),
        (pool(limits={"cpu": -1}), "spec.limits[cpu]"),
    ],
)
def test_each_fault_is_told_once_and_names_its_field(manifest, field):
    assert [problem.partition(": ")[0] for problem in pool_problems(typed(NODE_POOL, manifest))] == [field]
