"""`simulate` with variants and eviction prices, each run in a process of its own."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nodesmith.api import keys
from nodesmith.cli.variants import named_variants, prices_of
from nodesmith.files.errors import InputError
from nodesmith.files.yaml_documents import dump_documents
from tests.support import manifests as m
from tests.support.sim.simulating import keeping_pool, run, scenario, write_small_catalogue

ON_DEMAND = m.among(keys.CAPACITY_TYPE, keys.ON_DEMAND)
NODES = [{"nodePool": "default", "instanceType": "s4", "count": 2, "age": "1m", "pods": {"deployment/web": 2}}]
RECORD = {"nodes": [{"name": "a", "price": 0.6}], "evictions": [{"at": "5m", "count": 3}]}
BASE = (
    m.node_class(),
    m.pool("default", ON_DEMAND),
    m.deployment("web", 4, "900m"),
    scenario(nodes=NODES, recorded=RECORD),
)


@pytest.fixture
def command(tmp_path):
    (tmp_path / "base.yaml").write_text(dump_documents(BASE))
    (tmp_path / "keeping.yaml").write_text(dump_documents([keeping_pool()]))
    (tmp_path / "bad.yaml").write_text(dump_documents([m.pool(weight="heavy")]))
    catalogue = write_small_catalogue(tmp_path)
    return [sys.executable, "-m", "nodesmith", "simulate", "--instance-types-file-path", catalogue]


def workers_of(process):
    children = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for file in children for pid in file.read_text().split()]


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def test_a_bad_variant_loses_no_other_and_standard_input_serves_all(command, tmp_path):
    arguments = "-f", "-", "--variant", "bad.yaml", "--variant", "calm=keeping.yaml", "--for", "30m", "-o", "json"
    done = subprocess.run(
        [*command, *arguments], input=dump_documents(BASE), cwd=tmp_path, capture_output=True, text=True
    )
    result = json.loads(done.stdout)
    given, bad, calm = result["runs"]
    assert (done.returncode, given["name"], bad["name"], calm["name"]) == (2, "as given", "bad", "calm")
    assert (bad["outcome"], bad["error"].startswith("bad.yaml:")) == (None, True)
    assert done.stderr.splitlines()[-1] == f"nodesmith: the run 'bad' failed: {bad['error']}"
    assert given["outcome"]["cost"]["total"] == run(tmp_path, *BASE, span="30m").cost.total
    assert (calm["outcome"]["cost"]["total"], calm["outcome"]["harm"]["moves"]) == (0.19, 0)
    assert (result["recorded"]["cost"]["total"], result["recorded"]["evictions"]) == (0.3, 3)


def test_input_that_is_bad_for_every_run_is_told_once(command, tmp_path):
    done = subprocess.run([*command, "-f", "bad.yaml", "--eviction-price", "0"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr.count(b"\n")) == (2, b"", 1)
    assert done.stderr.startswith(b"nodesmith: bad.yaml:")


@pytest.mark.parametrize(("price", "moves"), [(0, 2), (5, 0), ("default", 2)])
def test_a_price_replaces_the_pools_own(tmp_path, price, moves):
    pool = m.pool("default", ON_DEMAND, settings={"eviction-price": "0" if price == 5 else "5"})
    assert run(tmp_path, pool, *BASE[2:], span="30m", eviction_price=price).harm.moves == moves


def test_a_killed_run_is_reported_and_a_terminal_sees_a_bar_until_ctrl_c_ends_every_process(command, tmp_path):
    screen, terminal = pty.openpty()
    arguments = "-f", "base.yaml", "--eviction-price", "0", "--jobs", "2", "--for", "8000h"
    with subprocess.Popen(
        [*command, *arguments],
        cwd=tmp_path,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "300"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            os.close(terminal)
            while len(workers := workers_of(process)) < 2:
                assert process.poll() is None
                time.sleep(0.05)
            os.kill(workers[0], signal.SIGKILL)
            seen = b""
            while b"Simulating 2 runs" not in seen or b"lower --jobs" not in seen:
                seen += os.read(screen, 4096)
        finally:
            process.send_signal(signal.SIGINT)
    assert (process.returncode, b"Traceback" in seen) == (-signal.SIGINT, False)
    for _ in range(600):
        if has_ended(workers[1]):
            break
        time.sleep(0.05)
    assert has_ended(workers[1])
    os.close(screen)


@pytest.mark.parametrize(
    ("texts", "named"),
    [
        (["a/spot.yaml.gz", "arm=x.yaml,y.yaml"], {"spot": ["a/spot.yaml.gz"], "arm": ["x.yaml,y.yaml"]}),
        (["a/pools.yaml", "b/pools.yaml"], {"a/pools.yaml": ["a/pools.yaml"], "b/pools.yaml": ["b/pools.yaml"]}),
    ],
)
def test_variants_are_named(texts, named):
    assert named_variants(texts) == named


def test_prices_are_put_in_order_without_repeats():
    assert prices_of(["default, $0.10", "0.1,0"], (0, 0.02)) == [0, 0.02, 0.1, "default"]


@pytest.mark.parametrize(
    ("parse", "texts", "words"),
    [
        (named_variants, ["a=x.yaml", "a=y.yaml"], "two are named 'a'"),
        (named_variants, ["a="], "names no file"),
        *((prices_of, [text], "neither an amount of dollars") for text in ("-1", "nan", "0,,1", "cheap")),
    ],
)
def test_a_bad_variant_or_price_is_refused(parse, texts, words):
    with pytest.raises(InputError, match=words):
        parse(texts)
