"""An AWS account for tests: moto, behind a layer that adds what moto lacks, injects faults, and enforces IAM and
EC2's rate limits.

Import the fixture `account` into a conftest or test module. A test fails if the controller made any call that
Karpenter's standard policy refuses.
"""

import base64
import json
import threading
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from botocore import xform_name

from nodesmith.providers.aws.client import AwsClient
from tests.support.aws import policy, server
from tests.support.aws.filters import tag_list, tags_of
from tests.support.aws.fleets import Fleets
from tests.support.aws.limits import THROTTLED
from tests.support.aws.region import AMAZON, ZONES
from tests.support.aws.server import OWNER, REGION, Hangup, LoopbackSession, moto
from tests.support.aws.wire import Failure

_STATUSES = {THROTTLED: 503, "InternalError": 500, "Unavailable": 503, "UnauthorizedOperation": 403}


@dataclass
class _Fault:
    operation: str
    code: str | None
    times: float
    skip: int = 0
    message: str = ""


@dataclass(frozen=True)
class Eks:
    """Its subnets and security group have the tag karpenter.sh/discovery with the cluster's name."""

    name: str
    subnets: dict[str, str]
    """IDs by zone."""
    security_group: str
    role: str
    vpc: str


class Account(Fleets):
    def __init__(self):
        super().__init__()
        self.cluster_name = "demo"
        self.calls = []
        """The controller's, each with `action`, `operation` and `params`."""
        self.violations = []
        self.clusters = {}
        self._faults, self._denied, self._allowed, self._clients = [], set(), set(), {}
        self._one_at_a_time = threading.RLock()
        server.to_moto("POST", "/moto-api/reset", {}, b"")
        self.front = server.Front(self._answer)

    @property
    def environment(self):
        """For a controller that makes its own clients."""
        return {
            "AWS_ENDPOINT_URL": f"http://{server.LOOPBACK}:{self.front.port}",
            "AWS_REGION": REGION,
            "AWS_ACCESS_KEY_ID": server.CONTROLLER_KEY,
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # the SDK's pauses are real seconds
        }

    def aws(self, **options):
        """The controller's connection."""
        return AwsClient(LoopbackSession(self.front.port, server.CONTROLLER_KEY), **options)

    def client(self, service):
        """An administrator's boto3 client. Its calls are not recorded, checked or made to fail."""
        if service not in self._clients:
            session = LoopbackSession(self.front.port, server.ADMIN_KEY)
            self._clients[service] = session.client(service, config=server.NO_RETRIES)
        return self._clients[service]

    def made(self, operation):
        """The parameters of each of the controller's calls of it."""
        return [call.params for call in list(self.calls) if call.operation == operation]

    def writes(self):
        return [call.action for call in list(self.calls) if not call.operation.startswith(("Describe", "Get", "List"))]

    def fail(self, operation, code, times=float("inf"), skip=0, message=""):
        self._faults.append(_Fault(operation, code, times, skip, message))

    def lose_reply(self, operation, times=1):
        """The call takes effect, and then the connection closes."""
        self._faults.append(_Fault(operation, None, times))

    def deny(self, action):
        self._denied.add(action)

    def allow(self, action):
        """Beyond the standard policy."""
        self._allowed.add(action)

    def heal(self):
        self._faults.clear()
        self._denied.clear()

    def eks_cluster(self, name="demo", version="1.34"):
        """A network, a node role, the cluster, and the newest images of every alias."""
        ec2, self.cluster_name = moto("ec2"), name

        def tagged(resource):
            return [{"ResourceType": resource, "Tags": tag_list({"karpenter.sh/discovery": name})}]

        vpc = ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        subnets = {
            zone: ec2.create_subnet(
                VpcId=vpc, CidrBlock=f"10.0.{4 * i}.0/22", AvailabilityZone=zone, TagSpecifications=tagged("subnet")
            )["Subnet"]["SubnetId"]
            for i, zone in enumerate(ZONES)
        }
        group = ec2.create_security_group(
            GroupName=f"{name}-nodes", Description="nodes", VpcId=vpc, TagSpecifications=tagged("security-group")
        )
        role = f"KarpenterNodeRole-{name}"
        moto("iam").create_role(RoleName=role, AssumeRolePolicyDocument="{}")
        self.clusters[name] = {
            "name": name,
            "arn": f"arn:aws:eks:{REGION}:{OWNER}:cluster/{name}",
            "version": version,
            "endpoint": f"https://{name}.invalid",
            "certificateAuthority": {"data": base64.b64encode(b"the cluster's CA").decode()},
            "kubernetesNetworkConfig": {"serviceIpv4Cidr": "172.20.0.0/16", "ipFamily": "ipv4"},
        }
        self.publish_images(version)
        return Eks(name, subnets, group["GroupId"], role, vpc)

    def publish_images(self, version="1.34", created="2026-01-01"):
        """Points every alias's `latest` at new images."""
        eks, rocket = f"/aws/service/eks/optimized-ami/{version}", f"/aws/service/bottlerocket/aws-k8s-{version}"
        variants = ("x86_64/standard", "x86_64/nvidia", "x86_64/neuron", "arm64/standard", "arm64/nvidia")
        for path in (
            *(f"{eks}/amazon-linux-2023/{variant}/recommended" for variant in variants),
            *(f"{eks}/amazon-linux-2{variant}/recommended" for variant in ("", "-arm64", "-gpu")),
            *(f"{rocket}{variant}/{arch}/latest" for variant in ("", "-nvidia") for arch in ("x86_64", "arm64")),
            *(
                f"/aws/service/ami-windows-latest/Windows_Server-{year}-English-Core-EKS_Optimized-{version}"
                for year in (2019, 2022, 2025)
            ),
        ):
            name, arch = f"{path.removeprefix('/aws/service/')}-{created}", "arm64" if "arm64" in path else "x86_64"
            self.parameters[f"{path}/image_id"] = self.add_image(name, arch, owner=AMAZON, created=created)

    def add_queue(self, name="interruptions"):
        """Returns a function that sends a message, given as text or as JSON."""
        url = moto("sqs").create_queue(QueueName=name)["QueueUrl"]
        return lambda body: moto("sqs").send_message(
            QueueUrl=url, MessageBody=body if isinstance(body, str) else json.dumps(body)
        )

    def describe_cluster(self, params):
        if params["name"] not in self.clusters:
            raise Failure("ResourceNotFoundException", f"No cluster found for name: {params['name']}.", 404)
        return {"cluster": self.clusters[params["name"]]}

    def list_instance_profiles(self, params):
        profiles = moto("iam").list_instance_profiles()["InstanceProfiles"]
        under = [profile for profile in profiles if profile["Path"].startswith(params.get("PathPrefix", "/"))]
        # IAM's listings leave tags out. botocore has parsed the roles' policies, which were text.
        for profile in under:
            profile.pop("Tags", None)
            for role in profile["Roles"]:
                role.pop("AssumeRolePolicyDocument", None)
        return {"InstanceProfiles": under, "IsTruncated": False}

    def _answer(self, call, by_controller, forward):
        with nullcontext() if call.operation == "ReceiveMessage" else self._one_at_a_time:
            fault = self._admit(call) if by_controller else None
            if fault and fault.code:
                raise Failure(fault.code, fault.message, status=_STATUSES.get(fault.code, 400))
            handler = getattr(self, xform_name(call.operation), None)
            reply = (handler and handler(call.params)) or forward()
        if fault:
            raise Hangup
        return reply

    def _admit(self, call):
        """Returns the fault that is due, if any."""
        self.calls.append(call)
        if call.service == "ec2" and not self.limits.admit(call):
            raise Failure(THROTTLED, "Request limit exceeded.", _STATUSES[THROTTLED])
        why = call.action not in self._allowed and policy.denial(call, self.cluster_name, REGION, self._stored_tags)
        if why:
            self.violations.append(f"{call.action}: {why}")
        if why or call.action in self._denied:
            code = {"ec2": "UnauthorizedOperation", "iam": "AccessDenied"}.get(call.service, "AccessDeniedException")
            raise Failure(code, f"You are not authorized to perform: {call.action}", 403)
        for fault in self._faults:
            if fault.operation == call.operation and fault.times:
                if not fault.skip:
                    fault.times -= 1
                    return fault
                fault.skip -= 1
        return None

    def _stored_tags(self, call):
        params = call.params
        if call.service == "iam":
            profiles = moto("iam").list_instance_profiles()["InstanceProfiles"]
            return [tags_of(p) for p in profiles if p["InstanceProfileName"] == params["InstanceProfileName"]]
        if ids := params.get("InstanceIds") or params.get("Resources"):
            return [tags_of(instance) for instance in self.instances() if instance["InstanceId"] in ids]
        if call.operation == "CreateLaunchTemplate":
            return []
        specs = [params, params.get("LaunchTemplate", {})]
        specs += [config["LaunchTemplateSpecification"] for config in params.get("LaunchTemplateConfigs", ())]
        keys = ("LaunchTemplateName", "LaunchTemplateId")
        return [tags_of(t) for t in self.templates() if any(spec.get(k) == t[k] for spec in specs for k in keys)]


@pytest.fixture
def account(monkeypatch):
    """An empty account. The environment points at it too."""
    made = Account()
    for name, value in made.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("botocore.session.create_loader", lambda _: server.MODELS)
    yield made
    made.front.close()
    assert not made.front.crashes, made.front.crashes[0]
    assert not made.violations, "Karpenter's standard IAM policy would refuse these calls"
