"""Resolves one generation of one EC2NodeClass: a check for each condition, each repeated at its own pace."""

import base64
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from http import HTTPStatus

from msgspec.structs import replace
from prometheus_client import Gauge

from nodesmith.api import keys
from nodesmith.api.aws import ec2
from nodesmith.api.aws.bottlerocket import dropped_settings
from nodesmith.api.aws.drift_hash import class_hash
from nodesmith.api.core.conditions import FALSE, TRUE, UNKNOWN
from nodesmith.api.karpenter import VALIDATION_SUCCEEDED, NodeClaim
from nodesmith.api.kinds import NODE_POOL, Kind
from nodesmith.api.meta import Json, Object, Record
from nodesmith.kube.port import ApiError, NotFound, Refused
from nodesmith.providers.aws.classes import selection
from nodesmith.providers.aws.classes.discovered import DiscoveredResources, UnusableClass
from nodesmith.providers.aws.classes.profiles import InstanceProfiles
from nodesmith.providers.aws.classes.template import TemplateEnvironment, TemplateVariant, template_data
from nodesmith.providers.aws.classes.user_data import ClusterDetails
from nodesmith.providers.aws.classes.validation import CheckPending, NodeClassDependencies, dry_run_launch
from nodesmith.providers.aws.client import AwsClient, AwsDenied, AwsError, AwsNotFound, AwsThrottled, AwsUnanswered
from nodesmith.providers.host import Host

MINUTE = timedelta(minutes=1)
FIRST_RETRY = timedelta(seconds=1)
DENIAL_COUNTS_AFTER = MINUTE  # EC2 now and then refuses good credentials, and expired ones get renewed
LONGEST_MESSAGE = 4000
USUAL_MAX_PODS = 110
# After these, the last answer may still be right. Of something just made, even NotFound proves nothing.
_TRANSIENT = (AwsThrottled, AwsUnanswered, AwsNotFound, ApiError, CheckPending)


@dataclass
class ConditionCheck:
    """The periodic check behind one condition of a class, with its last verdict."""

    run: Callable[[], Awaitable[None]]
    every: timedelta
    field: str = ""
    """The part of the status that it fills."""
    verdict: tuple[str, str, str] | None = None
    """The condition's status, reason and message."""
    due: datetime | None = None
    retry: timedelta = FIRST_RETRY
    denied_since: datetime | None = None  # when AWS first refused it, if it has not passed since
    passed_before: bool = False
    """It was True before the class's last edit."""

    @property
    def passes(self) -> bool:
        return self.verdict is not None and self.verdict[0] == TRUE


