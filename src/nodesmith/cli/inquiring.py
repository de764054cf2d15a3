"""What `plan` and `explain` share: the flags of `run` that change decisions, and how an answer is printed."""

import os
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from nodesmith.cli.go_flags import Gates
from nodesmith.cli.run import run

if TYPE_CHECKING:
    from nodesmith.cluster.model import Cluster
    from nodesmith.planning.policy import Policy


def _as_in_run(parameter: str) -> object:
    return get_args(run.__annotations__[parameter])[1]


# None is a flag that was not given.
PreferenceOption = Annotated[str | None, _as_in_run("preference_policy")]
MinValuesOption = Annotated[str | None, _as_in_run("min_values_policy")]
DraOption = Annotated[int | None, _as_in_run("ignore_dra_requests")]
GatesOption = Annotated[Gates, _as_in_run("feature_gates")]


def policy_of(
    preferences: str | None, min_values: str | None, ignore_dra: int | None, feature_gates: Gates, cluster: "Cluster"
) -> "Policy":
    """What no flag sets is as the cluster's own controller has posted it."""
    from nodesmith.inquiry.source.gates import posted_policy

    return posted_policy(cluster).with_gates(feature_gates).with_flags(preferences, min_values, ignore_dra)


def show(report: str | bytes) -> None:
    """Styles are kept for a terminal, unless NO_COLOR is set."""
    typer.echo(report, nl=False, color=False if os.environ.get("NO_COLOR") else None)
