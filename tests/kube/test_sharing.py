from nodesmith.api.kinds import POD
from nodesmith.kube.sharing import LAST_APPLIED, PodInterner
from tests.support.manifests import apart_from, pod, typed

CLAIM = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
STATUS = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}], "containerStatuses": [{"name": "m"}]}


def replica(name, app="web", **options):
    options = {"affinity": apart_from(app), "tolerations": [{"operator": "Exists"}], "nodeName": name} | options
    return typed(POD, pod(name, app=app, **options) | {"status": STATUS})


def test_replicas_keep_their_values_and_share_their_parts():
    parts, pods = PodInterner(), [replica("a"), replica("b", volumes=[CLAIM]), replica("c", app="other")]
    a, b, other = shared = [parts.share(each) for each in pods]
    assert shared == pods
    assert a.metadata.labels is b.metadata.labels
    assert a.spec.affinity is b.spec.affinity
    assert a.status.conditions[0] is b.status.conditions[0]
    assert a.spec.containers is other.spec.containers
    assert a.spec.tolerations is other.spec.tolerations


def test_only_what_nothing_reads_is_dropped():
    volumes = [{"name": "token", "projected": {}}, CLAIM, {"name": "scratch", "ephemeral": {}}]
    original = replica("a", volumes=volumes, annotations={LAST_APPLIED: "{}", "keep": "me"})
    shared = PodInterner().share(original)
    assert shared.metadata.annotations == {"keep": "me"}
    assert (len(shared.spec.volumes), shared.claim_keys) == (2, original.claim_keys)


def test_a_full_pool_keeps_what_is_in_use_and_lets_go_of_the_rest():
    parts = PodInterner(capacity=30)
    busy, idle = parts.share(replica("a")), parts.share(replica("b", app="idle"))
    for number in range(100):
        parts.share(replica("c", app=f"job-{number}"))
        assert parts.share(replica("d")).metadata.labels is busy.metadata.labels
    assert parts.share(replica("e", app="idle")).metadata.labels is not idle.metadata.labels
