"""The mock account in virtual time, for thousands of instances.

Calls still go through the provider's threads, boto3 with its retries, and HTTP on loopback. But a call's thread runs
only while the event loop waits for it, and its pauses are the loop's timers.
"""

import asyncio
import os
import threading
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

from botocore.httpsession import URLLib3Session

from nodesmith.providers.aws import client
from nodesmith.sim.loop import VirtualClock
from tests.support.aws import server
from tests.support.aws.account import Account
from tests.support.aws.filters import tag_list, tags_of

# Made up, as AWS publishes none.
SECONDS_FOR_A_FLEET, SECONDS_FOR_A_CALL = 2.0, 0.2
LISTED_AFTER, TERMINATED_AFTER = timedelta(seconds=10), timedelta(seconds=30)
_DONE = {"ResponseMetadata": {}}  # an empty answer would be passed on to moto


class SteppedThread(threading.Thread):
    """A thread that takes turns with the event loop."""

    def start(self):
        self.loop, self._go, self._halted = asyncio.get_running_loop(), threading.Semaphore(0), threading.Semaphore(0)
        super().start()
        self._step()

    def run(self):
        self._go.acquire()
        try:
            super().run()
        finally:
            self._halted.release()

    def sleep(self, seconds):
        self.loop.call_soon_threadsafe(self.loop.call_later, seconds, self._step)
        self._halted.release()
        self._go.acquire()

    def _step(self):
        self._go.release()
        self._halted.acquire()


def _sleep(seconds):
    if isinstance(thread := threading.current_thread(), SteppedThread):
        thread.sleep(seconds)


class VirtualAccount(Account):
    """It keeps its instances itself, as moto would take minutes to list them. They are listed late, and end slowly."""

    def __init__(self):
        super().__init__()
        self.page_size, self.limits.seconds = 1000, asyncio.get_running_loop().time
        self.clock = VirtualClock()
        self.ever = {}
        """Every instance that there has been, by its ID."""
        self._ending = {}
        self.templates = cache(self.templates)

    def now(self):
        return self.clock.start + timedelta(seconds=self.limits.seconds())

    def create_launch_template(self, params):
        self.templates.cache_clear()
        return super().create_launch_template(params)

    def delete_launch_template(self, params):
        self.templates.cache_clear()

    def create_tags(self, params):
        super().create_tags(params)
        for id_ in params["Resources"]:
            self.ever[id_]["Tags"] = tag_list(tags_of(self.ever[id_]) | tags_of(params))
        return _DONE

    def terminate_instances(self, params):
        super().terminate_instances(params)
        for id_ in params["InstanceIds"]:
            self.ever[id_]["State"] = {"Name": "shutting-down"}
            self._ending.setdefault(id_, self.now() + TERMINATED_AFTER)
        return _DONE

    def _all(self):
        now = self.now()
        for id_ in [id_ for id_, end in self._ending.items() if end <= now]:
            self.ever[id_]["State"] = {"Name": "terminated"}
            del self._ending[id_]
        return list(self.ever.values())

    def _seen(self):
        latest = self.now() - LISTED_AFTER
        return [instance for instance in self._all() if instance["LaunchTime"] <= latest]

    def _run(self, wanted, tags, extras):
        id_, groups = f"i-{len(self.ever) + 1:017x}", [{"GroupId": one} for one in wanted.pop("SecurityGroupIds", ())]
        usual = {"InstanceId": id_, "State": {"Name": "running"}, "LaunchTime": self.now(), "SecurityGroups": groups}
        self.ever[id_] = usual | {"Tags": tag_list(tags)} | wanted | extras
        return id_


@contextmanager
def virtual_account():
    """Use it on a virtual loop. The environment points at the account meanwhile."""
    account, send = VirtualAccount(), URLLib3Session.send

    def send_slowly(session, request):
        seconds = SECONDS_FOR_A_FLEET if "Action=CreateFleet" in str(request.body)[:30] else SECONDS_FOR_A_CALL
        _sleep(SECONDS_FOR_A_CALL / 2)
        reply = send(session, request)
        _sleep((seconds if reply.status_code == 200 else SECONDS_FOR_A_CALL) - SECONDS_FOR_A_CALL / 2)
        return reply

    with ExitStack() as stack:
        for change in (
            patch.dict(os.environ, account.environment | {"AWS_MAX_ATTEMPTS": "3"}),  # the SDK's default
            patch("botocore.session.create_loader", lambda _: server.MODELS),
            patch("botocore.endpoint.time", SimpleNamespace(sleep=_sleep)),
            patch.object(URLLib3Session, "send", send_slowly),
            patch.object(client, "threading", SimpleNamespace(**vars(threading) | {"Thread": SteppedThread})),
        ):
            stack.enter_context(change)
        stack.callback(account.front.close)
        yield account
    assert not account.front.crashes, account.front.crashes[0]
    assert not account.violations, "Karpenter's standard IAM policy would refuse these calls"
