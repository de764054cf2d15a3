"""`explain --history`, on the log that the controllers really write."""

import gzip
import json
import sys

import pytest

from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.cli.logs import json_logger
from nodesmith.cli.main import main
from nodesmith.sim.loop import run_virtual
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout
from tests.support.controllers.world import virtual

VERSION_1 = (
    '{"level":"INFO","time":"2026-01-06T12:03:00.000Z","logger":"controller","message":"history","historyVersion":1,'
    '"record":"eviction","cause":"Drifted","outcome":"evicted","move":"m1","saving":-0.5,"pod":"shop/web-0",'
    '"owner":"StatefulSet/web","node":"n1"}'
)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """A consolidation that is paused and then finishes, and a claim that someone deletes."""

    async def story():
        world = Layout()
        (big,) = await world.add_nodes("s16")
        await world.place(big, m.stateful_set("web", 1, "1"))
        await world.thaw()
        await world.until(lambda: world.marked)
        world.cluster.pause(by="ada")
        await world.run(minutes=1)
        world.cluster.resume()
        await world.run(minutes=10)
        world.delete(NODE_CLAIM, world.claims[0].name)
        await world.run(minutes=5)
        await world.kill()
        return world.logs

    path = tmp_path_factory.mktemp("history") / "controller.log"
    with json_logger("info", str(path), "stderr") as logger:
        for line in run_virtual(story()):
            logger.info(**{key: value for key, value in line.items() if key != "level"})
    return path


@pytest.fixture
def explain(monkeypatch, capsys):
    def call(*args):
        monkeypatch.setattr(sys, "argv", ["nodesmith", "explain", *map(str, args)])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, *capsys.readouterr()

    return call


def test_a_pods_story_is_told_after_it_has_gone(explain, log):
    status, out, err = explain("pod/default/web-0", "--history", log, "-o", "json")
    (item,) = json.loads(out)["items"]
    assert (status, err, item["kind"], item["name"]) == (0, "", "pod", "default/web-0")
    moved, deleted = (why["message"] for why in item["reasons"] if why["code"] == "Evicted")
    assert "of StatefulSet/web was evicted from node node-1, as Underutilized in move" in moved
    assert "by no decision that is in this log" in deleted
    assert {"Launched", "RolledBack", "NodeRemoved", "MoveFinished"} < {why["code"] for why in item["reasons"]}
    assert next(record for record in item["records"] if record["record"] == "eviction")["saving"] > 0


def test_a_nodes_story_names_who_paused_its_move(explain, log):
    assert "was rolled back (Paused): ada paused the cluster" in explain("node/node-1", "--history", log)[1]


def test_a_node_that_is_still_there_has_its_launch_told(explain, log):
    assert "was created for pods that waited" in explain("node/node-4", "--history", log)[1]


def test_an_eviction_is_not_blamed_on_a_later_node_of_the_same_name(explain, tmp_path):
    eviction = json.loads(VERSION_1) | {"cause": "Forceful Termination", "move": ""}
    removal = eviction | {"record": "removal", "pod": ""}
    lines = [removal | {"time": f"2026-01-0{day}T00:00:00Z", "why": f"of day {day}"} for day in (5, 6, 7)]
    (path := tmp_path / "log").write_text("\n".join(map(json.dumps, [*lines, eviction])))
    assert "which was going because of day 6" in explain("pod/shop/web-0", "--history", path)[1]


def test_of_a_large_move_only_the_launch_for_the_pod_is_told(explain, tmp_path):
    launch = json.loads(VERSION_1) | {"record": "launch", "pod": "", "node": ""}
    lines = [launch | {"claim": f"c{number}", "pods": [f"shop/web-{number}"]} for number in range(3)]
    (path := tmp_path / "log").write_text("\n".join([*map(json.dumps, lines), VERSION_1]))
    for subject in ("pod/shop/web-0", "node/n1"):
        (item,) = json.loads(explain(subject, "--history", path, "-o", "json")[1])["items"]
        assert [record["claim"] for record in item["records"] if record["record"] == "launch"] == ["c0"]


def test_it_takes_kubectls_way_to_name_a_pod(explain, log):
    assert explain("pod", "web-0", "-n", "default", "--history", log) == explain("pod/default/web-0", "--history", log)


