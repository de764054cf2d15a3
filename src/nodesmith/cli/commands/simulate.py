"""`nodesmith simulate`."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, cast

import typer

from nodesmith.cli.commands.run import CatalogueOption
from nodesmith.cli.options.go_style import duration, one_of
from nodesmith.cli.options.policy import DraOption, GatesOption, MinValuesOption, PreferenceOption, warn_of_gates

if TYPE_CHECKING:
    from nodesmith.sim.scheduler.scheduler import SchedulerMode

BROKEN_PROMISE = 1
SCHEDULER_MODES = ("default", "most-allocated", "adversary", "heedless")


def simulate(
    files: Annotated[
        list[str],
        typer.Option(
            "-f",
            "--filename",
            metavar="PATH",
            help="Manifests, a dump or a Scenario: a file, a folder or -. Repeatable.",
        ),
    ],
    span: Annotated[
        timedelta | None,
        typer.Option(
            "--for",
            metavar="DURATION",
            parser=duration,
            help="How long.",
            show_default="the scenario's duration, or 1h",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The same input and seed give the same output.")] = 0,
    output: Annotated[
        str,
        typer.Option(
            "-o", "--output", metavar="FORMAT", parser=one_of("text", "json", "html"), help="text, json or html."
        ),
    ] = "text",
    scheduler: Annotated[
        str,
        typer.Option(
            metavar="MODE", parser=one_of(*SCHEDULER_MODES), help=f"How pods are placed: {', '.join(SCHEDULER_MODES)}."
        ),
    ] = "default",
    catalogue: CatalogueOption = None,
    preference_policy: PreferenceOption = None,
    min_values_policy: MinValuesOption = None,
    ignore_dra_requests: DraOption = None,
    feature_gates: GatesOption = "",  # type: ignore[assignment]  # defaults go through the parser
) -> None:
    """Run the controllers on a cluster in virtual time, and show what they do and what it costs.

    \b
    Examples:
      nodesmith simulate -f examples/shop -f examples/scenarios/shop-rush.yaml
      nodesmith simulate -f dump.yaml -f new-pool.yaml --for 24h -o json
      nodesmith simulate -f examples/shop -o html > shop.html
    """
    from nodesmith.report.html.pages import simulation_page
    from nodesmith.report.progress import progress_bar
    from nodesmith.report.simulation import as_text
    from nodesmith.report.text import as_json, printable
    from nodesmith.sim import run

    warn_of_gates(feature_gates)
    with _abrupt_interrupt(), progress_bar("Simulating") as show_progress:
        outcome = run.simulate(
            files,
            duration=span,
            seed=seed,
            scheduler=cast("SchedulerMode", scheduler),
            catalogue=catalogue,
            feature_gates=feature_gates,
            preference_policy=preference_policy,
            min_values_policy=min_values_policy,
            ignore_dra_requests=None if ignore_dra_requests is None else bool(ignore_dra_requests),
            on_progress=show_progress,
            on_warning=lambda warning: typer.echo(f"warning: {printable(warning)}", err=True),
        )
    typer.echo({"text": as_text, "json": as_json, "html": simulation_page}[output](outcome), nl=False)
    raise typer.Exit(BROKEN_PROMISE if outcome.violations else 0)


@contextmanager
def _abrupt_interrupt() -> Iterator[None]:
    """There is nothing to save, and a KeyboardInterrupt within a controller's task would print its traceback."""
    before = signal.getsignal(signal.SIGINT)
    if before is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
