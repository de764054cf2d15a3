"""The mistakes in the annotation `successor-first`, and the PDBs that it lets a pod past."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import cast

from msgspec.structs import replace

from nodesmith.analysis.plan.opt_in import offers_opt_in
from nodesmith.api import keys, kinds
from nodesmith.api.core.pods import Pod, PodStatus, is_of_deployment
from nodesmith.api.core.storage import PersistentVolumeClaim
from nodesmith.api.core.workloads import Deployment, DeploymentStatus, PdbStatus, PodDisruptionBudget
from nodesmith.api.kinds import Kind, T
from nodesmith.api.meta import Condition, Json, ObjectMeta
from nodesmith.api.pool_settings import PoolSettings, pool_settings
from nodesmith.api.unstructured import mapping_at
from nodesmith.cluster.model import Cluster
from nodesmith.inputs.findings import Problem, field_name
from nodesmith.inputs.items import pod_spec_path
from nodesmith.inputs.stand_ins import workload_name
from nodesmith.planning.rules.eviction import EvictionVerdict
from nodesmith.planning.rules.successor_first import SuccessorFirstRules, choice_of, choice_problem

_KEY = keys.SUCCESSOR_FIRST
_OWN = ("metadata", "annotations")
_HEALTHY = PodStatus((Condition("Ready", "True"),), phase="Running")


def choice_problems(body: Json) -> Iterator[Problem]:
    """Reports a bad value on a PDB or a pod's template, and the annotation on a workload itself."""
    spec = pod_spec_path(body)
    if spec is None and body.get("kind") != kinds.PDB.name:
        return
    home = (*(spec or ())[:-1], *_OWN)
    if isinstance(text := mapping_at(body, home).get(_KEY), str):
        if problem := choice_problem(Pod(ObjectMeta(annotations={_KEY: text}))):
            yield Problem("BadAnnotation", (*home, _KEY), problem.partition(": ")[2], 'write "true" or "false"')
    elif _KEY in mapping_at(body, _OWN) and home != _OWN:
        yield Problem("MisplacedAnnotation", (*_OWN, _KEY), "it reaches no pod here", f"move it to {field_name(home)}")


class OptInCheck:
    """Asks the planners' rules about pods as they will be once they are healthy."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._rules = cluster, SuccessorFirstRules(_AtRest(cluster), cluster.now)
        choices = {pool_settings(pool).successor_first for pool in cluster.pools.values()}
        self._in_any_pool = PoolSettings(successor_first=choices.pop() if len(choices) == 1 else None)

    def reviewed(self, problem: Problem, pdb: PodDisruptionBudget, pods: Sequence[Pod], count: int) -> Problem | None:
        """Returns the problem of a PDB that allows nothing, unless its pods may pass it. The fix says if they could."""
        least, most = pdb.spec.min_available, pdb.spec.max_unavailable
        if not pods or (least is None and most is None):
            return problem
        count = max(count, 1)
        status = PdbStatus(pdb.metadata.generation, 0, count, least if isinstance(least, int) else count, count)
        verdicts = (self._verdict(pod, [replace(pdb, status=status)]) for pod in pods)
        if not (blockers := list(filter(None, map(self._rules.pdb_blocker, verdicts)))):
            return None
        if not all(map(offers_opt_in, blockers)):
            return problem
        offer = min(((why.fix or "").partition(";")[0] for why in blockers), key=len)
        return replace(problem, fix=f"{problem.fix}; or {offer}")

    def without_effect(self, owner: Pod | PodDisruptionBudget, pods: Iterable[Pod], body: Json) -> Iterator[Problem]:
        """Reports that the owner of the annotation opts in, although the pods cannot be detached."""
        for pod in pods if choice_of(owner) else ():
            if is_of_deployment(pod) and self._rules.deployment_of(pod) is None:
                continue  # the input only lacks it
            if obstacle := self._rules.obstacle(self._verdict(pod, self._cluster.pdbs_in(pod.metadata.namespace))):
                path = (*(pod_spec_path(body) or ())[:-1], *_OWN, _KEY)
                problem = f"no successor can start first for a pod of {workload_name(pod)}, since {obstacle}"
                yield Problem("OptInHasNoEffect", path, problem, "change that, or remove the annotation")
                return

    def _verdict(self, pod: Pod, pdbs: Collection[PodDisruptionBudget]) -> EvictionVerdict:
        cluster, node = self._cluster, self._cluster.nodes.get(pod.spec.node_name)
        pool = cluster.pools.get(node.pool_name) if node else None
        settings = pool_settings(pool) if pool else self._in_any_pool
        return EvictionVerdict(replace(pod, status=_HEALTHY), pdbs, cluster.now, settings)


class _AtRest:
    """The model without what passes by itself, such as a rollout or a full quota, or was only assumed."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def get(self, kind: Kind[T], key: str) -> T | None:
        found = self._cluster.get(kind, key)
        if isinstance(found, Deployment):
            spec = replace(found.spec, paused=False, replicas=max(found.spec.replicas, 1))
            return cast(T, replace(found, spec=spec, status=DeploymentStatus()))
        if kind is kinds.VOLUME_CLAIM and not (isinstance(found, PersistentVolumeClaim) and found.spec.access_modes):
            unknown = PersistentVolumeClaim()
            return cast(T, replace(unknown, spec=replace(unknown.spec, access_modes=("ReadWriteMany",))))
        return found

    def all(self, kind: Kind[T]) -> Collection[T]:
        return () if kind in (kinds.QUOTA, kinds.NODE_POOL) else self._cluster.all(kind)
