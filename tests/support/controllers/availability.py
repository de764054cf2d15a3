"""What the tests of keeping workloads up start from, and what they count."""

from nodesmith.api import keys
from nodesmith.api.kinds import DEPLOYMENT, POD
from nodesmith.kube.port import Refused
from nodesmith.planning.rules.detached import has_record
from tests.support import manifests as m
from tests.support.controllers.layouts import Layout, frozen_pool
from tests.support.controllers.moves import oversized

SLOW = {keys.START_TIME: "60s"}


FREE = {"eviction-price": "0"}


FORBIDDEN = 'pods "x" is forbidden: User "nodesmith" cannot patch resource "pods" in API group "" in the namespace "x"'


def ready_counts(world, app="web"):
    """How many of its pods were Ready after each change, from the moment that they were most."""
    ready, counts = set(), []
    for _, change in world.changes:
        if change.kind is POD and (pod := change.new or change.old).metadata.labels["app"] == app:
            (ready.add if change.new and pod.ready and not pod.deleting else ready.discard)(pod.metadata.uid)
            counts.append(len(ready))
    wanted = world.cluster.get(DEPLOYMENT, f"default/{app}")
    return counts[counts.index(wanted.spec.replicas if wanted else max(counts)) :]


def detached(world):
    return [pod for pod in world.pods() if has_record(pod)]


def detachings(world):
    changes = (change for _, change in world.changes if change.kind is POD and change.old and change.new)
    return sum(bool(change.new.detached_from and not change.old.detached_from) for change in changes)


async def fleet(*workloads, nodes=1, others=(), settings=None, **pool):
    """So many s4, each with its share of the workloads' replicas."""
    world = Layout(frozen_pool("default", settings=settings, **{"after": "Never"} | pool), *others)
    for number, node in enumerate(await world.add_nodes(*["s4"] * nodes), 1):
        shares = ({"replicas": own["spec"]["replicas"] * number // nodes} for own in workloads)
        await world.place(
            node, *(own | {"spec": own["spec"] | share} for own, share in zip(workloads, shares, strict=True))
        )
    await world.run(seconds=70)
    return world


async def rolling(*workloads, **options):
    world = await fleet(*workloads, **options)
    world.drift()
    await world.thaw()
    return world


async def single(*manifests, **options):
    """The replacement of an s16 has begun, and its one pod has been detached."""
    pool = frozen_pool(settings=FREE)
    world, big = await oversized(pool, *manifests, pod=m.deployment("web", 1, "1", annotations=SLOW, **options))
    await world.until(lambda: detached(world))
    return world, big, detached(world)[0]


def stall_new_pods(world):
    """From now on no pod becomes Ready."""
    world.cluster.timings.pod_start = 10**9


def roll_out(world):
    world.patch(DEPLOYMENT, "default/web", {"spec": {"template": {"metadata": {"annotations": {"v": "2"}}}}})


def protect(world):
    world.patch(POD, detached(world)[0].key, {"metadata": {"annotations": {keys.DO_NOT_DISRUPT: "true"}}})


def refuse_patches(world, message):
    def refuse(request):
        if (request.verb, request.kind) == ("patch", POD):
            raise Refused(message, 403)

    world.network.before.append(refuse)


async def expiring(workload, grace=None):
    """Its one node has just expired. New ones last."""
    template = {"expireAfter": "5m"} | ({"terminationGracePeriod": grace} if grace else {})
    world = await fleet(workload, template=template)
    world.edit_pool("default", {"template": {"spec": {"expireAfter": "Never"}}})
    await world.run(seconds=60)
    return world, world.claims[0]
