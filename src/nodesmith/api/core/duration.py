"""Durations and timestamps as Kubernetes writes them."""

import re
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from functools import lru_cache

NEVER = "Never"

_NANOSECONDS = {"ns": 1, "us": 10**3, "\u00b5s": 10**3, "\u03bcs": 10**3, "ms": 10**6}
_NANOSECONDS |= {"s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_PART = re.compile(rf"([0-9]{{1,32}}(?:\.[0-9]{{0,32}})?|\.[0-9]{{1,32}})({'|'.join(_NANOSECONDS)})")
_WHOLE = re.compile(rf"[+-]?(?:0|(?:{_PART.pattern})+)")


@lru_cache(maxsize=1024)
def parse_duration(text: str) -> timedelta:
    """Parses a duration in Go's syntax, such as `1h30m`. Raises ValueError."""
    if not _WHOLE.fullmatch(text):
        raise ValueError(f"{text!r} is not a duration, such as 30s, 10m or 1h30m")
    nanoseconds = sum(int(Fraction(number) * _NANOSECONDS[unit]) for number, unit in _PART.findall(text))
    if nanoseconds >= 2**63:
        raise ValueError(f"{text!r} is longer than the longest duration, 2562047h")
    duration = timedelta(microseconds=nanoseconds // 1000)
    return -duration if text.startswith("-") else duration


def parse_optional_duration(text: str | None) -> timedelta | None:
    """Parses a duration, and gives None for `Never` or an absent value."""
    return None if text is None or text == NEVER else parse_duration(text)


def parse_time_limit(text: str | None) -> timedelta | None:
    """Parses an optional duration that a CRD has let through. One too long to count is no limit."""
    try:
        return parse_optional_duration(text)
    except ValueError:
        return None


def format_duration(duration: timedelta) -> str:
    """Formats a duration to the nearest second, such as `1h30m`."""
    total = round(duration.total_seconds())
    minutes, seconds = divmod(abs(total), 60)
    hours, minutes = divmod(minutes, 60)
    parts = "".join(f"{amount}{unit}" for amount, unit in ((hours, "h"), (minutes, "m"), (seconds, "s")) if amount)
    return ("-" if total < 0 else "") + (parts or "0s")


@lru_cache(maxsize=64)
def format_time(moment: datetime) -> str:
    """Formats a time as RFC 3339 in whole seconds, which is all that the API server keeps."""
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
