"""A whole cluster in virtual time, and what a user can do to it with kubectl."""

from collections.abc import Sequence
from datetime import timedelta
from random import Random

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import DETACHED
from nodesmith.api.core.nodes import Node
from nodesmith.api.core.pod_defaults import with_defaults
from nodesmith.api.karpenter import NodeClaim, NodeClass, NodePool
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.pause import Pause, scope_of, with_entry
from nodesmith.api.unstructured import mapping_at, merged, over_the_wire, without_nulls
from nodesmith.cluster.catalogue import InstanceType
from nodesmith.files.errors import InputError
from nodesmith.files.faults import fault_from
from nodesmith.inputs.items import InputObject, pod_spec_path
from nodesmith.inputs.objects import claim_of, marks_of_launch, running_node
from nodesmith.kube.clock import Clock
from nodesmith.kube.port import Refused
from nodesmith.planning.rules.rolls import halt_of
from nodesmith.sim.apiserver import admission
from nodesmith.sim.apiserver.admission import AdmissionWebhooks
from nodesmith.sim.apiserver.client import SimClient, SimNetwork
from nodesmith.sim.apiserver.server import ApiServer, view_of
from nodesmith.sim.cluster.cloud import SimCloud
from nodesmith.sim.cluster.context import NodeBootSettings, SimContext, Timings
from nodesmith.sim.cluster.disruption_budgets import PdbStatusController
from nodesmith.sim.cluster.kubelets import SimKubelets, SimNodes, check_times
from nodesmith.sim.cluster.node_lifecycle import PodGCController, TaintEvictionController
from nodesmith.sim.cluster.quotas import QuotaController
from nodesmith.sim.cluster.volumes import VolumeController
from nodesmith.sim.cluster.workloads.autoscalers import AutoscalerController
from nodesmith.sim.cluster.workloads.cron_jobs import CronJobController
from nodesmith.sim.cluster.workloads.daemon_sets import DaemonSetController
from nodesmith.sim.cluster.workloads.jobs import JobController
from nodesmith.sim.cluster.workloads.missing_owners import MissingOwnerController, SimDatabaseOperator
from nodesmith.sim.cluster.workloads.replicated import DeploymentController, ReplicaSetController, StatefulSetController
from nodesmith.sim.observer import CONTROLLER, USER, SimObserver
from nodesmith.sim.scheduler.scheduler import SchedulerMode, SimScheduler


