"""The fields of a Scenario, version v1alpha1. Users store these documents, so a field may be added but not changed."""

from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from nodesmith.api.core.duration import NEVER, parse_duration
from nodesmith.api.core.quantity import Quantity
from nodesmith.api.meta import Json

GROUP, KIND = "nodesmith.dev", "Scenario"
API_VERSION = f"{GROUP}/v1alpha1"

Count = Annotated[int, Meta(ge=1, le=100_000)]
Replicas = Annotated[int, Meta(ge=0, le=150_000)]  # the most pods that Kubernetes supports
Name = Annotated[str, Meta(min_length=1)]


class Seconds(float):
    """Seconds that are written as a duration, such as `90s`."""


class SecondsOrNever(float):
    """Seconds that are written as a duration, or as `Never`, which is infinite."""


def decode(type_: type, value: Any) -> float:
    if type_ is SecondsOrNever and value == NEVER:
        return SecondsOrNever("inf")
    seconds = parse_duration(str(value)).total_seconds()
    if seconds < 0:
        raise ValueError(f"{value!r} is negative")
    return SecondsOrNever(seconds) if type_ is SecondsOrNever else Seconds(seconds)


class _Part(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """A part of a Scenario, with camelCase fields and no unknown ones."""


class WorldSpec(_Part, frozen=True):
    """How long things take in the simulated cluster, and how large its nodes really are."""

    node_boot: Seconds = Seconds(30)
    node_termination: Seconds = Seconds(0)
    pod_start: Seconds = Seconds(5)
    pod_stop: Seconds = Seconds(0)
    startup_taints: SecondsOrNever = SecondsOrNever(10)
    startup_taints_by_key: dict[str, SecondsOrNever] = field(default_factory=dict)
    allocatable: dict[str, dict[str, Quantity]] = field(default_factory=dict)


class InitialNode(_Part, frozen=True):
    """Nodes that exist at the start, with their pods."""

    node_pool: Name
    instance_type: Name
    name: str = ""
    zone: str = ""
    capacity_type: str = "on-demand"
    count: Annotated[int, Meta(ge=1, le=5000)] = 1
    age: Seconds = Seconds(3600)
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    pods: dict[str, Count] = field(default_factory=dict)


class Action(_Part, frozen=True):
    """What one step of a Scenario does."""


class _Lasting(Action, frozen=True, kw_only=True):
    lasts: SecondsOrNever = field(default=SecondsOrNever("inf"), name="for")


class Apply(Action, frozen=True):
    """A step that creates or updates objects."""

    file: str = ""
    objects: tuple[Any, ...] = ()


class Patch(Action, frozen=True):
    """A step that sends a merge patch to an object."""

    target: Name
    merge: Json


class Scale(Action, frozen=True):
    """A step that sets a workload's, pool's or buffer's replicas."""

    target: Name
    replicas: Replicas | Annotated[tuple[Replicas, ...], Meta(min_length=1)]


class Rollout(Action, frozen=True):
    """A step that restarts a workload, or gives it a new image."""

    target: Name
    image: str = ""


class RunJob(Action, frozen=True):
    """A step that runs a copy of a Job, which is usually a suspended one."""

    target: Name
    name: str = ""
    run_time: SecondsOrNever | None = None
    parallelism: Count | None = None
    completions: Annotated[int, Meta(ge=1)] | None = None


class Delete(Action, frozen=True):
    """A step that deletes an object."""

    target: Name


class Interrupt(Action, frozen=True):
    """A step in which the cloud takes instances away."""

    node: str = ""
    node_pool: str = ""
    instance_type: str = ""
    zone: str = ""
    count: Count = 1
    after_each_launch: Seconds | None = None
    notice: Seconds | None = None


class Pause(_Lasting, frozen=True):
    """A step that pauses disruption."""

    node_pool: str = ""


class Resume(Action, frozen=True):
    """A step that resumes disruption."""

    node_pool: str = ""


class PublishImageStep(Action, frozen=True):
    """A step that publishes a new node image, so that the nodes drift."""

    name: Name
    broken: bool = False


class ShortageStep(_Lasting, frozen=True):
    """A step in which the cloud runs out of some capacity."""

    node_pool: str = ""
    instance_type: str = ""
    zone: str = ""
    capacity_type: str = ""


class BreakImage(_Lasting, frozen=True):
    """A step that keeps a container image from being pulled."""

    image: Name


class LateTaint(_Lasting, frozen=True):
    """A step that gives new nodes a taint that no pool declares."""

    key: Name
    value: str = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] = "NoSchedule"
    appears: Seconds = Seconds(0)
    stays: SecondsOrNever = SecondsOrNever("inf")


