"""Turns a kubeconfig's user into headers and a TLS context, runs its exec plugin, and keeps them fresh."""

import asyncio
import base64
import math
import os
import signal
import ssl
import tempfile
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec.structs import replace

from nodesmith.api.meta import Json, Record
from nodesmith.kube.errors import KubeconfigError
from nodesmith.kube.kubeconfig import ConnectionConfig, ExecConfig, KubeconfigCluster, find_target

PLUGIN_SECONDS = 30.0
REREAD_SECONDS = 60.0  # the kubelet rotates a pod's token in place
RENEW_AHEAD_SECONDS = 60.0
PAUSE_SECONDS = 2.0  # between tries that don't help, so that a burst of requests is not a burst of plugin runs


class ExecCredentialStatus(Record, frozen=True):
    """The token or certificate that an exec plugin issued."""

    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _Output(Record, frozen=True):
    status: ExecCredentialStatus


async def run_plugin(plugin: ExecConfig, cluster: KubeconfigCluster) -> ExecCredentialStatus:
    """Runs a credential plugin, such as `aws eks get-token`. Raises KubeconfigError."""
    try:
        issued = msgspec.json.decode(await _plugin_output(plugin, cluster), type=_Output).status
    except msgspec.DecodeError as error:
        raise _plugin_failure(plugin, f"printed no ExecCredential: {error}") from None
    if not (issued.token or (issued.client_certificate_data and issued.client_key_data)):
        raise _plugin_failure(plugin, "gave neither a token nor a certificate with its key")
    return issued


async def _plugin_output(plugin: ExecConfig, cluster: KubeconfigCluster) -> bytes:
    env = os.environ | {variable.name: variable.value for variable in plugin.env}
    env["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(_plugin_request(plugin, cluster)).decode()
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command, *plugin.args, env=env, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
        )
    except OSError as error:
        raise _plugin_failure(plugin, f"did not start: {error.strerror}. {plugin.install_hint}") from None
    try:
        output, complaint = await asyncio.wait_for(process.communicate(), PLUGIN_SECONDS)
    except (TimeoutError, asyncio.CancelledError) as error:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a wrapper script's children too
        await process.wait()
        if isinstance(error, TimeoutError):
            raise _plugin_failure(plugin, f"gave no answer in {PLUGIN_SECONDS:g}s") from None
        raise
    if process.returncode:
        said = complaint.decode(errors="replace")[-500:]
        raise _plugin_failure(plugin, f"exited with status {process.returncode}: {said}")
    return output


def _plugin_request(plugin: ExecConfig, cluster: KubeconfigCluster) -> Json:
    spec: Json = {"interactive": False}
    if plugin.provide_cluster_info:
        settings = {extension.name: extension.extension for extension in cluster.extensions}
        spec["cluster"] = msgspec.to_builtins(replace(cluster, extensions=()))
        spec["cluster"]["config"] = settings.get("client.authentication.k8s.io/exec")
    return {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}


def _plugin_failure(plugin: ExecConfig, problem: str) -> KubeconfigError:
    return KubeconfigError(f"the credential plugin {plugin.command} {' '.join(problem.split())}")


@dataclass(frozen=True)
class ClientIdentity:
    """The headers and TLS context that authenticate a request."""

    headers: tuple[tuple[str, str], ...]
    tls: ssl.SSLContext


