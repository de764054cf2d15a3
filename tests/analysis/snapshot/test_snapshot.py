import json
import re
from datetime import timedelta
from pathlib import Path

import msgspec
import pytest

from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.analysis.snapshot.anonymous import with_anonymous_records
from nodesmith.api import keys, kinds
from nodesmith.api.annotations import RollRecord, UnreadyPod
from nodesmith.api.unstructured import merged
from nodesmith.files.errors import InputError
from nodesmith.inputs import load, read
from nodesmith.inputs.catalogue import InputCatalogue
from nodesmith.inputs.model import build_model
from nodesmith.planning.placement.planned_for import digest, write_record
from nodesmith.planning.rules.rolls import roll_of, template_of
from nodesmith.providers.aws.catalogue.offline import ec2_types
from nodesmith.sim.run import simulate
from tests.analysis.test_controller_status import with_record
from tests.support import manifests as m
from tests.support.cluster.model import NOW, stamp
from tests.support.inputs import dumps
from tests.support.inputs.sources import as_written, loaded, only, plan_of, saved, small_dump, told, without
from tests.support.sim.simulating import write_small_catalogue

VERSION_1 = Path(__file__).with_name("version-1.json")
DUMP = [obj for obj in small_dump() if obj["metadata"]["name"] != "service-0"]  # that PDB would hold every node
[POOL], [CLASS] = (map(as_written, only(kind, DUMP)) for kind in ("NodePool", "EC2NodeClass"))
RELABELLED = merged(POOL, {"spec": {"template": {"metadata": {"labels": {"acme.example/tier": "acme-other"}}}}})
TAINT = {"key": "acme.example/dedicated", "value": "acme-batch", "effect": "NoSchedule"}
RANK = "acme.example/rank"
SCRATCH = [{"name": "acme-scratch", "ephemeral": {"volumeClaimTemplate": {"spec": {"storageClassName": "gp3"}}}}]
NEWCOMERS = [
    m.pool(
        "acme-batch",
        {"key": RANK, "operator": "Gt", "values": ["4"]},
        labels={"karpenter.sh/discovery": "acme"},
        settings={"node-fee": "0.01", "note": "acme"},
        template={"nodeClassRef": dumps.CLASS_REF, "taints": [TAINT]},
    ),
    m.deployment("acme-job", 3, "2", tolerations=[TAINT], nodeSelector={RANK: "7", keys.NODE_POOL: "acme-batch"}),
    m.deployment("acme-web", 4, "1", affinity=m.apart_from("acme-web"), volumes=SCRATCH),
    m.deployment("acme-shy", 2, topologySpreadConstraints=[m.spread("acme-shy", keys.ZONE, matchLabelKeys=["app"])]),
    m.pod("acme-lost", nodeSelector={RANK: "3"}, priorityClassName="acme-high"),
]
CASES = {"steady": DUMP, "drifted": (*DUMP, RELABELLED), "growing": (*small_dump(), *NEWCOMERS)}
PRIVATE = re.compile("acme|service-|team-|general|ip-10|i-[0-9a-f]{17}|vol-|checkout|aws-node|gp3|proxy")


def snapshot(source, folder, **options):
    (path := folder / "snapshot.json").write_bytes(b"".join(snapshot_lines(source, **options)))
    return path


def decisions(source):
    plan = plan_of(source)
    stuck = [entry["pod"] for entry in plan["unschedulable"]]
    moves = [[move[part] for part in ("reason", "remove", "launches", "waves")] for move in plan["moves"]]
    return json.dumps([plan["cost"], plan["launches"], moves, stuck])


@pytest.mark.parametrize("case", CASES)
def test_a_snapshot_gives_the_same_plan_also_under_other_names(tmp_path, case):
    few = InputCatalogue([type_ for type_ in ec2_types() if type_.name.startswith("m5.")], "a few")
    source = build_model(read([saved(tmp_path, *CASES[case])], None, None), None if case == "growing" else few)
    expected = decisions(source)
    assert re.search('"remove"|"pods"|Drifted', expected)
    assert decisions(load([snapshot(source, tmp_path)])) == expected

    path = snapshot(source, tmp_path, anonymize=True)
    assert not PRIVATE.findall(path.read_text())
    renamed = load([path])
    pairs = (zip(renamed.all(k), source.all(k), strict=True) for k in (kinds.POD, kinds.NODE, kinds.NODE_POOL))
    names = {new.key: old.key for pair in pairs for new, old in pair}
    restored = re.sub(r"namespace-\d+/pod-\d+|g\d+-(pool|server-\d+)", lambda name: names[name[0]], decisions(renamed))
    assert restored == expected


def test_a_snapshot_holds_none_of_the_free_text(tmp_path):
    text = snapshot(loaded(tmp_path, *DUMP, catalogue=write_small_catalogue(tmp_path)), tmp_path).read_text()
    assert not re.findall('"(env|command|image|userData|tags|role|parameters)"|last-applied|checksum', text)
    assert dumps.SECRET not in text


@pytest.mark.parametrize(("edit", "drifted"), [(CLASS, 0), (POOL, 0), (merged(CLASS, {"spec": {"userData": "x"}}), 3)])
def test_an_edit_to_a_snapshot_is_told_from_a_copy(tmp_path, edit, drifted):
    path = snapshot(loaded(tmp_path, *DUMP, catalogue=write_small_catalogue(tmp_path)), tmp_path)
    claims = load([path, saved(tmp_path, edit)]).all(kinds.NODE_CLAIM)
    assert sum(claim.status.is_true("Drifted") for claim in claims) == drifted


