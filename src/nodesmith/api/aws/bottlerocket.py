"""Which of the settings in a Bottlerocket class's user data reach the node, and the values that it takes for them."""

import tomllib
from typing import Annotated

from msgspec import Meta, Struct

from nodesmith.api.core.selectors import KEY_PATTERN, VALUE_PATTERN

_NUMBER = r"[0-9]+(\.[0-9]+)?"
_AMOUNT = "[+-]?[0-9.]+(e[0-9]*|[EPTGMK]i?|[numk])?"
_Amount = Annotated[str, Meta(pattern=f"^{_AMOUNT}$")]
_Threshold = Annotated[str, Meta(pattern=rf"^({_AMOUNT}|0*[0-9]{{0,2}}(\.[0-9]*)?%)$")]
_Duration = Annotated[str, Meta(pattern=f"^({_NUMBER}h)?({_NUMBER}m)?({_NUMBER}s)?({_NUMBER}ms)?$", min_length=1)]
_Count = Annotated[int, Meta(ge=0)]


class _StaticPod(Struct, forbid_unknown_fields=True):
    """An entry of `static-pods`."""

    enabled: bool = False
    manifest: str = ""


_NAMES_BY_TYPE: dict[object, str] = {
    bool: """cpu-cfs-quota-enforced device-ownership-from-security-context seccomp-default server-tls-bootstrap
        single-process-oom-kill""",
    int: """container-log-max-files container-log-max-workers event-burst event-qps ids-per-pod kube-api-burst
        kube-api-qps pod-pids-limit registry-burst registry-qps""",
    _Count: "eviction-max-pod-grace-period log-level max-pods",
    str: """api-server cloud-provider cluster-certificate cluster-domain cluster-name cpu-manager-policy
        hostname-override-source memory-manager-policy topology-manager-policy topology-manager-scope""",
    int | str: "image-gc-high-threshold-percent image-gc-low-threshold-percent",
    str | list[str]: "cluster-dns-ip",
    list[str]: "allowed-unsafe-sysctls cpu-manager-policy-options",
    _Amount: "container-log-max-size",
    _Duration: """container-log-monitor-interval cpu-manager-reconcile-period shutdown-grace-period
        shutdown-grace-period-for-critical-pods""",
    dict[str, _Amount]: "kube-reserved system-reserved",
    dict[str, _Threshold]: "eviction-hard eviction-soft",
    dict[str, _Duration]: "eviction-soft-grace-period",
    dict[Annotated[str, Meta(pattern=KEY_PATTERN)], Annotated[str, Meta(pattern=VALUE_PATTERN)]]: "node-labels",
    dict[str, _StaticPod]: "static-pods",
    dict: "credential-providers node-taints topology-manager-policy-options",
}
KUBERNETES_SETTINGS = {name: type_ for type_, names in _NAMES_BY_TYPE.items() for name in names.split()}
"""Those that Karpenter passes on. One unknown setting, or one bad value, stops Bottlerocket from booting."""
OF_NEWER_KARPENTERS = ("settings.kubernetes.memory-manager-reserved-memory",)
"""Those that only a later Karpenter passes on, so that leaving one out would change the nodes at a takeover."""


def dropped_settings(user_data: str) -> list[str]:
    """Returns the full names of the settings that would be dropped. Malformed TOML has none: validation reports it."""
    try:
        names = tomllib.loads(user_data)["settings"]["kubernetes"].keys()
    except (tomllib.TOMLDecodeError, RecursionError, LookupError, TypeError, AttributeError):
        return []
    return [f"settings.kubernetes.{name}" for name in names if name not in KUBERNETES_SETTINGS]
