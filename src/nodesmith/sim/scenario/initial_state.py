"""What a scenario starts with: its world's timings, its nodes, and the pods on them."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import timedelta

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pods import TEMPLATE_HASH, Pod
from nodesmith.api.core.quantity import MEMORY, add_resources, format_quantity, format_resources, parse_resources
from nodesmith.api.core.workloads import Job, StatefulSet
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET, Kind
from nodesmith.api.meta import Json, Object
from nodesmith.api.unstructured import merged, owner_reference
from nodesmith.cluster.catalogue import canonical
from nodesmith.cluster.features import FEATURES
from nodesmith.cluster.pod_needs import pod_requests
from nodesmith.kube.port import Refused
from nodesmith.sim.cluster.cluster import SimCluster, give_claim
from nodesmith.sim.cluster.context import NodeBootSettings
from nodesmith.sim.cluster.workloads.jobs import INDEX
from nodesmith.sim.cluster.workloads.replicated import claim_volumes, replica_set_name
from nodesmith.sim.observer import USER
from nodesmith.sim.scenario.edits import find_target, parse_target, require
from nodesmith.sim.scenario.reading import Scenario, ScenarioLocation
from nodesmith.sim.scenario.schema import InitialNode

_PLACEABLE = (DEPLOYMENT, STATEFUL_SET, REPLICA_SET, kinds.JOB, kinds.POD)
_REVISION = "start"


def named_nodes(scenario: Scenario) -> Iterator[tuple[str, InitialNode, ScenarioLocation]]:
    numbers: Counter[str] = Counter()
    for index, given in enumerate(scenario.spec.nodes):
        stem = given.name or given.node_pool
        for _ in range(given.count):
            numbers[stem] += 1
            name = given.name if given.name and given.count == 1 else f"{stem}-{numbers[stem]}"
            yield name, given, scenario.location.at("nodes", index)


def add_initial_nodes(cluster: SimCluster, scenario: Scenario) -> None:
    """Adds the nodes and their pods, which need room but need not meet their rules. Raises InputError."""
    placed: Counter[str] = Counter()
    for name, given, location in named_nodes(scenario):
        with location.blamed_for(Refused):
            node = _add_node(cluster, name, given, location)
            load: dict[str, int] = {}
            for target, count in given.pods.items():
                spot = location.at("pods", target)
                kind, owner, ordinal = _find_owner(cluster, target, spot)
                for _ in range(count):
                    number = placed[owner.metadata.uid] if ordinal is None else ordinal
                    pod = _add_pod(cluster, kind, owner, number, node, spot)
                    placed[owner.metadata.uid] += 1
                    add_resources(load, pod_requests(pod.spec))
                    _check_room(node, load, spot)


def _find_owner(
    cluster: SimCluster, target: str, location: ScenarioLocation
) -> tuple[Kind[Object], Object, int | None]:
    """Also gives the ordinal, if the target names one pod of a StatefulSet."""
    kind, key = parse_target(cluster, target, location)
    stem, _, ordinal = key.rpartition("-")
    if (
        kind is kinds.POD
        and ordinal.isdecimal()
        and not cluster.get(kind, key)
        and (owner := cluster.get(STATEFUL_SET, stem))
    ):
        return STATEFUL_SET, owner, int(ordinal)
    return *find_target(cluster, target, location, _PLACEABLE), None


def _add_node(cluster: SimCluster, name: str, given: InitialNode, location: ScenarioLocation) -> Node:
    require(given.node_pool, cluster.server.all(kinds.NODE_POOL), "NodePool", location.at("nodePool"))
    if cluster.get(kinds.NODE, name) or cluster.get(kinds.NODE_CLAIM, name):
        raise location.at("name").fault(f"there is already a node named {name}")
    pool, cloud = cluster.server.all(kinds.NODE_POOL)[given.node_pool], cluster.provider
    types = {type_.name: type_ for type_ in cloud.types_of(pool.class_ref.name)}
    require(given.instance_type, types, "instance type", location.at("instanceType"))
    type_ = types[given.instance_type]
    require(given.zone, {offering.zone for offering in type_.offerings}, "zone", location.at("zone"))
    requirements = list(canonical(pool.spec.template.spec.requirements))
    on_zone = [r for r in requirements if r.key == keys.ZONE]
    offerings = sorted(type_.offerings, key=lambda offering: not all(r.admits(offering.zone) for r in on_zone))
    by_capacity_type = {o.capacity_type: o for o in reversed(offerings) if given.zone in ("", o.zone)}
    require(given.capacity_type or "''", by_capacity_type, "capacity type", location.at("capacityType"))
    template = cluster.server.body(kinds.NODE_POOL, pool.name)["spec"]["template"]
    from_catalogue = keys.WELL_KNOWN_LABELS.union(*(other.labels for other in types.values()))
    own = {r.key: r.values[0] for r in requirements if r.operator == "In" and r.key not in from_catalogue}
    own |= (pool.spec.template.metadata.labels or {}) | {keys.NODE_POOL: pool.name}
    meta = {
        "name": name,
        "creationTimestamp": format_time(cluster.clock.now() - timedelta(seconds=given.age)),
        "labels": own | type_.node_labels(by_capacity_type[given.capacity_type]) | given.labels,
        "annotations": (pool.spec.template.metadata.annotations or {}) | given.annotations,
    }
    capacity, allocatable = dict(type_.capacity), dict(type_.allocatable)
    if memory := cloud.real_memory(pool.class_ref.name, type_):
        capacity[MEMORY], allocatable[MEMORY] = memory
    allocatable |= cloud.boot.allocatable.get(type_.name, {})
    status = {"capacity": format_resources(capacity), "allocatable": format_resources(allocatable)}
    spec = {"taints": template["spec"].get("taints")}
    declared = {"declaredFeatures": list(FEATURES)}
    cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": meta, "spec": spec, "status": status | declared})
    give_claim(cluster, cluster.server.all(kinds.NODE)[name], pool)
    return cluster.server.all(kinds.NODE)[name]


def _add_pod(
    cluster: SimCluster, kind: Kind[Object], owner: Object, ordinal: int, node: Node, location: ScenarioLocation
) -> Pod:
    server = cluster.server
    spec = server.body(kind, owner.key)["spec"]
    if ordinal >= (wanted := spec.get("parallelism" if kind is kinds.JOB else "replicas", 1)):
        raise location.fault(f"more pods are placed than the {wanted} that {kind.name} {owner.key} has")
    created = server.body(kinds.NODE, node.name)["metadata"]["creationTimestamp"]
    conditions = [{"type": name, "status": "True", "lastTransitionTime": created} for name in ("PodScheduled", "Ready")]
    status = {"phase": "Running", "startTime": server.timestamp(), "conditions": conditions}
    if isinstance(owner, Pod):
        if owner.spec.node_name:
            raise location.fault(f"pod {owner.key} is on node {owner.spec.node_name} already")
        key = owner.key
        server.patch(kinds.POD, key, {"status": status}, USER, status=True)
        server.bind(key, node.name, USER)
    else:
        body = merged(spec["template"], _identity(cluster, kind, owner, ordinal))
        body = merged(body, {"metadata": {"creationTimestamp": created}, "spec": {"nodeName": node.name}})
        key = f"{owner.metadata.namespace}/{body['metadata']['name']}"
        if cluster.get(kinds.POD, key):
            raise location.fault(f"there is already a pod {key}")
        cluster.apply(body | {"apiVersion": "v1", "kind": "Pod", "status": status})
    pod = server.all(kinds.POD)[key]
    cluster.volumes.provision_for(pod, node)
    return pod


def _identity(cluster: SimCluster, kind: Kind[Object], owner: Object, ordinal: int) -> Json:
    """What the owner's controller would add to the template."""
    reference = owner_reference(kind, owner)
    meta: Json = {"name": f"{owner.name}-{ordinal}", "namespace": owner.metadata.namespace}
    if kind is DEPLOYMENT:  # its controller rebuilds the ReplicaSet that such pods imply
        name = replica_set_name(owner.name, _REVISION)
        between = {"kind": REPLICA_SET.name, "name": name, "uid": f"of-{owner.metadata.uid}"}
        reference |= between
        meta |= {"name": f"{between['name']}-{ordinal}", "labels": {TEMPLATE_HASH: _REVISION}}
    if isinstance(owner, Job) and owner.spec.backoff_limit_per_index is not None:
        meta["annotations"] = {INDEX: str(ordinal)}
    spec = claim_volumes(cluster.server, owner, meta["name"], USER) if isinstance(owner, StatefulSet) else {}
    return {"metadata": meta | {"ownerReferences": [reference]}, "spec": spec}


