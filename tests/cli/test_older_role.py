"""`nodesmith run` under a role that may neither read Jobs nor update its Lease."""

import re

from tests.cli.test_run import CLAIM, MANUAL
from tests.support import manifests
from tests.support.processes.controller_process import acting_as, eventually


def test_leader_standby_and_dry_run_work_without_jobs_and_pick_them_up_later(start, control_plane, tmp_path):
    rules = re.search(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    older = re.sub(r".*resources: \[jobs\].*\n", "", rules).replace("create, update, patch]", "create, patch]")
    control_plane.kubectl("apply", "-f", "-", stdin=older)
    control_plane.apply(manifests.node_class(), manifests.pool(), CLAIM)
    config = acting_as("nodesmith", control_plane, tmp_path)
    leader = start(config)
    leader.logs("became the leader")
    all_three = leader, start(config, "--disable-controller-warmup=false"), start(config, "--dry-run")
    for controller in all_three:
        assert controller.logs("not allowed to watch Jobs")["level"] == "WARN"
        eventually(lambda controller=controller: controller.get("/readyz")[0] == 200)
    eventually(lambda: control_plane.kubectl("get", "nodes", "-l", "karpenter.sh/registered=true", "-o=name"))

    control_plane.kubectl("apply", "-f", "-", stdin=rules)
    for controller in all_three:
        assert controller.logs("watching again")["kind"] == "Job"
        assert sum("not allowed to watch" in line["message"] for line in controller.lines()) == 1
    assert leader.stop() == (0, "stopped")
