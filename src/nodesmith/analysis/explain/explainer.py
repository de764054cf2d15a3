"""From a model to an explanation."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from nodesmith.analysis.explain.buffers import BufferExplainer
from nodesmith.analysis.explain.nodes import NodeExplainer, waits_with_others, with_shared_wait
from nodesmith.analysis.explain.overlays import OverlayExplainer
from nodesmith.analysis.explain.pods import PodExplainer
from nodesmith.analysis.explain.pools import pool_item
from nodesmith.analysis.explain.result import BufferExplanation, Explanation, Item, NodeExplanation, OverlayExplanation
from nodesmith.analysis.explain.subjects import BUFFER, NODE, OVERLAY, POD, POOL, WORKLOAD, ExplainSubject, subject_of
from nodesmith.analysis.explain.workloads import WorkloadExplainer
from nodesmith.analysis.plan.billing import describe
from nodesmith.analysis.plan.departures import ONE_AFTER_ANOTHER, DepartureForecast
from nodesmith.analysis.plan.edits import bring_up_to_date
from nodesmith.analysis.plan.forecast import Forecast
from nodesmith.analysis.plan.node_reasons import NodeReasons, blocked_nodes, rank_blockers
from nodesmith.analysis.plan.opt_in import offers_opt_in, price_opt_ins
from nodesmith.analysis.plan.planner import own_notices, steps_within
from nodesmith.analysis.plan.result import Blocker, removal_times
from nodesmith.api import kinds
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.observed import ObservedState, read_observed
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import gate_refusal
from nodesmith.planning.provisioning.static_pools import plan_static_pools
from nodesmith.planning.state import planning_state

POD_STEPS = 3_000  # with more pods than this, one search for moves would take longer than all the rest


def make_explanation(
    model: Cluster,
    policy: Policy,
    subject: ExplainSubject | None = None,
    *,
    notices: Sequence[str] = (),
    shut_out: Sequence[Reason] = (),
) -> Explanation:
    """Explains the subject, or else every node, every pod that waits, and every pool, buffer and overlay.

    `shut_out` tells of the objects that a feature gate keeps out of the model.

    It plays the first round of the plan on the model itself, since a copy of a large one takes seconds.
    """
    bring_up_to_date(model)
    observed = read_observed(model)
    notices, steps = [*notices, *own_notices(model, policy, observed)], steps_within(POD_STEPS, model)
    of_overlays = OverlayExplainer(model)
    gated: list[Item] = [_ignored(why) for why in shut_out if subject in (None, subject_of(why))]
    gated += map(of_overlays.item, _named(subject, OVERLAY, model.overlays.objects))
    if subject and gated:
        return Explanation(model.now, gated, [], notices)
    named = [model.pools[name] for name in _named(subject, POOL, model.pools)]
    shortfalls = plan_static_pools(model, policy, observed).shortfalls if named else {}
    nodes = [n for name, n in sorted(model.nodes.items()) if subject in (None, (NODE, name), (POOL, n.pool_name))]
    if workload := WorkloadExplainer(model, observed, subject.name) if subject and subject.kind == WORKLOAD else None:
        nodes = [node for name, node in sorted(model.nodes.items()) if name in workload.hosts]
    of_pods = PodExplainer(model, observed, _pods(model, subject), in_depth=subject is not None)
    draining = {node.name: describe(model, node) for move in observed.moves for node in move.sources}
    waits, ways = _drain_of(model, observed, nodes[0]) if subject and subject.kind == NODE else ([], [])
    with planning_state(model, policy, observed) as planning:
        planning.hold_places()
        node_reasons = NodeReasons(planning)
        pools = []
        for pool in named:
            shortfall = shortfalls.get(pool.name) or gate_refusal(pool, policy)
            pools.append(pool_item(planning, node_reasons.budgets, pool, shortfall, of_overlays.in_force(pool.name)))
        of_buffers = BufferExplainer(planning, _named(subject, BUFFER, model.buffers.objects[kinds.CAPACITY_BUFFER]))
        of_nodes = NodeExplainer(planning, node_reasons, nodes, draining)
        blocked_by = list(blocked_nodes(model, of_nodes.reasons))
    forecast = Forecast(model, policy, observed, max(steps, 1))
    left_out = [] if steps else [name for name, node in model.nodes.items() if node.workloads]
    if subject and subject.kind == POOL:
        if any(offers_opt_in(blocked.why) for blocked in blocked_by):
            forecast.play_round(but_not=left_out)
        of_pool = Explanation(model.now, [*pools], rank_blockers(blocked_by), notices)
        return _with_opt_ins(of_pool, forecast, policy, searched=steps > 0, in_all=False)
    notices += _shortcuts(of_nodes.unfinished, searched=steps > 0)
    now = forecast.play_round(but_not=left_out)
    going = {name for move in now.moves for name in move.remove} | {removal.node for removal in now.removals}
    staying = (blocked for blocked in blocked_by if blocked.node not in going)
    blockers = rank_blockers(blocked for blocked in staying if workload is None or workload.is_the_cause(blocked.why))
    of_each_node = _by_blocked_cost(of_nodes.items(now), blockers)
    if waits or ways:
        of_each_node = [replace(item, reasons=[*item.reasons, *waits], departures=ways) for item in of_each_node]
    rest = (*of_pods.items(now, forecast.unschedulable), *pools, *of_buffers.items(now, forecast.unfilled), *gated)
    own = workload.item(now, forecast.unschedulable, of_each_node) if workload else None
    of_each_node = _with_shared_waits(of_each_node, forecast)  # last, since it plays on
    items: list[Item] = [replace(own, nodes=of_each_node)] if own else [*of_each_node, *rest]
    found = Explanation(model.now, items, blockers, notices)
    return _with_opt_ins(found, forecast, policy, searched=steps > 0, in_all=subject is None)


def _drain_of(model: Cluster, observed: ObservedState, node: NodeState) -> tuple[list[Reason], list[Reason]]:
    """Returns what the node's pods wait for in its drain, and how its last Ready replicas would be moved."""
    departures = DepartureForecast(model, observed.missing_right)
    pods = sorted((state.pod for state in node.workloads), key=lambda pod: pod.key)
    ways = (way for way in map(departures.way_of, pods) if way and way.code != ONE_AFTER_ANOTHER)
    return list(filter(None, map(departures.wait_of, pods))), list(ways)


