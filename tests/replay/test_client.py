"""Credentials, addresses and failures, through a gateway in front of the real Prometheus."""

import base64
import json
import ssl
import threading
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from nodesmith.replay import client
from nodesmith.sandbox.control_plane import CertificateAuthority
from nodesmith.sandbox.programs import free_ports

TOKEN = "s3cr3t-t0ken"
PREFIX = "/select/0/prometheus"


class Gateway(HTTPServer):
    """Serves a Prometheus under a prefix, after it has given its `replies`."""

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), Handler)
        self.behind, self.replies, self.seen = behind, [], []
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"
        self.tls, self.refusals = None, []

    def get_request(self):
        connection, address = super().get_request()
        return self.tls.wrap_socket(connection, server_side=True) if self.tls else connection, address


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.seen.append((self.path, self.headers))
        form = self.rfile.read(int(self.headers["Content-Length"]))
        status, body, *headers = self.server.replies.pop(0) if self.server.replies else self._forward(form)
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode())

    def _forward(self, form):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(self.server.behind + self.path.removeprefix(PREFIX), form) as answer:
                return 200, answer.read().decode()
        except urllib.error.HTTPError as error:
            self.server.refusals.append(error.code)
            return error.code, error.read().decode()

    def log_message(self, *_):
        pass


@pytest.fixture
def gateway(prometheus, monkeypatch):
    monkeypatch.setattr(client, "RETRY_SECONDS", (0, 0))
    with Gateway(prometheus) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def failure(message):
    return json.dumps({"status": "error", "errorType": "bad_data", "error": message})