def _check_room(node: Node, load: dict[str, int], location: ScenarioLocation) -> None:
    room = parse_resources(node.status.allocatable)
    for resource, amount in load.items():
        if amount > room.get(resource, 0):
            needed, has = (format_quantity(n, resource) for n in (amount, room.get(resource, 0)))
            raise location.fault(f"the pods on node {node.name} ask for {needed} {resource} or more, and it has {has}")


def finite(seconds: float) -> float | None:
    return None if seconds == math.inf else seconds


def apply_world(cluster: SimCluster, scenario: Scenario, startup_keys: Iterable[str]) -> None:
    """Sets the scenario's timings and sizes on the cluster. Raises InputError.

    `startup_keys` are those of every startup taint that a pool or claim will have.
    """
    world, location, timings = scenario.spec.world, scenario.location.at("world"), cluster.timings
    timings.pod_start, timings.pod_stop, timings.termination = world.pod_start, world.pod_stop, world.node_termination
    waits = dict.fromkeys(startup_keys, world.startup_taints)
    for key in world.startup_taints_by_key:
        require(key, waits, "startup taint", location.at("startupTaintsByKey", key))
    sizes = {}
    for name, amounts in world.allocatable.items():
        require(name, [t.name for t in cluster.provider.types], "instance type", location.at("allocatable", name))
        with location.at("allocatable", name).blamed_for(ValueError):
            sizes[name] = parse_resources(amounts)
    by_key = {key: finite(wait) for key, wait in (waits | world.startup_taints_by_key).items()}
    agents = by_key if world.startup_taints_by_key else finite(world.startup_taints)
    cluster.provider.boot = NodeBootSettings(world.node_boot, startup_taint_seconds=agents, allocatable=sizes)
