"""Compares the controller's history records with what it really did."""

from collections import Counter

from nodesmith.api import kinds
from nodesmith.api.history import EVICTION, LAUNCH, MESSAGE, ROLLBACK
from nodesmith.sim.observer import CONTROLLER, SimObserver


class HistoryAuditor(SimObserver):
    """Counts the launches and evictions that the controller's history does not record."""

    def __init__(self, cluster, trace):
        self.trace, self._unrecorded = trace, Counter()
        cluster.observe(self)

    def changed(self, change):
        if change.kind is kinds.NODE_CLAIM and change.old is None and change.author == CONTROLLER:
            self._unrecorded[f"the launch of {change.new.name}"] += 1
        edited = change.kind is kinds.POD and change.old and change.new and change.author == CONTROLLER
        if edited and bool(change.old.detached_from) != (detached := bool(change.new.detached_from)):
            self._unrecorded[f"that {change.new.key} was {'detached' if detached else 'put back'}"] += 1

    def evicted(self, pod, cause, author, preemptor):
        if cause == "eviction" and author == CONTROLLER:
            self._unrecorded[f"the eviction of {pod.key}"] += 1

    def read(self, line):
        if line["event"] == "halted a roll":
            self.trace.count("roll halted", line["why"])
        elif line["event"] == "disrupting nodes" and line["steered"]:
            self.trace.count("repacking")
        elif line["event"] == "deleting nodeclaim" and line["reason"] in ("unhealthy", "scaled_down"):
            self.trace.count(f"deleted: {line['reason']}", line["NodeClaim"]["name"])
        elif line["event"] != MESSAGE:
            return
        elif line["record"] == LAUNCH:
            self._unrecorded[f"the launch of {line['claim']}"] -= 1
            if "capacitybuffer" in line.get("why", ""):
                self.trace.count("claim for a buffer", line["claim"])
        elif line["record"] == EVICTION and line["outcome"] == "evicted":
            self._unrecorded[f"the eviction of {line['pod']}"] -= 1
        elif line["record"] == EVICTION:
            self._unrecorded[f"that {line['pod']} was {line['outcome']}"] -= 1
        elif line["record"] == ROLLBACK:
            self.trace.count(f"rolled back: {line['cause']}", line["why"])

    def gaps(self):
        """What the history lacks. A controller that died, or got no reply, cannot know what it did, and is excused."""
        if any(what.startswith(("kill", "lost reply")) for what in self.trace.counts):
            return []
        return [f"the history lacks {what}" for what in +self._unrecorded]
