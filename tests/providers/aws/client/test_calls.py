import asyncio

import pytest

from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.files.errors import InputError
from nodesmith.providers.aws import client
from nodesmith.providers.aws.client import connect
from tests.support.aws.filters import tag_list
from tests.support.aws.region import TYPES


async def test_a_listing_is_whole_or_fails(account):
    account.page_size, aws = 10, account.aws()
    types = await aws.items("ec2", "describe_instance_types", "InstanceTypes")
    assert sorted(type_["InstanceType"] for type_ in types) == sorted(TYPES)
    account.fail("DescribeInstanceTypes", "InternalError", skip=1)
    with pytest.raises(client.AwsUnanswered):
        await aws.items("ec2", "describe_instance_types", "InstanceTypes")


async def test_failures_have_types_and_name_the_action(account):
    for code, sort in [
        ("UnauthorizedOperation", client.AwsDenied),
        ("InvalidAMIID.NotFound", client.AwsNotFound),
        ("InvalidLaunchTemplateName.AlreadyExistsException", client.AwsAlreadyExists),
        ("InvalidParameterValue", client.AwsError),
        ("RequestLimitExceeded", client.AwsThrottled),
    ]:
        account.fail("DescribeImages", code, times=1)
        with pytest.raises(client.AwsError, match=f"ec2:DescribeImages failed: {code}") as raised:
            await account.aws().call("ec2", "describe_images")
        assert type(raised.value) is sort
    account.lose_reply("DescribeImages")
    with pytest.raises(client.AwsUnanswered):
        await account.aws().call("ec2", "describe_images")


async def test_throttling_is_retried_and_the_call_is_counted_once(account, monkeypatch):
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    account.fail("DescribeImages", "RequestLimitExceeded", times=1)
    metrics = Metrics()
    await connect(read_only=True, metrics=metrics).call("ec2", "describe_images")
    assert len(account.made("DescribeImages")) == 2
    labels = {"service": "EC2", "action": "DescribeImages", "code": "200"}
    assert metrics.registry.get_sample_value("aws_sdk_go_request_total", labels) == 1


async def test_a_cancelled_call_is_not_retried(account, monkeypatch):
    monkeypatch.delenv("AWS_MAX_ATTEMPTS")
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0.3)
    account.fail("DescribeImages", "InternalError")
    call = asyncio.create_task(account.aws().call("ec2", "describe_images"))
    while not account.calls:
        await asyncio.sleep(0.005)
    call.cancel()
    await asyncio.sleep(0)
    sent = len(account.calls)
    await asyncio.sleep(0.8)
    assert len(account.calls) == sent


async def test_a_read_only_connection_sends_no_write(account):
    aws = account.aws(read_only=True)
    for service, operation in [("ec2", "terminate_instances"), ("ec2", "create_fleet"), ("sqs", "receive_message")]:
        with pytest.raises(client.AwsReadOnly):
            await aws.call(service, operation)
    assert not account.calls


def test_a_missing_region_or_profile_is_named(account, monkeypatch):
    monkeypatch.delenv("AWS_REGION")
    with pytest.raises(InputError, match="set AWS_REGION"):
        connect(read_only=True)
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(InputError, match="absent"):
        connect("us-east-1", read_only=True)


async def test_the_layer_refuses_what_the_stock_policy_does(account):
    aws, ours = account.aws(), {"kubernetes.io/cluster/demo": "owned", "karpenter.sh/nodepool": "default"}
    mine, theirs = account.add_instance(ours), account.add_instance({"karpenter.sh/nodepool": "default"})
    await aws.call("ec2", "create_tags", Resources=[mine], Tags=tag_list({"Name": "a"}))
    refused = [
        ("describe_vpcs", {}),
        ("terminate_instances", {"InstanceIds": [theirs]}),
        ("create_tags", {"Resources": [mine], "Tags": tag_list({"team": "a"})}),
        ("create_launch_template", {"LaunchTemplateName": "untagged", "LaunchTemplateData": {"ImageId": "ami-0"}}),
    ]
    for operation, params in refused:
        with pytest.raises(client.AwsDenied):
            await aws.call("ec2", operation, **params)
    assert len(account.violations) == len(refused)
    account.violations.clear()


async def test_the_layer_serves_each_protocol(account):
    eks, aws = account.eks_cluster(), account.aws()
    account.add_queue("q")("hello")
    account.client("iam").create_instance_profile(InstanceProfileName="a", Path="/karpenter/")
    account.client("iam").add_role_to_instance_profile(InstanceProfileName="a", RoleName=eks.role)
    account.client("iam").create_instance_profile(InstanceProfileName="b")
    profiles = await aws.items("iam", "list_instance_profiles", "InstanceProfiles", PathPrefix="/karpenter/")
    assert [profile["InstanceProfileName"] for profile in profiles] == ["a"]
    assert (await aws.call("eks", "describe_cluster", name="demo"))["cluster"]["version"] == "1.34"
    url = (await aws.call("sqs", "get_queue_url", QueueName="q"))["QueueUrl"]
    assert (await aws.call("sqs", "receive_message", QueueUrl=url))["Messages"][0]["Body"] == "hello"
    for service, operation, params in [
        ("ssm", "get_parameter", {"Name": "/aws/service/none"}),
        ("iam", "get_instance_profile", {"InstanceProfileName": "c"}),
        ("eks", "describe_cluster", {"name": "other"}),
        ("sqs", "get_queue_url", {"QueueName": "other"}),
    ]:
        with pytest.raises(client.AwsNotFound):
            await aws.call(service, operation, **params)
