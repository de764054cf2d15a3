"""The catalogue as read from an account."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.files.errors import InputError
from nodesmith.providers.aws import labels
from nodesmith.providers.aws.catalogue import region_reader
from nodesmith.providers.aws.catalogue.account import account_catalogue
from nodesmith.providers.aws.catalogue.bundled import bundled_hardware
from nodesmith.providers.aws.catalogue.region_reader import RegionReader, hardware_of
from nodesmith.providers.offline import CatalogueRequest
from nodesmith.providers.port import ProviderError
from tests.support.aws.ec2_classes import ec2_class
from tests.support.aws.region import TYPES, ZONES, described
from tests.support.aws.rig import aws_rig
from tests.support.manifests import typed

NOW = datetime.now(UTC)
RECONCILED = "controller_runtime_reconcile_total"


def test_the_bundled_tables_agree_with_ec2s_descriptions():
    bundled = {hardware.name: hardware for hardware in bundled_hardware()}
    for live in map(hardware_of, described({*TYPES, "g6f.xlarge", "d2.xlarge", "trn1.2xlarge"} & bundled.keys())):
        assert replace(bundled[live.name], placement_strategies=live.placement_strategies, ena=live.ena) == live


def test_an_accounts_catalogue(account):
    def offers(name):
        return {(o.zone[-1], o.capacity_type): o.price for o in types[name].offerings if o.available}

    eks, spot = account.eks_cluster("shop"), account.spot_prices
    account.prices["m5.large"], account.unsold = 0.1, {("m5.large", "us-east-1b")}
    del account.prices["c5.large"], account.spot_prices["c5.large", "us-east-1a"]
    reservation = account.add_reservation("r5.large", "us-east-1a")
    two_zones = ec2_class(
        subnetSelectorTerms=[{"id": eks.subnets[zone]} for zone in ("us-east-1a", "us-east-1b")],
        capacityReservationSelectorTerms=[{"id": reservation}],
    )
    lost = ec2_class("lost", subnetSelectorTerms=[{"tags": {"no": "such"}}])
    classes, notices = [typed(EC2_NODE_CLASS, manifest) for manifest in (two_zones, lost)], []
    request = CatalogueRequest(classes, (), (), (), (), (), notices.append, lambda _, complaint: complaint)
    read = account_catalogue(request)
    types = {type_.name: type_ for type_ in read.by_class["default"]}
    assert sorted(types) == sorted(TYPES)
    assert offers("m5.large") == {("a", "on-demand"): 0.1, ("a", "spot"): spot["m5.large", "us-east-1a"]}
    assert offers("c5.large") == {
        ("a", "on-demand"): 0.085,
        ("b", "on-demand"): 0.085,
        ("b", "spot"): spot["c5.large", "us-east-1b"],
    }
    assert offers("m5.metal")["a", "on-demand"] == 4.608
    assert 0 < offers("r5.large")["a", "reserved"] < 1e-6
    assert min(offering.price for offering in types["c5.large"].offerings) > 0
    assert types["i3.large"].offerings[0].labels[labels.ZONE_ID] == "use1-az6"
    assert ("for unresolved classes" in read.source, len(notices), account.writes()) == (True, 1, [])
    assert notices[0].startswith("EC2NodeClass lost could not be resolved")
    account.deny("ec2:DescribeInstanceTypes")
    with pytest.raises(InputError, match="ec2:DescribeInstanceTypes"):
        account_catalogue(request)


async def test_the_bundled_prices_serve_while_the_price_list_is_slow(account, monkeypatch):
    async def read_late(aws):
        await answered.wait()
        return {"m5.large": 0.1}

    async def meanwhile():
        early.append(reader.regional)
        answered.set()

    answered, early, reader = asyncio.Event(), [], RegionReader(account.aws())
    monkeypatch.setattr(region_reader, "read_on_demand", read_late)
    monkeypatch.setattr("nodesmith.providers.aws.catalogue.region_reader.PRICE_LIST_PATIENCE_SECONDS", 0)
    async with asyncio.timeout(60):
        assert await reader.refresh(NOW, meanwhile) == []
    assert [regional.on_demand["m5.large"] for regional in (*early, reader.regional)] == [pytest.approx(0.096), 0.1]
    assert early[0].spot == account.spot_prices


async def test_one_type_that_ec2_describes_in_part_spoils_no_other(account):
    whole, known = described(["m5.large", "c5.large"])
    partial = [known | {"NetworkInfo": {}}, {"InstanceType": "z9.large"}]
    account.describe_instance_types = lambda _: {"InstanceTypes": [whole, *partial]}
    reader = RegionReader(account.aws(), isolated=True)
    assert await reader.refresh(NOW) == []
    assert [hardware.name for hardware in reader.regional.hardware] == ["c5.large", "m5.large"]
    assert reader.unreadable == ["c5.large", "z9.large"]


@pytest.mark.parametrize(
    ("region", "table", "level", "expected"),
    [
        ("us-east-1", "us-east-1", 1, {"m5.large": 0.096, "c9g.large": 0.08694, "r8in.metal-96xl": 40.1664}),
        ("eu-west-1", "us-east-1", 1, {"m5.large": 0.096, "m9g.xlarge": 0.19568}),
        ("us-gov-west-1", "us-gov-west-1", 1.2, {"m5.large": 0.121, "hpc7a.96xlarge": 8.6674, "f1.2xlarge": 1.98}),
        ("us-gov-east-1", "us-gov-east-1", 1.2, {"m5.large": 0.121, "hpc6a.48xlarge": 3.467}),
        ("cn-north-1", "cn-north-1", 10, {"p3.2xlarge": 36.078}),
        ("cn-northwest-1", "cn-north-1", 10, {"p3.2xlarge": 36.078}),
    ],
)
async def test_without_the_price_list_a_region_has_its_own_bundled_prices(account, region, table, level, expected):
    aws, account.types = account.aws(), ("m5.large",)
    aws.region = region
    reader = RegionReader(aws, isolated=True)
    assert await reader.refresh(NOW) == []
    listed = reader.regional.on_demand
    assert {name: listed.get(name) for name in expected} == pytest.approx(expected)
    assert reader.regional.spot == account.spot_prices
    assert f"list prices in {table} on 20" in reader.source
    assert listed["m9gd.large"] == pytest.approx(0.1257 * level, rel=0.01)  # which only us-east-1's table has


async def test_a_type_that_the_price_list_omits_has_its_bundled_price_at_the_lists_level(account):
    account.types, account.prices = ("m5.large", "c5.large"), {"m5.large": 1.5 * 0.096}
    reader = RegionReader(account.aws())
    assert await reader.refresh(NOW) == []
    assert reader.regional.on_demand["c5.large"] == pytest.approx(1.5 * 0.085)


async def test_unread_prices_are_asked_for_again_soon_and_then_less_often(account):
    account.types = ("m5.large",)
    account.deny("ec2:DescribeSpotPriceHistory")
    async with aws_rig(account) as rig:
        read = rig.provider.periodic_tasks["providers.instancetype"]
        await rig.until(lambda: rig.metric(RECONCILED, controller="providers.instancetype", result="requeue_after"))
        assert [(await read()).total_seconds() for _ in range(2)] == [30, 60]
        assert {(o.capacity_type, o.guessed) for o in rig.types[0].offerings} == {("spot", True), ("on-demand", False)}
        account.heal()
        assert await read() == timedelta(hours=12)
        assert min(offering.price for offering in rig.types[0].offerings) == min(
            account.spot_prices["m5.large", zone] for zone in ZONES
        )
        assert not any(offering.guessed for offering in rig.types[0].offerings)


async def test_what_cannot_be_read_falls_back_or_stays(account):
    account.types, account.prices["m5.large"] = ("m5.large",), 0.1
    await RegionReader(account.aws(), isolated=True).refresh(NOW)
    assert not account.made("GetProducts")

    reader = RegionReader(account.aws())
    account.deny("pricing:GetProducts")
    account.fail("DescribeSpotPriceHistory", "InternalError", skip=1)
    assert len(await reader.refresh(NOW)) == 2
    assert (reader.regional.on_demand["m5.large"], reader.regional.spot) == (pytest.approx(0.096), None)
    assert "list prices" in reader.source

    account.heal()
    assert await reader.refresh(NOW) == []
    good = reader.regional
    assert good.on_demand["m5.large"] == 0.1

    account.prices, account.spot_prices = {}, {}
    assert len(await reader.refresh(NOW)) == 2
    account.types = ()
    with pytest.raises(ProviderError, match="no instance types"):
        await reader.refresh(NOW)
    assert reader.regional is good
