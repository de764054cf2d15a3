"""Whether a consolidation that has lost room to newcomers goes on: what finishing saves, and what it may buy."""

from collections.abc import Iterable, Sequence

from nodesmith.api.core.quantity import PODS, Resources, add_resources
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import PodState
from nodesmith.planning.costs import hourly_cost
from nodesmith.planning.launch.launches import Launch
from nodesmith.planning.moves.move import Move


def saving_by_finishing(cluster: Cluster, move: Move) -> float:
    """Dollars an hour that finishing saves over going back, which keeps the sources and the replacements in use."""
    sources = filter(None, map(cluster.nodes.get, move.source_names))
    unused = (n for n in cluster.nodes.values() if n.claim and n.claim.name in move.launched and not n.workloads)
    return sum(hourly_cost(cluster, node) for node in sources) - sum(hourly_cost(cluster, node) for node in unused)


def total_requests(pods: Iterable[PodState]) -> Resources:
    total: Resources = {}
    for state in pods:
        add_resources(total, state.cls.requests)
    return total


def makes_up_for(launches: Sequence[Launch], newcomers: Iterable[PodState], extended: Resources) -> bool:
    """Whether the launches' pods, with those of earlier extensions, ask for no more than the newcomers do.

    That is rounded up to a whole pod, since a pod that loses part of its place loses all of it. Room runs out in one
    resource, so one is enough. Pod slots count only for pods that ask for nothing else.
    """
    pods = [state for launch in launches for state in launch.pods]
    taken, asked = total_requests(newcomers), total_requests(pods)

    def but_one(name: str) -> int:
        return extended.get(name, 0) + asked.get(name, 0) - max(state.cls.requests.get(name, 0) for state in pods)

    resources = [name for name, amount in asked.items() if amount and name != PODS] or [PODS]
    return bool(pods) and any(but_one(name) < taken.get(name, 0) for name in resources)
