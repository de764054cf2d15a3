"""An API under test, with a namespace of its own. The tests play kubelet, as neither side has one for their pods."""

import asyncio
import inspect

from nodesmith.api import kinds
from nodesmith.kube.port import NotFound
from tests.support import manifests

NO_NODE = "no-such-node"


def contract(test):
    """Turns `async def test(s, ...)` into a test of both APIs."""

    def run(run_contract, **cases):
        run_contract(lambda subject: test(subject, **cases))

    first, *rest = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([first.replace(name="run_contract"), *rest])
    return run


class Subject:
    def __init__(self, api, name):
        self.api, self.name = api, name

    async def create(self, kind, manifest, **metadata):
        """An object outside namespaces takes the namespace's name."""
        place = {"namespace": self.name} if kind.namespaced else {"name": self.name}
        return await self.api.create(kind, manifest | {"metadata": manifest.get("metadata", {}) | place | metadata})

    async def pod(self, name="p", metadata=None, **options):
        return await self.create(kinds.POD, manifests.pod(name, schedulerName="nobody", **options), **metadata or {})

    async def running_pod(self, name="p", *, ready=True, **options):
        return await self.start(await self.pod(name, nodeName=NO_NODE, **options), ready=ready)

    async def start(self, pod, *, ready=True, phase="Running"):
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": str(ready)}]}
        return await self.api.patch(kinds.POD, pod.key, {"status": status}, status=True)

    async def claim(self, **metadata):
        spec = {"nodeClassRef": manifests.CLASS_REF, "requirements": []}
        return await self.create(kinds.NODE_CLAIM, {"spec": spec}, **metadata)

    async def pods(self):
        return [pod for pod in (await self.api.list(kinds.POD)).items if pod.metadata.namespace == self.name]

    async def find(self, kind, key):
        try:
            return await self.api.get(kind, key)
        except NotFound:
            return None

    async def until(self, read, holds):
        for _ in range(300):
            if holds(found := await read()):
                return found
            await asyncio.sleep(0.1)
        raise AssertionError(f"still {found}")

    async def gone(self, kind, key):
        await self.until(lambda: self.find(kind, key), lambda found: found is None)

    async def budget(self, app, healthy, **limit):
        """A budget, once its controller has counted this many healthy pods."""
        pdb = await self.create(kinds.PDB, manifests.pdb(app, **limit))
        return await self.until(
            lambda: self.api.get(kinds.PDB, pdb.key),
            lambda found: found.status.observed_generation and found.status.current_healthy == healthy,
        )
