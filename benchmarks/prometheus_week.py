"""Times `nodesmith scenario` on a week of a large cluster in a real Prometheus, and then the loading of its output.

PYTHONPATH=. python benchmarks/prometheus_week.py
PYTHONPATH=. python benchmarks/prometheus_week.py --workloads 100 --days 1
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from builders import on_demand_pool, workload

from nodesmith.api.core.duration import format_time
from nodesmith.files.yaml_documents import dump_documents
from tests.support.replay.prometheus import fill, serving

DAY = 86_400
START = int(datetime(2026, 3, 2, tzinfo=UTC).timestamp())
RARELY = 600  # values that never change are written this seldom, since promtool takes most of the time


def series(workloads, days):
    """Yields a name, the seconds of its life and between its samples, and its value or a function that gives it.

    One workload in five follows the load, each rolls out twice, and a node or a Job comes with every ten or twenty.
    """
    end = START + days * DAY
    for n in range(workloads):
        own = f'namespace="default",deployment="service-{n}"'

        def replicas(time, n=n):
            return 3 if n % 5 else round(12 + 8 * math.sin(2 * math.pi * time / DAY + n) + math.sin(time / 900))

        yield f"kube_deployment_spec_replicas{{{own}}}", START, end, 60, replicas if n % 5 == 0 else 3
        yield f"kube_deployment_created{{{own}}}", START, end, RARELY, START - DAY
        births = [START - DAY, *(START + (third * days * DAY + 97 * n) // 3 for third in (1, 2)), end]
        for revision in range(3):
            own, life = f'namespace="default",replicaset="service-{n}-{revision}"', births[revision : revision + 2]
            yield f"kube_replicaset_spec_replicas{{{own}}}", *life, RARELY, 3
            yield f"kube_replicaset_created{{{own}}}", *life, RARELY, life[0]
            yield f'kube_replicaset_owner{{{own},owner_kind="Deployment",owner_name="service-{n}"}}', *life, RARELY, 1
    labels = 'label_karpenter_sh_nodepool="default",label_karpenter_sh_capacity_type="on-demand"'
    labels += ',label_node_kubernetes_io_instance_type="m6i.2xlarge",label_topology_kubernetes_io_zone="us-east-1a"'
    for n in range(workloads // 10):
        for born in range(START - DAY + n * 61, end, DAY):
            own = f'node="node-{n}-{born}"'
            yield f"kube_node_info{{{own}}}", born, born + DAY, 60, 1
            yield f"kube_node_created{{{own}}}", born, born + DAY, RARELY, born
            yield f"kube_node_labels{{{own},{labels}}}", born, born + DAY, RARELY, 1
    for n in range(workloads // 20):
        for born in range(START + n * 7, end, 3600):
            own, life = f'namespace="default",job_name="report-{n}-{born}"', (born, born + 3600, RARELY)
            yield f"kube_job_status_start_time{{{own}}}", *life, born
            yield f"kube_job_status_completion_time{{{own}}}", born + 300, *life[1:], born + 300
            yield f'kube_job_owner{{{own},owner_kind="CronJob",owner_name="report-{n}"}}', *life, 1


def samples(workloads, days, day):
    since, until = START + day * DAY, START + (day + 1) * DAY
    for name, first, last, every, value in series(workloads, days):
        times = range(max(first, since) + 1, min(last, until), every)
        yield "".join([f"{name} {value(time) if callable(value) else value} {time}\n" for time in times])


def manifests(workloads):
    yield on_demand_pool({"karpenter.k8s.aws/instance-family": ["m6i"]})
    yield from (workload("Deployment", f"service-{n}", "100m", "256Mi", {}, replicas=3) for n in range(workloads))
    for n in range(workloads // 20):
        job = workload("Job", f"report-{n}", "500m", "1Gi", {"restartPolicy": "Never"})
        spec = {"schedule": "@hourly", "jobTemplate": {"spec": {"template": job["spec"]["template"]}}}
        yield job | {"apiVersion": "batch/v1", "kind": "CronJob", "spec": spec}


def timed(*args, stdout):
    began, process = time.monotonic(), subprocess.Popen([sys.executable, "-m", "nodesmith", *args], stdout=stdout)
    _, status, used = os.wait4(process.pid, 0)
    cpu, mib = used.ru_utime + used.ru_stime, used.ru_maxrss / 2 ** (20 if sys.platform == "darwin" else 10)
    print(f"{args[0]}: {time.monotonic() - began:.0f} s, {cpu:.1f} CPU seconds of its own, {mib:.0f} MiB at most")
    return status


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workloads", type=int, default=1000)
    parser.add_argument("--days", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "in.yaml").write_text(dump_documents(list(manifests(args.workloads))))
        for day in range(args.days):
            fill(folder, samples(args.workloads, args.days, day))
        when = "--last", f"{args.days}d", "--end", format_time(datetime.fromtimestamp(START + args.days * DAY, UTC))
        with serving(folder) as url, (week := folder / "week.yaml").open("w") as out:
            failed = timed("scenario", "--prometheus", url, *when, "-f", folder / "in.yaml", stdout=out)
        print(f"{week.stat().st_size / 1e6:.1f} MB")
        return bool(failed or timed("simulate", "-f", week, "--for", "1s", stdout=subprocess.DEVNULL))


if __name__ == "__main__":
    sys.exit(main())
