"""A Deployment with running pods, for the model."""

from nodesmith.api.core.pods import TEMPLATE_HASH
from tests.support import manifests as m
from tests.support.cluster import model


def running(app="web", replicas=1, *, spec=None, status=None, **options):
    """`[deployment, *pods]`. The pods are pending until a node is given them. Other keywords are `manifests.pod`'s."""
    deployment = m.deployment(app, replicas)
    deployment["spec"] |= spec or {}
    deployment["status"] = {"replicas": replicas, "updatedReplicas": replicas} | (status or {})
    pods = (m.pod(f"{app}-{n}", app=app, labels={TEMPLATE_HASH: "abc"}, **options) for n in range(replicas))
    return [deployment, *(model.pending(model.owned(pod, "ReplicaSet", f"{app}-abc")) for pod in pods)]


def closed_pdb(app="web", pods=1, annotations=None, **limit):
    """A PDB with all its pods healthy, which allows nothing."""
    status = {"expectedPods": pods, "currentHealthy": pods, "desiredHealthy": pods, "disruptionsAllowed": 0}
    return model.with_metadata(m.pdb(app, **limit), annotations=annotations or {}) | {"status": status}
