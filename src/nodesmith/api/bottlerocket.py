"""Which of the settings in a Bottlerocket class's user data reach the node."""

import re
import tomllib

# One unknown setting stops Bottlerocket from booting. Karpenter passes on only these, so a class may hold others.
KUBERNETES_SETTINGS = re.compile(
    """
    allowed-unsafe-sysctls | api-server | cloud-provider | cluster-(certificate|dns-ip|domain|name)
    | container-log-(max-files|max-size|max-workers|monitor-interval) | cpu-cfs-quota-enforced
    | cpu-manager-(policy|policy-options|reconcile-period) | credential-providers
    | device-ownership-from-security-context | (event|kube-api|registry)-(burst|qps)
    | eviction-(hard|max-pod-grace-period|soft|soft-grace-period) | hostname-override-source | ids-per-pod
    | image-gc-(high|low)-threshold-percent | (kube|system)-reserved | log-level | max-pods | memory-manager-policy
    | node-(labels|taints) | pod-pids-limit | seccomp-default | server-tls-bootstrap
    | shutdown-grace-period(-for-critical-pods)? | single-process-oom-kill | static-pods
    | topology-manager-(policy|policy-options|scope)
    """,
    re.VERBOSE,
)


def dropped_settings(user_data: str) -> list[str]:
    """Their full names. There are none if the text is no TOML of the right shape, which validation reports."""
    try:
        names = tomllib.loads(user_data)["settings"]["kubernetes"].keys()
    except (tomllib.TOMLDecodeError, RecursionError, LookupError, TypeError, AttributeError):
        return []
    return [f"settings.kubernetes.{name}" for name in names if not KUBERNETES_SETTINGS.fullmatch(name)]
