from dataclasses import replace
from random import Random

import pytest

from nodesmith.api import keys
from nodesmith.api.core.selectors import satisfied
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


@pytest.mark.parametrize("seed", range(5))
def test_an_offering_is_allowed_just_when_its_nodes_labels_would_pass(seed):
    random = Random(seed)
    offerings = (*OFFERINGS, Offering("za", "spot", 3, labels={"rack": "2", "tier": "b"}))
    types = [replace(type_, labels={"tier": "a"}, offerings=offerings) for type_ in m.small_catalogue()]
    choices = {
        keys.INSTANCE_TYPE: [type_.name for type_ in types],
        keys.ZONE: ["za", "zb"],
        keys.CAPACITY_TYPE: ["spot", "on-demand"],
        "rack": ["1", "2"],
        "tier": ["a", "b"],
    }
    for _ in range(100):
        requirements = [
            {"key": key, "operator": random.choice(["In", "NotIn"]), "values": random.choices(choices[key], k=2)}
            for key in random.choices(list(choices), k=random.randint(1, 3))
        ]
        claim = m.typed(NODE_CLAIM, {"spec": {"requirements": requirements}})
        assert offerings_for(claim, types) == [
            (type_, offering)
            for offering in offerings
            for type_ in types
            if satisfied(claim.spec.requirements, type_.node_labels(offering))
        ]
