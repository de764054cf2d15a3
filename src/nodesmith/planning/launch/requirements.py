"""Says a set of offerings as a claim's requirements, which list values key by key and allow every combination."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nodesmith.api import keys
from nodesmith.api.core.selectors import Requirement
from nodesmith.cluster.offerings import Ints, Mask
from nodesmith.planning.launch.templates import NodeTemplate

Listed = tuple[Ints, list[Requirement]]
"""The rows that a claim offers, the best first, and the requirements that say them."""


@dataclass(frozen=True)
class RequirementsBuilder:
    """Lists the offerings of one claim."""

    shelf: NodeTemplate
    narrowed: Sequence[str]
    """The keys to list values for."""
    zone_loads: Mapping[str, int]
    most_types: int

    def most_varied(self, open_: Mask, wanted: Sequence[Mask]) -> Listed:
        """Of the ways to list the `wanted` rows, best first, the first that meets minValues or else comes nearest."""
        shelf, ways = self.shelf, []
        for fitting in wanted:
            best = self._best(open_ & fitting)
            for one_market in (False, True):
                offered = open_ & fitting & (self._sharing(shelf.table.offering_keys, best) if one_market else True)
                ways.append(self._deepest(offered, fitting, best))
                if not shelf.shortfall(ways[-1][0]):
                    return ways[-1]
        return max(ways, key=lambda way: sum(shelf.variety(way[0]).values()))

    def _best(self, offered: Mask) -> int:
        """Of the cheapest rows of the newest type, the one in the zone where the pool has least."""
        table, first = self.shelf.table, int(offered.argmax())
        tied = np.flatnonzero(offered & (table.price == table.price[first])).tolist()
        return min(tied, key=lambda r: (-table.rows[r][0].generation, self.zone_loads[table.rows[r][1].zone]))

    def _deepest(self, offered: Mask, fitting: Mask, best: int) -> Listed:
        """Other capacity types are listed too, unless that would leave fewer offerings of the one to be launched."""
        own, candidates = self._sharing([keys.CAPACITY_TYPE], best), self._cheapest_types(offered, best)
        mixed = self._as_lists(candidates, fitting)
        if len(mixed[0]) == len(candidates) or own[candidates].all():
            return mixed
        alone = self._as_lists(self._cheapest_types(offered & own, best), fitting)
        return alone if len(alone[0]) > own[mixed[0]].sum() else mixed

    def _cheapest_types(self, offered: Mask, best: int) -> Ints:
        """The rows of the cheapest types, and of as many more as minValues calls for."""
        table, count, rows = self.shelf.table, self.most_types, np.flatnonzero(offered)
        rows = np.concatenate([[best], rows[rows != best]])
        types = table.type_of[rows]
        first_seen = np.full(len(table.types), len(rows))
        np.minimum.at(first_seen, types, np.arange(len(rows)))
        rank = first_seen.argsort().argsort()[types]
        while count <= rank.max() and self.shelf.shortfall(rows[rank < count]):
            count += 10
        return rows[rank < count]

    def _as_lists(self, rows: Ints, fitting: Mask) -> Listed:
        """Drops rows until every combination of their values fits: types first, and for the best type's sake more."""
        shelf = self.shelf
        names = shelf.table.column(keys.INSTANCE_TYPE).codes  # an overlay may have split a type in two
        while True:
            lists = [requirement for key in self.narrowed if (requirement := self._listing(key, rows))]
            unsafe = shelf.rows & shelf.satisfying(tuple(lists)) & ~fitting
            if not unsafe.any() or len(rows) == 1:
                return rows, lists
            if (own := np.flatnonzero(unsafe & (names == names[rows[0]]))).size:
                safe = self._unlike(int(own[0]), int(rows[0]))[rows]
            else:
                safe = ~np.isin(names[rows], names[unsafe])
            rows = rows[safe] if not safe.all() else rows[:1]

    def _unlike(self, row: int, best: int) -> Mask:
        """All rows but those with this one's capacity type, or else its zone, or whatever tells it from the best."""
        table = self.shelf.table
        for key in (keys.CAPACITY_TYPE, keys.ZONE, *sorted(table.offering_keys)):
            if (codes := table.column(key).codes)[row] != codes[best]:
                return np.asarray(codes != codes[row])
        return np.ones(len(table), dtype=np.bool_)

    def _sharing(self, label_keys: Sequence[str] | frozenset[str], row: int) -> Mask:
        columns = (self.shelf.table.column(key).codes for key in label_keys)
        return np.asarray(np.logical_and.reduce([codes == codes[row] for codes in columns]))

    def _listing(self, key: str, rows: Ints) -> Requirement | None:
        codes, values = self.shelf.table.column(key)
        listed = [values[code] for code in np.flatnonzero(np.bincount(codes[rows])).tolist()]
        if None in listed:
            return Requirement(key, "DoesNotExist") if len(listed) == 1 else None
        return Requirement(key, "In", tuple(sorted(map(str, listed))))
