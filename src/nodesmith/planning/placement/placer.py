"""Finding places for pods on given nodes by the scheduler's rules, together for those that must share a host."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nodesmith.api.core.quantity import Resources
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, DomainCountQuery
from nodesmith.cluster.state import NodeState, PodState
from nodesmith.planning.placement.free_capacity import FreeCapacityIndex
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.scheduling.rules import (
    ReachableDomains,
    copies_with_room,
    fixed_refusal,
    inter_pod_refusal,
    neighbour_refusal,
)

RulesFor = Callable[[PendingGroup], tuple[Constraints, ReachableDomains | None]]
"""Returns what a group asks of a node, and the further domains that its spreads must hold over."""
Members = dict[PendingGroup, int]
"""So many pods of each group, for one host."""


@dataclass(eq=False)
class HostGroup:
    """Pending pods that must share a host, by required pod affinity."""

    followers: list[PendingGroup]
    """The groups that have the affinity."""
    anchors: list[PendingGroup]
    """The groups that it selects and that have none. Each host of the followers needs one pod of each."""

    def whole(self) -> Members:
        return dict.fromkeys(waiting(self.anchors), 1) | {g: len(g.pods) for g in waiting(self.followers)}

    def share(self) -> Members:
        """The pods for one host, if the followers divide evenly among the anchors' pods. Empty once either runs out."""
        hosts = min((len(anchor.pods) for anchor in self.anchors), default=0)
        if not hosts or not waiting(self.followers):
            return {}
        return dict.fromkeys(self.anchors, 1) | {g: -(-len(g.pods) // hosts) for g in waiting(self.followers)}


def find_host_groups(cluster: Cluster, pending: Sequence[PendingGroup]) -> list[HostGroup]:
    """The host groups that can start on a host where none of their pods is yet."""
    with_affinity = (group for group in pending if group.cls.needs.required.affinity and group.pods)
    sought = {g: queries for g in with_affinity if (queries := hosts_sought(cluster, g.cls.needs.required))}
    if not sought:
        return []
    counted: dict[DomainCountQuery, list[PendingGroup]] = defaultdict(list)
    for group in waiting(pending):
        for query in group.cls.counted_by:
            counted[query].append(group)
    linked = {group: [group] for group in waiting(pending)}
    for follower, queries in sought.items():
        for query in queries:
            anchors = [group for group in counted[query] if group not in sought]
            for other in anchors[:1] + [group for group in counted[query] if group in sought]:
                if (own := linked[follower]) is not (theirs := linked[other]):
                    own += theirs
                    linked |= dict.fromkeys(theirs, own)
    groups = (
        HostGroup([g for g in members if g in sought], [g for g in members if g not in sought])
        for members in {id(linked[follower]): linked[follower] for follower in sought}.values()
    )
    return [group for group in groups if group.anchors or any(map(may_start_anywhere, group.followers))]


def may_start_anywhere(group: PendingGroup) -> bool:
    """Whether the next pod would be the first of those that require a host with each other."""
    own = [query for terms in group.cls.needs.required.affinity for query in terms if query.per_host]
    return bool(own) and all(q in group.cls.counted_by and not group.cls.counted_by[q].counts for q in own)


def full_host(cluster: Cluster, group: PendingGroup) -> Reason | None:
    """The reason why these pods wait, if those that they must join are all on full nodes. No launch mends that."""
    for query in hosts_sought(cluster, group.cls.needs.required):
        hosts = {node for cls in cluster.topology.tallies[query].members for node in cls.nodes}
        if any(copies_with_room(group.cls.needs, node) for node in hosts):
            continue
        for node in sorted(hosts, key=lambda node: node.name):
            if there := sorted(state.pod.key for state in node.pods.values() if query in state.cls.counted_by):
                pods = f"pod {there[0]}" + (f" and {len(there) - 1} more with its labels" if there[1:] else "")
                # Events show only the message. Without the cordon, the next pod would take the same place.
                message = (
                    f"the pod must share a host with {pods}, and node {node.name} has no room for it "
                    f"(delete {'those pods' if there[1:] else 'that pod'} while the node is cordoned)"
                )
                return Reason("PodAffinity", message, f"pod/{there[0]}")
    return None


def requests_of(members: Members) -> Resources:
    total = Counter[str]()
    for group, count in members.items():
        total.update({resource: amount * count for resource, amount in group.cls.requests.items()})
    return total


def hosts_sought(cluster: Cluster, constraints: Constraints) -> list[DomainCountQuery]:
    """The pods with which these must share a host. DaemonSet pods are left out, since every node has them."""
    own = (query for terms in constraints.affinity for query in terms if query.per_host)
    return [q for q in own if not any(q in daemon.cls.counted_by for daemon in cluster.pods.daemons.values())]


def required_rules(group: PendingGroup) -> tuple[Constraints, None]:
    return group.cls.needs.required, None


@dataclass(slots=True)
class PodsDueOnNode:
    """How many more pods a node is meant to get."""

    node: NodeState
    count: int


@dataclass(slots=True)
class PlacementAttempt:
    """Some placements that are undone unless `kept` is set."""

    kept: bool = False


class Placer:
    """Places pending pods on nodes in the model, and remembers which it put where. Use it within a trial."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.assumed_pods: dict[NodeState, list[PodState]] = {}

    def assume(self, group: PendingGroup, node: NodeState, count: int = 1) -> None:
        """Puts the group's next pods on the node, unchecked."""
        pods = [group.pods.popleft() for _ in range(count)]
        self.assumed_pods.setdefault(node, []).extend(pods)
        if group.volumes:
            for pod in pods:
                self.cluster.put(pod, node)
        else:
            self.cluster.place(group.cls, node, count)

    @contextmanager
    def attempt(self, groups: Iterable[PendingGroup]) -> Iterator[PlacementAttempt]:
        """Starts an attempt. Unless it is kept, the model and these groups are left as they were."""
        before = [(g, g.pods.copy(), g.relaxations.copy(), g.strict_spread) for g in groups]
        attempt, counts = PlacementAttempt(), {node: len(pods) for node, pods in self.assumed_pods.items()}
        with self.cluster.trial() as trial:
            yield attempt
            if attempt.kept:
                trial.keep()
                return
        self.assumed_pods = {node: self.assumed_pods[node][:count] for node, count in counts.items()}
        for group, pods, relaxations, strict_spread in before:
            group.pods, group.relaxations, group.strict_spread = pods, relaxations, strict_spread

    def place_together(self, members: Members, node: NodeState, rules_for: RulesFor) -> bool:
        """Places all the members on the node, or none, and returns which."""
        if any(amount > node.free(resource) for resource, amount in requests_of(members).items()):
            return False
        quotas, apart = {group: PodsDueOnNode(node, count) for group, count in members.items()}, Placer(self.cluster)
        with apart.attempt(members) as attempt:
            apart.fill_quotas({group: [quota] for group, quota in quotas.items()}, rules_for)
            attempt.kept = not any(quota.count for quota in quotas.values())
        if attempt.kept:
            self.assumed_pods.setdefault(node, []).extend(apart.assumed_pods[node])
        return attempt.kept

    def place_on(
        self,
        groups: Sequence[PendingGroup],
        nodes: Sequence[NodeState],
        rules_for: RulesFor,
        *,
        whole_groups: bool = False,
    ) -> None:
        """Places by first fit, in the order given. `whole_groups` is as in `place_among`."""
        if nodes and (groups := waiting(groups)):
            index = FreeCapacityIndex(nodes, (r for group in groups for r in group.cls.requests))
            (self.place_among if whole_groups else self._first_fit)(groups, index, rules_for)

    def place_among(self, groups: Sequence[PendingGroup], index: FreeCapacityIndex, rules_for: RulesFor) -> None:
        """Places by first fit, but gives no pod a place that is too small for those that must share its host."""
        if not (sharing := find_host_groups(self.cluster, groups)):
            self._first_fit(groups, index, rules_for)
            return
        with self.attempt(groups) as attempt:
            self._first_fit(groups, index, rules_for)
            attempt.kept = not any(waiting(host_group.followers) for host_group in sharing)
        if not attempt.kept:
            for host_group in sharing:
                self._place_host_group(host_group, index, rules_for)
            left = {g for own in sharing if waiting(own.followers) for g in (*own.followers, *own.anchors)}
            self._first_fit([group for group in groups if group not in left], index, rules_for)

    def _place_host_group(self, host_group: HostGroup, index: FreeCapacityIndex, rules_for: RulesFor) -> None:
        def assume(members: Members) -> bool:
            roomy = index.with_room_for(requests_of(members))
            return any(self.place_together(members, node, rules_for) for node in roomy)

        self._first_fit([g for g in host_group.followers if not may_start_anywhere(g)], index, rules_for)
        if waiting(host_group.followers) and not assume(host_group.whole()):
            while (members := host_group.share()) and assume(members):
                pass

    def _first_fit(self, groups: Sequence[PendingGroup], index: FreeCapacityIndex, rules_for: RulesFor) -> None:
        def quotas(group: PendingGroup) -> Iterable[PodsDueOnNode]:
            return (PodsDueOnNode(node, len(group.pods)) for node in index.suiting(group.cls, rules_for(group)[0]))

        self._fill({group: quotas(group) for group in waiting(groups)}, rules_for)

    def fill_quotas(self, plan: Mapping[PendingGroup, Iterable[PodsDueOnNode]], rules_for: RulesFor) -> None:
        """Fills the quotas as far as the rules allow."""

        def suitable(group: PendingGroup) -> Iterable[PodsDueOnNode]:
            needs, (constraints, _) = group.cls.needs, rules_for(group)
            return (quota for quota in plan[group] if not fixed_refusal(needs, constraints, quota.node.shape))

        self._fill({group: suitable(group) for group in plan}, rules_for)

    def _fill(self, open_quotas: dict[PendingGroup, Iterable[PodsDueOnNode]], rules_for: RulesFor) -> None:
        """Fills the quotas in rounds, since one pod may open the way for another."""
        to_try = list(open_quotas)
        while to_try:
            changed: set[DomainCountQuery] = set()
            for group in to_try:
                before = len(group.pods)
                open_quotas[group] = self._fill_group(group, open_quotas[group], rules_for)
                if len(group.pods) < before:
                    changed.update(group.cls.counted_by)
            to_try = [g for g in waiting(open_quotas) if not changed.isdisjoint(rules_for(g)[0].queries())]

    def _fill_group(
        self, group: PendingGroup, quotas: Iterable[PodsDueOnNode], rules_for: RulesFor
    ) -> list[PodsDueOnNode]:
        """Places one group, repeatedly if a spread or an affinity can open a node that was closed a moment ago."""
        constraints, _ = rules_for(group)
        while True:
            before = len(group.pods)
            quotas = self._fill_once(group, quotas, rules_for)
            if len(group.pods) in (0, before) or not (constraints.spreads or constraints.affinity):
                return quotas

    def _fill_once(
        self, group: PendingGroup, quotas: Iterable[PodsDueOnNode], rules_for: RulesFor
    ) -> list[PodsDueOnNode]:
        """Tries each quota once, and returns those that are worth another try."""
        needs, (constraints, reach) = group.cls.needs, rules_for(group)
        # Pods that mind neither ports nor neighbours cannot get in each other's way.
        indifferent = not (needs.ports or constraints.spreads or constraints.anti_affinity)
        size_only = indifferent and not (constraints.affinity or group.cls.counted_by)
        wide = constraints.wide_keys()
        closed: set[tuple[str | None, ...]] = set()  # domains that have refused since the last pod was placed
        still_open = []
        for quota in quotas:
            node = quota.node
            domain = tuple(map(node.shape.labels.get, wide))
            if domain in closed:
                still_open.append(quota)
                continue
            room = min(copies_with_room(needs, node), quota.count, len(group.pods))
            limited = group.volumes and node.shape.attach_limits
            if room and size_only and not limited:  # only size can keep it off, which is the usual case
                self.assume(group, node, room)
                quota.count, room = quota.count - room, 0
            while room and not inter_pod_refusal(self.cluster, group.pods[0], constraints, node, reach):
                count = room if indifferent and not limited else 1
                self.assume(group, node, count)
                quota.count -= count
                room -= count
                closed.clear()
            if not group.pods:
                return []
            if room:
                still_open.append(quota)
                if wide:
                    topology, labels = self.cluster.topology, node.shape.labels
                    why = neighbour_refusal(topology, group.cls, constraints, labels, reach, per_host=False)
                    if why and why.code == "TopologySpread":
                        closed.add(domain)
        return still_open
