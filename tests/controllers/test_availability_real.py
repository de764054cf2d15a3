"""Moves on a real control plane, judged by its EndpointSlices. The controllers have the chart's RBAC and policy.

Each scenario takes seconds of waiting, so they all run side by side, and each test reports one of them.
"""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import FAILED_SUCCESSORS
from nodesmith.api.core.pods import TEMPLATE_HASH
from nodesmith.kube.client import path_of
from nodesmith.planning.rules.detached import detaching
from nodesmith.providers import bundled
from nodesmith.sandbox.running import run_with_stand_ins
from nodesmith.sandbox.status import read_status
from tests.support import manifests as m
from tests.support.processes.chart import apply_chart
from tests.support.processes.controller_process import acting_as
from tests.support.processes.tenants import Endpoints, Tenant

pytestmark = pytest.mark.control_plane(crds=[*bundled.manifests("kwok"), *bundled.manifests("kwok", canary=True)])

VALUES = {"provider": "kwok", "settings": {"batchIdleDuration": "200ms"}}
OPT_IN = {"successor-first": "true"}
CANARY_CLASS = m.CLASS_REF | {"group": kinds.CANARY_GROUP}
INSTALL_GUIDE = Path(__file__).parents[2] / "docs/guides/install.md"
NODE_TYPE = {
    "name": "s2",
    "architecture": "amd64",
    "operatingSystems": ["linux"],
    "resources": {"cpu": "2", "memory": "16Gi"},
    "offerings": [
        {"Price": 0.1, "Requirements": [m.among(keys.ZONE, zone), m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND)]}
        for zone in m.ZONES
    ],
}
# One who may hand back all but pods.
CLERK = """
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: clerk}
rules:
  - {apiGroups: ["*"], resources: ["*"], verbs: [get, list]}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [karpenter.sh, karpenter.kwok.sh], resources: ["*"], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: clerk}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: clerk}
subjects: [{kind: ServiceAccount, name: clerk, namespace: kube-system}]
"""
SCENARIOS = {}


def scenario(**variants):
    """Adds the function to SCENARIOS: once, or else once with each variant's arguments."""

    def add(function):
        for name, args in (variants or {"": ()}).items():
            SCENARIOS[f"{function.__name__}_{name}".strip("_")] = lambda t, args=args: function(t, *args)
        return function

    return add


def pdb(app="web", *, opted_in=False, **limit):
    made = m.pdb(app, **limit)
    made["metadata"]["annotations"] = {keys.SUCCESSOR_FIRST: "true"} if opted_in else {}
    return made


def named(kind, name, spec, api_version="v1"):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def zones_of(t):
    return sorted(t.store.get(kinds.NODE, pod.spec.node_name).metadata.labels[keys.ZONE] for pod in t.pods)


# Services stay up


@scenario()
async def a_roll_of_20_nodes_takes_none_of_40_single_replicas_down(t):
    apps = [f"app-{number}" for number in range(40)]
    await t.open(*map(m.service, apps), *map(t.deployment, apps))
    await t.drift(ready=40)
    await t.rolled()
    assert (len(t.old_nodes), len(t.ever_detached), len(t.pods), t.fewest_endpoints) == (20, 40, 40, 1)
    deployments = [one for one in (await t.api.list(kinds.DEPLOYMENT)).items if one.metadata.namespace == t.name]
    assert {deployment.metadata.generation for deployment in deployments} == {1}


@scenario()
async def two_replicas_go_one_after_another(t):
    await t.open(m.service("web"), t.deployment(replicas=2))
    await t.drift(ready=2)
    await t.rolled()
    assert (t.fewest_endpoints, t.ever_detached) == (1, set())


@scenario()
async def the_old_pod_stays_for_min_ready_seconds(t):
    await t.open(m.service("web"), t.deployment(spec={"minReadySeconds": 5}))
    await t.drift()
    await t.until(lambda: t.ever_detached)
    await t.until(lambda: not t.detached)
    [successor] = t.pods
    assert datetime.now(UTC) - successor.status.condition("Ready").last_transition_time >= timedelta(seconds=5)


