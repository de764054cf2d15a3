import pytest

from nodesmith.api import kinds
from nodesmith.api.kinds import NODE, NODE_CLAIM, POD
from nodesmith.kube.port import Listing, WatchEvent
from nodesmith.kube.store import Store
from tests.support.manifests import typed


def pod(name, version, node="", uid=None):
    meta = {"name": name, "namespace": "ns", "uid": uid or name, "resourceVersion": str(version)}
    return typed(POD, {"metadata": meta, "spec": {"nodeName": node}})


def versions(store):
    return {obj.name: int(obj.metadata.resource_version) for obj in store.all(POD)}


@pytest.fixture
def store():
    store = Store(kinds.KWOK_NODE_CLASS)
    store.replace(POD, Listing([pod("a", 5, "n1")], "10"))
    return store


def test_a_lagging_watch_does_not_undo_our_write(store):
    store.remember(POD, pod("a", 20))
    store.apply(POD, WatchEvent("MODIFIED", pod("a", 11)))
    assert versions(store) == {"a": 20}


def test_a_late_reply_does_not_revive_a_deleted_object(store):
    store.apply(POD, WatchEvent("DELETED", pod("a", 13)))
    store.remember(POD, pod("a", 12))
    assert versions(store) == {}


def test_an_old_deletion_spares_a_namesake(store):
    store.remember(POD, pod("a", 20, uid="second"))
    store.apply(POD, WatchEvent("DELETED", pod("a", 11)))
    assert versions(store) == {"a": 20}


def test_a_list_drops_what_is_missing_but_keeps_later_writes(store):
    store.remember(POD, pod("mine", 30))
    store.replace(POD, Listing([pod("b", 15)], "20"))
    assert versions(store) == {"mine": 30, "b": 15}


def test_a_forgotten_object_stays_gone_but_a_namesake_arrives(store):
    store.forget(POD, pod("a", 5))
    store.apply(POD, WatchEvent("MODIFIED", pod("a", 11)))
    store.replace(POD, Listing([pod("a", 12)], "12"))
    store.apply(POD, WatchEvent("MODIFIED", pod("a", 13)))
    assert (versions(store), store.pods_on("n1")) == ({}, [])
    store.apply(POD, WatchEvent("DELETED", pod("a", 14)))
    store.apply(POD, WatchEvent("ADDED", pod("a", 15, uid="second")))
    store.forget(POD, pod("a", 5))
    assert versions(store) == {"a": 15}


def test_listeners_hear_the_present_and_then_each_change(store):
    heard = []
    store.subscribe(POD, lambda old, new: heard.append((old, new)))
    first, second = pod("a", 5, "n1"), pod("a", 11, "n2")
    store.apply(POD, WatchEvent("MODIFIED", second))
    store.replace(POD, Listing([second], "11"))
    assert (store.pods_on("n1"), store.pods_on("n2")) == ([], [second])
    store.apply(POD, WatchEvent("DELETED", pod("a", 12)))
    assert heard == [(None, first), (first, second), (second, None)]


def test_nodes_and_claims_meet_by_provider_id_and_never_by_a_blank_one(store):
    def add(kind, name, **parts):
        obj = typed(kind, {"metadata": {"name": name, "resourceVersion": "1"}, **parts})
        store.remember(kind, obj)
        return obj

    node, claim = add(NODE, "n", spec={"providerID": "x"}), add(NODE_CLAIM, "c", status={"providerID": "x"})
    assert (store.nodes_of(claim), store.claim_of(node)) == ([node], claim)
    stranger, unlaunched = add(NODE, "stranger"), add(NODE_CLAIM, "unlaunched")
    assert (store.nodes_of(unlaunched), store.claim_of(stranger)) == ([], None)


def test_it_is_current_only_while_every_kind_is_watched(store):
    for kind in store.kinds:
        assert not store.current
        store.replace(kind, Listing([], "10"))
        store.apply(kind, WatchEvent("BOOKMARK", typed(kind, {"metadata": {"resourceVersion": "10"}})))
    assert store.current
    store.lost_watch(NODE)
    assert (store.listed, store.current) == (True, False)
