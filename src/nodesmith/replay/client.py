"""Prometheus' query API, asked one query at a time and within its limits."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import aiohttp
import msgspec
from yarl import URL

from nodesmith.files.errors import InputError
from nodesmith.replay.endpoint import Endpoint
from nodesmith.replay.redaction import redacted

MOST_POINTS = 720  # a query; Prometheus allows 11,000 for each series, but only 50 million samples in all
LONGEST_RANGE = 86_400  # query front ends split by the day, and limit a query's length
CONNECT_SECONDS, REPLY_SECONDS = 10, 150  # Prometheus itself gives up after 120
RETRY_SECONDS = (1.0, 4.0, 15.0)
LONGEST_RETRY_SECONDS = 60
_BUSY = (429, 500, 502, 503)
_TOO_LARGE = (413, 422, 504)
_WORDS_OF_LIMITS = ("limit", "exceed", "too many", "timed out", "timeout")
_LONGEST_QUOTE = 300
_LONGEST_SEARCHED = 20_000  # for secrets, of which one may be thousands of characters long


class Result(msgspec.Struct, gc=False):
    """One series of an answer."""

    metric: dict[str, str] = {}
    values: list[tuple[float, str]] = []
    value: tuple[float, str] | None = None


class _Data(msgspec.Struct):
    result: list[Result] | None = None


class _Answer(msgspec.Struct):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    is_partial: bool = msgspec.field(default=False, name="isPartial")  # VictoriaMetrics


class _TooLarge(InputError):
    """A failure that a shorter range may avoid."""


class _Busy(InputError):
    """A failure that may pass."""

    retry_after = 0.0


class Prometheus:
    """A client of the query API. Its methods raise InputError, with the URL and without the credentials."""

    def __init__(self, endpoint: Endpoint, session: aiohttp.ClientSession, warn: Callable[[str], None]) -> None:
        self.endpoint, self._session, self._warn = endpoint, session, warn
        self._proxy = endpoint.proxy

    async def instant(self, query: str, time: int) -> list[Result]:
        results = await self._ask("query", {"query": query, "time": str(time)})
        return [Result(result.metric, [result.value]) for result in results if result.value]

    async def range(self, query: str, first: int, last: int, step: int) -> AsyncIterator[tuple[int, list[Result]]]:
        """Yields the answer in consecutive parts, each with its last time. A part that is refused is halved."""
        points = max(1, min(MOST_POINTS, LONGEST_RANGE // step))
        while first <= last:
            end = min(last, first + (points - 1) * step)
            form = {"query": query, "start": str(first), "end": str(end), "step": str(step)}
            try:
                results = await self._ask("query_range", form)
            except _TooLarge:
                if end == first:
                    raise
                points = ((end - first) // step + 1) // 2
            else:
                yield end, results
                first = end + step

    def fault(self, problem: str, kind: type[InputError] = InputError) -> InputError:
        return kind(f"Prometheus at {self.endpoint.url} {problem}")

    async def _ask(self, path: str, form: dict[str, str]) -> list[Result]:
        for seconds in RETRY_SECONDS:
            try:
                return await self._ask_once(path, form)
            except _Busy as busy:
                await asyncio.sleep(min(busy.retry_after, LONGEST_RETRY_SECONDS) or seconds)
        return await self._ask_once(path, form)

    async def _ask_once(self, path: str, form: dict[str, str]) -> list[Result]:
        endpoint = self.endpoint
        url = (endpoint.url / "api/v1" / path).with_query(list(endpoint.params))
        try:
            # A redirect is never followed, since the credentials are for this address alone.
            async with self._session.post(url, data=form, allow_redirects=False, proxy=self._proxy) as response:
                body = await response.read()
        except aiohttp.ClientConnectorCertificateError as error:
            why = self._quote(str(error.certificate_error))
            raise self.fault(f"has a certificate that is not trusted: {why}; --ca-file names its authority") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise self.fault(f"is unreachable: {self._quote(str(error))}") from None
        except TimeoutError:
            raise self.fault(f"did not answer within {REPLY_SECONDS} seconds", _TooLarge) from None
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            raise self.fault(f"broke off its answer ({type(error).__name__})", _Busy) from None
        except aiohttp.ClientError as error:  # its text would repeat the request
            raise self.fault(f"gave no answer in HTTP ({type(error).__name__}); check the scheme and port") from None
        answer = None
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            answer = msgspec.json.decode(body, type=_Answer)
        if response.status != 200 or answer is None or answer.status != "success":
            raise self._failure(response, answer.error if answer else body.decode(errors="replace"), form["query"])
        for warning in [*(answer.warnings or ()), *["its answer is partial"] * answer.is_partial]:
            self._warn(f"Prometheus warns: {self._quote(warning)}")
        return (answer.data.result if answer.data else None) or []

    def _failure(self, response: aiohttp.ClientResponse, text: str, query: str) -> InputError:
        status = response.status
        words = "" if text.lstrip().startswith("<") else self._quote(text)
        said = f"HTTP {status}: {words}" if words else f"HTTP {status}"
        if status in (401, 403):
            if self.endpoint.has_credentials:
                return self.fault(f"refuses the token or password ({said})")
            return self.fault(f"wants credentials ({said}); give --bearer-token-file or --header")
        if 300 <= status < 400:
            return self.fault(f"redirects to {self._target(response)}, and no redirect is followed; give that address")
        if status in (200, 404, 405):
            hint = "a path such as /prometheus (Mimir) or /select/0/prometheus (VictoriaMetrics) may be missing"
            return self.fault(f"does not serve the query API there ({said}); {hint}")
        problem = f"failed ({said}) on the query {self._quote(query)}"
        if status in _TOO_LARGE or (status != 429 and any(word in text.lower() for word in _WORDS_OF_LIMITS)):
            return self.fault(problem, _TooLarge)
        error = self.fault(problem, _Busy if status in _BUSY else InputError)
        if isinstance(error, _Busy) and (seconds := response.headers.get("Retry-After", "")).isdecimal():
            error.retry_after = float(seconds)
        return error

    def _target(self, response: aiohttp.ClientResponse) -> str:
        with suppress(ValueError, KeyError):
            target = self.endpoint.url.join(URL(response.headers["Location"]))
            return self._quote(f"{target.origin()}{target.path}")
        return "another address"

    def _quote(self, text: str) -> str:
        line = redacted(_printable(text[:_LONGEST_SEARCHED]), self.endpoint.secrets)
        return _printable(line)[:_LONGEST_QUOTE]


def _printable(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))


@asynccontextmanager
async def connect(endpoint: Endpoint, warn: Callable[[str], None]) -> AsyncIterator[Prometheus]:
    timeout = aiohttp.ClientTimeout(total=REPLY_SECONDS, connect=CONNECT_SECONDS)
    connector = aiohttp.TCPConnector(ssl=endpoint.tls)
    async with aiohttp.ClientSession(connector=connector, headers=list(endpoint.headers), timeout=timeout) as session:
        yield Prometheus(endpoint, session, warn)
