"""One input, simulated under several variants of its pools and several eviction prices."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from nodesmith.files.errors import InputError
from nodesmith.files.streams import rereadable
from nodesmith.sim.outcome import ComparedRun, Comparison, EvictionPrice, Outcome
from nodesmith.sim.parallel import run_in_parallel, usable_cores

AS_GIVEN = "as given"
SWEEP: tuple[EvictionPrice, ...] = (0, 0.005, 0.02, 0.06, 0.2, 1)
"""Prices on both sides of the default, from taking every saving to moving hardly a pod."""


def compare(
    paths: Sequence[str | Path],
    variants: Mapping[str, Sequence[str | Path]] | None = None,
    eviction_prices: Sequence[EvictionPrice] = (),
    *,
    jobs: int | None = None,
    on_progress: Callable[[float], None] = lambda share: None,
    on_warning: Callable[[str], None] = lambda warning: None,
    **options: object,
) -> Comparison:
    """Simulates the input as given and with each variant's files over it, and each of those at each price too.

    `options` are those of `simulate`. A run that fails has an `error`. If all do, it raises InputError.
    """
    if AS_GIVEN in (variants or {}):
        raise InputError(f"a variant cannot be named {AS_GIVEN!r}, which is the run without one")
    base = rereadable(paths)
    files = {AS_GIVEN: base} | {name: [*base, *rereadable(more)] for name, more in (variants or {}).items()}
    prices = (None, *dict.fromkeys(eviction_prices))
    runs = [ComparedRun(_name(variant, price), variant, price) for variant in files for price in prices]
    inputs = {name: {"paths": own, "variant": set(map(str, own)).difference(base)} for name, own in files.items()}
    calls = [options | inputs[run.variant] | {"eviction_price": run.eviction_price} for run in runs]
    shares, warned = [0.0] * len(runs), set[str]()
    untold: list[str] = []
    with closing(run_in_parallel(calls, jobs or usable_cores())) as messages:
        for index, message in messages:
            if isinstance(message, Exception):
                runs[index], shares[index] = replace(runs[index], error=str(message)), 1
                untold.append(f"the run {runs[index].name!r} failed, and the others go on: {message}")
            elif isinstance(message, Outcome):
                runs[index] = replace(runs[index], outcome=message)
            elif not isinstance(message, str):
                shares[index] = message
                on_progress(sum(shares) / len(shares))
                while untold:  # only now is it known that the input is not bad for every run
                    on_warning(untold.pop(0))
            elif message not in warned:
                warned.add(message)
                on_warning(message)
    if (first := next((run.outcome for run in runs if run.outcome), None)) is None:
        raise InputError(runs[0].error)
    return Comparison([_if_as_long(run, first) for run in runs], first.recorded)


def _name(variant: str, price: EvictionPrice | None) -> str:
    if price is None:
        return variant
    priced = "default price" if price == "default" else f"price ${price:g}"
    return priced if variant == AS_GIVEN else f"{variant}, {priced}"


def _if_as_long(run: ComparedRun, first: Outcome) -> ComparedRun:
    if run.outcome is None or run.outcome.seconds == first.seconds:
        return run
    return replace(run, outcome=None, error="its Scenario has another duration, so the bills do not compare; use --for")
