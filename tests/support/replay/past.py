"""Metrics written by hand, and the command that reads them."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from datetime import UTC, datetime
from unittest.mock import patch

import pytest

from nodesmith.api.core.duration import format_time
from nodesmith.cli.main import main
from nodesmith.files.yaml_documents import read_yaml
from tests.support.replay.prometheus import series_name

START = int(datetime(2026, 3, 2, 8, 3, tzinfo=UTC).timestamp())  # no multiple of any longer step
MINUTES = 180
WINDOW = ("--end", format_time(datetime.fromtimestamp(START + 60 * MINUTES, UTC)), "--last", f"{MINUTES}m")


def at(minute):
    return START + round(60 * minute)


class Past:
    """The samples of one cluster, each 10 seconds before a minute. `scrapers` gives a minute's target labels."""

    def __init__(self, cluster, scrapers=lambda minute: [{"instance": "ksm"}]):
        self.lines, self._cluster, self._scrapers = [], cluster, scrapers

    def add(self, metric, values, **labels):
        """`values` is a constant, or has by minute the value from then on, which is None for no series."""
        value, values = None, values if isinstance(values, dict) else {0: values}
        for minute in range(MINUTES + 1):
            if (value := values.get(minute, value)) is not None:
                for target in self._scrapers(minute):
                    own = {f"exported_{name}" if name in target else name: text for name, text in labels.items()}
                    name = series_name(metric, own | target | {"cluster": self._cluster})
                    self.lines.append(f"{name} {value} {at(minute) - 10}\n")

    def deployment(self, name, replicas, created=None, namespace="default"):
        self.add("kube_deployment_spec_replicas", replicas, namespace=namespace, deployment=name)
        if created:
            self.add("kube_deployment_created", created, namespace=namespace, deployment=name)

    def replica_set(self, name, replicas, created, owner_kind="Deployment"):
        labels, since = {"namespace": "default", "replicaset": name}, min(replicas)
        self.add("kube_replicaset_spec_replicas", replicas, **labels)
        self.add("kube_replicaset_created", {since: created}, **labels)
        owner = name.rpartition("-")[0] if owner_kind else ""
        self.add("kube_replicaset_owner", {since: 1}, **labels, owner_kind=owner_kind, owner_name=owner)

    def pod(self, name, owner, minutes=(0, MINUTES + 1), node="", requests=(), ran=None):
        labels = {"namespace": "default", "pod": name, "uid": f"{name}-{minutes[0]}"}
        kind, _, owner_name = owner.partition("/")
        first, last = minutes
        self.add(
            "kube_pod_info",
            {first: 1, last: None},
            **labels,
            node=node,
            created_by_kind=kind,
            created_by_name=owner_name,
        )
        for container, resource, amount in requests:
            sized = labels | {"container": container, "resource": resource}
            self.add("kube_pod_container_resource_requests", {first: amount, last: None}, **sized)
        if ran:
            self.add("kube_pod_start_time", {first: at(ran[0]), last: None}, **labels)
            self.add("kube_pod_completion_time", {max(first, ran[1] + 1): at(ran[1]), last: None}, **labels)
            phase = {first: 0, max(first, ran[1] + 1): 1, last: None}
            self.add("kube_pod_status_phase", phase, **labels, phase="Succeeded")
        return labels

    def job(self, name, start, end=None, *, failed=False, cron_job="", parallelism=1, completions=1):
        labels, since = {"namespace": "default", "job_name": name}, max(0, start + 1)
        self.add("kube_job_status_start_time", {since: at(start)}, **labels)
        self.add("kube_job_status_active", {since: parallelism} | ({max(0, end + 1): 0} if end else {}), **labels)
        self.add("kube_job_spec_parallelism", {since: parallelism}, **labels)
        self.add("kube_job_spec_completions", {since: completions}, **labels)
        self.add("kube_job_owner", {since: 1}, **labels, owner_kind="CronJob" * bool(cron_job), owner_name=cron_job)
        if end and not failed:
            self.add("kube_job_status_completion_time", {max(0, end + 1): at(end)}, **labels)

    def node(self, name, type_, created, minutes=(0, MINUTES + 1), pool="default", zone="za", capacity="on-demand"):
        first, last = minutes
        self.add("kube_node_info", {first: 1, last: None}, node=name)
        self.add("kube_node_created", {first: created, last: None}, node=name)
        labels = {
            "label_karpenter_sh_nodepool": pool,
            "label_node_kubernetes_io_instance_type": type_,
            "label_topology_kubernetes_io_zone": zone,
            "label_karpenter_sh_capacity_type": capacity,
        }
        self.add("kube_node_labels", {first: 1, last: None}, node=name, **(labels if type_ else {}))


@dataclass
class Printed:
    """What a command did."""

    status: int
    out: str
    err: str

    def __post_init__(self):
        self.documents = [document.value for document in read_yaml(self.out.encode())]

    @property
    def spec(self):
        return self.documents[0]["spec"]

    def object(self, kind, name):
        named = (body for body in self.documents if body.get("metadata", {}).get("name") == name)
        return next((body for body in named if body["kind"] == kind), None)

    def steps(self, action, name):
        """The time and fields of the steps whose target or `name` is so named."""
        found = ((step["at"], step[action]) for step in self.spec["steps"] if action in step)
        return [
            (time, fields) for time, fields in found if name in (fields["target"].split("/")[2], fields.get("name"))
        ]

    def replicas(self, name, kind="Deployment"):
        changes = {time: fields["replicas"] for time, fields in self.steps("scale", name)}
        return {"0s": self.object(kind, name)["spec"]["replicas"]} | changes

    def warning(self, words):
        [line] = [line for line in self.err.splitlines() if words in line]
        return line


def scenario_command(*args):
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with (
        patch.object(sys, "argv", ["nodesmith", "scenario", *map(str, args)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as caught,
    ):
        main()
    return Printed(caught.value.code, out.buffer.getvalue().decode(), err.getvalue())
