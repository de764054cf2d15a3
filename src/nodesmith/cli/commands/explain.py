"""`nodesmith explain`."""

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


def explain(
    name: Annotated[
        str | None,
        typer.Argument(
            metavar="OBJECT",
            help="node/NAME, pod/NAMESPACE/NAME, nodepool/NAME, capacitybuffer/NAMESPACE/NAME or nodeoverlay/NAME.",
        ),
    ] = None,
    second_word: Annotated[str | None, typer.Argument(metavar="NAME", help="As in `node NAME`.")] = None,
    namespace: Annotated[
        str | None, typer.Option("-n", "--namespace", metavar="NAME", help="For a pod or buffer.")
    ] = None,
    files: FilesOption = None,
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FORMAT", parser=one_of("text", "json"), help="text or json.")
    ] = "text",
    history: Annotated[
        list[str] | None,
        typer.Option(metavar="LOG", help="Answer from the controller's saved log, a file or -. Repeatable."),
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
    """Say why a node stays, why a pod waits, or what a pool's budgets allow. Nothing is changed.

    With no object, rank the rules that hold nodes by the money they hold.

    \b
    Examples:
      nodesmith explain --context prod
      nodesmith explain node/general-d8m2x -f examples/dump.yaml
      nodesmith explain pod/ml/trainer-0 -f examples/dump.yaml
      nodesmith explain nodepool/general -f examples/dump.yaml -o json
      nodesmith explain pod/shop/web-0 --history controller.log
    """
    from nodesmith.analysis.explain.subjects import find_subject, in_one_word

    name = in_one_word(name, second_word, namespace)
    if history:
        _look_back(name, history, files, output)
        return

    from nodesmith.analysis.explain.explainer import make_explanation
    from nodesmith.inputs.gates import add_gated_objects, gate_notices
    from nodesmith.report.explain import in_depth, overview
    from nodesmith.report.text import as_json

    source = read_source(files, kubeconfig, context, catalogue, provider)
    policy = policy_of(preference_policy, min_values_policy, ignore_dra_requests, feature_gates, source.cluster)
    gated_off = add_gated_objects(source.cluster, source.objects, policy)
    subject = None if name is None else find_subject(source.cluster, name, gated_off)
    notices = [*source.warnings, *gate_notices(gated_off)]
    result = make_explanation(source.cluster, policy, subject, notices=notices, shut_out=gated_off)
    for notice in result.notices[len(source.warnings) :]:
        warn(notice)
    show(as_json(result) if output == "json" else in_depth(result) if subject else overview(result))


def _look_back(name: str | None, logs: list[str], files: list[str] | None, output: str) -> None:
    from nodesmith.analysis.history import history_of, read_logs
    from nodesmith.report.text import as_json, counted, printable

    if name is None or files:
        raise typer.BadParameter("--history takes a pod or node, and no -f")
    found = history_of(read_logs(logs), name)
    if found.skipped_lines:
        warn(f"skipped {counted(found.skipped_lines, 'line')} that nodesmith did not write, or not to the end")
    lines = (f"{printable(why.message)}\n" for story in found.items for why in story.reasons)
    show(as_json(found) if output == "json" else "".join(lines))
