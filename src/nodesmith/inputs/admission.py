"""LimitRanges and RuntimeClasses, applied to the input's templates and hand-written pods."""

from collections.abc import Callable, Iterator, Sequence

from nodesmith.api import kinds
from nodesmith.api.core.pod_defaults import LimitRange, with_defaults
from nodesmith.api.meta import Json
from nodesmith.api.reasons import some
from nodesmith.api.unstructured import mapping_at, nested
from nodesmith.files.faults import ManifestError
from nodesmith.inputs.items import InputObject, Warn, of_kind, pod_spec_path
from nodesmith.inputs.workloads import is_shape_only


class PodsRefusedError(ManifestError):
    """Why admission would refuse an object's pods."""


def admitted_items(items: Sequence[InputObject], refuse: Callable[[PodsRefusedError], None]) -> Iterator[InputObject]:
    """Yields the objects with the specs that their pods would get. One whose pods are refused stays only if dumped."""
    ranges: dict[str, list[LimitRange]] = {}
    for key, limit_range in sorted({item.key: view for item, view in of_kind(items, kinds.LIMIT_RANGE)}.items()):
        ranges.setdefault(key.partition("/")[0], []).append(limit_range)
    runtimes = {item.key: runtime for item, runtime in of_kind(items, kinds.RUNTIME_CLASS)}
    for item in items:
        if (ranges or runtimes) and (path := _path_of_new_pods(item)):
            spec = mapping_at(item.manifest.body, path)
            try:
                result = with_defaults(spec, ranges.get(item.key.partition("/")[0], ()), runtimes.get(_runtime(spec)))
            except ValueError as error:
                refuse(PodsRefusedError(item.manifest, path, f"admission would refuse this pod: {error}"))
                if not item.view.metadata.uid:
                    continue
            else:
                yield item if result == spec else item.edited(nested(path, result))
                continue
        yield item


def warn_of_missing_runtimes(items: Sequence[InputObject], warn: Warn) -> None:
    defined = {item.key for item in items if item.kind is kinds.RUNTIME_CLASS} | {""}
    named = (_runtime(mapping_at(item.manifest.body, path)) for item in items if (path := _path_of_new_pods(item)))
    if missing := some(name for name in named if name not in defined):
        warn(f"not in the input, so assumed: RuntimeClass {missing} (on every node, with no overhead)")


def _runtime(spec: Json) -> str:
    return str(spec.get("runtimeClassName", ""))


def _path_of_new_pods(item: InputObject) -> tuple[str, ...] | None:
    """Returns where it has the spec of pods that have yet to pass admission. A buffer's placeholders never do."""
    has_passed = item.kind is kinds.POD and item.view.metadata.uid
    if has_passed or item.kind is kinds.POD_TEMPLATE or is_shape_only(item.view):
        return None
    return pod_spec_path(item.manifest.body)
