"""A long fuzz run of the parsers: `python benchmarks/fuzz_parsers.py [CPU seconds in all]`. It stops at a crash."""

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

sys.path.insert(0, str(Path(__file__).parent.parent))

BATCH = 2000


def generate(check: Callable[[str], None], bits: Sequence[str]) -> None:
    @settings(max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.sampled_from(bits) | st.text(max_size=3), max_size=12).map("".join))
    def run(text: str) -> None:
        check(text)

    run()


def main() -> None:
    from tests.support.inputs.fuzzing import PARSERS, fuzz_once

    seconds = float(sys.argv[1]) if len(sys.argv) > 1 else 120
    for parser, (check, _, bits) in PARSERS.items():
        batches, random, end = 0, Random(), time.process_time() + seconds / len(PARSERS)
        while time.process_time() < end:
            generate(check, bits)
            for _ in range(BATCH):
                fuzz_once(parser, random)
            batches += 1
        print(f"{parser:15} {batches * BATCH:9,} mutated and {batches * 100:6,} generated inputs, no crash", flush=True)


if __name__ == "__main__":
    main()
