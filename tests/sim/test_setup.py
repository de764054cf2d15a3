"""What a simulation starts from: objects that it converts or leaves out, and those that a variant overrides."""

from datetime import timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.unstructured import merged
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.sim.run import simulate
from tests.support import manifests as m
from tests.support.aws.ec2_classes import ec2_class
from tests.support.sim.simulating import keeping_pool, run, scenario, types_of, write_small_catalogue

WEB = m.deployment("web", 1, "1500m")


@pytest.mark.parametrize(
    "old",
    [
        m.hpa("web", 2) | {"apiVersion": "autoscaling/v1"},
        m.hpa("web", 2) | {"apiVersion": "autoscaling/v2beta2"},
        m.cron_job("a", "* * * * *", m.job("a", cpu="1500m"), concurrencyPolicy="Forbid")
        | {"apiVersion": "batch/v1beta1"},
    ],
)
def test_an_old_version_takes_effect(tmp_path, old):
    outcome = run(tmp_path, keeping_pool(), WEB, old, span="3m")
    assert sum(int(name[1:]) for name in types_of(outcome)) == 4


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (m.hpa("web", 9, 3), "spec.minReplicas"),
        (m.hpa("web", 9) | {"apiVersion": "autoscaling/v9"}, "is not served"),
        (m.cron_job("a", "${SCHEDULE}"), "spec.schedule"),
        (m.rollout("${APP}", 1), "metadata.name"),
        (m.rollout("a", "10"), "spec.replicas"),
        (m.limit_range(default={"cpu": "x"}), "default.cpu"),
    ],
)
def test_a_run_goes_on_without_a_bad_object_that_it_can_spare(tmp_path, bad, words):
    outcome = run(tmp_path, keeping_pool(), WEB, bad, span="2m")
    assert types_of(outcome) == ["s2"]
    assert [text for text in outcome.warnings if words in text and text.endswith("; it is left out")]


def test_an_autoscaler_that_a_later_one_overrides_leaves_no_replicas(tmp_path):
    outcome = run(tmp_path, keeping_pool(), WEB, m.hpa("web", 5), m.hpa("web", 1), span="2m")
    assert types_of(outcome) == ["s2"]


def test_a_rollouts_misspelt_field_gives_a_warning(tmp_path):
    outcome = run(tmp_path, keeping_pool(), merged(m.rollout("a", None), {"spec": {"replica": 9}}), span="1s")
    assert [text for text in outcome.warnings if "Rollout default/a: spec.replica: unknown field" in text]


def with_variant(folder, base, variant, node, **options):
    start = scenario(nodes=[{"name": "old", "nodePool": "default", "pods": {"deployment/web": 1}} | node])
    for name, manifests in (("base", [*base, WEB, start]), ("variant", variant)):
        (folder / name).write_text(dump_documents(manifests))
    paths = [str(folder / "base"), str(folder / "variant")]
    return simulate(paths, variant=paths[1:], duration=timedelta(minutes=6), **options)


@pytest.mark.parametrize(
    ("variant", "evictions", "types"),
    [
        (keeping_pool(), 0, ["s2"]),
        (keeping_pool(labels={"team": "x"}), 1, ["s2"]),
        (m.deployment("web", 1, "3"), 0, ["s2", "s4"]),
        (m.deployment("web", 0, "1500m"), 0, ["s2"]),
    ],
)
def test_a_variant_is_applied_over_the_first_nodes(tmp_path, variant, evictions, types):
    catalogue = write_small_catalogue(tmp_path)
    outcome = with_variant(tmp_path, [keeping_pool()], [variant], {"instanceType": "s2"}, catalogue=catalogue)
    assert (outcome.evictions, types_of(outcome)) == (evictions, types)


@pytest.mark.parametrize("classes", [[ec2_class()], []])
def test_the_first_nodes_have_the_disk_and_kubelet_of_the_class_before_the_variant(tmp_path, classes):
    ref = {"nodeClassRef": {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}}
    pool = m.pool("default", m.among(keys.INSTANCE_TYPE, "m6i.large", "m6i.xlarge"), after="Never", template=ref)
    disk = {"deviceName": "/dev/xvda", "ebs": {"volumeSize": "5000Gi", "volumeType": "gp3"}}
    edited = merged(ec2_class(), {"spec": {"kubelet": {"systemReserved": {"cpu": "1"}}, "blockDeviceMappings": [disk]}})
    outcome = with_variant(tmp_path, [pool, *classes], [edited], {"instanceType": "m6i.large"})
    assert (outcome.evictions, types_of(outcome)) == (1, ["m6i.xlarge"])
    assert outcome.cost.before < 0.1 < 0.5 < outcome.cost.after