@scenario()
async def every_pdb_holds_while_its_pods_move(t):
    cases = {  # the replicas, the fewest that may be ready, and the PDB
        "one-by-the-pool": (1, 1, {"minAvailable": 1}),
        "none-unavailable": (1, 1, {"maxUnavailable": 0, "opted_in": True}),
        "all-available": (1, 1, {"minAvailable": "100%", "opted_in": True}),
        "one-that-may-go": (1, 1, {"maxUnavailable": 1}),
        "three-that-stay": (3, 3, {"maxUnavailable": 0, "opted_in": True}),
        "three-less-one": (3, 2, {"maxUnavailable": 1}),
    }
    await t.open(settings=OPT_IN)
    for app, (replicas, _, budget) in cases.items():
        await t.create(m.service(app), t.deployment(app, replicas, "100m"), pdb(app, **budget))
    await t.drift(ready=10)
    await t.rolled()
    assert t.fewest_by_service == {app: floor for app, (_, floor, _) in cases.items()}
    assert t.events("CalculateExpectedPodCountFailed") == []  # as with a controller that cannot be scaled


@scenario(
    min_available_1=(pdb(minAvailable=1), {}),
    max_unavailable_0_whatever_the_pool_says=(pdb(maxUnavailable=0), OPT_IN),
    min_available_100_percent_whatever_the_pool_says=(pdb(minAvailable="100%"), OPT_IN),
)
async def stays_for_a_pdb(t, budget, settings):
    await t.open(m.service("web"), t.deployment(), budget, settings=settings)
    await t.drift()
    await t.stays()


@scenario(
    match_label_keys=({"matchLabelKeys": [TEMPLATE_HASH]},),
    node_taints_policy=({"nodeTaintsPolicy": "Honor"},),
)
async def a_zone_spread_that_overlooks_the_old_pod_stays_even(t, option):
    spread = [m.spread("web", keys.ZONE, **option, minDomains=3)]
    await t.open(
        m.service("web"), t.deployment(replicas=3, topologySpreadConstraints=spread), pdb(opted_in=True, minAvailable=3)
    )
    await t.drift(ready=3)
    await t.rolled()
    assert (zones_of(t), len(t.ever_detached), t.fewest_endpoints) == (list(m.ZONES), 3, 3)


@scenario(
    spread=({"topologySpreadConstraints": [m.spread("web", keys.ZONE, minDomains=3)]},),
    anti_affinity=({"affinity": m.apart_from("web", keys.ZONE)},),
)
async def a_zone_rule_that_counts_the_old_pod_is_not_opted_past(t, rule):
    await t.open(m.service("web"), t.deployment(replicas=3, **rule), pdb(opted_in=True, minAvailable=3))
    await t.drift(ready=3)
    await t.stays()
    assert zones_of(t) == list(m.ZONES)


# Where detaching is unsafe, the pod is evicted as before


async def are_evicted_plainly(t, **reasons):
    """Each app's pod, with an event that has these words."""
    await t.drift(ready=len(reasons))
    await t.until(lambda: not t.old_nodes & t.nodes and len(t.events("EvictedWithoutSuccessor")) == len(reasons))
    assert (t.ever_detached, t.fewest_by_service) == (set(), dict.fromkeys(reasons, 0))
    for app, why in reasons.items():
        assert why in t.events("EvictedWithoutSuccessor", app)[0]
    await t.until(lambda: sum(pod.ready for pod in t.pods) == len(reasons))


@scenario()
async def with_the_feature_off_a_single_replica_goes_down(t):
    await t.open(m.service("web"), t.deployment(), settings={"successor-first": "false"})
    await are_evicted_plainly(t, web="its nodepool has")


