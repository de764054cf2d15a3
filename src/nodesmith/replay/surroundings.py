"""The objects that a replay leaves as they are: pools, classes, DaemonSets, budgets, storage and others' nodes."""

from collections.abc import Iterator

from msgspec.structs import replace

from nodesmith.analysis.snapshot.allowed import allowed_objects
from nodesmith.api import keys, kinds
from nodesmith.api.core.nodes import Node
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Json, Object
from nodesmith.inputs.model import LoadedCluster
from nodesmith.inputs.workloads import WORKLOAD_KINDS
from nodesmith.replay.templates import as_json

_OF_THE_MOMENT = (kinds.POD, kinds.NODE_CLAIM, kinds.PAUSE_CONFIG_MAP)
_NOTES_OF_THE_MOMENT = (keys.ROLL, keys.TAKEOVER, keys.FAILED_SUCCESSORS)
_WITH_STATUS_OF_THE_MOMENT = (kinds.NODE_POOL, kinds.PDB)


def staying_nodes(source: LoadedCluster) -> list[Node]:
    """The nodes that no pool manages, such as a node group for add-ons.

    If no node is a pool's, the question is what pools would have done instead, and so none stays.
    """
    states = list(source.cluster.nodes.values())
    others = [s.node for s in states if s.node and not (s.claim and source.cluster.manages(s.claim))]
    return others if len(others) < len(states) else []


def surroundings(source: LoadedCluster) -> Iterator[Json]:
    """Yields what a snapshot would hold of them, without the times and states that are later than the replay."""
    objects, staying = allowed_objects(source), {node.name for node in staying_nodes(source)}
    workloads = {kind.name for kind in WORKLOAD_KINDS}
    for kind in objects.tables:
        for obj in objects.all(kind) if kind not in _OF_THE_MOMENT and kind.name not in workloads else ():
            of_a_pod = any(owner.kind == kinds.POD.name for owner in obj.metadata.owner_references)
            if obj.name in staying if kind in (kinds.NODE, kinds.CSI_NODE) else not of_a_pod:
                yield timeless(kind, obj)


def timeless(kind: Kind[Object], obj: Object) -> Json:
    meta = replace(
        obj.metadata,
        generation=0,
        creation_timestamp=None,
        deletion_timestamp=None,
        deletion_grace_period_seconds=None,
        finalizers=(),
        annotations={key: text for key, text in obj.metadata.annotations.items() if key not in _NOTES_OF_THE_MOMENT},
    )
    body: Json = {"apiVersion": kind.api_version, "kind": kind.name} | as_json(replace(obj, metadata=meta))
    if kind in _WITH_STATUS_OF_THE_MOMENT:
        body.pop("status", None)
    elif kind is kinds.QUOTA:
        body["spec"] = {"hard": body.pop("status")["hard"]}
    elif kind is kinds.NODE:
        body.get("status", {}).pop("conditions", None)
    return body
