"""A scripted API server on loopback, with TLS from a private CA."""

import json
import ssl
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

from nodesmith.sandbox.control_plane import CertificateAuthority


@dataclass
class Seen:
    method: str
    path: str
    query: dict
    headers: object
    body: object
    certificate_name: str | None


class MockApi:
    """Each request takes the next of `replies`: a response, or an async function of the request."""

    def __init__(self, directory):
        self.directory, self.authority = directory, CertificateAuthority(directory)
        self.replies, self.seen = [], []
        self.token = None  # if set, any other gets a 401
        self.url = ""

    def kubeconfig(self, user=None, **cluster):
        cluster = {"server": self.url, "certificate-authority": self.authority.certificate.name} | cluster
        return write_kubeconfig(self.directory / "kubeconfig", cluster, user or {"token": "first"})

    async def handle(self, request):
        certificate = request.transport.get_extra_info("peercert")
        name = dict(pair for (pair,) in certificate["subject"])["commonName"] if certificate else None
        body = await request.json() if request.can_read_body else None
        self.seen.append(Seen(request.method, request.path, dict(request.query), request.headers, body, name))
        if self.token and request.headers.get("Authorization") != f"Bearer {self.token}":
            return failure(401, "Unauthorized")
        reply = self.replies.pop(0) if self.replies else web.json_response(item("a"))
        return await reply(request) if callable(reply) else reply


@asynccontextmanager
async def mock_api(directory):
    mock = MockApi(directory)
    identity = mock.authority.issue("server")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(identity.certificate, identity.key)
    tls.load_verify_locations(mock.authority.certificate)
    tls.verify_mode = ssl.CERT_OPTIONAL
    runner = web.ServerRunner(web.Server(mock.handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        mock.url = f"https://127.0.0.1:{runner.addresses[0][1]}"
        yield mock
    finally:
        await runner.cleanup()


def write_kubeconfig(path, cluster, user=None, name="test", **context):
    config = {
        "current-context": name,
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": user}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **context}}],
    }
    path.write_text(json.dumps(config))
    return path


def item(name, version=1, annotations=None, **parts):
    meta = {"name": name, "namespace": "ns", "uid": name, "resourceVersion": str(version)}
    return {"metadata": meta | {"annotations": annotations or {}}, **parts}


def page(*items, version=9, more=""):
    return web.json_response({"metadata": {"resourceVersion": str(version), "continue": more}, "items": items})


def failure(code, reason="", retry_after=None, **fields):
    headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
    body = {"kind": "Status", "code": code, "reason": reason, "message": reason, **fields}
    return web.json_response(body, status=code, headers=headers)
