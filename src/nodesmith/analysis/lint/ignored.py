"""For the commands that plan: fields that were written in vain, so that the answer is not to the question meant."""

from collections.abc import Iterator

from nodesmith.analysis.lint.schemas import definition_of
from nodesmith.analysis.lint.unknown_fields import misplaced_scheduling_fields, unknown_fields
from nodesmith.api import kinds
from nodesmith.api.karpenter import UNSUPPORTED_KEY, NodeSource
from nodesmith.inputs.gates import GATED
from nodesmith.inputs.model import LoadedCluster

MOST = 10


def ignored_fields(source: LoadedCluster) -> list[str]:
    found = list(_warnings(source))
    return found if len(found) <= MOST else [*found[:MOST], f"{len(found) - MOST} more fields are ignored; run lint"]


def _warnings(source: LoadedCluster) -> Iterator[str]:
    for item in source.given.items.values():
        manifest = item.manifest
        if item.kind in (kinds.NODE_POOL, source.class_kind, *GATED) and (definition := definition_of(manifest.body)):
            faults = [unknown_field.fault for unknown_field in unknown_fields(manifest.body, definition)]
        else:
            faults = [] if item.view.metadata.owner_references else list(misplaced_scheduling_fields(manifest.body))
        refused = item.view.unsupported if isinstance(item.view, NodeSource) else {}
        for found in (fault.found_in(manifest) for fault in faults):
            if found.field not in refused and not found.field.endswith(f"[{UNSUPPORTED_KEY}]"):
                yield f"{found.file}:{found.line}: {found.message} (it is ignored)"
            elif not item.view.metadata.uid:  # it may be a slip of the author's, which this places
                yield f"{found.file}:{found.line}: {found.message}"
