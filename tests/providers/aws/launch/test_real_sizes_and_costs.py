"""The planner and the provider together, on EC2's catalogue and nodes of their real size."""

import asyncio
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.aws import ec2
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.api.core.quantity import format_resources
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.cluster.catalogue import OfferingKey
from nodesmith.files.yaml_documents import dump_documents
from nodesmith.planning.nodes.drift import drift, drift_criteria
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue.bundled import bundled_hardware, list_prices
from nodesmith.providers.aws.catalogue.offerings import (
    CatalogueInputs,
    RegionCatalogue,
    address_cost,
    disk_cost,
    types_for,
)
from nodesmith.providers.aws.catalogue.offline import class_types
from nodesmith.providers.aws.classes.discovered import PlacementGroup
from nodesmith.providers.aws.launch.fleet import choose
from nodesmith.providers.port import InsufficientCapacity
from nodesmith.sim.observer import USER
from tests.support import manifests as m
from tests.support.aws.ec2_classes import ec2_class
from tests.support.aws.rig import ON_DEMAND, aws_rig, of_types
from tests.support.cluster import model
from tests.support.planning.plans import bought, claims_for, codes, launched, plan_for
from tests.support.sim.simulating import run

ZONE = "us-east-1a"
CLASS_REF = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}


def catalogue(*names, prices=None, node_class=None, **inputs):
    hardware = [h for h in bundled_hardware() if h.name in names]
    regional = RegionCatalogue(hardware, dict.fromkeys(names, (ZONE,)), list_prices() if prices is None else prices)
    return types_for(
        m.typed(EC2_NODE_CLASS, node_class or ec2_class()), regional, CatalogueInputs({ZONE: ""}, **inputs)
    )


def larger_node(type_):
    """A full node with 4% more memory than the estimate, and that much in bytes."""
    claim, node, pod = model.ready_node(type_.name, type_.name, zone=ZONE, types=[type_], pods=[m.pod(type_.name, "1")])
    more = int(0.04 * type_.capacity["memory"])
    for part in ("capacity", "allocatable"):
        node["status"][part] |= format_resources({"memory": getattr(type_, part)["memory"] + more})
    node["spec"]["unschedulable"] = True
    return [claim, node, pod], type_.allocatable["memory"] + more


async def test_two_hundred_claims_that_are_packed_to_real_memory_launch_as_planned(account):
    account.limits.enforced = False
    async with aws_rig(account) as rig:
        types = [type_ for type_ in rig.types if type_.name in ("m5.large", "m5.xlarge", "c5.large")]
        nodes, sizes = zip(*map(larger_node, types), strict=True)
        pods = [
            model.replicas(f"web{size}", count, memory=str(size - 2**20))
            for size, count in zip(sorted(sizes), (70, 70, 60), strict=True)
        ]
        for pod in model.flat(pods):
            pod["spec"]["containers"][0]["ports"] = [{"containerPort": 80, "hostPort": 80}]
        plan = plan_for(m.pool("default", ON_DEMAND), nodes, pods, types=types)
        assert len(plan.launches) == 200
        estimates = {type_.name: type_.allocatable["memory"] for type_ in types}
        assert all(launch.requests["memory"] > estimates[launch.offering.instance_type] for launch in plan.launches)
        claims = []
        for body in claims_for(plan):
            body["metadata"] |= {"ownerReferences": [], "labels": {keys.NODE_POOL: "default"}}
            body["spec"] |= {"nodeClassRef": CLASS_REF}
            claims.append(rig.server.create(NODE_CLAIM, body, USER))
        instances = []
        for first in range(0, 200, 40):
            instances += await asyncio.gather(*map(rig.launch, claims[first : first + 40]))
    assert [OfferingKey.of(instance.labels) for instance in instances] == [launch.offering for launch in plan.launches]


def test_a_claim_that_nobody_planned_is_held_to_the_estimate():
    spec = {"requirements": [of_types("m5.large", "m5.xlarge")], "resources": {"requests": {"memory": "7200Mi"}}}
    options = choose(m.typed(NODE_CLAIM, {"spec": spec}), catalogue("m5.large", "m5.xlarge"), set(), {ZONE})
    assert {option.type.name for option in options} == {"m5.xlarge"}


def test_simulated_nodes_are_larger_than_the_estimate_and_later_ones_are_packed_to_that(tmp_path):
    (type_,) = catalogue("m5.2xlarge")
    pool = m.pool("default", ON_DEMAND, of_types(type_.name), after="Never", template={"nodeClassRef": CLASS_REF})
    in_the_gap = m.deployment("big", 3, memory=str(type_.allocatable["memory"] + 2**29))
    outcome = run(tmp_path, ec2_class(), pool, m.deployment("web", 1, "7900m"), in_the_gap, ec2=True, span="10m")
    assert (outcome.pending_pods, outcome.launches, outcome.violations) == ([], 4, [])
    more = [node.allocatable.memory - type_.allocatable["memory"] for node in outcome.nodes]
    assert more == pytest.approx([0.04 * type_.capacity["memory"]] * 4, abs=1024)


