"""Crash-only: nothing is left behind that no object accounts for."""

from collections.abc import Iterator

from nodesmith.api import keys
from nodesmith.api.core.nodes import Node
from nodesmith.api.karpenter import NodeClaim
from nodesmith.sim.checkers.base import SLACK, Checker, Wait
from nodesmith.sim.observer import CONTROLLER, ApiChange, VirtualMachine

_FENCE = f"the taint {keys.FENCE}"


class CrashOnly(Checker):
    promise = "Crash-only"

    def start(self) -> None:
        self._marks: dict[tuple[str, str], None] = {}  # the controller's, by node
        self._unclaimed: dict[VirtualMachine, None] = {}

    def changed(self, change: ApiChange) -> None:
        old, new = change.old, change.new
        if isinstance(old, NodeClaim) and new is None and (machine := self.history.machines.get(old.metadata.uid)):
            self._unclaimed[machine] = None
            if change.author == CONTROLLER and old.status.provider_id and machine.gone_at is None:
                self.broken(f"nodeclaim {old.name} was released before its instance was gone")
        elif isinstance(old, Node):
            before, after = _marks_on(old), _marks_on(new) if isinstance(new, Node) else []
            for mark in before:
                if mark not in after:
                    self._marks.pop((old.name, mark), None)
            if change.author == CONTROLLER:
                self._marks.update({(old.name, mark): None for mark in after if mark not in before})

    def launched(self, machine: VirtualMachine) -> None:
        unit = self.history.by_uid.get(machine.instance.claim_uid)
        if unit is None or not self.history.exists(unit):
            self._unclaimed[machine] = None

    def waits(self) -> Iterator[Wait]:
        history = self.history
        self._unclaimed = dict.fromkeys(filter(self._lingers, self._unclaimed))
        for machine in self._unclaimed:
            stopped = machine in history.stopped
            what = f"node {machine.node_name}" if stopped else f"instance {machine.instance.provider_id}"
            yield Wait((machine, what), 2 * SLACK, f"{what} has outlived its claim")
        moving = any(unit.move for unit in history.units.values())
        for name, mark in self._marks:
            unit = history.unit_on(name)
            if not (moving if mark == _FENCE else unit and unit.leaving):
                # A move can begin and end between two looks, so each new one restarts a fence's clock.
                since = unit and unit.back_at, mark == _FENCE and len(history.moves)
                yield Wait((name, mark, since), SLACK, f"node {name} keeps {mark} for no move")
        for unit in history.units.values():
            if not unit.deleted_at and unit.uid in history.machines and not history.runs(unit):
                yield Wait(unit, 2 * SLACK, f"{unit} has outlived its instance")

    def _lingers(self, machine: VirtualMachine) -> bool:
        """If the cloud took an instance that was never registered, nothing shows whose its Node was."""
        author, node = self.history.stopped.get(machine), self.history.node_of(machine)
        return author is None or (node is not None and (author == CONTROLLER or bool(node.metadata.finalizers)))


def _marks_on(node: Node) -> list[str]:
    marks = [f"the taint {taint.key}" for taint in node.spec.taints if taint.key in (keys.DISRUPTED, keys.FENCE)]
    if node.metadata.labels.get(keys.EXCLUDE_FROM_LOAD_BALANCERS, "false") != "false":
        marks.append(f"the label {keys.EXCLUDE_FROM_LOAD_BALANCERS}")
    return marks
