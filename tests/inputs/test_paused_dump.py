"""A dump in which a pool shows a pause."""

import pytest

from nodesmith.api.pause import Pause, with_entry
from nodesmith.inputs.objects import DEFAULT_START as NOW
from nodesmith.sim.setup import read_setup
from tests.support import manifests as m
from tests.support.inputs.sources import loaded, saved, told

SWITCH = {"apiVersion": "v1", "kind": "ConfigMap", **with_entry("", Pause(1, "ann", NOW))}
POOL = m.pool() | {"status": {"conditions": [{"type": "Paused", "status": "True", "reason": "Paused"}]}}


@pytest.mark.parametrize("switch", [[], [SWITCH]])
def test_plan_and_simulate_go_by_the_switch_and_say_when_it_is_missing(tmp_path, switch):
    objects, warnings = [m.node_class(), POOL, *switch], []
    source, setup = loaded(tmp_path, *objects), read_setup([saved(tmp_path, *objects)], None, warnings.append)
    heeded = [source.cluster.pause_of("default") is not None, any(i.kind.name == "ConfigMap" for i in setup.items)]
    said = [told(source, "is ignored: default"), any("is ignored: default" in warning for warning in warnings)]
    assert (heeded, said) == ([bool(switch)] * 2, [not switch] * 2)
