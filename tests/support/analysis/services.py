"""Dumped Deployments with their pods, for the questions about starting a successor first."""

from datetime import timedelta

import msgspec

from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import TEMPLATE_HASH
from nodesmith.api.unstructured import merged
from nodesmith.planning.rules.detached import detaching
from tests.support import manifests as m
from tests.support.cluster import model

HASH = "acme5d8"
OPTED_IN = {keys.SUCCESSOR_FIRST: "true"}


def deployment(app, replicas=1, **spec):
    status = {"replicas": replicas, "updatedReplicas": replicas}
    return merged(m.deployment(app, replicas), {"metadata": {"uid": f"uid-{app}"}, "spec": spec, "status": status})


def replica(app, number=0, cpu="1", **options):
    pod = m.pod(f"{app}-{number}", cpu, app=app, labels={TEMPLATE_HASH: HASH}, **options)
    return model.owned(pod, "ReplicaSet", f"{app}-{HASH}")


def detached(app, number=0, cpu="1"):
    """It was detached a minute ago, and has nine more."""
    pod, owner = replica(app, number, cpu), m.typed(kinds.DEPLOYMENT, deployment(app))
    patch = detaching(m.typed(kinds.POD, pod), owner, 1, model.NOW - timedelta(minutes=1), timedelta(minutes=10))
    return merged(pod, {"metadata": msgspec.to_builtins(patch, builtin_types=())})


def pdb(app, pods=1, annotations=None, **limit):
    """It allows nothing, and all its pods are healthy."""
    status = {"expectedPods": pods, "currentHealthy": pods, "desiredHealthy": pods, "disruptionsAllowed": 0}
    written = m.pdb(app, **(limit or {"minAvailable": pods}))
    return model.with_metadata(written, annotations=annotations or {}) | {"status": status}
