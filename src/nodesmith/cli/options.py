"""The options that commands share, and the cluster and policy that they name."""

import gc
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nodesmith.cli.flags import FeatureGates, choice, duration, flag, gates, one_of, switch
from nodesmith.report.text import printable

if TYPE_CHECKING:
    from collections.abc import Sequence

    from nodesmith.api.kinds import Kind
    from nodesmith.api.meta import Object
    from nodesmith.cluster.model import Cluster
    from nodesmith.inputs.model import LoadedCluster
    from nodesmith.planning.policy import Policy


def files_option(meaning: str, **more: Any) -> Any:
    return typer.Option("-f", "--filename", metavar="PATH", help=meaning, **more)


def span_option(default: str) -> Any:
    return typer.Option("--for", metavar="DURATION", parser=duration, help="How long.", show_default=default)


def _output_option(meaning: str, *formats: str) -> Any:
    return typer.Option("-o", "--output", metavar="FORMAT", parser=one_of(*formats), help=meaning)


_FILES = "Manifests, a dump or a snapshot: a file, a folder or -. Repeatable; later objects override earlier ones."
_ACCOUNT = "Read instance types and prices from your account with that provider, such as aws. Nothing there is changed."

Files = Annotated[list[str] | None, files_option(_FILES, show_default="the live cluster")]
Output = Annotated[str, _output_option("text or json.", "text", "json")]
OutputWithHtml = Annotated[str, _output_option("text, json or html.", "text", "json", "html")]
Provider = Annotated[str | None, typer.Option("--provider", metavar="NAME", help=_ACCOUNT)]
Kubeconfig = Annotated[
    Path | None,
    typer.Option("--kubeconfig", metavar="PATH", help="Else KUBECONFIG, ~/.kube/config or the pod's service account."),
]
Context = Annotated[
    str | None, typer.Option("--context", metavar="NAME", help="The kubeconfig's context, if not its current one.")
]
Catalogue = Annotated[
    Path | None, flag("instance-types-file-path", "A catalogue in kwok's format, instead of the built-in one.", "PATH")
]

# The flags that change decisions. None is a flag that was not given.
PreferencePolicy = Annotated[
    str | None, choice("preference-policy", "Whether pods' preferences shape new nodes.", "Respect", "Ignore")
]
MinValuesPolicy = Annotated[
    str | None, choice("min-values-policy", "Whether a pool's minValues must be met.", "Strict", "BestEffort")
]
IgnoreDra = Annotated[int | None, switch("ignore-dra-requests", "Buy nothing for pods with DRA claims.")]
Gates = Annotated[FeatureGates, flag("feature-gates", "Such as SpotToSpotConsolidation=true.", "LIST", gates)]


def complain(text: str) -> None:
    typer.echo(f"nodesmith: {printable(text)}", err=True)


def warn(text: str) -> None:
    typer.echo(f"warning: {printable(text)}", err=True)


def read_source(
    files: list[str] | None,
    kubeconfig: Path | None,
    context: str | None,
    catalogue: Path | None,
    provider: str | None = None,
    also: "Sequence[Kind[Object]]" = (),
    *,
    for_replay: bool = False,
) -> "LoadedCluster":
    """Loads the cluster that the options name, and prints the warnings. Raises InputError or KubeconfigError.

    `also` are more kinds to list in a live cluster. `for_replay` leaves out the warnings that a history answers.
    """
    from nodesmith.analysis.plan.selectors import selector_notices
    from nodesmith.inputs import load
    from nodesmith.inputs.ignored_fields import ignored_fields

    if provider and catalogue:
        raise typer.BadParameter("--provider and --instance-types-file-path each name a catalogue; give one")
    if files and (kubeconfig or context):
        warn("with -f no cluster is read; to try files on a live one: nodesmith snapshot | nodesmith plan -f - -f FILE")
    gc.disable()  # what is read lives until the command ends, so the collector would only walk it again and again
    try:
        source = load(
            files or (), kubeconfig=kubeconfig, context=context, catalogue=catalogue, account=provider, also=also
        )
    finally:
        gc.freeze()
        gc.enable()
    source.require_objects()
    in_vain = ignored_fields(source.given.items.values())
    source = replace(source, notices=[*source.notices, *in_vain, *selector_notices(source)])
    for warning in source.warnings:
        if not (for_replay and warning in source.not_of_a_replay):
            warn(warning)
    return source


def policy_of(
    preferences: str | None, min_values: str | None, dra: int | None, feature_gates: FeatureGates, cluster: "Cluster"
) -> "Policy":
    """Returns the policy that the flags give. What no flag sets is as the cluster's own controller has posted it."""
    from nodesmith.inputs.gates import posted_policy

    warn_of_gates(feature_gates)
    return posted_policy(cluster).with_gates(feature_gates).with_flags(preferences, min_values, dra)


def warn_of_gates(feature_gates: FeatureGates) -> None:
    from nodesmith.planning.policy import GATES, RESERVED_CAPACITY, unknown_gates

    for name in unknown_gates(feature_gates):
        warn(f"--feature-gates: {name} is not one of {', '.join(GATES)}, {RESERVED_CAPACITY}")
    if not feature_gates.get(RESERVED_CAPACITY, True):
        warn(f"--feature-gates: only `run --provider aws` heeds {RESERVED_CAPACITY}=false")
