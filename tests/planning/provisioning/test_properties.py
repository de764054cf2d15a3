"""What holds of every plan, on seeded pools and workloads. NODESMITH_PLAN_SEEDS sets how many."""

import json
import os
import subprocess
import sys

import pytest

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support.cluster.model import replicas
from tests.support.planning.plans import CHECKS, Judge, ScenarioMaker, claims_for, plan_for

SEEDS = range(int(os.environ.get("NODESMITH_PLAN_SEEDS", 60)))
PRINT_PLANS = """
from tests.support.planning.plans import ScenarioMaker, claims_for
for seed in range(60):
    plan = ScenarioMaker(seed).scenario().plan()
    print(claims_for(plan), [[state.pod.key for state in launch.pods] for launch in plan.launches])
    print([(item.pod.key, item.reasons) for item in plan.unschedulable])
"""


@pytest.mark.parametrize("seed", SEEDS)
def test_the_judge_finds_no_fault(seed):
    judge = Judge(seed)
    assert {check.__name__: faults for check in CHECKS if (faults := check(judge))} == {}


def test_plans_do_not_depend_on_the_hash_seed(pytestconfig):
    def printed(hash_seed):
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-c", PRINT_PLANS], env=env, cwd=pytestconfig.rootpath)

    assert printed("1") == printed("2")


@pytest.mark.control_plane(controllers=[])
def test_the_api_server_accepts_the_claims(control_plane):
    plans = [ScenarioMaker(seed).scenario().plan() for seed in range(40)]
    crowded = m.pool(
        "p" * 63,
        {"key": "rank", "operator": "Gte", "values": ["3"]},
        {"key": "shade", "operator": "Exists", "minValues": 2},
        {"key": "absent", "operator": "DoesNotExist"},
        m.among("beta.kubernetes.io/arch", "amd64"),
        m.among(keys.ZONE, *m.ZONES, minValues=2),
        labels={f"label{number}": "" for number in range(100)},
        template={"startupTaints": [{"key": "wait", "effect": "NoExecute"}], "terminationGracePeriod": "1h"},
    )
    plans.append(plan_for(crowded, replicas("a", 3, topologySpreadConstraints=[m.spread("a", keys.ZONE)])))
    claims = [claim for plan in plans for claim in claims_for(plan)]
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": claims})
    accepted = control_plane.kubectl("create", "--dry-run=server", "-o", "name", "-f", "-", stdin=listing)
    assert plans[-1].launches
    assert len(accepted.splitlines()) == len(claims) > 100
