"""What lint says of kinds that are not Kubernetes' own, and of old versions."""

import pytest

from nodesmith.analysis.lint.linter import lint
from nodesmith.api.unstructured import merged
from tests.support import manifests as m
from tests.support.inputs.sources import saved
from tests.support.sim.simulating import write_small_catalogue


def rollout(**spec):
    return merged(m.rollout("web", None), {"spec": spec})


@pytest.mark.parametrize(
    ("objects", "found"),
    [
        ([rollout(replicas=2)], []),
        ([rollout(replica=10)], [("UnknownField", "spec.replica")]),
        ([rollout(replicas="10")], [("SchemaViolation", "spec.replicas")]),
        ([rollout(nodeSelector={"a": "b"})], [("MisplacedField", "spec.nodeSelector")]),
        ([rollout(template={"spec": {"tolerationss": []}})], [("UnknownField", "spec.template.spec.tolerationss")]),
        ([rollout(replica=10) | {"apiVersion": "a.io/v1"}], []),  # it may be that kind's own field
        ([m.hpa("web", 2) | {"apiVersion": "autoscaling/v2beta2"}], [("OldVersion", "apiVersion")]),
        ([m.custom("container.example.com/v1", "NodePool", "a", size=1)], [("NotUnderstood", "")]),
        ([m.custom("postgresql.cnpg.io/v1", "Cluster", name) for name in "abcd"], [("NotUnderstood", "")] * 4),
    ],
)
def test_findings(tmp_path, objects, found):
    findings = lint([saved(tmp_path, m.node_class(), m.pool(), *objects)], write_small_catalogue(tmp_path))
    assert [(finding.code, finding.field) for finding in findings] == found
