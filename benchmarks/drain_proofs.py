"""Holds the drain proofs against brute force on small random layouts: `python benchmarks/drain_proofs.py`."""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.drains.checks import Unsound, check_plan, check_proofs, check_side_by_side


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first layout")
    parser.add_argument("--plan-every", type=int, default=4, metavar="N", help="the whole planner is slower")
    args = parser.parse_args()
    counts: Counter[str] = Counter()
    for seed in range(args.seed, args.seed + args.layouts):
        for check in (check_proofs, check_side_by_side, *[check_plan] * (seed % args.plan_every == 0)):
            try:
                check(seed, counts)
            except Unsound as error:
                counts["UNSOUND"] += 1
                print(error, flush=True)
    for name, count in sorted(counts.items()):
        print(f"{count:8,}  {name}")
    print(f"{counts['UNSOUND']} unsound, in {time.process_time():.0f} s of CPU")
    return bool(counts["UNSOUND"])


if __name__ == "__main__":
    sys.exit(main())
