from dataclasses import replace

import pytest

from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.cluster.catalogue import Offering, offerings_for
from tests.support import manifests as m

OFFERINGS = (Offering("za", "on-demand", 1), Offering("zb", "on-demand", 2, labels={"rack": "1"}))


@pytest.mark.parametrize(
    ("key", "operator", "values", "zones"),
    [
        ("rack", "In", ["1"], ["zb"]),
        ("rack", "Exists", [], ["zb"]),
        ("rack", "NotIn", ["1"], ["za"]),
        ("team", "In", ["a"], ["za", "zb"]),
    ],
)
def test_a_label_that_only_some_offerings_carry(key, operator, values, zones):
    claim = m.typed(NODE_CLAIM, {"spec": {"requirements": [{"key": key, "operator": operator, "values": values}]}})
    type_ = replace(m.small_catalogue()[0], offerings=OFFERINGS)
    assert [offering.zone for _, offering in offerings_for(claim, [type_])] == zones
