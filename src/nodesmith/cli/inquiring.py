"""What `plan` and `explain` share: the flags of `run` that change decisions, and how an answer is printed."""

import os
from dataclasses import replace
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

    posted = posted_policy(cluster)
    return replace(
        posted.with_gates(feature_gates),
        respect_preferences=preferences == "Respect" if preferences else posted.respect_preferences,
        strict_min_values=min_values == "Strict" if min_values else posted.strict_min_values,
        ignore_dra_requests=posted.ignore_dra_requests if ignore_dra is None else bool(ignore_dra),
    )


def show(report: str | bytes) -> None:
    """Styles are kept for a terminal, unless NO_COLOR is set."""
    typer.echo(report, nl=False, color=False if os.environ.get("NO_COLOR") else None)
