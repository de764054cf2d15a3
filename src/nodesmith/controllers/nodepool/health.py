"""Whether a pool's latest launches became nodes. The pool's condition outlives a restart, and this record does not."""

from collections.abc import Callable

from nodesmith.api.core.conditions import FALSE, TRUE
from nodesmith.api.karpenter import NodeClaim
from nodesmith.api.reasons import Reason

ATTEMPTS_KEPT = 4
FAILURES_TOLERATED = 1


class RegistrationHealth:
    """The outcomes of each pool's latest registrations, for its NodeRegistrationHealthy condition."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[str], None]] = []
        self._attempts: dict[str, dict[str, Reason | None]] = {}  # by pool, then by claim

    def note(self, claim: NodeClaim, failure: Reason | None) -> None:
        """Records that a claim was registered, or timed out. It counts once, although a retry may say so again."""
        if pool := claim.pool_name:
            attempts = self._attempts.get(pool, {}) | {claim.metadata.uid: failure}
            self._attempts[pool] = dict(list(attempts.items())[-ATTEMPTS_KEPT:])
            for listener in self.listeners:
                listener(pool)

    def forget(self, pool: str) -> None:
        self._attempts.pop(pool, None)

    def verdict(self, pool: str) -> tuple[str, str, str] | None:
        """A status, a reason and a message, if the attempts are enough to change the condition."""
        attempts = self._attempts.get(pool, {}).values()
        failures = [failure for failure in attempts if failure]
        if len(failures) > FAILURES_TOLERATED:
            return FALSE, failures[-1].code, failures[-1].message
        return (TRUE, "", "") if None in attempts else None
