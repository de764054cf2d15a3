"""Running `simulate` on manifests that a test builds."""

import json

from nodesmith.api import keys
from nodesmith.api.core.duration import parse_duration
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.sim.run import simulate
from tests.support import manifests as m

SPOT_SHARE = 0.5


def write_small_catalogue(folder):
    """s2 to s16 in three zones, on demand and on spot, in kwok's format."""

    def offering(price, capacity_type):
        return {
            "Price": price,
            "Requirements": [m.among(keys.ZONE, *m.ZONES), m.among(keys.CAPACITY_TYPE, capacity_type)],
        }

    types = [
        {
            "name": name,
            "architecture": "amd64",
            "operatingSystems": ["linux"],
            "resources": {"cpu": name[1:], "memory": f"{4 * int(name[1:])}Gi"},
            "offerings": [offering(price, keys.ON_DEMAND), offering(price * SPOT_SHARE, keys.SPOT)],
        }
        for name, price in m.PRICES.items()
    ]
    (path := folder / "catalogue.txt").write_text(json.dumps(types))
    return path


def scenario(*steps, **spec):
    return {"apiVersion": "nodesmith.dev/v1alpha1", "kind": "Scenario", "spec": {"steps": list(steps), **spec}}


def keeping_pool(name="default", capacity_type=keys.ON_DEMAND, **options):
    """It buys, and never consolidates."""
    return m.pool(name, m.among(keys.CAPACITY_TYPE, capacity_type), after="Never", **options)


def run(folder, *manifests, span="20m", ec2=False, **options):
    (path := folder / "in.yaml").write_text(dump_documents(manifests))
    catalogue = None if ec2 else write_small_catalogue(folder)
    return simulate([path], duration=span and parse_duration(span), catalogue=catalogue, **options)


def moments(outcome, event):
    return [moment for moment in outcome.timeline if moment.event == event]


def types_of(outcome):
    return sorted(node.instance_type for node in outcome.nodes)
