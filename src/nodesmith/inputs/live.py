"""Reading a live cluster. Every request is a GET."""

import asyncio
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import structlog

from nodesmith.api import kinds
from nodesmith.api.core.workloads import Job
from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import PRIORITY_CLASS, Kind
from nodesmith.api.meta import Object
from nodesmith.api.unstructured import over_the_wire
from nodesmith.api.unsupported import read_object
from nodesmith.cluster.buffers import Source, source_of
from nodesmith.files.errors import InputError
from nodesmith.files.manifests import Manifest, manifest_without_file
from nodesmith.inputs.detaching import part_read
from nodesmith.inputs.gates import GATED
from nodesmith.inputs.loader import provider_of
from nodesmith.inputs.reading import RawInput
from nodesmith.inputs.workloads import SHAPE_ONLY, as_shape
from nodesmith.kube.client import PAGE_SIZE, HttpApi, collection_of, connect, selection_of
from nodesmith.kube.clock import SystemClock
from nodesmith.kube.port import ApiError, Expired
from nodesmith.providers.bundled import CLASS_KINDS

_FORBIDDEN, _NOT_SERVED = 403, 404
_NAME = re.compile(r"[-.a-z0-9]+")  # no object has any other, and a field selector would misread it
_ESSENTIAL = (kinds.NODE, kinds.POD)
# Pods come before nodes, so that none is bound to a node that is too new to be listed.
_LATER = (kind for kind in kinds.WATCHED if kind not in (kinds.POD, kinds.VOLUME_ATTACHMENT))
_WANTED = (kinds.POD, *CLASS_KINDS, PRIORITY_CLASS, *GATED, *_LATER)


def read_cluster(kubeconfig: Path | None, context: str | None, also: Sequence[Kind[Object]] = ()) -> RawInput:
    """Lists the objects of a live cluster. Raises InputError or KubeconfigError."""
    return asyncio.run(_read(kubeconfig, context, also))


async def _read(kubeconfig: Path | None, context: str | None, also: Sequence[Kind[Object]]) -> RawInput:
    raw, listed = RawInput([]), []
    forbidden: list[Kind[Object]] = []

    def as_notice(_logger: object, _level: str, event: Mapping[str, Any]) -> NoReturn:
        raw.notices.append(": ".join(str(event[part]) for part in ("object", "event", "error") if part in event))
        raise structlog.DropEvent

    async with connect(kubeconfig, context, log=structlog.wrap_logger(None, [as_notice])) as api:
        for kind in chain(_kinds_to_list(raw), (kind for kind in also if kind not in _WANTED)):
            try:
                await _add(raw, api, kind, whole=kind in also)
            except ApiError as error:
                if kind in _ESSENTIAL or error.status not in (_FORBIDDEN, _NOT_SERVED):
                    problem = f"cannot list {kind.plural} at {api.target.cluster.server}: {error}"
                    raise InputError(f"{problem}; -f reads files instead") from None
                forbidden += [kind] if error.status == _FORBIDDEN else []
                listed += [kind.name] if kind in GATED and error.status == _NOT_SERVED else []
            else:
                listed += [kind.name] if kind in _WANTED else []
    # RBAC also forbids the kinds that a cluster does not have. One that is needed is missed later.
    if unseen := dict.fromkeys(kind.plural for kind in forbidden if kind not in (*CLASS_KINDS, *GATED)):
        raw.notices.append(f"you may not list {', '.join(unseen)}, so the cluster is read without them")
    raw.taken_at, raw.listed = SystemClock().now().replace(microsecond=0), listed
    return raw


def _kinds_to_list(raw: RawInput) -> Iterator[Kind[Object]]:
    """Yields the usual kinds, then another provider's class, then the objects that the buffers refer to."""
    yield from _WANTED
    class_kind, _ = provider_of(raw.manifests, raw.notices.append)
    if class_kind not in CLASS_KINDS and class_kind.type is not NodeClass:
        yield class_kind
    yield from (replace(kind, only=key) for kind, key in _sources(raw))


def _sources(raw: RawInput) -> dict[Source, None]:
    return dict.fromkeys(filter(None, map(_source_of, raw.manifests)))


def _source_of(manifest: Manifest) -> Source | None:
    if manifest.kind == kinds.CAPACITY_BUFFER.name:
        with suppress(msgspec.ValidationError):  # `select` says what is wrong with it
            source = source_of(read_object(kinds.CAPACITY_BUFFER.type, manifest.body))
            return source if source and _NAME.fullmatch(source[1].partition("/")[2]) else None
    return None


async def _add(raw: RawInput, api: HttpApi, kind: Kind[Object], *, whole: bool) -> None:
    if kind is kinds.POD:
        raw.pods = {pod.key: pod for pod in (await api.list(kinds.POD)).items}
        return
    # Of thousands, no more is kept than a snapshot has.
    if not whole and (kind is kinds.JOB or kind in kinds.FOR_DETACHING):
        read_whole = {key for source, key in _sources(raw) if source.name == kind.name}
        found = (obj for obj in (await api.list(kind)).items if obj.key not in read_whole)
        parts = (as_shape(obj) if isinstance(obj, Job) else part_read(obj) for obj in found)
        bodies = map(msgspec.to_builtins, filter(None, parts))
        head = {"apiVersion": kind.api_version, "kind": kind.name}
        raw.manifests += (manifest_without_file(over_the_wire(head | body), "the cluster") for body in bodies)
        return
    with suppress(Expired):  # etcd was compacted between two pages
        raw.manifests += await _manifests(api, kind)
        return
    raw.manifests += await _manifests(api, kind)


async def _manifests(api: HttpApi, kind: Kind[Object]) -> list[Manifest]:
    found, query = [], {"limit": str(PAGE_SIZE)} | selection_of(kind)
    while True:
        page = await api.request("GET", collection_of(kind), query=query)
        for item in page.get("items") or ():
            item.get("metadata", {}).pop("managedFields", None)
            if kind.name in kinds.SCALABLE:  # the cluster's own controllers make its pods
                item["metadata"]["annotations"] = {SHAPE_ONLY: "true"}
            body = item | {"apiVersion": kind.api_version, "kind": kind.name}
            found.append(manifest_without_file(body, "the cluster"))
        if not (token := page.get("metadata", {}).get("continue")):
            return found
        query["continue"] = token
