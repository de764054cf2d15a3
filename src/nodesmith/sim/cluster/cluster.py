"""A whole cluster in virtual time: API server, controllers, scheduler, kubelets and cloud."""

from collections.abc import Sequence
from datetime import timedelta
from random import Random

from nodesmith.api import keys, kinds
from nodesmith.api.karpenter import NodeClaim, NodeClass
from nodesmith.api.kinds import DEPLOYMENT, Kind, T
from nodesmith.api.meta import Json, Object
from nodesmith.api.pause import Pause, scope_of, with_entry
from nodesmith.cluster.catalogue import InstanceType
from nodesmith.kube.clock import Clock
from nodesmith.planning.rules.rolls import halt_of
from nodesmith.sim.apiserver.applying import Applier, in_order
from nodesmith.sim.apiserver.client import SimClient, SimNetwork
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.apiserver.webhooks import AdmissionWebhooks
from nodesmith.sim.cluster.cloud import SimCloud
from nodesmith.sim.cluster.context import NodeBoot, SimContext, Timings
from nodesmith.sim.cluster.disruption_budgets import PdbStatusController
from nodesmith.sim.cluster.kubelets import SimKubelets, SimNodes
from nodesmith.sim.cluster.node_lifecycle import PodGCController, TaintEvictionController
from nodesmith.sim.cluster.volumes import VolumeController
from nodesmith.sim.cluster.workloads.daemon_sets import DaemonSetController
from nodesmith.sim.cluster.workloads.deployments import DeploymentController, ReplicaSetController
from nodesmith.sim.cluster.workloads.jobs import JobController
from nodesmith.sim.cluster.workloads.missing_owners import MissingOwnerController, SimDatabaseOperator
from nodesmith.sim.cluster.workloads.stateful_sets import StatefulSetController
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
        boot: NodeBoot | None = None,
        timings: Timings | None = None,
    ) -> None:
        self.clock, self.timings = clock, timings or Timings()
        self.server = ApiServer(clock, random, more_kinds=[class_kind])
        self._context = context = SimContext(self.server, random, self.timings)
        self._applier = Applier(self.server)
        self.webhooks = AdmissionWebhooks(self.server)
        self.nodes = SimNodes(context)
        self.provider = cloud = SimCloud(context, self.nodes, types, class_kind, boot or NodeBoot())
        self.volumes = VolumeController(context, lambda: sorted({o.zone for t in cloud.types for o in t.offerings}))
        self.kubelets = SimKubelets(context, self.nodes, self.volumes)
        self.scheduler = SimScheduler(context, self.volumes, scheduler)
        PdbStatusController(context, MissingOwnerController(context))
        workloads = DeploymentController, ReplicaSetController, StatefulSetController, DaemonSetController
        for controller in (*workloads, JobController, PodGCController, TaintEvictionController, SimDatabaseOperator):
            controller(context)
        self.provider.on_broken_node = self.kubelets.broken_nodes.add

    @property
    def refusals(self) -> dict[str, str]:
        """By object, what the API server keeps refusing the cluster's own controllers."""
        return self._context.timers.refusals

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
        for manifest in in_order(manifests):
            obj = self._applier.apply(manifest)
            if isinstance(obj, NodeClaim) and self.provider.class_kind.is_named_by(obj.class_ref):
                self.provider.adopt(obj)

    def delete(self, kind: Kind[Object], key: str, *, grace_seconds: int | None = None) -> None:
        self.server.delete(kind, _qualified(kind, key), USER, grace_seconds=grace_seconds)

    def scale(self, key: str, replicas: int, kind: Kind[Object] = DEPLOYMENT) -> None:
        spec = {"parallelism" if kind is kinds.JOB else "replicas": replicas}
        self.server.patch(kind, _qualified(kind, key), {"spec": spec}, USER)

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
