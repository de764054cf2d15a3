"""Admission webhooks and quotas that refuse or enlarge new pods."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from nodesmith.api import kinds
from nodesmith.api.core.quantity import Quantity
from nodesmith.api.kinds import DEPLOYMENT, REPLICA_SET, Kind
from nodesmith.api.meta import Json, Object
from nodesmith.kube.port import Refused
from nodesmith.sim.apiserver.server import ApiServer

Target = tuple[Kind[Object], str]
"""The kind and key of a workload or a namespace."""


@dataclass(frozen=True, eq=False)
class _Rule:
    target: Target | None
    requests: Mapping[str, Quantity] | None  # None refuses the pod


class AdmissionWebhooks:
    """The webhooks that review new pods. Each method adds one, and returns a function that ends it."""

    def __init__(self, server: ApiServer) -> None:
        self._server = server
        self._rules: list[_Rule] = []
        server.review_pod = self._review

    def refuse(self, target: Target | None = None) -> Callable[[], None]:
        return self._add(_Rule(target, None))

    def enlarge(self, requests: Mapping[str, Quantity], target: Target | None = None) -> Callable[[], None]:
        """Sets these requests on the first container. A DaemonSet's pods get them only if it is the target."""
        return self._add(_Rule(target, requests))

    def _add(self, rule: _Rule) -> Callable[[], None]:
        self._rules.append(rule)
        return partial(self._rules.remove, rule)

    def _review(self, body: Json) -> Json:
        for rule in self._rules:
            owners = self._owners(body["metadata"])
            named = rule.target is not None and (rule.target[0].name, rule.target[1]) in owners
            if not named and rule.target not in (None, (kinds.NAMESPACE, body["metadata"]["namespace"])):
                continue
            if rule.requests is None:
                raise Refused("admission denied the request to create a pod", 403)
            if named or all(kind != kinds.DAEMON_SET.name for kind, _ in owners):
                body = _with_requests(body, rule.requests)
        return body

    def _owners(self, meta: Json) -> list[tuple[str, str]]:
        namespace = meta["namespace"]
        owners = [(owner["kind"], f"{namespace}/{owner['name']}") for owner in meta.get("ownerReferences", ())]
        for kind, key in list(owners):
            between = self._server.get(REPLICA_SET, key) if kind == REPLICA_SET.name else None
            if between and (top := between.controller):
                owners.append((DEPLOYMENT.name, f"{namespace}/{top.name}"))
        return owners


def _with_requests(body: Json, requests: Mapping[str, Quantity]) -> Json:
    if not (containers := body.get("spec", {}).get("containers")):
        return body  # the API server's own checks refuse it
    first, *others = containers
    resources = first.get("resources", {})
    resources = resources | {"requests": resources.get("requests", {}) | dict(requests)}
    if limits := resources.get("limits"):  # a limit may not be below its request
        resources["limits"] = {name: requests.get(name, limit) for name, limit in limits.items()}
    return body | {"spec": body["spec"] | {"containers": [first | {"resources": resources}, *others]}}
