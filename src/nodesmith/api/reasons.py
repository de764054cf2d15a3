"""Why something is as it is."""

from datetime import datetime

from nodesmith.api.meta import Record


class Reason(Record, frozen=True):
    code: str
    """Stable and CamelCase, for programs and metrics."""
    message: str
    object: str | None = None
    """The object responsible, such as `nodepool/default` or `pod/shop/web-0`."""
    until: datetime | None = None
    fix: str | None = None
