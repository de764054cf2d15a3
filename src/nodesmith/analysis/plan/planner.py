"""From a model to a plan."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

from nodesmith.analysis.plan import billing
from nodesmith.analysis.plan.bound import lower_bound
from nodesmith.analysis.plan.concentration import concentrations
from nodesmith.analysis.plan.edits import bring_up_to_date
from nodesmith.analysis.plan.forecast import Forecast
from nodesmith.analysis.plan.node_reasons import NodeReasons, blocked_nodes, rank_blockers, tidied
from nodesmith.analysis.plan.opt_in import OptIns, price_opt_ins
from nodesmith.analysis.plan.result import Cost, DriftedNodes, Plan, Round, WaitingNode, removal_times
from nodesmith.api.pool_settings import pool_settings
from nodesmith.api.reasons import Reason, with_fix
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import PodState
from nodesmith.planning.disruption.admit import OTHER_MOVES
from nodesmith.planning.disruption.evaluate import NOT_YET_JUDGED
from nodesmith.planning.nodes.drift import recorded_drift
from nodesmith.planning.observed import ObservedState, read_observed, unobserved
from nodesmith.planning.placement.demand import not_refused
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import gate_refusal, launchable_pools
from nodesmith.planning.state import planning_state

MOST_STEPS = 100
POD_STEPS = 100_000
_NO_VERDICTS = (NOT_YET_JUDGED.code, OTHER_MOVES.code, "ConsolidateAfter")  # the end is after every wait


def steps_within(pod_steps: int, cluster: Cluster) -> int:
    """Returns how many disruption plans can be afforded. Each takes longer the more pods there are."""
    return min(pod_steps // max(len(cluster.pods.all), 1), MOST_STEPS)


def make_plan(
    cluster: Cluster,
    policy: Policy,
    *,
    prices: str = "",
    notices: Sequence[str] = (),
    steps: int | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
) -> Plan:
    """Forecasts the cluster's bill with at most `steps` disruption plans. The model is left as it was."""
    steps = steps or max(steps_within(POD_STEPS, cluster), 1)
    model, before = cluster.copy(), billing.describe_nodes(cluster)
    bring_up_to_date(model)
    observed = read_observed(model)
    forecast = Forecast(model, policy, observed, steps)
    first = forecast.play_round()
    after, unschedulable, placed = billing.describe_nodes(model), forecast.unschedulable, _placed(model)
    waits = forecast.waits
    later = list(forecast.later_rounds(lambda: on_progress(1 - forecast.steps_left / steps)))
    reasons, opt_ins = _reasons(forecast, policy)
    blockers = rank_blockers(blocked_nodes(cluster, {name: reasons[name] for name in before if name in reasons}))
    reasons = {name: list(map(opt_ins.priced, own)) for name, own in reasons.items()}
    nodes = billing.side_by_side(before, after, billing.describe_nodes(model), reasons)
    total = billing.totals(nodes)
    bound = lower_bound(cluster, _demand(cluster, placed & _placed(model)), policy, observed.launch_backoffs)
    return Plan(
        unsupported=cluster.refusals(),
        time=cluster.now,
        prices=prices,
        cost=Cost(total.before, total.after, total.settled, round(bound, 6), billing.extras(nodes)),
        node_count=total.nodes,
        launches=first.launches,
        moves=first.moves,
        later=later,
        complete=forecast.settled,
        unschedulable=unschedulable,
        blockers=opt_ins.in_blockers(blockers),
        pools=billing.by_pool(nodes, (name for name, pool in cluster.pools.items() if cluster.manages(pool))),
        types=billing.by_type(nodes),
        nodes=nodes,
        notices=[*notices, *own_notices(cluster, policy, observed), *_shortfalls(forecast)],
        drift=_drift(cluster),
        removals=first.removals,
        waiting=_waiting(waits, later),
        opt_in=opt_ins.total,
        concentrations=concentrations(cluster, model),
    )