class ClassResolver:
    """Works out a class's status. It keeps what it has read, so a failed write costs no more calls to AWS."""

    def __init__(
        self,
        host: Host,
        aws: AwsClient,
        launcher: NodeClassDependencies,
        profiles: InstanceProfiles,
        node_class: ec2.Ec2NodeClass,
    ) -> None:
        self._host, self._aws, self._launcher, self._profiles = host, aws, launcher, profiles
        self.node_class = node_class
        """With the status that it should have, apart from the conditions."""
        self.discovered = DiscoveredResources()
        self._cluster: ClusterDetails | None = None
        self._validated: object = None
        flags = host.flags
        self.checks = {
            ec2.RESERVATIONS_READY: ConditionCheck(self._reservations, MINUTE, "capacity_reservations"),
            ec2.PLACEMENT_GROUP_READY: ConditionCheck(self._placement_group, 5 * MINUTE),
            ec2.SUBNETS_READY: ConditionCheck(self._subnets, flags.subnet_refresh_interval, "subnets"),
        }
        if not flags.dry_run:
            self.checks |= {
                ec2.SECURITY_GROUPS_READY: ConditionCheck(self._security_groups, MINUTE, "security_groups"),
                ec2.AMIS_READY: ConditionCheck(self._images, flags.ami_refresh_interval, "amis"),
                ec2.INSTANCE_PROFILE_READY: ConditionCheck(self._profile, 5 * MINUTE),
                VALIDATION_SUCCEEDED: ConditionCheck(self._validate, 30 * MINUTE),
            }
        for type_, check in self.checks.items():  # what an earlier controller found stands until we know better
            known = node_class.status.condition(type_)
            if known and known.observed_generation == node_class.metadata.generation:
                check.verdict = known.status, known.reason, known.message
            check.passed_before = node_class.status.is_true(type_)

    def is_of(self, node_class: ec2.Ec2NodeClass) -> bool:
        mine, theirs = self.node_class.metadata, node_class.metadata
        return (mine.uid, mine.generation) == (theirs.uid, theirs.generation)

    @property
    def begun(self) -> bool:
        """Whether each check that adds to `discovered` has been tried."""
        return self.checks[ec2.SUBNETS_READY].due is not None

    @property
    def environment(self) -> TemplateEnvironment | None:
        """What launch templates need from outside the class, or None until all of it has been read."""
        group = self.discovered.placement_group
        if self._cluster is None or (self.node_class.spec.placement_group_selector and group is None):
            return None
        return TemplateEnvironment(self._cluster, group, self._host.flags.reserved_capacity, self._aws.region)

    async def advance(self) -> timedelta:
        """Runs the checks that are due, and returns the time until the next."""
        clock = self._host.clock
        for type_, check in self.checks.items():
            outdated = type_ == VALIDATION_SUCCEEDED and self._validated != self._basis()
            if outdated or check.due is None or check.due <= clock.now():
                await self._attempt(type_, check)
        return min(check.due for check in self.checks.values() if check.due) - clock.now()

    async def _attempt(self, type_: str, check: ConditionCheck) -> None:
        try:
            await check.run()
        except UnusableClass as fault:
            if isinstance(fault.__cause__, AwsDenied):
                self._denied(check, fault.reason, fault)
            else:
                check.verdict = FALSE, fault.reason, str(fault)[:LONGEST_MESSAGE]
                if check.field:
                    self._found(**{check.field: ()})
        except AwsDenied as error:
            self._denied(check, "Unauthorized", error)
        except (AwsError, ApiError, CheckPending) as error:
            if not isinstance(error, CheckPending):
                self._host.log.error("failed checking nodeclass", nodeclass=self.node_class.name, error=str(error))
            if not check.passes:
                status = UNKNOWN if isinstance(error, _TRANSIENT) else FALSE
                check.verdict = status, "CheckFailed", str(error)[:LONGEST_MESSAGE]
        else:
            check.verdict, check.retry, check.denied_since = (TRUE, type_, ""), FIRST_RETRY, None
            check.due = self._host.clock.now() + check.every
            return
        check.due = self._host.clock.now() + min(check.retry, check.every)
        check.retry = min(2 * check.retry, MINUTE)

    def _denied(self, check: ConditionCheck, reason: str, error: Exception) -> None:
        """Records a denial. It must last to count, since a class that is not Ready loses its new claims."""
        now = self._host.clock.now()
        check.denied_since = check.denied_since or now
        if (check.passes or check.passed_before) and now < check.denied_since + DENIAL_COUNTS_AFTER:
            self._host.log.error("failed checking nodeclass", nodeclass=self.node_class.name, error=str(error))
            if not check.passes:
                check.verdict = UNKNOWN, reason, str(error)[:LONGEST_MESSAGE]
        else:
            check.verdict = FALSE, reason, str(error)[:LONGEST_MESSAGE]

    def _found(self, **fields: object) -> None:
        self.node_class = replace(self.node_class, status=replace(self.node_class.status, **fields))

    async def _subnets(self) -> None:
        found, public = await selection.subnets(self._aws, self.node_class.spec.subnet_selector_terms)
        self.discovered.public_subnets = public
        self.discovered.free_addresses = {subnet.id: free for subnet, free in found.items()}
        self._found(subnets=tuple(found))

    async def _security_groups(self) -> None:
        terms = self.node_class.spec.security_group_selector_terms
        self._found(security_groups=await selection.security_groups(self._aws, terms))

    async def _images(self) -> None:
        spec, now = self.node_class.spec, self._host.clock.now()
        if not spec.alias:
            self._found(amis=await selection.selected_images(self._aws, spec.ami_selector_terms, now))
            return
        if self._host.flags.eks_control_plane:
            version = (await _eks_cluster(self._host, self._aws, "KubernetesVersionUnknown"))["version"]
        else:
            version = await self._host.kubernetes_version()
        self._found(amis=await selection.aliased_images(self._aws, spec.alias, version, now))

    async def _reservations(self) -> None:
        if not self._host.flags.reserved_capacity:
            return
        discovered, now = self.discovered, self._host.clock.now()
        found = await selection.reservations(self._aws, self.node_class.spec.capacity_reservation_selector_terms, now)
        slots = {reservation.id: free for reservation, free in found.items()}
        if discovered.reservations_changed_at is None or slots.keys() != discovered.free_slots.keys():
            discovered.reservations_changed_at = self._host.clock.now()
        discovered.free_slots = slots
        self._found(capacity_reservations=tuple(found))

    async def _placement_group(self) -> None:
        if selector := self.node_class.spec.placement_group_selector:
            self.discovered.placement_group = await selection.placement_group(self._aws, selector)

    async def _profile(self) -> None:
        self._found(instance_profile=await self._profiles.ensure(self.node_class))

    def _lacking(self) -> dict[str, str]:
        """The status of each other condition that is not true."""
        statuses = {type_: check.verdict[0] for type_, check in self.checks.items() if check.verdict}
        return {type_: status for type_, status in statuses.items() if status != TRUE and type_ != VALIDATION_SUCCEEDED}

    def _basis(self) -> object:
        """What the last validation depends on. The subnets' order, which every launch changes, is left out."""
        status = self.node_class.status
        return set(status.subnets), status.security_groups, status.amis, status.instance_profile, self._lacking()

    async def _validate(self) -> None:
        host, node_class = self._host, self.node_class
        self._validated = self._basis()
        if lacking := self._lacking():
            waiting = f"it waits for {', '.join(lacking)}"
            if FALSE in lacking.values():
                raise UnusableClass("DependenciesNotReady", waiting)
            raise CheckPending(waiting)
        try:
            class_hash(node_class.spec, "")
        except ValueError as error:
            raise UnusableClass("SpecInvalid", f"spec.kubelet or spec.blockDeviceMappings: {error}") from error
        self._cluster = await cluster_details(host, self._aws, node_class.spec.family)
        if (environment := self.environment) is None:
            raise CheckPending("the placement group has not been read so far")
        self._check_user_data(environment)
        if not host.flags.disable_dry_run:
            refs = ((pool, pool.class_ref) for pool in host.store.all(NODE_POOL))
            pools = [pool for pool, ref in refs if host.class_kind.is_named_by(ref) and ref.name == node_class.name]
            await dry_run_launch(self._aws, self._launcher, node_class, pools, environment)

    def _check_user_data(self, environment: TemplateEnvironment) -> None:
        host, node_class, spec = self._host, self.node_class, self.node_class.spec
        variant = TemplateVariant("", USUAL_MAX_PODS, keys.ON_DEMAND, {})
        data = template_data(node_class, NodeClaim(), variant, environment)
        user_data_bytes(host).labels(node_class.name).set(len(base64.b64decode(data.get("UserData", ""))))
        if spec.family == ec2.BOTTLEROCKET and (names := dropped_settings(spec.user_data or "")):
            message = f"these settings in spec.userData are left out, as Karpenter leaves them out: {', '.join(names)}"
            host.events.warning(host.class_kind, node_class, "UnknownSettings", message)


