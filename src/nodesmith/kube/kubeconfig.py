"""Finds the cluster to talk to, by kubectl's rules: a kubeconfig, or else the pod's own service account."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import Struct, field
from msgspec.structs import replace
from yarl import URL

from nodesmith.api.unstructured import without_nulls
from nodesmith.kube.errors import KubeconfigError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_Part = TypeVar("_Part")


class KubeconfigExtension(Struct, frozen=True):
    """An extension of a kubeconfig's cluster."""

    name: str = ""
    extension: Any = None


class KubeconfigCluster(Struct, frozen=True, rename="kebab", omit_defaults=True):
    """A kubeconfig's cluster: its server, and how that is trusted and reached."""

    server: str = ""
    certificate_authority: str = ""
    certificate_authority_data: str = ""
    insecure_skip_tls_verify: bool = False
    tls_server_name: str = ""
    proxy_url: str = ""
    extensions: tuple[KubeconfigExtension, ...] = ()


class ExecEnvVar(Struct, frozen=True):
    """An environment variable for an exec plugin."""

    name: str
    value: str = ""


class ExecConfig(Struct, frozen=True, rename="camel"):
    """How a kubeconfig's credential plugin is run."""

    command: str
    api_version: str
    args: tuple[str, ...] = ()
    env: tuple[ExecEnvVar, ...] = ()
    provide_cluster_info: bool = False
    install_hint: str = ""


class KubeconfigUser(Struct, frozen=True, rename="kebab"):
    """A kubeconfig's user: its credentials, and whom it impersonates."""

    token: str = ""
    token_file: str = field(default="", name="tokenFile")
    client_certificate: str = ""
    client_certificate_data: str = ""
    client_key: str = ""
    client_key_data: str = ""
    plugin: ExecConfig | None = field(default=None, name="exec")
    as_user: str = field(default="", name="as")
    as_groups: tuple[str, ...] = ()


class _Context(Struct, frozen=True):
    cluster: str = ""
    user: str = ""
    namespace: str = ""


class _Entry(Struct, frozen=True):
    """A named entry, unchecked until it is used, so that a fault in another cluster's does no harm."""

    name: str = ""
    cluster: dict[str, Any] = field(default_factory=dict)
    user: dict[str, Any] = field(default_factory=dict)
    context: dict[str, Any] = field(default_factory=dict)


class _File(Struct, frozen=True, rename="kebab"):
    current_context: str = ""
    clusters: tuple[_Entry, ...] = ()
    users: tuple[_Entry, ...] = ()
    contexts: tuple[_Entry, ...] = ()


@dataclass(frozen=True)
class ConnectionConfig:
    """The cluster to talk to, and the user to be there."""

    source: str  # where this came from, for messages
    cluster: KubeconfigCluster
    user: KubeconfigUser
    namespace: str = ""
    context: str | None = None


def in_pod() -> bool:
    return bool(os.environ.get("KUBERNETES_SERVICE_HOST"))


def own_namespace() -> str:
    """The namespace of the pod that this runs in, if it runs in one."""
    file = SERVICE_ACCOUNT / "namespace"
    return file.read_text().strip() if in_pod() and file.exists() else ""


def find_target(kubeconfig: Path | None, context: str | None) -> ConnectionConfig:
    """The cluster and user that the flags and the environment choose. Raises KubeconfigError."""
    if kubeconfig is not None:
        return _choose({path: _read(path) for path in [kubeconfig.expanduser()]}, context)
    named = [Path(part).expanduser() for part in os.environ.get("KUBECONFIG", "").split(os.pathsep) if part]
    paths = named or [Path.home() / ".kube" / "config"]
    if files := {path: _read(path) for path in paths if os.path.lexists(path)}:
        return _choose(files, context)
    if in_pod() and not named and not context:
        return _service_account()
    raise KubeconfigError(f"no kubeconfig at {' or '.join(map(str, paths))}: give --kubeconfig or set KUBECONFIG")


def _service_account() -> ConnectionConfig:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
    cluster = KubeconfigCluster(server, certificate_authority=str(SERVICE_ACCOUNT / "ca.crt"))
    user = KubeconfigUser(token_file=str(SERVICE_ACCOUNT / "token"))
    return ConnectionConfig("the pod's service account", cluster, user)


def _read(path: Path) -> _File:
    try:
        return _convert(without_nulls(yaml.safe_load(path.read_bytes()) or {}), _File, f"kubeconfig {path}")
    except OSError as error:
        raise KubeconfigError(f"kubeconfig {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a secret
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise KubeconfigError(f"kubeconfig {path}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError):
        raise KubeconfigError(f"kubeconfig {path}: not valid YAML") from None


def _convert(value: Any, type_: type[_Part], where: str) -> _Part:
    try:
        return msgspec.convert(value, type_)
    except msgspec.ValidationError as error:
        raise KubeconfigError(f"{where}: {error}") from None


def _choose(files: dict[Path, _File], name: str | None) -> ConnectionConfig:
    """Resolves a context across the files. The first to set a value or name an entry wins."""
    source = f"kubeconfig {os.pathsep.join(map(str, files))}"
    name = name or next((file.current_context for file in files.values() if file.current_context), None)
    if not name:
        raise KubeconfigError(f"{source}: no current-context is set: choose one with --context")

    def find(section: str, wanted: str) -> tuple[dict[str, Any], Path, str]:
        entries = [(entry, path) for path, file in files.items() for entry in getattr(file, f"{section}s")]
        for entry, path in entries:
            if entry.name == wanted:
                return getattr(entry, section), path.absolute().parent, f"kubeconfig {path}: {section} {wanted!r}"
        known = ", ".join(dict.fromkeys(entry.name for entry, _ in entries)) or "none"
        raise KubeconfigError(f"{source}: no {section} is named {wanted!r} (it has: {known})")

    fields, _, where = find("context", name)
    context = _convert(fields, _Context, where)
    cluster = _cluster(*find("cluster", context.cluster))
    user = _user(*find("user", context.user)) if context.user else KubeconfigUser()
    return ConnectionConfig(f"{source}: context {name!r}", cluster, user, context.namespace, name)


def _cluster(fields: dict[str, Any], folder: Path, where: str) -> KubeconfigCluster:
    cluster = _convert(fields, KubeconfigCluster, where)
    if not _is_web_address(cluster.server):
        raise KubeconfigError(f"{where}: server must be an https:// or http:// URL, not {cluster.server!r}")
    if cluster.proxy_url and not _is_web_address(cluster.proxy_url):
        raise KubeconfigError(f"{where}: proxy-url must be an https:// or http:// URL")
    authority = _beside(folder, cluster.certificate_authority)
    return replace(cluster, server=cluster.server.rstrip("/"), certificate_authority=authority)


def _user(fields: dict[str, Any], folder: Path, where: str) -> KubeconfigUser:
    for unsupported in ("auth-provider", "username", "as-uid", "as-user-extra"):
        if fields.get(unsupported):
            raise KubeconfigError(f"{where}: {unsupported} is not supported: use a token, a certificate or exec")
    user = _convert(fields, KubeconfigUser, where)
    if user.plugin and os.sep in user.plugin.command:
        user = replace(user, plugin=replace(user.plugin, command=_beside(folder, user.plugin.command)))
    paths = ("token_file", "client_certificate", "client_key")
    return replace(user, **{name: _beside(folder, getattr(user, name)) for name in paths})


def _beside(folder: Path, path: str) -> str:
    return path and str(folder / path)


def _is_web_address(text: str) -> bool:
    try:
        url = URL(text)
    except ValueError:
        return False
    return url.scheme in ("http", "https") and bool(url.host)
