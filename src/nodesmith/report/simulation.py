"""The outcome of a simulation as text for people."""

from collections import Counter
from collections.abc import Iterator, Sequence

from nodesmith.api.core.duration import format_time
from nodesmith.api.grouping import grouped
from nodesmith.api.reasons import some
from nodesmith.report import harm, sections, side_by_side
from nodesmith.report.comparison import side_by_side_table
from nodesmith.report.sections import span, spent
from nodesmith.report.text import HOURS_A_MONTH, counted, printable, table
from nodesmith.sim.outcome import DETACHED_MESSAGE, Event, NodeSummary, Outcome, TimelineEntry, WaitingObject

BURST_SECONDS = 60
TIMELINE_LINES = 60
LISTED = 10


def as_text(outcome: Outcome) -> str:
    summary = f"Summary of {span(outcome.seconds)} from {format_time(outcome.start)}, seed {outcome.seed}"
    timed = ((found, span((found.time - outcome.start).total_seconds())) for found in outcome.violations)
    parts = {
        "Timeline": _timeline(outcome.timeline),
        "Nodes at the end": _nodes(outcome.nodes),
        "Workloads, the worst hit first": harm.workload_table(outcome.harm),
        "Failed Jobs": _first(harm.failure_lines(outcome.harm)),
        "Still waiting": _waiting(outcome),
        "Broken promises": _first([f"{found.promise}, after {time}: {found.message}" for found, time in timed]),
        summary: _summary(outcome),
        "Beside what really happened": _beside_the_record(outcome),
    }
    return "\n".join(f"{title}\n" + "".join(f"  {line}\n" for line in lines) for title, lines in parts.items() if lines)


def _timeline(moments: Sequence[TimelineEntry]) -> list[str]:
    if not moments:
        return ["Nothing happened."]
    rows = timeline_rows(moments)
    if (hidden := len(rows) - TIMELINE_LINES) > 1:
        half = TIMELINE_LINES // 2
        rows[half:-half] = [("...", "", f"{hidden} more lines; -o json has them all")]
    return table([("TIME", "$/HOUR", "WHAT"), *rows], right=(0, 1))


def timeline_rows(moments: Sequence[TimelineEntry]) -> list[tuple[str, str, str]]:
    """The time, the hourly cost if it changed, and what happened."""
    rows = []
    for burst in _bursts(moments):
        for event, alike in grouped(burst, lambda moment: moment.event).items():
            minutes, seconds = divmod(int(alike[0].second), 60)
            cost = f"{alike[-1].cost:.4f}" if event in ("launch", "terminate") else ""
            rows.append((f"{minutes // 60}:{minutes % 60:02}:{seconds:02}", cost, _describe(event, alike)))
    return rows


def _bursts(moments: Sequence[TimelineEntry]) -> Iterator[list[TimelineEntry]]:
    """Each step alone, and what the cluster did in between by rounds of at most a minute."""
    burst = list(moments[:1])
    for moment in moments[1:]:
        next_round = moment.event in ("move", "launch") and burst[-1].event not in ("move", "launch")
        if next_round or "step" in (moment.event, burst[0].event) or moment.second - burst[0].second > BURST_SECONDS:
            yield burst
            burst = []
        burst.append(moment)
    yield burst


def _describe(event: Event, moments: Sequence[TimelineEntry]) -> str:
    first, count = moments[0], len(moments)
    match event:
        case "step":
            return f"> {first.message}"
        case "launch" | "terminate":
            verb = "launched" if event == "launch" else "terminated"
            return f"{verb} {counted(count, 'node')}: {_type_counts(moments)}"
        case "move" | "rollback" | "remove":
            prefix = {"move": "", "rollback": "rolled back ", "remove": f"removing {first.node}: "}[event]
            return prefix + first.message + (f" (and {counted(count - 1, 'other')})" if count > 1 else "")
    verb = "evicted" if event == "evict" else "the scheduler preempted"
    detached = sum(moment.message == DETACHED_MESSAGE for moment in moments)
    first_started = f" ({detached} detached until a successor is available)" if detached else ""
    return f"{verb} {counted(count, 'pod')} from {some(moment.node for moment in moments)}{first_started}"


