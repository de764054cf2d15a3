"""What an administrator does to a cluster from outside the controller: pause, resume and hand back."""

from collections.abc import Callable
from typing import NamedTuple


class Output(NamedTuple):
    """Where an operation reports: results go to `say`, and notices to `warn`."""

    say: Callable[[str], None]
    warn: Callable[[str], None]
