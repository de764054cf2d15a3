"""The commands that run the controller. `run` has Karpenter's flags, so that a Deployment's values carry over."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from datetime import timedelta
from typing import Annotated, Any

import typer

from nodesmith.cli import options
from nodesmith.cli.flags import FeatureGates, duration, flag, interval, one_of, share, switch

# Accepted, with nothing behind them: the value that asks for nothing, and what happens instead.
_WITHOUT_EFFECT: dict[str, tuple[object, str]] = {
    "memory_limit": (-1, "it tunes Go's garbage collector"),
    "cpu_requests": (1000, "planning uses one thread"),
    "scheduler_config": ("", "Karpenter 1.14 has no such flag, and default spread constraints are not applied"),
}
_MANIFESTS = "Manifests to apply: a file, a folder or -. Repeatable."


def _port(name: str, meaning: str) -> Any:
    return flag(name, meaning, "PORT", min=0, max=65535)


def _log_level(text: str) -> str:
    return one_of("debug", "info", "error")(text or "info")


def run(
    invocation: typer.Context,
    provider: Annotated[str, typer.Option(metavar="aws|kwok", help="Where nodes come from.")],
    kubeconfig: options.Kubeconfig = None,
    context: options.Context = None,
    dry_run: Annotated[int, switch("dry-run", "Change nothing: log what would be done, and export its cost.")] = False,
    canary: Annotated[
        int, switch("canary", "Beside Karpenter, serve only pools whose class is in the group nodesmith.dev.")
    ] = False,
    catalogue: options.Catalogue = None,
    batch_idle: Annotated[
        timedelta, flag("batch-idle-duration", "Plan once no pod has arrived for this long.", "DURATION", duration)
    ] = "1s",  # type: ignore[assignment]  # defaults go through the parser
    batch_max: Annotated[
        timedelta, flag("batch-max-duration", "Plan after this long at the latest.", "DURATION", duration)
    ] = "10s",  # type: ignore[assignment]
    preference_policy: options.PreferencePolicy = "Respect",
    min_values_policy: options.MinValuesPolicy = "Strict",
    ignore_dra_requests: options.IgnoreDra = True,
    feature_gates: options.Gates = "",  # type: ignore[assignment]
    disable_leader_election: Annotated[int, switch("disable-leader-election", "Act without the Lease.")] = False,
    lease_name: Annotated[
        str | None, flag("leader-election-name", "The Lease. Else Karpenter's, or a canary's own.", "NAME")
    ] = None,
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
    log_level: Annotated[str, flag("log-level", "The least that is logged.", "debug|info|error", _log_level)] = "info",
    log_paths: Annotated[str, flag("log-output-paths", "stdout, stderr or files, with commas.", "LIST")] = "stdout",
    log_error_paths: Annotated[
        str, flag("log-error-output-paths", "Where a failure to write the log is reported.", "LIST")
    ] = "stderr",
    cluster_name: Annotated[str, flag("cluster-name", "aws: the cluster's name. Required.", "NAME")] = "",
    cluster_endpoint: Annotated[str, flag("cluster-endpoint", "aws: where nodes join. Else EKS is asked.", "URL")] = "",
    cluster_ca_bundle: Annotated[
        str, flag("cluster-ca-bundle", "aws: the CA that nodes trust. Else the API server's.", "BASE64")
    ] = "",
    interruption_queue: Annotated[
        str, flag("interruption-queue", "aws: the SQS queue of interruption notices.", "NAME")
    ] = "",
    vm_memory_overhead_percent: Annotated[
        float, flag("vm-memory-overhead-percent", "aws: the share of memory that a node never sees.", "SHARE", share)
    ] = 0.075,
    reserved_enis: Annotated[int, flag("reserved-enis", "aws: interfaces that hold no pods.", "N", min=0)] = 0,
    ami_refresh_interval: Annotated[
        timedelta, flag("ami-refresh-interval", "aws: how often images are read.", "DURATION", interval)
    ] = "1m",  # type: ignore[assignment]
    subnet_refresh_interval: Annotated[
        timedelta, flag("subnet-refresh-interval", "aws: how often subnets are read.", "DURATION", interval)
    ] = "1m",  # type: ignore[assignment]
    isolated_vpc: Annotated[int, switch("isolated-vpc", "aws: call no service that lacks a VPC endpoint.")] = False,
    eks_control_plane: Annotated[int, switch("eks-control-plane", "aws: ask EKS for the cluster's details.")] = False,
    disable_dry_run: Annotated[int, switch("disable-dry-run", "aws: validate classes without EC2's dry runs.")] = False,
    enable_zonal_shift: Annotated[int, switch("enable-zonal-shift", "aws: avoid a zone that is shifted away.")] = False,
    disable_controller_warmup: Annotated[
        int, switch("disable-controller-warmup", "With false, a standby keeps the cluster's pods in memory.")
    ] = True,
    disable_cluster_state_observability: Annotated[
        int, switch("disable-cluster-state-observability", "Serve no gauges for single pods, nodes, claims and pools.")
    ] = False,
    enable_profiling: Annotated[int, switch("enable-profiling", "Serve /debug/pprof/ on the metrics port.")] = False,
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
      nodesmith run --provider aws --cluster-name prod --interruption-queue prod
      nodesmith run --provider aws --cluster-name prod --dry-run
      nodesmith run --provider kwok --context staging --instance-types-file-path types.json
      LOG_LEVEL=debug nodesmith run --provider kwok --disable-leader-election=true
    """
    from nodesmith.cli.logs import json_logger
    from nodesmith.cli.service.process import ServiceOptions, lease_choice, serve
    from nodesmith.controllers.runtime.context import Settings
    from nodesmith.planning.policy import RESERVED_CAPACITY, Policy
    from nodesmith.providers.host import Flags
    from nodesmith.providers.kwok.catalogue import read_catalogue
    from nodesmith.providers.loading import ProviderChoice, load_factory

    flags = Flags(
        **{field.name: invocation.params[field.name] for field in fields(Flags) if field.name in invocation.params},
        instance_types=read_catalogue(catalogue) if catalogue else None,
        reserved_capacity=feature_gates.get(RESERVED_CAPACITY, True),
    )
    policy = Policy(canary=flags.canary).with_flags(preference_policy, min_values_policy, ignore_dra_requests)
    service = ServiceOptions(
        kubeconfig=kubeconfig,
        context=context,
        qps=qps,
        burst=burst,
        provider=ProviderChoice(load_factory(provider), flags),
        settings=Settings(
            batch_idle=batch_idle,
            batch_max=batch_max,
            policy=policy.with_gates(feature_gates),
            object_gauges=not disable_cluster_state_observability,
        ),
        lease=None if disable_leader_election or dry_run else lease_choice(lease_namespace, lease_name, flags.canary),
        bind_address=bind_address,
        metrics_port=metrics_port,
        health_probe_port=health_probe_port,
        without_effect=dict(_without_effect(invocation.params, feature_gates)),
        warm_standby=not disable_controller_warmup,
        profiling=bool(enable_profiling),
    )
    with json_logger(log_level, log_paths, log_error_paths) as log:
        raise typer.Exit(serve(service, log))


