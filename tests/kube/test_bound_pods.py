"""The read of a node's pods before it is removed."""

import asyncio

import pytest

from nodesmith.kube.client import connect
from tests.support.kube.mock_api import failure, item, page

NODES = [f"node-{number}" for number in range(100)]


class Server:
    """As in 1.30, only a list with a version and no limit is served from the cache."""

    def __init__(self, mock, *, cache_is_fresh):
        self.fresh, self.scans, self.version = cache_is_fresh, 0, 7
        self.pods = [item(f"on-{node}", spec={"nodeName": node}) for node in NODES]
        self.barriers = asyncio.Queue()
        mock.replies += [self.reply] * 500

    async def reply(self, request):
        query, node = request.query, request.query.get("fieldSelector", "").partition("=")[2]
        if query.get("limit") == "1":
            self.barriers.put_nowait(self.version)
            return page(self.pods[0], version=self.version, more="more")
        if "limit" in query or "resourceVersion" not in query:
            self.scans += 1
        elif not self.fresh:
            return failure(504, "Timeout", details={"causes": [{"reason": "ResourceVersionTooLarge"}]})
        return page(*(pod for pod in self.pods if node in ("", pod["spec"]["nodeName"])))


@pytest.mark.parametrize(("fresh", "nodes", "scans"), [(True, NODES, 0), (False, NODES, 1), (False, NODES[:1], 1)])
async def test_nodes_that_go_together_share_one_barrier_and_at_most_one_scan(mock, fresh, nodes, scans):
    server = Server(mock, cache_is_fresh=fresh)
    async with connect(mock.kubeconfig()) as api:
        found = await asyncio.gather(*map(api.pods_on, nodes))
    assert [[pod.name for pod in pods] for pods in found] == [[f"on-{node}"] for node in nodes]
    assert (server.barriers.qsize(), server.scans) == (1, scans)


async def test_a_later_caller_gets_a_later_barrier_whatever_becomes_of_the_first(mock):
    server = Server(mock, cache_is_fresh=True)
    async with connect(mock.kubeconfig()) as api:
        cancelled, first = (asyncio.create_task(api.pods_on(node)) for node in NODES[:2])
        await server.barriers.get()
        server.version += 1
        cancelled.cancel()
        assert len(await api.pods_on(NODES[2])) == len(await first) == 1
    assert (mock.seen[-1].query["resourceVersion"], mock.seen[-1].query["resourceVersionMatch"]) == (
        "8",
        "NotOlderThan",
    )
