"""The steps that a user could do with kubectl, and resolving the names in them. Bad ones raise InputError."""

import math
from collections.abc import Collection, Mapping, Sequence

from nodesmith.api import keys, kinds
from nodesmith.api.core.autoscalers import Autoscaler
from nodesmith.api.core.cron_jobs import CronJob
from nodesmith.api.core.duration import NEVER
from nodesmith.api.core.pod_defaults import LimitRange, RuntimeClass
from nodesmith.api.karpenter import NodePool, PoolOrClass
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET, Kind
from nodesmith.api.meta import Json, Object
from nodesmith.api.reasons import some
from nodesmith.api.unstructured import merged
from nodesmith.api.validation import pool_problems
from nodesmith.files.faults import suggestion
from nodesmith.inputs.items import InputObject, first_problem
from nodesmith.inputs.stand_ins import scale_name
from nodesmith.inputs.workloads import is_shape_only
from nodesmith.kube.port import Refused
from nodesmith.sim.cluster.cluster import SimCluster, apply_items, check_pod_times
from nodesmith.sim.observer import USER
from nodesmith.sim.scenario import schema
from nodesmith.sim.scenario.reading import LoadedStep, ScenarioLocation, StepOccurrence

Targeted = schema.Patch | schema.Scale | schema.Rollout | schema.RunJob | schema.Delete
_COPY_OF = f"{keys.OWN_PREFIX}copy-of"
Applied = Mapping[LoadedStep, Sequence[InputObject]]


def edit(cluster: SimCluster, occurrence: StepOccurrence, applied: Applied) -> str:
    """Does an `apply` or a step with a target, and says what it did. Raises InputError."""
    action, location = occurrence.entry.action, occurrence.entry.location
    with location.blamed_for(Refused):
        match action:
            case schema.Patch():
                return _patch(cluster, action, location)
            case schema.Scale():
                return _scale(cluster, action, occurrence.number, location)
            case schema.Rollout():
                return _roll_out(cluster, action, location)
            case schema.RunJob():
                return _run_job(cluster, action, location)
            case schema.Delete():
                kind, found = find_target(cluster, action.target, location.at("target"))
                cluster.delete(kind, found.key)
                return f"delete {action.target}"
    items = applied[occurrence.entry]
    apply_items(cluster, items)
    return f"apply {some(f'{item.kind.name.lower()}/{item.key}' for item in items) or 'nothing'}"


def _patch(cluster: SimCluster, action: schema.Patch, location: ScenarioLocation) -> str:
    kind, found = find_target(cluster, action.target, location.at("target"))
    if not isinstance(action.merge.get("metadata", {}), dict):
        raise location.at("merge", "metadata").fault("expected a mapping")
    patched = cluster.server.patch(kind, found.key, action.merge, USER)
    if cluster.get(kind, found.key):  # removing its last finalizer may have ended it
        check_pod_times(kind, cluster.server.body(kind, found.key))
    if "status" in action.merge:
        cluster.server.patch(kind, found.key, {"status": action.merge["status"]}, USER, status=True)
    had = found.unsupported if isinstance(found, PoolOrClass) else {}
    for path, why in patched.unsupported.items() if isinstance(patched, PoolOrClass) else ():
        if path not in had:
            raise location.at("merge").fault(f"{path}: {why}")
    if isinstance(patched, NodePool) and (problems := pool_problems(patched)):
        raise location.at("merge").fault(problems[0])
    if len({pool.spec.replicas is None for pool in (found, patched) if isinstance(pool, NodePool)}) > 1:
        raise location.at("merge").fault("spec.replicas: it cannot be added to or removed from an existing pool")
    if isinstance(patched, CronJob | Autoscaler | LimitRange | RuntimeClass) and (bad := first_problem(patched)):
        raise location.at("merge", *bad[0]).fault(bad[1])
    cluster.autoscalers.settle()
    return f"patch {action.target}"


def _scale(cluster: SimCluster, action: schema.Scale, number: int, location: ScenarioLocation) -> str:
    scalable = (DEPLOYMENT, STATEFUL_SET, REPLICA_SET, kinds.JOB, kinds.NODE_POOL, kinds.CAPACITY_BUFFER)
    kind, found = find_target(cluster, action.target, location.at("target"), scalable)
    if isinstance(found, NodePool) and found.spec.replicas is None:
        raise location.at("target").fault(f"NodePool {found.name} has no replicas, so its size follows its pods")
    replicas = action.replicas if isinstance(action.replicas, int) else action.replicas[number % len(action.replicas)]
    cluster.scale(found.key, replicas, kind)
    held: int = cluster.server.body(kind, found.key)["spec"].get("replicas", replicas)
    return f"scale {action.target} to {replicas}" + f", which its autoscaler makes {held}" * (held != replicas)


def _roll_out(cluster: SimCluster, action: schema.Rollout, location: ScenarioLocation) -> str:
    rolling = DEPLOYMENT, STATEFUL_SET, kinds.DAEMON_SET
    kind, found = find_target(cluster, action.target, location.at("target"), rolling)
    if not action.image:
        cluster.restart(found.key, kind)
        return f"roll out {action.target}"
    first, *others = cluster.server.body(kind, found.key)["spec"]["template"]["spec"]["containers"]
    template = {"spec": {"containers": [first | {"image": action.image}, *others]}}
    cluster.server.patch(kind, found.key, {"spec": {"template": template}}, USER)
    return f"roll out {action.target} with image {action.image}"


