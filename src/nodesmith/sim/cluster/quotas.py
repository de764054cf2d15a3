"""ResourceQuotas, as far as they limit pods: their controller, and the admission plugin that enforces them."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from nodesmith.api import kinds
from nodesmith.api.core.pods import Pod
from nodesmith.api.core.quantity import Quantity, Resources, format_quantity, readable_resources
from nodesmith.api.core.workloads import ResourceQuota
from nodesmith.api.meta import Json
from nodesmith.cluster.pod_needs import pod_limits, pod_requests
from nodesmith.kube.port import Refused
from nodesmith.sim.apiserver.server import view_of
from nodesmith.sim.cluster.context import ReconcileQueue, SimContext
from nodesmith.sim.observer import SYSTEM


@dataclass
class _Account:
    """What one quota allows and has given out, under its own names for resources."""

    name: str
    limits: Mapping[str, Quantity]
    scopes: list[Json]
    dumped: Resources
    """What its status said at the start, which may include objects that the input leaves out."""
    used: Counter[str] = field(default_factory=Counter)
    charges: dict[str, Resources] = field(default_factory=dict)  # by the pod's key

    def charge_for(self, pod: Pod, body: Json) -> Resources:
        in_scope = all(_in_scope(scope, pod, body) for scope in self.scopes)
        return {name: amount for name, amount in _usage(pod).items() if name in self.limits} if in_scope else {}


class QuotaController:
    """Keeps the status of ResourceQuotas, and refuses a pod that one has no room for."""

    def __init__(self, context: SimContext) -> None:
        self._context, self._server = context, context.server
        self._accounts: defaultdict[str, dict[str, _Account]] = defaultdict(dict)  # by namespace and name
        self._queue = ReconcileQueue(context.timers, "resourcequota", self._report)
        context.server.subscribe(kinds.QUOTA, self._quota_changed)
        context.server.subscribe(kinds.POD, self._pod_changed)

    def review(self, body: Json) -> Json:
        """Returns the new pod as it is. Raises Refused."""
        for account in self._accounts[body["metadata"]["namespace"]].values():
            most = _amounts(account.limits)
            for name, amount in account.charge_for(view_of(kinds.POD, body), body).items():
                if amount and account.used[name] + amount > most.get(name, 0):
                    asked, used = _text(name, amount), _text(name, account.used[name])
                    sums = f"requested: {name}={asked}, used: {name}={used}, limited: {name}={account.limits[name]}"
                    pod = body["metadata"].get("name", "")
                    raise Refused(f'pods "{pod}" is forbidden: exceeded quota: {account.name}, {sums}', 403)
        return body

    def _quota_changed(self, old: ResourceQuota | None, new: ResourceQuota | None) -> None:
        if new is None:
            assert old is not None
            del self._accounts[old.metadata.namespace][old.name]
        elif old is None or old.metadata.generation != new.metadata.generation:
            spec = self._server.body(kinds.QUOTA, new.key).get("spec", {})
            scopes = [{"scopeName": name} for name in new.spec.scopes]
            scopes += (new.spec.scope_selector or {}).get("matchExpressions", ())
            limits = spec.get("hard") or new.status.hard  # a snapshot has only the status
            account = _Account(new.name, limits, scopes, {} if old else _amounts(new.status.used))
            self._accounts[new.metadata.namespace][new.name] = account
            for pod in self._server.all(kinds.POD).values():
                if pod.metadata.namespace == new.metadata.namespace:
                    self._charge(account, pod, counts=True)
            self._queue.add(new.key)

    def _pod_changed(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        if pod is None or not (accounts := self._accounts[pod.metadata.namespace]):
            return
        if not (old and new) or old.finished != new.finished:
            for account in accounts.values():
                self._charge(account, pod, counts=new is not None)
        if new and new.deleting and not (old and old.deleting):
            self._context.timers.after(
                -self._context.seconds_since(new.metadata.deletion_timestamp), self._forgive, new
            )

    def _forgive(self, pod: Pod) -> None:
        """Stops counting a pod that has outlasted its grace period, as on a dead node."""
        for account in self._accounts[pod.metadata.namespace].values() if self._context.current(pod) else ():
            self._charge(account, pod, counts=False)

    def _charge(self, account: _Account, pod: Pod, *, counts: bool) -> None:
        account.used.subtract(account.charges.pop(pod.key, {}))
        if counts:
            account.charges[pod.key] = account.charge_for(pod, self._server.body(kinds.POD, pod.key))
            account.used.update(account.charges[pod.key])
        self._queue.add(f"{pod.metadata.namespace}/{account.name}")

    def _report(self, key: str) -> None:
        if quota := self._server.get(kinds.QUOTA, key):
            account = self._accounts[quota.metadata.namespace][quota.name]
            account.used, account.dumped = account.used | Counter(account.dumped), {}
            dropped = dict.fromkeys(quota.status.hard)
            used = {name: _text(name, account.used[name]) for name in account.limits}
            status = {"hard": dropped | dict(account.limits), "used": dropped | used}
            self._server.patch(kinds.QUOTA, key, {"status": status}, SYSTEM, status=True)


def _usage(pod: Pod) -> Resources:
    if pod.finished:
        return {"count/pods": 1}
    requests = pod_requests(pod.spec)
    sides = (("", requests), ("requests.", requests), ("limits.", pod_limits(pod.spec)))
    return {prefix + name: amount for prefix, side in sides for name, amount in side.items()} | {"count/pods": 1}


def _in_scope(scope: Json, pod: Pod, body: Json) -> bool:
    containers = (*pod.spec.containers, *pod.spec.init_containers)
    sized = any({"cpu", "memory"} & {*c.resources.requests, *c.resources.limits} for c in containers)
    timed, class_ = "activeDeadlineSeconds" in body.get("spec", {}), pod.spec.priority_class_name
    listed = class_ in scope.get("values", ())
    by_operator = {"In": listed, "NotIn": not listed, "Exists": bool(class_), "DoesNotExist": not class_}
    answers = {"BestEffort": not sized, "NotBestEffort": sized, "Terminating": timed, "NotTerminating": not timed}
    answers["PriorityClass"] = by_operator.get(scope.get("operator", "Exists"), False)
    return answers.get(scope.get("scopeName", ""), False)


def _resource(name: str) -> str:
    return name.removeprefix("requests.").removeprefix("limits.").removeprefix("count/")


def _amounts(quantities: Mapping[str, Quantity]) -> Resources:
    return {name: sum(readable_resources({_resource(name): q}).values()) for name, q in quantities.items()}


def _text(name: str, amount: int) -> str:
    return format_quantity(amount, _resource(name))
