"""The chart's admission policy on a real API server: it allows the two patches of a detached pod, and no other."""

import base64
import json
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import msgspec
import pytest

from nodesmith.api import keys
from nodesmith.api.core.pods import TEMPLATE_HASH
from nodesmith.api.kinds import DEPLOYMENT, POD
from nodesmith.kube.client import connect
from nodesmith.kube.port import Refused, if_unchanged
from nodesmith.planning.rules.detached import detaching, putting_back
from nodesmith.sandbox.control_plane import CertificateAuthority
from nodesmith.sandbox.programs import KubectlError
from tests.support import manifests as m
from tests.support.processes.chart import apply_chart
from tests.support.processes.sandbox import eventually

pytestmark = pytest.mark.control_plane(controllers=[], crds=[], webhooks=True)

HASH = "5d4f7c9b8"
STAMPED = {"stamped": "yes"}


def owner(kind, name, api_version="apps/v1", **flags):
    return {"apiVersion": api_version, "kind": kind, "name": name, "uid": f"uid-of-{kind}-{name[:9]}", **flags}


def replica_set(deployment="web"):
    name = f"{deployment[: 252 - len(HASH)]}-{HASH}"
    return owner("ReplicaSet", name, controller=True, blockOwnerDeletion=True)


BYSTANDER = owner("ConfigMap", "notes", "v1", controller=False, blockOwnerDeletion=True)


class StampingWebhook(BaseHTTPRequestHandler):
    """Gives a pod a new label and annotation at every update."""

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request, stamp = review.pop("request"), {"stamp": uuid4().hex}
        meta = request["object"]["metadata"]
        patch = [
            {"op": "add", "path": f"/metadata/{part}", "value": meta.get(part, {}) | stamp}
            for part in ("labels", "annotations")
        ]
        answer = {"uid": request["uid"], "allowed": True, "patchType": "JSONPatch"}
        answer["patch"] = base64.b64encode(json.dumps(patch).encode()).decode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(review | {"response": answer}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def webhook(control_plane, tmp_path_factory):
    authority = CertificateAuthority(tmp_path_factory.mktemp("webhook"))
    identity, tls = authority.issue("webhook"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(identity.certificate, identity.key)
    with ThreadingHTTPServer(("127.0.0.1", 0), StampingWebhook) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        bundle = base64.b64encode(authority.certificate.read_bytes()).decode()
        hook = {
            "name": "stamp.example.com",
            "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}", "caBundle": bundle},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]}],
            "objectSelector": {"matchLabels": STAMPED},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }
        kind = {"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration"}
        control_plane.apply(kind | {"metadata": {"name": "stamp"}, "webhooks": [hook]})
        yield
        server.shutdown()


@pytest.fixture(scope="module")
def releases(control_plane, webhook):
    """The kubeconfigs of a release and of a canary beside it, once both policies are in force."""
    main = apply_chart(control_plane, {"provider": "kwok"})
    canary = apply_chart(control_plane, {"provider": "kwok", "canary": True}, "trial", "canary")
    control_plane.apply(m.pod("probe"))

    def refuses(installed):
        try:
            control_plane.kubectl(f"--kubeconfig={installed.kubeconfig}", "label", "pod/probe", f"{uuid4()}=1")
        except KubectlError as error:
            return "ValidatingAdmissionPolicy" in str(error)

    eventually(lambda: refuses(main) and refuses(canary))
    return main.kubeconfig, canary.kubeconfig


@pytest.fixture
async def admin(control_plane):
    async with connect(control_plane.kubeconfig) as api:
        yield api


@pytest.fixture
async def nodesmith(releases):
    async with connect(releases[0]) as api:
        yield api


async def replica(admin, deployment="web", *, owners=(), labels=None, annotations=None, **metadata):
    body = m.pod(f"web-{uuid4()}", labels={TEMPLATE_HASH: HASH} | (labels or {}), annotations=annotations, nodeName="a")
    body["metadata"] |= {"ownerReferences": [*owners, replica_set(deployment)], **metadata}
    return await admin.create(POD, body)


