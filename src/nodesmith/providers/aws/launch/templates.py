"""Launch templates. Each is named after its content, made when a launch needs it, and deleted once idle."""

import asyncio
import hashlib
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime, timedelta

from nodesmith.api.meta import Json
from nodesmith.kube.clock import Clock
from nodesmith.providers.aws import client
from nodesmith.providers.aws.instances import OwnershipTags

IDLE_FOR = timedelta(minutes=3)  # longer than a call may take
_LIST_EVERY = timedelta(hours=1)


class LaunchTemplates:
    """Creates and deletes the cluster's EC2 launch templates."""

    def __init__(self, aws: client.AwsClient, clock: Clock, ownership: OwnershipTags) -> None:
        self._aws, self._clock, self.ownership = aws, clock, ownership
        self._prefix = ownership.class_key.partition("/")[0] + "/"
        self._used_at: dict[str, datetime] = {}  # all that may exist
        self._existing: set[str] = set()
        self._locks: dict[str, asyncio.Lock] = {}
        self._listed_at: datetime | None = None

    async def ensure(self, data: Json, tags: Mapping[str, str]) -> str:
        """Creates a template with this data if need be, and returns its name."""
        name = self._prefix + hashlib.sha256(json.dumps([data, tags], sort_keys=True).encode()).hexdigest()[:32]
        async with self._locks.setdefault(name, asyncio.Lock()):
            self._used_at[name] = self._clock.now()
            if name not in self._existing:
                request = {
                    "LaunchTemplateData": data,
                    "TagSpecifications": client.tag_specifications(tags, "launch-template"),
                }
                with suppress(client.AwsAlreadyExists):
                    await self._aws.call("ec2", "create_launch_template", LaunchTemplateName=name, **request)
                self._existing.add(name)
        return name

    def recheck(self, names: Iterable[str]) -> None:
        """Has the next `ensure` of each create it again, since one may be missing."""
        self._existing.difference_update(names)

    async def sweep(self) -> None:
        """Deletes idle templates. Those that an earlier controller left count as used when first listed."""
        now = self._clock.now()
        if self._listed_at is None or now - self._listed_at >= _LIST_EVERY:
            self._used_at = dict.fromkeys(await self._list(), now) | self._used_at
            self._listed_at = now
        idle = [name for name, used_at in self._used_at.items() if now - used_at >= IDLE_FOR]
        await self._delete(idle, now - IDLE_FOR)

    async def delete_for(self, class_name: str) -> None:
        own = [name for name, owner in (await self._list()).items() if owner == class_name]
        await self._delete(own, self._clock.now())

    async def _list(self) -> dict[str, str]:
        """The class of each of ours, by the template's name."""
        ownership = self.ownership
        found = await self._aws.items("ec2", "describe_launch_templates", "LaunchTemplates", Filters=ownership.filters)
        tagged = {template["LaunchTemplateName"]: client.tags_of(template) for template in found}
        ours = {name: tags for name, tags in tagged.items() if name.startswith(self._prefix) and ownership.owns(tags)}
        return {name: tags[ownership.class_key] for name, tags in ours.items()}

    async def _delete(self, names: Iterable[str], unused_since: datetime) -> None:
        failure = None
        for name in names:
            try:
                await self._delete_one(name, unused_since)
            except client.AwsError as error:
                failure = error
        if failure:
            raise failure

    async def _delete_one(self, name: str, unused_since: datetime) -> None:
        async with self._locks.setdefault(name, asyncio.Lock()):
            if self._used_at.get(name, unused_since) > unused_since:
                return
            self._existing.discard(name)
            with suppress(client.AwsNotFound):
                await self._aws.call("ec2", "delete_launch_template", LaunchTemplateName=name)
            self._used_at.pop(name, None)
            self._locks.pop(name, None)
