"""The EC2NodeClass CRD as a real API server enforces it. Karpenter v1.14.1's gives the same verdict on every row."""

import json

import msgspec
import pytest

from nodesmith.api.aws.ec2 import CANARY_EC2_NODE_CLASS, EC2_NODE_CLASS
from nodesmith.api.kinds import CANARY_KWOK_NODE_CLASS
from nodesmith.kube.client import connect
from nodesmith.kube.port import Refused
from nodesmith.providers import bundled
from tests.support.aws.ec2_classes import EVERY_FIELD, ec2_class
from tests.support.manifests import node_class, typed

pytestmark = pytest.mark.control_plane(
    controllers=[], crds=[*bundled.manifests("aws"), *bundled.manifests(canary=True)]
)

TAGS = {"a": "b"}


def amis(*terms, family="Custom"):
    return {"amiSelectorTerms": terms, "amiFamily": family}


def disk(**ebs):
    return {"blockDeviceMappings": [{"deviceName": "/dev/xvda", "ebs": ebs}]}


def kubelet(**settings):
    return {"kubelet": settings}


def interfaces(*rows):
    names = ("networkCardIndex", "deviceIndex", "interfaceType")
    return {"networkInterfaces": [dict(zip(names, row, strict=True)) for row in rows]}


ACCEPTED = [
    EVERY_FIELD,
    {"role": None, "instanceProfile": "mine"},
    amis({"alias": "al2@v20240625"}),
    amis({"alias": "windows2025@latest"}, family="Windows2025"),
    amis({"id": "ami-1"}, {"name": "a*", "owner": "self", "tags": TAGS}, {"ssmParameter": "/a"}),
    amis({"id": "ami-1", "ssmParameter": "/a"}),
    {"subnetSelectorTerms": [{"id": "subnet-1", "tags": TAGS}, {"id": "subnet-2"}]},
    {"securityGroupSelectorTerms": [{"name": "a", "tags": TAGS}, {"id": "sg-1"}]},
    {"capacityReservationSelectorTerms": [{"id": "cr-1"}, {"instanceMatchCriteria": "targeted"}]},
    {"tags": {"karpenter.sh/discovery": "shop", "Name": "n"}},
    disk(snapshotID="snap-1"),
    disk(volumeSize="59000Gi"),
    disk(volumeSize="64T"),
    kubelet(evictionHard={"memory.available": "100.0%", "pid.available": ""}, maxPods=0),
    kubelet(evictionSoft={}),
    interfaces(),
    interfaces((0, 0, "interface"), (0, 1, "efa-only"), (1, 0, "efa-only")),
]

