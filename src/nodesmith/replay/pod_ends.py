"""When pods ended, as far as the metrics show it."""

from collections.abc import Sequence
from dataclasses import dataclass

from nodesmith.replay.series import COARSE, Run, Series, SeriesReader

POD_END, POD_PHASE = "kube_pod_completion_time", "kube_pod_status_phase"
POD_KEY = ("namespace", "pod", "uid")


@dataclass(frozen=True)
class PodEnds:
    """A pod has a completion time whenever any of its containers has exited, so its phase says whether it ended."""

    times: Series
    over: Series
    """When each pod was Succeeded or Failed. For want of phases, it is when it had a completion time."""

    def of(self, key: tuple[str, ...], last_seen: int = 0) -> float | None:
        """None if it did not end, or no longer looked so when it was last seen, as after a container's restart."""
        over, times = readings_of(self.over, key), readings_of(self.times, key)
        if not over or over[-1].last < last_seen:
            return None
        return times[-1].value if times else over[0].first - COARSE  # a pod that the kubelet rejects has no time


def readings_of(series: Series, key: tuple[str, ...]) -> Sequence[Run]:
    """A pod's readings, even in a metric that has no `uid`."""
    return series.get(key) or series.get((*key[:2], ""), ())


async def read_pod_ends(reader: SeriesReader) -> PodEnds:
    times = await reader.read(POD_END, *POD_KEY, every=COARSE)
    over = await reader.read(POD_PHASE, *POD_KEY, every=COARSE, where='phase=~"Succeeded|Failed"', positive=True)
    return PodEnds(times, over if await reader.has(POD_PHASE) else times)
