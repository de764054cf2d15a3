"""The warnings of a replay, which are also kept in its record."""

from collections.abc import Callable, Iterable, Sequence

from nodesmith.api.meta import Json
from nodesmith.api.reasons import some


class Notes:
    """Gives each warning once. Where one names only a few of many, `lists` has them all."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.texts: list[str] = []
        self.lists: list[Json] = []

    def add(self, text: str) -> None:
        if text not in self.texts:
            self.texts.append(text)
            self._warn(text)

    def about(self, text: str, names: Iterable[str], hint: str = "") -> None:
        """Says something of these objects, if there are any."""
        if distinct := list(dict.fromkeys(names)):
            if (shown := listed(distinct, "lists")) != ", ".join(distinct):
                self.lists.append({"note": text, "names": distinct})
            self.add(f"{text}: {shown}" + f"; {hint}" * bool(hint))


def listed(names: Sequence[str], field: str) -> str:
    """Lists a few of the names, and says which field of the record has the rest."""
    shown = some(names)
    return shown if shown == ", ".join(names) else f"{shown} in the Scenario's recorded.{field}"