@virtual
async def test_a_pod_that_went_down_with_its_instance_has_a_record():
    world = Layout(m.stateful_set("web", 1, "1"))
    await world.run(minutes=2)
    world.cloud.interrupt(world.claims[0].status.provider_id)
    await world.run(minutes=5)
    assert [line["pod"] for line in world.logs if line.get("record") == "eviction"] == ["default/web-0"]


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "powershell": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "prefixed": lambda text: "".join(
        f"[pod/nodesmith-1/controller] 2026-01-06T12:00:00Z {line}\n" for line in text.splitlines()
    ).encode(),
    "truncated under its writer": lambda text: bytes(3 * 2**20) + text.encode(),
    "twice": lambda text: (text + text).encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_log_saved_another_way_tells_the_same(explain, log, tmp_path, way):
    (path := tmp_path / "saved").write_bytes(SAVED[way](log.read_text()))
    assert explain("pod/default/web-0", "--history", path) == explain("pod/default/web-0", "--history", log)


def test_other_lines_are_skipped_and_counted(explain, tmp_path):
    hostile = VERSION_1.replace('"n1"', '"n1\\u001b[2J"')
    newer = VERSION_1.replace('"historyVersion":1', '"historyVersion":2')
    (path := tmp_path / "log").write_bytes(
        "\n".join(["I0106 starting", hostile, "", newer, '{"a": 1}', VERSION_1[:150]]).encode() + b"\n\xff\n"
    )
    status, out, err = explain("pod/shop/web-0", "--history", path)
    assert (status, out.count("\n"), "\x1b" in out) == (0, 1, False)
    assert out.startswith("2026-01-06T12:03:00Z pod shop/web-0 of StatefulSet/web was evicted from node n1")
    assert "skipped 5 lines" in err


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["pod/default/web-9"], "default/web-0"),
        (["nodepool/default"], "pod/NAMESPACE/NAME"),
        ([], "takes a pod or node"),
    ],
)
def test_a_question_that_the_log_cannot_answer(explain, log, args, words):
    status, out, err = explain(*args, "--history", log)
    assert (status, out, words in err) == (2, "", True)


def test_a_workloads_story_is_that_of_all_its_pods(explain, log):
    status, out, _ = explain("sts/web", "--history", log)
    summary, *story = out.splitlines(keepends=True)
    assert (status, "".join(story)) == (0, explain("pod/default/web-0", "--history", log)[1])
    assert summary.startswith("statefulset/default/web had 2 pods evicted in the records from ")
    assert ": 1 as Forceful Termination, 1 as Underutilized; moves and expiries left it with no Ready" in summary


@pytest.mark.parametrize(
    ("subject", "owners"),
    [
        ("deployment/web", ["ReplicaSet/web-5d8f7b9c64", "ReplicaSet/web-7c9b4f5d8"]),
        ("deployment/shop/web-api", ["ReplicaSet/web-api-5d8f7b9c64"]),
        ("replicaset/web-api", ["ReplicaSet/web-api"]),
        ("cronjob/web", ["Job/web-29461680"]),
    ],
)
def test_a_workload_is_found_by_the_names_of_its_pods_owners(explain, tmp_path, subject, owners):
    every = ["ReplicaSet/web-5d8f7b9c64", "ReplicaSet/web-7c9b4f5d8", "ReplicaSet/web-api-5d8f7b9c64"]
    every += "ReplicaSet/web-api", "Job/web-29461680", "Job/web-2", ""
    (path := tmp_path / "log").write_text("\n".join(VERSION_1.replace("StatefulSet/web", owner) for owner in every))
    (item,) = json.loads(explain(subject, "--history", path, "-o", "json")[1])["items"]
    assert (item["kind"], [record["owner"] for record in item["records"]]) == ("workload", owners)


def test_a_workloads_story_has_its_detached_pods_and_only_its_own_downtime(explain, tmp_path):
    base = json.loads(VERSION_1) | {"owner": "ReplicaSet/web-5d8f7"}
    down = [
        {"workload": f"deployment/shop/{app}", "pod": f"shop/{app}-1", "seconds": seconds, "ended": "ready"}
        for app, seconds in (("api", 90), ("web", 40))
    ]
    measured = {"record": "downtime", "outcome": "measured", "pod": "", "owner": "", "node": ""}
    lines = [
        *({"outcome": outcome} for outcome in ("detached", "put back")),
        measured | {"seconds": 90, "down": down[:1]},
        {"pod": "shop/web-1", "move": "m2"},
        measured | {"seconds": 130, "down": down, "move": "m2"},
    ]
    (path := tmp_path / "log").write_text("\n".join(json.dumps(base | line) for line in lines))
    summary, detaching, _, downtime = explain("deployment/web", "--history", path)[1].splitlines()
    assert "had 1 pod evicted" in summary
    assert summary.endswith(
        "1 detached to start a successor first; 1 put back; moves and expiries left it with no Ready replica for 40s"
    )
    assert "it was put back" in detaching
    assert downtime.endswith("for 40s in all: deployment/shop/web for 40s")
