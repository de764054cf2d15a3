"""A class's status, hash, profiles and finalizer. The chart's tests put them to a real API server."""

import base64
from datetime import timedelta

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.aws import ec2
from nodesmith.api.aws.drift_hash import class_hash
from nodesmith.api.karpenter import NodeClaim
from nodesmith.providers.aws.classes.drift import class_drift
from nodesmith.providers.aws.classes.profiles import InstanceProfiles
from nodesmith.providers.aws.classes.resolution import SERVICE
from nodesmith.providers.aws.classes.template import TemplateVariant
from nodesmith.providers.aws.client import tag_list
from nodesmith.providers.port import ProviderError
from tests.support.aws.class_bench import CA_BUNDLE, Bench
from tests.support.aws.wire import Failure
from tests.support.manifests import among, pool

MACHINE = TemplateVariant("ami-1", 29, keys.ON_DEMAND, {})
VALIDATION = "ValidationSucceeded"


@pytest.fixture
async def bench(account):
    made = Bench(account)
    yield made
    await made.stop()


def stamp(value, version="v5"):
    return {ec2.CLASS_HASH: value, ec2.CLASS_HASH_VERSION: version}


def profiles(account):
    found = account.client("iam").list_instance_profiles()["InstanceProfiles"]
    return {p["InstanceProfileName"]: (p["Path"], [role["RoleName"] for role in p["Roles"]]) for p in found}


