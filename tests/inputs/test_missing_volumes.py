"""What stands in for a PersistentVolume that the input lacks."""

import pytest

from nodesmith.api import keys, kinds
from tests.support import manifests as m
from tests.support.inputs.sources import loaded

MOUNT = [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]


@pytest.mark.parametrize(("used_in", "tied_to"), [(["za"], ("za",)), (["za", "zb"], None), ([""], None)])
def test_it_is_in_the_zone_of_its_pods_if_they_run_in_one(tmp_path, used_in, tied_to):
    nodes = [
        {"apiVersion": "v1", "kind": "Node", "metadata": {"name": zone, "labels": {keys.ZONE: zone}}}
        for zone in ("za", "zb")
    ]
    pods = [m.pod(f"db-{zone}x", volumes=MOUNT, nodeName=zone) for zone in used_in]
    [volume] = loaded(tmp_path, m.pool(), *nodes, *pods).all(kinds.VOLUME)
    required = volume.spec.node_affinity and volume.spec.node_affinity.required
    assert (required and required.node_selector_terms[0].match_expressions[0].values) == tied_to
