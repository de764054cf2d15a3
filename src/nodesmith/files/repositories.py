"""The files in a repository's folders that look like manifests, and are parts of some that have yet to be rendered."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from nodesmith.files.documents import ParseError
from nodesmith.files.streams import FoundFile
from nodesmith.files.yaml_documents import read_yaml

_KUSTOMIZATIONS = ("kustomization.yaml", "kustomization.yml")
_PATCH_LISTS = ("patches", "patchesStrategicMerge", "patchesJson6902")
_PATCHES = "these are Kustomize's patches, which are not applied; pipe the output of `kubectl kustomize` to -f -"
_CHARTS = "the templates of the chart {} are left out; pipe the output of `helm template` to -f -"


def unrendered(files: Sequence[str]) -> dict[str, str]:
    """Returns the files, of those found in folders, that cannot be read alone, each with the reason."""
    found = {Path(file).resolve(): file for file in files if isinstance(file, FoundFile)}
    templates = {path.parent / "templates" for path in found if path.name == "Chart.yaml"}
    patches = {patch for path in found if path.name in _KUSTOMIZATIONS for patch in _patches(path)}
    in_charts = ((file, above) for path, file in found.items() for above in path.parents if above in templates)
    of_charts = {file: _CHARTS.format(above.parent) for file, above in in_charts} if templates else {}
    return of_charts | {file: _PATCHES for path, file in found.items() if path in patches}


def _patches(kustomization: Path) -> Iterator[Path]:
    with suppress(OSError, ValueError, ParseError):  # the reader of manifests says what is wrong with it
        for document in read_yaml(kustomization.read_bytes()):
            for entry in _entries(document.value):
                if isinstance(name := entry.get("path") if isinstance(entry, dict) else entry, str):
                    yield (kustomization.parent / name).resolve()


def _entries(value: Any) -> Iterator[Any]:
    for name in _PATCH_LISTS if isinstance(value, dict) else ():
        yield from value[name] if isinstance(value.get(name), list) else ()