class MakeUnhealthyStep(_Lasting, frozen=True):
    """A step that sets a bad condition on nodes."""

    node: str = ""
    node_pool: str = ""
    instance_type: str = ""
    zone: str = ""
    count: Count | Literal["All"] = 1
    condition: Name = "Ready"
    status: Literal["True", "False", "Unknown"] | bool = "False"  # YAML reads a bare False as a boolean


class RefusePods(_Lasting, frozen=True):
    """A step in which admission refuses new pods."""

    target: str = ""


class EnlargePods(_Lasting, frozen=True):
    """A step in which admission sets new pods' requests."""

    requests: Annotated[dict[str, Quantity], Meta(min_length=1)]
    target: str = ""


class RestartControllerStep(Action, frozen=True):
    """A step that kills the controller, and starts it again."""

    down: Seconds = Seconds(0)


class TraceColumns(_Part, frozen=True):
    """The headers of a trace's columns. Unless given, the optional ones are looked for under their own names."""

    start: Name = "start"
    cpu: Name = "cpu"
    memory: Name = "memory"
    end: str = ""
    name: str = ""
    gpu: str = ""


class TraceUnits(_Part, frozen=True):
    """The units of a trace's bare numbers."""

    cpu: Literal["", "m"] = ""
    memory: Literal["", "Ki", "Mi", "Gi", "k", "M", "G"] = ""


class ReplayTraceStep(Action, frozen=True):
    """A step that replays a CSV trace of pods."""

    file: Name
    columns: TraceColumns = TraceColumns()
    units: TraceUnits = TraceUnits()
    skip: Seconds = Seconds(0)
    namespace: Name = "default"
    template: Json = field(default_factory=dict)


class Step(_Part, frozen=True):
    """One action, and when it happens."""

    at: Seconds = Seconds(0)
    every: Seconds = Seconds(0)
    times: Count | None = None
    apply: Apply | None = None
    patch: Patch | None = None
    scale: Scale | None = None
    rollout: Rollout | None = None
    run_job: RunJob | None = None
    delete: Delete | None = None
    interrupt: Interrupt | None = None
    shortage: ShortageStep | None = None
    break_image: BreakImage | None = None
    late_taint: LateTaint | None = None
    restart_controller: RestartControllerStep | None = None
    replay: ReplayTraceStep | None = None
    pause: Pause | None = None
    resume: Resume | None = None
    node_image: PublishImageStep | None = None
    unhealthy: MakeUnhealthyStep | None = None
    refuse_pods: RefusePods | None = None
    enlarge_pods: EnlargePods | None = None

    @property
    def actions(self) -> dict[str, Action]:
        """The actions that are set, by the names that they are written with."""
        values = (getattr(self, name) for name in self.__struct_fields__)
        named = zip(self.__struct_encode_fields__, values, strict=True)
        return {name: value for name, value in named if isinstance(value, Action)}


class RecordedNode(_Part, frozen=True):
    """A node that the real cluster had. Without `at` it was there at the start, and without `until` at the end."""

    name: Name
    node_pool: str = ""
    instance_type: str = ""
    zone: str = ""
    capacity_type: str = ""
    price: Annotated[float, Meta(ge=0)] | None = None  # dollars an hour
    at: Seconds | None = None
    until: Seconds | None = None
    age: Seconds = Seconds(0)  # at the start


class RecordedEvictions(_Part, frozen=True):
    """The pods that the real cluster evicted in one step of its history."""

    at: Seconds
    count: Annotated[int, Meta(ge=0)]


class RecordedGap(_Part, frozen=True):
    """A time of which the metrics say nothing."""

    at: Seconds
    until: Seconds


class RecordedList(_Part, frozen=True):
    """All the objects of which a note names only a few."""

    note: str
    names: tuple[str, ...]


class Recorded(_Part, frozen=True):
    """What really happened in the time that the steps replay. None is what the metrics did not have."""

    source: str = ""
    prices: str = ""
    duration: Seconds | None = None  # the Scenario's, if it is not given
    replayed: tuple[str, ...] = ()  # the workloads that only the steps scale or run, as KIND/NAMESPACE/NAME
    gaps: tuple[RecordedGap, ...] = ()
    notes: tuple[str, ...] = ()
    lists: tuple[RecordedList, ...] = ()
    nodes: tuple[RecordedNode, ...] | None = None
    evictions: tuple[RecordedEvictions, ...] | None = None


class ScenarioSpec(_Part, frozen=True):
    """The `spec` of a Scenario."""

    start: datetime | None = None
    duration: Seconds | None = None
    world: WorldSpec = WorldSpec()
    nodes: tuple[InitialNode, ...] = ()
    steps: tuple[Step, ...] = ()
    recorded: Recorded | None = None


class ScenarioDocument(_Part, frozen=True):
    """A Scenario as it is written."""

    api_version: str
    kind: str
    metadata: Json = field(default_factory=dict)
    spec: ScenarioSpec = ScenarioSpec()
