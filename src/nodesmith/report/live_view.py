"""The sandbox as it changes: a redrawn table on a terminal, and a line for each change anywhere else."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from nodesmith.report.text import counted, printable
from nodesmith.sandbox.status import SandboxNode, SandboxStatus, WaitingWorkload

_STATE_STYLES = {"ready": "green", "starting": "yellow", "leaving": "magenta"}
_BAR_WIDTH = 8
_WIDE = 120  # narrower terminals do without nodes' names and bars
_WAITING_SHOWN = 5
_LINES_PER_REASON = 2


def summary(status: SandboxStatus) -> str:
    launching = f" and {status.launching} launching" if status.launching else ""
    unpriced = sum(node.price is None for node in status.nodes)
    waiting = sum(group.count for group in status.waiting)
    return (
        f"{counted(len(status.nodes), 'node')}{launching}, {counted(status.running, 'pod')} running, "
        f"{waiting} waiting, ${status.bill:,.4f} an hour"
    ) + (f" plus {counted(unpriced, 'node')} of unknown price" if unpriced else "")


def waiting_line(group: WaitingWorkload) -> str:
    others = f" and {group.count - 1} like it" if group.count > 1 and group.name.startswith("pod/") else ""
    return printable(f"{group.name}{others}: {group.reason}")


@contextmanager
def live_view(console: Console) -> Iterator[Callable[[SandboxStatus], None]]:
    """Yields the function that shows the sandbox's status."""
    if not console.is_terminal or console.is_dumb_terminal:
        yield _line_printer(console)
        return
    with Live(console=console, auto_refresh=False) as live:
        yield lambda status: live.update(_screen(status, console.width, console.height), refresh=True)


def _line_printer(console: Console) -> Callable[[SandboxStatus], None]:
    nodes: set[str] = set()
    shown: set[str] = set()

    def show(status: SandboxStatus) -> None:
        nonlocal nodes, shown
        present = {node.name for node in status.nodes}
        gone = (f"node/{name} gone" for name in sorted(nodes - present))
        lines = [*gone, *map(_node_line, status.nodes), *map(waiting_line, status.waiting), summary(status)]
        for line in lines:
            if line not in shown:
                console.out(line, highlight=False)
        nodes, shown = present, set(lines)

    return show


def _node_line(node: SandboxNode) -> str:
    facts = filter(None, (node.instance_type, node.zone, node.capacity_type, f"${_price(node)} an hour"))
    return printable(f"node/{node.name} {node.state}: {', '.join(facts)}")


def _screen(status: SandboxStatus, width: int, height: int) -> RenderableType:
    waiting = [Text(waiting_line(group), style="yellow") for group in status.waiting[:_WAITING_SHOWN]]
    for line in waiting:
        line.truncate(_LINES_PER_REASON * (width - 10), overflow="ellipsis")
    waiting += _more(len(status.waiting) - _WAITING_SHOWN)
    rows = max(3, height - 10 - _LINES_PER_REASON * len(waiting))
    parts: list[RenderableType] = [Text(summary(status), style="bold")]
    if status.nodes:
        parts += ["", _table(status.nodes[:rows], width >= _WIDE), *_more(len(status.nodes) - rows)]
    if waiting:
        parts += ["", *waiting]
    return Group("", *parts)


def _table(nodes: Sequence[SandboxNode], wide: bool) -> Table:
    words = ["NODE"] * wide + ["POOL", "TYPE", "ZONE", "MARKET"]
    table = Table(
        *(Column(name, overflow="ellipsis") for name in words),
        *(Column(name, justify="right", no_wrap=True) for name in ("$/HOUR", "PODS", "CPU", "MEM")),
        Column("STATE", no_wrap=True),
        box=None,
        padding=(0, 1 + wide, 0, 0),
        pad_edge=False,
        header_style="dim",
    )
    for node in nodes:
        names = [node.name] * wide + [node.pool, node.instance_type, node.zone, node.capacity_type]
        table.add_row(
            *(Text(printable(name), no_wrap=True) for name in names),
            _price(node),
            str(node.pods),
            _fill(node.cpu_fill, wide),
            _fill(node.memory_fill, wide),
            Text(node.state, style=_STATE_STYLES.get(node.state, "red")),
        )
    return table


def _fill(share: float, with_bar: bool) -> Text:
    full = min(_BAR_WIDTH, round(share * _BAR_WIDTH))
    bar = [("━" * full, "cyan"), ("─" * (_BAR_WIDTH - full), "dim")] if with_bar else []
    return Text.assemble(*bar, f"{share:>{5 if with_bar else 4}.0%}")


def _price(node: SandboxNode) -> str:
    return "?" if node.price is None else f"{node.price:.4f}"


def _more(count: int) -> list[Text]:
    return [Text(f"and {count} more", style="dim")] if count > 0 else []
