"""Runs a kubeconfig's credential plugin, such as `aws eks get-token`."""

import asyncio
import os
import signal
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from datetime import datetime
from typing import Annotated

import msgspec

from nodesmith.api.meta import Json, Record
from nodesmith.kube.errors import KubeconfigError
from nodesmith.kube.kubeconfig import ExecConfig, KubeconfigCluster

DEADLINE_SECONDS = 30.0


class ExecCredentialStatus(Record, frozen=True):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class _Output(Record, frozen=True):
    status: ExecCredentialStatus


async def run_plugin(plugin: ExecConfig, cluster: KubeconfigCluster) -> ExecCredentialStatus:
    """Raises KubeconfigError."""
    try:
        issued = msgspec.json.decode(await _output(plugin, cluster), type=_Output).status
    except msgspec.DecodeError as error:
        raise _failure(plugin, f"printed no ExecCredential: {error}") from None
    if not (issued.token or (issued.client_certificate_data and issued.client_key_data)):
        raise _failure(plugin, "gave neither a token nor a certificate with its key")
    return issued


async def _output(plugin: ExecConfig, cluster: KubeconfigCluster) -> bytes:
    env = os.environ | {variable.name: variable.value for variable in plugin.env}
    env["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(_request(plugin, cluster)).decode()
    try:
        process = await asyncio.create_subprocess_exec(
            plugin.command, *plugin.args, env=env, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
        )
    except OSError as error:
        raise _failure(plugin, f"did not start: {error.strerror}. {plugin.install_hint}") from None
    try:
        output, complaint = await asyncio.wait_for(process.communicate(), DEADLINE_SECONDS)
    except (TimeoutError, asyncio.CancelledError) as error:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a wrapper script's children too
        await process.wait()
        if isinstance(error, TimeoutError):
            raise _failure(plugin, f"gave no answer in {DEADLINE_SECONDS:g}s") from None
        raise
    if process.returncode:
        raise _failure(plugin, f"exited with status {process.returncode}: {complaint.decode(errors='replace')[-500:]}")
    return output


def _request(plugin: ExecConfig, cluster: KubeconfigCluster) -> Json:
    spec: Json = {"interactive": False}
    if plugin.provide_cluster_info:
        settings = {extension.name: extension.extension for extension in cluster.extensions}
        spec["cluster"] = msgspec.to_builtins(msgspec.structs.replace(cluster, extensions=()))
        spec["cluster"]["config"] = settings.get("client.authentication.k8s.io/exec")
    return {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}


def _failure(plugin: ExecConfig, problem: str) -> KubeconfigError:
    return KubeconfigError(f"the credential plugin {plugin.command} {' '.join(problem.split())}")
