"""What lint reports. The JSON form is what `nodesmith lint -o json` prints, so a key or code may never change."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import Literal

from msgspec import Struct

from nodesmith.files.documents import Step
from nodesmith.files.manifests import Manifest

Severity = Literal["error", "warning", "notice"]
Path = tuple[Step, ...]

SEVERITIES: dict[str, Severity] = {
    "SchemaViolation": "error",
    "RuleViolation": "error",
    "UnknownField": "error",
    "MisplacedField": "error",
    "UnknownKind": "error",
    "UnsupportedField": "warning",
    "NodePoolInvalid": "warning",
    "BadAnnotation": "warning",
    "MisplacedAnnotation": "warning",
    "NodeClassMissing": "warning",
    "NoCompatibleInstanceTypes": "warning",
    "MinValues": "warning",
    "UnknownLabel": "warning",
    "UnknownValue": "warning",
    "BudgetInvalid": "warning",
    "BudgetNeverOpens": "warning",
    "PdbNeverAllows": "warning",
    "SeveralPdbs": "warning",
    "OptInHasNoEffect": "warning",
    "NoPoolCanHost": "warning",
    "PodsRefused": "warning",
    "DrainFailsJob": "warning",
    "ServiceOnOneNode": "warning",
    "NoRoomToDrift": "warning",
    "OverlayInvalid": "warning",
    "OverlayConflict": "warning",
    "OverlayMatchesNothing": "warning",
    "BufferSizeIgnored": "warning",
    "BufferReferenceMissing": "warning",
    "BufferInvalid": "warning",
    "LabelNotInCatalogue": "notice",
    "ValueNotInCatalogue": "notice",
    "OldVersion": "notice",
    "NotChecked": "notice",
    "NotUnderstood": "notice",
}


class Finding(Struct, frozen=True):
    """One mistake, with its place in a file and its fix."""

    severity: Severity
    code: str
    message: str
    """Starts with the object and the field."""
    file: str
    line: int
    object: str
    field: str
    fix: str


class Problem(Struct, frozen=True):
    """A finding within one object, before it is placed in a file."""

    code: str
    path: Path
    problem: str
    fix: str
    meant: str = ""  # for an unknown field, the name of the one that was meant, if that is clear

    def found_in(self, manifest: Manifest, shown_at: Path | None = None) -> Finding:
        """Places it in a file. `shown_at` is the field whose line is given, if that is not the one at fault."""
        manifest, path = manifest.as_written(self.path)
        key, field = "/".join(filter(None, (manifest.namespace, manifest.name))), field_name(path)
        message = ": ".join(filter(None, (f"{manifest.kind} {key}".rstrip(), field, self.problem)))
        line = manifest.line_of(*(shown_at or path))
        name = f"{manifest.kind.lower()}/{key}"
        return Finding(SEVERITIES[self.code], self.code, message, manifest.file, line, name, field, self.fix)


def field_name(path: Sequence[Step]) -> str:
    steps = (f".{step}" if isinstance(step, str) and step.isalnum() else f"[{step}]" for step in path)
    return "".join(steps).removeprefix(".")


def nearest(word: str, known: Iterable[str], likeness: float = 0.75) -> str | None:
    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word.lower()[:400], by_lower, n=1, cutoff=likeness)
    return by_lower[close[0]] if close else None


def within(path: Path, outer: Path) -> bool:
    return path[: len(outer)] == outer