def test_a_prefix_a_tenant_and_a_token_reach_the_server_and_no_output(ask, gateway, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_BEARER_TOKEN", TOKEN)
    warned = {"status": "success", "data": {"result": []}, "warnings": [f"no store for {TOKEN}"]}
    gateway.replies += [(429, "slow down"), (502, "<html>"), (200, json.dumps(warned))]
    printed = ask("bare", "-H", "X-Scope-OrgID: shop", url=f"{gateway.url}/api/v1/?extra_label=team=web")
    assert (printed.status, printed.spec["recorded"]["source"]) == (0, gateway.url)
    assert printed.warning("Prometheus warns: no store for ***")
    assert {(h["Authorization"], h["X-Scope-OrgID"]) for _, h in gateway.seen} == {(f"Bearer {TOKEN}", "shop")}
    assert gateway.seen[0][0] == f"{PREFIX}/api/v1/query?extra_label=team%3Dweb"
    assert TOKEN not in printed.out + printed.err


@pytest.mark.parametrize(
    ("flag", "content"),
    [
        ("--bearer-token-file={}", f"{TOKEN}\n".encode()),
        ("--bearer-token-file={}", f"{TOKEN}\r\n".encode("utf-16")),
        ("--bearer-token-file={}", f"Bearer {TOKEN}".encode("utf-8-sig")),
        ("--header=@{}", f"# ours\r\n\r\nAuthorization: Bearer {TOKEN}\r\n".encode()),
        (f"--header=Authorization=Bearer {TOKEN}", b""),
        (f"--bearer-token={TOKEN}", b""),
    ],
)
def test_a_refused_token_is_not_repeated_even_if_the_server_echoes_it(ask, gateway, tmp_path, flag, content):
    (tmp_path / "secret").write_bytes(content)
    gateway.replies.append((401, f"{'x' * 290} {TOKEN} has expired"))
    printed = ask("bare", flag.format(tmp_path / "secret"), url=gateway.url)
    assert (printed.status, gateway.seen[0][1]["Authorization"]) == (2, f"Bearer {TOKEN}")
    assert printed.warning(f"Prometheus at {gateway.url} refuses the token")
    assert TOKEN[:4] not in printed.out + printed.err


def test_a_token_is_hidden_in_a_body_that_is_not_prometheus_json(ask, gateway):
    gateway.replies.append((403, r'{"message": "no sek\/ret+123="}'))
    printed = ask("bare", "--bearer-token", "sek/ret+123=", url=gateway.url)
    assert printed.err.endswith('(HTTP 403: {"message": "no ***"})\n')


def test_a_password_in_the_url_is_sent_and_not_shown(ask, gateway):
    basic = base64.b64encode(f"me:{TOKEN}".encode()).decode()
    gateway.replies.append((403, f"Basic {basic} is {TOKEN}"))
    printed = ask("bare", url=gateway.url.replace("//", f"//me:{TOKEN}@"))
    assert gateway.seen[0][1]["Authorization"] == f"Basic {basic}"
    assert printed.err.endswith(f"at {gateway.url} refuses the token or password (HTTP 403: *** is ***)\n")


def test_a_redirect_is_named_and_not_followed(ask, gateway):
    gateway.replies.append((307, "", ("Location", f"/login?token={TOKEN}")))
    printed = ask("bare", "--bearer-token", TOKEN, url=gateway.url)
    assert (printed.status, len(gateway.seen)) == (2, 1)
    assert printed.warning(f"redirects to {gateway.url.removesuffix(PREFIX)}/login, and no redirect is followed")


@pytest.mark.parametrize(
    ("replies", "words"),
    [
        ([(401, "no org id")], "wants credentials (HTTP 401: no org id)"),
        ([(404, "404 page not found")], "does not serve the query API there (HTTP 404: 404 page not found)"),
        ([(200, "<html>Sign in</html>")], "does not serve the query API there (HTTP 200)"),
        ([(400, failure("parse error"))], "failed (HTTP 400: parse error) on the query max_over_time("),
        ([(503, "starting")] * 3, "failed (HTTP 503: starting)"),
    ],
)
def test_a_failure_names_the_url_and_the_cause(ask, gateway, replies, words):
    gateway.replies += replies
    printed = ask("bare", url=gateway.url)
    assert (printed.status, printed.out, gateway.replies) == (2, "", [])
    assert printed.warning(f"nodesmith: Prometheus at {gateway.url} {words}")


def test_tls_is_verified_and_a_client_certificate_is_shown(ask, gateway, tmp_path):
    authority, context = CertificateAuthority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server, user = authority.issue("server"), authority.issue("user")
    context.load_cert_chain(server.certificate, server.key)
    context.load_verify_locations(authority.certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    gateway.tls, url = context, gateway.url.replace("http:", "https:")
    identity = "--cert-file", user.certificate, "--key-file", user.key
    assert ask("bare", *identity, url=url).warning(f"at {url} has a certificate that is not trusted")
    assert gateway.seen == []
    for trust in (["--ca-file", authority.certificate], ["--insecure-skip-verify"]):
        gateway.replies.append((401, "reached"))
        assert ask("bare", *identity, *trust, url=url).warning("HTTP 401: reached")


def test_an_unreachable_server_is_named(ask):
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    printed = ask("bare", "--bearer-token", TOKEN, url=url)
    assert printed.status == 2
    assert printed.warning(f"Prometheus at {url} is unreachable")


def test_a_range_with_too_many_samples_is_halved(ask, gateway):
    printed = ask("busy", url=gateway.url)
    assert (printed.replicas("web"), 422 in gateway.refusals) == ({"0s": 3, "30m": 6, "2h": 2}, True)


def test_more_steps_than_one_query_may_have_are_asked_in_parts(ask):
    printed = ask("karpenter", "--last", "8d")  # 11,520 steps
    assert (printed.status, printed.spec["duration"]) == (0, "3h")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--header", TOKEN], "--header number 1: expected `Name: value`"),
        (["--header", "Authorization:", "Bearer", TOKEN], "put a header or a selector in quotes"),
        (["--bearer-token", f"{TOKEN}\n{TOKEN}"], "the token must be one line"),
        (["--bearer-token", ""], "the token is empty"),
        (["--bearer-token-file", TOKEN], "--bearer-token-file: cannot read the file: No such file"),
        (["--bearer-token", TOKEN, "-H", "authorization: x"], "give only one of"),
        (["--prometheus", f"me:{TOKEN}@127.0.0.1"], "expected an address such as"),
        (["--prometheus", f"http://localhost:1/{TOKEN}@127.0.0.1"], "with any password URL-encoded"),
        (["--ca-file", __file__], "no certificate in PEM format"),
        (["--selector", 'a="b"} or up{'], "is not a list of label matchers"),
        (["--last", "7"], "'7' is not a duration"),
        (["--last", "300d"], "--last from 1 to 100,000 times as long"),
        (["--end", "Monday"], "'Monday' is not a time"),
    ],
)
def test_a_bad_option_is_named_before_anything_is_sent(ask, gateway, flags, words):
    printed = ask("bare", *flags, url=gateway.url)
    assert (printed.status, gateway.seen) == (2, [])
    assert printed.warning(words)
    assert TOKEN not in printed.out + printed.err
