"""`nodesmith run --provider aws` on a real control plane, with the chart's rights and the standard policy."""

import asyncio
import os
import subprocess
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

from nodesmith.api import keys
from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.api.kinds import NODE, NODE_CLAIM, POD
from nodesmith.kube.client import connect
from nodesmith.sandbox.running import run_stand_ins
from tests.support.aws.booting import boot_instances
from tests.support.aws.ec2_classes import ec2_class
from tests.support.aws.rig import CLUSTER, SPOT, ec2_event, id_of, karpenters_tags, of_types, tags_by_id
from tests.support.manifests import deployment, pool
from tests.support.processes.chart import apply_chart

CLASS_REF = {"group": EC2_NODE_CLASS.group, "kind": EC2_NODE_CLASS.name, "name": "default"}


@asynccontextmanager
async def running(plane, account, log):
    """Gives an API client, and a function that waits for an async check to hold."""
    installed = apply_chart(plane, {"settings": {"clusterName": CLUSTER, "interruptionQueue": "q"}})
    environment = os.environ | installed.environment | account.environment
    with log.open("w") as output:
        process = subprocess.Popen(installed.command, env=environment, stdout=output, stderr=output)

    async def until(check):
        async with asyncio.timeout(180):
            while not (result := await check()):
                assert process.poll() is None
                assert not any(task.done() and (task.result() or True) for task in tasks)
                await asyncio.sleep(0.5)
        return result

    try:
        async with connect(plane.kubeconfig) as api:
            stand_ins = (
                run_stand_ins(plane, log.with_name("stand-ins.log"), lambda _: False),
                boot_instances(api, account),
            )
            tasks = list(map(asyncio.create_task, stand_ins))
            try:
                yield api, until
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
    finally:
        process.kill()
        process.wait()
        print(log.read_text())  # pytest shows it if the test fails


async def test_launch_interruption_drift_and_collection(fresh_control_plane, account, tmp_path):
    async def settled_on_another_than(before=None):
        """The one claim, once it is all that is left and the pod runs on its node."""
        claims, nodes, pods = [(await api.list(kind)).items for kind in (NODE_CLAIM, NODE, POD)]
        if not (len(claims) == len(nodes) == len(pods) == 1) or (before and claims[0].name == before.name):
            return None
        runs = (pods[0].status.phase, pods[0].spec.node_name) == ("Running", claims[0].status.node_name)
        return runs and "karpenter.k8s.aws/tagged" in claims[0].metadata.annotations and claims[0]

    plane = fresh_control_plane
    eks, send = account.eks_cluster(CLUSTER, plane.minor_version), account.add_queue("q")
    long_ago = datetime.now(UTC) - timedelta(hours=1)
    account.add_instance(karpenters_tags(), LaunchTime=long_ago)
    strangers = account.add_instance(karpenters_tags("other"), LaunchTime=long_ago)
    nodes = pool("default", SPOT, of_types("c5.large", "m5.large"), after="Never", template={"nodeClassRef": CLASS_REF})
    plane.apply(ec2_class(role=eks.role), nodes, deployment("web", 1, "1"))

    async with running(plane, account, tmp_path / "controller.log") as (api, until):
        first = await until(settled_on_another_than)
        assert first.metadata.labels[keys.INSTANCE_TYPE] == "c5.large"
        assert tags_by_id(account).keys() == {id_of(first), strangers}  # the orphan is gone

        send(ec2_event("EC2 Spot Instance Interruption Warning", id_of(first)))
        second = await until(lambda: settled_on_another_than(first))
        offerings = [[c.metadata.labels[key] for key in (keys.INSTANCE_TYPE, keys.ZONE)] for c in (first, second)]
        assert offerings[0] != offerings[1]

        account.publish_images(plane.minor_version, created="2026-02-02")
        # An edit that is no drift by itself, so that the images are read now and not in a minute.
        await api.patch(EC2_NODE_CLASS, "default", {"spec": {"ipPrefixCount": 0}})
        third = await until(lambda: settled_on_another_than(second))
        assert "2026-02-02" in next(i["Name"] for i in account.images if i["ImageId"] == third.status.image_id)
        assert tags_by_id(account).keys() == {id_of(third), strangers}
        assert len(account.launched_with) == 3

    log = (tmp_path / "controller.log").read_text()
    assert "forbidden" not in log.lower()
    assert "Traceback" not in log
