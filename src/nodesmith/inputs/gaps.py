"""What a dump leaves out, and how to take a full one."""

from collections.abc import Collection, Iterator

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.inputs.gates import GATED
from nodesmith.inputs.given import GivenObjects
from nodesmith.inputs.items import Warn, of_kind
from nodesmith.inputs.reading import RawInput
from nodesmith.planning.controller_status import status_of
from nodesmith.planning.rules.lost_work import job_key

_PLURALS = "nodeclaims,nodes,csinodes,namespaces,priorityclasses,storageclasses,pv,pvc,pdb,daemonsets,jobs,pods"
_WITHOUT: dict[Kind[Object], str] = {
    kinds.POD: "no Pods, so every node counts as empty",
    kinds.PDB: "no PodDisruptionBudgets, so it is assumed that none holds a pod",
    kinds.JOB: "no Jobs, so every pod of a Job holds its node against consolidation",
    **{kind: f"no {kind.name}s, although the controller has their feature gate on" for kind in GATED},
}


def warn_of_gaps(given: GivenObjects, raw: RawInput, assumed: Collection[str], warn: Warn) -> None:
    """`assumed` are the kinds of which objects had to be made up."""
    listed = raw.listed
    if raw.assumed:
        warn(f"the snapshot was made from input that lacked some objects, so it assumes: {', '.join(raw.assumed)}")
    if not raw.has_restart_policies and any(p.has_custom_controller and p.is_workload for p in _pods(given)):
        warn(
            "the snapshot is from a release that left out restartPolicy, so a pod that runs once, such as a "
            "workflow's step, may be shown as evicted although it would hold its node; take a new snapshot"
        )
    present = {kind for kind, _ in given.items} | ({kinds.POD} if given.pods else set())
    from_a_cluster = any(kind is kinds.POD and item.view.metadata.uid for (kind, _), item in given.items.items())
    has_nodes = bool(present & {kinds.NODE, kinds.NODE_CLAIM})
    if not (has_nodes or from_a_cluster or given.pods):
        return
    served = _served(given)
    expected = (kinds.POD, kinds.PDB, *(kind for kind in GATED if kind in served))
    absent: list[Kind[Object]] = [
        kind for kind in (*expected, kinds.NODE, kinds.NODE_CLAIM, kinds.NODE_POOL) if kind not in present
    ]
    if kinds.DAEMON_SET not in present and any(pod.is_daemon for pod in _pods(given)):
        absent.append(kinds.DAEMON_SET)
    if kinds.JOB not in present and any(job_key(pod) and not pod.finished for pod in _pods(given)):
        absent.append(kinds.JOB)
    lacking = [kind for kind in absent if kind.name not in listed]
    for kind in lacking:
        if kind in _WITHOUT and has_nodes:
            warn(f"the input has {_WITHOUT[kind]}")
    if lacking or any(name not in listed for name in assumed):
        plurals = ",".join((given.class_kind.plural, _PLURALS, *(kind.plural for kind in served)))
        warn(f"for a full dump: kubectl get -A -o json nodepools,{plurals} > dump.json")


def _served(given: GivenObjects) -> list[Kind[Object]]:
    """The gated kinds that the cluster is known to have. kubectl fails on one whose CRD is missing."""
    pools = (pool for _, pool in of_kind(given.items.values(), kinds.NODE_POOL))
    known = {kind for pool in pools for kind in status_of(pool).policy.gated_kinds}
    known |= {kind for (kind, _), item in given.items.items() if kind in GATED and item.view.metadata.uid}
    overlays = [kinds.NODE_OVERLAY] if kinds.NODE_OVERLAY in known else []
    return [*overlays, *(kinds.FOR_BUFFERS if kinds.CAPACITY_BUFFER in known else ())]


def _pods(given: GivenObjects) -> Iterator[Pod]:
    yield from given.pods.values()
    yield from (pod for _, pod in of_kind(given.items.values(), kinds.POD))
