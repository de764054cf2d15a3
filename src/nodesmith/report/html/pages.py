"""The pages for a plan, a simulation and a comparison. All in them is escaped, and they load and run nothing else."""

from base64 import b64encode
from collections.abc import Sequence
from datetime import UTC
from hashlib import sha256
from importlib.resources import files
from itertools import accumulate

from jinja2 import Environment, PackageLoader, StrictUndefined

from nodesmith.analysis.plan.result import NodeLoad, Plan, PlannedNode
from nodesmith.api.grouping import grouped
from nodesmith.api.reasons import Reason, is_users_rule
from nodesmith.report import harm, side_by_side
from nodesmith.report.html import comparing
from nodesmith.report.html.figures import FleetComparison, NodeTableRow, NodeUtilization, step_chart
from nodesmith.report.plan import SPREAD, concentration_row, outlook
from nodesmith.report.sections import ahead, span
from nodesmith.report.simulation import timeline_rows, waiting_alike
from nodesmith.report.text import HOURS_A_MONTH
from nodesmith.sim.outcome import Comparison, NodeSummary, Outcome

_Load = NodeLoad | NodeSummary | None


def render(template: str, **facts: object) -> str:
    """Fills a template. The result is ASCII, so it survives whatever encoding a shell gives to redirected output."""
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        dollars=_dollars,
        monthly=lambda price: _dollars(price * HOURS_A_MONTH),
        hourly=lambda price: f"${price:,.{4 if 0 < abs(price) < 1 else 2}f}",
        counted=lambda count, noun: f"{count:,} {noun}{'' if count == 1 else 's'}",
        time=lambda moment: f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC",
    )
    environment.globals.update(harm=harm, table=side_by_side, span=span, lifetime_heads=comparing.LIFETIME_HEADS)
    script = (files(__package__) / "templates" / "lists.js").read_text()
    digest = b64encode(sha256(script.encode()).digest()).decode()
    page = environment.get_template(template).render(facts, script=script, script_digest=digest)
    return page.encode("ascii", "xmlcharrefreplace").decode() + "\n"


def _dollars(amount: float) -> str:
    return f"${amount:,.{2 if 0 < abs(amount) < 10 else 0}f}"


def plan_page(plan: Plan) -> str:
    """The page for a plan, whose "after" is the settled cluster. A node of a passing round is only in the moves."""
    lasting = (node for node in plan.nodes if node.before or node.settled)
    fleet = FleetComparison([_row(node, node.before, node.settled, node.reasons) for node in lasting])
    rounds = plan.rounds
    alike = grouped(plan.unschedulable, lambda one: tuple(why.message.replace(one.pod, "") for why in one.reasons))
    return render(
        "plan.html",
        plan=plan,
        fleet=fleet,
        due=lambda number: ahead(rounds[number - 1].due, plan.time),
        waits=[(one, outlook(one, plan)) for one in plan.waiting],
        launches=[(number, launch) for number, one in enumerate(rounds, 1) for launch in one.launches],
        moves=[(number, move) for number, one in enumerate(rounds, 1) for move in one.moves],
        removals=[(number, removal) for number, one in enumerate(rounds, 1) for removal in one.removals],
        waiting=[([one.pod for one in group], [why.message for why in group[0].reasons]) for group in alike.values()],
        blockers=[(blocker.reason, blocker.nodes, blocker.cost, blocker.idle) for blocker in plan.blockers],
        concentrations=list(map(concentration_row, plan.concentrations)),
        spread=SPREAD,
        notices=plan.notices,
        prices=plan.prices,
    )


