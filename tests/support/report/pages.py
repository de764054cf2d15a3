"""A made-up plan of any size, and a browser to open pages in."""

import os
import shutil
from contextlib import contextmanager
from datetime import UTC, datetime
from random import Random

import pytest
from selenium import webdriver

from nodesmith.analysis.plan import result
from nodesmith.api.reasons import Reason
from nodesmith.cluster.totals import CpuAndMemory

_QUIET = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
)


@contextmanager
def chromium():
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in (*_QUIET.split(), *(["no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(executable_path=driver)) as opened:
        yield opened


def made_up_plan(size, mark=""):
    """Every third node is removed and every tenth is held. `mark` goes into every piece of text."""
    random, nodes, moves, blockers = Random(size), [], [], []
    for number in range(size):
        name, cores = f"ip-10-0-{number // 250}-{number % 250}.ec2.internal{mark}", random.choice((2, 4, 8, 16))
        facts = f"pool-{number % 4}{mark}", f"m7i.{cores}x{mark}", f"us-east-1a{mark}", f"on-demand{mark}"
        price, share = cores * 0.05, random.uniform(0.05, 0.9)
        before, after = (result.NodeLoad(30, _amounts(cores * part)) for part in (share, max(share, 0.8)))
        pods = [f"shop/web-{number}-5d8f7c9b6-{replica:05}{mark}" for replica in range(30)]
        why = Reason("NoCheaperOption", f"no cheaper node has room for the 30 pods of node {name}")
        if number % 3 == 0:
            launch = result.PlannedLaunch(f"new-{number}{mark}", *facts, price / 2, pods)
            moves.append(
                result.PlannedMove(
                    f"Underutilized{mark}", [name], [launch], [pods], "proved", price / 2, [], why, pods[:1]
                )
            )
            nodes.append(result.PlannedNode(name, *facts, price, _amounts(cores), before, None, None, []))
            load = result.NodeLoad(30, _amounts(cores * 0.45))
            nodes.append(result.PlannedNode(launch.name, *facts, price / 2, _amounts(cores / 2), None, load, load, []))
            continue
        if number % 10 == 1:
            why = Reason(f"DoNotDisrupt{mark}", f"pod {pods[0]} may not be disrupted", fix=f"let it finish{mark}")
            blockers.append(result.Blocker(why, [name], price, price * (1 - share)))
        nodes.append(result.PlannedNode(name, *facts, price, _amounts(cores), before, after, after, [why]))
    bill = sum(node.price for node in nodes if node.before)
    settled = bill - sum(move.saving for move in moves)
    return result.Plan(
        time=datetime(2026, 1, 6, tzinfo=UTC),
        prices=f"made-up prices{mark}",
        cost=result.Cost(bill, settled, settled, settled * 0.8),
        node_count=result.NodeCounts(size, size, size),
        launches=[move.launches[0] for move in moves[:1]],
        moves=moves,
        later=[],
        complete=True,
        unschedulable=[result.Unschedulable(f"shop/huge{mark}", [Reason("InsufficientResources", f"too large{mark}")])],
        blockers=blockers,
        pools=[],
        types=[],
        nodes=nodes,
        notices=[f"a notice{mark}"],
        waiting=[result.WaitingNode(f"slow{mark}", Reason(f"NotYetWorthMoving{mark}", f"it waits{mark}"), None)],
    )


def _amounts(cores):
    return CpuAndMemory(cores, int(cores * 4 * 2**30))
