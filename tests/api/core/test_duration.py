from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodesmith.api.core.duration import format_duration, format_time, parse_duration, parse_optional_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0", 0),
        ("-0", 0),
        ("+5s", 5),
        ("1h30m", 5400),
        ("30m1h1h", 9000),
        ("-1.5h", -5400),
        (".5m", 30),
        ("1.s", 1),
        ("1m5ms", 60.005),
        ("1us2\u00b5s3\u03bcs4000ns", 0.00001),
        ("2562047h", 2562047 * 3600),
    ],
)
def test_parsing(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize("text", ["", "5", "00", "s", ".s", "1d", "1H", "1h 30m", "1h-5m", "1e3s", "5s\n", "2562048h"])
def test_what_go_refuses(text):
    with pytest.raises(ValueError, match="duration"):
        parse_duration(text)


def test_never():
    assert [parse_optional_duration(text) for text in (None, "Never", "0s")] == [None, None, timedelta(0)]
    with pytest.raises(ValueError, match="not a duration"):
        parse_optional_duration("never")


@pytest.mark.parametrize(("seconds", "text"), [(0, "0s"), (-0.2, "0s"), (59.7, "1m"), (3605, "1h5s"), (-90, "-1m30s")])
def test_formatting(seconds, text):
    assert format_duration(timedelta(seconds=seconds)) == text


@given(st.integers(-(10**9), 10**9))
def test_what_is_written_reads_back(seconds):
    assert parse_duration(format_duration(timedelta(seconds=seconds))).total_seconds() == seconds


def test_times_are_whole_seconds_in_utc():
    assert format_time(datetime(2030, 1, 1, 1, 2, 3, 999_999, timezone(timedelta(hours=2)))) == "2029-12-31T23:02:03Z"
