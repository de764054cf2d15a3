"""Each number is what Karpenter v1.14.1 gives for the same spec."""

import pytest

from nodesmith.api.aws.drift_hash import class_hash
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from tests.support.aws.ec2_classes import EVERY_FIELD, ec2_class
from tests.support.manifests import typed


def hashed(ca_bundle="Y2E=", **spec):
    return class_hash(typed(EC2_NODE_CLASS, ec2_class(**spec)).spec, ca_bundle)


def sized(size):
    return {"blockDeviceMappings": [{"ebs": {"volumeSize": size}}]}


def grace(duration):
    return {"kubelet": {"evictionSoftGracePeriod": {"pid.available": duration}}}


KNOWN = [
    ({}, "2753862596617700579"),
    (EVERY_FIELD, "1284098945537803845"),
    ({"role": None, "instanceProfile": "mine", "amiFamily": "Custom"}, "6787625061692566064"),
    ({"amiSelectorTerms": [{"alias": "bottlerocket@v1.40.0"}]}, "7378835309373487375"),
    ({"tags": {}, "kubelet": {}, "blockDeviceMappings": [], "userData": "", "cpuOptions": {}}, "5184669183413611693"),
    ({"kubelet": {"maxPods": 0, "clusterDNS": [], "evictionMaxPodGracePeriod": -1}}, "17119245177061026588"),
    ({"placementGroupSelector": {"id": "pg-1"}, "userData": "é ☃"}, "7612927328646474141"),
    (grace("0s"), "3505561665034025773"),
    (sized("2048Gi"), "6978669178796717321"),
    (sized("2000G"), "16788666815317017688"),
    (sized("1500G"), "12618125345798155583"),
]


@pytest.mark.parametrize(("spec", "expected"), KNOWN)
def test_it_is_karpenters(spec, expected):
    assert hashed(**spec) == expected


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({}, {"subnetSelectorTerms": [{"id": "subnet-1"}], "amiSelectorTerms": [{"alias": "al2023@v1"}]}),
        ({}, {"amiFamily": "AL2023", "ipPrefixCount": 2, "metadataOptions": {"httpTokens": "required"}}),
        (sized("1024Gi"), sized("1Ti")),
        (grace("90s"), grace("1m30s")),
    ],
)
def test_selectors_and_spelling_do_not_count(one, other):
    assert hashed(**one) == hashed(**other)


def test_the_clusters_ca_counts():
    assert hashed("b2xk") != hashed("bmV3")
