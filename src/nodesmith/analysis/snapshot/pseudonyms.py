"""New names that sort as the old ones do, because planners break ties by name."""

from bisect import bisect_left
from collections.abc import Mapping

NODE, POOL, NAMESPACE, KEY = "node", "pool", "namespace", "key"


class Pseudonyms:
    """Every name is first shown to `of`, which only notes it. After `settle`, `of` gives the new ones."""

    def __init__(self) -> None:
        self._names: dict[str, dict[str, str]] = {}

    def of(self, sort: str, name: str) -> str:
        return self._names.setdefault(sort, {}).setdefault(name, name) if name else name

    def settle(self) -> None:
        pools, nodes = self._names.pop(POOL, {}), self._names.pop(NODE, {})
        self._names = {sort: _numbered(sort, names) for sort, names in self._names.items()}
        # A node that a plan adds is named after its pool, so those names must keep their place among the nodes' too.
        added, width = sorted(f"{pool}-new-" for pool in pools), len(str(len(pools)))
        self._names[POOL] = {pool: f"g{rank:0{width}}-pool" for rank, pool in enumerate(sorted(pools), 1)}
        self._names[NODE] = {
            old: f"g{bisect_left(added, old):0{width}}-{new}" for old, new in _numbered("server", nodes).items()
        }


def _numbered(sort: str, names: Mapping[str, str]) -> dict[str, str]:
    stem, width = f"example.com/{KEY}" if sort == KEY else sort, len(str(len(names)))
    ordered = sorted(names, key=lambda name: f"{name}/" if sort == NAMESPACE else name)  # as in `namespace/name`
    return {name: f"{stem}-{rank:0{width}}" for rank, name in enumerate(ordered, 1)}
