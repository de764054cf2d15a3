from dataclasses import replace
from random import Random

import pytest

from nodesmith.cluster.needs import Constraints
from nodesmith.scheduling.filter_index import NodeFilterIndex
from nodesmith.scheduling.rules import fixed_refusal
from tests.support.cluster import model
from tests.support.cluster.random_cluster import Maker


@pytest.mark.parametrize("seed", range(10))
def test_it_admits_just_the_nodes_that_the_rules_do(seed):
    maker = Maker(Random(seed), "any", nodes=12)
    cluster = model.build([maker.node(name) for name in maker.node_names], [maker.pod(f"p{n}") for n in range(30)])
    shapes = [node.shape for node in cluster.nodes.values()]
    index, verdicts = NodeFilterIndex(shapes), set()
    for needs in (state.cls.needs for state in cluster.pods.all.values()):
        for rules in (needs.required, Constraints(heeds_soft_taints=True), *needs.preferences):
            admitted = [fixed_refusal(needs, rules, shape) is None for shape in shapes]
            assert index.admitting(needs, rules).tolist() == admitted
            verdicts.update(admitted)
    assert verdicts == {True, False}


@pytest.mark.parametrize("seed", range(10))
def test_a_revised_index_answers_as_a_new_one_would(seed):
    maker = Maker(random := Random(seed), "any", nodes=12)
    cluster = model.build([maker.node(name) for name in maker.node_names], [maker.pod(f"p{n}") for n in range(30)])
    shapes = [node.shape for node in cluster.nodes.values()]
    before, after = (random.sample(shapes, random.randint(0, len(shapes))) for _ in range(2))
    after += [replace(shape, cordoned=not shape.cordoned) for shape in before[:2]]
    revised, new = NodeFilterIndex(before).revised(after), NodeFilterIndex(after)
    for cls in {state.cls for state in cluster.pods.all.values()}:
        assert revised.admitting_any([cls]).tolist() == new.admitting_any([cls]).tolist()
