"""`nodesmith plan`."""

from typing import Annotated

import typer

from nodesmith.cli.options.go_style import one_of
from nodesmith.cli.options.inputs import (
    CatalogueOption,
    ContextOption,
    FilesOption,
    KubeconfigOption,
    ProviderOption,
    read_source,
    warn,
)
from nodesmith.cli.options.policy import DraOption, GatesOption, MinValuesOption, PreferenceOption, policy_of, show


def plan(
    files: FilesOption = None,
    output: Annotated[
        str,
        typer.Option(
            "-o", "--output", metavar="FORMAT", parser=one_of("text", "json", "html"), help="text, json or html."
        ),
    ] = "text",
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most searches for moves.", show_default="by the cluster's size"),
    ] = None,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    catalogue: CatalogueOption = None,
    provider: ProviderOption = None,
    preference_policy: PreferenceOption = None,
    min_values_policy: MinValuesOption = None,
    ignore_dra_requests: DraOption = None,
    feature_gates: GatesOption = "",  # type: ignore[assignment]  # defaults go through the parser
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
    from nodesmith.report.text import as_json

    source = read_source(files, kubeconfig, context, catalogue, provider)
    policy = policy_of(preference_policy, min_values_policy, ignore_dra_requests, feature_gates, source.cluster)
    gated_off = add_gated_objects(source.cluster, source.objects, policy)
    with progress_bar("Planning") as advance:
        result = make_plan(
            source.cluster,
            policy,
            prices=source.catalogue.source,
            notices=[*source.warnings, *gate_notices(gated_off)],
            steps=steps,
            on_progress=advance,
        )
    for notice in result.notices[len(source.warnings) :]:
        warn(notice)
    if output == "html":
        from nodesmith.report.html.pages import plan_page

        show(plan_page(result).encode())
    else:
        show(as_json(result) if output == "json" else as_text(result))
