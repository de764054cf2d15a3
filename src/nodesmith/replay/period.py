"""The time that the metrics cover, and what a series' absence in it means."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from nodesmith.replay.series import Run


@dataclass(frozen=True)
class Life:
    """One object of some name. It may begin before the period does, and has no `end` if it outlasts it."""

    begin: float
    end: float | None
    runs: Sequence[Run]
    has_holes: bool
    """Whether it lacks readings that other objects have."""


class Period:
    """The steps at which kube-state-metrics reported anything, from the first to the last."""

    def __init__(self, runs: Iterable[Run], step: int) -> None:
        self.step = step
        self._steps: list[int] = []
        for first, last in sorted({(run.first, run.last) for run in runs}):
            self._steps += range(max(first, self._steps[-1] + step) if self._steps else first, last + 1, step)
        self.start, self.end = self._steps[0], self._steps[-1]

    def gaps(self) -> list[tuple[int, int]]:
        """The readings on both sides of each silence. One missed scrape is none, however long the scrape interval."""
        pairs = list(pairwise(self._steps))
        usual = median_low([after - before for before, after in pairs] or [self.step])
        return [(before, after) for before, after in pairs if after - before > 2 * usual]

    def steps_between(self, before: float, after: float) -> int:
        return max(0, bisect_left(self._steps, after) - bisect_right(self._steps, before))

    def lacks_readings(self, runs: Sequence[Run]) -> bool:
        """Whether other objects were reported at a step at which this one was not."""
        return sum(self.steps_between(run.first - 1, run.last + 1) for run in runs) < len(self._steps)

    def gone_at(self, last_seen: int) -> int | None:
        """When an object went. It lasts through a gap that follows, and the last step's samples may be late."""
        later = bisect_right(self._steps, last_seen)
        return self._steps[later] - self.step if later + 1 < len(self._steps) else None

    def lives(
        self, runs: Sequence[Run], created: Sequence[float], *, stays: bool = False, pods: Sequence[Run] = ()
    ) -> list[Life]:
        """Splits a series where a new creation time shows that the object was deleted. No other absence ends it.

        `stays` says that the object is known to have outlived its last reading. It also lasts while it has `pods`.
        """
        parts = [[runs[0]]]
        for before, run in pairwise(runs):
            if run.first - before.last > self.step and any(before.last < time <= run.first for time in created):
                parts.append([])
            parts[-1].append(run)
        lives: list[Life] = []
        births = [max((time for time in created if time <= part[0].first), default=None) for part in parts]
        for part, born, reborn in zip(parts, births, [*births[1:], None], strict=True):
            first, last = part[0].first, part[-1].last
            if lives:
                begin = born or first
                if (earlier := lives[-1]).end is None or earlier.end > begin:  # both within one gap
                    lives[-1] = Life(earlier.begin, begin, earlier.runs, earlier.has_holes)
            else:
                begin = min([born or first, *(run.first for run in pods)])
                if begin != born and begin <= self.start + self.step:  # the first scrape may be missed
                    begin = self.start
            last_seen = max([last, *(run.last for run in pods if reborn is None or run.first < reborn)])
            end = None if stays and part is parts[-1] else self.gone_at(last_seen)
            silences = [(begin, first), *((a.last, b.first) for a, b in pairwise(part) if b.first - a.last > self.step)]
            silences.append((last, min(int(reborn or self.end + 1), self.end + 1 if end is None else last_seen)))
            lives.append(Life(begin, end, part, any(self.steps_between(*silence) > 1 for silence in silences)))
        return lives
