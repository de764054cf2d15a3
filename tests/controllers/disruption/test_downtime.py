"""Each move's seconds without a Ready replica, in the history and in the metrics."""

import json

import pytest

from nodesmith.analysis.history import history_of, read_logs
from nodesmith.api.kinds import DEPLOYMENT, NODE_CLAIM, STATEFUL_SET
from nodesmith.api.unstructured import merged
from nodesmith.cli.logs import json_logger
from nodesmith.sim.cluster.kubelets import HOLDS_LOCK, READY_TIME
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.world import virtual

SLOW = {READY_TIME: "40s"}
METRIC = "nodesmith_move_downtime_seconds"
FORCED, EXPIRING = {"terminationGracePeriod": "1h"}, {"expireAfter": "6m"}


def web(replicas=1, **annotations):
    return m.deployment("web", replicas, "500m", annotations=SLOW | annotations)


RECREATED = merged(web(), {"spec": {"strategy": {"type": "Recreate"}}})
DB = m.stateful_set("db", 1, "500m", annotations=SLOW)


async def running(*workloads, **pool):
    world = Layout(frozen_pool(**pool))
    (big,) = await world.add_nodes("s16")
    await world.place(big, *workloads)
    await world.run(minutes=1)
    return world


def reports(world):
    return [line for line in world.logs if line.get("record") == "downtime"]


def story(world, folder, subject):
    with json_logger("info", str(path := folder / "log"), "stderr") as logger:
        for line in (line for line in world.logs if "record" in line):
            logger.info(**{key: value for key, value in line.items() if key != "level"})
    lines = zip(path.read_text().splitlines(), (line["second"] for line in world.logs if "record" in line), strict=True)
    dated = (json.loads(text) | {"time": f"2026-01-06T12:{s // 60:02.0f}:{s % 60:06.3f}Z"} for text, s in lines)
    path.write_text("\n".join(map(json.dumps, list(dated))))
    return {why.code: why.message for why in history_of(read_logs([str(path)]), subject).items[0].reasons}


@pytest.mark.parametrize("cause", ["Underutilized", "Drifted", "Expired"])
@pytest.mark.parametrize(
    ("workloads", "down"),
    [([web()], []), ([web(2)], []), ([RECREATED, DB], ["deployment/default/web", "statefulset/default/db"])],
)
@virtual
async def test_a_drain_is_reported_once_with_what_an_observer_sees(cause, workloads, down):
    world = await running(*workloads, template={"Drifted": FORCED, "Expired": EXPIRING}.get(cause))
    if cause == "Drifted":
        world.drift()
    if cause != "Expired":
        await world.thaw()
    seen = 0
    while world.seconds < 660:
        await world.run(seconds=1)
        seen += sum(not any(p.ready and not p.deleting for p in world.pods(w["metadata"]["name"])) for w in workloads)
    (report,) = reports(world)
    assert (report["cause"], "move" in report) == (cause, cause != "Expired")
    assert sorted(one["workload"] for one in report.get("down", ())) == down
    assert 40 * len(down) <= report["seconds"] == pytest.approx(seen, abs=len(down))
    measured = [world.metric(f"{METRIC}_{part}", reason=cause.lower()) for part in ("count", "sum")]
    assert measured == [1, report["seconds"]]


@pytest.mark.parametrize(("workload", "kind"), [(RECREATED, DEPLOYMENT), (DB, STATEFUL_SET)])
@virtual
async def test_an_interval_ends_when_the_workload_wants_no_replica(workload, kind):
    world = await running(workload)
    await world.thaw()
    await world.until(lambda: world.evictions)
    await world.run(seconds=15)
    world.patch(kind, f"default/{workload['metadata']['name']}", {"spec": {"replicas": 0}})
    await world.run(minutes=3)
    ((interval,),) = (report["down"] for report in reports(world))
    assert (interval["ended"], interval["seconds"]) == ("gone", pytest.approx(15, abs=2))


@virtual
async def test_a_workload_that_stays_down_is_followed_for_an_hour():
    world = await running(DB, template=EXPIRING)
    world.patch(STATEFUL_SET, "default/db", {"spec": {"updateStrategy": {"type": "OnDelete"}}})
    world.patch(STATEFUL_SET, "default/db", {"spec": {"template": {"spec": {"nodeSelector": {"no": "node"}}}}})
    await world.run(minutes=70)
    assert [(one["ended"], one["seconds"]) for report in reports(world) for one in report["down"]] == [("limit", 3600)]


@virtual
async def test_a_claim_that_somebody_deletes_is_no_move():
    world = await running(DB)
    world.delete(NODE_CLAIM, world.claims[0].name)
    await world.run(minutes=5)
    assert (len(world.evictions), reports(world)) == (1, [])


@pytest.mark.parametrize(
    ("workload", "code", "said", "downtime"),
    [
        (web(), "Evicted", "; it was evicted 4", "left no workload without"),
        (web(**{HOLDS_LOCK: "true"}), "PutBack", "; it was put back 10m", "left no workload without"),
        (DB, "Evicted", "was evicted from", "in all: statefulset/default/db for 4"),
    ],
)
@virtual
async def test_the_history_tells_one_move_of_the_pod_and_its_downtime(tmp_path, workload, code, said, downtime):
    world = await running(workload)
    (pod,) = world.pods()
    await world.thaw()
    await world.until(lambda: reports(world))
    await world.run(seconds=10)
    told = story(world, tmp_path, f"pod/{pod.key}")
    assert told.keys() & {"Detached", "Evicted", "PutBack"} == {code}
    assert said in told[code]
    assert downtime in told["Downtime"]
