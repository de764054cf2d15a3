"""The commands that read a cluster and change nothing: `plan`, `explain`, `lint`, `snapshot` and `simulate`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Annotated, Any

import typer

from nodesmith.cli import options
from nodesmith.cli.flags import one_of
from nodesmith.cli.options import files_option, policy_of, read_source, warn, warn_of_gates
from nodesmith.files.errors import InputError
from nodesmith.report.text import as_json, counted, printable

FOUND_ERRORS = BROKEN_PROMISE = 1
SCHEDULER_MODES = ("default", "most-allocated", "adversary", "heedless")
_MODES = f"How pods are placed: {', '.join(SCHEDULER_MODES)}."
_VARIANT = "Also run with these files over the others, and compare. Repeatable."
_PRICES = "Also run with every pool at each of these prices, and compare: 0,0.1,default."
_OBJECTS = (
    "node/NAME, pod/NAMESPACE/NAME, deployment/NAMESPACE/NAME or another workload, nodepool/NAME, "
    "capacitybuffer/NAMESPACE/NAME or nodeoverlay/NAME."
)


def plan(
    files: options.Files = None,
    output: options.OutputWithHtml = "text",
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most searches for moves.", show_default="by the cluster's size"),
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    catalogue: options.Catalogue = None,
    provider: options.Provider = None,
    preference_policy: options.PreferencePolicy = None,
    min_values_policy: options.MinValuesPolicy = None,
    ignore_dra_requests: options.IgnoreDra = None,
    feature_gates: options.Gates = "",  # type: ignore[assignment]  # defaults go through the parser
) -> None:
    """Show what would be launched and removed, and the bill before and after. Nothing is changed.

    \b
    Examples:
      nodesmith plan --context prod
      nodesmith plan -f examples/dump.yaml
      nodesmith plan -f dump.json -f new-pool.yaml
      nodesmith plan -f dump.json -o html > plan.html
    """
    from nodesmith.analysis.plan.planner import make_plan
    from nodesmith.inputs.gates import add_gated_objects, gate_notices
    from nodesmith.report.plan import as_text
    from nodesmith.report.progress import progress_bar

    source = read_source(files, kubeconfig, context, catalogue, provider)
    policy = policy_of(preference_policy, min_values_policy, ignore_dra_requests, feature_gates, source.cluster)
    gated_off = add_gated_objects(source.cluster, source.objects, policy)
    prices, notices = source.catalogue.source, [*source.warnings, *gate_notices(gated_off)]
    with progress_bar("Planning") as advance:
        result = make_plan(source.cluster, policy, prices=prices, notices=notices, steps=steps, on_progress=advance)
    for notice in result.notices[len(source.warnings) :]:
        warn(notice)
    if output == "html":
        from nodesmith.report.html.pages import plan_page

        _show(plan_page(result).encode())
    else:
        _show(as_json(result) if output == "json" else as_text(result))


def explain(
    name: Annotated[str | None, typer.Argument(metavar="OBJECT", help=_OBJECTS)] = None,
    second_word: Annotated[str | None, typer.Argument(metavar="NAME", help="As in `node NAME`.")] = None,
    namespace: Annotated[
        str | None, typer.Option("-n", "--namespace", metavar="NAME", help="For a pod, workload or buffer.")
    ] = None,
    files: options.Files = None,
    output: options.Output = "text",
    history: Annotated[
        list[str] | None,
        typer.Option(metavar="LOG", help="Answer from the controller's saved log, a file or -. Repeatable."),
    ] = None,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    catalogue: options.Catalogue = None,
    provider: options.Provider = None,
    preference_policy: options.PreferencePolicy = None,
    min_values_policy: options.MinValuesPolicy = None,
    ignore_dra_requests: options.IgnoreDra = None,
    feature_gates: options.Gates = "",  # type: ignore[assignment]  # defaults go through the parser
) -> None:
    """Say why a node stays or a pod waits, how a workload fares, or what budgets allow. Nothing is changed.

    With no object, rank the rules that hold nodes by the money they hold.

    \b
    Examples:
      nodesmith explain --context prod
      nodesmith explain node/general-d8m2x -f examples/dump.yaml
      nodesmith explain pod/ml/trainer-0 -f examples/dump.yaml
      nodesmith explain deployment/shop/web -f examples/dump.yaml
      nodesmith explain nodepool/general -f examples/dump.yaml -o json
      nodesmith explain deployment/web -n shop --history controller.log
    """
    from nodesmith.analysis.explain.subjects import find_subject, in_one_word

    name = in_one_word(name, second_word, namespace)
    if history:
        _look_back(name, history, files, output)
        return

    from nodesmith.analysis.explain.explainer import make_explanation
    from nodesmith.analysis.workloads import written_workloads
    from nodesmith.inputs.gates import add_gated_objects, gate_notices
    from nodesmith.report.explain import in_depth, overview

    source = read_source(files, kubeconfig, context, catalogue, provider)
    policy = policy_of(preference_policy, min_values_policy, ignore_dra_requests, feature_gates, source.cluster)
    gated_off = add_gated_objects(source.cluster, source.objects, policy)
    subject = (
        None if name is None else find_subject(source.cluster, name, gated_off, written_workloads(source.manifests))
    )
    notices = [*source.warnings, *gate_notices(gated_off)]
    result = make_explanation(source.cluster, policy, subject, notices=notices, shut_out=gated_off)
    for notice in result.notices[len(source.warnings) :]:
        warn(notice)
    _show(as_json(result) if output == "json" else in_depth(result) if subject else overview(result))


def _show(report: str | bytes) -> None:
    """Prints a report. Styles are kept for a terminal, unless NO_COLOR is set."""
    typer.echo(report, nl=False, color=False if os.environ.get("NO_COLOR") else None)


def _look_back(name: str | None, logs: list[str], files: list[str] | None, output: str) -> None:
    from nodesmith.analysis.history import history_of, read_logs

    if name is None or files:
        raise typer.BadParameter("--history takes a pod or node, or a workload, and no -f")
    found = history_of(read_logs(logs), name)
    if found.skipped_lines:
        warn(f"skipped {counted(found.skipped_lines, 'line')} that nodesmith did not write, or not to the end")
    (story,) = found.items
    lines = [*([f"{story.name} {story.summary}"] if story.summary else []), *(why.message for why in story.reasons)]
    _show(as_json(found) if output == "json" else "".join(f"{printable(line)}\n" for line in lines))


def lint(
    files: Annotated[list[str], files_option("Manifests or a dump: a file, a folder or -. Repeatable.")],
    output: options.Output = "text",
    catalogue: options.Catalogue = None,
    feature_gates: options.Gates = "",  # type: ignore[assignment]  # defaults go through the parser
) -> None:
    """Find mistakes in pools, classes, overlays, buffers and workloads, without a cluster. Exits with 1 on an error.

    \b
    Examples:
      nodesmith lint -f examples/shop
      helm template shop ./chart | nodesmith lint -f pools.yaml -f -
      kubectl get nodepools -o yaml | nodesmith lint -f - -o json
    """
    from nodesmith.analysis.lint import linter
    from nodesmith.report.lint import as_text

    warn_of_gates(feature_gates)
    findings = linter.lint(files, catalogue, warn, feature_gates)
    typer.echo(as_json({"findings": findings}) if output == "json" else as_text(findings), nl=False)
    raise typer.Exit(FOUND_ERRORS if any(finding.severity == "error" for finding in findings) else 0)


def snapshot(
    files: options.Files = None,
    anonymize: Annotated[
        bool, typer.Option("--anonymize", help="Replace names, labels and IDs. The plan stays the same.")
    ] = False,
    with_catalogue: Annotated[
        bool, typer.Option("--with-catalogue", help="Include the built-in instance types and prices too.")
    ] = False,
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    catalogue: options.Catalogue = None,
    provider: options.Provider = None,
) -> None:
    """Print a dump with only what planning needs: no env values, commands, images, secrets or user data.

    \b
    Examples:
      nodesmith snapshot > cluster.json
      nodesmith snapshot --anonymize | gzip > cluster.json.gz
      nodesmith snapshot -f dump.json --provider aws > cluster.json
      nodesmith plan -f cluster.json
    """
    from nodesmith.analysis.snapshot import snapshot_lines

    source = read_source(files, kubeconfig, context, catalogue, provider)
    sys.stdout.buffer.writelines(snapshot_lines(source, with_catalogue=with_catalogue, anonymize=anonymize))
    sys.stdout.buffer.flush()


def simulate(
    files: Annotated[list[str], files_option("Manifests, a dump or a Scenario: a file, a folder or -. Repeatable.")],
    span: Annotated[timedelta | None, options.span_option("the scenario's duration, or 1h")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The same input and seed give the same output.")] = 0,
    output: options.OutputWithHtml = "text",
    variants: Annotated[list[str] | None, typer.Option("--variant", metavar="[NAME=]PATH", help=_VARIANT)] = None,
    eviction_price: Annotated[list[str] | None, typer.Option(metavar="LIST", help=_PRICES)] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Compare a range of eviction prices, from 0 to $1.")] = False,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The most runs at once.", show_default="the number of cores")
    ] = None,
    scheduler: Annotated[str, typer.Option(metavar="MODE", parser=one_of(*SCHEDULER_MODES), help=_MODES)] = "default",
    catalogue: options.Catalogue = None,
    preference_policy: options.PreferencePolicy = None,
    min_values_policy: options.MinValuesPolicy = None,
    ignore_dra_requests: options.IgnoreDra = None,
    feature_gates: options.Gates = "",  # type: ignore[assignment]  # defaults go through the parser
) -> None:
    """Run the controllers on a cluster in virtual time, and show what they do and what it costs.

    \b
    Examples:
      nodesmith simulate -f examples/shop -f examples/scenarios/shop-rush.yaml
      nodesmith simulate -f dump.yaml -f new-pool.yaml --for 24h -o json
      nodesmith simulate -f examples/shop -o html > shop.html
      nodesmith simulate -f last-week.yaml --variant spot.yaml --variant arm=graviton-pools/
      nodesmith simulate -f last-week.yaml --sweep -o html > curve.html
    """
    from nodesmith.cli.variants import named_variants, prices_of
    from nodesmith.report import comparison as comparison_report
    from nodesmith.report import simulation as simulation_report
    from nodesmith.report.html.pages import comparison_page, simulation_page
    from nodesmith.report.progress import progress_bar
    from nodesmith.sim import run
    from nodesmith.sim.comparison import SWEEP, compare

    warn_of_gates(feature_gates)
    named, prices = named_variants(variants or ()), prices_of(eviction_price or (), SWEEP if sweep else ())
    settings: dict[str, Any] = {
        "duration": span,
        "seed": seed,
        "scheduler": scheduler,
        "catalogue": catalogue,
        "feature_gates": dict(feature_gates),
        "preference_policy": preference_policy,
        "min_values_policy": min_values_policy,
        "ignore_dra_requests": None if ignore_dra_requests is None else bool(ignore_dra_requests),
    }
    if not (named or prices):
        with _abrupt_interrupt(), progress_bar("Simulating") as advance:
            outcome = run.simulate(files, on_progress=advance, on_warning=warn, **settings)
        in_words = simulation_page if output == "html" else simulation_report.as_text
        _show(as_json(outcome) if output == "json" else in_words(outcome))
        raise typer.Exit(BROKEN_PROMISE if outcome.violations else 0)
    with _abrupt_interrupt(), progress_bar(f"Simulating {(1 + len(named)) * (1 + len(prices))} runs") as advance:
        found = compare(files, named, prices, jobs=jobs, on_progress=advance, on_warning=warn, **settings)
    side_by_side = comparison_page if output == "html" else comparison_report.as_text
    _show(as_json(found) if output == "json" else side_by_side(found))
    if failed := [one for one in found.runs if one.error]:
        raise InputError(f"the run {failed[0].name!r} failed: {failed[0].error}")
    raise typer.Exit(BROKEN_PROMISE if any(outcome.violations for outcome in found.outcomes) else 0)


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
