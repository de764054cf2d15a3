"""Hiding credentials in text that a server or a library wrote."""

import html
import re
import urllib.parse
from collections.abc import Collection

_TELLING_PART = 12  # characters of a secret; a server may shorten or wrap what it echoes
_DEEPEST_ESCAPING = 5  # each gateway may quote the answer of the one behind it
_BACKSLASH = re.compile(r"\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(\W))")


def redacted(text: str, secrets: Collection[str]) -> str:
    """Returns the text without the secrets, also where they are cut short or escaped as in JSON, a URL or HTML."""
    forms = {form for secret in secrets for form in (secret, _unescaped(secret))}
    words = (word for form in forms for word in form.split())  # `Bearer` is no secret
    parts = forms | {word[at : at + _TELLING_PART] for word in words for at in range(len(word) - _TELLING_PART + 1)}
    if not parts:
        return text
    # A form's encoding turns a space into a plus sign, and its decoding does the reverse.
    patterns = ("[+ ]".join(map(re.escape, re.split("[+ ]", part))) for part in sorted(parts, key=len, reverse=True))
    pattern = re.compile(f"(?=({'|'.join(patterns)}))", re.IGNORECASE)
    plain = _unescaped(text)
    shown = plain if pattern.search(plain) else text
    hidden = {at for found in pattern.finditer(shown) for at in range(*found.span(1))}
    return "".join(char if at not in hidden else "***" * (at - 1 not in hidden) for at, char in enumerate(shown))


def _unescaped(text: str) -> str:
    for _ in range(_DEEPEST_ESCAPING):
        text = _BACKSLASH.sub(lambda found: found[3] or chr(int(found[1] or found[2], 16)), text)
        text = html.unescape(urllib.parse.unquote(text))
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON writes some as two halves