class Credentials:
    """The client's credentials, renewed as they expire. Call `load` before anything else."""

    _identity: ClientIdentity

    def __init__(self, kubeconfig: Path | None, context: str | None) -> None:
        self.target = find_target(kubeconfig, context)
        self._kubeconfig = kubeconfig
        self._renewal: asyncio.Task[None] | None = None
        self._renew_at = self._reload_at = -math.inf
        self._failure = ""
        self._tls: dict[tuple[bytes, bytes, bytes], ssl.SSLContext] = {}

    async def load(self) -> None:
        """Reads the kubeconfig and signs in. Raises KubeconfigError."""
        # The context is the one that we started with: `kubectl config use-context` must not move a running controller.
        target = find_target(self._kubeconfig, self.target.context)
        if target.cluster.server != self.target.cluster.server:
            raise KubeconfigError(f"{target.source}: it now names another server; restart to use that one")
        try:
            self._identity, seconds = await self._sign_in(target)
        except KubeconfigError as error:
            raise KubeconfigError(f"{target.source}: {error}") from None
        self._renew_at = asyncio.get_running_loop().time() + seconds

    def current(self) -> ClientIdentity:
        """The identity to use now. It is renewed in the background, so a slow plugin holds up no request."""
        if asyncio.get_running_loop().time() >= self._renew_at:
            self._renew()
        return self._identity

    async def after_rejection(self, rejected: ClientIdentity) -> ClientIdentity:
        """What to try after a 401. Raises KubeconfigError."""
        if self._identity == rejected and (self._renewal or asyncio.get_running_loop().time() >= self._reload_at):
            await asyncio.shield(self._renew())
        if self._identity == rejected and self._failure:
            raise KubeconfigError(self._failure)
        return self._identity

    async def close(self) -> None:
        if self._renewal:
            self._renewal.cancel()
            await asyncio.wait([self._renewal])

    def _renew(self) -> asyncio.Task[None]:
        self._renewal = self._renewal or asyncio.create_task(self._try_to_load())
        return self._renewal

    async def _try_to_load(self) -> None:
        loop, before = asyncio.get_running_loop(), self._identity
        try:
            await self.load()
            self._failure = ""
        except KubeconfigError as error:
            self._failure, self._renew_at = str(error), loop.time() + PAUSE_SECONDS
        finally:
            self._renewal = None
            self._reload_at = loop.time() + (PAUSE_SECONDS if self._identity == before else 0)

    async def _sign_in(self, target: ConnectionConfig) -> tuple[ClientIdentity, float]:
        """The identity, and the seconds until it should be renewed."""
        cluster, user = target.cluster, target.user
        headers = [("Impersonate-User", user.as_user)] if user.as_user else []
        headers += [("Impersonate-Group", group) for group in user.as_groups]
        if not cluster.server.lower().startswith("https:"):  # as kubectl does, send no secret in the clear
            return ClientIdentity(tuple(headers), self._context(b"", b"", b"")), math.inf
        authority = authority_of(cluster)
        certificate = _content("client-certificate", user.client_certificate_data, user.client_certificate)
        key = _content("client-key", user.client_key_data, user.client_key)
        token = _content("tokenFile", "", user.token_file).decode(errors="replace") or user.token
        seconds = REREAD_SECONDS
        if user.plugin and not (token or certificate):
            inline = base64.b64encode(authority).decode()
            cluster = replace(cluster, certificate_authority="", certificate_authority_data=inline)
            issued = await run_plugin(user.plugin, cluster)
            certificate, key = issued.client_certificate_data.encode(), issued.client_key_data.encode()
            token, seconds = issued.token, _seconds_to_keep(issued)
        if token := token.strip():
            if not (token.isascii() and token.isprintable()):
                raise KubeconfigError("the token is not one line of ASCII text")
            headers.append(("Authorization", f"Bearer {token}"))
        return ClientIdentity(tuple(headers), self._context(authority, certificate, key)), seconds

    def _context(self, authority: bytes, certificate: bytes, key: bytes) -> ssl.SSLContext:
        # Connections are pooled by context, so a new one is made only when a certificate has changed.
        material = (authority, certificate, key)
        if material not in self._tls:
            self._tls = {material: _tls_context(*material, verify=not self.target.cluster.insecure_skip_tls_verify)}
        return self._tls[material]


def _seconds_to_keep(issued: ExecCredentialStatus) -> float:
    if issued.expiration_timestamp is None:
        return math.inf
    left = (issued.expiration_timestamp - datetime.now(UTC)).total_seconds()
    return max(left - RENEW_AHEAD_SECONDS, left / 2, PAUSE_SECONDS)


def authority_of(cluster: KubeconfigCluster) -> bytes:
    """The CA by which the API server is trusted, if one is named. Raises KubeconfigError."""
    return _content("certificate-authority", cluster.certificate_authority_data, cluster.certificate_authority)


def _content(name: str, data: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes() if path and not data else base64.b64decode("".join(data.split()), validate=True)
    except OSError as error:
        raise KubeconfigError(f"{name} {path}: {error.strerror}") from None
    except ValueError:
        raise KubeconfigError(f"{name}-data is not base64") from None


def _tls_context(authority: bytes, certificate: bytes, key: bytes, *, verify: bool) -> ssl.SSLContext:
    # Not create_default_context: from Python 3.13 that refuses the CAs of many older clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif authority:
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # Go trusts an intermediate CA that is given as the root
        try:
            context.load_verify_locations(cadata=authority.decode("ascii", errors="ignore"))
        except (ssl.SSLError, ValueError):
            raise KubeconfigError("certificate-authority holds no PEM certificate") from None
    else:
        context.load_default_certs()
    if certificate or key:
        try:
            with tempfile.NamedTemporaryFile(buffering=0) as file:  # ssl takes keys only from files
                file.write(certificate + b"\n" + key)
                context.load_cert_chain(file.name, password="")
        except ssl.SSLError:
            raise KubeconfigError("client-certificate and client-key are not a matching, unencrypted pair") from None
        except OSError as error:
            raise KubeconfigError(f"a client certificate needs a writable TMPDIR: {error.strerror}") from None
    return context
