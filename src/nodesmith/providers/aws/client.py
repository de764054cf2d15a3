"""Calls to AWS from the event loop, and how they fail. boto3 blocks, so each one runs on a thread."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError
from botocore.parsers import ResponseParserError

from nodesmith.api.meta import Json
from nodesmith.files.errors import InputError
from nodesmith.providers.host import Instruments
from nodesmith.providers.port import ProviderError, Throttled

Result = TypeVar("Result")

MAX_CONCURRENT_CALLS = 16  # for each action, so that a burst of one cannot hold up the others
DEADLINE_SECONDS = 120  # for a call with its retries, or for one page
_PAGE_PAUSES = (1, 2, 4, 8)
_QUEUED = ("CreateFleet", "CreateLaunchTemplate")
_READS = ("describe_", "get_", "list_")
# The price list is served from few regions. By the start of a region's name:
_PRICING_REGIONS = {"ap": "ap-south-1", "eu": "eu-central-1", "cn": "cn-northwest-1"}
_NO_CREDENTIALS = "no AWS credentials were found. In a pod, bind a role to its service account, and then restart it"
_NO_REGION = (
    "no AWS region is set: set AWS_REGION (in the chart, under controller.env). EKS sets it by itself in a pod that "
    "starts after IRSA or Pod Identity has bound a role to its service account"
)
_this_thread = threading.local()

Answer = TypeVar("Answer")

QUIET_SECONDS, MOST_WAITS = 0.1, 10
"""A batch is sent once a wait has brought no more requests."""
MAX_BATCH_SIZE = 200  # the values that one of EC2's filters may have


class AwsError(ProviderError):
    """A failed call to AWS. Unless it is AwsUnanswered, the last attempt changed nothing."""

    def __init__(self, action: str, code: str, message: str) -> None:
        super().__init__(f"{action} failed: {code}: {message}")
        self.action = action  # as IAM names it, such as `ec2:CreateFleet`
        self.code = code


class AwsDenied(AwsError):
    """A permission is missing, or the credentials are."""


class AwsNotFound(AwsError):
    """The resource was not found. Of something just made, this proves nothing: AWS's answers lag."""


class AwsAlreadyExists(AwsError):
    """A resource of that name exists already."""


class AwsThrottled(AwsError, Throttled):
    """The account's rate limit for the action was reached."""


class AwsUnanswered(AwsError):
    """No usable reply came, or the server failed. A write may have happened."""


class AwsReadOnly(AwsError):
    """A write was asked of a connection that only reads. It was never sent."""


RATE_LIMITED = "RequestLimitExceeded"
_DENIED = ("Unauthorized", "AccessDenied", "AuthFailure", "ExpiredToken", "InvalidClientTokenId", "UnrecognizedClient")
_NOT_FOUND = ("NotFound", "NoSuchEntity", "NonExistentQueue", "QueueDoesNotExist", "InvalidPlacementGroup.Unknown")
_SIGNS: dict[type[AwsError], tuple[str, ...]] = {
    AwsThrottled: (RATE_LIMITED, "Throttl", "TooManyRequests"),
    AwsDenied: _DENIED,
    AwsNotFound: _NOT_FOUND,
    AwsAlreadyExists: ("AlreadyExists",),
}


def error_for(action: str, code: str, message: str, status: int) -> AwsError:
    otherwise = AwsUnanswered if status >= 500 else AwsError
    error_type = next((type_ for type_, signs in _SIGNS.items() if any(sign in code for sign in signs)), otherwise)
    return error_type(action, code, message)


