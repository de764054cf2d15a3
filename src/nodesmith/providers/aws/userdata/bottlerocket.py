"""User data for Bottlerocket: the user's TOML, with our settings written over it."""

import re
import tomllib
from collections.abc import Callable, Mapping
from decimal import Decimal

import msgspec
import tomli_w

from nodesmith.api.aws.bottlerocket import KUBERNETES_SETTINGS
from nodesmith.api.core.duration import parse_duration
from nodesmith.api.meta import Json
from nodesmith.providers.aws.userdata.bootstrap import BootstrapConfig, UserDataError

_RELEASE = re.compile(r"bottlerocket-.*-v([0-9]+)\.([0-9]+)\.")
_KNOWS_WHAT_TO_BIND = (1, 46)


def bottlerocket(bootstrap: BootstrapConfig) -> bytes:
    settings = _own_settings(bootstrap.own_text)
    own = {key: value for key, value in _table(settings, "kubernetes").items() if key in KUBERNETES_SETTINGS}
    labels = _table(own, "node-labels") | dict(bootstrap.labels)
    settings["kubernetes"] = own | _our_settings(bootstrap) | {"node-labels": labels}
    _check(settings["kubernetes"])
    if bootstrap.raid0:
        mount = {"000-mount-instance-storage": _mount_command(bootstrap.image_name)}
        settings["bootstrap-commands"] = _table(settings, "bootstrap-commands") | mount
    return tomli_w.dumps({"settings": settings}, indent=0).encode()


def _check(kubernetes: Json) -> None:
    for name, value in kubernetes.items():
        try:
            msgspec.convert(value, KUBERNETES_SETTINGS[name])
        except msgspec.ValidationError as error:
            setting = f"settings.kubernetes.{name}, from it or from spec.kubelet"
            raise UserDataError(f"Bottlerocket would not boot with {setting}: {error}") from error


def _own_settings(text: str) -> Json:
    try:
        return _table(tomllib.loads(text), "settings")
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserDataError(f"Bottlerocket needs TOML: {error}") from error


def _table(parent: Json, name: str) -> Json:
    if not isinstance(table := parent.get(name, {}), dict):
        raise UserDataError(f"its {name} must be a TOML table")
    return table


def _our_settings(bootstrap: BootstrapConfig) -> Json:
    cluster, kubelet = bootstrap.cluster, bootstrap.kubelet
    taints: dict[str, list[str]] = {}
    for taint in bootstrap.taints:
        taints.setdefault(taint.key, []).append(f"{taint.value}:{taint.effect}")
    high, low = kubelet.image_gc_high_threshold_percent, kubelet.image_gc_low_threshold_percent
    settings = {
        "cluster-name": cluster.name,
        "api-server": cluster.endpoint,
        "cluster-certificate": cluster.ca_bundle or None,
        "cluster-dns-ip": bootstrap.dns_address or None,
        "max-pods": kubelet.max_pods,
        "node-taints": taints,
        "system-reserved": _each(_amount, kubelet.system_reserved),
        "kube-reserved": _each(_amount, kubelet.kube_reserved),
        "eviction-hard": _each(_amount, kubelet.eviction_hard),
        "eviction-soft": _each(_amount, kubelet.eviction_soft),
        "eviction-soft-grace-period": _each(_duration, kubelet.eviction_soft_grace_period),
        "eviction-max-pod-grace-period": kubelet.eviction_max_pod_grace_period,
        # Older releases take these only as strings.
        "image-gc-high-threshold-percent": None if high is None else str(high),
        "image-gc-low-threshold-percent": None if low is None else str(low),
        "cpu-cfs-quota-enforced": kubelet.cpu_cfs_quota,
    }
    return {key: value for key, value in settings.items() if value not in (None, {})}


def _each(rewrite: Callable[[str], str], texts: Mapping[str, str] | None) -> dict[str, str]:
    return {key: rewrite(text) for key, text in (texts or {}).items()}


def _amount(text: str) -> str:
    """Rewrites an amount for Bottlerocket, which takes few exponents and no 100%. To the kubelet, 0% is the same."""
    if re.fullmatch(r"100(\.0*)?%", text):
        return "0%"
    return f"{Decimal(text):f}" if re.fullmatch(r"[0-9]*\.?[0-9]+[eE][+-]?[0-9]{1,2}", text) else text


def _duration(text: str) -> str:
    """Rewrites a duration in seconds. Bottlerocket takes no bare 0, and units only from the largest down."""
    return f"{parse_duration(text).total_seconds():f}".rstrip("0").removesuffix(".") + "s"


def _mount_command(image_name: str) -> Json:
    storage, release = ["apiclient", "ephemeral-storage"], _RELEASE.match(image_name)
    knows = release and (int(release[1]), int(release[2])) >= _KNOWS_WHAT_TO_BIND
    folders = [] if knows else ["--dirs", "/var/lib/containerd", "/var/lib/kubelet", "/var/log/pods"]
    return {"commands": [[*storage, "init"], [*storage, "bind", *folders]], "essential": True, "mode": "always"}
