"""Karpenter's running pods, which show a Karpenter that no Lease does: a standby, or one without leader election."""

import re
from collections.abc import Iterator
from datetime import datetime

import msgspec

from nodesmith.api.kinds import POD
from nodesmith.api.meta import Json, Object, Record
from nodesmith.kube.client import HttpApi, path_of
from nodesmith.kube.clock import Clock
from nodesmith.kube.lease import KARPENTERS, Rival

_FROM_CACHE = {"labelSelector": "app.kubernetes.io/name=karpenter", "resourceVersion": "0"}
_FLAG = re.compile(r"--?([a-z-]+)(?:[= ]([^-\s]\S*))?")
_TRUE = ("1", "t", "T", "true", "True", "TRUE")  # as Go parses a boolean


class _Variable(Record, frozen=True):
    """An environment variable. One that refers to another object has no value here."""

    name: str
    value: str = ""


class _Container(Record, frozen=True):
    """What a container is started with."""

    name: str
    args: tuple[str, ...] = ()
    env: tuple[_Variable, ...] = ()


class _ContainerStatus(Record, frozen=True):
    """Whether a container runs."""

    name: str
    ready: bool = False
    restart_count: int = 0
    state: Json = msgspec.field(default_factory=dict)


class _Spec(Record, frozen=True):
    """A pod's containers."""

    containers: tuple[_Container, ...] = ()


class _Status(Record, frozen=True):
    """Their states."""

    container_statuses: tuple[_ContainerStatus, ...] = ()


class _Pod(Object, frozen=True):
    """The parts of a pod that the store does not keep."""

    spec: _Spec = _Spec()
    status: _Status = _Status()


async def running_karpenters(api: HttpApi, clock: Clock) -> list[Rival]:
    """Raises ApiError."""
    listing = await api.request("GET", path_of(POD), query=_FROM_CACHE)
    return [found for pod in listing.get("items") or () for found in karpenters_in(pod, clock.now())]


def karpenters_in(body: Json, now: datetime) -> Iterator[Rival]:
    """Each with the Lease that it would act under."""
    pod = msgspec.convert(body, _Pod)
    if (gone := pod.metadata.deletion_timestamp) and gone < now:  # on a lost node, its status never changes
        return
    # One that keeps crashing counts only once it is ready, or we would give way at each of its starts.
    up = [s.name for s in pod.status.container_statuses if "running" in s.state and (s.ready or not s.restart_count)]
    for container in pod.spec.containers:
        settings = {variable.name: variable.value for variable in container.env}
        if container.name not in up or "KARPENTER_SERVICE" not in settings:
            continue
        for flag, value in _FLAG.findall(" ".join(container.args)):
            settings[flag.upper().replace("-", "_")] = value or "true"
        namespace = settings.get("LEADER_ELECTION_NAMESPACE") or pod.metadata.namespace
        lease = f"{namespace}/{settings.get('LEADER_ELECTION_NAME') or KARPENTERS}"
        yield Rival(f"pod {pod.key}", "" if settings.get("DISABLE_LEADER_ELECTION") in _TRUE else lease)
