"""Waiting pods that must share a host, by required pod affinity to themselves or to each other."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nodesmith.api.core.quantity import Resources
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.needs import PodQuery
from nodesmith.planning.placement.pending import PendingGroup, waiting
from nodesmith.scheduling.rules import copies_with_room

Members = dict[PendingGroup, int]
"""So many pods of each backlog, for one host."""


@dataclass(eq=False)
class HostGroup:
    followers: list[PendingGroup]
    """They have the affinity."""
    anchors: list[PendingGroup]
    """They have none. Each host of the followers needs one pod of each."""

    def whole(self) -> Members:
        return dict.fromkeys(waiting(self.anchors), 1) | {b: len(b.pods) for b in waiting(self.followers)}

    def share(self) -> Members:
        """For one host, if the followers are to divide evenly among the anchors' pods. Empty once either runs out."""
        hosts = min((len(anchor.pods) for anchor in self.anchors), default=0)
        if not hosts or not waiting(self.followers):
            return {}
        return dict.fromkeys(self.anchors, 1) | {b: -(-len(b.pods) // hosts) for b in waiting(self.followers)}


def find_host_groups(cluster: Cluster, pending: Sequence[PendingGroup]) -> list[HostGroup]:
    """Those that can start on a host where none of their pods is yet."""
    sought = {
        b: queries for b in pending if b.cls.needs.required.affinity and b.pods and (queries := _sought(cluster, b))
    }
    if not sought:
        return []
    counted: dict[PodQuery, list[PendingGroup]] = defaultdict(list)
    for group in waiting(pending):
        for query in group.cls.counted_by:
            counted[query].append(group)
    linked = {group: [group] for group in waiting(pending)}
    for follower, queries in sought.items():
        for query in queries:
            for other in [b for b in counted[query] if b not in sought][:1] + [
                b for b in counted[query] if b in sought
            ]:
                if (own := linked[follower]) is not (theirs := linked[other]):
                    own += theirs
                    linked |= dict.fromkeys(theirs, own)
    groups = (
        HostGroup([b for b in members if b in sought], [b for b in members if b not in sought])
        for members in {id(linked[follower]): linked[follower] for follower in sought}.values()
    )
    return [group for group in groups if group.anchors or any(map(may_start_anywhere, group.followers))]


def may_start_anywhere(group: PendingGroup) -> bool:
    """Whether the next pod would be the first of those that require a host with each other."""
    own = [query for terms in group.cls.needs.required.affinity for query in terms if query.per_host]
    return bool(own) and all(q in group.cls.counted_by and not group.cls.counted_by[q].counts for q in own)


def full_host(cluster: Cluster, group: PendingGroup) -> Reason | None:
    """That the pods which these must join are all on nodes without room. No launch mends that."""
    for query in _sought(cluster, group):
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


def _sought(cluster: Cluster, group: PendingGroup) -> list[PodQuery]:
    """Every node has its DaemonSet pods, so an affinity to those makes no group."""
    own = (query for terms in group.cls.needs.required.affinity for query in terms if query.per_host)
    return [q for q in own if not any(q in daemon.cls.counted_by for daemon in cluster.pods.daemons.values())]
