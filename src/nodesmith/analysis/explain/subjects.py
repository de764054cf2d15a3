"""Finds the object that the user names."""

import difflib
from bisect import bisect_left
from collections.abc import Collection, Iterable
from typing import NamedTuple

from nodesmith.analysis.workloads import pods_by_workload
from nodesmith.api import kinds
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.files.errors import InputError

NODE, POD, POOL, BUFFER, OVERLAY = "node", "pod", "nodepool", "capacitybuffer", "nodeoverlay"
WORKLOAD = "workload"
"""The kind of every subject that owns pods. Its name starts with its own kind, as in `deployment/shop/web`."""
_CLAIM = "nodeclaim"
_SPELLINGS = {"no": NODE, "po": POD, "cb": BUFFER, "overlays": OVERLAY} | {
    kind + s: kind for kind in (NODE, POD, POOL, BUFFER, OVERLAY, _CLAIM) for s in ("", "s")
}
_NAMESPACED = (POD, BUFFER)
_SHORT_NAMES = {"deploy": "deployment", "sts": "statefulset", "ds": "daemonset", "rs": "replicaset", "cj": "cronjob"}
_SHORT_NAMES |= {"ro": "rollout", "rc": "replicationcontroller"}
_USUAL_WORKLOADS = frozenset((*_SHORT_NAMES.values(), "job"))
_FORMS = (
    "node/NAME, pod/NAMESPACE/NAME, a workload such as deployment/NAMESPACE/NAME, nodepool/NAME, "
    "capacitybuffer/NAMESPACE/NAME or nodeoverlay/NAME"
)
_NEIGHBOURS = 500  # comparing a name with every pod's would take seconds


class ExplainSubject(NamedTuple):
    """The object that the user asked about."""

    kind: str
    name: str


def in_one_word(first: str | None, second: str | None, namespace: str | None) -> str | None:
    """Joins kubectl's `pod web-0 -n shop` into `pod/shop/web-0`."""
    text = "/".join(filter(None, (first, second)))
    word, _, name = text.partition("/")
    if namespace and (not name or _kind_of(word) not in (None, *_NAMESPACED)):
        raise InputError("-n only says which pod, workload or buffer is meant; pools and nodes serve all namespaces")
    return f"{word}/{namespace}/{name}" if namespace and name and "/" not in name else text or None


def find_subject(
    cluster: Cluster, text: str, shut_out: Collection[Reason] = (), written: Iterable[str] = ()
) -> ExplainSubject:
    """Takes kubectl's spellings of a kind. A namespace may be left out where that is unambiguous.

    `shut_out` tells of the objects that a feature gate keeps out of the model. `written` names the workloads of the
    input, which may have no pod.
    """
    word, _, name = text.partition("/")
    kind = _kind_of(word)
    known: dict[str, Collection[str]] = {NODE: cluster.nodes, POD: cluster.pods.all, POOL: cluster.pools}
    for gated, held in ((BUFFER, cluster.buffers.objects[kinds.CAPACITY_BUFFER]), (OVERLAY, cluster.overlays.objects)):
        known[gated] = [*held, *(found.name for found in map(subject_of, shut_out) if found.kind == gated)]
    if kind is None or not name:
        workloads = {*pods_by_workload(cluster), *written}
        if found := find_workload(text, workloads, "has a pod that runs or waits"):
            return ExplainSubject(WORKLOAD, found)
        everything = (*sorted(workloads), *(f"{kind}/{name}" for kind, names in known.items() for name in names))
        hint = _hint([other for other in everything if other.endswith(f"/{name or text}")])
        raise InputError(f"{text!r} is not {_FORMS}{hint}")
    if kind in (NODE, _CLAIM) and name not in known[NODE]:
        name = next((node.name for node in cluster.nodes.values() if node.claim and node.claim.name == name), name)
    if kind in _NAMESPACED and "/" not in name:
        namesakes = [key for key in known[kind] if key.endswith(f"/{name}")]
        name = namesakes[0] if len(namesakes) == 1 else name
    noun, kind = ("running or waiting pod" if kind == POD else kind), (NODE if kind == _CLAIM else kind)
    if name not in known[kind]:
        raise InputError(f"there is no {noun} {name!r}{_hint([f'{kind}/{n}' for n in _near(name, known[kind])])}")
    return ExplainSubject(kind, name)


def find_workload(text: str, known: Collection[str], condition: str) -> str | None:
    """Returns the known workload that the text names, or None if it names no kind of workload.

    Raises InputError, which says that no such workload meets the `condition`, or that several namespaces have one.
    """
    word, _, name = text.partition("/")
    word, served = word.lower().partition(".")[0], _USUAL_WORKLOADS | {other.partition("/")[0] for other in known}
    spellings = (_SHORT_NAMES.get(word, word), word.removesuffix("s"), word.removesuffix("es"))
    if not name or (kind := next((spelling for spelling in spellings if spelling in served), None)) is None:
        return None
    namesakes = sorted(other for other in known if other.endswith(f"/{name}"))
    found = [other for other in namesakes if other.startswith(f"{kind}/")]
    if len(found) > 1:
        raise InputError(f"{kind} {name!r} is in {len(found)} namespaces, so name one with -n{_hint(found)}")
    if not found:
        near = _near(name, (other.removeprefix(f"{kind}/") for other in known if other.startswith(f"{kind}/")))
        raise InputError(f"no {kind} {name!r} {condition}{_hint(namesakes or [f'{kind}/{other}' for other in near])}")
    return found[0]


def subject_of(why: Reason) -> ExplainSubject:
    kind, _, name = (why.object or "").partition("/")
    return ExplainSubject(kind, name)


def _kind_of(word: str) -> str | None:
    return _SPELLINGS.get(word.lower().removesuffix(".karpenter.sh").removesuffix(f".{kinds.CAPACITY_BUFFER.group}"))


def _near(name: str, names: Iterable[str]) -> list[str]:
    ordered = sorted(names)
    place, last_part = bisect_left(ordered, name), name.rpartition("/")[2]
    containing = [other for other in ordered if last_part in other][:_NEIGHBOURS]
    neighbours = ordered[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS]
    return difflib.get_close_matches(name, containing, cutoff=0) or difflib.get_close_matches(name, neighbours)


def _hint(names: list[str]) -> str:
    return f"; did you mean {' or '.join(names[:3])}?" if names else ""
