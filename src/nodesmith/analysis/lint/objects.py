"""The checks that need only one object."""

import json
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from nodesmith.analysis.lint.annotations import protection_problems
from nodesmith.analysis.lint.cel_rules import broken_rules
from nodesmith.analysis.lint.findings import Finding, Problem, nearest, within
from nodesmith.analysis.lint.pools import pool_faults
from nodesmith.analysis.lint.schemas import CrdSchema, admitted, definition_of, definitions
from nodesmith.analysis.lint.unknown_fields import RENAMED, mapping_at, misplaced_scheduling_fields, unknown_fields
from nodesmith.analysis.lint.violations import REQUIRED, violations
from nodesmith.api import kinds
from nodesmith.api.karpenter import NodePool
from nodesmith.api.meta import Json
from nodesmith.api.overlay import NodeOverlay, overlay_problems
from nodesmith.files.faults import dissect
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.v1beta1 import converted, is_v1beta1
from nodesmith.providers import bundled

LAST_APPLIED = ("metadata", "annotations", "kubectl.kubernetes.io/last-applied-configuration")
_GROUPS = (kinds.NODE_POOL.group, *(factory.class_kind.group for factory in bundled.FACTORIES.values()))


def check_object(written: Manifest) -> Iterator[Finding]:
    if written.kind == kinds.NODE_CLAIM.name and is_dumped(written):
        return  # the controller wrote it, the server took it, and nobody can change it
    manifest = converted(written) if is_v1beta1(written) else written
    if (version := manifest.body["apiVersion"]) != written.body["apiVersion"]:
        problem = f"{written.body['apiVersion']} is no longer served, so its {version} form is checked"
        yield Problem("OldVersion", ("apiVersion",), problem, f"migrate it to {version}").found_in(written)
    definition = definition_of(manifest.body)
    faults = list(_own_problems(manifest, definition) if definition else _other_problems(manifest))
    yield from (fault.found_in(manifest) for fault in faults)
    for fault in _only_in_last_applied(manifest):
        if fault not in faults:
            problem = f"{fault.problem} (it shows only in the last-applied annotation: the API server dropped it)"
            fix = f"in the manifest that was applied, {fault.fix}, and apply it again"
            yield Problem(fault.code, fault.path, problem, fix).found_in(manifest, shown_at=LAST_APPLIED)


def is_dumped(manifest: Manifest) -> bool:
    return bool(mapping_at(manifest.body, ("metadata",)).get("uid"))


def _own_problems(manifest: Manifest, definition: CrdSchema) -> Iterator[Problem]:
    unknown, body = list(unknown_fields(manifest.body, definition)), admitted(manifest.body, definition.schema)
    refused = list(violations(body, definition))
    refused += broken_rules(body, definition.schema, [fault.path for fault in refused])
    yield from (unknown_field.fault for unknown_field in unknown)
    meant = {unknown_field.meant for unknown_field in unknown}
    yield from (fault for fault in refused if not (fault.problem == REQUIRED and fault.path[-1] in meant))
    for fault in _unusable(manifest, body | {"status": {}}):
        if not any(within(fault.path, told.path) or within(told.path, fault.path) for told in refused):
            yield fault


def _unusable(manifest: Manifest, body: Json) -> Iterator[Problem]:
    """Yields what the controller makes of it."""
    with suppress(msgspec.ValidationError):  # a value of the wrong type, which has been reported
        if manifest.kind == kinds.NODE_POOL.name:
            yield from pool_faults(manifest, msgspec.convert(body, NodePool))
        elif manifest.kind == kinds.NODE_OVERLAY.name:
            for complaint in overlay_problems(msgspec.convert(body, NodeOverlay)):
                path, problem = dissect(manifest, complaint)
                yield Problem("OverlayInvalid", path, f"{problem}; the overlay is not applied", "correct it")


def _other_problems(manifest: Manifest) -> Iterator[Problem]:
    group = str(manifest.body["apiVersion"]).rpartition("/")[0]
    if group in _GROUPS or (group, manifest.kind) == (kinds.CAPACITY_BUFFER.group, kinds.CAPACITY_BUFFER.name):
        yield _unserved(manifest)
    elif not mapping_at(manifest.body, ("metadata",)).get("ownerReferences"):  # its owner answers for it
        yield from misplaced_scheduling_fields(manifest.body)
        yield from protection_problems(manifest.body)


def _unserved(manifest: Manifest) -> Problem:
    kind, versions = manifest.kind, {found.kind: found.api_version for found in reversed(definitions())}
    if kind in versions:
        problem = f"{manifest.body['apiVersion']} does not serve this kind"
        return Problem("UnknownKind", ("apiVersion",), problem, f"use {versions[kind]}")
    fix = f"use {close}" if (close := RENAMED.get(kind) or nearest(kind, versions)) else None
    return Problem("UnknownKind", ("kind",), "no such kind is served", fix or f"use one of {', '.join(versions)}")


def _only_in_last_applied(manifest: Manifest) -> Iterator[Problem]:
    """Reports unknown fields that the server dropped in silence, whose only trace is the last-applied annotation."""
    text = mapping_at(manifest.body, LAST_APPLIED[:-1]).get(LAST_APPLIED[-1])
    try:
        applied = json.loads(text) if isinstance(text, str) else None
    except (ValueError, RecursionError):
        return  # anyone may write anything in an annotation
    if isinstance(applied, dict) and not manifest.body["metadata"].get("ownerReferences"):
        definition = definition_of(applied)
        yield from (
            (s.fault for s in unknown_fields(applied, definition))
            if definition
            else misplaced_scheduling_fields(applied)
        )
