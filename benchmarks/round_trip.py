"""A simulated day goes into Prometheus, comes back as a Scenario, and must replay to within 3% of its bill.

PYTHONPATH=. python benchmarks/round_trip.py
PYTHONPATH=. python benchmarks/round_trip.py --services 20 --seed 3
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.support.replay.day import shop_day
from tests.support.replay.round_trip import round_trip

TARGET = 0.03
WARM_UP = 3600  # so that the history begins with nodes and pods in place


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--services", type=int, default=8)
    parser.add_argument("--replicas", type=int, default=8, help="of each service, on average")
    parser.add_argument("--hours", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    seconds = args.hours * 3600
    day = shop_day(args.services, args.replicas, WARM_UP + seconds, args.seed)
    gap = (seconds // 3, seconds // 3 + 1200)
    with tempfile.TemporaryDirectory() as folder:
        first, bill, [again] = round_trip(Path(folder), *day, seconds=seconds, warm_up=WARM_UP, gap=gap)
    evictions = sum(entry.event == "evict" and entry.second > WARM_UP for entry in first.timeline)
    print(f"first run  ${bill:.2f}, {evictions} evictions, {len(first.nodes)} nodes at the end")
    for name, found in (("recorded", again.recorded), ("replayed", again)):
        print(f"{name}   ${found.cost.total:.2f} ({found.cost.total / bill - 1:+.1%}), {found.evictions} evictions")
    return abs(again.cost.total / bill - 1) > TARGET or bool(again.violations)


if __name__ == "__main__":
    sys.exit(main())
