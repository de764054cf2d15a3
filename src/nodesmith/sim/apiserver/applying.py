"""Taking in users' manifests and dumps, as `kubectl apply` would."""

from nodesmith.api import kinds
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Json, Object
from nodesmith.api.unstructured import merged, over_the_wire, without_nulls
from nodesmith.inputs.defaults import running_node
from nodesmith.kube.port import Refused
from nodesmith.sim.apiserver import admission
from nodesmith.sim.apiserver.server import ApiServer
from nodesmith.sim.apiserver.storage import view_of
from nodesmith.sim.cluster.kubelets import check_times
from nodesmith.sim.observer import USER

# Admission looks these up, so they go in before anything else.
_FIRST = ("Namespace", "PriorityClass", "StorageClass")
_OF_ONE_VERSION = ("uid", "resourceVersion", "managedFields")


def in_order(manifests: tuple[Json, ...]) -> list[Json]:
    return sorted(manifests, key=lambda manifest: manifest.get("kind") not in _FIRST)


class Applier:
    """Applies manifests to the simulated API server, and remembers what each one set."""

    def __init__(self, server: ApiServer) -> None:
        self._server = server
        self._applied: dict[tuple[Kind[Object], str], Json] = {}
        self._uids: set[str] = set()

    def apply(self, manifest: Json) -> Object:
        body: Json = without_nulls(over_the_wire(manifest))
        kind = self._kind_of(body)
        meta = view_of(kind, body).metadata
        body.setdefault("metadata", {})
        check_pod_times(kind, body)
        namespace = (meta.namespace or "default") if kind.namespaced else ""
        key = f"{namespace}/{meta.name}" if namespace else meta.name
        if namespace and self._server.get(kinds.NAMESPACE, namespace) is None:
            self._server.create(kinds.NAMESPACE, {"metadata": {"name": namespace}}, USER)
        wanted = merged(body, {"status": None, "metadata": dict.fromkeys(_OF_ONE_VERSION)})
        if self._server.get(kind, key):
            patch = _with_removals(self._applied.get((kind, key), {}), wanted)
            result = self._server.patch(kind, key, patch, USER)
        else:
            for owner in meta.owner_references:
                if owner.uid not in self._uids:
                    self._server.ownership.assume(owner.uid)
            result = self._create(kind, body)
            self._uids.add(result.metadata.uid)
        self._applied[kind, result.key] = wanted
        return result

    def _create(self, kind: Kind[Object], body: Json) -> Object:
        body = merged(body, {"metadata": {"managedFields": None}})
        if kind is kinds.NODE_CLAIM and (conditions := body.get("status", {}).get("conditions")):
            # The CRD requires a time. A claim that was written without one could never have its status changed.
            since = {"lastTransitionTime": body["metadata"].get("creationTimestamp") or self._server.timestamp()}
            body = merged(body, {"status": {"conditions": [since | condition for condition in conditions]}})
        if kind is kinds.NODE:
            return self._server.restore(kind, running_node(body, self._server.timestamp()), USER)
        if "uid" in body["metadata"]:
            return self._server.restore(kind, body, USER)
        if body.get("status"):
            admitted = admission.admit(kind, body, lambda other: self._server.table(other).views.values())
            return self._server.restore(kind, admitted | {"status": body["status"]}, USER)
        return self._server.create(kind, body, USER)

    def _kind_of(self, body: Json) -> Kind[Object]:
        api_version, name = body.get("apiVersion"), body.get("kind")
        if not (isinstance(api_version, str) and isinstance(name, str)):
            raise Refused("an object needs an apiVersion and a kind", 400)
        if known := self._server.kind_named(api_version, name):
            return known
        # Nothing says whether the kind has namespaces, and taking it to have them keeps every object apart.
        return self._server.table(Kind(api_version, name, f"{name.lower()}s", Object, namespaced=True)).kind


def check_pod_times(kind: Kind[Object], body: Json) -> None:
    """Raises Refused for a bad simulated time on a pod or on a workload's template."""
    if kind is kinds.POD or kind.api_version in ("apps/v1", "batch/v1"):
        pod = body.get("spec", {}).get("template", body)
        try:
            check_times(pod.get("metadata", {}).get("annotations", {}))
        except ValueError as error:
            raise admission.invalid(kind, body, str(error)) from None


def _with_removals(before: Json, now: Json) -> Json:
    """Returns a merge patch that also removes what the last manifest set and this one does not."""
    patch = dict(now)
    for name, value in before.items():
        if isinstance(value, dict) and value and name in ("labels", "annotations") and name not in now:
            patch[name] = dict.fromkeys(value)  # others may have added their own
        elif name not in now and value != {}:
            patch[name] = None
        elif isinstance(value, dict) and isinstance(now.get(name), dict):
            patch[name] = _with_removals(value, now[name])
    return patch
