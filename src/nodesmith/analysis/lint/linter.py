"""All the checks, from files to findings."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from nodesmith.analysis.lint.findings import Finding, Problem
from nodesmith.analysis.lint.gated import buffer_findings, overlay_findings
from nodesmith.analysis.lint.hosting import hosting_findings, label_findings
from nodesmith.analysis.lint.objects import check_object, is_dumped
from nodesmith.analysis.lint.offerings import offering_problems
from nodesmith.analysis.lint.pdbs import pdb_findings
from nodesmith.analysis.lint.pools import CLASS_REF
from nodesmith.analysis.lint.workloads import ManifestIndex, open_static_pools, with_one_pod
from nodesmith.analysis.plan.planner import static_notices
from nodesmith.api import kinds
from nodesmith.api.karpenter import NodePool, NodeSource
from nodesmith.api.unsupported import FIX, UNSUPPORTED_FIELD, refusals
from nodesmith.api.validation import pool_problems
from nodesmith.files.faults import dissect
from nodesmith.files.manifests import Manifest
from nodesmith.inputs.gates import ALL_GATES_ON, add_gated_objects, gate_notices, gate_off_reasons, posted_policy
from nodesmith.inputs.items import Warn
from nodesmith.inputs.model import LoadedCluster, build_model
from nodesmith.inputs.reading import read_files
from nodesmith.planning.pools import launchable_pools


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
    source = build_model(raw, catalogue, with_one_pod)
    findings: list[Finding] = []
    faulted: set[tuple[str, int]] = set()
    for manifest in source.manifests:
        # A snapshot leaves out defaults and whatever planning does not read, even where a schema requires them.
        abridged = raw.taken_at is not None and is_dumped(manifest)
        own = [found for found in check_object(manifest) if not (abridged and found.severity == "error")]
        findings += own
        if any(finding.severity == "error" or finding.code == "OverlayInvalid" for finding in own):
            faulted.add((manifest.file, manifest.line))
    for rejection in source.rejected:
        if (rejection.manifest.file, rejection.manifest.line) not in faulted:
            findings.append(_rejected(rejection.manifest, rejection.path, rejection.problem))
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
        if isinstance(item.view, NodeSource) and refusals([item.view], source.class_kind):
            for field, why in item.view.unsupported.items():
                path, problem = dissect(item.manifest, f"{field}: {why}, so no node is launched from it")
                yield Problem(UNSUPPORTED_FIELD, path, problem, FIX).found_in(item.manifest)


def _across_objects(source: LoadedCluster, warn: Warn) -> Iterator[Finding]:
    cluster, manifests = source.cluster, ManifestIndex(source.manifests)
    for pool in source.all(kinds.NODE_POOL):
        if manifest := manifests.get(kinds.NODE_POOL.name, pool.name):
            yield from (fault.found_in(manifest) for fault in _catalogue_problems(pool, source, manifests))
    yield from pdb_findings(source.all(kinds.PDB), source.all(kinds.POD), manifests)
    pools = launchable_pools(cluster, {})
    yield from overlay_findings(source, manifests)
    yield from buffer_findings(cluster, manifests, hosting=bool(pools.open))
    if pools.open and (table := cluster.catalogues.table(pools.open[0].class_ref)):
        yield from label_findings(cluster, table, source.catalogue.missing_labels, manifests)
        yield from hosting_findings(cluster, pools, manifests)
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
