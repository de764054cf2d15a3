"""Consolidates random tight layouts under the real kube-scheduler: `python benchmarks/tight_layouts.py`.

It fails on any rebuy, or if less than 95% of the saving that fits in theory is realised.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from nodesmith.providers import bundled
from nodesmith.sandbox.control_plane import ControlPlane
from tests.support.drains.tight import Tight, tight_layout
from tests.support.drains.tight_runs import Result, run_real, run_simulated

LEAST_SHARE = 0.95


def run_on_a_new_control_plane(layouts: list[Tight]) -> list[Result]:
    folder = Path(tempfile.mkdtemp(prefix="tight-layouts-"))
    print(f"{layouts[0].name} to {layouts[-1].name}: the controller's log is in {folder}", flush=True)
    with ControlPlane(bundled.manifests(), controllers=["replicaset"]) as plane:
        return run_real(plane, layouts, folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first layout")
    parser.add_argument("--together", type=int, default=50, help="layouts in one cluster")
    parser.add_argument("--simulated", action="store_true", help="in virtual time, with the simulator's scheduler")
    args = parser.parse_args()
    if min(args.layouts, args.together) < 1:
        parser.error("--layouts and --together must be at least 1")
    layouts = [tight_layout(seed) for seed in range(args.seed, args.seed + args.layouts)]
    run = run_simulated if args.simulated else run_on_a_new_control_plane
    results = []
    for first in range(0, len(layouts), args.together):
        for result in run(layouts[first : first + args.together]):
            results.append(result)
            layout = result.layout
            if result.saved < layout.saving or result.counts["rebuys"] or result.counts["rollbacks"]:
                print(f"{layout.name}: ${result.saved:.2f} of ${layout.saving:.2f}, {dict(result.counts)}", flush=True)
    counts = sum((result.counts for result in results), Counter[str]())
    possible, realised = sum(layout.saving for layout in layouts), sum(result.realised for result in results)
    in_full = sum(result.saved >= result.layout.saving for result in results)
    print(f"{len(layouts)} layouts with {sum(len(layout.hosts) for layout in layouts)} nodes; {in_full} saved in full")
    print(f"${realised:.2f} of ${possible:.2f} an hour in theory was realised: {realised / possible:.1%}")
    print(f"${sum(result.saved for result in results):.2f} with what replacements saved beyond that")
    print(
        ", ".join(f"{counts[name]} {name}" for name in ("rebuys", "rollbacks", "evictions", "replacements", "fences"))
    )
    return bool(counts["rebuys"] or realised < LEAST_SHARE * possible)


if __name__ == "__main__":
    sys.exit(main())
