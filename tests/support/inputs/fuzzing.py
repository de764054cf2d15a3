"""Mutated input for each of our parsers. A parser may refuse it in its own way, and may do nothing else."""

import io
import json
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from random import Random

from nodesmith.api.core.duration import format_duration, parse_duration
from nodesmith.api.core.quantity import LARGEST, format_quantity, parse_quantity
from nodesmith.api.cron import parse_schedule
from nodesmith.files.documents import ParseError
from nodesmith.files.json_reader import read_json, read_piece
from nodesmith.files.json_stream import JsonStream, UnparsedObject
from nodesmith.files.streams import InputStream
from nodesmith.files.yaml_documents import dump_documents, read_yaml

_ODD = (
    "\0",
    "\n",
    "\r\n",
    "\t",
    " ",
    "\u0663",
    "\u00b2",
    "\u2028",
    "\x85",
    "\ufeff",
    "\U0001f642",
    "9" * 40,
    "9" * 5000,
)
_POD = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "uid": "1"}, "spec": {"priority": 1}}
_JSON = (
    json.dumps({"apiVersion": "v1", "items": [_POD] * 4, "kind": "List"}),
    f"{json.dumps(_POD)}\n" * 4,
    '{"a": [1e3]}',
)
_JSON_BITS = (*'{}[],:"\\-.e', "null", "NaN", "1e999", "\\ud800", "\\u00", '"items":[', "---", "[" * 200, '"uid":')
_YAML = ("a: &x {b: [1, 0x1f, 1e3, y]}\nc: *x\nd: {<<: *x}\n---\n- !!binary aGk=\n- |\n  text\n- ? k\n  : 'v'\n",)
_YAML_BITS = (
    *"{}[],:-?&*!|>'\"#%_.",
    "&x ",
    "*x ",
    "<<: ",
    "!!int ",
    "!!float ",
    "!!binary ",
    "---\n",
    "0o",
    "0b",
    ".inf",
)


def _quantity(text: str) -> None:
    try:
        amount = parse_quantity(text, "cpu")
    except ValueError as error:
        _is_ours(error, "is not a quantity")
    else:
        assert abs(amount) <= LARGEST
        assert parse_quantity(format_quantity(amount, "cpu"), "cpu") == amount


def _duration(text: str) -> None:
    try:
        duration = parse_duration(text)
    except ValueError as error:
        _is_ours(error, "duration")
    else:
        format_duration(duration)


def _cron(text: str) -> None:
    now = datetime(2026, 1, 1, tzinfo=UTC)
    try:
        schedule = parse_schedule(text)
    except ValueError as error:
        _is_ours(error, repr(text))
    else:
        if firing := schedule.next_after(now):
            assert schedule.last_by(firing) == firing > now


def _is_ours(error: ValueError, words: str) -> None:
    if words not in str(error):
        raise error


def _yaml(text: str) -> None:
    with suppress(ParseError):
        values = [document.value for document in read_yaml(text.encode())]
        written = dump_documents(values)
        assert [document.value for document in read_yaml(written.encode())] == values


def _json(text: str) -> None:
    with suppress(ParseError):
        for document in read_json(text.encode()) or ():
            json.dumps(document.value, ensure_ascii=False).encode()
            assert document.locate(("items", 1, "metadata", "name")) >= 1


def _json_in_pieces(text: str) -> None:
    with suppress(ParseError):
        for found in JsonStream(b"", InputStream("fuzz", io.BytesIO(text.encode()), 0)):
            if isinstance(found, UnparsedObject):
                assert read_piece(found.text, found.line).locate(("kind",)) >= found.line


PARSERS: dict[str, tuple[Callable[[str], None], tuple[str, ...], tuple[str, ...]]] = {
    "quantity": (_quantity, ("500m", "1.5Gi", "-12e3", ".5E"), (*"0123456789.+-eEimnukKMGTP", "e-999999999", "E99999")),
    "duration": (_duration, ("1h30m", "-1.5s", "0", "2562047h"), (*"0123456789.+-hmsnu", "\u00b5s")),
    "cron": (_cron, ("0 9 * * mon-fri", "*/5 1,2 30 feb ?", "@daily"), (*"0123456789*?/,-+@ ", "jan", "sun", "TZ=")),
    "yaml": (_yaml, _YAML, _YAML_BITS),
    "json": (_json, _JSON, _JSON_BITS),
    "json in pieces": (_json_in_pieces, _JSON, _JSON_BITS),
}


def fuzz_once(parser: str, random: Random) -> None:
    check, seeds, bits = PARSERS[parser]
    text = random.choice(seeds)
    for _ in range(random.randint(1, 4)):
        at = random.randint(0, len(text))
        copied = text[random.randint(0, len(text)) :][:12]
        new = random.choices(("", random.choice(bits), random.choice(_ODD), copied), (2, 6, 1, 1))[0]
        text = text[:at] + new + text[at + random.choice((0, 0, 1, 3)) :]
    try:
        check(text)
    except Exception as error:
        error.add_note(f"the {parser} parser was given {text[:400]!r}")
        raise