class AwsClient:
    """An asynchronous client for AWS, with boto3's names. Every failure is an AwsError."""

    def __init__(self, session: boto3.Session, *, read_only: bool = False, metrics: Instruments | None = None) -> None:
        self._session, self.region = session, session.region_name
        self.read_only = read_only
        self._metrics = metrics
        self._clients: dict[str, Any] = {}
        self._service_ids: dict[str, str] = {}
        self._creating = threading.Lock()
        self._turns: dict[str, asyncio.Semaphore] = {}

    async def call(self, service: str, operation: str, **params: Any) -> Json:
        action = f"{service}:{operation.title().replace('_', '')}"
        if self.read_only and not operation.startswith(_READS):
            raise AwsReadOnly(action, "ReadOnly", "nothing is changed in a dry run")
        async with self._turns.setdefault(action, asyncio.Semaphore(MAX_CONCURRENT_CALLS)):
            began, status = time.monotonic(), 0
            try:
                async with asyncio.timeout(DEADLINE_SECONDS):
                    reply: Json = await _on_thread(lambda: getattr(self._client(service), operation)(**params))
                status = reply["ResponseMetadata"]["HTTPStatusCode"]
                return reply
            except ClientError as error:
                status, said = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response.get("Error", {})
                raise error_for(action, said.get("Code") or "", said.get("Message") or "", status) from error
            except NoCredentialsError as error:
                raise AwsDenied(action, "NoCredentials", _NO_CREDENTIALS) from error
            except ParamValidationError as error:
                raise AwsError(action, "InvalidParameter", str(error)) from error
            except (BotoCoreError, ResponseParserError, OSError) as error:  # also a timeout, or a token file
                raise AwsUnanswered(action, type(error).__name__, str(error) or "no reply came in time") from error
            finally:
                self._measure(service, action, status, time.monotonic() - began)

    async def items(self, service: str, operation: str, key: str, **params: Any) -> list[Any]:
        """The list under `key`, from every page."""
        return [item async for page in self.pages(service, operation, **params) for item in page.get(key, ())]

    async def pages(self, service: str, operation: str, **params: Any) -> AsyncIterator[Json]:
        token = "Marker" if service == "iam" else "NextToken"
        yield (page := await self.call(service, operation, **params))
        # The spot price history ends with an empty token, and some listings end by repeating the last.
        while page.get(token) and page[token] != params.get(token):
            params[token] = page[token]
            yield (page := await self._later_page(service, operation, params))

    async def dry_run(self, service: str, operation: str, **params: Any) -> None:
        """Makes the call as a dry run, and raises AwsError unless EC2 would allow it."""
        try:
            await self.call(service, operation, **params | {"DryRun": True})
        except AwsError as error:
            if error.code != "DryRunOperation":
                raise

    async def _later_page(self, service: str, operation: str, params: Json) -> Json:
        """Reads a page, with retries. A long listing that began anew at each throttled page would never end."""
        for seconds in _PAGE_PAUSES:
            with suppress(AwsThrottled):
                return await self.call(service, operation, **params)
            await asyncio.sleep(seconds)
        return await self.call(service, operation, **params)

    def _client(self, service: str) -> Any:
        with self._creating:  # clients may be shared between threads, but a session may not
            if service not in self._clients:
                self._clients[service] = self._new_client(service)
            return self._clients[service]

    def _new_client(self, service: str) -> Any:
        session: Any = self._session
        # Asked first, for two reasons. A client made with no credentials never looks for them again. And IRSA would
        # use the STS of whichever region the first client is for, which may be the price list's.
        if session.get_credentials() is None:
            raise NoCredentialsError
        pricing = _PRICING_REGIONS.get(self.region.partition("-")[0], "us-east-1")
        config = Config(  # a new one each time, because a client writes into it
            connect_timeout=5,
            read_timeout=45,  # beyond a queue's long poll
            retries={"mode": "standard"},  # the adaptive mode slows every action for good once one is throttled
            max_pool_connections=4 * MAX_CONCURRENT_CALLS,
            user_agent_extra="nodesmith",
        )
        client = session.client(service, region_name=pricing if service == "pricing" else None, config=config)
        client.meta.events.register_last("before-send", _refuse_if_abandoned)
        for name in _QUEUED:
            client.meta.events.register_first(f"needs-retry.ec2.{name}", _fail_if_throttled)
        self._service_ids[service] = str(client.meta.service_model.service_id)
        return client

    def _measure(self, service: str, action: str, status: int, seconds: float) -> None:
        if self._metrics is None or service not in self._service_ids:
            return
        names = ("service", "action", "code")
        values = (self._service_ids[service], action.partition(":")[2], status)
        # The names are those that Karpenter's dashboards read.
        self._metrics.counter("aws_sdk_go_request_total", "Calls to AWS.", names).labels(*values).inc()
        took = self._metrics.histogram("aws_sdk_go_request_duration_seconds", "Time of calls to AWS.", names)
        took.labels(*values).observe(seconds)


