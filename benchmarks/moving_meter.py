"""The figures of moving_cluster.py, counted from changes to Pods, Nodes and NodeClaims alone."""

from collections import Counter

from nodesmith.api import keys, kinds


class Integral:
    """The sum over time of a level that changes in steps."""

    def __init__(self, now):
        self._now, self._since, self._level, self._sum = now, now(), 0, 0

    def add(self, change):
        self._sum, self._since, self._level = self.total(), self._now(), self._level + change

    def total(self):
        return self._sum + self._level * (self._now() - self._since)


class Meter:
    """Counts what a controller costs and disturbs. `subscribe(kind, listener)` calls `listener(old, new)`."""

    def __init__(self, subscribe, now, prices):
        self.launches = self.rollbacks = 0
        self.moves = Counter()  # by workload
        self.waiting = Integral(now)  # pods with no node
        self.unready = Integral(now)  # services that have had a Ready replica, and have none
        self._hourly, self._prices = Integral(now), prices
        self._ready = {}  # by service, from its first Ready replica on
        subscribe(kinds.POD, self._pod_changed)
        subscribe(kinds.NODE, self._node_changed)
        subscribe(kinds.NODE_CLAIM, self._claim_changed)

    @property
    def dollars(self):
        return self._hourly.total() / 3600

    def _pod_changed(self, old, new):
        pod = new or old
        if pod.is_daemon:
            return
        app = pod.metadata.labels["app"]
        self.moves[app] += _displaced(new) and not _displaced(old)
        self.waiting.add(_waits(new) - _waits(old))
        if pod.spec.restart_policy == "Always" and (change := _serves(new) - _serves(old)):
            before = self._ready.get(app)
            self._ready[app] = (before or 0) + change
            self.unready.add((self._ready[app] == 0) - (before == 0))

    def _node_changed(self, old, new):
        self.rollbacks += bool(old and new and not new.deleting and _disrupted(old) and not _disrupted(new))

    def _claim_changed(self, old, new):
        before, after = self._price(old), self._price(new)
        self.launches += bool(after and not before)
        self._hourly.add(after - before)

    def _price(self, claim):
        """A claim costs money from its launch until it is gone."""
        launched = claim and claim.status.provider_id
        return self._prices[claim.metadata.labels[keys.INSTANCE_TYPE]] if launched else 0


def _displaced(pod):
    """Whether the pod was evicted, or detached from its owner. One that is detached and then evicted moves once."""
    if pod is None or pod.finished:
        return False
    cause = pod.status.condition("DisruptionTarget")
    return pod.controller is None or (cause is not None and cause.reason == "EvictionByEvictionAPI")


def _waits(pod):
    return pod is not None and not (pod.spec.node_name or pod.deleting)


def _serves(pod):
    return pod is not None and pod.ready and not pod.deleting


def _disrupted(node):
    return any(taint.key == keys.DISRUPTED for taint in node.spec.taints)
