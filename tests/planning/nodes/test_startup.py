import pytest

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node, NodeSpec, NodeStatus
from nodesmith.api.core.taints import CORDON_TAINT, UNREGISTERED_TAINT, Taint
from nodesmith.api.karpenter import ClaimResources, NodeClaim, NodeClaimSpec, NodeClaimStatus
from nodesmith.api.kinds import POD
from nodesmith.api.meta import Condition, ObjectMeta
from nodesmith.planning.nodes.startup import (
    TaintHistory,
    initialization_blocker,
    shortfalls,
    taints_at_registration,
    why_unusable,
)
from tests.support import manifests as m

TEAM = Taint("team", "a", "NoSchedule")
NET, DISK = Taint("net.test/wait", effect="NoExecute"), Taint("disk.test/wait", effect="NoExecute")
STRANGE = Taint("agent.test/not-ready", effect="NoSchedule")
CLAIM = NodeClaim(
    spec=NodeClaimSpec(taints=(TEAM,), startup_taints=(NET, DISK), resources=ClaimResources({"cpu": "1", "gpu": 0})),
    status=NodeClaimStatus(capacity={"cpu": "10", "memory": "8Gi"}),
)
RUNNING = m.typed(POD, m.pod("agent") | {"status": {"phase": "Running"}})
TOLERANT = m.typed(POD, m.pod("waiting", tolerations=[{"operator": "Exists"}]))
ELSEWHERE = m.typed(POD, m.pod("elsewhere", tolerations=[{"operator": "Exists"}], nodeSelector={"far": "away"}))
TOO_BIG = m.typed(POD, m.pod("big", "64", tolerations=[{"operator": "Exists"}]))
BARRED = m.typed(POD, m.pod("barred", tolerations=[{"key": "team", "operator": "Exists"}]))
OTHER_TEAM = m.typed(POD, m.pod("other"))


def node(*taints, ready=True, cpu="10", labels=None):
    status = NodeStatus(
        (Condition("Ready", str(ready)),), {"cpu": cpu, "memory": "1Gi"}, {"cpu": cpu, "memory": "1Gi", "pods": 9}
    )
    return Node(ObjectMeta("n", labels=labels or {}), NodeSpec(taints=taints), status)


@pytest.mark.parametrize(
    ("now", "history", "pods", "expected"),
    [
        pytest.param([], TaintHistory((), True), [RUNNING], {TEAM, NET, DISK}, id="born bare"),
        pytest.param([NET], TaintHistory((NET,), True), [], {TEAM, NET, DISK}, id="born with some"),
        pytest.param([TEAM, DISK], TaintHistory((TEAM, NET, DISK), True), [], {TEAM, DISK}, id="one cleared"),
        pytest.param([], TaintHistory((NET, DISK), True), [], {TEAM}, id="all cleared"),
        pytest.param([], TaintHistory(), [], {TEAM, NET, DISK}, id="found bare"),
        pytest.param([DISK], TaintHistory(), [], {TEAM, DISK}, id="found with one"),
        pytest.param([TEAM], TaintHistory(), [], {TEAM}, id="found with a lasting one"),
        pytest.param([], TaintHistory(), [RUNNING], {TEAM}, id="found bare, after an agent ran"),
        pytest.param([STRANGE], TaintHistory(), [], {STRANGE, TEAM, NET, DISK}, id="others are kept"),
    ],
)
def test_a_startup_taint_is_added_only_if_the_node_cannot_have_had_it(now, history, pods, expected):
    taints = taints_at_registration(CLAIM, node(UNREGISTERED_TAINT, *now), history, pods)
    assert (set(taints), len(taints)) == (expected, len(expected))


def test_a_node_can_opt_out_of_the_claims_taints():
    opted_out = node(UNREGISTERED_TAINT, labels={keys.DO_NOT_SYNC_TAINTS: "true"})
    assert taints_at_registration(CLAIM, opted_out, TaintHistory(complete=True), []) == []


@pytest.mark.parametrize(
    ("subject", "code"),
    [
        (node(NET, ready=False), "NodeNotReady"),
        (node(NET, UNREGISTERED_TAINT), "StartupTaintsExist"),
        (node(Taint("readiness.k8s.io/cni", effect="NoSchedule"), cpu="0"), "KnownEphemeralTaintsExist"),
        (node(cpu="0"), "ResourceNotRegistered"),
        (node(TEAM, STRANGE, CORDON_TAINT), None),
    ],
)
def test_initialization_waits_in_order(subject, code):
    blocker = initialization_blocker(CLAIM, subject)
    assert (blocker and blocker.code) == code


@pytest.mark.parametrize(
    ("subject", "waiting", "named"),
    [
        (node(NET), [], str(NET)),
        (node(STRANGE), [ELSEWHERE, TOO_BIG], str(STRANGE)),
        (node(STRANGE), [TOLERANT, BARRED], str(STRANGE)),
        (node(ready=False), [TOLERANT], "not Ready"),
        (node(NET, STRANGE), [TOLERANT, OTHER_TEAM], str(NET)),
        (node(STRANGE), [TOLERANT, OTHER_TEAM], None),
        (node(TEAM, CORDON_TAINT, Taint("soft", effect="PreferNoSchedule")), [], None),
        (node(NET, labels={keys.INITIALIZED: "true"}), [], None),
    ],
)
def test_an_unusable_node_is_told_by_what_keeps_pods_off_it(subject, waiting, named):
    reason = why_unusable(CLAIM, subject, waiting)
    assert named in reason.message if named else reason is None


def test_only_requested_resources_can_fall_short():
    assert shortfalls(CLAIM, node(cpu="9")) == []
    assert shortfalls(CLAIM, node(cpu="8999m")) == ["expected 10 of cpu, found 8999m"]
