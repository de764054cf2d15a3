"""The replicas that the input's autoscalers give its workloads."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime

from nodesmith.api import kinds
from nodesmith.api.core.autoscalers import Autoscaler, ScaledObject
from nodesmith.api.core.workloads import Deployment, ReplicaSet, StatefulSet
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.api.reasons import some
from nodesmith.inputs.items import InputObject, Warn
from nodesmith.inputs.stand_ins import scale_name
from nodesmith.inputs.workloads import is_shape_only

SCALED_KINDS = (kinds.DEPLOYMENT, kinds.STATEFUL_SET, kinds.REPLICA_SET)
Scaled = Deployment | StatefulSet | ReplicaSet


def by_target(objects: Iterable[Object]) -> dict[str, Autoscaler]:
    """Returns the autoscaler of each workload. A ScaledObject overrules the HorizontalPodAutoscaler that it makes."""
    found = (obj for obj in objects if isinstance(obj, Autoscaler))
    return {scaler.target: scaler for scaler in sorted(found, key=lambda scaler: isinstance(scaler, ScaledObject))}


def _is_scalable(item: InputObject) -> bool:
    """A snapshot's outline of a workload makes no pods."""
    return item.kind in SCALED_KINDS and not is_shape_only(item.view)


def autoscaled_items(
    items: Sequence[InputObject], originals: Mapping[tuple[Kind[Object], str], InputObject], now: datetime
) -> Iterator[InputObject]:
    """Yields the objects, with the replicas that they have by now. `originals` are those that later files override."""
    scalers = by_target(item.view for item in items)
    for item in items:
        if (
            _is_scalable(item)
            and isinstance(item.view, Scaled)
            and (scaler := scalers.get(scale_name(item.kind, item.view)))
        ):
            is_stated = "replicas" in item.manifest.body.get("spec", {})
            asking = item.view if is_stated else originals.get((item.kind, item.key), item).view  # as in an apply
            assert isinstance(asking, Scaled)
            assert isinstance(item.view, Scaled)
            if (replicas := scaler.replicas(asking.spec.replicas, now)) != item.view.spec.replicas:
                yield item.edited({"spec": {"replicas": replicas}})
                continue
        yield item


def warn_of_autoscalers(items: Sequence[InputObject], warn: Warn) -> None:
    """Says what the hand-written autoscalers cannot tell. The replicas in a dump are already their autoscalers'."""
    written = by_target(item.view for item in items if not item.view.metadata.uid)
    present = {scale_name(item.kind, item.view) for item in items if _is_scalable(item)} if written else set()
    if missing := some(target for target in written if target not in present):
        warn(f"these workloads are not in the input, so their autoscalers have no effect: {missing}")
    working = {target: scaler for target, scaler in written.items() if target in present}
    timed = [t for t, scaler in working.items() if isinstance(scaler, ScaledObject) and scaler.follows_only_the_clock]
    if timed:
        warn(f"these have the replicas of their cron triggers, which may be none at this hour: {some(timed)}")
    bounds = {target: scaler.bounds for target, scaler in working.items() if target not in timed}
    if ranged := some(f"{target} ({least} to {most})" for target, (least, most) in bounds.items() if least < most):
        warn(f"load is not modelled, so these have the replicas that they are given, within their bounds: {ranged}")
