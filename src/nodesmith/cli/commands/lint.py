"""`nodesmith lint`."""

from typing import Annotated

import typer

from nodesmith.cli.options.go_style import one_of
from nodesmith.cli.options.inputs import CatalogueOption, warn
from nodesmith.cli.options.policy import GatesOption, warn_of_gates

FOUND_ERRORS = 1


def lint(
    files: Annotated[
        list[str],
        typer.Option(
            "-f", "--filename", metavar="PATH", help="Manifests or a dump: a file, a folder or -. Repeatable."
        ),
    ],
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FORMAT", parser=one_of("text", "json"), help="text or json.")
    ] = "text",
    catalogue: CatalogueOption = None,
    feature_gates: GatesOption = "",  # type: ignore[assignment]  # defaults go through the parser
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
    from nodesmith.report.text import as_json

    warn_of_gates(feature_gates)
    findings = linter.lint(files, catalogue, warn, feature_gates)
    typer.echo(as_json({"findings": findings}) if output == "json" else as_text(findings), nl=False)
    raise typer.Exit(FOUND_ERRORS if any(finding.severity == "error" for finding in findings) else 0)
