"""`plan`, `explain`, `lint` and snapshots know of pauses, halts, setbacks and the settings."""

from datetime import timedelta

import msgspec
import pytest

from nodesmith.analysis.explain.explainer import make_explanation
from nodesmith.analysis.explain.subjects import find_subject
from nodesmith.analysis.lint.linter import lint
from nodesmith.analysis.plan.planner import make_plan
from nodesmith.analysis.snapshot import snapshot_lines
from nodesmith.api import keys, kinds, pause
from nodesmith.api.annotations import FailedNode, RollRecord, UnreadyPod
from nodesmith.cli.options import policy_of
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.inputs import load
from nodesmith.planning.controller_status import INTERRUPTION, ControllerStatus, OfferingFailure, status_of
from nodesmith.planning.policy import Policy
from nodesmith.planning.rules.rolls import template_of
from nodesmith.report.explain import in_depth
from tests.support import manifests as m
from tests.support.cluster import model
from tests.support.cluster.model import NOW, ready_node, replicas
from tests.support.sim.simulating import write_small_catalogue

ANY_MARKET = m.among(keys.CAPACITY_TYPE, keys.SPOT, keys.ON_DEMAND)
PAUSED = {
    "apiVersion": "v1",
    "kind": "ConfigMap",
    **pause.with_entry("default", pause.Pause(1, "ada", NOW, note="secret")),
}
OTHER_MAP = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "app"}, "data": {"password": "secret"}}


def with_record(pool, key, record):
    annotations = pool["metadata"].get("annotations", {}) | {key: msgspec.json.encode(record).decode()}
    return model.with_metadata(pool, annotations=annotations)


def halted(pool):
    failures = (FailedNode("secret", "ami-secret", "secret was not Ready"),) * 3
    return with_record(pool, keys.ROLL, RollRecord(1, template_of(m.typed(kinds.NODE_POOL, pool)), 1, failures))


def wary(pool):
    setbacks = (
        OfferingFailure(OfferingKey(name, zone, keys.SPOT), INTERRUPTION, NOW - timedelta(hours=2), 5)
        for name in m.PRICES
        for zone in m.ZONES
    )
    return with_record(pool, keys.CONTROLLER_STATUS, ControllerStatus(1, Policy(spot_to_spot=True), tuple(setbacks)))


def node(name="big", type_="s16", cpu="1", **options):
    return ready_node(name, type_, pods=replicas(name, 1, cpu), **options)


@pytest.fixture
def source(tmp_path):
    def read(*manifests):
        (path := tmp_path / "in.yaml").write_text(dump_documents(list(model.flat([m.node_class(), manifests]))))
        return load([path], catalogue=write_small_catalogue(tmp_path))

    return read


HELD = {
    "Paused": [m.pool(), node(), PAUSED, OTHER_MAP],
    "RollHalted": [halted(m.pool()), node()],
    "OfferingShunned": [wary(m.pool("default", ANY_MARKET)), node(type_="s2")],
    "SavingTooSmall": [m.pool(settings={"least-saving": "5"}), node()],
}


@pytest.mark.parametrize("code", HELD)
@pytest.mark.parametrize("form", ["dump", "snapshot", "anonymous"])
def test_what_holds_a_node_is_explained_and_not_planned(source, tmp_path, code, form):
    found = source(HELD[code])
    if form != "dump":
        text = b"".join(snapshot_lines(found, anonymize=form == "anonymous"))
        assert b"password" not in text
        assert form == "snapshot" or not (b"secret" in text or b'"ada' in text)
        (path := tmp_path / "snapshot.json").write_bytes(text)
        found = load([path])
    assert make_plan(found.cluster, Policy()).moves == []
    assert code in {why.code for why in make_explanation(found.cluster, Policy()).items[0].reasons}


def test_a_roll_that_waits_for_its_newest_nodes_is_explained(source):
    pool = m.pool(after="Never", settings={"expiry-grace": "24h"}, template={"expireAfter": "30m"})
    record = RollRecord(1, template_of(m.typed(kinds.NODE_POOL, pool)), 1, (), (UnreadyPod("uid", NOW),) * 3)
    old = node()
    old[0]["spec"]["expireAfter"] = "30m"
    cluster = source(with_record(pool, keys.ROLL, record), old, node("young", "s2", "1800m", age=0)).cluster
    assert make_plan(cluster, Policy()).moves == []
    big = next(item for item in make_explanation(cluster, Policy()).items if item.name == "big")
    assert "RollUnproven" in {why.code for why in big.reasons}


def test_a_status_from_the_end_of_time_is_none():
    setback = OfferingFailure(OfferingKey("s2", "za", keys.SPOT), INTERRUPTION, NOW.replace(9999, 12, 31), 1)
    pool = with_record(m.pool(), keys.CONTROLLER_STATUS, ControllerStatus(1, setbacks=(setback,)))
    assert status_of(m.typed(kinds.NODE_POOL, pool)) == ControllerStatus(1)


def test_a_schedule_is_shown_with_its_time_zone(source):
    cluster = source(m.pool(settings={"time-zone": "Europe/Berlin"})).cluster
    found = make_explanation(cluster, Policy(), find_subject(cluster, "nodepool/default"))
    assert "SCHEDULE (Europe/Berlin)" in in_depth(found)


def test_a_new_template_would_restart_a_halted_roll(source):
    stopped = model.with_metadata(halted(m.pool()), uid="pool")
    plan = make_plan(source(stopped, node(), m.pool(labels={"image": "2"})).cluster, Policy())
    assert [move.reason for move in plan.moves] == ["Drifted"]


def test_the_controllers_settings_apply_unless_a_flag_says_otherwise(source):
    cluster = source(wary(m.pool())).cluster
    assert policy_of("Respect", "Strict", True, {}, cluster) == Policy(spot_to_spot=True)
    assert policy_of("Ignore", "Strict", True, {"SpotToSpotConsolidation": False}, cluster) == Policy(
        respect_preferences=False
    )


@pytest.mark.parametrize(("more", "rounds"), [([], [1, 2, 4]), ([PAUSED], [0])])
def test_expiry_with_a_grace_and_a_ramp_is_planned_in_rounds(source, more, rounds):
    settings = {"expiry-grace": "24h", "roll-ramp": "true"}
    pool = m.pool(after="Never", budgets=[{"nodes": "100%"}], settings=settings, template={"expireAfter": "30m"})
    old = [node(f"n{number}", "s4", "3") for number in range(7)]
    for claim, *_ in old:
        claim["spec"]["expireAfter"] = "30m"
    plan = make_plan(source(pool, old, node("young", "s4", "3", age=0), more).cluster, Policy())
    assert [sum(len(move.remove) for move in played.moves) for played in (plan, *plan.later)] == rounds


@pytest.mark.parametrize(("opts_in", "codes"), [("pdb", []), ("pod", []), ("nothing", ["PdbNeverAllows"])])
def test_lint_spares_the_pdb_of_an_operator(tmp_path, opts_in, codes):
    def marks(who):
        return {keys.MOVED_BY_OPERATOR: "true"} if who == opts_in else {}

    pdb = model.with_metadata(m.pdb("db", maxUnavailable=0), annotations=marks("pdb"))
    (path := tmp_path / "in.yaml").write_text(dump_documents([pdb, m.stateful_set("db", 1, annotations=marks("pod"))]))
    assert [finding.code for finding in lint([path], None)] == codes
