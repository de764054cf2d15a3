"""On a real control plane, `plan` says the same of a dump, a snapshot and the live cluster, and `run` then does it."""

import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.explain.subjects import find_subject
from nodesmith.analysis.plan.planner import make_plan
from nodesmith.api import keys
from nodesmith.inputs import load
from nodesmith.planning.policy import Policy
from tests.support import manifests as m
from tests.support.processes.sandbox import eventually, running_sandbox, write_manifests
from tests.support.sim.simulating import write_small_catalogue

KINDS = "nodepools,nodeclaims,kwoknodeclasses,nodes,csinodes,namespaces,all,pdb,pv,pvc,storageclasses,priorityclasses"


def pool(name, *types, budget="0", **options):
    requirements = m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND), m.among(keys.INSTANCE_TYPE, *types)
    free = {"eviction-price": "0"}
    return m.pool(name, *requirements, after="0s", budgets=[{"nodes": budget}], settings=free, **options)


def deployment(name, replicas, cpu, pool):
    return m.deployment(name, replicas, cpu, nodeSelector={keys.NODE_POOL: pool})


def running(sandbox):
    pods = sandbox.items("pods")
    return Counter(pod["metadata"]["labels"]["app"] if pod["status"]["phase"] == "Running" else None for pod in pods)


def fleet(sandbox):
    nodes = sandbox.items("nodes")
    return {
        n["metadata"]["name"]: tuple(map(n["metadata"]["labels"].get, (keys.NODE_POOL, keys.INSTANCE_TYPE)))
        for n in nodes
    }


@contextmanager
def controller_stopped(sandbox):
    table = subprocess.check_output(["ps", "-A", "-ww", "-o", "pid=,ppid=,args="], text=True)
    children = [row for row in map(str.split, table.splitlines()) if int(row[1]) == sandbox.process.pid]
    (pid,) = (int(row[0]) for row in children if "--provider" in row)
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def decisions(source):
    plan = make_plan(source.cluster, Policy())
    later = [replace(round_, due=None) for round_ in plan.later]  # each input is judged at its own time
    return plan, msgspec.json.decode(msgspec.json.encode(replace(plan, time=None, notices=[], later=later)))


@pytest.mark.usefixtures("kubernetes_programs")
def test_the_three_inputs_agree_and_run_does_what_they_say(tmp_path):
    catalogue = write_small_catalogue(tmp_path)
    start = [m.node_class(), pool("thin", "s4"), pool("edited", "s4"), pool("batch", *m.PRICES)]
    start += (
        deployment("filler", 3, "3", "thin"),
        deployment("web", 0, "800m", "thin"),
        deployment("api", 1, "1", "edited"),
    )
    edits = [pool("thin", "s4", budget="1"), pool("edited", "s2", budget="1"), deployment("jobs", 2, "6", "batch")]
    arguments = "-f", write_manifests(tmp_path / "start.yaml", *start), "--instance-types-file-path", catalogue
    with running_sandbox(tmp_path, *arguments) as sandbox:
        kubeconfig = Path(sandbox.await_output(r"Kubeconfig: (.*)\n")[1])
        eventually(lambda: running(sandbox) == {"filler": 3, "api": 1})
        sandbox.kubectl("scale", "deployment/web", "--replicas=3")  # one fits beside each filler
        eventually(lambda: running(sandbox) == {"filler": 3, "web": 3, "api": 1})
        eventually(lambda: all(keys.INITIALIZED in node["metadata"]["labels"] for node in sandbox.items("nodes")))
        with controller_stopped(sandbox):
            sandbox.kubectl("delete", "deployment/filler")
            sandbox.kubectl(
                "apply", "--server-side", "--force-conflicts", "-f", write_manifests(tmp_path / "edits.yaml", *edits)
            )
            eventually(lambda: running(sandbox) == {"web": 3, "api": 1, None: 2})
            (tmp_path / "dump.yaml").write_text(sandbox.kubectl("get", KINDS, "-A", "-o", "yaml"))
            argv = [sys.executable, "-m", "nodesmith", "snapshot", "--kubeconfig", kubeconfig]
            (tmp_path / "snapshot.json").write_bytes(subprocess.check_output(argv))
            plan, live = decisions(load(kubeconfig=kubeconfig, catalogue=catalogue))
            for name in ("dump.yaml", "snapshot.json"):
                assert decisions(load([tmp_path / name], catalogue=catalogue))[1] == live, name
            cluster = load(kubeconfig=kubeconfig, catalogue=catalogue).cluster
            (web,) = make_explanation(cluster, Policy(), find_subject(cluster, "deployment/web")).items
        assert (web.name, web.ready, len(web.nodes)) == ("deployment/default/web", 3, 3)
        assert [launch.instance_type for launch in plan.launches] == ["s16"]
        assert sorted(move.reason for move in plan.moves) == ["Drifted", "Underutilized"]
        assert plan.later
        settled = sorted((node.node_pool, node.instance_type) for node in plan.nodes if node.settled)
        eventually(lambda: sorted(fleet(sandbox).values()) == settled, seconds=240)
        assert running(sandbox) == {"web": 3, "api": 1, "jobs": 2}
        assert not {name for move in plan.moves for name in move.remove} & set(fleet(sandbox))
        assert decisions(load(kubeconfig=kubeconfig, catalogue=catalogue))[0].cost.before == plan.cost.settled
