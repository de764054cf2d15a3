"""Keeps the store current by listing each kind once and then watching it, for a leader or for a standby."""

import asyncio
from collections.abc import Iterable
from typing import Any, Generic

from structlog.typing import FilteringBoundLogger

from nodesmith.api import kinds
from nodesmith.api.kinds import JOB, PAUSE_CONFIG_MAP, Kind, T
from nodesmith.api.meta import Object
from nodesmith.api.pause import denied
from nodesmith.kube.port import ApiError, Expired, KubeApi, Listing, NotFound
from nodesmith.kube.store import Store

FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 15.0
STEADY_SECONDS = 1.0  # a watch that ends sooner is not reopened at once, or a broken proxy would make us spin
WarmListings = dict[Kind[Object], Listing[Any]]
# A watch may lag behind the last leader's last writes, or behind a pause. So these are always read afresh.
_READ_AFRESH = (kinds.PAUSE_CONFIG_MAP, kinds.NODE_POOL, kinds.NODE_CLAIM, kinds.NODE)


async def keep_current(
    api: KubeApi, store: Store, kind: Kind[T], log: FilteringBoundLogger, known: Listing[T] | None = None
) -> None:
    """Runs until cancelled, whatever the API server does. `known` takes the place of the first list."""
    informer = _Informer(api, store, kind, log.bind(kind=kind.name))
    if known is not None:
        informer.take(known)
        del known  # or its objects would be kept for as long as the watch runs
    try:
        await informer.run()
    finally:
        store.lost_watch(kind)


class _Informer(Generic[T]):
    def __init__(self, api: KubeApi, store: Store, kind: Kind[T], log: FilteringBoundLogger) -> None:
        self._api, self._store, self._kind, self._log = api, store, kind, log
        self._version: str | None = None
        self._delay = FIRST_RETRY_SECONDS
        self._complained = self._forbidden = False

    def take(self, listing: Listing[T]) -> None:
        self._store.replace(self._kind, listing)
        self._version = listing.version

    async def run(self) -> None:
        while True:
            try:
                if await self._follow():
                    continue
            except ApiError as error:
                if error.status == 403 and self._kind in (PAUSE_CONFIG_MAP, JOB, *kinds.FOR_DETACHING):
                    await self._do_without(error)
                    continue
                self._store.lost_watch(self._kind)
                self._note(error)
            if self._delay > FIRST_RETRY_SECONDS:
                self._store.lost_watch(self._kind)
            await asyncio.sleep(self._delay)
            self._delay = min(2 * self._delay, LONGEST_RETRY_SECONDS)

    async def _follow(self) -> bool:
        """Follows one stream to its end, and says whether the next may be opened at once."""
        far_behind = self._complained and self._version is not None and self._delay == LONGEST_RETRY_SECONDS
        if self._version is None:
            self.take(await self._list())
        assert self._version is not None
        loop = asyncio.get_running_loop()
        accepted = None
        try:
            async for event in self._api.watch(self._kind, self._version):
                if far_behind:  # the store would count as current before the stream had replayed the outage
                    self._version = None
                    return True
                if accepted is None:
                    accepted = loop.time()
                    self._note_recovery()
                self._store.apply(self._kind, event)
                self._version = event.object.metadata.resource_version
        finally:
            steady = accepted is not None and loop.time() - accepted >= STEADY_SECONDS
            if steady:
                self._delay = FIRST_RETRY_SECONDS
        return steady

    async def _list(self) -> Listing[T]:
        listing = await self._api.list(self._kind)
        if self._forbidden:  # with the right to list alone, the objects would come and go at every try
            async for _ in self._api.watch(self._kind, listing.version):
                break
        return listing

    async def _do_without(self, error: ApiError) -> None:
        """Goes on without a kind that a narrower role may not watch. Launches go on too."""
        if self._kind is PAUSE_CONFIG_MAP:  # an unreadable one counts as a pause
            self._store.assume(PAUSE_CONFIG_MAP, denied(str(error)))
        else:
            if self._kind is JOB and not self._forbidden:  # each Job's pod is taken to have no retry left
                message = "not allowed to watch Jobs, so every pod of a Job holds its node against consolidation"
                fix = "grant get, list and watch on jobs.batch in a ClusterRole"
                self._log.warning(message, error=str(error), fix=fix)
            self._store.do_without(self._kind)
            self._forbidden = True
        self._version, self._complained = None, True
        await asyncio.sleep(LONGEST_RETRY_SECONDS)

    def _note(self, error: ApiError) -> None:
        if isinstance(error, Expired | NotFound):
            self._version = None
        if isinstance(error, Expired):
            self._log.debug("watch expired, listing again")
            return
        self._complained = True
        resource = ".".join(filter(None, (self._kind.plural, self._kind.group)))
        if isinstance(error, NotFound):
            fix = f"install the CRD {resource}: nodesmith crds | kubectl apply --server-side -f -"
            self._log.error("the cluster does not serve this kind, retrying", error=str(error), fix=fix)
        elif error.status == 403:
            fix = f"grant get, list and watch on {resource} in a ClusterRole"
            self._log.error("not allowed to watch this kind, retrying", error=str(error), fix=fix)
        else:
            self._log.warning("could not watch, retrying", error=str(error))

    def _note_recovery(self) -> None:
        if self._complained:
            self._complained = self._forbidden = False
            self._log.info("watching again")


class WarmStandby:
    """A standby replica's own watch cache, which spares it a long list when it takes over. No controller sees it."""

    def __init__(
        self, api: KubeApi, class_kind: Kind[Object], more_kinds: Iterable[Kind[Object]], log: FilteringBoundLogger
    ) -> None:
        """Starts the watches."""
        store = Store(class_kind, more_kinds)
        self._store: Store | None = store
        warm = (kind for kind in store.kinds if kind not in (*_READ_AFRESH, class_kind))
        self._watches = {kind: asyncio.create_task(keep_current(api, store, kind, log)) for kind in warm}

    async def stop(self) -> WarmListings:
        """Stops the watches, and returns the objects of each kind whose watch was up."""
        store, watches, self._store, self._watches = self._store, self._watches, None, {}
        listings = {kind: listing for kind in watches if store and (listing := store.listing(kind))}
        for watch in watches.values():
            watch.cancel()
        await asyncio.gather(*watches.values(), return_exceptions=True)
        return listings
