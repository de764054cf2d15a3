"""A `Cluster` model built straight from manifests, for tests of the rules and the planners.

    cluster = build(ready_node("a", "s4", pods=replicas("web", 2, "1")), replicas("api", 3, "500m"))

Manifests may be nested in lists. By default it is the small world of tests/support/manifests.py.
"""

import copy
from datetime import UTC, datetime, timedelta

from nodesmith.api import keys, kinds
from nodesmith.api.core.quantity import format_resources
from nodesmith.api.karpenter import NodeClassRef
from nodesmith.cluster.model import Change, Cluster
from tests.support import manifests as m

NOW = datetime(2026, 1, 6, 12, tzinfo=UTC)
CLASS = NodeClassRef(**m.CLASS_REF)
CLASS_LABEL = {keys.class_label(CLASS.group, CLASS.kind): CLASS.name}
KINDS = {kind.name: kind for kind in (*kinds.WATCHED, kinds.NODE_OVERLAY)}
SMALL = m.small_catalogue()


def build(*manifests, types=SMALL, pool="default", unavailable=(), now=NOW):
    """The default pool is left out if the manifests have a pool, or with `pool=None`."""
    manifests = list(flat(manifests))
    if pool and not any(manifest["kind"] == "NodePool" for manifest in manifests):
        manifests.append(m.pool(pool))
    cluster = Cluster()
    cluster.catalogues.update({CLASS: types})
    cluster.catalogues.unavailable = frozenset(unavailable)
    apply(cluster, manifests, now=now)
    return cluster


def apply(cluster, *manifests, now=None):
    cluster.catch_up(map(change, flat(manifests)), now or cluster.now)


def remove(cluster, *manifests):
    cluster.catch_up((change(manifest)._replace(object=None) for manifest in flat(manifests)), cluster.now)


def change(manifest):
    kind, meta = KINDS[manifest["kind"]], manifest["metadata"]
    obj = m.typed(kind, manifest | {"metadata": {"uid": f"{kind.name}-{meta['name']}"} | meta})
    return Change(kind, obj.key, obj)


def flat(manifests):
    for item in manifests:
        yield from [item] if isinstance(item, dict) else flat(item)


def stamp(seconds=0):
    """The time that many seconds from NOW, as the API writes it."""
    return (NOW + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def conditions(*types, since=-3600):
    return [{"type": type_, "status": "True", "reason": type_, "lastTransitionTime": stamp(since)} for type_ in types]


# Pods


def pending(pod):
    """The pod once the scheduler has found no node for it."""
    refused = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    return pod | {"status": {"phase": "Pending", "conditions": [refused]}}


def bound(pod, node_name):
    """The pod, running and Ready on the node."""
    status = {"phase": "Running", "startTime": stamp(-3600), "conditions": conditions("PodScheduled", "Ready")}
    return pod | {"spec": pod["spec"] | {"nodeName": node_name}, "status": status}


def owned(pod, kind, name):
    owner = {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": f"{kind}-{name}", "controller": True}
    return with_metadata(pod, ownerReferences=[owner])


def replicas(app, count, cpu="100m", *, first=0, owner="ReplicaSet", **options):
    """Pending pods named `APP-0`, `APP-1`, ... Other keywords are those of `manifests.pod`."""
    pods = (m.pod(f"{app}-{number}", cpu, app=app, **options) for number in range(first, first + count))
    return [pending(owned(pod, owner, app)) for pod in pods]


def deleting(manifest, seconds=0):
    """`seconds` is how far from NOW its deletion timestamp lies."""
    return with_metadata(manifest, deletionTimestamp=stamp(seconds))


def with_metadata(manifest, **fields):
    return manifest | {"metadata": manifest["metadata"] | fields}


# Nodes


def plain_node(name, cpu="4", *, labels=None, allocatable=None, **spec):
    """A Ready node that is not ours. Other keywords go into its spec."""
    size = {"cpu": cpu, "memory": "16Gi", "pods": "110"} | (allocatable or {})
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {keys.HOSTNAME: name} | (labels or {})},
        "spec": spec,
        "status": {"capacity": size, "allocatable": dict(size), "conditions": conditions("Ready")},
    }


def ready_node(
    name,
    instance_type="s4",
    *,
    pool="default",
    zone="za",
    capacity_type=keys.ON_DEMAND,
    pods=(),
    labels=None,
    annotations=None,
    taints=(),
    age=3600,
    types=SMALL,
):
    """`[claim, node, *pods]`: an initialized claim and its node, both with this name, and the pods bound to it."""
    type_ = next(type_ for type_ in types if type_.name == instance_type)
    offering = next(o for o in type_.offerings if (o.zone, o.capacity_type) == (zone, capacity_type))
    labels = type_.node_labels(offering) | CLASS_LABEL | {keys.NODE_POOL: pool} | (labels or {})
    meta = {"name": name, "creationTimestamp": stamp(-age), "labels": labels, "annotations": annotations or {}}
    sizes = {"capacity": format_resources(type_.capacity), "allocatable": format_resources(type_.allocatable)}
    stages = conditions("Launched", "Registered", "Initialized", "Ready", since=-age)
    requirements = [m.among(keys.INSTANCE_TYPE, instance_type)]
    claim = {
        "apiVersion": "karpenter.sh/v1",
        "kind": "NodeClaim",
        "metadata": meta,
        "spec": {
            "nodeClassRef": m.CLASS_REF,
            "expireAfter": "Never",
            "requirements": requirements,
            "taints": [*taints],
        },
        "status": {"nodeName": name, "providerID": f"test://{name}", "conditions": stages, **sizes},
    }
    node_labels = labels | {keys.HOSTNAME: name, keys.REGISTERED: "true", keys.INITIALIZED: "true"}
    node = {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": meta | {"labels": node_labels},
        "spec": {"providerID": f"test://{name}", "taints": [*taints]},
        "status": {"conditions": conditions("Ready", since=-age), **sizes},
    }
    return [copy.deepcopy(claim), copy.deepcopy(node), *(bound(pod, name) for pod in flat(pods))]
