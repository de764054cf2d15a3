import html
import json
from urllib.parse import quote, quote_plus

import pytest

from nodesmith.replay.redaction import redacted


def as_json(text):
    return json.dumps(text)[1:-1].replace("/", r"\/")


ESCAPES = {
    "none": str,
    "JSON": as_json,
    "JSON, all in numbers": lambda text: "".join(f"\\u{ord(c):04X}" if c.isascii() else as_json(c) for c in text),
    "URL": lambda text: quote(text, safe=""),
    "URL path": quote,
    "form": quote_plus,
    "HTML": lambda text: html.escape(text).replace("+", "&#43;").replace("/", "&#x2F;"),
}


@pytest.mark.parametrize("secret", ["sek/ret+123=", "a/b+", 'p"a\\ss%41&lt;', "pä😀s/w"])
@pytest.mark.parametrize("outer", ESCAPES)
def test_a_secret_is_hidden_however_it_is_escaped(secret, outer):
    for inner in ESCAPES.values():
        assert redacted(f"bad [{ESCAPES[outer](inner(secret))}]", [secret]) == "bad [***]"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("token eyJhbGciOiJSUzI1... has expired", "token ***... has expired"),
        ("got sek/ret 123=", "got ***"),
        ("got SEK%2fRET%2b123%3d", "got ***"),
        ("got two+words", "got ***"),
        (r'100%25 of {pod=~"a\.b"}', r'100%25 of {pod=~"a\.b"}'),
    ],
)
def test_a_changed_secret_is_hidden_and_other_text_is_left_as_it_is(text, shown):
    assert redacted(text, ["eyJhbGciOiJSUzI1NiJ9.e30.c2ln", "sek/ret+123=", "two words"]) == shown
