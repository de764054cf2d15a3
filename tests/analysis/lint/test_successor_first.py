"""What `lint` says of the annotation `successor-first`."""

import pytest

from nodesmith.analysis.lint.linter import lint
from nodesmith.api import keys
from nodesmith.api.unstructured import merged
from tests.support import manifests as m
from tests.support.analysis import services as s
from tests.support.cluster import model
from tests.support.cluster import random_cluster as r
from tests.support.inputs.sources import saved
from tests.support.sim.simulating import write_small_catalogue

WEB, OPTING = m.deployment("web", 1), m.deployment("web", 1, annotations=s.OPTED_IN)
ONE, NEVER = m.pdb("web", minAvailable=1), m.pdb("web", maxUnavailable=0)
RECREATE, BAD = {"spec": {"strategy": {"type": "Recreate"}}}, {keys.SUCCESSOR_FIRST: "yes"}
POOL_OPTING = m.pool(settings={"successor-first": "true"})
MOUNTING = m.deployment("web", 1, annotations=s.OPTED_IN, volumes=r.mounts("data"))
ROLLING = s.deployment("web", paused=True) | {"status": {"replicas": 2, "updatedReplicas": 1}}
RUNNING = model.ready_node("a", pods=[s.replica("web")])


def opting(pdb):
    return model.with_metadata(pdb, annotations=s.OPTED_IN)


CASES = {
    "offered": ([WEB, ONE], {"PdbNeverAllows": "or annotate the NodePool, PDB or pod"}),
    "offered to an idle workload": ([m.deployment("web", 0), NEVER], {"PdbNeverAllows": "or annotate the PDB or pod"}),
    "ruled out": ([merged(WEB, RECREATE), ONE], {"PdbNeverAllows": "or add replicas."}),
    "on the pod": ([OPTING, NEVER], {}),
    "on the PDB": ([m.deployment("web", 3), opting(m.pdb("web", minAvailable="100%"))], {}),
    "on the pool": ([WEB, ONE, POOL_OPTING], {}),
    "on the pool, for a tenant's never": ([WEB, NEVER, POOL_OPTING], {"PdbNeverAllows": "annotate the PDB or pod"}),
    "too few pods": ([OPTING, m.pdb("web", minAvailable=2)], {"PdbNeverAllows": "or add replicas."}),
    "recreated": ([merged(OPTING, RECREATE)], {"OptInHasNoEffect": "strategy is Recreate"}),
    "rollout": (
        [m.rollout("web", 1), opting(ONE)],
        {"PdbNeverAllows": "or add replicas.", "OptInHasNoEffect": "rollout/default/web, since it is no pod of a"},
    ),
    "stateful": (
        [m.stateful_set("web", 1), opting(ONE)],
        {"PdbNeverAllows": "or add replicas.", "OptInHasNoEffect": "no pod of a Deployment"},
    ),
    "volume": (
        [MOUNTING, r.volume_claim("data", accessModes=["ReadWriteOnce"])],
        {"OptInHasNoEffect": "only one node"},
    ),
    "volume not given": ([MOUNTING], {}),
    "rolling for now": ([ROLLING, *RUNNING, opting(s.pdb("web"))], {}),
    "Deployment not given": ([*RUNNING, opting(m.pdb("web", maxUnavailable=1))], {}),
    "bad on a template": ([m.deployment("web", 1, annotations=BAD)], {"BadAnnotation": "'yes' is not true or false"}),
    "bad on a PDB": ([model.with_metadata(m.pdb("x", maxUnavailable=1), annotations=BAD)], {"BadAnnotation": "'yes'"}),
    "misplaced": ([opting(WEB)], {"MisplacedAnnotation": "move it to spec.template.metadata.annotations"}),
}


@pytest.mark.parametrize("case", CASES)
def test_findings(tmp_path, case):
    objects, expected = CASES[case]
    findings = lint([saved(tmp_path, m.pool(), *objects)], write_small_catalogue(tmp_path))
    assert sorted(found.code for found in findings) == sorted(expected)
    assert all(expected[found.code] in f"{found.message}: {found.fix}." for found in findings)