def own_notices(cluster: Cluster, policy: Policy, observed: ObservedState) -> Iterator[str]:
    """Yields what a reader of the figures should know, beyond what the input's reader has said."""
    yield from unobserved(cluster, observed)
    closed = launchable_pools(cluster, {}).closed
    yield from (why.message for why in closed if why.code in ("NodePoolDeleting", "NodeClassNotReady"))
    yield from static_notices(cluster, policy)
    yield from map(_with_its_fix, (*cluster.overlays.faults.values(), *cluster.buffers.faults.values()))
    for name, pool in sorted(cluster.pools.items()):
        if fee := pool_settings(pool).node_fee:
            yield f"nodepool {name} has a node fee of ${fee:g} an hour, which decisions count and bills leave out"
    gated = [state.pod.key for state in cluster.unbound if state.pod.spec.scheduling_gates]
    ungated = (state for state in cluster.unbound if state.pod.is_workload and not state.pod.spec.scheduling_gates)
    unmarked = [state.pod.key for state in ungated if not state.pod.deleting and not_refused(state, cluster.now)]
    left_out = {"with scheduling gates": gated, "that their scheduler has not marked Unschedulable": unmarked}
    for which, pods in left_out.items():
        if pods:
            more = f" and {len(pods) - 1} more" if len(pods) > 1 else ""
            yield f"nothing is planned for pods {which}: {min(pods)}{more}"


def static_notices(cluster: Cluster, policy: Policy) -> Iterator[str]:
    pools = (pool for _, pool in sorted(cluster.pools.items()) if cluster.manages(pool))
    return (_with_its_fix(why) for pool in pools if (why := gate_refusal(pool, policy)))


def _shortfalls(forecast: Forecast) -> Iterator[str]:
    for why in forecast.shortfalls.values():
        if why.code != "GateOff":
            yield f"a static pool is not at its replicas: {_with_its_fix(why)}"
    for key, reasons in sorted(forecast.unfilled.items()):
        told = (why.message if why.code == "NodePoolStatic" else _with_its_fix(why) for why in reasons)
        yield f"capacitybuffer {key} lacks some of its room: {'; '.join(told)}"


def _with_its_fix(why: Reason) -> str:
    return "; ".join(filter(None, (why.message, with_fix(why).fix)))


def _drift(cluster: Cluster) -> list[DriftedNodes]:
    causes: dict[Reason, list[str]] = {}
    for name, node in sorted(cluster.nodes.items()):
        if node.claim and not node.shape.leaving and (cause := recorded_drift(node.claim)):
            causes.setdefault(cause, []).append(name)
    return sorted((DriftedNodes(*item) for item in causes.items()), key=lambda drift: -len(drift.nodes))


def _waiting(waits: Mapping[str, Reason], later: Sequence[Round]) -> list[WaitingNode]:
    goes = removal_times(later)
    names = [*(name for name in goes if name in waits), *sorted(waits.keys() - goes.keys())]
    return [WaitingNode(name, with_fix(waits[name]), goes.get(name)) for name in names]


def _placed(model: Cluster) -> set[str]:
    return {key for node in model.nodes.values() for key in node.pods}


def _demand(cluster: Cluster, placed: set[str]) -> list[PodState]:
    """Returns the pods that the plan runs, but for those that stay on nodes which are in no bill."""
    unbilled = {n.name for n in cluster.nodes.values() if cluster.price_of(n) is None and not n.shape.leaving}
    states = (state for key, state in cluster.pods.all.items() if key in placed)
    return [s for s in states if s.pod.is_workload and not s.pod.deleting and s.pod.spec.node_name not in unbilled]


def _reasons(forecast: Forecast, policy: Policy) -> tuple[dict[str, list[Reason]], OptIns]:
    model, reasons = forecast.model, {}
    verdicts = forecast.last_plan.reasons if forecast.last_plan else {}
    if not forecast.settled:
        forecast.end_holds()  # or those that it had no steps for would count as blockers
    with planning_state(model, policy, forecast.observed) as planning:
        planning.hold_places()
        node_reasons = NodeReasons(planning)
        for node in model.nodes.values():
            candidate = planning.candidate(node)
            judged = (why for why in verdicts.get(node, ()) if candidate and why.code not in _NO_VERDICTS)
            found = [*node_reasons.of(node, candidate), *judged, forecast.waits.get(node.name)]
            reasons[node.name] = tidied(node, [*found, *node_reasons.remarks(node)])
        return reasons, price_opt_ins(planning, chain.from_iterable(reasons.values()), settled=forecast.settled)
