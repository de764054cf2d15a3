"""The user's own rules that keep nodes, ranked by what those nodes cost."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nodesmith.analysis.plan.billing import dollars
from nodesmith.analysis.plan.result import Blocker
from nodesmith.api import pause
from nodesmith.api.reasons import Reason, is_users_rule
from nodesmith.cluster.model import Cluster
from nodesmith.planning.costs import idle_share


class Holding(NamedTuple):
    """One rule's hold on one node."""

    node: str
    why: Reason
    culprit: str
    """The pods of one workload count as one."""
    price: float
    idle: float


def holdings_of(cluster: Cluster, reasons: Mapping[str, Iterable[Reason]]) -> Iterator[Holding]:
    """`reasons` are by the name of the node."""
    for name in sorted(reasons):
        if rules := list(filter(is_users_rule, reasons[name])):
            price = cluster.price_of(cluster.nodes[name]) or 0
            idle = price * idle_share(cluster.nodes[name])
            yield from (Holding(name, why, _culprit(cluster, why), price, idle) for why in rules)


def rank_blockers(holdings: Iterable[Holding]) -> list[Blocker]:
    groups: dict[tuple[str, str], list[Holding]] = {}
    for holding in holdings:
        groups.setdefault((holding.why.code, holding.culprit), []).append(holding)
    return sorted(map(_blocker, groups.values()), key=lambda blocker: (-blocker.cost, -blocker.idle))


def _blocker(group: Sequence[Holding]) -> Blocker:
    """It lasts until it lets the last of its nodes go."""
    first, ends = group[0], [holding.why.until for holding in group]
    why = replace(first.why, until=max(filter(None, ends)) if all(ends) else None)
    if first.culprit and (others := len({holding.why.object for holding in group}) - 1):
        why = replace(why, message=f"{why.message} (and {others} more of {first.culprit})")
    nodes = {holding.node: holding for holding in group}.values()
    return Blocker(why, [h.node for h in nodes], dollars(h.price for h in nodes), dollars(h.idle for h in nodes))


def _culprit(cluster: Cluster, why: Reason) -> str:
    if why.code == "SpotToSpotOff":
        return ""  # one gate for all nodes
    if why.code in (pause.PAUSED, pause.UNREADABLE):
        return why.fix or ""  # one switch holds every pause, and each is ended on its own
    kind, _, key = (why.object or "").partition("/")
    state = cluster.pods.all.get(key) if kind == "pod" else None
    if state and (owner := state.pod.controller):
        return f"{owner.kind} {state.pod.metadata.namespace}/{owner.name}"
    return why.object or ""
