"""Pieces that the reports of `plan` and `explain` share. Every line that holds a user's text is made printable."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime, timedelta

import typer

from nodesmith.analysis.plan.result import Blocker, OptIn
from nodesmith.api import keys
from nodesmith.api.core.duration import format_duration, format_time
from nodesmith.api.grouping import grouped
from nodesmith.api.reasons import Reason
from nodesmith.cluster.totals import DiskAndAddressCost
from nodesmith.report.text import HOURS_A_MONTH, counted, printable, table

NAMED = 3
BLOCKERS_SHOWN = GROUPS_SHOWN = 10


def document(*sections: tuple[str, Iterable[str] | None]) -> str:
    """Puts bold titles over indented lines. A section with no lines is left out; one with None is a title alone."""
    parts = []
    for title, lines in sections:
        body = "".join(f"  {line}".rstrip() + "\n" for line in lines or ())
        if body or lines is None:
            parts.append(typer.style(printable(title), bold=True) + "\n" + body)
    return "\n".join(parts)


def indented(lines: Iterable[str], by: int = 2) -> Iterator[str]:
    return (" " * by + line for line in lines)


def hourly(dollars: float) -> str:
    return f"${dollars:,.{2 if dollars >= 10 else 4}f}"


def monthly(dollars: float) -> str:
    return f"${dollars * HOURS_A_MONTH:,.0f}"


def price(dollars: float) -> str:
    return f"{hourly(dollars)} an hour ({monthly(dollars)} a month)"


def spent(dollars: float) -> str:
    return f"${dollars:,.{2 if dollars >= 1 else 4}f}"


def span(seconds: float) -> str:
    return format_duration(timedelta(seconds=seconds))


def extras(cost: DiskAndAddressCost, show: Callable[[float], str]) -> str:
    """Words for the cost of disks and addresses, or "" if there is none."""
    parts = {"disks": cost.disks, "public addresses": cost.addresses}
    return " and ".join(f"{show(dollars)} for {what}" for what, dollars in parts.items() if dollars)


def named(names: Sequence[str], most: int = NAMED) -> str:
    if len(names) <= most + 1:
        return printable(", ".join(names))
    return printable(", ".join(names[:most])) + f" and {len(names) - most:,} more"


def left_out(total: int, shown: int) -> list[str]:
    return [f"and {total - shown:,} more; -o json has them all"] if total > shown else []


def when(moment: datetime, now: datetime) -> str:
    return format_time(moment) + (f", in {format_duration(moment - now)}" if moment > now else "")


def ahead(moment: datetime | None, now: datetime) -> str:
    """Words for when a round is due, in whole minutes."""
    minutes = math.ceil(((moment or now) - now) / timedelta(minutes=1))
    return f"in {format_duration(timedelta(minutes=minutes))}" if minutes > 0 else "now"


def details(why: Reason, now: datetime) -> Iterator[str]:
    yield printable(why.message)
    if why.until:
        yield f"until: {when(why.until, now)}"
    if why.fix:
        yield f"fix: {printable(why.fix)}"


def reason_lines(reasons: Iterable[Reason], now: datetime) -> Iterator[str]:
    for why in reasons:
        yield f"{printable(why.code)}  {printable(why.object or '')}"
        yield from indented(details(why, now))


def blocker_section(blockers: Sequence[Blocker], now: datetime) -> tuple[str, list[str]]:
    shown = blockers[:BLOCKERS_SHOWN]
    rows = [
        (hourly(b.cost), monthly(b.cost), f"{b.idle / (b.cost or 1):.0%}", f"{b.reason.code} {b.reason.object or ''}")
        for b in shown
    ]
    header, *heads = table([("AN HOUR", "A MONTH", "IDLE", "RULE"), *rows], right=(0, 1, 2))
    lines = [header] if shown else []
    for blocker, head in zip(shown, heads, strict=True):
        blocked = f"holds {counted(len(blocker.nodes), 'node')}: {named(blocker.nodes)}"
        lines += (head, *indented((blocked, *details(blocker.reason, now)), header.index("RULE") + 2))
    return "Blockers, by the price of the nodes that they hold", [*lines, *left_out(len(blockers), len(shown))]


def opt_in_section(found: OptIn | None) -> tuple[str, list[str]]:
    title = "Nodes that one annotation would free"
    if found is None:
        return title, []
    beyond = " more" if found.beyond_the_plan else ", less what other moves would save anyway"
    return title, [
        f"{keys.SUCCESSOR_FIRST}: true on {counted(len(found.pdbs), 'PDB')} would save {price(found.saving)}{beyond}.",
        f"annotate: {named(found.pdbs)}",
        f"frees: {named(found.nodes)}",
    ]


def refused_pods(pods: Iterable[tuple[str, Sequence[Reason]]], now: datetime) -> list[str]:
    """Lists pods with the same reasons together, the most numerous first."""
    groups = grouped(pods, lambda one: tuple(why.message.replace(one[0], "") for why in one[1]))
    lines = []
    for alike in sorted(groups.values(), key=lambda group: -len(group))[:GROUPS_SHOWN]:
        lines.append(named([pod for pod, _ in alike]))
        for why in alike[0][1]:
            message, *rest = details(why, now)
            lines += indented((message, *indented(rest)))
    return [*lines, *left_out(len(groups), GROUPS_SHOWN)]