def test_a_claim_keeps_the_pods_that_it_was_bought_for(tmp_path):
    catalogue, waiting = write_small_catalogue(tmp_path), NEWCOMERS[2]
    pods = list(loaded(tmp_path, waiting, catalogue=catalogue).cluster.unbound)
    claim = merged(
        only("NodeClaim", DUMP)[0], {"metadata": {"annotations": {keys.PLANNED_FOR: write_record(pods[:1])}}}
    )
    renamed = load([snapshot(loaded(tmp_path, claim, waiting, catalogue=catalogue), tmp_path, anonymize=True)])
    record = json.loads(renamed.all(kinds.NODE_CLAIM)[0].metadata.annotations[keys.PLANNED_FOR])
    assert record["pods"] == {digest(state.cls.needs): 1 for state in renamed.cluster.unbound}


@pytest.mark.parametrize("anonymize", [False, True])
def test_what_prices_an_eviction_is_kept(tmp_path, anonymize):
    owner = {"apiVersion": "batch/v1", "kind": "CronJob", "name": "acme", "uid": "acme-uid", "controller": True}
    job = merged(m.job("acme-1"), {"metadata": {"uid": "1", "ownerReferences": [owner]}, "status": {"succeeded": 1}})
    ready = {"type": "Ready", "status": "False", "lastTransitionTime": stamp(-300)}
    ran = {"phase": "Succeeded", "startTime": stamp(-600), "conditions": [ready]}
    pods = m.pod("acme-pod", annotations={keys.DISRUPTION_COST: "-7"}), m.pod("acme-done") | {"status": ran}
    path = snapshot(loaded(tmp_path, m.pool(), job, *pods), tmp_path, anonymize=anonymize)
    cluster = load([path]).cluster
    (kept,), (state,), (done,) = cluster.jobs.values(), cluster.pods.all.values(), cluster.pods.succeeded.values()
    assert done.status.condition("Ready").last_transition_time - done.status.start_time == timedelta(minutes=5)
    assert (bool(kept.controller.uid), kept.status.succeeded) == (True, 1)
    assert state.pod.metadata.annotations[keys.DISRUPTION_COST] == "-7"
    assert ("acme" in path.read_text()) != anonymize


def test_a_rolls_record_keeps_its_count_and_loses_its_pods():
    pool = m.typed(kinds.NODE_POOL, m.pool())
    record = RollRecord(1, template_of(pool), 1, (), (UnreadyPod("acme-uid", NOW),) * 2)
    rolling = m.typed(kinds.NODE_POOL, with_record(m.pool(), keys.ROLL, record))
    assert [pod.uid for pod in roll_of(with_anonymous_records(pool, rolling, {})).unready] == ["", ""]


def test_what_was_assumed_is_still_said(tmp_path):
    source = loaded(tmp_path, *without("PersistentVolume", DUMP), catalogue=write_small_catalogue(tmp_path))
    assert told(load([snapshot(source, tmp_path, anonymize=True)]), "so it assumes: PersistentVolume")


def test_version_1_opens_whole():
    header, *objects = json.loads(VERSION_1.read_text())["items"]
    source = load([VERSION_1])
    (notice,) = source.warnings
    assert ("Deployments are not in" in notice, source.now.isoformat()) == (True, "2026-03-09T00:00:00+00:00")
    assert [type_.name for type_ in source.catalogue.types] == [type_["name"] for type_ in header["catalogue"]["types"]]
    held = [
        json.loads(msgspec.json.encode({"apiVersion": kind.api_version, "kind": kind.name} | msgspec.to_builtins(obj)))
        for kind in source.objects.tables
        for obj in source.all(kind)
    ]
    assert [obj for obj in objects if not any(within(obj, other) for other in held)] == []
    assert len(held) == len(objects)


def within(part, whole):
    """A later release may know more fields."""
    if isinstance(part, dict):
        return isinstance(whole, dict) and all(within(value, whole.get(key)) for key, value in part.items())
    return (
        len(part) == len(whole or ()) and all(map(within, part, whole or ()))
        if isinstance(part, list)
        else part == whole
    )


def test_a_snapshot_can_be_simulated():
    outcome = simulate([VERSION_1], duration=timedelta(minutes=1))
    assert (outcome.violations, outcome.cost.before) == ([], plan_of(load([VERSION_1]))["cost"]["before"])


def test_a_newer_version_is_refused(tmp_path):
    (path := tmp_path / "new.json").write_text(
        VERSION_1.read_text().replace('"version":1,"takenAt"', '"version":2,"at"')
    )
    with pytest.raises(
        InputError, match=r"new.json:2: Snapshot: version: it has format version 2 .* upgrade nodesmith"
    ):
        load([path])


@pytest.mark.parametrize("anonymize", [False, True])
def test_a_pdb_keeps_why_it_allows_nothing(tmp_path, anonymize):
    condition = {"type": "DisruptionAllowed", "status": "False", "reason": "SyncFailed", "message": "acme"}
    pdb = m.pdb("web", maxUnavailable=1) | {"status": {"conditions": [condition, {"type": "acme"}]}}
    path = snapshot(loaded(tmp_path, m.pool(), pdb), tmp_path, anonymize=anonymize)
    assert [(c.type, c.reason) for c in load([path]).all(kinds.PDB)[0].status.conditions] == [
        ("DisruptionAllowed", "SyncFailed")
    ]
