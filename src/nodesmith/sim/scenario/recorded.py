"""What a Scenario says really happened, summed up in the terms of a simulation's outcome."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from nodesmith.api.unstructured import mapping_at
from nodesmith.files.manifests import Manifest
from nodesmith.sim.outcome import RecordedSummary, SimulationCost
from nodesmith.sim.scenario.schema import Recorded, RecordedNode


def summarize_recorded(recorded: Recorded, seconds: float, scenario_seconds: float | None = None) -> RecordedSummary:
    """Sums up the first `seconds` of the record, or the whole of a shorter one."""
    seconds = float(min(seconds, recorded.duration or scenario_seconds or seconds))
    nodes = [node for node in recorded.nodes or () if (node.at or 0) < seconds]
    lifetimes = [n.age + n.until - (n.at or 0) for n in nodes if n.until is not None and n.until < seconds]
    known = recorded.nodes is not None
    curve = _cost_over_time(nodes, seconds) if known and all(node.price is not None for node in nodes) else []
    evictions = sum(entry.count for entry in recorded.evictions or () if entry.at <= seconds)
    return RecordedSummary(
        source=recorded.source,
        prices=recorded.prices,
        seconds=seconds,
        cost=_cost(curve, seconds) if curve else None,
        launches=sum(node.at is not None for node in nodes) if known else None,
        deletions=len(lifetimes) if known else None,
        evictions=None if recorded.evictions is None else evictions,
        cost_over_time=curve,
        node_lifetimes=lifetimes,
        gap_seconds=math.fsum(max(0, min(gap.until, seconds) - gap.at) for gap in recorded.gaps),
        notes=list(recorded.notes),
    )


def _cost_over_time(nodes: Sequence[RecordedNode], seconds: float) -> list[tuple[float, float]]:
    changes = defaultdict(float, {0.0: 0.0})
    for node in nodes:
        changes[float(node.at or 0)] += node.price or 0
        if node.until is not None and node.until < seconds:
            changes[float(node.until)] -= node.price or 0
    times = sorted(changes)
    return list(zip(times, (abs(round(cost, 6)) for cost in accumulate(map(changes.__getitem__, times))), strict=True))


def _cost(curve: Sequence[tuple[float, float]], seconds: float) -> SimulationCost:
    ends = [*(second for second, _ in curve[1:]), seconds]
    total = math.fsum(cost * (end - second) / 3600 for (second, cost), end in zip(curve, ends, strict=True))
    return SimulationCost(curve[0][1], curve[-1][1], max(cost for _, cost in curve), round(total, 6))


def without_replayed(manifests: Sequence[Manifest], recorded: Recorded) -> list[Manifest]:
    """Leaves out the CronJobs and pod autoscalers whose work the steps already do."""
    replayed = set(recorded.replayed)

    def target_of(manifest: Manifest) -> str:
        namespace = manifest.namespace or "default"
        if manifest.kind == "CronJob":
            return f"cronjob/{namespace}/{manifest.name}"
        scaled = mapping_at(manifest.body, ("spec", "scaleTargetRef"))
        kind = scaled.get("kind") if scaled.get("kind") in ("StatefulSet", "ReplicaSet") else "Deployment"
        return f"{str(kind).lower()}/{namespace}/{scaled.get('name')}"

    return [manifest for manifest in manifests if target_of(manifest) not in replayed]