@pytest.mark.parametrize("key", sorted(labels.OPTIONAL))
@pytest.mark.parametrize("as_label", [False, True])
def test_a_pool_cannot_make_up_one_of_the_providers_labels(key, as_label):
    types = catalogue("m5.large")
    pool = m.pool(labels={key: "7"}) if as_label else m.pool("default", m.among(key, "7"))
    plan = plan_for(pool, model.replicas("web", 1, nodeSelector={key: "7"}), types=types)
    assert (plan.launches, codes(plan)) == ([], {"NoCompatibleInstanceTypes"})


def test_a_claim_for_a_reservation_that_has_ended_launches_nothing():
    meta, spec = {"labels": {ec2.RESERVATION_ID: "cr-1"}}, {"requirements": [m.among(ec2.RESERVATION_ID, "cr-1")]}
    with pytest.raises(InsufficientCapacity):
        choose(m.typed(NODE_CLAIM, {"metadata": meta, "spec": spec}), catalogue("m5.large"), set(), {ZONE})


@pytest.mark.parametrize(("selector", "launches"), [(None, 0), ([{"id": "cr-1"}], 1)])
def test_offline_a_reservation_is_absent_unless_the_class_selects_some_that_only_the_account_knows(selector, launches):
    types = class_types(m.typed(EC2_NODE_CLASS, ec2_class(capacityReservationSelectorTerms=selector)))
    pool = m.pool("default", m.among(ec2.RESERVATION_ID, "cr-1"))
    assert len(plan_for(pool, model.replicas("web", 1), types=types).launches) == launches


@pytest.mark.parametrize(("zone", "code"), [(ZONE, None), ("us-east-1b", "RequirementsDrifted")])
def test_the_ebs_zone_key_stands_for_the_zone_on_karpenters_claims(zone, code):
    claim = m.typed(NODE_CLAIM, {"metadata": {"labels": {keys.ZONE: zone}}, "spec": {}})
    standard = drift_criteria(m.typed(kinds.NODE_POOL, m.pool("default", m.among(keys.EBS_ZONE, ZONE))))
    why = drift(claim, standard, set(), None, model.NOW)
    assert (why and why.code) == code


def test_a_pod_that_selects_the_ebs_zone_key_waits_for_karpenters_claim():
    types, pods = catalogue("m5.large"), model.replicas("db", 1, nodeSelector={keys.EBS_ZONE: ZONE})
    (claim,) = claims_for(plan_for(pods, types=types))
    claim = launched(claim, types[0], replace(types[0].offerings[0], labels={}))
    assert plan_for(claim, pods, types=types).launches == []


def test_a_groups_shortage_stops_that_group_or_partition_alone():
    def spread_over(group, partitions=0):
        return catalogue("m5.large", placement_group=PlacementGroup(group, "partition", partitions))

    def plan(types, unavailable):
        return plan_for(m.pool("default", ON_DEMAND), model.replicas("web", 1), types=types, unavailable=unavailable)

    own, split = spread_over("pg-1"), spread_over("pg-3", 2)
    claim = m.typed(NODE_CLAIM, {"spec": {"requirements": [ON_DEMAND]}})
    refused = [choose(claim, types, set(), {ZONE})[0].shortage for types in (own, split)]
    assert codes(plan(own, refused)) == {"InsufficientCapacity"}
    for others in (catalogue("m5.large"), spread_over("pg-2"), split):
        assert bought(plan(others, refused)) == ["m5.large"]
        assert choose(claim, others, set(refused), {ZONE})[0].shortage not in refused
    with pytest.raises(InsufficientCapacity) as raised:
        choose(claim, own, set(refused), {ZONE})
    assert raised.value.refused == refused[:1]
    assert codes(plan(own, [OfferingKey("m5.large", ZONE, keys.ON_DEMAND)])) == {"InsufficientCapacity"}


async def test_a_pod_can_ask_for_a_dedicated_instance_in_any_pool(account):
    selector = {"nodeSelector": {labels.TENANCY: labels.DEDICATED}}
    async with aws_rig(account) as rig:
        rig.server.create(kinds.POD, m.pod("web", **selector), USER)
        await rig.until(lambda: rig.ctx.store.get(kinds.POD, "default/web"))
        (launch,) = plan_for(model.replicas("web", 1, **selector), types=rig.types).launches
        instance = await rig.launch(rig.claim(m.among(labels.TENANCY, labels.DEDICATED)))
    assert launch.shape.labels[labels.TENANCY] == instance.labels[labels.TENANCY] == labels.DEDICATED


def test_a_simulated_pod_can_ask_for_a_dedicated_instance_in_any_pool(tmp_path):
    pool = m.pool(template={"nodeClassRef": CLASS_REF})
    web = m.deployment("web", 1, nodeSelector={labels.TENANCY: labels.DEDICATED})
    assert run(tmp_path, ec2_class(), pool, web, ec2=True, span="3m").pending_pods == []


