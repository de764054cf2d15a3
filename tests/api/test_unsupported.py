"""Which fields of a pool or class are noted as unsupported, and which are not."""

from copy import deepcopy
from functools import reduce
from operator import getitem

import msgspec
import pytest

from nodesmith.api.aws import ec2
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.unstructured import merged
from nodesmith.api.unsupported import read_object, refusal
from nodesmith.inputs.findings import field_name
from nodesmith.inputs.schemas import EACH, definition_of, parts
from nodesmith.providers.aws.classes.template import TemplateEnvironment, TemplateVariant, template_data
from nodesmith.providers.aws.classes.user_data import ClusterDetails
from tests.support import manifests as m
from tests.support.aws.ec2_classes import EVERY_FIELD, ec2_class

TAINTS = [{"key": "a", "effect": "NoSchedule"}]
POOL = m.pool("p", m.among("a", "b"), labels={"c": "d"}, template={"taints": TAINTS, "startupTaints": deepcopy(TAINTS)})
SAMPLES = [(ec2.Ec2NodeClass, ec2_class(**EVERY_FIELD), ("spec",)), (NodePool, POOL, ("spec", "template"))]
BOTTLEROCKET = {"amiSelectorTerms": [{"alias": "bottlerocket@latest"}]}


def read_class(**spec):
    return read_object(ec2.Ec2NodeClass, ec2_class(**spec))


def with_value(body, path, value):
    body = deepcopy(body)
    reduce(getitem, path[:-1], body)[path[-1]] = value
    return body


@pytest.mark.parametrize(("type_", "body", "root"), SAMPLES)
def test_an_unknown_key_is_named_at_any_depth_and_the_rest_is_read(type_, body, root):
    assert read_object(type_, body) == (whole := msgspec.convert(body, type_))
    records = [path for path, _, schema in parts(body, definition_of(body).schema) if "properties" in schema]
    assert len(shaping := [path for path in records if path[: len(root)] == root]) >= 7
    for path in records:
        read = read_object(type_, with_value(body, (*path, "novel"), False))
        assert read.unsupported == ({field_name((*path, "novel")): "unknown field"} if path in shaping else {})
        assert msgspec.structs.replace(read.spec, unsupported={}) == whole.spec


@pytest.mark.parametrize(("type_", "body", "_"), SAMPLES)
def test_a_value_of_another_type_is_named_anywhere_in_the_spec(type_, body, _):
    for path, _value, _schema in parts(body, definition_of(body).schema):
        if path[:1] == ("spec",) and path[1:]:
            named = read_object(type_, with_value(body, path, [[1.5]])).unsupported
            field = field_name(path)
            assert any(field.startswith(name) or name.startswith(field) for name in named), field
            assert set(named.values()) == {"unsupported value"}


@pytest.mark.parametrize(("type_", "body", "root"), SAMPLES)
def test_no_field_of_the_crd_counts_as_unknown(type_, body, root):
    paths = [path for path in definition_of(body).fields if path[:-1][: len(root)] == root]
    assert len(paths) > 20
    for path in paths:
        nested = reduce(lambda inner, step: [inner] if step == EACH else {step: inner}, reversed(path), "x")
        assert "unknown field" not in read_object(type_, nested).unsupported.values(), path


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"kubelet": {"maxPods": "min(110, vcpus * 10)"}}, "spec.kubelet.maxPods"),
        ({"kubelet": {"kubeReserved": {"memory": "(11 * max_pods + 255) * 1048576"}}}, "spec.kubelet.kubeReserved"),
        ({"kubelet": {"systemReserved": {"cpu": "1 + vcpus"}}}, "spec.kubelet.systemReserved"),
        ({"instanceStorePolicy": "RAID10"}, "spec.instanceStorePolicy"),
        ({"amiFamily": "AL2027"}, "spec.amiFamily"),
        ({"amiSelectorTerms": [{"alias": "al2027@latest"}]}, "spec.amiSelectorTerms[0].alias"),
        ({"enclaveOptions": {}}, "spec.enclaveOptions"),
        (
            BOTTLEROCKET | {"userData": "[settings.kubernetes]\nmemory-manager-reserved-memory = 1"},
            "spec.userData[settings.kubernetes.memory-manager-reserved-memory]",
        ),
    ],
)
def test_what_would_not_reach_the_node_is_named(spec, path):
    assert list(read_class(**spec).unsupported) == [path]


@pytest.mark.parametrize(
    "spec",
    [
        {"kubelet": {"cpuManagerPolicy": None, "kubeReserved": {"memory": "1.5Gi", "cpu": "1e-1", "pid": "100"}}},
        {"blockDeviceMappings": [{"ebs": {"volumeType": "gp4"}}], "tags": {"novel": "x"}},
        {"userData": "[settings.kubernetes]\nnovel = 1"},
        BOTTLEROCKET | {"userData": "[settings.novel]\na = 1\n[settings.kubernetes]\nkube-api-qps = 9\nnovel = 1"},
        BOTTLEROCKET | {"userData": "no TOML, which validation reports"},
    ],
)
def test_what_is_handed_on_or_says_nothing_is_not(spec):
    assert refusal(read_class(**spec)) is None


def test_what_changes_no_node_stops_no_pool():
    novel = {"novel": 1}
    body = merged(POOL, {"metadata": novel, "status": novel, "spec": novel | {"disruption": novel}})
    assert read_object(NodePool, body) == msgspec.convert(POOL, NodePool)


def test_the_message_fits_a_condition():
    why = refusal(read_class(kubelet={f"{n}{'x' * 999}": 1 for n in range(999)}))
    assert len(why.message) < 4000
    assert why.message.endswith("and 979 more")


@pytest.mark.parametrize("family", [ec2.AL2, ec2.AL2023, ec2.BOTTLEROCKET, *ec2.WINDOWS])
def test_each_family_applies_every_setting_that_karpenter_applies_for_it(family):
    def launched(**spec):
        setting = TemplateEnvironment(ClusterDetails("shop", "https://shop.invalid", "Y2E=", "10.0.0.0/16"))
        return template_data(
            read_class(amiFamily=family, **spec), NodeClaim(), TemplateVariant("a", 29, "spot", {}), setting
        )

    edits = {name: {"kubelet": {name: value}} for name, value in EVERY_FIELD["kubelet"].items()}
    edits["instanceStorePolicy"] = {"instanceStorePolicy": ec2.RAID0}
    assert len(edits) > len(ec2.Kubelet.__struct_fields__)
    karpenter_ignores = {ec2.BOTTLEROCKET: ["podsPerCore"], **{name: ["instanceStorePolicy"] for name in ec2.WINDOWS}}
    assert [name for name, spec in edits.items() if launched(**spec) == launched()] == karpenter_ignores.get(family, [])