def to_detach(pod, deployment="web"):
    parent = m.typed(DEPLOYMENT, {"metadata": owner("Deployment", deployment)})
    return msgspec.to_builtins(detaching(pod, parent, 1, datetime.now(UTC), timedelta(minutes=10)))


def to_put_back(pod):
    return msgspec.to_builtins(putting_back(pod))


async def patch(api, pod, metadata, **parts):
    return await api.patch(POD, pod.key, if_unchanged(pod, metadata=metadata, **parts))


def owners_of(pod):
    return sorted((ref.kind, ref.name, ref.uid, ref.controller) for ref in pod.metadata.owner_references)


@pytest.mark.parametrize(
    ("deployment", "options"),
    [
        ("web", {}),
        ("web", {"annotations": {"a/b": "c" * 200_000}, "finalizers": ["example.com/keep"], "generateName": "web-"}),
        ("web", {"labels": {f"label-{number}": "" for number in range(500)}}),
        ("web", {"owners": [BYSTANDER]}),
        ("web", {"owners": [owner("Deployment", "another")]}),
        ("w" * 253, {}),
    ],
    ids=["plain", "much metadata", "many labels", "another owner", "another Deployment", "long name"],
)
async def test_a_pod_is_detached_and_put_back(admin, nodesmith, deployment, options):
    before = await replica(admin, deployment, **options)
    detached = await patch(nodesmith, before, to_detach(before, deployment))
    assert (detached.detached_from.name, TEMPLATE_HASH in detached.metadata.labels) == (deployment, False)
    after = await patch(nodesmith, detached, to_put_back(detached))
    assert (after.metadata.labels, after.metadata.annotations) == (before.metadata.labels, before.metadata.annotations)
    assert owners_of(after) == owners_of(before)


async def test_so_is_a_pod_with_no_managed_fields_or_other_labels(admin, nodesmith):
    pod = await patch(admin, await replica(admin), {"managedFields": [{}], "labels": {"app": None}})
    pod = await patch(nodesmith, pod, to_detach(pod))
    assert (await patch(nodesmith, pod, to_put_back(pod))).metadata.labels == {TEMPLATE_HASH: HASH}


async def test_what_a_webhook_adds_is_not_held_against_nodesmith(admin, nodesmith):
    pod = await replica(admin, labels=STAMPED)
    detached = await patch(nodesmith, pod, to_detach(pod))
    after = await patch(nodesmith, detached, to_put_back(detached))
    assert detached.metadata.annotations["stamp"] != after.metadata.annotations["stamp"]
    assert (after.controller.kind, "stamp" in after.metadata.labels) == ("ReplicaSet", True)


@pytest.mark.parametrize("adopter", [replica_set(), owner("ReplicaSet", "by-hand", controller=True)])
async def test_a_pod_that_was_adopted_meanwhile_is_tidied(admin, nodesmith, adopter):
    pod = await replica(admin)
    pod = await patch(nodesmith, pod, to_detach(pod))
    labels = {TEMPLATE_HASH: HASH} if adopter == replica_set() else {}
    pod = await patch(admin, pod, {"labels": labels, "ownerReferences": [owner("Deployment", "web"), adopter]})
    pod = await patch(nodesmith, pod, to_put_back(pod))
    assert ([ref.name for ref in pod.metadata.owner_references], pod.metadata.annotations) == ([adopter["name"]], {})


async def test_a_record_that_was_written_out_again_still_serves(admin, nodesmith):
    pod = await replica(admin)
    pod = await patch(nodesmith, pod, to_detach(pod))
    text = json.dumps(json.loads(pod.metadata.annotations[keys.DETACHED]), indent=2, sort_keys=True)
    pod = await patch(admin, pod, {"annotations": {keys.DETACHED: text}})
    assert (await patch(nodesmith, pod, to_put_back(pod))).controller.name == replica_set()["name"]


