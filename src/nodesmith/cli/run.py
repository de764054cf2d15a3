"""`nodesmith run`: its flags. They are Karpenter's, so that a Deployment's values carry over."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import typer

from nodesmith.cli.go_flags import Gates, duration, flag, gates, one_of, switch

KubeconfigOption = Annotated[
    Path | None,
    typer.Option("--kubeconfig", metavar="PATH", help="Else KUBECONFIG, ~/.kube/config or the pod's service account."),
]
ContextOption = Annotated[
    str | None, typer.Option("--context", metavar="NAME", help="The kubeconfig's context, if not its current one.")
]
CatalogueOption = Annotated[
    Path | None, flag("instance-types-file-path", "A catalogue in kwok's format, instead of the built-in one.", "PATH")
]

# Accepted, with nothing behind them: the value that asks for nothing, and what happens instead.
_WITHOUT_EFFECT: dict[str, tuple[object, str]] = {
    "disable_controller_warmup": (True, "a standby reads the cluster only once it leads"),
    "enable_profiling": (False, "there is no /debug/pprof"),
    "memory_limit": (-1, "it tunes Go's garbage collector"),
    "cpu_requests": (1000, "planning uses one thread"),
    "scheduler_config": ("", "default spread constraints are not applied"),
}
_SPOT_TO_SPOT = "SpotToSpotConsolidation"
_GATE_DEFAULTS = {"ReservedCapacity": True} | dict.fromkeys(
    ("NodeRepair", "NodeOverlay", "StaticCapacity", "CapacityBuffer"), False
)


def _port(name: str, meaning: str) -> Any:
    return flag(name, meaning, "PORT", min=0, max=65535)


def _policy(name: str, meaning: str, *choices: str) -> Any:
    return flag(name, meaning, "|".join(choices), one_of(*choices))


def run(
    invocation: typer.Context,
    provider: Annotated[str, typer.Option(metavar="kwok", parser=one_of("kwok"), help="Where nodes come from.")],
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    catalogue: CatalogueOption = None,
    batch_idle: Annotated[
        timedelta, flag("batch-idle-duration", "Plan once no pod has arrived for this long.", "DURATION", duration)
    ] = "1s",  # type: ignore[assignment]  # defaults go through the parser
    batch_max: Annotated[
        timedelta, flag("batch-max-duration", "Plan after this long at the latest.", "DURATION", duration)
    ] = "10s",  # type: ignore[assignment]
    preference_policy: Annotated[
        str, _policy("preference-policy", "Whether pods' preferences shape new nodes.", "Respect", "Ignore")
    ] = "Respect",
    min_values_policy: Annotated[
        str, _policy("min-values-policy", "Whether a pool's minValues must be met.", "Strict", "BestEffort")
    ] = "Strict",
    ignore_dra_requests: Annotated[int, switch("ignore-dra-requests", "Buy nothing for pods with DRA claims.")] = True,
    feature_gates: Annotated[Gates, flag("feature-gates", f"Such as {_SPOT_TO_SPOT}=true.", "LIST", gates)] = "",  # type: ignore[assignment]
    disable_leader_election: Annotated[int, switch("disable-leader-election", "Act without the Lease.")] = False,
    lease_name: Annotated[str, flag("leader-election-name", "The Lease.", "NAME")] = "karpenter-leader-election",
    lease_namespace: Annotated[
        str, flag("leader-election-namespace", "Else the pod's own, the context's or kube-system.", "NAME")
    ] = "",
    qps: Annotated[int, flag("kube-client-qps", "Requests a second to the API server.", "N", min=1, max=10**9)] = 200,
    burst: Annotated[int, flag("kube-client-burst", "Requests that may go at once.", "N", min=1, max=10**9)] = 300,
    metrics_port: Annotated[int, _port("metrics-port", "Serves /metrics.")] = 8080,
    health_probe_port: Annotated[int, _port("health-probe-port", "Serves /healthz and /readyz.")] = 8081,
    bind_address: Annotated[
        str | None, flag("bind-address", "For both ports. Else 127.0.0.1, or every address in a pod.", "ADDRESS")
    ] = None,
    log_level: Annotated[str, _policy("log-level", "The least that is logged.", "debug", "info", "error")] = "info",
    log_paths: Annotated[str, flag("log-output-paths", "stdout, stderr or files, with commas.", "LIST")] = "stdout",
    log_error_paths: Annotated[
        str, flag("log-error-output-paths", "Where a failure to write the log is reported.", "LIST")
    ] = "stderr",
    disable_controller_warmup: Annotated[int, switch("disable-controller-warmup", "", hidden=True)] = True,
    disable_cluster_state_observability: Annotated[
        int, switch("disable-cluster-state-observability", "Serve no gauges for single pods, nodes, claims and pools.")
    ] = False,
    enable_profiling: Annotated[int, switch("enable-profiling", "", hidden=True)] = False,
    memory_limit: Annotated[int, flag("memory-limit", "", "BYTES", hidden=True)] = -1,
    cpu_requests: Annotated[int, flag("cpu-requests", "", "MILLICORES", hidden=True)] = 1000,
    scheduler_config: Annotated[str, flag("scheduler-config", "", "YAML", hidden=True)] = "",
    karpenter_service: Annotated[str, flag("karpenter-service", "", "NAME", hidden=True)] = "",
) -> None:
    """Run the controller.

    It takes Karpenter's flags and environment variables, and warns of any that it does not act on.

    \b
    Examples:
      nodesmith run --provider kwok
      nodesmith run --provider kwok --context staging --instance-types-file-path types.json
      LOG_LEVEL=debug nodesmith run --provider kwok --disable-leader-election=true
    """
    from nodesmith.cli import service
    from nodesmith.cli.logs import json_logger
    from nodesmith.controllers.settings import Settings
    from nodesmith.planning.policy import Policy
    from nodesmith.providers.kwok.catalogue import builtin_types, read_catalogue

    policy = Policy(
        respect_preferences=preference_policy == "Respect",
        strict_min_values=min_values_policy == "Strict",
        ignore_dra_requests=bool(ignore_dra_requests),
        spot_to_spot=feature_gates.get(_SPOT_TO_SPOT, False),
    )
    options = service.Options(
        kubeconfig=kubeconfig,
        context=context,
        qps=qps,
        burst=burst,
        types=read_catalogue(catalogue) if catalogue else builtin_types(),
        settings=Settings(
            batch_idle=batch_idle,
            batch_max=batch_max,
            policy=policy,
            object_gauges=not disable_cluster_state_observability,
        ),
        lease=None if disable_leader_election else service.lease_choice(lease_namespace, lease_name),
        bind_address=bind_address,
        metrics_port=metrics_port,
        health_probe_port=health_probe_port,
        without_effect=dict(_without_effect(invocation.params, feature_gates)),
    )
    with json_logger(log_level, log_paths, log_error_paths) as log:
        raise typer.Exit(service.serve(options, log))


def _without_effect(values: Mapping[str, object], feature_gates: Gates) -> Iterator[tuple[str, str]]:
    for name, (neutral, instead) in _WITHOUT_EFFECT.items():
        if values[name] != neutral:
            yield f"--{name.replace('_', '-')}", instead
    for gate, on in feature_gates.items():
        if gate != _SPOT_TO_SPOT and on != _GATE_DEFAULTS.get(gate):
            why = "this gate is not built" if gate in _GATE_DEFAULTS else "there is no such gate"
            yield f"--feature-gates {gate}={str(on).lower()}", why
