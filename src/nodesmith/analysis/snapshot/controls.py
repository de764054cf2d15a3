"""Pauses, halted rolls and the controller's bulletins, with the same effect and none of their words."""

import hashlib
from collections.abc import Mapping

from msgspec.structs import replace

from nodesmith.analysis.snapshot.pseudonyms import POOL
from nodesmith.analysis.snapshot.renaming import Renamer
from nodesmith.api import keys
from nodesmith.api.annotations import MOVE, FailedNode, encode
from nodesmith.api.karpenter import NodeClaim, NodePool
from nodesmith.api.meta import ObjectMeta
from nodesmith.api.pause import NAME, NAMESPACE, ONE_POOL, WHOLE_CLUSTER, PauseConfigMap, read_entry, scope_of
from nodesmith.api.reasons import Reason
from nodesmith.planning.controller_status import status_of
from nodesmith.planning.rules.budgets import DISRUPTION_REASONS
from nodesmith.planning.rules.rolls import roll_of, template_of

_LEFT_OUT = "something happened that the snapshot leaves out"


def nameless_switch(switch: PauseConfigMap, renamer: Renamer) -> PauseConfigMap:
    data = {}
    for key, text in switch.data.items():
        pool, pause = key.removeprefix(ONE_POOL) if key.startswith(ONE_POOL) else "", read_entry(text)
        scope = scope_of(renamer.text(POOL, pool)) if pool else key if key == WHOLE_CLUSTER else "unknown"
        data[scope] = encode(replace(pause, by="someone", note="")) if pause else ""
    return PauseConfigMap(ObjectMeta(name=NAME, namespace=NAMESPACE), data)


def with_nameless_records(pool: NodePool, original: NodePool, pod_uids: Mapping[str, str]) -> NodePool:
    records = {}
    if roll := roll_of(original):
        failures = (FailedNode("", "", _LEFT_OUT),) * len(roll.failures)
        unready = tuple(replace(pod, uid="") for pod in roll.unready)
        records[keys.ROLL] = encode(replace(roll, template=template_of(pool), failures=failures, unready=unready))
    if keys.CONTROLLER_STATUS in original.metadata.annotations:
        bulletin = status_of(original)
        paused = (why := bulletin.launches_paused) and Reason(why.code, _LEFT_OUT, f"nodepool/{pool.name}", why.until)
        listed = (pod for pod in bulletin.refused_pods if pod.uid in pod_uids)
        refused = tuple(replace(pod, uid=pod_uids[pod.uid], node="(left out)") for pod in listed)
        records[keys.CONTROLLER_STATUS] = encode(replace(bulletin, launches_paused=paused, refused_pods=refused))
    return replace(pool, metadata=replace(pool.metadata, annotations=pool.metadata.annotations | records))


def with_nameless_move(claim: NodeClaim, original: NodeClaim, claim_names: Mapping[str, str]) -> NodeClaim:
    """Returns the renamed claim with the record of the move that is removing it, if one is."""
    if (move := MOVE.read(original)) is None or move.reason not in DISRUPTION_REASONS:
        return claim
    replacements = tuple(claim_names[name] for name in move.replacements if name in claim_names)
    move = replace(move, id=hashlib.blake2s(move.id.encode(), digest_size=5).hexdigest(), replacements=replacements)
    return replace(claim, metadata=replace(claim.metadata, annotations=claim.metadata.annotations | MOVE.entry(move)))
