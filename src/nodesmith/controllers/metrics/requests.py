"""Metrics on requests to the API server, under the names that Karpenter gives those of Go's client."""

from nodesmith.controllers.metrics.registry import Metrics
from nodesmith.kube.transport import ApiRequest

BUCKETS = tuple(0.001 * 1.5**power for power in range(20))


class RequestMetrics:
    """Counts and times the requests to the API server."""

    def __init__(self, metrics: Metrics) -> None:
        self._count = metrics.counter("client_go_request_total", "Requests to the API server.", ["code", "method"])
        self._durations = metrics.histogram(
            "client_go_request_duration_seconds",
            "Time until the API server began its reply, except to watches.",
            ["verb", "group", "version", "kind", "subresource"],
            BUCKETS,
        )

    def note(self, request: ApiRequest, status: int | None, seconds: float) -> None:
        self._count.labels(status or "<error>", request.method).inc()
        root, *parts = request.path.strip("/").split("/")
        parts = ["", *parts] if root == "api" else parts
        if len(parts) < 3 or "watch" in request.query:
            return
        group, version, *rest = parts
        plural, name, subresource, *_ = *(rest[2:] if rest[0] == "namespaces" and len(rest) > 2 else rest), "", ""
        verb = {"POST": "CREATE", "PUT": "UPDATE", "GET": "GET" if name else "LIST"}.get(request.method, request.method)
        self._durations.labels(verb, group, version, plural, subresource).observe(seconds)
