"""Why something is as it is, and the table of every code that nodesmith gives such a reason."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from nodesmith.api import keys
from nodesmith.api.meta import Record


class Reason(Record, frozen=True):
    """Why a node stays, a pod waits or a move ended."""

    code: str
    """One of `CODES`, unless it comes from a provider or a condition. Programs and metrics rely on it."""
    message: str
    object: str | None = None
    """The object responsible, such as `nodepool/default` or `pod/shop/web-0`."""
    until: datetime | None = None
    fix: str | None = None


class CodeMeaning(NamedTuple):
    """How the commands and events treat a reason code."""

    users_rule: bool = False
    """The user could lift it, so `plan` and `explain` rank it by the cost of the nodes that it keeps."""
    nothing_better: bool = False
    """Nothing stands in the node's way, so its event is `Unconsolidatable` and not `DisruptionBlocked`."""
    fix: str | None = None
    """For a reason that brings none of its own."""


def _each(codes: str, meaning: CodeMeaning = CodeMeaning()) -> dict[str, CodeMeaning]:  # noqa: B008
    return dict.fromkeys(codes.split(), meaning)


_ANY_NODE = "set spec.disruption.consolidationPolicy to WhenEmptyOrUnderutilized"

CODES: dict[str, CodeMeaning] = {
    # A rule of the user's keeps the node.
    **_each("DoNotDisrupt PdbNeverAllows SeveralPdbs BarePod WorkWouldBeLost LocalVolume", CodeMeaning(True)),
    **_each("DynamicResources VolumeUnusable VolumeInUse SuccessorMissing Backoff BudgetInvalid", CodeMeaning(True)),
    "SuccessorNotReady": CodeMeaning(True),
    **_each("Paused PauseUnreadable RollHalted UnsupportedField GateOff NodeRepairBlocked", CodeMeaning(True)),
    "PdbExhausted": CodeMeaning(True, fix="get the application's other pods ready, or allow more to be unavailable"),
    "BudgetZero": CodeMeaning(True, fix="raise the budget's nodes, or narrow its schedule or reasons"),
    "PriceUnknown": CodeMeaning(True, fix="give a catalogue that lists it, with --instance-types-file-path"),
    # By the user's settings there is nothing better to do with it.
    **_each("SpotToSpotOff SavingTooSmall HeldForBuffer", CodeMeaning(True, True)),
    "ConsolidationOff": CodeMeaning(True, True, "set spec.disruption.consolidateAfter to a duration"),
    "ConsolidateAfter": CodeMeaning(True, True, "wait, or shorten spec.disruption.consolidateAfter"),
    **_each("OnlyWhenEmpty NotBalanced", CodeMeaning(True, True, _ANY_NODE)),
    "NodePoolStatic": CodeMeaning(True, True, "lower spec.replicas"),
    # By the search there is nothing better.
    **_each("NoCheaperOption NoPlaceForPod PodsNeedNode NoSafeOrder OtherMoves", CodeMeaning(nothing_better=True)),
    **_each("NotYetJudged SpotTooFewTypes OfferingShunned PoolWeight", CodeMeaning(nothing_better=True)),
    **_each(
        "NotYetWorthMoving JobNearlyDone",
        CodeMeaning(nothing_better=True, fix=f"wait, or lower the pool's annotation {keys.OWN_PREFIX}eviction-price"),
    ),
    # What keeps the node will pass.
    "BudgetInUse": CodeMeaning(fix="let those nodes finish or recover, or raise the budget's nodes"),
    "TakeoverGrace": CodeMeaning(fix=f"set the pool's annotation {keys.OWN_PREFIX}takeover-grace to 0s"),
    "RollingOut": CodeMeaning(fix="let the rollout finish, or undo it"),
    **_each("BudgetYielded Draining HeldForMove HeldForPod NotReady PodStopping RollRamping RollUnproven ZonalShift"),
    **_each("ReplicaStarting"),
    # A node refuses a pod.
    **_each("Cordoned HostPortTaken InsufficientResources NodeAffinity NodeFeature PodAffinity PodAntiAffinity"),
    **_each("TopologySpread UntoleratedTaint VolumeAttachLimit VolumeTopology"),
    # No node is launched for a pod.
    **_each("InsufficientCapacity LaunchBackoff LeftToKarpenter LimitReached MinValues NoCompatibleInstanceTypes"),
    **_each("NodeClassNotReady NodePoolDeleting NodePoolInvalid NodePoolUnmanaged NoNodePool NotRefused"),
    **_each("ReservationFull SchedulerRefuses"),
    # A buffer or an overlay cannot be used.
    **_each(
        "PodTemplateNotFound ScalableRefNotFound",
        CodeMeaning(fix="create it in the buffer's namespace, or add it with -f"),
    ),
    **_each("ResolutionFailed Conflict RuntimeValidation"),
    # A node starts, drifts or ends.
    **_each("LaunchFailed RegistrationFailed KnownEphemeralTaintsExist NodeNotReady ResourceNotRegistered"),
    **_each("StartupTaintsExist UndeclaredTaint NodePoolDrifted RequirementsDrifted InstanceTypeNotFound HashDisputed"),
    **_each("DaemonSetDrifted Expired Unhealthy ScaledDown EvictionRefused"),
    # A move rolls back.
    **_each("ApiError CameBack Crash DrainTimeout Needed NoRoom NoSaving Objection Outdated Stranded"),
    # Only `plan` and `explain` say these.
    **_each(
        "Applied Bound BudgetOpen Deleting FitsNode InUse InvalidBudget InvalidSetting KarpenterCouldStrand Launch"
    ),
    **_each("Launched MatchesNothing MoveFinished NodeBound NodeOnItsWay NodeRegistrationUnhealthy NodeRemoved"),
    **_each("NotManaged OtherNodes Outweighed Recorded Removable Resolved RolledBack RoomKept RoomOnItsWay RoomTaken"),
    **_each("Concentrated MoveExtended MoveResumed SchedulingGated Starting TooManyToPlan"),
    **_each("Detached Downtime GoesDown OneAfterAnother PutBack SuccessorFirst"),
}


def meaning_of(why: Reason) -> CodeMeaning:
    return CODES.get(why.code, CodeMeaning())


def is_users_rule(why: Reason) -> bool:
    """Whether the user could lift it. A budget in use counts only if a stuck node is using it."""
    stuck = why.code == "BudgetInUse" and not (why.object or "").startswith("nodepool/")
    return stuck or meaning_of(why).users_rule


def with_fix(why: Reason) -> Reason:
    return why if why.fix else replace(why, fix=meaning_of(why).fix)


def some(names: Iterable[str]) -> str:
    """Lists a few of the names, for a message."""
    distinct = list(dict.fromkeys(names))
    return ", ".join(distinct[:3]) + (f" and {len(distinct) - 3} more" if len(distinct) > 3 else "")
