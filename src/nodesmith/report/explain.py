"""An explanation as text for people."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

from nodesmith.analysis.explain.result import (
    Allowance,
    BudgetWindow,
    BufferExplanation,
    Explanation,
    NodeExplanation,
    OverlayExplanation,
    PodExplanation,
    PoolExplanation,
    WorkloadExplanation,
)
from nodesmith.analysis.explain.what_if import COULD_STRAND
from nodesmith.analysis.plan.waits import wait_among
from nodesmith.api import keys
from nodesmith.api.core.duration import format_time
from nodesmith.api.grouping import grouped
from nodesmith.report import sections
from nodesmith.report.sections import hourly, left_out, named, reason_lines
from nodesmith.report.text import counted, printable, table

Section = tuple[str, Iterable[str] | None]
NODES_LISTED = 40
RISKS_LISTED = 10
_PRICE_ANNOTATION = f"{keys.OWN_PREFIX}eviction-price"
_IN_A_MOVE = "In a move"
_RISKS = "Drains that Karpenter would start, and that can strand a pod"


def overview(found: Explanation) -> str:
    """The report on a whole cluster."""
    nodes = [item for item in found.items if isinstance(item, NodeExplanation)]
    pods = [item for item in found.items if isinstance(item, PodExplanation)]
    pools = [item for item in found.items if isinstance(item, PoolExplanation)]
    unplaced = [(pod.name, pod.reasons) for pod in pods if not pod.destination]
    placed = [pod.name for pod in pods if pod.destination]
    return sections.document(
        (_headline(found, nodes), None),
        sections.blocker_section(found.blockers, found.time),
        sections.opt_in_section(found.opt_in),
        (_RISKS, _risks(nodes)),
        (f"{counted(len(unplaced), 'pod')} with no place", sections.refused_pods(unplaced, found.time)),
        (f"{counted(len(placed), 'waiting pod')} with a place in the plan", [named(placed)] if placed else []),
        ("Nodes", _node_table(nodes)),
        ("Pools, and how many more nodes their budgets let go", _pool_table(pools)),
        ("Buffers", _summaries([item for item in found.items if isinstance(item, BufferExplanation)])),
        ("Overlays", _summaries([item for item in found.items if isinstance(item, OverlayExplanation)])),
    )


def in_depth(found: Explanation) -> str:
    """The report on one object."""
    (item,), now = found.items, found.time
    if isinstance(item, NodeExplanation):
        return sections.document(*_node(item, now))
    if isinstance(item, PoolExplanation):
        return sections.document(*_pool(item, now), sections.blocker_section(found.blockers, now))
    if isinstance(item, WorkloadExplanation):
        held = "Nodes that its own rules hold", sections.blocker_section(found.blockers, now)[1]
        return sections.document(*_workload(item, now), held)
    kind = item.__struct_config__.tag
    way = [item.departure] if isinstance(item, PodExplanation) and item.departure else []
    return sections.document(
        (f"{kind}/{item.name} {item.summary}", reason_lines(item.reasons, now)), (_IN_A_MOVE, reason_lines(way, now))
    )


def _headline(found: Explanation, nodes: Sequence[NodeExplanation]) -> str:
    prices = {node.name: node.price for node in nodes if node.price is not None}
    blocked = {name: prices.get(name, 0) for blocker in found.blockers for name in blocker.nodes}
    rules = f"Your rules hold {len(blocked):,}, at {hourly(sum(blocked.values()))}" if blocked else "No rule holds any"
    bill = f"{counted(len(prices), 'node')} at {sections.price(sum(prices.values()))}"
    return f"{bill}, as of {format_time(found.time)}." + (f" {rules}." if prices else "")


def _risks(nodes: Sequence[NodeExplanation]) -> list[str]:
    risks = [(node.name, why.message) for node in nodes for why in node.reasons if why.code == COULD_STRAND]
    return [*(printable(f"{name}: {text}") for name, text in risks[:RISKS_LISTED]), *left_out(len(risks), RISKS_LISTED)]


def _summaries(items: Sequence[BufferExplanation | OverlayExplanation]) -> list[str]:
    return [*table((item.name, item.summary) for item in items[:NODES_LISTED]), *left_out(len(items), NODES_LISTED)]


def _why(node: NodeExplanation) -> str:
    codes = dict.fromkeys(why.code for why in node.reasons if why.code != COULD_STRAND)
    return "going: " * node.going + ", ".join(codes)


def _shares(node: NodeExplanation) -> tuple[str, str]:
    used, size = node.load.requested, node.allocatable
    return f"{used.cpu / (size.cpu or 1):.0%}", f"{used.memory / (size.memory or 1):.0%}"


def _node_table(nodes: Sequence[NodeExplanation]) -> list[str]:
    """Lists the nodes or, in a large cluster, counts them by their reasons."""
    hint = "nodesmith explain node/NAME gives a node's reasons in full."
    if len(nodes) > NODES_LISTED:
        alike = grouped(nodes, _why)
        costs = {why: sum(node.price or 0 for node in members) for why, members in alike.items()}
        costliest = sorted(costs, key=lambda why: -costs[why])[:NODES_LISTED]
        groups = [(f"{len(alike[why]):,}", hourly(costs[why]), why) for why in costliest]
        return [*table([("NODES", "AN HOUR", "WHY"), *groups], right=(0, 1)), *left_out(len(costs), NODES_LISTED), hint]
    rows: list[Sequence[str]] = [("NAME", "TYPE", "AN HOUR", "PODS", "CPU", "MEMORY", "WHY")]
    for node in nodes:
        price = "-" if node.price is None else hourly(node.price)
        rows.append((node.name, node.instance_type or "-", price, str(node.load.pods), *_shares(node), _why(node)))
    return [*table(rows, (2, 3, 4, 5)), hint] if nodes else []


def _pool_table(pools: Sequence[PoolExplanation]) -> list[str]:
    rows = []
    for pool in pools:
        problems = dict.fromkeys(why.code for why in pool.reasons if not why.code.startswith("Budget"))
        rows.append((pool.name, *(_left(found) for found in pool.allowances), ", ".join(problems)))
    reasons = [found.reason.upper() for pool in pools[:1] for found in pool.allowances]
    return table([("NAME", *reasons, ""), *rows], (1, 2, 3)) if rows else []


def _left(found: Allowance) -> str:
    return _limit(None if found.allowed is None else max(found.allowed - found.going, 0))


def _limit(nodes: int | None) -> str:
    return "any" if nodes is None else str(nodes)


def _node(node: NodeExplanation, now: datetime) -> Iterator[Section]:
    cpu, memory = _shares(node)
    type_ = ", ".join(filter(None, (node.instance_type, node.capacity_type, node.zone)))
    facts = [("Pool", node.node_pool), ("Type", type_), ("Price", node.price and sections.price(node.price))]
    facts.append(("Of which", sections.extras(node.extras, sections.hourly)))
    facts.append(("Load", f"{counted(node.load.pods, 'pod')}; {cpu} of its CPU and {memory} of its memory requested"))
    if node.saving is not None and not node.going:
        facts.append(("At stake", _saving_text(node.saving)))
    yield f"node/{node.name} {node.summary}", table((name, text) for name, text in facts if text)
    yield "Why", reason_lines((why for why in node.reasons if why.code != COULD_STRAND), now)
    yield _IN_A_MOVE, reason_lines(node.departures, now)
    yield "Under Karpenter", (printable(why.message) for why in node.reasons if why.code == COULD_STRAND)


def _workload(workload: WorkloadExplanation, now: datetime) -> Iterator[Section]:
    pods = Counter(pod.node for pod in workload.pods)
    zones = Counter(zone for node in workload.nodes for zone in [node.zone or "no zone"] * pods[node.name])
    facts = [
        ("Zones", ", ".join(f"{count:,} in {zone}" for zone, count in sorted(zones.items()))),
        ("Cost", f"{sections.price(workload.cost)}, for the share of its nodes that it requests" * bool(workload.cost)),
    ]
    yield f"{workload.name} {workload.summary}", table(fact for fact in facts if fact[1]) or None
    shown = workload.reasons[:NODES_LISTED]
    yield "Its pods", [*reason_lines(shown, now), *left_out(len(workload.reasons), len(shown))]
    yield _IN_A_MOVE, reason_lines(workload.departures[:NODES_LISTED], now)
    nodes = sorted(workload.nodes, key=lambda node: (not node.going, -pods[node.name]))[:NODES_LISTED]
    rows = [(n.name, n.zone or "-", n.capacity_type or "-", str(pods[n.name]), _outlook(n, now)) for n in nodes]
    lines = table([("NAME", "ZONE", "MARKET", "ITS PODS", "THE NODE"), *rows], right=(3,))
    yield "Its nodes", [*lines, *left_out(len(workload.nodes), len(nodes))] if rows else []


def _outlook(node: NodeExplanation, now: datetime) -> str:
    wait = wait_among(node.reasons)
    due = f", until {sections.when(wait.until, now)}" if wait and wait.until else ""
    return f"{node.summary}: {_why(node).removeprefix('going: ')}{due}"


def _saving_text(saving: float) -> str:
    if saving < 0:
        return f"replacing it would add {sections.price(-saving)}"
    return f"removing it would save {sections.price(saving)}" if saving else "nothing is saved by removing it alone"


def _pool(pool: PoolExplanation, now: datetime) -> Iterator[Section]:
    problems = [why for why in pool.reasons if why.code != "BudgetOpen"]
    rows = []
    for found in pool.allowances:
        then = f"{_limit(found.allowed_then)} from {sections.when(found.changes_at, now)}" if found.changes_at else "-"
        rows.append((found.reason, _limit(found.allowed), str(found.going), _left(found), then))
    budgets = [(str(i), b.nodes, ", ".join(b.reasons or ["all"]), *_window(b, now)) for i, b in enumerate(pool.budgets)]
    health = {None: "", True: "its launches become nodes", False: "its launches are failing"}[pool.registration_healthy]
    replicas = "" if pool.replicas is None else f"{pool.replicas:,}"
    facts = [("Replicas", replicas), ("Overlays", ", ".join(pool.overlays)), ("Health", health)]
    facts.append(("Eviction price", _eviction_price(pool)))
    yield f"nodepool/{pool.name} {pool.summary}", table(fact for fact in facts if fact[1]) or None
    allowances = table([("REASON", "ALLOWED", "GOING", "LEFT", "NEXT"), *rows], (1, 2, 3))
    yield f"Nodes that may go at {format_time(now)}", allowances
    heads = "", "NODES", "REASONS", f"SCHEDULE ({pool.time_zone})", "NOW"
    yield "Budgets", table([heads, *budgets]) if budgets else []
    yield "In the way", reason_lines(problems, now)


def _eviction_price(pool: PoolExplanation) -> str:
    if pool.eviction_price is None:
        return ""
    source = "the default for pods of this cost" if pool.eviction_price_is_default else f"set by {_PRICE_ANNOTATION}"
    return f"{hourly(pool.eviction_price)} a pod, {source}" + ", so every saving is taken" * (not pool.eviction_price)


def _window(budget: BudgetWindow, now: datetime) -> tuple[str, str]:
    schedule = f"{budget.schedule} for {budget.duration}" if budget.schedule else "always"
    until = f" until {sections.when(budget.changes_at, now)}" if budget.changes_at else ""
    return schedule, ("active" if budget.active else "inactive") + until