class SimCluster:
    """A simulated cluster, which is still until `run`. Its plain methods act as the user, and raise `Refused`."""

    def __init__(
        self,
        clock: Clock,
        random: Random,
        types: Sequence[InstanceType],
        *,
        class_kind: Kind[NodeClass] = kinds.KWOK_NODE_CLASS,
        scheduler: SchedulerMode = "default",
        boot: NodeBootSettings | None = None,
        timings: Timings | None = None,
    ) -> None:
        self.clock, self.timings = clock, timings or Timings()
        self.server = ApiServer(clock, random, more_kinds=[class_kind])
        self._context = context = SimContext(self.server, random, self.timings)
        self.refusals = context.timers.refusals  # by object, what the cluster's own controllers are refused
        self._applier = Applier(self.server)
        self.webhooks = AdmissionWebhooks(self.server.all(REPLICA_SET))
        quotas = QuotaController(context)
        self.server.review_pod = lambda body: quotas.review(self.webhooks.review(with_pod_defaults(self.server, body)))
        self.server.review_pod_patch = self.webhooks.review_patch
        self.nodes = SimNodes(context)
        self.provider = cloud = SimCloud(context, self.nodes, types, class_kind)
        cloud.boot = boot or cloud.boot
        self.volumes = VolumeController(context, lambda: sorted({o.zone for t in cloud.types for o in t.offerings}))
        self.kubelets = SimKubelets(context, self.nodes, self.volumes)
        self.scheduler = SimScheduler(context, self.volumes, scheduler)
        PdbStatusController(context, MissingOwnerController(context))
        workloads = DeploymentController, ReplicaSetController, StatefulSetController, DaemonSetController
        for controller in (*workloads, JobController, PodGCController, TaintEvictionController, SimDatabaseOperator):
            controller(context)
        CronJobController(context)
        self.autoscalers = AutoscalerController(context)
        cloud.on_broken_node = self.kubelets.broken_nodes.add

    async def run(self) -> None:
        """Lets the cluster's controllers act, until it is cancelled."""
        await self._context.timers.run()

    def client(self, author: str = CONTROLLER, network: SimNetwork | None = None) -> SimClient:
        return SimClient(self.server, author, network)

    def observe(self, observer: SimObserver) -> None:
        self.server.observers.append(observer)

    def get(self, kind: Kind[T], key: str) -> T | None:
        return self.server.get(kind, key)

    def all(self, kind: Kind[T]) -> list[T]:
        return list(self.server.all(kind).values())

    def apply(self, *manifests: Json) -> None:
        """Creates or updates objects. One with a UID or a status comes from a dump, and keeps them."""
        for manifest in sorted(manifests, key=_applied_later):
            obj = self._applier.apply(manifest)
            if isinstance(obj, NodeClaim) and self.provider.class_kind.is_named_by(obj.class_ref):
                self.provider.adopt(obj)

    def delete(self, kind: Kind[Object], key: str, *, grace_seconds: int | None = None) -> None:
        self.server.delete(kind, _qualified(kind, key), USER, grace_seconds=grace_seconds)

    def scale(self, key: str, replicas: int, kind: Kind[Object] = DEPLOYMENT) -> None:
        spec = {"parallelism" if kind is kinds.JOB else "replicas": replicas}
        self.autoscalers.ask(kind, self.server.patch(kind, _qualified(kind, key), {"spec": spec}, USER), replicas)
        self.autoscalers.settle()

    def pause(self, pool: str = "", seconds: float | None = None, by: str = "the scenario") -> None:
        """Does what `nodesmith pause` does."""
        now = self.clock.now().replace(microsecond=0)
        entry = with_entry(pool, Pause(1, by, now, None if seconds is None else now + timedelta(seconds=seconds)))
        if self.get(kinds.PAUSE_CONFIG_MAP, kinds.PAUSE_CONFIG_MAP.only):
            self.server.patch(kinds.PAUSE_CONFIG_MAP, kinds.PAUSE_CONFIG_MAP.only, entry, USER)
        else:
            self.server.create(kinds.PAUSE_CONFIG_MAP, entry, USER)

    def resume(self, pool: str = "") -> None:
        """Does what `nodesmith resume` does."""
        if config_map := self.get(kinds.PAUSE_CONFIG_MAP, kinds.PAUSE_CONFIG_MAP.only):
            entries = dict.fromkeys([scope_of(pool)] if pool else config_map.data)
            self.server.patch(kinds.PAUSE_CONFIG_MAP, config_map.key, {"data": entries}, USER)
        for found in self.all(kinds.NODE_POOL):
            if pool in ("", found.name) and halt_of(found):
                self.server.patch(kinds.NODE_POOL, found.name, {"metadata": {"annotations": {keys.ROLL: None}}}, USER)

    def restart(self, key: str, kind: Kind[Object] = DEPLOYMENT) -> None:
        """Does what `kubectl rollout restart` does."""
        stamp = {"annotations": {"kubectl.kubernetes.io/restartedAt": self.server.timestamp()}}
        self.server.patch(kind, _qualified(kind, key), {"spec": {"template": {"metadata": stamp}}}, USER)


def _qualified(kind: Kind[Object], key: str) -> str:
    return f"default/{key}" if kind.namespaced and "/" not in key else key


_OF_ONE_VERSION = ("uid", "resourceVersion", "managedFields")


def _applied_later(manifest: Json) -> bool:
    """The sort key that puts first the kinds that admission looks up."""
    return manifest.get("kind") not in ("Namespace", "PriorityClass", "StorageClass", "LimitRange", "RuntimeClass")


