"""Drift from a class, and the hashes that it is judged by."""

from datetime import UTC, datetime, timedelta

import pytest

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.drift_hash import class_hash
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.providers.aws.classes.discovered import DiscoveredResources, PlacementGroup
from nodesmith.providers.aws.classes.drift import class_drift, hash_record
from nodesmith.providers.aws.instances import Ec2Instance
from tests.support.aws.ec2_classes import ec2_class
from tests.support.manifests import among, typed

NOW = datetime(2030, 1, 1, tzinfo=UTC)
RESERVATION = {"availabilityZone": "a", "instanceType": "t", "instanceMatchCriteria": "open", "ownerID": "1"}
STATUS = {
    "amis": [{"id": f"ami-{arch}", "requirements": [among(keys.ARCH, arch)]} for arch in ("arm64", "amd64")],
    "subnets": [{"id": "subnet-1", "zone": "a"}],
    "securityGroups": [{"id": "sg-1"}, {"id": "sg-2"}],
    "capacityReservations": [RESERVATION | {"id": "cr-1"}],
}
RESERVING = {"capacityReservationSelectorTerms": [{"id": "cr-1"}]}
GROUPED = {"placementGroupSelector": {"name": "rack"}}
RACK = PlacementGroup("pg-1", "cluster")


def stamp(value, version="v5"):
    return {ec2.CLASS_HASH: value, ec2.CLASS_HASH_VERSION: version}


def instance(subnet_id, security_group_ids, reservation_id, seen_at):
    groups, labels = frozenset(security_group_ids), {ec2.RESERVATION_ID: reservation_id}
    return Ec2Instance("i-1", "running", NOW, seen_at, "ami-1", subnet_id, groups, {}, labels)


def verdict(spec=None, status=None, *, own=None, recorded="", image="ami-amd64", arch="amd64", in_group="", **facts):
    metadata = {"name": "default", "annotations": stamp("1")}
    body = ec2_class(**spec or {}) | {"metadata": metadata, "status": STATUS | (status or {})}
    conditions = [{"type": "Drifted", "status": "True", "reason": recorded}] if recorded else []
    claim = {
        "metadata": {"annotations": stamp("1") if own is None else own, "labels": {ec2.PLACEMENT_GROUP_ID: in_group}},
        "status": {"imageID": image, "conditions": conditions},
    }
    discovered = DiscoveredResources(reservations_changed_at=NOW, placement_group=facts.pop("group", None))
    usual = {"subnet_id": "subnet-1", "security_group_ids": ["sg-2", "sg-1"], "reservation_id": "", "seen_at": NOW}
    labels = arch and {keys.ARCH: arch}
    return class_drift(
        typed(NODE_CLAIM, claim), typed(EC2_NODE_CLASS, body), labels, instance(**usual | facts), discovered
    )


@pytest.mark.parametrize(
    ("case", "code", "naming"),
    [
        ({"own": stamp("2"), "image": "ami-old"}, "NodeClassDrift", "edited"),
        ({"own": stamp("2", "v4"), "recorded": "NodeClassDrift"}, "NodeClassDrift", "edited"),
        ({"image": "ami-arm64", "subnet_id": "subnet-9"}, "AMIDrift", "ami-amd64"),
        ({"arch": "s390x"}, "AMIDrift", "no image"),
        ({"security_group_ids": ["sg-1"], "subnet_id": "subnet-9"}, "SecurityGroupDrift", "sg-2"),
        ({"security_group_ids": ["sg-1", "sg-2", "sg-3"]}, "SecurityGroupDrift", "sg-3"),
        ({"subnet_id": "subnet-9"}, "SubnetDrift", "subnet-9"),
        ({"spec": RESERVING, "reservation_id": "cr-9"}, "CapacityReservationDrift", "cr-9"),
        ({"status": {"capacityReservations": []}, "reservation_id": "cr-1"}, "CapacityReservationDrift", "cr-1"),
        ({"spec": GROUPED, "group": RACK, "in_group": "pg-9"}, "PlacementGroupDrift", "pg-1"),
        ({"in_group": "pg-9"}, "PlacementGroupDrift", "pg-9"),
    ],
)
def test_drifted(case, code, naming):
    reason = verdict(**case)
    assert (reason.code, reason.object) == (code, "ec2nodeclass/default")
    assert naming in reason.message


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"own": {}},
        {"own": stamp("2", "v4")},
        {"image": ""},
        {"arch": None, "image": "ami-old"},
        {"status": {"amis": [], "subnets": [], "securityGroups": []}},
        {"security_group_ids": [], "subnet_id": ""},
        {"spec": RESERVING, "reservation_id": "cr-1"},
        {"spec": RESERVING, "reservation_id": "cr-1", "status": {"capacityReservations": []}},
        {"spec": RESERVING, "reservation_id": "cr-9", "seen_at": NOW - timedelta(seconds=1)},
        {"spec": GROUPED, "group": RACK, "in_group": "pg-1"},
        {"spec": GROUPED, "in_group": "pg-1"},
    ],
)
def test_what_matches_or_is_not_known_is_no_drift(case):
    assert verdict(**case) is None


@pytest.mark.parametrize(
    "code", ["AMIDrift", "SecurityGroupDrift", "SubnetDrift", "CapacityReservationDrift", "PlacementGroupDrift"]
)
def test_a_recorded_drift_ends_only_when_it_is_seen_to(code):
    claim = typed(NODE_CLAIM, {"status": {"conditions": [{"type": "Drifted", "status": "True", "reason": code}]}})
    assert class_drift(claim, typed(EC2_NODE_CLASS, ec2_class(**GROUPED)), None, None, None).code == code
    assert verdict(recorded=code) is None


def record_for(annotations, *, worn="7", generation=2, observed=2, ca="ca", **spec):
    status = {"conditions": [{"type": "Ready", "status": "True", "observedGeneration": observed}]}
    body = ec2_class(**spec) | {"metadata": {"annotations": annotations, "generation": generation}, "status": status}
    node_class, claim = typed(EC2_NODE_CLASS, body), typed(NODE_CLAIM, {"metadata": {"annotations": stamp(worn)}})
    return hash_record(node_class, [claim], ca), class_hash(node_class.spec, ca)


def test_karpenters_hash_stays_in_force_for_as_long_as_its_spec_does():
    held, _ = record_for(stamp("7"))
    assert (held.stamp, held.holding) == ("7", True)
    assert record_for(held.annotations, generation=3, subnetSelectorTerms=[{"id": "subnet-1"}])[0] == held
    edited, ours = record_for(held.annotations, generation=3, userData="new")
    assert (edited.stamp, edited.holding) == (ours, False)
    assert record_for(edited.annotations, generation=4)[0] == held


@pytest.mark.parametrize(
    "case",
    [
        {"annotations": {}},
        {"annotations": stamp("7", "v4")},
        {"annotations": stamp("7"), "generation": 3},  # edited with no controller running
        {"annotations": stamp("7"), "worn": "8"},  # no node to spare
        {"annotations": {keys.CLASS_HASH_RECORD: "{"}},
    ],
)
def test_otherwise_our_hash_is_written(case):
    record, ours = record_for(**case)
    assert (record.stamp, record.holding) == (ours, False)


def test_a_new_ca_changes_a_hash_that_we_wrote():
    first, _ = record_for({})
    second, ours = record_for(first.annotations, worn=first.stamp, ca="new")
    assert second.stamp == ours != first.stamp
