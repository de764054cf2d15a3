import asyncio
import base64
import json
import os
import sys
from datetime import UTC, datetime, timedelta

import pytest

from nodesmith.api.kinds import POD
from nodesmith.kube import credentials, kubeconfig
from nodesmith.kube.client import connect
from nodesmith.kube.errors import KubeconfigError
from nodesmith.kube.port import ApiError, Refused
from nodesmith.sandbox.control_plane import CertificateAuthority
from tests.support.kube.mock_api import write_kubeconfig

PLUGIN = """#!/bin/sh
cd "$FOLDER"
printf '%s\\n' "$KUBERNETES_EXEC_INFO" >> runs
cat "$1"
"""


def issue(mock, **status):
    (mock.directory / "answer").write_text(json.dumps({"kind": "ExecCredential", "status": status}))


def plugin(mock, version="v1", **fields):
    script = mock.directory / "plugin"
    script.write_text(PLUGIN)
    script.chmod(0o700)
    env = [{"name": "FOLDER", "value": str(mock.directory)}]
    spec = {"apiVersion": f"client.authentication.k8s.io/{version}", "command": "./plugin", "args": ["answer"]}
    return {"exec": spec | {"env": env} | fields}


def runs(mock):
    return [json.loads(line) for line in (mock.directory / "runs").read_text().splitlines()]


def encoded(path):
    return base64.b64encode(path.read_bytes()).decode()


async def ask(api):
    await api.get(POD, "ns/a")


async def ask_once(config):
    async with connect(config) as api:
        await ask(api)


async def ask_until(api, condition):
    async with asyncio.timeout(20):
        await ask(api)
        while not condition():
            await ask(api)


@pytest.mark.parametrize("inline", [False, True])
async def test_client_certificates(mock, inline):
    alice = mock.authority.issue("alice")
    files = {"client-certificate": alice.certificate, "client-key": alice.key}
    user = {f"{k}-data": encoded(v) for k, v in files.items()} if inline else {k: v.name for k, v in files.items()}
    await ask_once(mock.kubeconfig(user))
    assert mock.seen[0].certificate_name == "alice"


async def test_a_server_is_trusted_only_as_the_kubeconfig_says(mock, tmp_path_factory):
    other = {"certificate-authority-data": encoded(CertificateAuthority(tmp_path_factory.mktemp("other")).certificate)}
    for cluster in (other, {"tls-server-name": "another-name"}):
        with pytest.raises(ApiError, match="CERTIFICATE_VERIFY_FAILED"):
            await ask_once(mock.kubeconfig(**cluster))
    assert mock.seen == []
    await ask_once(mock.kubeconfig(**other, **{"insecure-skip-tls-verify": True}))
    assert len(mock.seen) == 1


