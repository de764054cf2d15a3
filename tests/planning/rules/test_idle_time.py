"""The record of how long a node's room has been unused."""

from datetime import timedelta

import pytest

from nodesmith.api import keys, kinds
from nodesmith.api.annotations import IDLE, IdleRecord
from nodesmith.planning.rules.idle_time import idle_record
from tests.support import manifests as m
from tests.support.cluster import model

HOUR = timedelta(hours=1)
BEFORE = IDLE.entry(IdleRecord(1, 0.25, model.NOW - 6 * HOUR))


@pytest.mark.parametrize(
    ("annotations", "share", "recorded", "hours"),
    [
        ({}, 0.5, 0.5, 0),
        ({keys.IDLE: "{"}, 0.5, 0.5, 0),
        (IDLE.entry(IdleRecord(1, 0.25, model.NOW + HOUR)), 0.55, 0.55, 0),
        (BEFORE, 0.26, 0.25, 6),  # too little to write
        (BEFORE, 0.55, 0.55, 3),  # twice the room, half of it new
        (BEFORE, 0.1, 0.1, 6),
    ],
)
def test_a_change_of_pods_keeps_what_has_been_paid_for_the_room_that_is_still_unused(
    annotations, share, recorded, hours
):
    claim = m.typed(kinds.NODE_CLAIM, model.ready_node("a", annotations=annotations)[0])
    record = idle_record(claim, share, model.NOW)
    assert (record.share, (model.NOW - record.since) / HOUR) == (recorded, pytest.approx(hours, abs=0.001))