def _type_counts(moments: Sequence[TimelineEntry]) -> str:
    """The commonest types, and how many nodes they leave out."""
    types = Counter(m.instance_type + (" spot" if m.capacity_type == "spot" else "") for m in moments).most_common(3)
    rest = len(moments) - sum(count for _, count in types)
    return ", ".join(f"{count} {type_}" for type_, count in types) + (f" and {rest} more" if rest else "")


def _nodes(nodes: Sequence[NodeSummary]) -> list[str]:
    groups = grouped(nodes, lambda node: (node.node_pool or "-", node.instance_type or "-", node.capacity_type or "-"))
    rows = []
    for names, members in sorted(groups.items()):
        prices = [node.price for node in members if node.price is not None]
        cost = f"{sum(prices):.4f}" if prices else "unbilled"
        zones = some(sorted(node.zone for node in members))
        rows.append((*names, str(len(members)), str(sum(node.pods for node in members)), cost, zones))
    return table([("POOL", "TYPE", "MARKET", "NODES", "PODS", "$/HOUR", "ZONES"), *rows], (3, 4, 5)) if rows else []


def waiting_alike(outcome: Outcome) -> list[list[WaitingObject]]:
    """Groups the waiting objects by their messages, apart from their own names."""
    return list(grouped(outcome.waiting, lambda one: one.message.replace(one.object.partition("/")[2], "")).values())


def _waiting(outcome: Outcome) -> list[str]:
    groups = ((one, f" and {len(rest)} like it" if rest else "") for one, *rest in waiting_alike(outcome))
    return _first([f"{one.object}{others}: {one.message}" for one, others in groups])


def _summary(outcome: Outcome) -> list[str]:
    cost, pending = outcome.cost, outcome.time_pending
    waits = f"median {span(pending.median)}, 95th percentile {span(pending.p95)}, longest {span(pending.longest)}"
    rate = f"${cost.before:,.4f} at the start, ${cost.peak:,.4f} at most, ${cost.after:,.4f} at the end"
    unbound = f"{len(outcome.pending_pods)} without a node at the end"
    undone = harm.work_undone(outcome.harm)
    rows = [
        ("Bill", f"{spent(cost.total)}, at {outcome.prices}"),
        *([("But", f"{' and '.join(undone)}, so the bill leaves out work")] if undone else []),
        *([("Of which", extras)] if (extras := sections.extras(cost.extras, spent)) else []),
        ("An hour", f"{rate} (${cost.after * HOURS_A_MONTH:,.0f} a month)"),
        ("Nodes", f"{outcome.launches} launched, {outcome.deletions} deleted, {len(outcome.nodes)} at the end"),
        ("Node lifetimes", harm.lifetimes(outcome.node_lifetimes)),
        ("Pods", f"{harm.disruptions(outcome.harm)}, {unbound}"),
        ("DaemonSets", f"{counted(outcome.harm.daemon_set_evictions, 'pod')} evicted with their nodes"),
        ("No Ready replica", harm.downtime(outcome.harm)),
        *([("Jobs", jobs)] if (jobs := harm.jobs(outcome.harm)) else []),
        ("Time pending", f"{waits}, over {counted(pending.pods, 'pod')}" if pending.pods else "none"),
        ("Churn", f"{counted(outcome.rebuys, 'rebuy')}, {counted(outcome.rollbacks, 'rollback')}"),
        ("Promises", counted(len(outcome.violations), "violation") if outcome.violations else "all kept"),
    ]
    return table(rows)


def _beside_the_record(outcome: Outcome) -> list[str]:
    comparison = side_by_side.of_one(outcome)
    return side_by_side_table(comparison, side_by_side.rows_of(comparison)) if outcome.recorded else []


def _first(lines: Sequence[str]) -> list[str]:
    rest = [f"and {len(lines) - LISTED} more; -o json has them all"] if len(lines) > LISTED else []
    return [*map(printable, lines[:LISTED]), *rest]
