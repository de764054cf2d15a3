"""Five-field schedules, in the dialect of robfig/cron, which Karpenter's budgets use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from nodesmith.api.core.duration import parse_duration

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_TERM = re.compile(r"(?:(?P<all>[*?])(?:-[^/]*)?|(?P<low>[^-/]+)(?:-(?P<high>[^-/]+))?)(?:/\+?(?P<step>[0-9]{1,18}))?")
_NUMBER = re.compile(r"\+?[0-9]{1,18}")
_LONGEST_GAP_DAYS = 8 * 366  # from one 29 February to the next, across a century


class _Field(NamedTuple):
    title: str
    low: int
    high: int
    names: tuple[str, ...] = ()


_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")),
    _Field("day of the week", 0, 6, ("sun", "mon", "tue", "wed", "thu", "fri", "sat")),
)


@dataclass(frozen=True)
class CronSchedule:
    """A parsed cron schedule."""

    times: tuple[time, ...]
    days: frozenset[int]
    months: frozenset[int]
    weekdays: frozenset[int]
    either_day: bool
    """When both day fields are restricted, a date needs to match only one of them."""

    def next_after(self, moment: datetime, zone: tzinfo = UTC) -> datetime | None:
        """Returns the first firing later than the moment. None for a date that never comes, such as 30 February."""
        return next((firing for firing in self._firings(moment, 1, zone) if firing > moment), None)

    def last_by(self, moment: datetime, zone: tzinfo = UTC) -> datetime | None:
        """Returns the latest firing that is not later than the moment."""
        return next((firing for firing in self._firings(moment, -1, zone) if firing <= moment), None)

    def _firings(self, moment: datetime, direction: int, zone: tzinfo) -> Iterator[datetime]:
        """Yields the firings. A time that the clocks skip comes as much later, and one that they repeat comes once."""
        start = moment.astimezone(zone).date()
        for offset in range(_LONGEST_GAP_DAYS):
            if self._fires_on(day := start + timedelta(days=offset * direction)):
                yield from _moments(day, self.times, zone)[::direction]

    def _fires_on(self, day: date) -> bool:
        matches = (day.day in self.days, day.isoweekday() % 7 in self.weekdays)
        return day.month in self.months and (any(matches) if self.either_day else all(matches))


@lru_cache(maxsize=256)
def _moments(day: date, times: tuple[time, ...], zone: tzinfo) -> list[datetime]:
    return sorted(datetime.combine(day, at, zone).astimezone(UTC) for at in times)


class ZonedSchedule(NamedTuple):
    """A workload's schedule, with its time zone."""

    fires: CronSchedule | timedelta
    zone: tzinfo

    def next_after(self, moment: datetime) -> datetime | None:
        return moment + self.fires if isinstance(self.fires, timedelta) else self.fires.next_after(moment, self.zone)

    def last_by(self, moment: datetime) -> datetime | None:
        return None if isinstance(self.fires, timedelta) else self.fires.last_by(moment, self.zone)


def parse_zoned(text: str, zone: str) -> ZonedSchedule:
    """Parses a schedule that may also be `@every DURATION`, or begin with its zone. Raises ValueError."""
    if prefixed := re.fullmatch(r"\s*(?:CRON_)?TZ=(\S+)\s+(.*)", text):
        zone, text = prefixed.groups()
    if text.startswith("@every "):
        return ZonedSchedule(max(parse_duration(text.removeprefix("@every ")), timedelta(seconds=1)), UTC)
    return ZonedSchedule(parse_schedule(text), parse_time_zone(zone) if zone else UTC)


def parse_time_zone(text: str) -> tzinfo:
    try:
        return ZoneInfo(text)
    except (LookupError, ValueError, OSError):
        raise ValueError(f"{text!r} is not a time zone, such as Europe/Berlin") from None


@lru_cache(maxsize=256)
def parse_schedule(text: str) -> CronSchedule:
    """Parses a cron schedule. Raises ValueError."""
    parts = _MACROS.get(text.strip(), text).split()
    if parts and parts[0].startswith(("TZ=", "CRON_TZ=")):
        raise ValueError(f"{text!r} names a time zone. Schedules are in UTC, or in the pool's nodesmith.dev/time-zone")
    if len(parts) != len(_FIELDS):
        raise ValueError(f"{text!r} is not five cron fields, such as '0 9 * * mon-fri', or a name like @daily")
    try:
        fields = [_parse_field(part, field) for part, field in zip(parts, _FIELDS, strict=True)]
    except ValueError as error:
        raise ValueError(f"in {text!r}, {error}") from None
    (minutes, _), (hours, _), (days, any_day), (months, _), (weekdays, any_weekday) = fields
    times = tuple(time(hour, minute) for hour in sorted(hours) for minute in sorted(minutes))
    return CronSchedule(times, days, months, weekdays, either_day=not (any_day or any_weekday))


def _parse_field(text: str, field: _Field) -> tuple[frozenset[int], bool]:
    """Returns the values, and whether a wildcard leaves the field unrestricted."""
    values: set[int] = set()
    unrestricted = False
    for term in filter(None, text.split(",")):
        form = _TERM.fullmatch(term)
        if form is None or (step := int(form["step"] or 1)) == 0:
            raise ValueError(f"the {field.title} {term!r} is not a value, a range or a step")
        low = field.low if form["all"] else _value(form["low"], field)
        open_end = field.high if form["all"] or form["step"] else low
        high = _value(form["high"], field) if form["high"] else open_end
        if low > high:
            raise ValueError(f"the {field.title} range {term!r} runs backwards")
        values.update(range(low, high + 1, step))
        unrestricted |= bool(form["all"]) and step == 1
    return frozenset(values), unrestricted


def _value(text: str, field: _Field) -> int:
    if text.lower() in field.names:
        return field.low + field.names.index(text.lower())
    if not _NUMBER.fullmatch(text) or not field.low <= int(text) <= field.high:
        raise ValueError(f"the {field.title} {text!r} is not between {field.low} and {field.high}")
    return int(text)