def _without_effect(values: Mapping[str, object], feature_gates: FeatureGates) -> Iterator[tuple[str, str]]:
    from nodesmith.planning.policy import unknown_gates

    for name, (neutral, instead) in _WITHOUT_EFFECT.items():
        if values[name] != neutral:
            yield f"--{name.replace('_', '-')}", instead
    for gate in unknown_gates(feature_gates):
        yield f"--feature-gates {gate}={str(feature_gates[gate]).lower()}", "there is no such gate"


def sandbox(
    files: Annotated[list[str] | None, options.files_option(_MANIFESTS)] = None,
    catalogue: options.Catalogue = None,
    until_running: Annotated[
        bool, typer.Option("--until-running", help="End once every pod runs, or with status 1 and the reasons.")
    ] = False,
    timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long --until-running waits.", show_default="5m")
    ] = None,
    keep_startup_taints: Annotated[
        bool, typer.Option("--keep-startup-taints", help="Do not lift the pools' startup taints: you play their agent.")
    ] = False,
    kubernetes_version: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="Such as 1.32.", show_default="the programs on PATH, or else 1.34"),
    ] = None,
) -> None:
    """Try pools and workloads on a real Kubernetes control plane on this machine. Nothing is bought.

    \b
    Examples:
      nodesmith sandbox -f examples/shop
      helm template ./chart | nodesmith sandbox -f pools.yaml -f - --until-running
    """
    from nodesmith.cli.commands.sandbox_session import run_sandbox

    status = run_sandbox(files or [], catalogue, until_running, timeout, keep_startup_taints, kubernetes_version)
    raise typer.Exit(status)