def _with_opt_ins(
    found: Explanation, forecast: Forecast, policy: Policy, *, searched: bool, in_all: bool
) -> Explanation:
    """Prices the annotation wherever it is the fix. Only then does it play the forecast to its end."""
    reasons = [*(blocker.reason for blocker in found.blockers), *(why for i in found.items for why in i.reasons)]
    if not any(map(offers_opt_in, reasons)):
        return found
    list(forecast.later_rounds())
    with planning_state(forecast.model, policy, forecast.observed) as planning:
        planning.hold_places()
        opt_ins = price_opt_ins(planning, reasons, settled=searched and forecast.settled, in_all=in_all)
    items = [replace(item, reasons=list(map(opt_ins.priced, item.reasons))) for item in found.items]
    return replace(found, items=items, blockers=opt_ins.in_blockers(found.blockers), opt_in=opt_ins.total)


def _with_shared_waits(items: Sequence[NodeExplanation], forecast: Forecast) -> list[NodeExplanation]:
    """Adds the waits of moves that take several nodes. Only if there are any does it play the later rounds."""
    shared = {i.name: forecast.waits[i.name] for i in items if waits_with_others(i, forecast.waits.get(i.name))}
    goes = removal_times(forecast.later_rounds() if shared else ())
    return [with_shared_wait(i, shared[i.name], goes.get(i.name)) if i.name in shared else i for i in items]


def _named(subject: ExplainSubject | None, kind: str, names: Iterable[str]) -> list[str]:
    return [name for name in sorted(names) if subject in (None, (kind, name))]


def _ignored(why: Reason) -> Item:
    kind, name = subject_of(why)
    return (BufferExplanation if kind == BUFFER else OverlayExplanation)(name, "is ignored", [why])


def _pods(cluster: Cluster, subject: ExplainSubject | None) -> list[str]:
    if subject is None:
        return sorted(state.pod.key for state in cluster.unbound)
    return [subject.name] if subject.kind == POD else []


def _by_blocked_cost(items: Sequence[NodeExplanation], blockers: Sequence[Blocker]) -> list[NodeExplanation]:
    """Sorts the nodes, with those of the costliest blocker first."""
    rank = {name: place for place, blocker in reversed(list(enumerate(blockers))) for name in blocker.nodes}
    return sorted(items, key=lambda item: (rank.get(item.name, len(blockers)), -(item.price or 0)))


def _shortcuts(unfinished: int, *, searched: bool) -> Iterator[str]:
    if not searched:
        yield "in a cluster of this size, explain does not say which occupied nodes go first; plan does"
    if unfinished:
        yield (
            f"for {unfinished} of the nodes every rule is given, but not whether their pods could safely go elsewhere; "
            "explain node/NAME works that out for any one"
        )