@scenario()
async def no_pod_is_detached_against_its_deployment_or_its_zone_rules(t):
    small = partial(t.deployment, cpu="100m")
    argo = small("argo", labels={"rollouts-pod-template-hash": "a"})
    await t.open(
        *map(m.service, ["recreate", "surge", "paused", "argo", "spread", "apart"]),
        small("recreate", spec={"strategy": {"type": "Recreate"}}),
        small("surge", spec={"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}),
        small("paused"),
        argo | {"kind": "ReplicaSet", "metadata": {"name": "argo-a"}},
        small("spread", topologySpreadConstraints=[m.spread("spread", keys.ZONE)]),
        small("apart", affinity=m.apart_from("apart", keys.ZONE)),
    )
    await t.until(lambda: len(t.pods) == 6)
    await t.edit("paused", paused=True)
    await are_evicted_plainly(
        t,
        recreate="Recreate",
        surge="maxSurge is 0",
        paused="is paused",
        argo="no pod of a Deployment",
        spread="its spread",
        apart="its anti-affinity",
    )


@scenario()
async def no_pod_is_detached_from_its_volume_or_from_what_selects_its_hash(t):
    apps = ["service", "budget", "policy"]
    await t.open(*(t.deployment(app, cpu="100m") for app in apps), *map(m.service, ["budget", "policy", "node", "pod"]))
    for app, mode in {"node": "ReadWriteOnce", "pod": "ReadWriteOncePod"}.items():
        spec = {"accessModes": [mode], "storageClassName": "disk", "resources": {"requests": {"storage": "1Gi"}}}
        volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": app}}]
        await t.create(named("PersistentVolumeClaim", app, spec), t.deployment(app, cpu="100m", volumes=volumes))
    await t.until(lambda: len(t.pods) == 5)
    labels = {pod.metadata.labels["app"]: pod.metadata.labels for pod in t.pods}
    await t.create(
        m.service("service", **labels["service"]),
        pdb("budget", selector={"matchLabels": labels["budget"]}, maxUnavailable=1),
        named("NetworkPolicy", "policy", {"podSelector": {"matchLabels": labels["policy"]}}, "networking.k8s.io/v1"),
    )
    selectors = {app: f"{t.name}/{app} selects" for app in apps}
    await are_evicted_plainly(t, node="PersistentVolumeClaim", pod="PersistentVolumeClaim", **selectors)


@scenario()
async def no_pod_is_detached_in_a_full_quota(t):
    await t.open(m.service("web"), t.deployment())
    await t.until(lambda: t.pods)
    await t.create(named("ResourceQuota", "full", {"hard": {"pods": "1"}}))
    await are_evicted_plainly(t, web="ResourceQuota")


@scenario()
async def no_pod_is_detached_in_a_rollout(t):
    await t.open(m.service("web"), t.deployment(), settings={"drain-timeout": "40s"})
    await t.until(lambda: any(pod.ready for pod in t.pods))
    await t.edit(template={"metadata": {"annotations": {keys.START_TIME: "Never"}}})
    await are_evicted_plainly(t, web="is rolling out")


# While a pod is detached


async def detached_pod(t, **options):
    """Returns a detached pod, and its successor, which does not start by itself."""
    await t.open(m.service("web"), t.deployment(start="Never"), **options)
    [old] = await t.until(lambda: t.pods)
    await t.start(old)
    await t.drift()
    [successor] = await t.until(lambda: [pod for pod in t.pods if pod.name != old.name and pod.spec.node_name])
    assert t.ever_detached == {old.name}
    return old, successor


async def serves_alone_again(t, old):
    await t.until(lambda: [(pod.name, bool(pod.controller)) for pod in t.pods] == [(old.name, True)] and not t.detached)
    assert t.fewest_endpoints == 1


@scenario(in_the_background=("Background",), in_the_foreground=("Foreground",))
async def a_detached_pod_goes_with_a_deployment_that_is_deleted(t, policy):
    await detached_pod(t)
    await t.api.request("DELETE", path_of(kinds.DEPLOYMENT, f"{t.name}/web"), {"propagationPolicy": policy})
    await t.until(lambda: not t.pods and not t.old_nodes & t.nodes)


@scenario()
async def a_detached_pod_returns_to_a_replica_set_that_is_orphaned(t):
    await detached_pod(t)
    await t.api.request("DELETE", path_of(kinds.DEPLOYMENT, f"{t.name}/web"), {"propagationPolicy": "Orphan"})
    await t.until(lambda: t.ever_put_back and len(t.pods) == 1)
    assert t.pods[0].controller.kind == "ReplicaSet"


@scenario()
async def a_detached_pod_is_in_the_sandboxs_status_until_a_scale_to_0(t):
    old, successor = await detached_pod(t)
    rows = [row.reason for row in read_status(t.store, []).waiting if row.name == f"pod/{successor.key}"]
    assert rows == [f"starting (the detached pod {old.name} serves meanwhile)"]
    await t.edit(replicas=0)
    await t.until(lambda: not t.pods and not t.old_nodes & t.nodes)


@scenario()
async def a_detached_pod_serves_until_a_new_image_does(t):
    old, _ = await detached_pod(t)
    template = t.deployment()["spec"]["template"]
    template["spec"]["containers"][0]["image"] = "new"
    await t.edit(template=template)
    await t.rolled()
    [pod] = t.pods
    assert pod.metadata.labels[TEMPLATE_HASH] != old.metadata.labels[TEMPLATE_HASH]
    assert t.fewest_endpoints == 1


@scenario()
async def a_detached_pod_whose_label_is_restored_by_hand_is_tidied(t):
    old, successor = await detached_pod(t)
    await t.api.patch(kinds.POD, old.key, {"metadata": {"labels": old.metadata.labels}})
    await t.until(lambda: t.ever_put_back and successor.name not in [pod.name for pod in t.pods])
    assert (t.events("FailedPutBack"), t.fewest_endpoints) == ([], 1)


@scenario()
async def a_detached_pod_is_put_back_if_its_successor_never_starts(t):
    old, successor = await detached_pod(t, settings={"drain-timeout": "30s"})
    await serves_alone_again(t, old)
    assert successor.key in (await t.until(lambda: t.events("SuccessorNotReady")))[0]
    assert f"deployment/{t.name}/web" in FAILED_SUCCESSORS.read(await t.api.get(kinds.NODE_POOL, t.name)).workloads


# Without the right


@scenario()
async def a_canary_without_the_right_evicts_plainly(t):
    await t.open(*map(m.service, "ab"), *(t.deployment(app, cpu="1500m") for app in "ab"), nodeClassRef=CANARY_CLASS)
    await t.drift(ready=2)
    await t.rolled()
    assert (t.ever_detached, t.fewest_endpoints) == (set(), 0)
    assert ["may not patch pods" in message for message in t.events("EvictedWithoutSuccessor")] == [True, True]


@contextmanager
def controller(plane, installed, name):
    types, log = plane.directory / "types.json", plane.directory / f"{name}.log"
    types.write_text(json.dumps([NODE_TYPE]))
    command = [*installed.command, "--disable-leader-election", f"--instance-types-file-path={types}"]
    with log.open("w") as output:
        process = subprocess.Popen(command, env=os.environ | installed.environment, stdout=output, stderr=output)
    try:
        yield SimpleNamespace(process=process, log=log)
    finally:
        process.kill()
        process.wait()


def run_as_user(plane, *command):
    path = os.pathsep.join([str(Path(plane.programs["kubectl"]).parent), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "KUBECONFIG": str(plane.kubeconfig), "HOME": str(plane.directory)}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False)


async def clean_up_after_an_uninstall(plane, by_command, by_hand):
    """The dead controller has left a detached pod to each."""
    [old], [pod] = by_command.detached, by_hand.detached
    handback = partial(asyncio.to_thread, run_as_user, plane, sys.executable, "-m", "nodesmith", "handback")
    assert f"pod/{old.key}: would put it back" in (await handback("--dry-run")).stdout
    refused = await handback(f"--kubeconfig={acting_as('clerk', plane, plane.directory)}")
    assert (refused.returncode, f"pod/{old.key} stays detached" in refused.stderr) == (1, True), refused.stderr
    assert by_command.detached
    done = await handback()
    assert (done.returncode, f"pod/{old.key}: put it back" in done.stdout) == (0, True), done.stderr
    await serves_alone_again(by_command, old)

    await serves_alone_again(by_hand, pod)
    [pod], node = by_hand.pods, pod.spec.node_name
    deployment = await by_hand.api.get(kinds.DEPLOYMENT, f"{by_hand.name}/web")
    metadata = detaching(pod, deployment, 1, datetime.now(UTC), timedelta(minutes=10))
    await by_hand.api.patch(kinds.POD, pod.key, {"metadata": metadata})
    await by_hand.until(lambda: len(by_hand.pods) == 2)
    taints = [{"key": keys.DISRUPTED, "effect": "NoSchedule"}, {"key": keys.FENCE, "effect": "PreferNoSchedule"}]
    marks = {"spec": {"taints": taints}, "metadata": {"labels": {keys.EXCLUDE_FROM_LOAD_BALANCERS: "karpenter"}}}
    await by_hand.api.patch(kinds.NODE, node, marks)
    commands = re.findall(r"```sh\n(.*?)```", INSTALL_GUIDE.read_text().partition("## Uninstall")[2], re.DOTALL)
    await asyncio.to_thread(run_as_user, plane, "sh", "-c", "".join(commands))
    await serves_alone_again(by_hand, pod)
    cleaned = await by_hand.api.get(kinds.NODE, node)
    assert (cleaned.spec.taints, keys.EXCLUDE_FROM_LOAD_BALANCERS in cleaned.metadata.labels) == ((), False)


@pytest.fixture(scope="module")
def outcomes(control_plane, request):
    """Runs the scenarios whose tests were selected, and then the clean-up. Gives the failure of each, or None."""
    plane, failures = control_plane, {}
    selected = [
        item.callspec.params["name"]
        for item in request.session.items
        if getattr(item, "function", None) is test_scenario
    ]
    disk = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "disk"}}
    disk |= {"provisioner": "disk.example.com", "volumeBindingMode": "WaitForFirstConsumer"}
    plane.apply(m.node_class(), m.node_class() | {"apiVersion": f"{kinds.CANARY_GROUP}/v1alpha1"}, disk)
    plane.kubectl("apply", "-f=-", stdin=CLERK)
    installed = apply_chart(plane, VALUES)
    # As on a cluster that is too old for the policy.
    unconfined = apply_chart(plane, VALUES | {"canary": True}, "trial", "canary", apis=())

    async def attempt(name, work):
        [failures[name]] = await asyncio.gather(work, return_exceptions=True)

    async def play(api, store, log):
        endpoints = Endpoints()
        watching = asyncio.create_task(endpoints.watch(api, log))
        tenants = [Tenant(f"t{number}", api, store, endpoints) for number in range(len(selected) + 2)]
        left, playing = tenants[:2], tenants[2:]
        tasks = [
            asyncio.create_task(attempt(name, SCENARIOS[name](t))) for name, t in zip(selected, playing, strict=True)
        ]
        await asyncio.gather(*map(detached_pod, left))
        while not all(task.done() or t.staying for task, t in zip(tasks, playing, strict=True)):
            await asyncio.sleep(0.2)
        for t in playing:
            t.others_done.set()
        await asyncio.gather(*tasks)
        main.process.kill()
        canary.process.kill()
        await attempt("clean-up", clean_up_after_an_uninstall(plane, *left))
        watching.cancel()

    with controller(plane, installed, "main") as main, controller(plane, unconfined, "canary") as canary:
        asyncio.run(run_with_stand_ins(plane, plane.directory / "stand-ins.log", play))
    return SimpleNamespace(failures=failures, log=main.log.read_text(), canary_log=canary.log.read_text())


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(outcomes, name):
    if failure := outcomes.failures[name]:
        raise failure


def test_a_hand_back_and_the_manuals_commands_each_clean_up_after_an_uninstall(outcomes):
    if failure := outcomes.failures["clean-up"]:
        raise failure


def test_the_chart_and_its_policy_refuse_the_controller_nothing(outcomes):
    assert [line for line in outcomes.log.splitlines() if re.search("forbidden|denied|not allowed", line, re.I)] == []


def test_a_missing_right_is_one_warning(outcomes):
    if "a_canary_without_the_right_evicts_plainly" not in outcomes.failures:
        pytest.skip("its scenario was not selected")
    lines = [json.loads(line) for line in outcomes.canary_log.splitlines() if re.search("forbidden|not allowed", line)]
    assert [(line["level"], line["message"].partition(",")[0]) for line in lines] == [
        ("WARN", "not allowed to patch pods")
    ]
