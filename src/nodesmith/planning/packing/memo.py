"""A cache for pure functions of arrays, which one plan after another asks the same."""

import pickle
from collections.abc import Callable
from functools import lru_cache, wraps
from hashlib import blake2b
from typing import ParamSpec, TypeVar

ANSWERS_KEPT = 1024

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")


def by_content(work_out: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """Remembers answers by a digest of the arguments. Callers share an answer, and must not change it."""
    slots: Callable[[bytes], list[Answer]] = lru_cache(ANSWERS_KEPT)(lambda _digest: [])

    @wraps(work_out)
    def recall(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        if not (slot := slots(blake2b(pickle.dumps((args, kwargs), pickle.HIGHEST_PROTOCOL)).digest())):
            slot.append(work_out(*args, **kwargs))
        return slot[0]

    return recall