async def test_a_class_resolves_follows_the_account_and_otherwise_stays_quiet(bench, account):
    dns = "172.20.0.53"
    service = {"metadata": {"name": "kube-dns", "namespace": "kube-system"}, "spec": {"clusterIP": dns}}
    await bench.api.create(SERVICE, service)
    reservation, group = account.add_reservation("m5.large", "us-east-1a", 2), account.add_placement_group("rack")
    ref = {"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "default"}
    web = pool("web", among(keys.INSTANCE_TYPE, "r5.xlarge"), template={"nodeClassRef": ref})
    await bench.api.create(kinds.NODE_POOL, web)
    await bench.add_class(capacityReservationSelectorTerms=[{"id": reservation}], placementGroupSelector={"id": group})
    bench.start()
    ready = await bench.settled()
    status, discovered = ready.status, bench.classes.discovered(ready)
    assert {subnet.zone: subnet.id for subnet in status.subnets} == bench.eks.subnets
    assert status.security_groups == (ec2.SecurityGroup(bench.eks.security_group, "shop-nodes"),)
    assert (len(status.amis), status.capacity_reservations[0].id) == (5, reservation)
    assert (discovered.free_slots, discovered.placement_group.id) == ({reservation: 2}, group)
    path = f"/karpenter/us-east-1/shop/{ready.metadata.uid}/"
    assert profiles(account) == {status.instance_profile: (path, [bench.eks.role])}
    assert ready.metadata.finalizers == ("karpenter.k8s.aws/termination",)
    marks = stamp(class_hash(ready.spec, CA_BUNDLE)) | {ec2.PROFILE_NAME: status.instance_profile}
    assert bench.classes.claim_annotations(ready) == marks
    user_data = base64.b64decode(bench.classes.template_data(ready, NodeClaim(), MACHINE)["UserData"]).decode()
    assert all(fact in user_data for fact in (dns, "https://shop.invalid", "172.20.0.0/16"))
    assert [(run["InstanceType"], run["DryRun"]) for run in account.made("RunInstances")] == [("r5.xlarge", True)]

    await bench.stop()
    account.calls.clear()
    bench.start()
    await bench.until(lambda: account.made("RunInstances"))
    assert bench.stored() == ready
    assert not [action for action in account.writes() if action.startswith("iam:")]

    account.publish_images(created="2026-02-01")
    account.reservations[0]["State"] = "expired"
    await bench.later(1)
    await bench.until(lambda: not set(bench.stored().status.amis) & set(status.amis))
    await bench.until(lambda: not bench.stored().status.capacity_reservations)
    await bench.stop()
    with pytest.raises(ProviderError, match="not been checked"):
        bench.classes.template_data(await bench.edit(userData="new"), NodeClaim(), MACHINE)


async def test_bad_input_gives_a_false_condition_that_names_it(bench):
    soft = {"evictionSoft": {"pid.available": "1%"}, "evictionSoftGracePeriod": {"pid.available": "soon"}}
    cases = {
        "SubnetsNotFound": ("SubnetsReady", {"subnetSelectorTerms": [{"tags": {"a": "typo"}}]}, "typo"),
        "SecurityGroupsNotFound": ("SecurityGroupsReady", {"securityGroupSelectorTerms": [{"name": "typo"}]}, "typo"),
        "AMINotFound": ("AMIsReady", {"amiSelectorTerms": [{"id": "ami-0"}]}, "ami-0"),
        "UnsupportedAlias": ("AMIsReady", {"amiSelectorTerms": [{"alias": "al2@latest"}]}, "1.34"),
        "PlacementGroupNotFound": ("PlacementGroupReady", {"placementGroupSelector": {"name": "typo"}}, "typo"),
        "RoleNotFound": ("InstanceProfileReady", {"role": "typo", "instanceProfile": None}, "typo"),
        "UserDataSizeLimitExceeded": (VALIDATION, {"userData": "x" * 16385}, "16385 bytes"),
        "SpecInvalid": (VALIDATION, {"kubelet": soft}, "soon"),
    }
    image = [{"id": bench.account.add_image("mine")}]
    usual = {"role": None, "instanceProfile": "mine", "amiFamily": "Custom", "amiSelectorTerms": image}
    for reason, (_, spec, _) in cases.items():
        await bench.add_class(reason.lower(), **usual | spec)
    await bench.add_class(**usual)
    bench.start()
    for reason, (type_, _, naming) in cases.items():
        node_class = await bench.settled(type_, "False", reason, name=reason.lower())
        assert naming in node_class.status.condition(type_).message
        assert node_class.status.condition("Ready").status == "False"
        with pytest.raises(ProviderError, match="not ready"):
            bench.classes.template_data(node_class, NodeClaim(), MACHINE)
    assert (await bench.settled()).status.instance_profile == "mine"


async def test_a_missing_permission_is_named_and_a_failed_listing_changes_nothing(bench, account, monkeypatch):
    monkeypatch.setattr("nodesmith.providers.aws.classes.resolution.DENIAL_COUNTS_AFTER", timedelta())
    await bench.add_class()
    bench.start()
    before = (await bench.settled()).status
    for operation in ("DescribeSubnets", "DescribeSecurityGroups", "DescribeImages", "GetInstanceProfile"):
        account.fail(operation, "RequestLimitExceeded")
    account.calls.clear()
    await bench.later(5)
    await bench.until(lambda: len(account.made("GetInstanceProfile")) > 1)  # so a whole round has ended
    assert bench.stored().status == before
    account.heal()

    for action, type_, reason in (
        ("ec2:DescribeSubnets", "SubnetsReady", "Unauthorized"),
        ("eks:DescribeCluster", "AMIsReady", "KubernetesVersionUnknown"),
        ("ec2:CreateLaunchTemplate", VALIDATION, "CreateLaunchTemplateAuthCheckFailed"),
        ("ec2:CreateFleet", VALIDATION, "CreateFleetAuthCheckFailed"),
        ("ec2:RunInstances", VALIDATION, "RunInstancesAuthCheckFailed"),
    ):
        account.deny(action)
        await bench.later(30)
        status = (await bench.settled(type_, "False", reason)).status
        assert action in status.condition(type_).message
        assert status.subnets == before.subnets
        account.heal()
    await bench.later(1)
    await bench.settled()


async def test_a_profile_that_ec2_has_not_heard_of_is_waited_for_only_if_we_made_it(bench, account):
    complaint = "Value (shop_1) for parameter iamInstanceProfile.name is invalid. Invalid IAM Instance Profile name"
    account.limits.enforced = False  # two classes that try three subnets each would use up the allowance
    account.fail("RunInstances", "InvalidParameterValue", message=complaint)
    await bench.add_class()
    await bench.add_class("own", role=None, instanceProfile="typo")
    bench.start()
    await bench.until(
        lambda: (c := bench.stored()) and (v := c.status.condition(VALIDATION)) and complaint in v.message
    )
    assert bench.stored().status.condition("Ready").status == "Unknown"
    await bench.settled(VALIDATION, "False", "CheckFailed", name="own")
    account.heal()
    await bench.later(1)
    await bench.settled()


async def test_a_profile_that_iam_has_not_heard_of_is_no_missing_role(bench, account):
    def lag(params):
        raise Failure("NoSuchEntity", f"Instance Profile {params['InstanceProfileName']} cannot be found.", 404)

    account.add_role_to_instance_profile = lag
    await bench.add_class()
    bench.start(disable_dry_run=True)
    await bench.settled("InstanceProfileReady", "Unknown", "CheckFailed")
    del account.add_role_to_instance_profile
    await bench.later(1)
    await bench.settled()


async def test_a_new_role_gets_a_new_profile_and_the_old_one_outlives_its_nodes(bench, account):
    iam = account.client("iam")
    iam.create_role(RoleName="second", AssumeRolePolicyDocument="{}")
    iam.create_instance_profile(InstanceProfileName="others", Path="/karpenter/us-east-1/shop-2/uid/")
    account.lose_reply("CreateInstanceProfile")
    await bench.add_class()
    bench.start(disable_dry_run=True)
    old = (await bench.settled()).status.instance_profile
    await bench.add_claim("named", {ec2.PROFILE_NAME: old})
    await bench.add_claim("silent", {})
    await bench.edit(role="team/second")
    new = (await bench.settled()).status.instance_profile
    assert {name: roles for name, (_, roles) in profiles(account).items()} == {
        old: [bench.eks.role],
        new: ["second"],
        "others": [],
    }

    sweeper = InstanceProfiles(bench.host, bench.aws)
    for claim in ("named", "silent"):
        await sweeper.sweep("")
        await bench.later(60)
        await sweeper.sweep("")
        await bench.host.api.delete(kinds.NODE_CLAIM, claim)
    await sweeper.sweep("")
    assert old in profiles(account)
    await bench.later(60)
    await sweeper.sweep("")
    assert profiles(account).keys() == {new, "others"}

    await bench.add_claim("last", {})
    await bench.until(lambda: bench.host.store.get(kinds.NODE_CLAIM, "last"))
    await bench.api.delete(bench.class_kind, "default")
    await bench.until(lambda: bench.stored().deleting)
    assert (new in profiles(account), bench.cleaned) == (True, [])
    await bench.api.delete(kinds.NODE_CLAIM, "last")
    await bench.until(lambda: bench.stored() is None)
    assert (list(profiles(account)), bench.cleaned) == (["others"], ["default"])


async def test_a_takeover_keeps_karpenters_profile_and_restamps_an_older_hash(bench, account):
    iam, tags = account.client("iam"), {"kubernetes.io/cluster/shop": "owned", ec2.CLASS_KEY: "default"}
    iam.create_instance_profile(InstanceProfileName="shop_123", Tags=tag_list(tags))
    iam.add_role_to_instance_profile(InstanceProfileName="shop_123", RoleName=bench.eks.role)
    await bench.add_class(annotations=stamp("7", "v4"))
    await bench.api.patch(bench.class_kind, "default", {"status": {"instanceProfile": "shop_123"}}, status=True)
    drifted = {"type": "Drifted", "status": "True", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    await bench.add_claim("current", stamp("7", "v4"))
    await bench.add_claim("drifted", stamp("6", "v4"), [drifted])
    bench.start(disable_dry_run=True)
    ready = await bench.settled()
    current, drifted = (await bench.api.list(kinds.NODE_CLAIM)).items
    assert [ready.status.instance_profile] == list(profiles(account)) == ["shop_123"]
    assert current.metadata.annotations == stamp(class_hash(ready.spec, CA_BUNDLE))
    assert class_drift(current, ready, None, None, bench.classes.discovered(ready)) is None
    assert class_drift(drifted, ready, None, None, bench.classes.discovered(ready)).code == "NodeClassDrift"


async def test_a_hash_that_we_cannot_reproduce_rolls_nothing_until_an_edit(bench):
    await bench.add_class(annotations=stamp("7"))
    claim = await bench.add_claim("old", stamp("7"))
    bench.start(disable_dry_run=True)
    ready = await bench.settled()
    assert class_drift(claim, ready, None, None, bench.classes.discovered(ready)) is None
    assert bench.classes.claim_annotations(ready)[ec2.CLASS_HASH] == "7"
    await bench.edit(detailedMonitoring=True)
    edited = await bench.settled()
    assert class_drift(claim, edited, None, None, bench.classes.discovered(edited)).code == "NodeClassDrift"
    await bench.until(lambda: "to 7" in bench.events().get("HashDisputed", ""))


async def test_a_dry_run_only_reads(bench, account):
    created = await bench.add_class()
    bench.start(dry_run=True)
    discovered = await bench.until(lambda: bench.classes.discovered(created))
    assert discovered.free_addresses.keys() == set(bench.eks.subnets.values())
    assert (await bench.api.get(bench.class_kind, "default"), account.writes()) == (created, [])


async def test_a_canarys_profiles_are_out_of_karpenters_sweep(bench, account):
    bench.start(canary=True, disable_dry_run=True)
    await bench.add_class()
    ready = await bench.settled()
    assert profiles(account)[ready.status.instance_profile][0].startswith("/nodesmith/")
    assert ready.metadata.finalizers == ("nodesmith.dev/termination",)
