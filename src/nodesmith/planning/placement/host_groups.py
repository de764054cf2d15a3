"""Waiting pods that must share a host, by required pod affinity to themselves or to each other."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nodesmith.api.core.quantity import Resources
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import Constraints, PodQuery
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.scheduling.rules import copies_with_room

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
    counted: dict[PodQuery, list[PendingGroup]] = defaultdict(list)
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


def hosts_sought(cluster: Cluster, constraints: Constraints) -> list[PodQuery]:
    """The pods with which these must share a host. DaemonSet pods are left out, since every node has them."""
    own = (query for terms in constraints.affinity for query in terms if query.per_host)
    return [q for q in own if not any(q in daemon.cls.counted_by for daemon in cluster.pods.daemons.values())]
