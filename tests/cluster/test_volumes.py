"""What a pod's volumes mean for it, and for the pod that would replace it."""

import pytest

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support import model
from tests.support import random_cluster as r

SCRATCH = [{"name": "v", "ephemeral": {"volumeClaimTemplate": {"spec": {"storageClassName": "fast"}}}}]


def where(key, *values):
    return {"matchExpressions": [m.among(key, *values)]}


@pytest.mark.parametrize(
    ("terms", "local"),
    [
        ([where(keys.HOSTNAME, "a")], True),
        ([where(keys.HOSTNAME, "short-name")], True),
        ([where("topology.topolvm.io/node", "i-0123")], True),
        ([where("storage.example.com/machine", "a")], True),
        ([where(keys.HOSTNAME, "a", "b")], False),
        ([where(keys.HOSTNAME, "a"), r.in_zone("za")], False),
        ([r.in_zone("za")], False),
        ([], False),
    ],
)
def test_a_lasting_volume_is_local_if_one_host_alone_can_reach_it(terms, local):
    pods = [m.pod("p", volumes=SCRATCH), m.pod("q", volumes=r.mounts("data"))]
    volumes = [r.bound_volume(name, *terms) for name in ("p-v", "data")]
    states = model.build(model.ready_node("a", pods=pods), volumes).pods.all
    assert states["default/q"].volumes.local is local
    assert not states["default/p"].volumes.local
