"""Where a Prometheus is, and the credentials for it. No error here repeats a value that may be secret."""

import base64
import ipaddress
import re
import ssl
import urllib.request
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from yarl import URL

from nodesmith.files.errors import InputError

_HEADER = re.compile(r"([-!#$%&'*+.^_`|~0-9A-Za-z]+)[ \t]*[:=][ \t]*([ -~\t]*)")
_TOKEN = re.compile(r"[!-~]+")
_PAGE = re.compile(r"(/api/v1(/query(_range)?)?|/graph|/query)?/*$")  # what a pasted address may end with
_SHORTEST_SECRET = 4  # hiding a tenant named `1` would garble every message


@dataclass(frozen=True)
class Endpoint:
    """A server with Prometheus' query API."""

    url: URL
    """Without a user, a password or a query, so that it may be shown."""
    params: Sequence[tuple[str, str]] = field(default=(), repr=False)
    headers: Sequence[tuple[str, str]] = field(default=(), repr=False)
    secrets: Sequence[str] = field(default=(), repr=False)
    tls: ssl.SSLContext | bool = True

    @property
    def has_credentials(self) -> bool:
        return any(name.lower() == "authorization" for name, _ in self.headers)

    @property
    def proxy(self) -> str | None:
        """The proxy that the environment names. As in Go's clients, none is used for this machine."""
        host = self.url.host or ""
        with suppress(ValueError):
            if host == "localhost" or ipaddress.ip_address(host).is_loopback:
                return None
        return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(self.url.scheme)


def make_endpoint(
    address: str,
    *,
    token: str | None = None,
    token_file: Path | None = None,
    headers: Sequence[str] = (),
    tls: ssl.SSLContext | bool = True,
) -> Endpoint:
    """Checks the options. A header is `Name: value`, `Name=value` or `@FILE`. Raises InputError."""
    url, pairs = _url(address), list(_headers(headers))
    if token_file and token:
        raise InputError("--bearer-token-file and --bearer-token (or its variable) each give a token; give one")
    if token_file or token is not None:
        pairs.append(("Authorization", f"Bearer {_token(token, token_file)}"))
    if url.user or url.password:
        pair = f"{url.user or ''}:{url.password or ''}"
        pairs.append(("Authorization", f"Basic {base64.b64encode(pair.encode()).decode()}"))
    if sum(name.lower() == "authorization" for name, _ in pairs) > 1:
        raise InputError("give only one of a bearer token, an Authorization header and a user in the URL")
    params = [(name, value) for name, value in url.query.items() if not re.match(r"g[0-9]+\.", name)]
    values = [url.password or "", *(value for _, value in (*pairs, *params))]
    secrets = [part for value in values for part in (value, value.rpartition(" ")[2]) if len(part) >= _SHORTEST_SECRET]
    return Endpoint(url.origin().with_path(_PAGE.sub("", url.path, count=1)), params, pairs, secrets, tls)


def tls_context(ca_file: Path | None, cert_file: Path | None, key_file: Path | None, *, verify: bool) -> ssl.SSLContext:
    """Raises InputError."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"--ca-file: {ca_file}: {_why_unusable(error, 'certificate')}") from None
    if key_file and not cert_file:
        raise InputError("--key-file needs --cert-file")
    try:
        if cert_file:
            context.load_cert_chain(cert_file, key_file, password="")  # never a prompt
    except OSError as error:
        files = " or ".join(str(path) for path in (cert_file, key_file) if path)
        raise InputError(f"--cert-file: {files}: {_why_unusable(error, 'certificate with its key')}") from None
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _why_unusable(error: OSError, what: str) -> str:
    return f"no {what} in PEM format" if isinstance(error, ssl.SSLError) else str(error.strerror)


def _url(address: str) -> URL:
    with suppress(ValueError):
        url = URL(address.strip())
        # An @ further on is a password with a bare /, ? or #, whose first part would be shown as the host.
        if url.scheme in ("http", "https") and url.host and url.port and "@" not in url.raw_path_qs + url.raw_fragment:
            return url
    raise InputError("--prometheus: expected an address such as http://localhost:9090, with any password URL-encoded")


def _token(token: str | None, path: Path | None) -> str:
    text = _read(path, "--bearer-token-file") if path else token or ""
    text = text.strip().removeprefix("Bearer ")
    if not _TOKEN.fullmatch(text):
        problem = "must be one line of ASCII without spaces" if text else "is empty"
        raise InputError(f"{f'--bearer-token-file: {path}' if path else '--bearer-token'}: the token {problem}")
    return text


def _headers(given: Iterable[str]) -> Iterator[tuple[str, str]]:
    for number, text in enumerate(given, 1):
        places = {f"--header number {number}": text}
        if text.startswith("@"):
            lines = enumerate(_read(Path(text[1:]), "--header").splitlines(), 1)
            places = {f"{text[1:]}:{at}": line for at, line in lines if line.strip()[:1] not in ("", "#")}
        for place, line in places.items():
            if not (header := _HEADER.fullmatch(line.strip())):
                raise InputError(f"{place}: expected `Name: value`, on one line and in ASCII")
            yield header[1], header[2]


def _read(path: Path, flag: str) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:  # not the path, which may be the secret itself by mistake
        raise InputError(f"{flag}: cannot read the file: {error.strerror}") from None
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
