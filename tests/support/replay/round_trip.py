"""A simulation's history as kube-state-metrics would report it, and its replay out of Prometheus."""

import asyncio
import re
import subprocess
import sys
from datetime import timedelta
from unittest.mock import patch

from nodesmith.api import keys, kinds
from nodesmith.api.core.duration import format_time
from nodesmith.api.core.quantity import parse_resources
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.sim import run
from nodesmith.sim.observer import SimObserver
from tests.support.replay.prometheus import fill, series_name, serving

NODE_LABELS = (keys.NODE_POOL, keys.INSTANCE_TYPE, keys.ZONE, keys.CAPACITY_TYPE)


class Scraper(SimObserver):
    """Scrapes a simulated cluster, as two replicas of kube-state-metrics of which one restarts halfway."""

    def __init__(self, cluster, seconds, every, gap):
        self.lines, self._cluster, self._evictions, self._times = [], cluster, 0, {}
        self._started = cluster.clock.now().timestamp()
        cluster.observe(self)
        for second in range(every // 3, seconds, every):  # as in Prometheus, at no round time
            if not gap[0] <= second < gap[1]:
                replicas = ("ksm-a", "ksm-b" if second < seconds / 2 else "ksm-c")
                asyncio.get_running_loop().call_at(second, self._scrape, replicas)

    def evicted(self, pod, cause, author, preemptor):
        self._evictions += cause == "eviction"

    def changed(self, change):
        if change.kind is kinds.POD and change.new:  # the simulated kubelets write no container statuses
            times = self._times.setdefault(change.new.metadata.uid, {})
            for metric, reached in (("start", change.new.spec.node_name), ("completion", change.new.finished)):
                if reached:
                    times.setdefault(f"kube_pod_{metric}_time", int(self._cluster.clock.now().timestamp()))

    def _scrape(self, replicas):
        now = self._cluster.clock.now().timestamp()
        for metric, labels, value in [*self._workloads(), *self._jobs(), *self._nodes(), *self._pods()]:
            for replica in replicas:
                self.lines.append(f"{series_name(metric, labels | {'instance': replica})} {value} {now:.3f}\n")
        self.lines.append(f"process_start_time_seconds {self._started} {now:.3f}\n")
        if self._evictions:
            self.lines.append(f'karpenter_pods_eviction_requests_total{{code="200"}} {self._evictions} {now:.3f}\n')

    def _each(self, kind, label):
        for obj in self._cluster.all(kind):
            yield obj, {"namespace": obj.metadata.namespace, label: obj.name}

    def _workloads(self):
        for found, labels in self._each(kinds.DEPLOYMENT, "deployment"):
            yield "kube_deployment_spec_replicas", labels, found.spec.replicas
            yield "kube_deployment_created", labels, found.age_order[0]
        for found, labels in self._each(kinds.STATEFUL_SET, "statefulset"):
            yield "kube_statefulset_replicas", labels, found.spec.replicas
        for found, labels in self._each(kinds.REPLICA_SET, "replicaset"):
            yield "kube_replicaset_spec_replicas", labels, found.spec.replicas
            yield "kube_replicaset_created", labels, found.age_order[0]
            yield "kube_replicaset_owner", labels | owner_labels(found, "owner"), 1

    def _jobs(self):
        for job, labels in self._each(kinds.JOB, "job_name"):
            pods = self._cluster.server.ownership.owned(job.metadata.uid, kinds.POD)
            yield "kube_job_owner", labels | owner_labels(job, "owner"), 1
            yield "kube_job_status_active", labels, sum(not (pod.finished or pod.deleting) for pod in pods)
            yield "kube_job_spec_parallelism", labels, job.spec.parallelism
            if job.spec.completions is not None:
                yield "kube_job_spec_completions", labels, job.spec.completions
            if job.status.start_time:
                yield "kube_job_status_start_time", labels, job.status.start_time.timestamp()
            if done := job.status.condition("Complete"):
                yield "kube_job_status_completion_time", labels, done.last_transition_time.timestamp()

    def _nodes(self):
        for node in self._cluster.all(kinds.NODE):
            shown = {f"label_{re.sub('[^a-z]', '_', key)}": node.metadata.labels[key] for key in NODE_LABELS}
            yield "kube_node_info", {"node": node.name}, 1
            yield "kube_node_created", {"node": node.name}, node.age_order[0]
            yield "kube_node_labels", {"node": node.name} | shown, 1

    def _pods(self):
        for pod, labels in self._each(kinds.POD, "pod"):
            labels["uid"] = pod.metadata.uid
            yield "kube_pod_status_phase", labels | {"phase": pod.status.phase}, 1
            yield "kube_pod_info", labels | {"node": pod.spec.node_name} | owner_labels(pod, "created_by"), 1
            yield from ((metric, labels, time) for metric, time in self._times.get(pod.metadata.uid, {}).items())
            for container in pod.spec.containers if pod.spec.restart_policy != "Always" else ():
                for name, amount in parse_resources(container.resources.requests).items():
                    sized = labels | {"container": container.name, "resource": name}
                    yield "kube_pod_container_resource_requests", sized, amount / (1000 if name == "cpu" else 1)


def owner_labels(obj, prefix):
    owner = obj.controller
    return {f"{prefix}_kind": owner.kind if owner else "", f"{prefix}_name": owner.name if owner else ""}


def round_trip(folder, manifests, scenario, *, seconds, warm_up, every=30, gap=(0, 0), seeds=(0,)):
    """Returns the first run's outcome, its bill after the warm-up, and the replays of that time."""
    (folder / "cluster.yaml").write_text(dump_documents(manifests))
    (folder / "day.yaml").write_text(dump_documents([scenario]))
    scrapers, bills, build = [], [], run.build_cluster

    def build_scraped(*args):
        cluster = build(*args)
        scrapers.append(Scraper(cluster, warm_up + seconds, every, gap))
        asyncio.get_running_loop().call_at(warm_up, lambda: bills.append(cluster.provider.bill()))
        return cluster

    with patch.object(run, "build_cluster", build_scraped):
        first = run.simulate([folder / "cluster.yaml", folder / "day.yaml"], duration=timedelta(0, warm_up + seconds))
    fill(folder, scrapers[-1].lines)
    with serving(folder) as url, (folder / "replay.yaml").open("w") as out:
        when = ["--end", format_time(first.start + timedelta(0, first.seconds)), "--last", f"{seconds}s"]
        command = [sys.executable, "-m", "nodesmith", "scenario", "--prometheus", url, *when]
        subprocess.run([*command, "-f", folder / "cluster.yaml"], stdout=out, check=True)
    return first, first.cost.total - bills[-1], [run.simulate([folder / "replay.yaml"], seed=seed) for seed in seeds]
