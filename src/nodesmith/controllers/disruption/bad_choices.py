"""Tells the owners of pods and PDBs that their `successor-first` annotation cannot be read."""

from functools import partial

from nodesmith.api import keys
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.workloads import PodDisruptionBudget
from nodesmith.api.kinds import PDB, POD, Kind
from nodesmith.controllers.runtime.context import Context
from nodesmith.planning.rules.successor_first import choice_problem

Annotated = Pod | PodDisruptionBudget


def report_bad_choices(ctx: Context) -> None:
    """Emits a Warning event for each bad value that there is, and for each that is set later."""

    def note(kind: Kind[Annotated], old: Annotated | None, new: Annotated | None) -> None:
        annotated = new and keys.SUCCESSOR_FIRST in new.metadata.annotations
        if new and annotated and (problem := choice_problem(new)) and problem != (old and choice_problem(old)):
            ctx.events.warning(kind, new, "InvalidSetting", problem)

    for kind in (POD, PDB):
        ctx.store.subscribe(kind, partial(note, kind))
