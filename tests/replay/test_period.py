"""What the absence of readings means. Steps are 60 apart, from 0 to 1200, with a gap between 600 and 900."""

import pytest

from nodesmith.replay.period import Period
from nodesmith.replay.series import Run

PERIOD = Period([Run(0, 600, 1), Run(120, 300, 1), Run(900, 1200, 1)], 60)


@pytest.mark.parametrize(
    ("spans", "created", "lives"),
    [
        ([(0, 600), (900, 1200)], [], [(0, None, False)]),
        ([(60, 600), (900, 1140)], [], [(0, None, False)]),  # the first and the last scrape are missed
        ([(180, 300)], [], [(180, 300, False)]),
        ([(300, 420)], [-50], [(-50, 420, True)]),
        ([(0, 600)], [], [(0, 840, False)]),  # it went within the gap
        ([(0, 120), (420, 540)], [], [(0, 540, True)]),
        ([(0, 120), (420, 540)], [-50, 400], [(-50, 120, False), (400, 540, False)]),
        ([(0, 600), (900, 1200)], [-50, 700], [(-50, 700, False), (700, None, False)]),
    ],
)
def test_an_object_ends_only_where_others_go_on_or_another_takes_its_name(spans, created, lives):
    found = PERIOD.lives([Run(*span, 1) for span in spans], created)
    assert [(life.begin, life.end, life.has_holes) for life in found] == lives


def test_one_that_is_known_to_stay_has_a_hole_and_no_end():
    [life] = PERIOD.lives([Run(0, 300, 1)], [], stays=True)
    assert (life.end, life.has_holes, PERIOD.gaps()) == (None, True, [(600, 900)])
