"""The past nodes in a Scenario's terms: the record of their cost, and those that the replay starts with."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from nodesmith.api import kinds
from nodesmith.api.core.nodes import Node, NodeStatus
from nodesmith.api.core.quantity import add_resources
from nodesmith.api.karpenter import NodePool
from nodesmith.api.meta import Json, ObjectMeta
from nodesmith.cluster.catalogue import InstanceType, Offering, OfferingKey
from nodesmith.cluster.overlays import applying_to, price_under
from nodesmith.cluster.pod_needs import pod_requests
from nodesmith.files.manifests import manifest_without_file
from nodesmith.inputs.catalogue import with_unlisted
from nodesmith.inputs.gates import posted_policy
from nodesmith.inputs.items import InputObject
from nodesmith.inputs.model import LoadedCluster
from nodesmith.providers.offline import ProviderCatalogue
from nodesmith.replay.history import History, span_text
from nodesmith.replay.nodes import FACTS, NODE_LABELS, PastNode
from nodesmith.replay.notes import Notes
from nodesmith.replay.pods import PastPod
from nodesmith.replay.script import Script
from nodesmith.replay.surroundings import staying_nodes
from nodesmith.sim.scenario.schema import WorldSpec

NEGLIGIBLE_SHARE = 0.005  # of the nodes' time; one that lives for a scrape or two may never show its labels
_ALLOW = f"give kube-state-metrics --metric-labels-allowlist=nodes=[{','.join(FACTS)}]"


class Fleet:
    """The nodes whose work the pools do in the replay, priced by the catalogue that the replay will have."""

    def __init__(self, history: History, source: LoadedCluster, catalogue: ProviderCatalogue, notes: Notes) -> None:
        self._history, self._source, self._catalogue, self._notes = history, source, catalogue, notes
        self._period = history.period
        self._pools = {pool.name: pool for pool in source.all(kinds.NODE_POOL) if source.cluster.manages(pool)}
        self._overlays = source.all(kinds.NODE_OVERLAY) if posted_policy(source.cluster).node_overlay else []
        self._prices: dict[tuple[str | None, OfferingKey], float | None] = {}
        self._nodes = list(history.nodes)
        if staying := [node.name for node in staying_nodes(source)]:
            notes.about("these nodes are no pool's, so they stay throughout, and are in neither bill", staying)
            foreign = {"", *(pool.name for pool in source.all(kinds.NODE_POOL))} - self._pools.keys()
            self._nodes = [node for node in self._nodes if node.pool not in foreign and node.name not in staying]
        with_holes = (node.name for node in self._nodes if node.life.has_holes)
        notes.about("the metrics lack these nodes for a while, in which they are taken to have run", with_holes)

    def recorded(self) -> list[Json] | None:
        if not self._history.nodes:
            return None
        nodes, unpriced = self._nodes, [node for node in self._nodes if self._price(node) is None]
        if names := [node.name for node in unpriced]:
            lack = f"{NODE_LABELS} lacks the type or the capacity type of these"
            if sum(map(self._seconds, unpriced)) <= NEGLIGIBLE_SHARE * sum(map(self._seconds, nodes)):
                brief = f"which ran for under {NEGLIGIBLE_SHARE:.1%} of the nodes' time"
                self._notes.about(f"{lack}, {brief} and are left out", names)
                nodes = [node for node in nodes if self._price(node) is not None]
            else:
                self._notes.about(f"{lack}, so the real cost is not recorded", names, _ALLOW)
        return [self._record(node) for node in sorted(nodes, key=lambda node: (node.life.begin, node.name))]

    def initial(self, script: Script) -> list[Json]:
        """The nodes at the start, each with those of its pods that fit by today's requests. The rest start pending."""
        pods, entries, lacking = defaultdict[str, list[PastPod]](list), [], []
        for pod in self._history.first_pods:
            pods[pod.node].append(pod)
        for node in self._nodes:
            if node.life.begin > self._period.start:
                continue
            pool = self._pools.get(node.pool or "")
            if not (pool and (found := _find(self._types(pool), node.offering))):
                lacking.append(node.name)
                continue
            age = span_text(self._period.start - node.life.begin)
            on_it = Counter(self._fitting(pods[node.name], found[0], script))
            entries.append(_described(node) | {"age": age} | ({"pods": dict(on_it)} if on_it else {}))
        self._notes.about("the replay starts without these nodes, whose pool or type is unknown", lacking)
        return entries

    def _fitting(self, pods: Sequence[PastPod], type_: InstanceType, script: Script) -> Iterator[str]:
        room = dict(type_.allocatable)
        for pod in pods:
            if pod.owner.kind == kinds.DAEMON_SET.name and (
                daemon := self._source.get(kinds.DAEMON_SET, pod.owner.key)
            ):
                add_resources(room, pod_requests(daemon.spec.template.spec), -1)
        for starting in filter(None, map(script.starting, pods)):
            requests = pod_requests(starting.spec)
            if starting.count and all(amount <= room.get(name, 0) for name, amount in requests.items() if amount):
                add_resources(room, requests, -1)
                starting.count -= 1
                yield starting.target

    def _record(self, node: PastNode) -> Json:
        start, life = self._period.start, node.life
        entry = _described(node) | ({} if (price := self._price(node)) is None else {"price": round(price, 6)})
        if life.begin <= start:
            entry["age"] = span_text(start - life.begin)
        else:  # an instance is billed from its launch, here as in the simulation
            entry["at"] = span_text(max(0, life.begin - WorldSpec().node_boot - start))
        return entry | ({} if life.end is None else {"until": span_text(life.end - start)})

    def _seconds(self, node: PastNode) -> float:
        return (node.life.end or self._period.end) - max(node.life.begin, self._period.start)

    def _types(self, pool: NodePool | None) -> Sequence[InstanceType]:
        return self._catalogue.of_class(pool.class_ref.name) if pool else self._catalogue.types

    def _price(self, node: PastNode) -> float | None:
        if (sort := (node.pool, node.offering)) not in self._prices:
            pool = self._pools.get(node.pool or "")
            types = self._types(pool)
            comparable = node.capacity or any(type_.name == node.offering.instance_type for type_ in types)
            if (
                not _find(types, node.offering)
                and comparable
                and node.offering.instance_type
                and node.offering.capacity_type
            ):
                types = with_unlisted(types, [_as_item(node)], self._notes.add)
            self._prices[sort] = None
            if found := _find(types, node.offering):
                type_, offering = found
                overlays = applying_to(type_.node_labels(offering), pool, types, self._overlays)
                self._prices[sort] = price_under(overlays, offering.price) + sum(offering.extras)
        return self._prices[sort]


def _find(types: Sequence[InstanceType], key: OfferingKey) -> tuple[InstanceType, Offering] | None:
    named = (type_ for type_ in types if type_.name == key.instance_type)
    return next(((t, offering) for t in named for offering in t.offerings if t.key(offering) == key), None)


def _described(node: PastNode) -> Json:
    names = "name", "nodePool", "instanceType", "zone", "capacityType"
    return {name: value for name, value in zip(names, (node.name, node.pool, *node.offering), strict=True) if value}


def _as_item(past: PastNode) -> InputObject:
    labels = dict(zip(FACTS, (past.pool or "", *past.offering), strict=True))
    node = Node(ObjectMeta(past.name, labels=labels), status=NodeStatus(capacity=dict(past.capacity)))
    return InputObject(manifest_without_file({"apiVersion": "v1", "kind": "Node"}, "the metrics"), kinds.NODE, node)
