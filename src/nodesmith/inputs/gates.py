"""The objects behind feature gates. The model applies all that it is given, so it gets them only with the gate on."""

from collections.abc import Iterator, Sequence

from nodesmith.api import kinds
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, STATEFUL_SET, Kind
from nodesmith.api.meta import Object
from nodesmith.api.reasons import Reason, some
from nodesmith.cluster.buffers import source_of
from nodesmith.cluster.model import Change, Cluster
from nodesmith.inputs.objects import ObjectsByKind
from nodesmith.inputs.workloads import as_scalable
from nodesmith.planning.controller_status import policy_posted_on
from nodesmith.planning.policy import Policy

GATED = (kinds.NODE_OVERLAY, kinds.CAPACITY_BUFFER)
"""Each has a gate of its own name."""
ALL_GATES_ON = Policy(node_overlay=True, capacity_buffer=True)

AS_READ: dict[Kind[Object], Kind[Object]] = {
    kinds.SCALABLE[kind.name]: kind for kind in (DEPLOYMENT, STATEFUL_SET, REPLICA_SET)
}


def posted_policy(cluster: Cluster) -> Policy:
    """Returns the policy that the cluster's own controller has posted on its pools."""
    return policy_posted_on(filter(cluster.manages, cluster.pools.values()))


def add_gated_objects(cluster: Cluster, objects: ObjectsByKind, policy: Policy) -> list[Reason]:
    """Gives the model what the gates let through. Returns a reason for each object that they keep out."""
    let_in = policy.gated_kinds
    if changes := [Change(kind, obj.key, obj) for kind, obj in gated_objects(objects) if kind in let_in]:
        cluster.catch_up(changes, cluster.now)
    return gate_off_reasons(objects, policy)


def gate_off_reasons(objects: ObjectsByKind, policy: Policy) -> list[Reason]:
    reasons = []
    for kind in GATED:
        for obj in objects.all(kind) if kind not in policy.gated_kinds else ():
            message = f"{kind.name.lower()} {obj.key} is ignored while the feature gate {kind.name} is off"
            reasons.append(Reason("GateOff", message, f"{kind.name.lower()}/{obj.key}", fix=_fix(kind)))
    return reasons


def gated_objects(objects: ObjectsByKind) -> Iterator[tuple[Kind[Object], Object]]:
    """Yields overlays, buffers, and what the buffers refer to."""
    yield from ((kind, obj) for kind in GATED for obj in objects.all(kind))
    for kind, key in dict.fromkeys(filter(None, map(source_of, objects.all(kinds.CAPACITY_BUFFER)))):
        if found := objects.get(AS_READ.get(kind, kind), key):
            yield kind, as_scalable(found) if kind in AS_READ else found


def gate_notices(reasons: Sequence[Reason]) -> Iterator[str]:
    for kind in GATED:
        names = ((why.object or "").partition("/") for why in reasons)
        if own := some(name for word, _, name in names if word == kind.name.lower()):
            yield f"the feature gate {kind.name} is off, so these have no effect: {own}; {_fix(kind)}"


def _fix(kind: Kind[Object]) -> str:
    return f"add --feature-gates {kind.name}=true"
