"""A real control plane whose nodes are the mock account's instances."""

import asyncio
from contextlib import contextmanager, suppress
from threading import Thread

from nodesmith.api.aws.ec2 import EC2_NODE_CLASS
from nodesmith.kube.client import connect
from nodesmith.sandbox.running import run_stand_ins
from tests.support.aws.booting import boot_instances
from tests.support.aws.rig import of_types
from tests.support.manifests import pool


def ec2_pool(name="default", **options):
    class_ref = {"group": EC2_NODE_CLASS.group, "kind": EC2_NODE_CLASS.name, "name": "default"}
    return pool(name, of_types("c5.large", "m5.large"), template={"nodeClassRef": class_ref}, **options)


@contextmanager
def instances_joining(plane, account):
    """Plays each instance's boot and its kubelet, on a thread."""
    done = False

    async def play():
        async with connect(plane.kubeconfig) as api:
            booting = asyncio.create_task(boot_instances(api, account))
            await run_stand_ins(plane, plane.directory / "stand-ins.log", lambda _: done or booting.done())
            booting.cancel()
            with suppress(asyncio.CancelledError):
                await booting

    thread = Thread(target=lambda: asyncio.run(play()))
    thread.start()
    try:
        yield
    finally:
        done = True
        thread.join()
