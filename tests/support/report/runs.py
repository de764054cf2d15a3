"""Made-up runs of a simulation, to be compared."""

from datetime import UTC, datetime

from nodesmith.sim import outcome as result

DAY = 86400
RECORD = result.RecordedSummary(
    source="prometheus",
    prices="list prices",
    seconds=DAY,
    cost=result.SimulationCost(5, 5.5, 5.5, 125),
    launches=12,
    deletions=3,
    evictions=70,
    cost_over_time=[(0, 5), (50_400, 5.5)],
    node_lifetimes=[60, 7200, 90_000],
    gap_seconds=0,
    notes=[],
)


def made_up_run(name, bill, moves, *, failed=0, waits=0, price=None, mark=""):
    """`mark` goes into every piece of text."""
    failures = [
        result.FailedJob(f"shop/report-{n}{mark}", 60 * n, f"BackoffLimitExceeded{mark}") for n in range(failed)
    ]
    workloads = [
        result.WorkloadHarm(f"cronjob/shop/report{mark}", failed_jobs=failed, completed_jobs=5, failures=failures),
        result.WorkloadHarm(f"deployment/shop/web{mark}", moves, seconds_down=0, long_waits=waits),
    ]
    outcome = result.Outcome(
        *(datetime(2026, 1, 6, tzinfo=UTC), DAY, 0, f"list prices{mark}", 4, 1, moves + 2, 0, 0, 0),
        result.SimulationCost(*[bill / 24] * 3, bill),
        result.PendingTimes(0, 0, 0, 0, 0),
        *([], [], [], [], [f"a warning of {name}"], []),
        harm=result.Harm(moves, long_waits=waits, failed_jobs=failed, completed_jobs=5, workloads=workloads),
        node_lifetimes=result.NodeLifetimes(900, 900, 900, [result.NodeLifetime("a", "s2", 900, True)]),
    )
    return result.ComparedRun(name + mark, "as given" if price is not None else name, price, outcome=outcome)


def made_up_sweep(mark=""):
    """The run as given, three prices of which the lowest fails Jobs, and a variant that could not be run."""
    runs = [
        made_up_run("as given", 100, 20, mark=mark),
        made_up_run("price $0", 92, 100, price=0, failed=4, mark=mark),
        made_up_run("price $0.1", 107, 10, price=0.1, mark=mark),
        made_up_run("price $1", 119, 0, price=1, mark=mark),
        result.ComparedRun(f"broken{mark}", "broken", error=f"no such pool{mark}"),
    ]
    return result.Comparison(runs, RECORD)
