"""A plan as text for people."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime

from nodesmith.analysis.plan.concentration import BILL
from nodesmith.analysis.plan.result import (
    Concentration,
    NodeCounts,
    Plan,
    PlannedLaunch,
    PlannedMove,
    PlannedNode,
    Round,
    WaitingNode,
)
from nodesmith.analysis.plan.waits import HORIZON
from nodesmith.api.core.duration import format_time
from nodesmith.api.grouping import grouped
from nodesmith.report import sections
from nodesmith.report.sections import hourly, indented, left_out, monthly, named
from nodesmith.report.text import counted, printable, table

LISTED = 20
REFUSED = "Do not take over yet: these would launch no node, and none of their nodes would be replaced"
_CONCENTRATED = "Warning: one node or zone would hold most of a workload or of the bill"
SPREAD = "A topology spread constraint keeps replicas apart. Without one, the scheduler may or may not."
_ALL_ROUNDS = "all rounds, if no pod comes or goes meanwhile"
_PROOFS = {
    "proved": "proved to strand none",
    "fenced": "steered by fences: likely, not proved",
    "stepwise": "a few at a time, each wave proved when its turn comes",
    "forced": "by deleting the node, with no proof",
}


def as_text(plan: Plan) -> str:
    refused = ((item.pod, item.reasons) for item in plan.unschedulable)
    return sections.document(
        (REFUSED, sections.reason_lines(plan.unsupported, plan.time)),
        (_headline(plan), [*_now_and_later(plan), *_added_and_saved(plan)] or None),
        ("Drifted", _drift(plan)),
        ("Launch now", _launches(plan.launches)),
        ("Delete now, whatever the budgets say", _removals(plan)),
        ("Already being deleted", _deleted(plan)),
        ("Move now", _moves(plan)),
        ("Waiting", _waiting(plan)),
        ("Later, if the workload holds still", _later(plan)),
        (f"{counted(len(plan.unschedulable), 'pod')} cannot run", sections.refused_pods(refused, plan.time)),
        sections.blocker_section(plan.blockers, plan.time),
        sections.opt_in_section(plan.opt_in),
        (_CONCENTRATED, _concentrations(plan)),
        ("Nodes", _node_mix(plan)),
        ("Bill", _bill(plan)),
    )


def concentration_row(found: Concentration) -> tuple[str, str, str, str]:
    """What is concentrated, where, how much of it, and how much is now."""
    amount = f"{found.held:,.0f} of {found.total:,.0f} replicas"
    if found.of == BILL:
        amount = f"{monthly(found.held)} of {monthly(found.total)} a month"
    what, now = "the bill" if found.of == BILL else found.of, found.share_before
    share = f"{found.held / found.total:.0%}: {amount}"
    return what, f"{found.domain} {found.name}", share, "-" if now is None else f"{now:.0%}"


def _concentrations(plan: Plan) -> list[str]:
    rows = list(map(concentration_row, plan.concentrations[: sections.GROUPS_SHOWN]))
    lines = table([("WHAT", "WHERE", "SHARE", "NOW"), *rows], right=(3,))
    return [*lines, *left_out(len(plan.concentrations), len(rows)), SPREAD] if rows else []


def _headline(plan: Plan) -> str:
    cost = plan.cost
    change = cost.settled - cost.before
    if not (plan.launches or plan.moves or plan.removals or plan.later or change):
        return f"Nothing to launch or remove{'' if plan.complete else ' so far'}: {sections.price(cost.before)}"
    if not cost.before:
        return f"{counted(plan.node_count.settled, 'node')} would cost {sections.price(cost.settled)}"
    if not change:
        return f"The bill would stay at {sections.price(cost.before)}"
    verb, size = "rise" if change > 0 else "fall", f"{abs(change) / cost.before:.0%}, or {monthly(abs(change))} a month"
    return f"The bill would {verb} from {hourly(cost.before)} to {hourly(cost.settled)} an hour: by {size}"


def _now_and_later(plan: Plan) -> list[str]:
    if not plan.later:
        return []
    first, cost = plan.rounds[0], plan.cost
    moved = (counted(pods, "pod") for pods in (first.evictions, sum(round_.evictions for round_ in plan.later)))
    last = sections.ahead(plan.later[-1].due, plan.time)
    return [
        f"Now:   to {hourly(cost.after)}, moving {next(moved)}.",
        f"Later: to {hourly(cost.settled)} {last}, moving {next(moved)}, if the workload holds still.",
    ]


def _added_and_saved(plan: Plan) -> list[str]:
    """Tells launches and savings apart, since pods that happen to wait would hide what there is to save."""
    if not (plan.launched and plan.saved > 0):
        return []
    added = monthly(plan.launched)
    return [f"Nodes for {plan.launched_for} add {added} a month, and the rest saves {monthly(plan.saved)}."]


def _drift(plan: Plan) -> Iterator[str]:
    for drift in plan.drift[:LISTED]:
        yield f"{named(drift.nodes)}: {printable(drift.cause.message or drift.cause.code)}"
    yield from left_out(len(plan.drift), LISTED)
    drifted = {name for drift in plan.drift for name in drift.nodes}
    if staying := [node.name for node in plan.nodes if node.settled and node.name in drifted]:
        yield f"Still there at the end of this plan: {named(staying)}"


def _launches(launches: Sequence[PlannedLaunch]) -> list[str]:
    groups = grouped(launches, lambda one: (one.node_pool, one.instance_type, one.capacity_type, one.zone))
    costliest = sorted(groups.items(), key=lambda group: (-group[1][0].price * len(group[1]), group[0]))
    rows = []
    for names, members in costliest[:LISTED]:
        rows.append((str(len(members)), *names, hourly(sum(launch.price for launch in members)), _purposes(members)))
    header = ("NODES", "POOL", "TYPE", "MARKET", "ZONE", "AN HOUR", "FOR")
    return [*table([header, *rows], right=(0, 5)), *left_out(len(groups), LISTED)] if rows else []


def _purposes(launches: Sequence[PlannedLaunch]) -> str:
    pods = sorted(pod for launch in launches for pod in launch.pods)
    places = sum((Counter(launch.buffers) for launch in launches), Counter[str]())
    buffers = [f"{counted(count, 'place')} of buffer {key}" for key, count in sorted(places.items())]
    return "; ".join(filter(None, ("its replicas" * launches[0].static, named(pods, 2), named(buffers, 2))))


def _removals(plan: Plan) -> Iterator[str]:
    nodes = {node.name: node for node in plan.nodes}
    groups = grouped(plan.removals, lambda removal: (removal.reason.code, removal.reason.message))
    for (code, message), alike in list(groups.items())[:LISTED]:
        yield f"{code}: remove {_nodes([nodes[removal.node] for removal in alike])}"
        waits = [f"{one.node} waits: {one.waits_for[0].message}" for one in alike if one.waits_for]
        yield from indented((*map(printable, (message, *waits[:LISTED])), *left_out(len(waits), LISTED)))
        if lost := [pod for removal in alike for pod in removal.lost]:
            yield f"  lost, for want of a controller: {named(lost)}"
    yield from left_out(len(groups), LISTED)


def _deleted(plan: Plan) -> list[str]:
    moved = {name for move in plan.moves for name in move.remove} | {removal.node for removal in plan.removals}
    nodes = [node for node in plan.nodes if node.before and not node.after and node.name not in moved]
    return [_nodes(nodes)] if nodes else []


def _moves(plan: Plan) -> Iterator[str]:
    nodes = {node.name: node for node in plan.nodes}
    empty = [move for move in plan.moves if not (move.waves or move.launches or move.waits_for)]
    for reason, alike in grouped(empty, lambda move: move.reason).items():
        yield _move_title(reason, [nodes[name] for move in alike for name in move.remove], alike)
    evicting = [move for move in plan.moves if move.waves or move.launches or move.waits_for]
    for move in evicting[:LISTED]:
        yield _move_title(move.reason, [nodes[name] for name in move.remove], [move])
        yield from indented(_move_steps(move, plan.time))
    yield from left_out(len(evicting), LISTED)


def _move_title(reason: str, nodes: Sequence[PlannedNode], moves: Sequence[PlannedMove]) -> str:
    saving = sum(move.saving for move in moves)
    effect = f"{'saves' if saving > 0 else 'costs'} {hourly(abs(saving))} an hour" if saving else "costs the same"
    return f"{reason}, {effect}: remove {_nodes(nodes)}"


def _move_steps(move: PlannedMove, now: datetime) -> Iterator[str]:
    if move.launches:
        yield f"launch {_type_counts(move.launches)}"
    pods = [pod for wave in move.waves for pod in wave]
    priced = f" (priced at {hourly(move.eviction_cost)})" if move.eviction_cost else ""
    if len(move.waves) > 1:
        yield f"evict {counted(len(pods), 'pod')} in {len(move.waves)} waves, {_PROOFS[move.proof]}{priced}"
        yield from indented(f"{number}. {named(wave)}" for number, wave in enumerate(move.waves, 1))
    elif pods:
        yield f"evict {counted(len(pods), 'pod')}, {_PROOFS[move.proof]}{priced}"
        yield from indented([named(pods)])
    if move.successor_first:
        yield f"successor first: {named(move.successor_first)}"
    for cause, alike in list(grouped(move.goes_down, lambda one: one.why).items())[:LISTED]:
        yield f"down until its successor is Ready, since {printable(cause)}: {named([one.pod for one in alike])}"
    if move.lost:
        yield f"lost, for want of a controller: {named(move.lost)}"
    if (why := move.waits_for) and why.until:
        yield f"waits: {printable(why.message)}, at {sections.when(why.until, now)}"


def _nodes(nodes: Sequence[PlannedNode]) -> str:
    return f"{named([node.name for node in nodes])} ({_type_counts(nodes)})"


def _type_counts(nodes: Sequence[PlannedNode] | Sequence[PlannedLaunch]) -> str:
    types = Counter(_type_name(node.instance_type, node.capacity_type) for node in nodes).most_common()
    shown = [type_ if len(nodes) == 1 else f"{count} {type_}" for type_, count in types[: sections.NAMED]]
    rest = sum(count for _, count in types[sections.NAMED :])
    return printable(", ".join(shown)) + (f" and {rest} more" if rest else "")


def _type_name(instance_type: str, capacity_type: str) -> str:
    return (instance_type or "unknown type") + ("" if capacity_type in ("on-demand", "") else f" {capacity_type}")


def _waiting(plan: Plan) -> Iterator[str]:
    groups = grouped(plan.waiting, lambda one: (one.reason, one.goes))
    for alike in list(groups.values())[:LISTED]:
        yield f"{named([one.node for one in alike])}: {outlook(alike[0], plan)}"
        yield from indented([printable(alike[0].reason.message)])
    yield from left_out(len(groups), LISTED)


def outlook(waiting: WaitingNode, plan: Plan) -> str:
    """Words for what the later rounds make of a node that waits."""
    if waiting.goes:
        return f"to go {sections.ahead(waiting.goes, plan.time)}"
    until = waiting.reason.until
    if until and (not plan.complete or until > plan.time + HORIZON):
        return f"the wait ends {sections.ahead(until, plan.time)}"
    return "still there at the end of this plan"


def _later(plan: Plan) -> list[str]:
    rows = [
        (str(number), sections.ahead(round_.due, plan.time), hourly(round_.cost), _round(round_))
        for number, round_ in enumerate(plan.later, 2)
    ]
    lines = table([("ROUND", "DUE", "AN HOUR", "WHAT"), *rows[:LISTED]], right=(0, 2)) if rows else []
    lines += left_out(len(rows), LISTED)
    if rows:
        lines.append("A round waits for the one before it, for consolidateAfter, and until it pays for its evictions.")
    if not plan.complete:
        lines.append("The search stopped here, and more may follow. A larger --steps looks further.")
    return lines


def _round(round_: Round) -> str:
    removed = Counter(move.reason for move in round_.moves for _ in move.remove)
    removed.update(removal.reason.code for removal in round_.removals)
    lost = [pod for move in round_.moves for pod in move.lost] + [pod for one in round_.removals for pod in one.lost]
    launches = [*round_.launches, *(launch for move in round_.moves for launch in move.launches)]
    down = [one.pod for move in round_.moves for one in move.goes_down]
    evicted, cost = round_.evictions, sum(move.eviction_cost for move in round_.moves)
    parts = (
        removed and "remove " + " and ".join(f"{count} {reason}" for reason, count in removed.items()),
        launches and f"launch {_type_counts(launches)}",
        evicted and f"evict {counted(evicted, 'pod')}" + (f" (priced at {hourly(cost)})" if cost else ""),
        down and f"take down {named(down)}",
        lost and f"lose {named(lost)}",
        any(move.waits_for for move in round_.moves) and "after the takeover grace",
    )
    return "; ".join(part for part in parts if isinstance(part, str))


def _last_moment(plan: Plan) -> str:
    return "Settled" if plan.complete else "Later"


def _moments(plan: Plan, count: NodeCounts) -> list[str]:
    return [f"{n:,}" for n in (count.before, count.after, count.settled)[: 3 if plan.later else 2]]


def _node_mix(plan: Plan) -> list[str]:
    types = sorted(plan.types, key=lambda type_: -max(type_.nodes.before, type_.nodes.after, type_.nodes.settled))
    rows = [(_type_name(one.instance_type, one.capacity_type), *_moments(plan, one.nodes)) for one in types[:LISTED]]
    if not rows:
        return []
    header = ("TYPE", "BEFORE", "AFTER", _last_moment(plan).upper())[: len(rows[0])]
    *lines, total = table([header, *rows, ("all", *_moments(plan, plan.node_count))], right=(1, 2, 3))
    foreign = sum(node.price is None for node in plan.nodes)
    apart = [f"Neither counted nor billed: {counted(foreign, 'node')} with no NodeClaim or price."] if foreign else []
    return [*lines, *left_out(len(types), LISTED), total, *apart]


def _bill(plan: Plan) -> list[str]:
    cost = plan.cost
    moments = [("Before", cost.before, cost.extras.before, "")]
    moments.append(("After", cost.after, cost.extras.after, "what starts now" * bool(plan.later)))
    moments += [(_last_moment(plan), cost.settled, cost.extras.settled, _ALL_ROUNDS)] * bool(plan.later)
    rows = []
    for name, dollars, extras, note in moments:
        rows.append((name, hourly(dollars), monthly(dollars), note))
        parts = {"of which disks": extras.disks, "of which addresses": extras.addresses}
        rows += ((part, hourly(amount), monthly(amount), "") for part, amount in parts.items() if amount)
    least = cost.lower_bound
    rows.append(("Lower bound", hourly(least), monthly(least), "no fleet from these pools runs these pods for less"))
    prices = f"At {printable(plan.prices)}, as" if plan.prices else "As"
    return [*table([("", "AN HOUR", "A MONTH", ""), *rows], right=(1, 2)), f"{prices} of {format_time(plan.time)}."]
