"""Taints and tolerations."""

import re
from collections.abc import Iterable
from datetime import datetime

from nodesmith.api import keys
from nodesmith.api.core.selectors import Requirement
from nodesmith.api.meta import Record

NO_SCHEDULE = "NoSchedule"
PREFER_NO_SCHEDULE = "PreferNoSchedule"
NO_EXECUTE = "NoExecute"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]*")  # unlike a label's, it has no plus sign or leading zero


class Taint(Record, frozen=True):
    """A taint on a node."""

    key: str = ""
    value: str = ""
    effect: str = ""
    time_added: datetime | None = None

    def same_as(self, other: "Taint") -> bool:
        """Returns whether both have one key and effect, of which a node holds one taint whatever its value."""
        return self.key == other.key and self.effect == other.effect

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class Toleration(Record, frozen=True):
    """A pod's toleration of taints."""

    key: str = ""
    operator: str = ""
    value: str = ""
    effect: str = ""
    toleration_seconds: int | None = None

    def tolerates(self, taint: Taint) -> bool:
        if self.effect not in ("", taint.effect) or self.key not in ("", taint.key):
            return False
        if self.operator in ("Gt", "Lt"):
            numbers = all(map(_PLAIN_INTEGER.fullmatch, (self.value, taint.value)))
            return numbers and Requirement(self.key, self.operator, (self.value,)).admits(taint.value)
        return self.operator == "Exists" or (self.operator in ("", "Equal") and self.value == taint.value)


DISRUPTED_TAINT = Taint(keys.DISRUPTED, effect=NO_SCHEDULE)
UNREGISTERED_TAINT = Taint(keys.UNREGISTERED, effect=NO_EXECUTE)
FENCE_TAINT = Taint(keys.FENCE, effect=PREFER_NO_SCHEDULE)
CORDON_TAINT = Taint(keys.UNSCHEDULABLE, effect=NO_SCHEDULE)

_KUBERNETES_PREFIXES = ("node.kubernetes.io/", "node.cloudprovider.kubernetes.io/")
_EPHEMERAL = (
    Taint(keys.NOT_READY, effect=NO_SCHEDULE),
    Taint(keys.NOT_READY, effect=NO_EXECUTE),
    Taint(keys.UNREACHABLE, effect=NO_SCHEDULE),
    Taint(keys.CLOUD_UNINITIALIZED, effect=NO_SCHEDULE),
    UNREGISTERED_TAINT,
)


def tolerated(taint: Taint, tolerations: Iterable[Toleration]) -> bool:
    return any(toleration.tolerates(taint) for toleration in tolerations)


def among(taint: Taint, taints: Iterable[Taint]) -> bool:
    return any(taint.same_as(other) for other in taints)


def is_ephemeral(taint: Taint) -> bool:
    """Returns whether every node may carry this taint while it boots."""
    return among(taint, _EPHEMERAL) or taint.key.startswith("readiness.k8s.io/")


def undeclared_taints(taints: Iterable[Taint], declared: Iterable[Taint]) -> list[Taint]:
    """Returns the taints that keep pods off a node and come from neither its claim, Kubernetes nor a disruption."""
    known = (*declared, DISRUPTED_TAINT)
    return [
        taint
        for taint in taints
        if taint.effect != PREFER_NO_SCHEDULE
        and taint.key != keys.FENCE
        and not (among(taint, known) or is_ephemeral(taint) or taint.key.startswith(_KUBERNETES_PREFIXES))
    ]
