"""Faults that the seeds found, each as the smallest story that shows it. Seeds themselves shift with every change."""

import asyncio

from nodesmith.api import keys, kinds
from tests.support import manifests as m
from tests.support.checked import violations


def test_a_pod_behind_a_pdb_that_cannot_recover_holds_no_place():
    async def story(stage):
        await asyncio.sleep(900)
        stage.cluster.delete(kinds.NODE_CLAIM, stage.claims[0].name)
        await asyncio.sleep(3000)
        assert len(stage.cluster.provider.machines) == 3

    one_too_many = m.deployment("web", 4, "1", affinity=m.apart_from("web", keys.ZONE))
    assert violations([m.pool(), one_too_many, m.pdb("web", maxUnavailable=1)], story) == []
