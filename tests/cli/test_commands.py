import re
import socket
import subprocess
import sys
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

import pytest
import typer
import yaml

from nodesmith.cli.main import app, main
from nodesmith.cli.service import process
from nodesmith.planning.policy import Policy
from nodesmith.providers.bundled import manifests
from nodesmith.providers.host import Flags
from tests.support.kube.mock_api import write_kubeconfig

RUN = ("run", "--provider", "kwok")


@pytest.fixture
def nodesmith(monkeypatch, capfd):
    def call(*args, **env):
        monkeypatch.setattr(sys, "argv", ["nodesmith", *map(str, args)])
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(SystemExit) as caught:
            main()
        return (caught.value.code, *capfd.readouterr())

    return call


@pytest.fixture
def options_of(nodesmith, monkeypatch):
    served = []
    monkeypatch.setattr(process, "serve", lambda options, log: served.append(options) or 0)

    def parse(*args, **env):
        assert nodesmith(*RUN, *args, **env) == (0, "", "")
        return served[-1]

    return parse


def test_version(nodesmith):
    assert nodesmith("--version") == (0, f"nodesmith {version('nodesmith')}\n", "")


def test_crds_read_back_as_they_are(nodesmith):
    status, out, _ = nodesmith("crds")
    assert (status, list(yaml.safe_load_all(out))) == (0, manifests())


@pytest.mark.parametrize("args", [["--help"], ["run", "-h"], []])
def test_help_has_examples_and_imports_nothing_heavy(args):
    command = [sys.executable, "-X", "importtime", "-m", "nodesmith", *args]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "nodesmith run --provider kwok" in done.stdout
    assert imported & {"typer", "aiohttp", "numpy", "structlog", "prometheus_client", "yaml", "rattler"} == {"typer"}


@pytest.mark.parametrize(
    ("args", "env", "elects"),
    [
        ([], {}, True),
        (["--disable-leader-election"], {}, False),
        (["--disable-leader-election=true"], {}, False),
        (["-disable-leader-election=1"], {}, False),
        (["-disable-leader-election", "-log-level", "debug"], {}, False),
        (["--disable-leader-election=F"], {}, True),
        ([], {"DISABLE_LEADER_ELECTION": "True"}, False),
        ([], {"DISABLE_LEADER_ELECTION": ""}, True),
        (["--disable-leader-election=false"], {"DISABLE_LEADER_ELECTION": "true"}, True),
        (["--context", "--disable-leader-election"], {}, True),
    ],
)
def test_booleans_parse_as_in_go(options_of, args, env, elects):
    assert (options_of(*args, **env).lease is not None) == elects


def test_flags_and_their_twins_reach_the_settings(options_of):
    args = ("--batch-idle-duration=1.5s", "--preference-policy", "Ignore", "--ignore-dra-requests=false")
    options = options_of(*args, BATCH_MAX_DURATION="1m30s", MIN_VALUES_POLICY="BestEffort", KUBE_CLIENT_QPS="7")
    assert (options.settings.batch_idle, options.settings.batch_max) == (timedelta(seconds=1.5), timedelta(seconds=90))
    assert options.settings.policy == Policy(False, False, False)
    assert (options.qps, options.burst) == (7, 300)


def test_the_aws_flags_and_their_twins_reach_the_provider(options_of):
    assert options_of().provider.flags == Flags()
    args = ("--cluster-name", "prod", "--isolated-vpc", "--subnet-refresh-interval=5m")
    twins = {"INTERRUPTION_QUEUE": "q", "VM_MEMORY_OVERHEAD_PERCENT": "0.1", "RESERVED_ENIS": "1"}
    assert options_of(*args, **twins, FEATURE_GATES="ReservedCapacity=false").provider.flags == Flags(
        cluster_name="prod",
        isolated_vpc=True,
        subnet_refresh_interval=timedelta(minutes=5),
        interruption_queue="q",
        vm_memory_overhead_percent=0.1,
        reserved_enis=1,
        reserved_capacity=False,
    )


def test_a_dry_run_has_no_lease_and_a_canary_has_its_own(options_of):
    assert options_of("--dry-run").lease is None
    canary = options_of("--canary")
    assert canary.lease.names == ["nodesmith-canary-leader-election"]
    assert (canary.provider.class_kind.group, canary.settings.policy.canary) == ("nodesmith.dev", True)


