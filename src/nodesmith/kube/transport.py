"""HTTP requests to the API server: signed, paced, retried where that is safe, and failing as the port says."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass, field

import aiohttp
import msgspec

from nodesmith.api.meta import Record
from nodesmith.kube.credentials import ClientIdentity, Credentials
from nodesmith.kube.errors import KubeconfigError
from nodesmith.kube.port import AlreadyExists, ApiError, Conflict, EvictionBlocked, Expired, NotFound, Refused
from nodesmith.kube.rate_limit import TokenBucket

ATTEMPTS = 4
FIRST_RETRY_SECONDS = 0.2
LONGEST_RETRY_AFTER_SECONDS = 60
CONNECT_SECONDS = 10.0
# The server gives up on a request after 60 s. Waiting longer means that a write we gave up on cannot land later.
REPLY_SECONDS = 70.0
MOST_IN_FLIGHT = 48  # each takes a connection, which costs a TLS handshake and about 0.3 MB
_BROKEN = (aiohttp.ClientError, OSError)
_NEVER_SENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


@dataclass(frozen=True)
class ApiRequest:
    """One HTTP request to the API server."""

    method: str
    path: str
    query: Mapping[str, str] = field(default_factory=dict)
    body: bytes | None = None


Observer = Callable[[ApiRequest, int | None, float], None]
"""Hears of each request that is sent: its status, if there was a reply, and the seconds until that began."""


class _Cause(Record, frozen=True):
    reason: str = ""
    message: str = ""


class _Details(Record, frozen=True):
    causes: tuple[_Cause, ...] = ()


class FailureStatus(Record, frozen=True):
    """The Status object in the body of a failure."""

    code: int = 0
    reason: str = ""
    message: str = ""
    details: _Details = _Details()

    def cause(self, reason: str) -> _Cause | None:
        return next((cause for cause in self.details.causes if cause.reason == reason), None)

    def as_error(self) -> ApiError:
        if budget := self.cause("DisruptionBudget"):
            return EvictionBlocked(f"{self.message} {budget.message}", self.code)
        if self.code == 500 and "more than one PodDisruptionBudget" in self.message:
            return EvictionBlocked(self.message, self.code)
        if self.code == 410 or self.cause("ResourceVersionTooLarge"):
            return Expired(self.message, self.code)
        if self.code == 409:
            return (AlreadyExists if self.reason == "AlreadyExists" else Conflict)(self.message, self.code)
        if self.code == 404:
            return NotFound(self.message, self.code)
        return (Refused if 400 <= self.code < 500 and self.code != 408 else ApiError)(self.message, self.code)


@dataclass(frozen=True)
class Transport:
    """Sends requests to the API server, with credentials, a rate limit and retries."""

    session: aiohttp.ClientSession
    credentials: Credentials
    bucket: TokenBucket
    observer: Observer | None = None
    _in_flight: asyncio.Semaphore = field(init=False, default_factory=lambda: asyncio.Semaphore(MOST_IN_FLIGHT))

    async def send(self, request: ApiRequest) -> bytes:
        """Sends a request. A write is sent again only when it is certain that the server did not act on it."""
        attempt = 0
        while True:
            delay, attempt = FIRST_RETRY_SECONDS * 2**attempt, attempt + 1
            try:
                async with self._in_flight:
                    await self.bucket.take()
                    async with await self._open(request, REPLY_SECONDS) as response:
                        if response.status < 300:
                            return await response.read()
                        error, delay = await _failure(response), _retry_after(response) or delay
                again = error.status == 429 or (error.status >= 500 and request.method == "GET")
            except _BROKEN as cause:
                error, again = self._no_reply(cause), request.method == "GET" or isinstance(cause, _NEVER_SENT)
            if not again or attempt == ATTEMPTS or isinstance(error, EvictionBlocked | Expired):
                raise error
            await asyncio.sleep(delay)

    async def stream(self, request: ApiRequest, silence_seconds: float) -> AsyncGenerator[bytes, None]:
        """Yields an empty line once the server has accepted, and then the lines of its reply."""
        try:
            async with await self._open(request, silence_seconds) as response:
                if response.status >= 300:
                    error = await _failure(response)
                else:
                    yield b""
                    rest = b""
                    async for chunk in response.content.iter_any():
                        *lines, rest = (rest + chunk).split(b"\n")  # only this ends an event: U+0085 is text
                        for line in filter(None, lines):
                            yield line
                    return
        except _BROKEN as cause:
            raise self._no_reply(cause) from None
        await asyncio.sleep(_retry_after(response))
        raise error

    async def _open(self, request: ApiRequest, silence_seconds: float) -> aiohttp.ClientResponse:
        identity = self.credentials.current()
        response = await self._open_as(identity, request, silence_seconds)
        if response.status != 401:
            return response
        response.release()
        try:
            identity = await self.credentials.after_rejection(identity)
        except KubeconfigError as error:
            raise Refused(f"Unauthorized, and no new credentials: {error}", 401) from None
        return await self._open_as(identity, request, silence_seconds)

    async def _open_as(self, identity: ClientIdentity, request: ApiRequest, silence: float) -> aiohttp.ClientResponse:
        cluster, began, status = self.credentials.target.cluster, time.monotonic(), None
        content_type = "application/merge-patch+json" if request.method == "PATCH" else "application/json"
        try:
            response = await self.session.request(
                request.method,
                cluster.server + request.path,
                params=request.query,
                data=request.body,
                headers=[*identity.headers, ("Content-Type", content_type)],
                ssl=identity.tls,
                server_hostname=cluster.tls_server_name or None,
                proxy=cluster.proxy_url or None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=silence),
            )
            status = response.status
            return response
        finally:
            if self.observer:
                self.observer(request, status, time.monotonic() - began)

    def _no_reply(self, cause: Exception) -> ApiError:
        detail = cause.os_error if isinstance(cause, aiohttp.ClientConnectorError) else cause
        server = self.credentials.target.cluster.server
        return ApiError(f"no reply from {server}: {str(detail) or type(cause).__name__}")


async def _failure(response: aiohttp.ClientResponse) -> ApiError:
    body = await response.read()
    try:
        status = msgspec.json.decode(body, type=FailureStatus)
    except (msgspec.DecodeError, UnicodeDecodeError):  # a proxy's page, or the server's own plain text
        status = FailureStatus(message=" ".join(body[:300].decode(errors="replace").split()))
    message = status.message or f"{response.status} {response.reason}"
    return msgspec.structs.replace(status, code=response.status, message=message).as_error()


def _retry_after(response: aiohttp.ClientResponse) -> int:
    seconds = response.headers.get("Retry-After", "")
    return min(int(seconds), LONGEST_RETRY_AFTER_SECONDS) if seconds.isdecimal() else 0
