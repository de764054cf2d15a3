"""The command that turns a cluster's history in Prometheus into a Scenario."""

import re
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nodesmith.cli import options
from nodesmith.cli.flags import KubectlStyleCommand
from nodesmith.cli.options import read_source, warn
from nodesmith.report.text import counted

if TYPE_CHECKING:
    from nodesmith.replay.scenario import Replay

SHORTEST_STEP = timedelta(seconds=10)
MOST_STEPS = 100_000
_UNITS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_PART = r"([0-9]{1,9}(?:\.[0-9]+)?)([wdhms])"
_HEADER = "`Name: value`, such as a tenant's X-Scope-OrgID, or @FILE with one on each line. Repeatable."


class ScenarioCommand(KubectlStyleCommand):
    """A command that does not repeat a stray argument, which may be the token of a header without its quotes."""

    allow_extra_args = True

    def invoke(self, ctx: Any) -> Any:
        if ctx.args:
            raise typer.BadParameter("this command takes only flags; put a header or a selector in quotes")
        return super().invoke(ctx)


def _span(text: str) -> timedelta:
    """Reads a duration as Prometheus writes it, which has days and weeks."""
    if not re.fullmatch(f"({_PART})+", text):
        raise typer.BadParameter(f"{text!r} is not a duration, such as 30s, 12h or 7d")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text))
    if not 0 < seconds <= 366 * _UNITS["d"]:
        raise typer.BadParameter(f"{text!r} is not more than 0s and at most 366d")
    return timedelta(seconds=seconds)


def _moment(text: str) -> datetime:
    with suppress(ValueError):
        if (moment := datetime.fromisoformat(text)).year > 2000:
            return moment.replace(tzinfo=moment.tzinfo or UTC)
    raise typer.BadParameter(f"{text!r} is not a time, such as 2026-03-02 or 2026-03-02T08:00:00Z")


def _path(name: str, meaning: str) -> Any:
    return typer.Option(f"--{name}", metavar="PATH", help=meaning)


def scenario(
    prometheus: Annotated[
        str, typer.Option(metavar="URL", help="A server with Prometheus' query API and kube-state-metrics' history.")
    ],
    last: Annotated[timedelta, typer.Option(metavar="DURATION", parser=_span, help="How long.")] = "7d",  # type: ignore[assignment]
    end: Annotated[
        datetime | None, typer.Option(metavar="TIME", parser=_moment, help="Until when.", show_default="now")
    ] = None,
    step: Annotated[timedelta, typer.Option(metavar="DURATION", parser=_span, help="How often to read.")] = "1m",  # type: ignore[assignment]
    selector: Annotated[
        list[str] | None, typer.Option(metavar="MATCHERS", help='Only the series of one cluster: cluster="prod".')
    ] = None,
    files: options.Files = None,
    bearer_token: Annotated[
        str | None,
        typer.Option(metavar="TOKEN", envvar="PROMETHEUS_BEARER_TOKEN", help="Prefer the variable or a file."),
    ] = None,
    bearer_token_file: Annotated[Path | None, _path("bearer-token-file", "A file that holds the token.")] = None,
    header: Annotated[list[str] | None, typer.Option("-H", "--header", metavar="HEADER", help=_HEADER)] = None,
    ca_file: Annotated[Path | None, _path("ca-file", "The authorities to trust, instead of the system's.")] = None,
    cert_file: Annotated[Path | None, _path("cert-file", "A client certificate.")] = None,
    key_file: Annotated[Path | None, _path("key-file", "Its key.")] = None,
    insecure_skip_verify: Annotated[
        bool, typer.Option("--insecure-skip-verify", help="Trust any certificate of the server's.")
    ] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    catalogue: options.Catalogue = None,
    provider: options.Provider = None,
) -> None:
    """Print a Scenario that replays the cluster's past, with its pools and workloads, and what it really cost.

    \b
    Examples:
      nodesmith scenario --prometheus http://localhost:9090 --last 7d > last-week.yaml
      nodesmith scenario --prometheus https://mimir.example/prometheus -H 'X-Scope-OrgID: shop' -f dump.json
      nodesmith simulate -f last-week.yaml
    """
    from nodesmith.replay.endpoint import make_endpoint, tls_context
    from nodesmith.replay.scenario import Question, make_replay
    from nodesmith.replay.series import parse_selector
    from nodesmith.replay.templates import LIVE_KINDS
    from nodesmith.report.progress import progress_bar

    if not SHORTEST_STEP <= step <= last or last / step > MOST_STEPS:
        raise typer.BadParameter(f"--step must be at least 10s, and --last from 1 to {MOST_STEPS:,} times as long")
    tls = tls_context(ca_file, cert_file, key_file, verify=not insecure_skip_verify)
    endpoint = make_endpoint(
        prometheus, token=bearer_token, token_file=bearer_token_file, headers=header or (), tls=tls
    )
    matchers = [matcher for text in selector or () for matcher in parse_selector(text)]
    source = read_source(files, kubeconfig, context, catalogue, provider, also=LIVE_KINDS, for_replay=True)
    now = datetime.now(UTC)
    with progress_bar("Reading the history") as advance:
        replay = make_replay(Question(endpoint, min(end or now, now), last, step, matchers), source, warn, advance)
    sys.stdout.buffer.writelines(part.encode() for part in replay.text())
    sys.stdout.buffer.flush()
    typer.echo(_summary(replay), err=True)


def _summary(replay: "Replay") -> str:
    steps, real = replay.spec["steps"], replay.real
    names = {"scale": "scale step", "rollout": "rollout", "runJob": "Job"}
    done = ", ".join(counted(sum(action in step for step in steps), noun) for action, noun in names.items())
    facts = [f"${real.cost.total:,.2f}"] if real.cost else []
    facts += [] if real.launches is None else [f"{counted(real.launches, 'node')} launched"]
    facts += [] if real.evictions is None else [counted(real.evictions, "eviction")]
    recorded = ", ".join(facts) or "not recorded"
    return f"{replay.spec['duration']} from {replay.spec['start']}: {done}. What really happened: {recorded}."
