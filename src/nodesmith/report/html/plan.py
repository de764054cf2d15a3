"""The page for a plan."""

from nodesmith.analysis.plan.result import Load, Plan, PlannedNode, Round, Unschedulable
from nodesmith.report.html.fleet import FleetComparison, NodeTableRow, NodeUtilization
from nodesmith.report.html.rendering import render


def plan_page(plan: Plan) -> str:
    """Its "after" is the settled cluster. A node that only a passing round needs shows only in the moves."""
    fleet = FleetComparison([_row(node) for node in plan.nodes if node.before or node.settled])
    rounds = [Round(plan.launches, plan.moves, plan.cost.after, plan.removals), *plan.later]
    alike: dict[tuple[str, ...], list[Unschedulable]] = {}
    for refused in plan.unschedulable:
        alike.setdefault(tuple(why.message.replace(refused.pod, "") for why in refused.reasons), []).append(refused)
    return render(
        "plan.html",
        plan=plan,
        fleet=fleet,
        launches=[(number, launch) for number, one in enumerate(rounds, 1) for launch in one.launches],
        moves=[(number, move) for number, one in enumerate(rounds, 1) for move in one.moves],
        removals=[(number, removal) for number, one in enumerate(rounds, 1) for removal in one.removals],
        waiting=[([one.pod for one in group], [why.message for why in group[0].reasons]) for group in alike.values()],
        blockers=[(blocker.reason, blocker.nodes, blocker.cost, blocker.idle) for blocker in plan.blockers],
        notices=plan.notices,
        prices=plan.prices,
    )


def _row(node: PlannedNode) -> NodeTableRow:
    def fill(load: Load | None) -> NodeUtilization | None:
        return NodeUtilization(load.pods, load.requested, node.allocatable) if load else None

    facts = node.name, node.node_pool, node.instance_type, node.zone, node.capacity_type
    return NodeTableRow(*facts, node.price, fill(node.before), fill(node.settled), node.reasons)