async def test_a_proxy_carries_the_requests(mock):
    tunnels, server_port = [], int(mock.url.rpartition(":")[2])

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def tunnel(reader, writer):
        tunnels.append((await reader.readuntil(b"\r\n\r\n")).split()[:2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", server_port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer), return_exceptions=True)

    proxy = await asyncio.start_server(tunnel, "127.0.0.1", 0)
    await ask_once(mock.kubeconfig(**{"proxy-url": f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"}))
    proxy.close()
    assert (tunnels, len(mock.seen)) == ([[b"CONNECT", b"127.0.0.1:%d" % server_port]], 1)


async def test_impersonation_is_passed_on(mock):
    await ask_once(mock.kubeconfig({"token": "t", "as": "reader", "as-groups": ["a", "b"]}))
    headers = mock.seen[0].headers
    assert (headers["Impersonate-User"], headers.getall("Impersonate-Group")) == ("reader", ["a", "b"])


async def test_no_token_is_sent_in_the_clear(mock):
    signed = credentials.Credentials(mock.kubeconfig(server=mock.url.replace("https", "http")), None)
    await signed.load()
    assert signed.current().headers == ()


async def test_a_pod_uses_its_service_account_and_follows_its_token(mock, monkeypatch, tmp_path):
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setattr(credentials, "REREAD_SECONDS", 0)
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", mock.url.rpartition(":")[2])
    (tmp_path / "ca.crt").write_bytes(mock.authority.certificate.read_bytes())
    (tmp_path / "namespace").write_text("autoscaling")
    (tmp_path / "token").write_text("first\n")
    async with connect(None) as api:
        (tmp_path / "token").write_text("second")
        await ask_until(api, lambda: mock.seen[-1].headers["Authorization"] == "Bearer second")
    assert (mock.seen[0].headers["Authorization"], kubeconfig.own_namespace()) == ("Bearer first", "autoscaling")


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
async def test_a_revoked_token_is_replaced_once_for_all_waiting_requests(mock, version):
    issue(mock, token="first")
    async with connect(mock.kubeconfig(plugin(mock, version, provideClusterInfo=True))) as api:
        await ask(api)
        mock.token = "second"
        issue(mock, token="second")
        await asyncio.gather(*(ask(api) for _ in range(10)))
    assert [run["apiVersion"].rpartition("/")[2] for run in runs(mock)] == [version] * 2
    told = runs(mock)[0]["spec"]["cluster"]
    assert (told["server"], told["certificate-authority-data"]) == (mock.url, encoded(mock.authority.certificate))


async def test_a_plugin_certificate_is_renewed_before_it_expires(mock, monkeypatch):
    monkeypatch.setattr(credentials, "PAUSE_SECONDS", 0)

    def issue_to(name, lifetime):
        identity, expiry = mock.authority.issue(name), (datetime.now(UTC) + lifetime).isoformat()
        pair = {"clientCertificateData": identity.certificate.read_text(), "clientKeyData": identity.key.read_text()}
        issue(mock, **pair, expirationTimestamp=expiry)

    issue_to("alice", timedelta(seconds=0.5))
    async with connect(mock.kubeconfig(plugin(mock))) as api:
        issue_to("bob", timedelta(hours=1))
        await ask_until(api, lambda: mock.seen[-1].certificate_name == "bob")
        await ask(api)
    assert (mock.seen[0].certificate_name, len(runs(mock))) == ("alice", 2)


async def test_a_plugin_that_breaks_later_is_named_and_not_run_for_every_request(mock, monkeypatch):
    monkeypatch.setattr(credentials, "PAUSE_SECONDS", 600)
    issue(mock, token="first")
    async with connect(mock.kubeconfig(plugin(mock))) as api:
        mock.token = "second"
        (mock.directory / "answer").unlink()
        for _ in range(3):
            with pytest.raises(Refused, match="plugin exited with status 1"):
                await ask(api)
    assert len(runs(mock)) == 2


async def test_a_rewritten_kubeconfig_gives_a_new_token_but_never_another_cluster(mock):
    async with connect(mock.kubeconfig()) as api:
        mock.token = "second"
        mock.kubeconfig({"token": "second"})
        await ask(api)
        mock.token = "third"
        mock.kubeconfig({"token": "third"}, server=f"{mock.url}/other")
        with pytest.raises(Refused, match="another server"):
            await ask(api)


async def test_a_plugin_that_hangs_is_killed(mock, monkeypatch):
    monkeypatch.setattr(credentials, "PLUGIN_SECONDS", 0.2)
    user = plugin(mock, command=sys.executable, args=["-c", "import time; time.sleep(600)"])
    with pytest.raises(KubeconfigError, match=r"gave no answer in 0\.2s"):
        await ask_once(mock.kubeconfig(user))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (
            {"command": "./absent", "installHint": "Install\nit."},
            "did not start: No such file or directory. Install it.",
        ),
        ({"args": ["absent"]}, "exited with status 1: cat"),
        ({"args": ["plugin"]}, "printed no ExecCredential"),
        ({}, "neither a token nor a certificate"),
    ],
)
async def test_a_failing_plugin_stops_the_start(mock, fields, message):
    issue(mock)
    with pytest.raises(KubeconfigError, match=message):
        await ask_once(mock.kubeconfig(plugin(mock, **fields)))


@pytest.mark.parametrize(
    ("user", "cluster", "message"),
    [
        (None, {"server": "127.0.0.1"}, "cluster 'test': server must be an https://"),
        (None, {"certificate-authority": "absent.crt"}, r"certificate-authority /.*absent.crt: No such file"),
        (None, {"certificate-authority-data": "?"}, "certificate-authority-data is not base64"),
        (None, {"certificate-authority-data": "YWJj"}, "holds no PEM certificate"),
        (None, {"insecure-skip-tls-verify": "maybe"}, "insecure-skip-tls-verify"),
        ({"client-certificate-data": "YWJj"}, {}, "not a matching, unencrypted pair"),
        ({"token": "two\nlines"}, {}, "not one line"),
        ({"auth-provider": {"name": "oidc"}}, {}, "auth-provider is not supported"),
    ],
)
async def test_a_bad_entry_is_named(mock, user, cluster, message):
    with pytest.raises(KubeconfigError, match=f"kubeconfig {mock.directory}.*{message}"):
        await ask_once(mock.kubeconfig(user, **cluster))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no current-context"),
        (b"a: b\ntoken: hunter2: x", "line 2: not valid YAML"),
        (b"\x80", "not valid YAML"),
        (b"- a", "Expected `object`"),
        (b"current-context: x\ncontexts: [{name: y}]\nusers: null", r"no context is named 'x' \(it has: y\)"),
    ],
)
def test_a_bad_file_is_named_but_not_quoted(tmp_path, content, message):
    (tmp_path / "config").write_bytes(content)
    with pytest.raises(KubeconfigError, match=message) as caught:
        kubeconfig.find_target(tmp_path / "config", None)
    assert "hunter2" not in str(caught.value)


def test_the_first_of_several_files_wins_and_paths_follow_their_own_file(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    paths = [
        tmp_path / "absent",
        write_kubeconfig(tmp_path / "1", {"server": "https://127.0.0.1/one"}, name="a", namespace="team"),
        write_kubeconfig(tmp_path / "2", {"server": "https://127.0.0.1/two"}, name="a"),
        write_kubeconfig(tmp_path / "sub/3", {"server": "https://127.0.0.1/three"}, {"tokenFile": "t"}, name="b"),
    ]
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, paths)))
    current = kubeconfig.find_target(None, None)
    assert (current.cluster.server, current.namespace) == ("https://127.0.0.1/one", "team")
    assert kubeconfig.find_target(None, "b").user.token_file == str(tmp_path / "sub/t")
    assert kubeconfig.find_target(paths[2], None).cluster.server == "https://127.0.0.1/two"
