"""Resolving the names that a scenario uses. Each function raises InputError for one that leads nowhere."""

from collections.abc import Collection, Sequence

from nodesmith.api import kinds
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.files.faults import suggestion
from nodesmith.sim.cluster.cluster import SimCluster
from nodesmith.sim.scenario.reading import ScenarioLocation

_SHORT_NAMES = {
    "deploy": "deployment",
    "sts": "statefulset",
    "ds": "daemonset",
    "rs": "replicaset",
    "pdb": "poddisruptionbudget",
    "pvc": "persistentvolumeclaim",
    "ns": "namespace",
}


def parse_target(cluster: SimCluster, target: str, location: ScenarioLocation) -> tuple[Kind[Object], str]:
    """`KIND/NAME` or `KIND/NAMESPACE/NAME`, as a kind and a key."""
    word, *names = target.split("/")
    served = [kind for kind in cluster.server.kinds if kind is not kinds.EVENT]
    word = _SHORT_NAMES.get(word.lower(), word.lower())
    kind = next((kind for kind in served if word in (kind.name.lower(), kind.plural)), None)
    if kind is None or not all(names) or len(names) not in (1, 1 + kind.namespaced):
        hint = "" if kind else suggestion(word, (kind.name.lower() for kind in served))
        raise location.fault(f"{target!r} is not KIND/NAME or KIND/NAMESPACE/NAME of a simulated kind{hint}")
    return kind, "/".join(["default", *names] if kind.namespaced and len(names) == 1 else names)


def find_target(
    cluster: SimCluster, target: str, location: ScenarioLocation, allowed: Sequence[Kind[Object]] = ()
) -> tuple[Kind[Object], Object]:
    kind, key = parse_target(cluster, target, location)
    if allowed and kind not in allowed:
        raise location.fault(f"this takes a {' or '.join(other.name for other in allowed)}, not a {kind.name}")
    if (found := cluster.get(kind, key)) is None:
        known, name = cluster.server.all(kind), key.rpartition("/")[2]
        elsewhere = [other for other in known if other.rpartition("/")[2] == name]
        hint = f"; did you mean {kind.name.lower()}/{elsewhere[0]}?" if elsewhere else suggestion(key, known)
        raise location.fault(f"there is no {kind.name} {key} at that time{hint}")
    return kind, found


def require(name: str, known: Collection[str], what: str, location: ScenarioLocation) -> None:
    """An empty name is no reference."""
    if name and name not in known:
        choices = (
            f"; the choices are {', '.join(sorted(known))}" if 0 < len(known) <= 6 else suggestion(name, sorted(known))
        )
        raise location.fault(f"there is no {what} {name}{choices}")