def adding(part, entries, **more):
    return lambda real: {"metadata": real | {part: real[part] | entries} | more}


def with_owners(change):
    return lambda real: {"metadata": real | {"ownerReferences": change(real["ownerReferences"])}}


def but_for(part):
    return lambda real: {"metadata": {key: value for key, value in real.items() if key != part}}


def editing_owner(**fields):
    return with_owners(lambda refs: [ref if ref["kind"] == "ConfigMap" else ref | fields for ref in refs])


def replacing(old, new):
    return lambda real: {"metadata": json.loads(json.dumps(real).replace(old, new))}


EXCESSES = {
    "an image": lambda real: {"metadata": real, "spec": {"containers": [IMAGE]}},
    "a deadline": lambda real: {"metadata": real, "spec": {"activeDeadlineSeconds": 1}},
    "a finalizer": lambda real: {"metadata": real | {"finalizers": ["example.com/keep"]}},
    "generateName": lambda real: {"metadata": real | {"generateName": "other-"}},
    "a new label": adding("labels", {"role": "admin"}),
    "a changed label": adding("labels", {"app": "other"}),
    "a removed label": adding("labels", {"app": None}),
    "a new annotation": adding("annotations", {"new": "1"}),
    "a changed annotation": adding("annotations", {"note": "2"}),
    "a removed annotation": adding("annotations", {"note": None}),
    "an annotation, and no managedFields": adding("annotations", {"new": "1"}, managedFields=[{}]),
    "a new owner": with_owners(lambda refs: [*refs, owner("Secret", "other", "v1")]),
    "a second Deployment": with_owners(lambda refs: [*refs, owner("Deployment", "other")]),
    "a removed owner": with_owners(lambda refs: [ref for ref in refs if ref["kind"] != "ConfigMap"]),
    "no owner of its own": with_owners(lambda refs: [BYSTANDER]),
    "an owner of another name": editing_owner(name="other"),
    "an owner of another kind": editing_owner(kind="StatefulSet"),
    "another hash": replacing(f'"{HASH}', '"other'),
    "another ReplicaSet's UID": replacing("uid-of-ReplicaSet", "other"),
    "no label": but_for("labels"),
    "no annotation": but_for("annotations"),
    "no owners": but_for("ownerReferences"),
}
IMAGE = m.pod("web")["spec"]["containers"][0] | {"image": "other"}


@pytest.mark.parametrize("step", ["detaching", "putting back"])
@pytest.mark.parametrize("excess", EXCESSES)
async def test_any_other_change_is_refused_to_nodesmith_alone(admin, nodesmith, step, excess):
    pod = await replica(admin, owners=[BYSTANDER], annotations={"note": "1"})
    real = to_detach(pod)
    if step == "putting back":
        pod = await patch(nodesmith, pod, real)
        real = to_put_back(pod)
    with pytest.raises(Refused, match="ValidatingAdmissionPolicy 'nodesmith'") as refusal:
        await patch(nodesmith, pod, **EXCESSES[excess](real))
    assert "resulted in error" not in str(refusal.value)
    assert (await patch(admin, pod, **EXCESSES[excess](real))).metadata != pod.metadata


async def test_each_release_is_confined_by_its_own_policy(admin, releases):
    pod = await replica(admin)
    async with connect(releases[1]) as canary:
        with pytest.raises(Refused, match=r"'canary-nodesmith'.*may only detach a pod"):
            await patch(canary, pod, {"labels": {"app": "other"}})
        assert (await patch(canary, pod, to_detach(pod))).detached_from


@pytest.mark.parametrize("how", ["evict", "delete"])
@pytest.mark.parametrize("detached", [False, True])
async def test_evictions_and_deletions_pass(admin, nodesmith, how, detached):
    pod = await replica(admin)
    if detached:
        await patch(nodesmith, pod, to_detach(pod))
    await (nodesmith.evict(pod) if how == "evict" else nodesmith.delete(POD, pod.key))
    assert (await admin.get(POD, pod.key)).deleting
