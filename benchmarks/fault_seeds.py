"""Runs random clusters under random faults, with the checkers on: `python benchmarks/fault_seeds.py --seeds 0:2000`."""

import argparse
import signal
import sys
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from tests.support.faults.features import FEATURES
from tests.support.faults.runs import SCHEDULERS, Trial, TrialResult, run_trial

MOST_CPU_SECONDS = 30


def seed_range(text: str) -> range:
    first, _, end = text.partition(":")
    if not (first.isdecimal() and end.isdecimal() and int(first) < int(end)):
        raise argparse.ArgumentTypeError(f"{text!r} is not FIRST:END, such as 0:2000")
    return range(int(first), int(end))


def timed(trial: Trial) -> tuple[TrialResult, float]:
    """A controller that spins lets no virtual time pass, so only real time can end its run."""
    began = time.process_time()
    # SystemExit, because the controllers survive any ordinary exception.
    signal.signal(signal.SIGPROF, lambda _, frame: sys.exit("".join(traceback.format_stack(frame, limit=12))))
    signal.setitimer(signal.ITIMER_PROF, MOST_CPU_SECONDS)
    try:
        outcome = run_trial(trial)
    except SystemExit as stack:
        outcome = TrialResult(trial, [f"still running after {MOST_CPU_SECONDS} CPU seconds, in:\n{stack}"])
    signal.setitimer(signal.ITIMER_PROF, 0)
    return outcome, time.process_time() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default=range(200), metavar="FIRST:END", help="END is left out")
    parser.add_argument("--jobs", type=int, default=1, help="processes to run at once")
    parser.add_argument("--scheduler", choices=SCHEDULERS, help="by default each seed chooses one")
    parser.add_argument("--no-faults", action="store_true", help="the workload changes, but nothing fails")
    parser.add_argument("--steady", action="store_true", help="fragment a cluster, then change nothing")
    parser.add_argument("--features", nargs="*", choices=FEATURES, help="each seed draws some of these, or of all")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one seed, and print its trace")
    args = parser.parse_args()
    features = () if args.features is None else tuple(args.features) or FEATURES
    mode = args.scheduler, not (args.no_faults or args.steady), args.steady, features
    if args.replay is not None:
        problems = run_trial(Trial(args.replay, *mode), print).problems
        print("\n".join(problems) or "clean")
        return bool(problems)

    counts: Counter[str] = Counter()
    failed, seconds = 0, 0.0
    with ProcessPoolExecutor(max(1, args.jobs)) as workers:
        for outcome, took in workers.map(timed, (Trial(seed, *mode) for seed in args.seeds), chunksize=5):
            counts.update(outcome.counts)
            seconds += took
            if outcome.problems:
                failed += 1
                print(outcome, flush=True)
    for what, count in sorted(counts.items()):
        print(f"{count:10,.0f}  {what}")
    print(f"{len(args.seeds) - failed} of {len(args.seeds)} seeds clean, {seconds / len(args.seeds):.2f} CPU s each")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
