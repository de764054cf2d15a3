import pytest

from nodesmith.api import keys
from tests.support import manifests as m
from tests.support.controllers.world import World, virtual

UNTIL, ELAPSED, INVALID = "DoNotDisruptUntil", "DoNotDisruptGracePeriodElapsed", "InvalidDoNotDisruptAnnotation"


def said(world):
    return [reason for reason in (UNTIL, ELAPSED, INVALID) for _ in world.events(reason)]


@pytest.mark.parametrize(
    ("text", "reasons"),
    [("true", []), ("false", []), ("1h", [UNTIL]), ("True", [INVALID]), ("-5m", [INVALID]), ("", [INVALID])],
)
@virtual
async def test_each_form(text, reasons):
    world = World(m.pod("web", annotations={keys.DO_NOT_DISRUPT: text}))
    await world.run(minutes=10)
    assert said(world) == reasons


@virtual
async def test_the_end_of_a_protection_is_told_once():
    world = World(m.pod("web", annotations={keys.DO_NOT_DISRUPT: "5m"}))
    await world.run(minutes=5)
    assert said(world) == [UNTIL]
    await world.run(minutes=1)
    await world.restart()
    await world.run(minutes=5)
    assert said(world) == [UNTIL, ELAPSED]
