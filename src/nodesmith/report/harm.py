"""Words and tables for what a simulation did to workloads and nodes."""

from nodesmith.report.sections import left_out, span
from nodesmith.report.text import counted, table
from nodesmith.sim.outcome import LONG_WAIT_SECONDS, Harm, NodeLifetimes, WorkloadHarm

WORKLOADS_SHOWN = 10


def workload_table(harm: Harm) -> list[str]:
    harmed = harm.harmed
    if not harmed:
        return []
    heads = ["WORKLOAD", "MOVES", "PODS LOST", "NO READY REPLICA", "FAILED JOBS", "LONG WAITS"]
    rows = [
        [one.workload, f"{one.moves:,}", f"{one.lost_pods:,}", down(one), failed(one), f"{one.long_waits:,}"]
        for one in harmed[:WORKLOADS_SHOWN]
    ]
    lines = table((row if harm.long_waits else row[:-1] for row in (heads, *rows)), right=range(1, len(heads)))
    untouched = len(harm.workloads) - len(harmed)
    rest = [f"{counted(untouched, 'other workload')} came to no harm."] if untouched else []
    return [*lines, *left_out(len(harmed), WORKLOADS_SHOWN), *rest]


def down(workload: WorkloadHarm) -> str:
    return "-" if workload.seconds_down is None else span(workload.seconds_down)


def failed(workload: WorkloadHarm) -> str:
    ended = workload.failed_jobs + workload.completed_jobs
    return f"{workload.failed_jobs:,} of {ended:,}" if ended else "-"


def outages(workload: WorkloadHarm) -> list[str]:
    """Words for each way in which the workload did not do its work, the worst first."""
    parts = (
        (workload.failed_jobs, counted(workload.failed_jobs, "failed Job")),
        (workload.seconds_down, f"{down(workload)} with no Ready replica"),
        (workload.long_waits, _long_waits(workload.long_waits)),
    )
    return [words for amount, words in parts if amount]


def restarts(workload: WorkloadHarm) -> list[str]:
    moves, lost = workload.moves, workload.lost_pods
    return [
        words for count, words in ((moves, counted(moves, "move")), (lost, f"{counted(lost, 'pod')} lost")) if count
    ]


def failure_lines(harm: Harm) -> list[str]:
    failures = sorted((job for workload in harm.workloads for job in workload.failures), key=lambda job: job.second)
    return [f"{job.name}, after {span(job.second)}: {job.reason}" for job in failures]


def work_undone(harm: Harm) -> list[str]:
    """What must be said beside a bill, since a Job that fails and a pod that waits cost nothing."""
    failures = [f"{counted(harm.failed_jobs, 'Job')} failed"] if harm.failed_jobs else []
    return [*failures, *([_long_waits(harm.long_waits)] if harm.long_waits else [])]


def _long_waits(pods: int) -> str:
    return f"{counted(pods, 'pod')} waited over {span(LONG_WAIT_SECONDS)} for a node"


def age(seconds: float) -> str:
    """A lifetime, in whole minutes from an hour on."""
    return span(seconds if seconds < 3600 else round(seconds / 60) * 60)


def disruptions(harm: Harm) -> str:
    return f"{harm.moves:,} moved, {harm.lost_pods:,} lost to preemption or a failed node"


def downtime(harm: Harm) -> str:
    count = sum(bool(workload.seconds_down) for workload in harm.workloads)
    return f"{span(harm.seconds_down)} in all, over {counted(count, 'workload')}" if count else "never"


def jobs(harm: Harm) -> str:
    ended = harm.failed_jobs or harm.completed_jobs
    return f"{harm.failed_jobs:,} failed, {harm.completed_jobs:,} completed" if ended else ""


def lifetimes(found: NodeLifetimes) -> str:
    running = [node.seconds for node in found.nodes if not node.removed]
    parts = [f"the oldest left is {age(max(running))} old"] if running else []
    if found.shortest is not None and found.median is not None and found.longest is not None:
        figures = f"shortest {age(found.shortest)}, median {age(found.median)}, longest {age(found.longest)}"
        parts.insert(0, f"{figures} of those deleted")
    return "; ".join(parts) or "there were no nodes"
