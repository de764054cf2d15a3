"""The bill and the moves of a cluster that never holds still, in the simulator or against any controller.

python benchmarks/moving_cluster.py                  # a simulated day at each price
python benchmarks/moving_cluster.py --controller 'nodesmith run --provider kwok'    # half an hour in the sandbox

It prints the table that chart.py draws. A simulation exits with 1 on a broken promise.
"""

import argparse
import asyncio
import json
import shlex
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from builders import with_eviction_price
from moving_meter import Meter
from moving_workload import catalogue, make_script, node_class, pool

from nodesmith.api import kinds
from nodesmith.api.core.duration import parse_duration
from nodesmith.files.errors import InputError
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.providers import bundled
from nodesmith.providers.kwok.catalogue import read_catalogue
from nodesmith.sandbox.control_plane import START_SECONDS, ControlPlane
from nodesmith.sandbox.programs import SandboxError
from nodesmith.sandbox.running import run_with_stand_ins, start_controller
from nodesmith.sim.checkers.suite import CheckerSuite
from nodesmith.sim.loop import run_virtual
from nodesmith.sim.observer import USER
from nodesmith.sim.setup import build_cluster, read_setup
from nodesmith.sim.simulation import Simulation

DEFAULT, WHEN_EMPTY = "default", "WhenEmpty"
PRICES = ("0", "0.003", "0.01", DEFAULT, "0.1", "0.3", WHEN_EMPTY)
COLUMNS = (
    "Controller",
    "Eviction price",
    "Bill ÷ bound",
    "Moves",
    "Launches",
    "Rollbacks",
    "Pod-seconds waiting",
    "Most moves of a single replica",
    "Seconds with no Ready replica",
)
say = partial(print, file=sys.stderr)


def pool_and_class(price):
    plain = pool(WHEN_EMPTY if price == WHEN_EMPTY else "WhenEmptyOrUnderutilized")
    return [node_class(), plain if price in (DEFAULT, WHEN_EMPTY) else with_eviction_price(plain, price)]


async def play(script, api, subscribe, types_file):
    """Does each write at its time, and returns the dollars spent and the other figures."""
    now = asyncio.get_running_loop().time
    meter = Meter(subscribe, now, {type_.name: type_.offerings[0].price for type_ in read_catalogue(types_file)})
    began = now()
    for second, kind, name, body in script.writes:
        await asyncio.sleep(began + second - now())
        await (api.create(kind, body) if "kind" in body else api.patch(kind, f"default/{name}", body))
    await asyncio.sleep(began + script.seconds - now())
    most = max(meter.moves[name] for name in script.singles)
    counts = meter.moves.total(), meter.launches, meter.rollbacks, meter.waiting.total(), most, meter.unready.total()
    return meter.dollars, counts


def in_simulator(seed, seconds, types_file, price):
    """The figures of one run, and what went wrong in it."""

    async def run():
        cluster = build_cluster(setup, seed, "default", say)
        checkers = CheckerSuite(cluster)
        async with Simulation(cluster, seed) as simulation:
            figures = await play(make_script(seed, seconds), cluster.client(USER), cluster.server.subscribe, types_file)
            broken = [f"{found.promise}: {found.message}" for found in checkers.finish()]
        return figures, broken + [line["exception"] for line in simulation.errors if "exception" in line]

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pool.yaml")
        path.write_text(dump_documents(pool_and_class(price)))
        setup = read_setup([path], types_file, lambda warning: None)
    return run_virtual(run())


def in_sandbox(command, seed, seconds, types_file, price):
    """The figures of one run. No checker watches it."""

    async def run(api, store, _):
        nonlocal figures
        for _ in range(START_SECONDS):  # so that no controller pays for its start
            if (await api.get(kinds.NODE_POOL, "default")).status.is_true("Ready"):
                figures = await play(make_script(seed, seconds), api, store.subscribe, types_file)
                return
            await asyncio.sleep(1)
        raise plane.processes.failure("the controller", f"had not made the pool Ready after {START_SECONDS} s")

    figures = None
    with tempfile.NamedTemporaryFile(prefix="moving-cluster-", suffix=".log", delete=False) as file:
        log_file = Path(file.name)
    with ControlPlane(bundled.manifests()) as plane:
        say(f"Kubeconfig: {plane.kubeconfig}\nController log: {log_file}")
        plane.apply(*pool_and_class(price))
        start_controller(plane, log_file, types_file, command)
        asyncio.run(run_with_stand_ins(plane, log_file, run))
    return figures, []


def duration(text):
    if (seconds := parse_duration(text).total_seconds()) <= 0:
        raise ValueError(text)
    return seconds


def price(text):
    if text not in (DEFAULT, WHEN_EMPTY) and not 0 <= float(text) < float("inf"):
        raise ValueError(text)
    return text


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--for", dest="seconds", type=duration, metavar="DURATION", help="what the day is fitted into: 24h, or 30m")
    add("--prices", nargs="+", type=price, metavar="PRICE", help=f"dollars, {DEFAULT} or {WHEN_EMPTY}: one run each")
    add("--controller", type=shlex.split, metavar="COMMAND", help="run this in the sandbox, in real time")
    add("--name", help="the controller's name in the table")
    add("--jobs", type=int, default=1, help="runs at a time")
    options = parser.parse_args()
    if options.controller == [] or options.jobs < 1:
        parser.error("--controller needs a command, and --jobs at least 1")
    return options


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    options = parse_options()
    if command := options.controller:
        run, name, seconds, prices = partial(in_sandbox, command), Path(command[0]).name, 1800, [DEFAULT]
    else:
        run, name, seconds, prices = in_simulator, "nodesmith", 24 * 3600, PRICES
    name, seconds, prices = options.name or name, options.seconds or seconds, options.prices or prices
    script, faults = make_script(options.seed, seconds), []
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(options.jobs) as workers:
        types_file = Path(folder, "types.json")
        types_file.write_text(json.dumps(catalogue()))
        bound = script.lower_bound(read_catalogue(types_file))
        pods = sum(wanted.pods * (min(wanted.end, seconds) - wanted.start) for wanted in script.demand) / seconds
        print(f"Seed {options.seed}, {seconds:g} s, {pods:.0f} pods on average, and a lower bound of ${bound:.2f}\n")
        print_row(*COLUMNS)
        print("|---" * len(COLUMNS) + "|", flush=True)
        results = (workers.map if options.jobs > 1 else map)(partial(run, options.seed, seconds, types_file), prices)
        for setting, ((dollars, counts), broken) in zip(prices, results, strict=True):
            print_row(name, setting, f"{dollars / bound:.3f}", *(f"{count:,.0f}" for count in counts))
            faults += [f"at {setting}: {fault}" for fault in broken]
    return "\n".join(faults) or None


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (InputError, SandboxError) as error:
        sys.exit(str(error))