def test_the_spot_gate_and_the_switch_for_gauges_take_effect(options_of):
    usual = options_of().settings
    assert (usual.policy.spot_to_spot, usual.object_gauges) == (False, True)
    options = options_of("--disable-cluster-state-observability", FEATURE_GATES="SpotToSpotConsolidation=true")
    assert (options.settings.policy.spot_to_spot, options.settings.object_gauges) == (True, False)
    assert options.without_effect == {}


def test_only_settings_that_would_matter_are_reported_as_having_no_effect(options_of):
    usual = "ReservedCapacity=true, SpotToSpotConsolidation=false,"
    assert options_of("--memory-limit", "-1", FEATURE_GATES=usual, KARPENTER_SERVICE="k").without_effect == {}
    noted = options_of("--memory-limit=1000", FEATURE_GATES="NodeRepair=true,Typo=false").without_effect
    assert list(noted) == ["--memory-limit", "--feature-gates Typo=false"]


def test_warm_up_and_profiling_are_off_unless_asked_for(options_of):
    usual, asked = options_of("--log-level="), options_of("--enable-profiling", DISABLE_CONTROLLER_WARMUP="false")
    assert (usual.warm_standby, usual.profiling) == (False, False)
    assert (asked.warm_standby, asked.profiling, asked.without_effect) == (True, True, {})


@pytest.mark.parametrize(
    ("args", "env", "message"),
    [
        (["nonsense"], {}, "No such command 'nonsense'"),
        (["run"], {}, "--provider"),
        (["run", "--provider", "gcp"], {}, "'gcp' is not one of aws, kwok"),
        ([*RUN, "--metrics-prot=1"], {}, "--metrics-port"),
        ([*RUN, "--metrics-port"], {}, "requires an argument"),
        ([*RUN, "--metrics-port=65536"], {}, "--metrics-port"),
        ([*RUN, "--kube-client-qps=0"], {}, "--kube-client-qps"),
        ([*RUN, "--disable-leader-election", "false"], {}, "false"),
        ([*RUN, "--disable-leader-election=yes"], {}, "'yes' is not true or false"),
        ([*RUN, "--batch-max-duration=10"], {}, "'10' is not a duration"),
        ([*RUN, "--batch-max-duration=-1s"], {}, "negative"),
        ([*RUN, "--feature-gates=NodeRepair"], {}, "Name=true"),
        ([*RUN, "--leader-election-name=a/b"], {}, "not a Kubernetes name"),
        ([*RUN, "--canary"], {"LEADER_ELECTION_NAME": "karpenter-leader-election"}, "a canary runs beside Karpenter"),
        ([*RUN, "--vm-memory-overhead-percent=7.5"], {}, "such as 0.075"),
        ([*RUN, "--ami-refresh-interval=30s"], {}, "less than 1m"),
        ([*RUN, "--log-output-paths=/"], {}, "cannot write to /"),
        ([*RUN, "--instance-types-file-path=absent.json"], {}, "absent.json: No such file"),
        ([*RUN, "--kubeconfig=absent\x1b[2J"], {}, r"kubeconfig absent\x1b[2J: No such file"),
        (RUN, {}, "no kubeconfig at"),
        (RUN, {"LOG_LEVEL": "loud"}, "LOG_LEVEL"),
    ],
)
def test_unusable_input_is_one_line_and_status_2(nodesmith, args, env, message):
    status, out, err = nodesmith(*args, **env)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_port_in_use_is_one_line(nodesmith, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        config = write_kubeconfig(tmp_path / "config", {"server": f"https://127.0.0.1:{port}"})
        result = nodesmith(*RUN, "--kubeconfig", config, "--metrics-port=0", "--health-probe-port", port)
    line = f"nodesmith: cannot listen on 127.0.0.1:{port}: Address already in use; choose another --health-probe-port\n"
    assert result == (2, "", line)


def test_the_manual_names_every_flag():
    manual = (Path(__file__).parents[2] / "docs/reference/flags.md").read_text()
    flags = {param.opts[0] for param in typer.main.get_command(app).commands["run"].params}
    assert set(re.findall(r"`(--(?!flag)[a-z-]+)`", manual)) == flags