def user_data_bytes(host: Host) -> Gauge:
    meaning = "Size of a class's user data, before a pool's labels and taints."
    return host.metrics.gauge("karpenter_ec2nodeclasses_userdata_bytes", meaning, ["nodeclass"])


class _ServiceSpec(Record, frozen=True, rename={"cluster_ip": "clusterIP"}):
    cluster_ip: str = ""


class _Service(Object, frozen=True):
    spec: _ServiceSpec = _ServiceSpec()


SERVICE = Kind("v1", "Service", "services", _Service, namespaced=True)


async def cluster_details(host: Host, aws: AwsClient, family: str) -> ClusterDetails:
    flags = host.flags
    endpoint, cidr = flags.cluster_endpoint, ""
    if family == ec2.AL2023:
        described = await _eks_cluster(host, aws, "ClusterCIDRResolutionFailed")
        network = described.get("kubernetesNetworkConfig", {})
        if not (cidr := network.get("serviceIpv4Cidr") or network.get("serviceIpv6Cidr")):
            raise UnusableClass("ClusterCIDRResolutionFailed", f"EKS gives no service CIDR for {flags.cluster_name}")
        endpoint = endpoint or described["endpoint"]
    elif family != ec2.CUSTOM and not endpoint:
        endpoint = (await _eks_cluster(host, aws, "ClusterEndpointUnknown"))["endpoint"]
    return ClusterDetails(flags.cluster_name, endpoint, flags.cluster_ca_bundle, cidr, await _dns_address(host))


async def _eks_cluster(host: Host, aws: AwsClient, failure: str) -> Json:
    try:
        return dict((await aws.call("eks", "describe_cluster", name=host.flags.cluster_name))["cluster"])
    except (AwsDenied, AwsNotFound) as error:
        raise UnusableClass(failure, f"cluster {host.flags.cluster_name}: {error}") from error


async def _dns_address(host: Host) -> str:
    """The address of kube-dns, if it has one. Otherwise each image works it out from the service CIDR."""
    try:
        address = (await host.api.get(SERVICE, "kube-system/kube-dns")).spec.cluster_ip
    except NotFound:
        return ""
    except Refused as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        raise UnusableClass("Unauthorized", str(error)) from error
    return "" if address == "None" else address
