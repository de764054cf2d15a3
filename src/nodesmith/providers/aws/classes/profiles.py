"""The instance profiles that are kept for classes with a role.

A profile never changes its role, since running nodes would change with it: a new role gets a new profile.
"""

import re
from contextlib import suppress
from datetime import datetime, timedelta

from nodesmith.api import go_hash, keys
from nodesmith.api.aws import ec2
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.api.meta import Json
from nodesmith.providers.aws.classes.discovered import UnusableClass
from nodesmith.providers.aws.client import AwsAlreadyExists, AwsClient, AwsDenied, AwsNotFound, tag_list, tags_of
from nodesmith.providers.host import Host

UNUSED_FOR = timedelta(hours=1)
SWEEP_EVERY = timedelta(minutes=30)


class InstanceProfiles:
    """Creates and deletes the cluster's IAM instance profiles."""

    def __init__(self, host: Host, aws: AwsClient) -> None:
        self._host, self._aws = host, aws
        self._cluster = host.flags.cluster_name
        # Karpenter sweeps its own path, and would not know that a canary's profiles are in use.
        self._path = f"/{'nodesmith' if host.flags.canary else 'karpenter'}/{aws.region}/{self._cluster}/"
        self._unused_since: dict[str, datetime] = {}

    async def ensure(self, node_class: ec2.Ec2NodeClass) -> str:
        """Creates the profile for new nodes if need be, and returns its name."""
        if node_class.spec.instance_profile:
            return node_class.spec.instance_profile
        role, current = node_class.spec.role.rpartition("/")[2], node_class.status.instance_profile
        if current and (profile := await self._get(current)) and self._is_ours(profile) and role in _roles(profile):
            return current
        # The name follows from the class and the role, so a second try finds what the first one left.
        name = self._name(f"{node_class.metadata.uid}/{role}")
        profile = await self._get(name)
        if profile is None:
            await self._create(name, node_class)
        if profile is None or role not in _roles(profile):
            try:
                await self._aws.call("iam", "add_role_to_instance_profile", InstanceProfileName=name, RoleName=role)
            except AwsNotFound as error:
                if name in str(error):  # IAM has yet to hear of the profile that it just made
                    raise
                message = f"spec.role {role} cannot be put into a profile: {error}"
                raise UnusableClass("RoleNotFound", message) from error
        return name

    async def remove_all(self, node_class: ec2.Ec2NodeClass) -> None:
        """Deletes the profiles of a class that has no claims left."""
        if self._host.flags.isolated_vpc:  # IAM is out of reach
            return
        try:
            profiles = await self._under(f"{self._path}{node_class.metadata.uid}/")
            # Older releases of Karpenter gave a profile this name and no path.
            old = None if self._host.flags.canary else await self._get(self._name(self._aws.region + node_class.name))
        except AwsDenied:
            if node_class.spec.role:
                raise
            return  # those who keep their own profiles need grant nothing in IAM
        in_use = self._in_use(apart_from=node_class.name)
        for profile in [*profiles, *([old] if old and self._is_ours(old) else [])]:
            if profile["InstanceProfileName"] not in in_use:
                await self._delete(profile)

    async def sweep(self, _: str) -> timedelta:
        """Deletes the cluster's profiles that no class or claim has named for an hour."""
        try:
            profiles = await self._under(self._path)
        except AwsDenied as error:
            self._host.log.info("unused instance profiles are not removed", error=str(error))
            return SWEEP_EVERY
        now, before, self._unused_since = self._host.clock.now(), self._unused_since, {}
        for profile in profiles:
            name = profile["InstanceProfileName"]
            if not self._host.store.current or name in self._in_use() or self._may_be_in_use(profile):
                continue
            self._unused_since[name] = before.get(name, now)
            if now - self._unused_since[name] >= UNUSED_FOR:
                await self._delete(profile)
        return SWEEP_EVERY

    def _in_use(self, apart_from: str = "") -> set[str]:
        store = self._host.store
        classes = [c for c in store.all(self._host.class_kind) if isinstance(c, ec2.Ec2NodeClass)]
        named = {c.status.instance_profile for c in classes if c.name != apart_from}
        return named | {claim.metadata.annotations.get(ec2.PROFILE_NAME, "") for claim in store.all(NODE_CLAIM)}

    def _may_be_in_use(self, profile: Json) -> bool:
        """Whether a claim of its class does not say which profile it has, as those of an old Karpenter do not."""
        store = self._host.store
        silent = {c.class_ref.name for c in store.all(NODE_CLAIM) if ec2.PROFILE_NAME not in c.metadata.annotations}
        uids = [c.metadata.uid for c in store.all(self._host.class_kind) if c.name in silent]
        return any(profile["Path"] == f"{self._path}{uid}/" for uid in uids)

    def _name(self, seed: str) -> str:
        return f"{re.sub(r'[^A-Za-z0-9_+=,.@-]', '-', self._cluster)[:100]}_{go_hash.text(seed)}"

    def _is_ours(self, profile: Json) -> bool:
        tags = tags_of(profile)
        return tags.get(ec2.OWNER_TAG_PREFIX + self._cluster) == "owned" and ec2.CLASS_KEY in tags

    async def _get(self, name: str) -> Json | None:
        try:
            reply = await self._aws.call("iam", "get_instance_profile", InstanceProfileName=name)
        except AwsNotFound:
            return None
        return dict(reply["InstanceProfile"])

    async def _under(self, path: str) -> list[Json]:
        return await self._aws.items("iam", "list_instance_profiles", "InstanceProfiles", PathPrefix=path)

    async def _create(self, name: str, node_class: ec2.Ec2NodeClass) -> None:
        # Karpenter's IAM policy demands all four, of a canary too.
        ownership = {
            ec2.OWNER_TAG_PREFIX + self._cluster: "owned",
            ec2.CLUSTER_TAG: self._cluster,
            ec2.CLASS_KEY: node_class.name,
            keys.REGION: self._aws.region,
        }
        path, tags = f"{self._path}{node_class.metadata.uid}/", tag_list((node_class.spec.tags or {}) | ownership)
        with suppress(AwsAlreadyExists):
            await self._aws.call("iam", "create_instance_profile", InstanceProfileName=name, Path=path, Tags=tags)
            self._host.log.info("created instance profile", name=name, nodeclass=node_class.name)

    async def _delete(self, profile: Json) -> None:
        named = {"InstanceProfileName": profile["InstanceProfileName"]}
        with suppress(AwsNotFound):
            for role in _roles(profile):
                await self._aws.call("iam", "remove_role_from_instance_profile", RoleName=role, **named)
            await self._aws.call("iam", "delete_instance_profile", **named)
            self._host.log.info("deleted instance profile", name=profile["InstanceProfileName"])


def _roles(profile: Json) -> list[str]:
    return [role["RoleName"] for role in profile["Roles"]]
