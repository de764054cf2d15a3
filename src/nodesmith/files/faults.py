"""Turning a complaint about a field into an error that names the file and line."""

import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from nodesmith.files.documents import Step
from nodesmith.files.errors import InputError
from nodesmith.files.manifests import Manifest

_FROM_MSGSPEC = re.compile(r"(?P<problem>.*) - at (`key` in )?`\$\.?(?P<field>.*)`", re.DOTALL)
_FIELD_FIRST = re.compile(r"(?P<field>(metadata|spec|status)[^\s:]*): (?P<problem>.*)", re.DOTALL)
_TYPE_NAMES = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "object": "a mapping",
    "array": "a list",
    "null": "nothing",
    "datetime": "a time such as 2026-01-06T12:00:00Z",
}


class ManifestError(InputError):
    """What is wrong with one object."""

    def __init__(self, manifest: Manifest, path: tuple[Step, ...], problem: str) -> None:
        manifest, path = manifest.as_written(path)
        field = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
        super().__init__(": ".join(filter(None, (manifest.describe(*path), field, problem))))
        self.manifest, self.path, self.problem = manifest, path, problem


def fault(manifest: Manifest, path: Iterable[Step], problem: str) -> ManifestError:
    return ManifestError(manifest, tuple(path), problem)


def fault_from(manifest: Manifest, complaint: str) -> ManifestError:
    return fault(manifest, *dissect(manifest, complaint))


def dissect(manifest: Manifest, complaint: str) -> tuple[tuple[Step, ...], str]:
    """Returns the path and the problem in a message of msgspec's, or in one that starts with a field."""
    parts = _FROM_MSGSPEC.fullmatch(complaint) or _FIELD_FIRST.fullmatch(complaint)
    if parts is None:
        return (), complaint
    return tuple(_steps(manifest.body, parts["field"])), _in_plain_words(parts["problem"])


def suggestion(word: str, known: Iterable[str]) -> str:
    close = get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def _steps(value: Any, field: str) -> Iterator[Step]:
    for bracketed, plain in re.findall(r"\[(.*?)\]|([^.\[]+)", field):
        step: Step = plain or bracketed
        if isinstance(value, list):  # an item goes by its index or its name
            names = [item.get("name") if isinstance(item, dict) else None for item in value]
            step = names.index(step) if step in names else int(step) if str(step).isdecimal() else step
            value = value[step] if isinstance(step, int) and step < len(value) else None
        else:
            entries = value if isinstance(value, dict) else {}
            if step == "...":  # msgspec does not say which entry of a map it means
                suspects = [key for key, entry in entries.items() if not isinstance(entry, str)] or list(entries)
                if len(suspects) != 1:
                    return
                step = suspects[0]
            value = entries.get(step)
        yield step


def _in_plain_words(problem: str) -> str:
    if bound := re.fullmatch(r"Expected `(\w+)` (of length )?([<>])= (\d+)", problem):
        side = "more" if bound[3] == ">" else "less"
        return "it may not be empty" if bound[2] else f"it must be {bound[4]} or {side}"
    types = re.fullmatch(r"Expected `(.*)`, got `(\w+)`", problem)
    if types is None:
        return problem[:1].lower() + problem[1:] if problem.startswith(("Expected", "Invalid", "Object")) else problem
    wanted = " or ".join(_TYPE_NAMES.get(name, name) for name in types[1].split(" | ") if name != "null")
    hint = "; put it in quotes" if wanted == "text" and types[2] in ("int", "float", "bool") else ""
    return f"expected {wanted}, not {_TYPE_NAMES.get(types[2], types[2])}{hint}"
