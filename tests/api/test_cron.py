from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodesmith.api.cron import parse_schedule

TUESDAY = datetime(2030, 1, 1, 9, 0, tzinfo=UTC)


@pytest.mark.parametrize(
    ("text", "firings"),
    [
        ("0 9 * * mon-fri", ["01-02 09:00", "01-03 09:00", "01-04 09:00", "01-07 09:00"]),
        ("0 9 ? JAN Sun", ["01-06 09:00", "01-13 09:00"]),
        ("*/20 * * * *", ["01-01 09:20", "01-01 09:40", "01-01 10:00"]),
        ("50/5 9 * * *", ["01-01 09:50", "01-01 09:55", "01-02 09:50"]),
        ("5-5/2 9 * * *", ["01-01 09:05", "01-02 09:05"]),
        ("1,,3  9\t* * *", ["01-01 09:01", "01-01 09:03"]),
        ("0 0 5 * 1", ["01-05 00:00", "01-07 00:00"]),  # either day field may match
        ("0 0 */10 * 1", ["01-07 00:00", "01-11 00:00"]),  # a step makes a wildcard a restriction
        ("0 0 */1 * 1", ["01-07 00:00", "01-14 00:00"]),
        ("0 0 1-31 * 1", ["01-02 00:00", "01-03 00:00"]),
        ("0 0 31 * *", ["01-31 00:00", "03-31 00:00"]),
        ("@hourly", ["01-01 10:00", "01-01 11:00"]),
        ("@midnight", ["01-02 00:00"]),
        ("@weekly", ["01-06 00:00"]),
        ("@monthly", ["02-01 00:00"]),
    ],
)
def test_firings(text, firings):
    moment, found = TUESDAY, []
    for _ in firings:
        moment = parse_schedule(text).next_after(moment)
        found.append(moment.strftime("%m-%d %H:%M"))
    assert found == firings


def test_rare_and_impossible_dates():
    assert parse_schedule("0 0 29 2 *").next_after(TUESDAY) == datetime(2032, 2, 29, tzinfo=UTC)
    assert parse_schedule("0 0 30 2 *").next_after(TUESDAY) is None


def test_schedules_are_in_utc_whatever_the_moments_zone():
    still_monday = TUESDAY.astimezone(timezone(timedelta(hours=-11)))
    assert parse_schedule("0 9 * * *").last_by(still_monday) == TUESDAY


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("0 0 * * 7", "day of the week '7' is not between 0 and 6"),
        ("60 * * * *", "minute '60'"),
        ("0 0 0 * *", "day of the month '0'"),
        ("0 0 L * *", "'L'"),
        ("0 0 * * 1#2", "'1#2'"),
        ("0 0 * * fri-mon", "runs backwards"),
        ("*/0 * * * *", "is not a value"),
        ("1-2-3 * * * *", "is not a value"),
        ("-1 * * * *", "is not a value"),
        ("0 0 0 * * *", "five cron fields"),
        ("TZ=Europe/Paris 0 9 * * *", "in UTC"),
        ("@reboot", "five cron fields"),
    ],
)
def test_bad_schedules_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_schedule(text)


@given(
    st.tuples(*[st.sampled_from(["*", "*/2", "3", "1-5", "2/3", "1,6"])] * 5).map(" ".join),
    st.datetimes(datetime(2020, 1, 1), datetime(2090, 1, 1), timezones=st.just(UTC)),  # noqa: DTZ001
)
def test_the_searches_forward_and_back_find_neighbours(text, moment):
    schedule = parse_schedule(text)
    last, following = schedule.last_by(moment), schedule.next_after(moment)
    assert last <= moment < following
    assert schedule.next_after(last) == following
    assert schedule.last_by(following - timedelta(seconds=1)) == last