def simulation_page(outcome: Outcome) -> str:
    before, after = ({node.name: node for node in nodes} for nodes in (outcome.nodes_before, outcome.nodes))
    reasons = {staying.node: staying.reasons for staying in outcome.staying}
    nodes = (before | after).items()
    fleet = FleetComparison([_row(n, before.get(name), after.get(name), reasons.get(name, ())) for name, n in nodes])
    changes = [moment for moment in outcome.timeline if moment.event in ("launch", "terminate")]
    seconds = [0, *(moment.second for moment in changes)]
    real = side_by_side.real_cost_over_time(side_by_side.of_one(outcome))
    counts = accumulate((1 if moment.event == "launch" else -1 for moment in changes), initial=fleet.count("before"))
    return render(
        "simulation.html",
        outcome=outcome,
        fleet=fleet,
        **_side_by_side(side_by_side.of_one(outcome)),
        lifetimes=[
            (
                name,
                comparing.histogram(node.seconds for node in outcome.node_lifetimes.nodes if node.removed == removed),
            )
            for name, removed in (("Deleted", True), ("Still running", False))
        ],
        cost_chart=step_chart(_cost_over_time(outcome), outcome.seconds, other=real),
        node_chart=step_chart(list(zip(seconds, counts, strict=True)), outcome.seconds, whole=True),
        steps=[moment for moment in outcome.timeline if moment.event == "step"],
        events=timeline_rows(outcome.timeline) if outcome.timeline else [],
        waiting=[([one.object for one in group], [group[0].message]) for group in waiting_alike(outcome)],
        blockers=_blockers(fleet),
        notices=outcome.warnings,
        prices=outcome.prices,
    )


def comparison_page(comparison: Comparison) -> str:
    rows, outcomes = side_by_side.rows_of(comparison), comparison.outcomes
    costs = list(map(_cost_over_time, outcomes))
    behind = side_by_side.real_cost_over_time(comparison) or costs[0]
    top = max(outcome.cost.peak for outcome in outcomes)
    shared = [warning for warning in outcomes[0].warnings if all(warning in other.warnings for other in outcomes)]
    return render(
        "comparison.html",
        **_side_by_side(comparison),
        headline=side_by_side.headline(rows),
        first=outcomes[0],
        ran=[row for row in rows if row.outcome],
        reference=side_by_side.reference(rows),
        curve=comparing.curve(rows),
        workloads=comparing.harm_by_workload(outcomes),
        charts=[step_chart(own, outcomes[0].seconds, other=behind, top=top) for own in costs],
        lifetimes=[(row.name, comparing.histogram(row.lifetimes)) for row in rows if row.lifetimes is not None],
        notices=[*shared, *map(": ".join, side_by_side.own_warnings(comparison))],
    )


def _side_by_side(comparison: Comparison) -> dict[str, object]:
    rows, notes = side_by_side.rows_of(comparison), list(side_by_side.record_notes(comparison))
    return {"rows": rows, "compared": side_by_side.figures(rows), "record_notes": notes}


def _cost_over_time(outcome: Outcome) -> list[tuple[float, float]]:
    changes = (moment for moment in outcome.timeline if moment.event in ("launch", "terminate"))
    return [(0, outcome.cost.before), *((moment.second, moment.cost) for moment in changes)]


def _row(node: PlannedNode | NodeSummary, before: _Load, after: _Load, reasons: Sequence[Reason]) -> NodeTableRow:
    def fill(load: _Load) -> NodeUtilization | None:
        allocatable = load.allocatable if isinstance(load, NodeSummary) else node.allocatable
        return NodeUtilization(load.pods, load.requested, allocatable) if load else None

    facts = node.name, node.node_pool, node.instance_type, node.zone, node.capacity_type
    return NodeTableRow(*facts, node.price, fill(before), fill(after), reasons)


def _blockers(fleet: FleetComparison) -> list[tuple[Reason, list[str], float, None]]:
    """The reasons that the user could lift, the costliest first."""
    blocked: dict[tuple[str, str], tuple[Reason, dict[str, float]]] = {}
    for node in fleet.nodes:
        for why in node.reasons:
            if is_users_rule(why):
                blocked.setdefault((why.code, why.message), (why, {}))[1][node.name] = node.price or 0
    blockers = [(why, list(prices), sum(prices.values()), None) for why, prices in blocked.values()]
    return sorted(blockers, key=lambda blocker: -blocker[2])
