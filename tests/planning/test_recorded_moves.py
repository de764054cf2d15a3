from nodesmith.api import keys
from nodesmith.api.annotations import MOVE, MoveRecord, Owner
from nodesmith.planning.moves.recorded import recorded_moves
from nodesmith.planning.rules.records import owners_text
from tests.support.cluster import model


def test_a_stateful_sets_stopping_pod_is_awaited_although_a_sibling_was_replaced_meanwhile():
    # The sibling was down when the move began, so the record counts one pod.
    owners = owners_text([Owner("StatefulSet", "default/db", "StatefulSet-db", 1)])
    record = MoveRecord(1, "a1", "Drifted", model.NOW, (), evicting=True)
    stopping, sibling = model.replicas("db", 2, owner="StatefulSet")
    source = model.ready_node(
        "a", pods=[model.deleting(stopping)], annotations=MOVE.entry(record) | {keys.OWNERS: owners}
    )
    other = model.ready_node("b", pods=[model.with_metadata(sibling, creationTimestamp=model.stamp(5))])
    ((move, _),) = recorded_moves(model.build(source, other))
    assert [pod.name for pod in move.awaiting_successor] == ["db-0"]
