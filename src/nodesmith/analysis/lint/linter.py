"""All the checks, from files to findings: first those of each object alone, then those across objects."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from nodesmith.analysis.lint.harm import harm_findings
from nodesmith.analysis.lint.hosting import buffer_findings, hosting_findings, label_findings, overlay_findings
from nodesmith.analysis.lint.pools import CLASS_REF, offering_problems, pool_faults
from nodesmith.analysis.lint.successor_first import OptInCheck, choice_problems
from nodesmith.analysis.lint.violations import REQUIRED, broken_rules, violations
from nodesmith.analysis.lint.workloads import (
    ManifestIndex,
    disruption_cost_problems,
    is_dumped,
    open_static_pools,
    pdb_findings,
    protection_problems,
    with_pods,
)
from nodesmith.analysis.plan.planner import static_notices
from nodesmith.api import kinds
from nodesmith.api.karpenter import NodePool, PoolOrClass
from nodesmith.api.meta import Json
from nodesmith.api.overlay import NodeOverlay, overlay_problems
from nodesmith.api.unstructured import mapping_at
from nodesmith.api.unsupported import FIX, UNSUPPORTED_FIELD, refusals
from nodesmith.api.validation import pool_problems
from nodesmith.files.faults import dissect
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.admission import PodsRefusedError
from nodesmith.inputs.findings import Finding, Problem, nearest, within
from nodesmith.inputs.gates import ALL_GATES_ON, add_gated_objects, gate_notices, gate_off_reasons, posted_policy
from nodesmith.inputs.ignored_fields import workload_field_problems
from nodesmith.inputs.items import Warn
from nodesmith.inputs.model import LoadedCluster, build_model
from nodesmith.inputs.old_versions import converted
from nodesmith.inputs.reading import read_files
from nodesmith.inputs.schemas import (
    RENAMED,
    CrdSchema,
    admitted,
    definition_of,
    definitions,
    unknown_fields,
)
from nodesmith.planning.observed import ObservedState
from nodesmith.planning.policy import Policy
from nodesmith.planning.pools import launchable_pools
from nodesmith.planning.provisioning.pending_pods import plan_provisioning
from nodesmith.providers import bundled

LAST_APPLIED = ("metadata", "annotations", "kubectl.kubernetes.io/last-applied-configuration")
_GROUPS = (kinds.NODE_POOL.group, *(factory.class_kind.group for factory in bundled.FACTORIES.values()))
_NOT_UNDERSTOOD = Problem(
    "NotUnderstood",
    (),
    "it may make pods, but has no pod template that can be read, so it is left out",
    "to count its pods, add a StatefulSet of their size, or start from a dump",
)


def lint(
    paths: Sequence[str | Path],
    catalogue: str | Path | None = None,
    warn: Warn = lambda warning: None,
    gates: Mapping[str, bool] | None = None,
) -> list[Finding]:
    """Returns the findings by file, in the order given, and then by line. Raises InputError for an unreadable file.

    Objects are checked as if their feature gates were on. A gate that is off gives a warning.
    """
    raw = read_files(paths)
    source = build_model(raw, catalogue, with_pods)
    findings: list[Finding] = []
    faulted: set[tuple[str, int]] = set()
    for omission in source.omissions:
        warn(omission)
    for manifest in (*source.manifests, *source.stand_ins):
        # A snapshot leaves out defaults and whatever planning does not read, even where a schema requires them.
        abridged = raw.taken_at is not None and is_dumped(manifest)
        own = [found for found in check_object(manifest) if not (abridged and found.severity == "error")]
        findings += own
        if any(finding.severity == "error" or finding.code == "OverlayInvalid" for finding in own):
            faulted.add((manifest.file, manifest.line))
    for rejection in source.rejected:
        if isinstance(rejection, PodsRefusedError):
            fix = "change the pod, or the object that refuses it"
            findings.append(Problem("PodsRefused", rejection.path, rejection.problem, fix).found_in(rejection.manifest))
        elif (rejection.manifest.file, rejection.manifest.line) not in faulted:
            findings.append(_rejected(rejection.manifest, rejection.path, rejection.problem))
    findings += (_NOT_UNDERSTOOD.found_in(manifest) for manifest in source.not_understood)
    told = {(finding.object, finding.field) for finding in findings}
    findings += (found for found in _unsupported(source) if (found.object, found.field) not in told)
    policy = posted_policy(source.cluster).with_gates(gates or {})
    for notice in (*static_notices(source.cluster, policy), *gate_notices(gate_off_reasons(source.objects, policy))):
        warn(notice)
    add_gated_objects(source.cluster, source.objects, ALL_GATES_ON)
    open_static_pools(source.cluster)
    errors = {(finding.file, finding.object) for finding in findings if finding.severity == "error"}
    across = _across_objects(source, warn)
    findings += (f for f in across if not (f.code == "BufferInvalid" and (f.file, f.object) in errors))
    files = {file: rank for rank, file in enumerate(dict.fromkeys(m.file for m in source.manifests))}
    return sorted(dict.fromkeys(findings), key=lambda finding: (files[finding.file], finding.line))


def _rejected(manifest: Manifest, path: tuple[str | int, ...], problem: str) -> Finding:
    if is_dumped(manifest):  # a cluster did accept it
        return Problem("NotChecked", path, f"{problem}; the object was left out", "dump it again").found_in(manifest)
    problem, _, fix = problem.partition("; ")
    return Problem("SchemaViolation", path, problem, fix or "correct the value").found_in(manifest)


def _unsupported(source: LoadedCluster) -> Iterator[Finding]:
    for item in source.given.items.values():
        if isinstance(item.view, PoolOrClass) and refusals([item.view], source.class_kind):
            for field, why in item.view.unsupported.items():
                path, problem = dissect(item.manifest, f"{field}: {why}, so no node is launched from it")
                yield Problem(UNSUPPORTED_FIELD, path, problem, FIX).found_in(item.manifest)


def _across_objects(source: LoadedCluster, warn: Warn) -> Iterator[Finding]:
    cluster, manifests = source.cluster, ManifestIndex([*source.manifests, *source.stand_ins])
    for pool in source.all(kinds.NODE_POOL):
        if manifest := manifests.get(kinds.NODE_POOL.name, pool.name):
            yield from (fault.found_in(manifest) for fault in _catalogue_problems(pool, source, manifests))
    yield from pdb_findings(source.all(kinds.PDB), source.all(kinds.POD), manifests, OptInCheck(cluster))
    pools = launchable_pools(cluster, {})
    plan = plan_provisioning(cluster, Policy(respect_preferences=False), ObservedState())
    yield from harm_findings(source, plan, manifests)
    yield from overlay_findings(source, manifests)
    yield from buffer_findings(cluster, manifests, hosting=bool(pools.open))
    if pools.open and (table := cluster.catalogues.table(pools.open[0].class_ref)):
        yield from label_findings(cluster, table, source.catalogue.missing_labels, manifests)
        yield from hosting_findings(cluster, pools, plan, manifests)
    elif any(cluster.unbound) or cluster.buffers.requests:
        warn("the input has no usable NodePool, so whether its workloads can be hosted was not checked")


def _catalogue_problems(pool: NodePool, source: LoadedCluster, manifests: ManifestIndex) -> Iterator[Problem]:
    ref = pool.class_ref
    if pool_problems(pool) or not source.cluster.manages(pool):
        return
    if table := source.cluster.catalogues.table(ref):
        yield from offering_problems(pool, table, source.catalogue)
    elif manifests.get(ref.kind, ref.name) is None:
        problem = f"the input has other node classes, but no {ref.kind} {ref.name}"
        yield Problem("NodeClassMissing", (*CLASS_REF, "name"), problem, "name one of them, or add the class")


def check_object(written: Manifest) -> Iterator[Finding]:
    if written.kind == kinds.NODE_CLAIM.name and is_dumped(written):
        return  # the controller wrote it, the server took it, and nobody can change it
    manifest = converted(written)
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


def _own_problems(manifest: Manifest, definition: CrdSchema) -> Iterator[Problem]:
    unknown, body = list(unknown_fields(manifest.body, definition)), admitted(manifest.body, definition.schema)
    refused = list(violations(body, definition))
    refused += broken_rules(body, definition.schema, [fault.path for fault in refused])
    yield from unknown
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
        yield from workload_field_problems(manifest.body)
        yield from protection_problems(manifest.body)
        yield from disruption_cost_problems(manifest.body)
        yield from choice_problems(manifest.body)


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
        yield from unknown_fields(applied, definition) if definition else workload_field_problems(applied)
