"""What `plan` and `explain` share: the flags of `run` that change decisions, and how an answer is printed."""

import os
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from nodesmith.cli.commands.run import run
from nodesmith.cli.options.go_style import FeatureGates
from nodesmith.cli.options.inputs import warn

if TYPE_CHECKING:
    from nodesmith.cluster.model import Cluster
    from nodesmith.planning.policy import Policy


def _as_in_run(parameter: str) -> object:
    return get_args(run.__annotations__[parameter])[1]


# None is a flag that was not given.
PreferenceOption = Annotated[str | None, _as_in_run("preference_policy")]
MinValuesOption = Annotated[str | None, _as_in_run("min_values_policy")]
DraOption = Annotated[int | None, _as_in_run("ignore_dra_requests")]
GatesOption = Annotated[FeatureGates, _as_in_run("feature_gates")]


def policy_of(
    preferences: str | None,
    min_values: str | None,
    ignore_dra: int | None,
    feature_gates: FeatureGates,
    cluster: "Cluster",
) -> "Policy":
    """Returns the policy that the flags give. What no flag sets is as the cluster's own controller has posted it."""
    from nodesmith.inputs.gates import posted_policy

    warn_of_gates(feature_gates)
    return posted_policy(cluster).with_gates(feature_gates).with_flags(preferences, min_values, ignore_dra)


def warn_of_gates(feature_gates: FeatureGates) -> None:
    from nodesmith.planning.policy import GATES, RESERVED_CAPACITY, unknown_gates

    for name in unknown_gates(feature_gates):
        warn(f"--feature-gates: {name} is not one of {', '.join(GATES)}, {RESERVED_CAPACITY}")
    if not feature_gates.get(RESERVED_CAPACITY, True):
        warn(f"--feature-gates: only `run --provider aws` heeds {RESERVED_CAPACITY}=false")


def show(report: str | bytes) -> None:
    """Prints a report. Styles are kept for a terminal, unless NO_COLOR is set."""
    typer.echo(report, nl=False, color=False if os.environ.get("NO_COLOR") else None)