class Applier:
    """Applies manifests to the simulated API server, and remembers what each one set."""

    def __init__(self, server: ApiServer) -> None:
        self._server = server
        self._applied: dict[tuple[Kind[Object], str], Json] = {}
        self._uids: set[str] = set()

    def apply(self, manifest: Json) -> Object:
        body: Json = without_nulls(over_the_wire(manifest))
        kind = self._kind_of(body)
        meta = (view := view_of(kind, body)).metadata
        body.setdefault("metadata", {})
        check_pod_times(kind, body)
        namespace = (meta.namespace or "default") if kind.namespaced else ""
        key = f"{namespace}/{meta.name}" if namespace else meta.name
        if namespace and self._server.get(kinds.NAMESPACE, namespace) is None:
            self._server.create(kinds.NAMESPACE, {"metadata": {"name": namespace}}, USER)
        wanted = merged(body, {"status": None, "metadata": dict.fromkeys(_OF_ONE_VERSION)})
        if self._server.get(kind, key):
            patch = _with_removals(self._applied.get((kind, key), {}), wanted)
            result = self._server.patch(kind, key, patch, USER)
        else:
            former = [record.replica_set_uid] if (record := DETACHED.read(view)) else []
            for uid in (*(owner.uid for owner in meta.owner_references), *former):
                if uid not in self._uids:
                    self._server.ownership.assume(uid)
            result = self._create(kind, body)
            self._uids.add(result.metadata.uid)
        self._applied[kind, result.key] = wanted
        return result

    def _create(self, kind: Kind[Object], body: Json) -> Object:
        body = merged(body, {"metadata": {"managedFields": None}})
        if kind is kinds.NODE_CLAIM and (conditions := body.get("status", {}).get("conditions")):
            # The CRD requires a time. A claim that was written without one could never have its status changed.
            since = {"lastTransitionTime": body["metadata"].get("creationTimestamp") or self._server.timestamp()}
            body = merged(body, {"status": {"conditions": [since | condition for condition in conditions]}})
        if kind is kinds.NODE:
            return self._server.restore(kind, running_node(body, self._server.timestamp()), USER)
        if "uid" in body["metadata"]:
            return self._server.restore(kind, body, USER)
        if body.get("status"):
            body = with_pod_defaults(self._server, body) if kind is kinds.POD else body
            admitted = admission.admit(kind, body, lambda other: self._server.table(other).views.values())
            return self._server.restore(kind, admitted | {"status": body["status"]}, USER)
        return self._server.create(kind, body, USER)

    def _kind_of(self, body: Json) -> Kind[Object]:
        api_version, name = body.get("apiVersion"), body.get("kind")
        if not (isinstance(api_version, str) and isinstance(name, str)):
            raise Refused("an object needs an apiVersion and a kind", 400)
        if known := self._server.kind_named(api_version, name):
            return known
        # Nothing says whether the kind has namespaces, and taking it to have them keeps every object apart.
        return self._server.table(Kind(api_version, name, f"{name.lower()}s", Object, namespaced=True)).kind


def check_pod_times(kind: Kind[Object], body: Json) -> None:
    """Raises Refused for a bad simulated time on a pod or on a workload's template."""
    if path := pod_spec_path(body):
        try:
            check_times(mapping_at(body, (*path[:-1], "metadata", "annotations")))
        except ValueError as error:
            raise admission.invalid(kind, body, str(error)) from None


def with_pod_defaults(server: ApiServer, pod: Json) -> Json:
    """Applies LimitRanges and the RuntimeClass to a new pod. Raises Refused."""
    namespace, spec = pod["metadata"].get("namespace") or "default", pod.get("spec", {})
    ranges = [
        found for _, found in sorted(server.all(kinds.LIMIT_RANGE).items()) if found.metadata.namespace == namespace
    ]
    runtime = server.get(kinds.RUNTIME_CLASS, str(spec.get("runtimeClassName")))
    try:
        return pod | {"spec": with_defaults(spec, ranges, runtime)} if ranges or runtime else pod
    except ValueError as error:
        raise Refused(f"admission refuses the pod: {error}", 403) from None


def _with_removals(before: Json, now: Json) -> Json:
    """Returns a merge patch that also removes what the last manifest set and this one does not."""
    patch = dict(now)
    for name, value in before.items():
        if isinstance(value, dict) and value and name in ("labels", "annotations") and name not in now:
            patch[name] = dict.fromkeys(value)  # others may have added their own
        elif name not in now and value != {}:
            patch[name] = None
        elif isinstance(value, dict) and isinstance(now.get(name), dict):
            patch[name] = _with_removals(value, now[name])
    return patch


def apply_items(cluster: SimCluster, items: Sequence[InputObject]) -> None:
    """Applies the objects. Raises InputError for one that the API server refuses."""
    for manifest in sorted((item.manifest for item in items), key=lambda manifest: _applied_later(manifest.body)):
        try:
            cluster.apply(manifest.body)
        except Refused as error:
            hint = "; substitute its variables first, as with envsubst" * ("${" in f"{manifest.name}{error}")
            raise fault_from(manifest, complaint(error) + hint) from None
    try:
        cluster.autoscalers.settle()
    except Refused as error:
        raise InputError(f"an autoscaler asks for too many pods: {complaint(error)}") from None


def complaint(error: Refused) -> str:
    """Returns the server's message, without its naming of the object."""
    return str(error).partition('" is invalid: ')[2] or str(error)


def give_claim(cluster: SimCluster, node: Node, pool: NodePool) -> None:
    """Leaves things as if the pool had launched the node."""
    body = claim_of(node, pool, cluster.clock.now())
    cluster.apply(body)
    claim = cluster.server.all(kinds.NODE_CLAIM)[body["metadata"]["name"]]
    cluster.server.patch(kinds.NODE, node.name, marks_of_launch(node, claim), USER)