@pytest.mark.parametrize(("spec", "buyable"), [({"price": "0.2"}, True), ({"priceAdjustment": "-10%"}, False)])
def test_an_overlays_price_makes_an_unpriced_type_buyable(spec, buyable):
    types = catalogue("m5.large", prices={})
    plan = plan_for(m.overlay("priced", of_types("m5.large"), **spec), model.replicas("web", 1), types=types)
    assert bought(plan) == ["m5.large"] * buyable
    for claim in claims_for(plan):
        assert choose(m.typed(NODE_CLAIM, claim), types, set(), {ZONE})[0].type.name == "m5.large"


def disks(*mappings, alias="al2023", **spec):
    mapped = [{"deviceName": device, "ebs": ebs} for device, ebs in mappings] or None
    return ec2_class(blockDeviceMappings=mapped, **{"amiSelectorTerms": [{"alias": f"{alias}@latest"}]} | spec)


@pytest.mark.parametrize(
    ("node_class", "a_month"),
    [
        (disks(), 1.6),
        (disks(alias="bottlerocket"), 24 * 0.08),
        (disks(alias="windows2022"), 4),
        (disks(amiSelectorTerms=[{"id": "ami-1"}], amiFamily="Custom"), 1.6),
        (disks(("/dev/xvda", {"volumeSize": "100Gi", "volumeType": "gp2"})), 10),
        (disks(("/dev/xvda", {"volumeSize": "100G", "iops": 4000, "throughput": 225})), 94 * 0.08 + 5 + 4),
        (disks(("/dev/xvdb", {"volumeSize": "1Ti", "volumeType": "st1"})), 1.6 + 1024 * 0.045),
        (disks(("/dev/xvda", {"volumeSize": "80Gi", "volumeType": "io1", "iops": 1000})), 10 + 65),
        (disks(("/dev/xvda", {"volumeSize": "80Gi", "volumeType": "io2", "iops": 40_000})), 10 + 2080 + 364),
    ],
)
def test_what_a_classs_disks_cost(node_class, a_month):
    assert 730 * disk_cost(m.typed(EC2_NODE_CLASS, node_class).spec) == pytest.approx(a_month)


@pytest.mark.parametrize(
    ("stated", "subnet", "usd"), [(True, False, 0.005), (False, True, 0), (None, True, 0.005), (None, False, 0)]
)
def test_a_public_address_is_paid_for_if_the_class_or_else_its_subnet_gives_one(stated, subnet, usd):
    node_class = ec2_class(associatePublicIPAddress=stated) | {"status": {"subnets": [{"id": "s", "zone": ZONE}]}}
    (type_,) = catalogue("m5.large", node_class=node_class, public_subnets={"s"} if subnet else set())
    assert address_cost(m.typed(EC2_NODE_CLASS, node_class).spec, subnet) == usd
    assert type_.offerings[0].cost == pytest.approx(0.096 + 1.6 / 730 + usd, abs=1e-6)


def test_disks_are_as_much_dearer_in_a_region_as_its_instances():
    (type_,) = catalogue("m5.large", prices={"m5.large": 1.2 * 0.096})
    assert type_.offerings[0].extras.disks == pytest.approx(1.2 * 1.6 / 730, abs=1e-6)


@pytest.mark.parametrize(
    ("edit", "changes"), [({"subnetSelectorTerms": [{"id": "subnet-1"}]}, False), ({"userData": "echo"}, True)]
)
def test_only_an_edit_that_changes_the_nodes_is_a_new_revision(edit, changes):
    (before,), (after,) = catalogue("m5.large"), catalogue("m5.large", node_class=ec2_class(**edit))
    assert (before.revision != after.revision) == changes


def test_a_claim_lists_no_unpriced_offering_that_its_overlay_leaves_unpriced():
    overlay = m.overlay("spot", m.among(keys.CAPACITY_TYPE, keys.SPOT), price="0.05")
    types = catalogue("m5.large", prices={})
    (claim,) = claims_for(plan_for(overlay, model.replicas("web", 1), types=types))
    with pytest.raises(InsufficientCapacity):
        choose(m.typed(NODE_CLAIM, claim), types, {OfferingKey("m5.large", ZONE, keys.SPOT)}, {ZONE})


def test_a_snapshot_keeps_what_the_extras_are_priced_by(tmp_path):
    io2 = {"volumeSize": "100Gi", "volumeType": "io2", "iops": 3000}
    node_class = disks(("/dev/xvda", io2), associatePublicIPAddress=True)
    pool = m.pool(template={"nodeClassRef": CLASS_REF})
    (given := tmp_path / "in.yaml").write_text(dump_documents([node_class, pool, m.deployment("web", 1)]))

    def nodesmith(*arguments):
        return subprocess.run([sys.executable, "-m", "nodesmith", *arguments], check=True, capture_output=True).stdout

    (taken := tmp_path / "snapshot.json").write_bytes(nodesmith("snapshot", "-f", given))
    extras = json.loads(nodesmith("plan", "-f", taken, "-o", "json"))["launches"][0]["extras"]
    assert extras == pytest.approx({"disks": (12.5 + 195) / 730, "addresses": 0.005}, abs=1e-6)
