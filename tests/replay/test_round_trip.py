"""A simulation's history goes into Prometheus and comes back. `benchmarks/round_trip.py` does it for a whole day."""

import pytest

from tests.support.replay.day import shop_day
from tests.support.replay.prometheus import AVAILABLE
from tests.support.replay.round_trip import round_trip

WARM_UP, SECONDS = 600, 3600


@pytest.mark.skipif(not AVAILABLE, reason="prometheus and promtool are not installed")
def test_the_record_and_the_replay_have_the_first_runs_bill(tmp_path):
    # The bill then follows the history alone. With packing, one node more would be much of so small a bill.
    day = shop_day(3, 4, WARM_UP + SECONDS, one_pod_a_node=True)
    first, bill, [again] = round_trip(tmp_path, *day, seconds=SECONDS, warm_up=WARM_UP, gap=(2000, 2200))
    assert again.recorded.cost.total == pytest.approx(bill, rel=0.03)
    assert again.cost.total == pytest.approx(bill, rel=0.03)
    last_scrape = WARM_UP - 20  # before the start
    evictions = sum(entry.event == "evict" and entry.second > last_scrape for entry in first.timeline)
    assert (again.recorded.evictions, again.recorded.gap_seconds, again.violations) == (evictions, 180, [])
    assert again.cost.peak > 1.5 * min(entry.cost for entry in again.timeline)  # a still cluster would prove little