REFUSED = [
    ({"role": None}, "either role or instanceProfile"),
    ({"instanceProfile": "mine"}, "either role or instanceProfile"),
    ({"role": ""}, "spec.role"),
    ({"role": None, "instanceProfile": ""}, "spec.instanceProfile"),
    ({"amiFamily": "Ubuntu"}, "spec.amiFamily"),
    ({"amiFamily": "AL2"}, "can only be AL2023 or Custom"),
    (amis({"alias": "al2@latest"}, family="AL2023"), "can only be AL2 or Custom"),
    (amis({"id": "ami-1"}, family=None), "amiFamily is needed"),
    (amis(), "at least 1"),
    (amis({"owner": "self"}), "each term needs"),
    (amis({"alias": "al2023"}), "family@version"),
    (amis({"alias": "ubuntu@latest"}), "family@version"),
    (amis({"alias": "windows2022@v1"}), "Windows alias"),
    (amis({"alias": "al2@latest"}, {"id": "ami-1"}), "only term"),
    (amis({"alias": "al2@latest", "owner": "self"}), "with alias cannot"),
    (amis({"id": "ami-1", "name": "a"}, {"name": "b"}), "with id cannot"),
    (amis({"id": "image"}), r"\.id"),
    (amis(*[{"name": "a"}] * 31), "at most 30"),
    ({"subnetSelectorTerms": None}, "subnetSelectorTerms: Required"),
    ({"subnetSelectorTerms": []}, "subnetSelectorTerms"),
    ({"subnetSelectorTerms": [{}]}, "each term needs"),
    ({"subnetSelectorTerms": [{"id": "subnet-1", "tags": TAGS}]}, "with id cannot"),
    ({"subnetSelectorTerms": [{"tags": {"a": ""}}]}, "cannot be empty"),
    ({"securityGroupSelectorTerms": []}, "securityGroupSelectorTerms"),
    ({"securityGroupSelectorTerms": [{"name": "a", "tags": TAGS}]}, "with name cannot"),
    ({"capacityReservationSelectorTerms": []}, "with id cannot"),
    ({"capacityReservationSelectorTerms": [{"ownerID": "1" * 12}]}, "each term needs"),
    ({"capacityReservationSelectorTerms": [{"id": "cr-1", "ownerID": "1" * 12}]}, "with id cannot"),
    ({"placementGroupSelector": {}}, "either name or id"),
    ({"placementGroupSelector": {"name": "a", "id": "pg-1"}}, "either name or id"),
    ({"tags": {"": "a"}}, "cannot be empty"),
    ({"tags": {"kubernetes.io/cluster/shop": "owned"}}, "reserved"),
    ({"tags": {"eks:eks-cluster-name": "a"}}, "reserved"),
    ({"tags": {"karpenter.sh/nodeclaim": "a"}}, "reserved"),
    ({"tags": {"karpenter.k8s.aws/ec2nodeclass": "a"}}, "reserved"),
    (disk(volumeType="gp3"), "volumeSize or a snapshotID"),
    (disk(volumeSize="59001Gi"), "volumeSize"),
    (disk(volumeSize="500Mi"), "volumeSize"),
    (disk(volumeSize="1Gi", volumeInitializationRate=100), "needs a snapshotID"),
    ({"blockDeviceMappings": [{"rootVolume": True}] * 2}, "only one disk"),
    (kubelet(kubeReserved={"gpu": "1"}), "only keys"),
    (kubelet(systemReserved={"cpu": "-1"}), "negative"),
    (kubelet(evictionHard={"memory": "1%"}), "only keys"),
    (kubelet(evictionHard={"memory.available": "101%"}), "evictionHard"),
    (kubelet(evictionSoft={"pid.available": "1%"}), "also be in evictionSoftGracePeriod"),
    (kubelet(evictionSoftGracePeriod={"pid.available": "1m"}), "also be in evictionSoft"),
    (kubelet(imageGCHighThresholdPercent=50, imageGCLowThresholdPercent=50), "must be below"),
    (interfaces((0, 0, "efa-only")), "card 0, device 0"),
    (interfaces((0, 0, "interface"), (0, 0, "interface")), "cannot share"),
    (interfaces((0, 0, "interface"), (1, 0, "efa-only"), (1, 1, "efa-only")), "only one efa-only"),
    ({"connectionTracking": {}}, "at least one timeout"),
    ({"connectionTracking": {"udpTimeout": 61}}, "udpTimeout"),
    ({"metadataOptions": {"httpPutResponseHopLimit": 0}}, "httpPutResponseHopLimit"),
]


@pytest.fixture
async def create(control_plane):
    async with connect(control_plane.kubeconfig) as client:

        async def create(spec, kind=EC2_NODE_CLASS):
            return await client.create(kind, {"metadata": {"generateName": "row-"}, "spec": spec})

        yield create


@pytest.mark.parametrize("spec", ACCEPTED)
async def test_accepted_and_defaulted_as_our_types_are(create, spec):
    manifest = ec2_class(**spec)
    assert (await create(manifest["spec"])).spec == typed(EC2_NODE_CLASS, manifest).spec


@pytest.mark.parametrize(("spec", "complaint"), REFUSED)
async def test_refused(create, spec, complaint):
    with pytest.raises(Refused, match=complaint):
        await create(ec2_class(**spec)["spec"])


def test_the_types_hold_every_field():
    manifest = ec2_class(**EVERY_FIELD)
    assert json.loads(msgspec.json.encode(typed(EC2_NODE_CLASS, manifest).spec)) == manifest["spec"]


async def test_the_canary_group_serves_the_same_schemas(create):
    assert (await create(ec2_class(**EVERY_FIELD)["spec"], CANARY_EC2_NODE_CLASS)).spec.context == "context"
    assert (await create(node_class()["spec"], CANARY_KWOK_NODE_CLASS)).status.is_true("Ready")
    with pytest.raises(Refused, match="either role"):
        await create(ec2_class(role=None)["spec"], CANARY_EC2_NODE_CLASS)


def test_a_canary_gets_none_of_karpenters_definitions():
    assert [crd["metadata"]["name"] for crd in bundled.manifests("aws", canary=True)] == [
        "ec2nodeclasses.nodesmith.dev"
    ]
