"""Which pods of Jobs are nearly done, judging by those that have finished before it."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import cached_property
from statistics import median_low

from nodesmith.api.core.pods import Pod
from nodesmith.api.reasons import Reason
from nodesmith.cluster.model import Cluster
from nodesmith.cluster.state import NodeState
from nodesmith.planning.rules.lost_work import at_risk_on, job_key

JOB_NEARLY_DONE = "JobNearlyDone"
NEARLY_DONE, LATE_BY = 0.6, 1.25
"""Between these shares of its expected time, a pod is left to finish."""


class JobProgress:
    """Estimates from the pods of the same Job, or else of the same CronJob, that have succeeded and are still there."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def nearly_done(self, nodes: Sequence[NodeState], now: datetime) -> Reason | None:
        """Returns a wait for one of the nodes' pods that has probably done most of its work."""
        pods = [pod for node in nodes for pod in at_risk_on(node)]
        of_job = Counter(map(job_key, pods))
        for pod in pods:
            started, expected = (
                pod.status.start_time,
                next(filter(None, map(self._medians.get, self._owners(pod))), None),
            )
            # Of a queue's several pods one is always nearly done, which would keep the node until the queue is empty.
            if not (started and expected) or (of_job[job_key(pod)] > 1 and self._has_more_to_start(pod)):
                continue
            if started + NEARLY_DONE * expected < now < (end := (started + LATE_BY * expected).replace(microsecond=0)):
                message = f"pod {pod.key} is left to finish, which those before it suggest that it soon will"
                return Reason(JOB_NEARLY_DONE, message, f"pod/{pod.key}", end)
        return None

    def _has_more_to_start(self, pod: Pod) -> bool:
        job = self._cluster.jobs[job_key(pod)]
        return (job.spec.completions or 0) - job.status.succeeded > job.spec.parallelism

    @cached_property
    def _medians(self) -> dict[str, timedelta]:
        times = defaultdict(list)
        for pod in self._cluster.pods.succeeded.values():
            start, ready = pod.status.start_time, pod.status.condition("Ready")
            if start and ready and (end := ready.last_transition_time) and start < end:
                for owner in self._owners(pod):
                    times[owner].append(end - start)
        return {owner: median_low(own) for owner, own in times.items()}

    def _owners(self, pod: Pod) -> list[str]:
        """Returns the UIDs of the pod's Job and of that Job's owner."""
        job = self._cluster.jobs.get(job_key(pod))
        return [ref.uid for ref in (pod.controller, job.controller) if ref] if job else []
