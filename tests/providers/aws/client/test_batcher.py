import asyncio
from random import Random

from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.providers.aws.client import MAX_BATCH_SIZE, RequestBatcher
from tests.support.controllers.world import virtual


async def poll(nodes, seconds):
    """Each node asks every 5 s, as while it terminates. Returns the batches, and the longest wait for an answer."""
    batches, waits, random, loop = [], [], Random(0), asyncio.get_running_loop()

    async def send(keys):
        batches.append(keys)
        return {key: key for key in keys}

    async def ask(key, at):
        await asyncio.sleep(at)
        began = loop.time()
        assert await batcher.ask(key) == key
        waits.append(loop.time() - began)

    batcher = RequestBatcher("test", send, Metrics())
    await asyncio.gather(*(ask(str(n), random.uniform(0, seconds)) for n in range(nodes * seconds // 5)))
    return batches, max(waits)


@virtual
async def test_a_stream_of_requests_makes_few_calls_and_none_waits_long():
    for nodes, calls_a_second in [(10, 2), (100, 2), (500, 1.1), (2000, 2.1)]:
        batches, longest_wait = await poll(nodes, 30)
        assert len(batches) <= 30 * calls_a_second
        assert (longest_wait < 1.01, max(map(len, batches)) <= MAX_BATCH_SIZE) == (True, True)
