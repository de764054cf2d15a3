"""Counts what a run exercises, and tells it line by line for whoever replays a seed."""

import asyncio
import json
from collections import Counter

from nodesmith.api import keys, kinds
from nodesmith.api.core.taints import FENCE_TAINT
from nodesmith.kube.port import Refused
from nodesmith.sim.checkers.record.cluster import mark_on
from nodesmith.sim.observer import CONTROLLER, SimObserver
from tests.support.faults.layout import is_full


class RunTrace(SimObserver):
    """The counts and the lines of one seed's run."""

    def __init__(self, cluster, write=None):
        self.cluster, self.write, self.counts = cluster, write, Counter()
        self.acted_at = 0.0
        """When the controller last wrote anything but an event, in the loop's time."""
        self.on_move = self.on_fence = lambda: None
        self._webhooks, cluster.server.review_pod = cluster.server.review_pod, self._review_pod
        cluster.observe(self)

    def say(self, text):
        if self.write:
            self.write(f"{self.cluster.clock.now():%H:%M:%S.%f}"[:-4] + f"  {text}")

    def show(self, manifests):
        for manifest in manifests if self.write else ():
            self.say(json.dumps(manifest))

    def count(self, what, detail=""):
        self.counts[what] += 1
        self.say(f"** {what}: {detail}")

    def changed(self, change):
        old, new = change.old, change.new
        if change.author == CONTROLLER and change.kind is not kinds.EVENT:
            self.acted_at = asyncio.get_running_loop().time()
            self.counts["writes"] += 1
        if change.kind is kinds.NODE_CLAIM and old and new and (mark := mark_on(new)) and not mark_on(old):
            self.count(f"source marked {mark.reason}", new.name)
            node = self.cluster.get(kinds.NODE, new.status.node_name)
            self.counts["source marked while NotReady"] += bool(node and not node.ready)
            self.counts["source marked in a full pool"] += self._is_full(new.pool_name)
            self.on_move()
        if change.kind is kinds.NODE and old and new and FENCE_TAINT in set(new.spec.taints) - set(old.spec.taints):
            self.counts["fence"] += 1
            self.on_fence()
        if change.kind is kinds.POD and old and new and bool(old.detached_from) != bool(new.detached_from):
            self.count("detached" if new.detached_from else "put back", f"{new.name} on {new.spec.node_name}")
            node = self.cluster.get(kinds.NODE, new.spec.node_name)
            self.counts["detached from a deleted node"] += bool(new.detached_from and node and node.deleting)
        if change.kind is kinds.EVENT and new and not old:
            reason = self.cluster.server.body(kinds.EVENT, new.key)["reason"]
            if reason in ("EvictedWithoutSuccessor", "SuccessorNotReady", "FailedPutBack"):
                self.counts[f"event: {reason}"] += 1
        if change.kind is kinds.JOB and old and new and new.status.conditions != old.status.conditions:
            self.count(f"job ended: {new.status.conditions[-1].reason or 'Complete'}", new.name)
        if change.kind is kinds.VOLUME_ATTACHMENT and old is None:
            self._count_attachments(new.spec.node_name)
        if self.write and (text := self._describe(change)):
            self.say(f"{change.author:10} {text}")

    def evicted(self, pod, cause, author, preemptor):
        self.count(cause, f"{pod.name} on {pod.spec.node_name}")
        if author == CONTROLLER and pod.is_workload:
            self.counts["eviction of a critical pod"] += pod.spec.priority_class_name.startswith("system-")
            self.counts["eviction of a pod that runs to completion"] += pod.spec.restart_policy != "Always"

    def launched(self, machine):
        self.count("launch", f"{machine.node_name} {'/'.join(machine.offering)} ${machine.price}")

    def terminating(self, machine, author):
        self.count(f"termination by the {author}", machine.node_name)

    def _review_pod(self, body):
        try:
            reviewed = self._webhooks(body)
        except Refused:
            self.counts["pod refused"] += 1
            raise
        self.counts["pod enlarged"] += reviewed is not body
        return reviewed

    def _is_full(self, pool):
        return self.cluster.get(kinds.NODE_POOL, pool) is not None and is_full(self.cluster, pool)

    def _count_attachments(self, node_name):
        if drivers := self.cluster.get(kinds.CSI_NODE, node_name):
            attached = sum(other.spec.node_name == node_name for other in self.cluster.all(kinds.VOLUME_ATTACHMENT))
            self.counts["node filled to its attach limit"] += attached == drivers.spec.drivers[0].allocatable.count

    def _describe(self, change):
        obj = change.new or change.old
        if change.kind is kinds.EVENT and change.new:
            event = self.cluster.server.body(kinds.EVENT, obj.key)
            return f"event {event['involvedObject']['name']} {event['reason']}: {event['message']}"
        if change.kind not in _FACTS:
            return ""
        before, after = (_facts(change.kind, version) for version in (change.old, change.new))
        news = [f"+{fact}" for fact in after if fact not in before] + [f"-{f}" for f in before if f not in after]
        text = " ".join(news) if change.new else "gone"
        return text and f"{change.kind.name} {obj.name} {text}"


def _facts(kind, obj):
    return [fact for fact in ("exists", obj.deleting and "deleting", *_FACTS[kind](obj)) if fact] if obj else []


def _pod_facts(pod):
    promised = pod.status.nominated_node_name
    states = (pod.unschedulable and "unschedulable", pod.ready and "ready", pod.finished and "finished")
    return pod.spec.node_name and f"on:{pod.spec.node_name}", promised and f"preempting:{promised}", *states


def _node_facts(node):
    excluded = keys.EXCLUDE_FROM_LOAD_BALANCERS in node.metadata.labels
    return node.ready and "ready", excluded and "excluded", *(f"taint:{taint}" for taint in node.spec.taints)


def _claim_facts(claim):
    conditions = (
        c.type if c.status == "True" else f"{c.type}({c.message or c.reason})" for c in claim.status.conditions
    )
    marks = (
        f"{key}={value}"
        for key, value in claim.metadata.annotations.items()
        if key in (keys.MOVE, keys.REPLACES, keys.BACKOFF)
    )
    return claim.status.node_name, *conditions, *marks


_FACTS = {
    kinds.POD: _pod_facts,
    kinds.NODE: _node_facts,
    kinds.NODE_CLAIM: _claim_facts,
    kinds.CAPACITY_BUFFER: lambda buffer: [f"{c.reason}({c.message})" for c in buffer.status.conditions],
    kinds.PDB: lambda pdb: [f"allows:{pdb.status.disruptions_allowed}"],
}
