"""Finds the object that the user names."""

import difflib
from bisect import bisect_left
from collections.abc import Collection, Iterable
from typing import NamedTuple

from nodesmith.api import kinds
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.files.errors import InputError

NODE, POD, POOL, BUFFER, OVERLAY = "node", "pod", "nodepool", "capacitybuffer", "nodeoverlay"
_CLAIM = "nodeclaim"
_SPELLINGS = {"no": NODE, "po": POD, "cb": BUFFER, "overlays": OVERLAY} | {
    kind + s: kind for kind in (NODE, POD, POOL, BUFFER, OVERLAY, _CLAIM) for s in ("", "s")
}
_NAMESPACED = (POD, BUFFER)
_FORMS = "node/NAME, pod/NAMESPACE/NAME, nodepool/NAME, capacitybuffer/NAMESPACE/NAME or nodeoverlay/NAME"
_NEIGHBOURS = 500  # comparing a name with every pod's would take seconds


class ExplainSubject(NamedTuple):
    """The object that the user asked about."""

    kind: str
    name: str


def in_one_word(first: str | None, second: str | None, namespace: str | None) -> str | None:
    """Joins kubectl's `pod web-0 -n shop` into `pod/shop/web-0`."""
    text = "/".join(filter(None, (first, second)))
    word, _, name = text.partition("/")
    if namespace and _kind_of(word) not in _NAMESPACED:
        raise InputError("-n only says which pod or buffer is meant; pools and nodes serve all namespaces")
    return f"{word}/{namespace}/{name}" if namespace and name and "/" not in name else text or None


def find_subject(cluster: Cluster, text: str, shut_out: Collection[Reason] = ()) -> ExplainSubject:
    """Takes kubectl's spellings of a kind. A namespace may be left out where that is unambiguous.

    `shut_out` tells of the objects that a feature gate keeps out of the model.
    """
    word, _, name = text.partition("/")
    kind = _kind_of(word)
    known: dict[str, Collection[str]] = {NODE: cluster.nodes, POD: cluster.pods.all, POOL: cluster.pools}
    for gated, held in ((BUFFER, cluster.buffers.objects[kinds.CAPACITY_BUFFER]), (OVERLAY, cluster.overlays.objects)):
        known[gated] = [*held, *(found.name for found in map(subject_of, shut_out) if found.kind == gated)]
    if kind is None or not name:
        everything = (f"{kind}/{name}" for kind, names in known.items() for name in names)
        hint = _hint([found for found in everything if found.endswith(f"/{text}")])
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
