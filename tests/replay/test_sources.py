"""The workloads may come from a dump or a snapshot. tests/inputs/test_live.py has the live cluster."""

from datetime import timedelta

from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.api import keys
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.inputs import load
from nodesmith.sim.outcome import DETACHED_MESSAGE
from nodesmith.sim.run import simulate
from tests.support import manifests as m
from tests.support.analysis import services as s
from tests.support.cluster import model
from tests.support.inputs import dumps
from tests.support.replay.past import WINDOW, scenario_command
from tests.support.sim.simulating import moments

SYSTEM_NODE = {
    "apiVersion": "v1",
    "kind": "Node",
    "metadata": {"name": "system", "uid": "1", "creationTimestamp": "2026-03-05T00:00:00Z"},
    "status": {"allocatable": {"cpu": "1", "memory": "4Gi", "pods": "10"}},
}


def test_a_dump_without_workloads_and_its_snapshot_replay_from_their_pods(prometheus, tmp_path):
    with (dump := tmp_path / "dump.json").open("w") as out:
        dumps.write_list([*dumps.cluster(1), SYSTEM_NODE], out)
    (snapshot := tmp_path / "snapshot.json").write_bytes(b"".join(snapshot_lines(load([dump]))))
    asked = "--prometheus", prometheus, *WINDOW, "--selector", "cluster=dumped", "-f"
    printed, of_snapshot = scenario_command(*asked, dump), scenario_command(*asked, snapshot)
    assert printed.spec == of_snapshot.spec
    assert printed.object("StatefulSet", "service-3") == of_snapshot.object("StatefulSet", "service-3")
    assert dumps.SECRET not in printed.out
    assert printed.warning("in neither bill").endswith(": system")
    [node] = printed.spec["recorded"]["nodes"]
    assert (node["instanceType"], printed.replicas("service-1")) == ("m5.2xlarge", {"0s": 1, "5m": 4})
    pod = printed.object("Deployment", "service-1")["spec"]["template"]
    assert [container["name"] for container in pod["spec"]["containers"]] == ["service-1", "proxy"]
    assert (len(pod["spec"]["topologySpreadConstraints"]), "pod-template-hash" in pod["metadata"]["labels"]) == (
        1,
        False,
    )
    [claim] = printed.object("StatefulSet", "service-3")["spec"]["volumeClaimTemplates"]
    assert claim["metadata"]["name"] == "data"

    (tmp_path / "replay.yaml").write_text(printed.out)
    outcome = simulate([tmp_path / "replay.yaml"], duration=timedelta(minutes=10))
    assert (outcome.waiting, outcome.violations, outcome.cost.before) == ([], [], node["price"])
    daemons = 2 * len(outcome.nodes)
    assert sum(found.pods for found in outcome.nodes) == daemons + 28 + 4  # two services have grown from 2 to 4


def test_a_dump_taken_in_a_move_replays_its_deployment_under_its_quota(ask, tmp_path):
    quota = m.custom("v1", "ResourceQuota", "team", hard={"pods": 9})
    quota["status"] = {"hard": {"pods": 9}, "used": {"pods": 9}}
    node = model.ready_node("a", "s4", pods=[s.replica("web", 1), s.detached("web", 2)])
    printed = ask("karpenter", manifests=list(model.flat([m.pool(), s.deployment("web"), node, quota])))
    assert keys.DETACHED not in printed.out
    drift = {
        "patch": {"target": "nodepool/default", "merge": {"spec": {"template": {"metadata": {"labels": {"a": "b"}}}}}}
    }
    printed.spec["steps"].append({"at": "3m"} | drift)
    (path := tmp_path / "replay.yaml").write_text(dump_documents(printed.documents))
    outcome = simulate([path], duration=timedelta(minutes=8))
    assert [moment.message for moment in moments(outcome, "evict")][-1:] == [DETACHED_MESSAGE]
    assert ([one.workload for one in outcome.harm.workloads], outcome.harm.seconds_down) == (
        ["deployment/default/web"],
        0,
    )