def connect(region: str = "", *, read_only: bool, metrics: Instruments | None = None) -> AwsClient:
    """A client with the SDK's usual credentials. It calls no server. Raises InputError."""
    try:
        # boto3 reads only AWS_DEFAULT_REGION, but deployments set the name that other SDKs read.
        session = boto3.Session(region_name=region or os.environ.get("AWS_REGION") or None)
        if not session.region_name:
            raise InputError(_NO_REGION)
    except BotoCoreError as error:
        raise InputError(f"cannot use the AWS configuration: {error}") from error
    return AwsClient(session, read_only=read_only, metrics=metrics)


def filters(wanted: Mapping[str, Iterable[str]]) -> list[Json]:
    return [{"Name": name, "Values": list(values)} for name, values in wanted.items()]


def tag_list(tags: Mapping[str, str]) -> list[Json]:
    return [{"Key": key, "Value": value} for key, value in sorted(tags.items())]


def tag_specifications(tags: Mapping[str, str], *resource_types: str) -> list[Json]:
    return [{"ResourceType": resource_type, "Tags": tag_list(tags)} for resource_type in resource_types]


def tags_of(described: Json) -> dict[str, str]:
    return {tag["Key"]: tag.get("Value", "") for tag in described.get("Tags", ())}


def _fail_if_throttled(response: tuple[Any, Any] | None, operation: Any, **_: Any) -> None:
    """Stops the SDK from retrying a throttled launch, which would overtake our queue and spend its quota."""
    if response and response[1].get("Error", {}).get("Code") == RATE_LIMITED:
        raise ClientError(response[1], operation.name)


class _Abandoned(Exception):
    pass


def _refuse_if_abandoned(**_: Any) -> None:
    """Stops a cancelled call's thread, which would go on retrying a write after the Lease was lost."""
    if _this_thread.abandoned.is_set():
        raise _Abandoned


async def _on_thread(work: Callable[[], Result]) -> Result:
    """Does the work on a daemon thread. With an executor's, a long poll would hold up the process's exit."""
    outcome: Future[Result] = Future()
    abandoned = threading.Event()

    def run() -> None:
        _this_thread.abandoned = abandoned
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result(work())
            except Exception as error:
                outcome.set_exception(error)

    threading.Thread(target=run, name="aws", daemon=True).start()
    try:
        return await asyncio.wrap_future(outcome)
    finally:
        abandoned.set()


@dataclass
class _Batch(Generic[Answer]):
    outcome: asyncio.Future[Mapping[str, Answer] | ProviderError]
    keys: list[str] = field(default_factory=list)


class RequestBatcher(Generic[Answer]):
    """Turns concurrent requests for single keys into one call, since EC2 throttles by the call."""

    def __init__(
        self, name: str, send: Callable[[Sequence[str]], Awaitable[Mapping[str, Answer]]], metrics: Instruments
    ) -> None:
        self._send = send
        self._open: _Batch[Answer] | None = None
        self._sizes = metrics.histogram(
            "karpenter_cloudprovider_batcher_batch_size", "Requests in a batch.", ["batcher"], (1, 2, 5, 10, 50, 200)
        ).labels(name)
        self._waits = metrics.histogram(
            "karpenter_cloudprovider_batcher_batch_time_seconds", "How long a batch gathered.", ["batcher"]
        ).labels(name)

    async def ask(self, key: str) -> Answer | None:
        """The answer for one key. The first to ask makes the call, so no task outlives those who wait for it."""
        joining = self._open is not None and len(self._open.keys) < MAX_BATCH_SIZE
        batch = self._open if self._open and joining else _Batch[Answer](asyncio.get_running_loop().create_future())
        batch.keys.append(key)
        if not joining:
            await self._lead(batch)
        outcome = await asyncio.shield(batch.outcome)
        if isinstance(outcome, ProviderError):
            raise outcome
        return outcome.get(key)

    async def _lead(self, batch: _Batch[Answer]) -> None:
        outcome: Mapping[str, Answer] | ProviderError = ProviderError("the call was abandoned")
        try:
            await self._gather(batch)
            outcome = await self._send(sorted(set(batch.keys)))
        except ProviderError as error:
            outcome = error
        finally:
            batch.outcome.set_result(outcome)

    async def _gather(self, batch: _Batch[Answer]) -> None:
        self._open = batch
        try:
            with self._waits.time():
                for _ in range(MOST_WAITS):
                    before = len(batch.keys)
                    await asyncio.sleep(QUIET_SECONDS)
                    if len(batch.keys) in (before, MAX_BATCH_SIZE):
                        break
        finally:
            if self._open is batch:
                self._open = None
        self._sizes.observe(len(batch.keys))