def job_from(original: Json, action: schema.RunJob) -> Json:
    """Returns the copy that the step runs. It has the original's owner, such as a CronJob."""
    meta, seconds = original["metadata"], action.run_time
    own = {"name": action.name or None, "generateName": None if action.name else f"{meta['name']}-"}
    kept = {name: meta.get(name) for name in ("namespace", "labels", "ownerReferences")}
    sizes = {"parallelism": action.parallelism, "completions": action.completions}
    spec: Json = {"suspend": None, "selector": None} | {name: size for name, size in sizes.items() if size}
    if seconds is not None:
        text = NEVER if seconds == math.inf else f"{seconds:.3f}".rstrip("0").rstrip(".") + "s"
        spec["template"] = {"metadata": {"annotations": {keys.RUN_TIME: text}}}
    head = {"apiVersion": kinds.JOB.api_version, "kind": kinds.JOB.name, "metadata": merged({}, own | kept)}
    return head | {"spec": merged(original["spec"], spec)}


def _run_job(cluster: SimCluster, action: schema.RunJob, location: ScenarioLocation) -> str:
    """Completed copies go, as under a history limit, or a week's runs would slow every plan."""
    for job in cluster.all(kinds.JOB):
        if _COPY_OF in job.metadata.annotations and job.status.is_true("Complete"):
            cluster.delete(kinds.JOB, job.key)
    return f"run job/{_copy_job(cluster, action, location).key}"


def try_job(cluster: SimCluster, action: schema.RunJob, location: ScenarioLocation) -> None:
    """Makes the copy and deletes it, as on a cluster that is not running none would ever end. Raises InputError."""
    with location.blamed_for(Refused):
        cluster.delete(kinds.JOB, _copy_job(cluster, action, location).key)


def _copy_job(cluster: SimCluster, action: schema.RunJob, location: ScenarioLocation) -> Object:
    _, original = find_target(cluster, action.target, location.at("target"), [kinds.JOB])
    body = job_from(cluster.server.body(kinds.JOB, original.key), action)
    body["metadata"]["annotations"] = {_COPY_OF: original.name}
    if cluster.get(kinds.JOB, f"{original.metadata.namespace}/{action.name}"):  # the earlier one may still be running
        body = merged(body, {"metadata": {"name": None, "generateName": f"{action.name}-"}})
    return cluster.server.create(kinds.JOB, body, USER)


_SHORT_NAMES = {
    "deploy": "deployment",
    "sts": "statefulset",
    "ds": "daemonset",
    "rs": "replicaset",
    "pdb": "poddisruptionbudget",
    "pvc": "persistentvolumeclaim",
    "ns": "namespace",
    "cj": "cronjob",
    "hpa": "horizontalpodautoscaler",
}


def parse_target(cluster: SimCluster, target: str, location: ScenarioLocation) -> tuple[Kind[Object], str]:
    """Reads `KIND/NAME` or `KIND/NAMESPACE/NAME` as a kind and a key."""
    word, *names = target.split("/")
    served = [kind for kind in cluster.server.kinds if kind is not kinds.EVENT]
    word = _SHORT_NAMES.get(word.lower(), word.lower())
    kind = next((kind for kind in served if word in (kind.name.lower(), kind.plural)), None)
    if kind is None and (found := _stand_in_for(cluster, word, names)):
        return found
    if kind is None or not all(names) or len(names) not in (1, 1 + kind.namespaced):
        hint = "" if kind else suggestion(word, (kind.name.lower() for kind in served))
        raise location.fault(f"{target!r} is not KIND/NAME or KIND/NAMESPACE/NAME of a simulated kind{hint}")
    return kind, "/".join(["default", *names] if kind.namespaced and len(names) == 1 else names)


def _stand_in_for(cluster: SimCluster, word: str, names: Sequence[str]) -> tuple[Kind[Object], str] | None:
    """Finds the workload that stands in for an object of another kind, such as `rollout/NAME`."""
    wanted = "/".join([word, *(["default"] if len(names) == 1 else []), *names])
    for kind in (DEPLOYMENT, STATEFUL_SET, kinds.DAEMON_SET, kinds.JOB, kinds.CRON_JOB):
        for found in cluster.server.all(kind).values():
            if keys.STANDS_FOR in found.metadata.annotations and scale_name(kind, found) == wanted:
                return kind, found.key
    return None


def find_target(
    cluster: SimCluster, target: str, location: ScenarioLocation, allowed: Sequence[Kind[Object]] = ()
) -> tuple[Kind[Object], Object]:
    kind, key = parse_target(cluster, target, location)
    if allowed and kind not in allowed:
        raise location.fault(f"this takes a {' or '.join(other.name for other in allowed)}, not a {kind.name}")
    if (found := cluster.get(kind, key)) is None:
        known, name = cluster.server.all(kind), key.rpartition("/")[2]
        elsewhere = [other for other in known if other.rpartition("/")[2] == name]
        hint = f"; did you mean {kind.name.lower()}/{elsewhere[0]}?" if elsewhere else suggestion(key, known)
        raise location.fault(f"there is no {kind.name} {key} at that time{hint}")
    if kind is DEPLOYMENT and is_shape_only(found):
        raise location.fault(f"the snapshot has only the outline of Deployment {key}; add its manifest with -f")
    return kind, found


def require(name: str, known: Collection[str], what: str, location: ScenarioLocation) -> None:
    """Raises InputError if the name is not among the known ones. An empty name is no reference."""
    if name and name not in known:
        names = sorted(known)
        choices = f"; the choices are {', '.join(names)}" if 0 < len(names) <= 6 else suggestion(name, names)
        raise location.fault(f"there is no {what} {name}{choices}")
