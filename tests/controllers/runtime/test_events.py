import asyncio
from random import Random

import structlog

from nodesmith.api.kinds import NODE
from nodesmith.controllers.runtime.events import MAX_QUEUED, EventWriter
from nodesmith.kube.port import ApiError, NotFound
from nodesmith.sim.loop import VirtualClock, run_virtual
from tests.support.manifests import typed

NODE_A = typed(NODE, {"metadata": {"name": "a", "uid": "1"}})


class EventServer:
    def __init__(self):
        self.events, self.down = {}, False

    async def create(self, _, body):
        if self.down or body["reason"] == "Unwritable":
            raise ApiError("no")
        self.events["{namespace}/{name}".format_map(body["metadata"])] = body

    async def patch(self, _, key, patch):
        if key not in self.events:
            raise NotFound(key)
        self.events[key] |= patch


def written(script):
    server = EventServer()

    async def main():
        events = EventWriter(server, VirtualClock(), Random(0), structlog.wrap_logger(structlog.ReturnLogger(), []))
        running = asyncio.create_task(events.run())
        await script(events, server)
        await asyncio.sleep(100)
        assert not running.done()

    run_virtual(main())
    return list(server.events.values())


def test_a_repeat_is_dropped_for_two_minutes_and_then_counted():
    async def script(events, _):
        for _ in range(4):
            events.warning(NODE, NODE_A, "FailedDraining", "held")
            await asyncio.sleep(50)

    (event,) = written(script)
    assert (event["count"], event["lastTimestamp"]) == (2, "2026-01-06T12:02:30Z")
    assert (event["involvedObject"]["name"], event["source"]["component"]) == ("a", "karpenter")


def test_an_event_that_the_server_has_dropped_is_written_anew():
    async def script(events, server):
        events.normal(NODE, NODE_A, "Said", "once")
        await asyncio.sleep(3600)
        server.events.clear()
        events.normal(NODE, NODE_A, "Said", "once")

    assert [event["count"] for event in written(script)] == [2]


def test_a_flood_is_bounded_and_does_not_crowd_out_a_warning():
    async def script(events, _):
        for number in range(MAX_QUEUED + 50):
            events.normal(NODE, NODE_A, "Routine", str(number))
        events.warning(NODE, NODE_A, "Fault", "look")

    events = written(script)
    assert (events[0]["reason"], len(events)) == ("Fault", MAX_QUEUED + 1)


def test_a_failed_write_does_not_stop_the_next_and_long_messages_are_cut():
    async def script(events, _):
        events.normal(NODE, NODE_A, "Unwritable", "")
        events.normal(NODE, NODE_A, "Long", "x" * 5000)

    assert [len(event["message"]) for event in written(script)] == [1024]


def test_an_event_outlasts_an_outage_and_keeps_its_time():
    async def script(events, server):
        server.down = True
        events.normal(NODE, NODE_A, "Nominated", "there")
        await asyncio.sleep(40)
        server.down = False

    assert [(event["count"], event["lastTimestamp"]) for event in written(script)] == [(1, "2026-01-06T12:00:00Z")]


def test_a_return_to_an_earlier_message_ends_up_as_the_last_word():
    async def script(events, _):
        for place in ("here", "there", "here"):
            events.normal(NODE, NODE_A, "Nominated", place)
            await asyncio.sleep(10)

    last = max(written(script), key=lambda event: event["lastTimestamp"])
    assert (last["message"], last["count"]) == ("here", 2)


def test_what_was_said_over_an_hour_ago_is_forgotten():
    async def script(events, _):
        events.warning(NODE, NODE_A, "FailedDraining", "held")
        await asyncio.sleep(3700)
        events.warning(NODE, NODE_A, "FailedDraining", "held by another")
        events.warning(NODE, NODE_A, "FailedDraining", "held")

    assert [event["count"] for event in written(script)] == [1, 1, 1]
