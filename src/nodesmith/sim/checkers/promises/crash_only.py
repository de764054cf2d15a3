"""Crash-only: nothing is left behind that no object accounts for."""

from collections.abc import Iterator

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import NodeClaim
from nodesmith.sim.checkers.base import SLACK, BoundedWait, Checker
from nodesmith.sim.observer import CONTROLLER, ApiChange, VirtualMachine

_FENCE = f"the taint {keys.FENCE}"


class LeakChecker(Checker, promise="Crash-only"):
    """Reports an instance, node, claim, taint or label that outlives what it was for."""

    def start(self) -> None:
        self._applied: dict[tuple[str, str], None] = {}  # the controller's, by node
        self._unclaimed: dict[VirtualMachine, None] = {}

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(old, NodeClaim) and new is None and (machine := self.record.machines.get(old.metadata.uid)):
            self._unclaimed[machine] = None
            if change.author == CONTROLLER and old.status.provider_id and machine.gone_at is None:
                self.report(f"nodeclaim {old.name} was released before its instance was gone")
        elif isinstance(old, Node):
            before, after = _markers_on(old), _markers_on(new) if isinstance(new, Node) else []
            for marker in before:
                if marker not in after:
                    self._applied.pop((old.name, marker), None)
            if change.author == CONTROLLER:
                self._applied.update({(old.name, marker): None for marker in after if marker not in before})

    def launched(self, machine: VirtualMachine) -> None:
        claim = self.record.by_uid.get(machine.instance.claim_uid)
        if claim is None or not self.record.exists(claim):
            self._unclaimed[machine] = None

    def waits(self) -> Iterator[BoundedWait]:
        record = self.record
        self._unclaimed = dict.fromkeys(filter(self._lingers, self._unclaimed))
        for machine in self._unclaimed:
            stopped = machine in record.stopped
            what = f"node {machine.node_name}" if stopped else f"instance {machine.instance.provider_id}"
            yield BoundedWait((machine, what), 2 * SLACK, f"{what} has outlived its claim")
        moving = any(claim.move for claim in record.claims.values())
        for name, marker in self._applied:
            claim = record.claim_on(name)
            if not (moving if marker == _FENCE else claim and claim.leaving):
                # A move can begin and end between two looks, so each new one restarts a fence's clock.
                since = claim and claim.rolled_back_at, marker == _FENCE and len(record.moves)
                yield BoundedWait((name, marker, since), SLACK, f"node {name} keeps {marker} for no move")
        for claim in record.claims.values():
            if not claim.deleted_at and claim.uid in record.machines and not record.runs(claim):
                yield BoundedWait(claim, 2 * SLACK, f"{claim} has outlived its instance")

    def _lingers(self, machine: VirtualMachine) -> bool:
        """Whether the instance or its Node is still ours to remove. Nothing shows whose an unregistered Node is."""
        author, node = self.record.stopped.get(machine), self.record.node_of(machine)
        return author is None or (node is not None and (author == CONTROLLER or bool(node.metadata.finalizers)))


def _markers_on(node: Node) -> list[str]:
    markers = [f"the taint {taint.key}" for taint in node.spec.taints if taint.key in (keys.DISRUPTED, keys.FENCE)]
    if node.metadata.labels.get(keys.EXCLUDE_FROM_LOAD_BALANCERS, "false") != "false":
        markers.append(f"the label {keys.EXCLUDE_FROM_LOAD_BALANCERS}")
    return markers
