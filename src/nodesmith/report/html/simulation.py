"""The page for a simulation."""

from datetime import timedelta
from itertools import accumulate

from nodesmith.api.core.duration import format_duration
from nodesmith.api.reasons import Reason, is_users_rule
from nodesmith.report.html.charts import step_chart
from nodesmith.report.html.fleet import FleetComparison, NodeTableRow, NodeUtilization
from nodesmith.report.html.rendering import render
from nodesmith.report.simulation import timeline_rows, waiting_alike
from nodesmith.sim.outcome import NodeSummary, Outcome


def simulation_page(outcome: Outcome) -> str:
    fleet = FleetComparison(_rows(outcome))
    changes = [moment for moment in outcome.timeline if moment.event in ("launch", "terminate")]
    seconds = [0, *(moment.second for moment in changes)]
    costs = [outcome.cost.before, *(moment.cost for moment in changes)]
    counts = accumulate((1 if moment.event == "launch" else -1 for moment in changes), initial=fleet.count("before"))
    return render(
        "simulation.html",
        outcome=outcome,
        fleet=fleet,
        span=lambda seconds: format_duration(timedelta(seconds=round(seconds))),
        cost_chart=step_chart(list(zip(seconds, costs, strict=True)), outcome.seconds),
        node_chart=step_chart(list(zip(seconds, counts, strict=True)), outcome.seconds, whole=True),
        steps=[moment for moment in outcome.timeline if moment.event == "step"],
        events=timeline_rows(outcome.timeline) if outcome.timeline else [],
        waiting=[([one.object for one in group], [group[0].message]) for group in waiting_alike(outcome)],
        blockers=_blockers(fleet),
        notices=outcome.warnings,
        prices=outcome.prices,
    )


def _rows(outcome: Outcome) -> list[NodeTableRow]:
    before, after = ({node.name: node for node in nodes} for nodes in (outcome.nodes_before, outcome.nodes))
    reasons = {staying.node: staying.reasons for staying in outcome.staying}
    return [
        NodeTableRow(
            *(name, node.node_pool, node.instance_type, node.zone, node.capacity_type, node.price),
            *(_fill(before.get(name)), _fill(after.get(name)), reasons.get(name, ())),
        )
        for name, node in (before | after).items()
    ]


def _fill(node: NodeSummary | None) -> NodeUtilization | None:
    return NodeUtilization(node.pods, node.requested, node.allocatable) if node else None


def _blockers(fleet: FleetComparison) -> list[tuple[Reason, list[str], float, None]]:
    """The reasons that the user could lift, the dearest first."""
    held: dict[tuple[str, str], tuple[Reason, dict[str, float]]] = {}
    for node in fleet.nodes:
        for why in node.reasons:
            if is_users_rule(why):
                held.setdefault((why.code, why.message), (why, {}))[1][node.name] = node.price or 0
    blockers = [(why, list(prices), sum(prices.values()), None) for why, prices in held.values()]
    return sorted(blockers, key=lambda blocker: -blocker[2])
