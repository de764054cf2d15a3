"""Keeps the cluster's objects in memory while another replica leads, so that taking over needs no long list."""

import asyncio
from collections.abc import Iterable
from typing import Any

from structlog.typing import FilteringBoundLogger

from nodesmith.api import kinds
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Object
from nodesmith.kube.informer import keep_current
from nodesmith.kube.port import KubeApi, Listing
from nodesmith.kube.store import Store

WarmListings = dict[Kind[Object], Listing[Any]]

# A watch may lag behind the last leader's last writes, or behind a pause. So these are always read afresh.
_READ_AFRESH = (kinds.PAUSE_CONFIG_MAP, kinds.NODE_POOL, kinds.NODE_CLAIM, kinds.NODE)


class WarmStandby:
    """It has a store of its own, so no controller and no gauge sees anything before its time."""

    def __init__(
        self, api: KubeApi, class_kind: Kind[Object], more_kinds: Iterable[Kind[Object]], log: FilteringBoundLogger
    ) -> None:
        """Starts the watches."""
        store = Store(class_kind, more_kinds)
        self._store: Store | None = store
        warm = (kind for kind in store.kinds if kind not in (*_READ_AFRESH, class_kind))
        self._watches = {kind: asyncio.create_task(keep_current(api, store, kind, log)) for kind in warm}

    async def stop(self) -> WarmListings:
        """Gives away what it has of each kind whose watch was up."""
        store, watches, self._store, self._watches = self._store, self._watches, None, {}
        listings = {kind: listing for kind in watches if store and (listing := store.listing(kind))}
        for watch in watches.values():
            watch.cancel()
        await asyncio.gather(*watches.values(), return_exceptions=True)
        return listings
