"""What the controller did to a pod, a workload or a node, from its saved logs."""

import codecs
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

import msgspec

from nodesmith.analysis.explain.subjects import WORKLOAD, find_workload
from nodesmith.analysis.workloads import presumed_names
from nodesmith.api.core.duration import format_duration, format_time
from nodesmith.api.history import (
    DOWNTIME,
    EVICTION,
    EXTENSION,
    FINISH,
    LAUNCH,
    MESSAGE,
    REMOVAL,
    RESUMPTION,
    ROLLBACK,
    HistoryRecord,
)
from nodesmith.api.meta import Moment, Record
from nodesmith.api.reasons import Reason
from nodesmith.files.errors import InputError
from nodesmith.files.faults import suggestion
from nodesmith.files.streams import InputStream, opened

_CHUNK = 2**20  # longer than any line of ours
_JOINED = "registered nodeclaim"
_BY_NO_MOVE = "Forceful Termination"
_DETACHED, _PUT_BACK = "detached", "put back"
_STAYED = ("refused", _DETACHED, _PUT_BACK)
_ENDINGS = {"gone": ", until it wanted none", "limit": " or more"}


class _Line(Record, frozen=True):
    level: str
    time: Moment
    logger: str
    message: str


class _Named(Record, frozen=True):
    name: str


class _Joined(Record, frozen=True, rename="pascal"):
    node_claim: _Named
    node: _Named


@dataclass
class LoggedHistory:
    """The history records found in saved logs."""

    entries: dict[HistoryRecord, None] = field(default_factory=dict)  # without repeats, since saved logs overlap
    node_of: dict[str, str] = field(default_factory=dict)
    """By claim. A launch is recorded before its node has a name."""
    skipped: int = 0


class ObjectHistory(msgspec.Struct, frozen=True):
    """What happened to one pod, workload or node."""

    kind: str
    name: str
    reasons: list[Reason]
    records: list[HistoryRecord]
    summary: str = ""  # of a workload's evictions


class HistoryResult(msgspec.Struct, frozen=True, rename="camel"):
    """The result of `nodesmith explain --history`."""

    items: list[ObjectHistory]
    skipped_lines: int


def read_logs(files: Sequence[str]) -> LoggedHistory:
    """Collects the history records from log files. Raises InputError."""
    log = LoggedHistory()
    for file in files:
        with opened(file) as stream:
            for line in filter(str.strip, _lines(stream)):
                text = line[line.find("{") :]  # kubectl may have put the pod's name or the time in front
                try:
                    _take(log, text)
                except (msgspec.DecodeError, RecursionError):
                    log.skipped += 1
    return log


def _lines(stream: InputStream) -> Iterator[str]:
    data, rest = stream.read(_CHUNK), ""
    # A log that was truncated under its writer starts with zeros, which are no sign of UTF-32.
    decoder = codecs.getincrementaldecoder("utf-8" if data[:1] == b"\0" else json.detect_encoding(data))("replace")
    while data:
        *lines, rest = (rest[-_CHUNK:] + decoder.decode(data)).split("\n")
        yield from lines
        data = stream.read(_CHUNK)
    yield rest


def _take(log: LoggedHistory, text: str) -> None:
    message = msgspec.json.decode(text, type=_Line).message
    if message == MESSAGE:
        log.entries[msgspec.json.decode(text, type=HistoryRecord)] = None
    elif message == _JOINED:
        joined = msgspec.json.decode(text, type=_Joined)
        log.node_of[joined.node_claim.name] = joined.node.name


def history_of(log: LoggedHistory, subject: str) -> HistoryResult:
    """Tells the subject's history. Raises InputError if it is not a pod, workload or node, or is not in the log."""
    kind, _, name = subject.partition("/")
    entries = sorted(log.entries, key=_seconds)
    if not ((kind == "pod" and "/" in name) or (kind == "node" and name)):
        workloads = {found for entry in entries for found in _workloads(entry)}
        if (
            workload := find_workload(subject, workloads, f"has an eviction among the log's {len(entries)} records")
        ) is None:
            forms = "pod/NAMESPACE/NAME, a workload such as deployment/NAMESPACE/NAME, or node/NAME"
            raise InputError(f"--history tells of {forms}, and not of {subject!r}")
        kind, name = WORKLOAD, workload

    evictions = [entry for entry in entries if kind == WORKLOAD and name in _workloads(entry)]
    its_pods = {entry.pod for entry in evictions}

    def names(entry: HistoryRecord) -> list[str]:
        if kind == WORKLOAD:  # a launch names pods, and not their owners
            return _workloads(entry) if its_pods.isdisjoint(entry.pods) else [name]
        nodes = entry.node or log.node_of.get(entry.claim), *entry.nodes
        return list(filter(None, (entry.pod, *entry.pods) if kind == "pod" else nodes))

    if not (own := [entry for entry in entries if name in names(entry)]):
        known = {found for entry in entries for found in names(entry)}
        read = f"{len(entries)} records, and {log.skipped} lines that are not nodesmith's or are cut off"
        raise InputError(f"the log has nothing on {kind} {name}: it has {read}{suggestion(name, sorted(known))}")
    moves, nodes = {entry.move for entry in own} - {""}, {entry.node for entry in own} - {""}
    claims = {entry.claim for entry in own if entry.record == REMOVAL}
    pods = {entry.pod for entry in own}

    def bears_on_them(entry: HistoryRecord) -> bool:
        if entry.record == REMOVAL:
            return entry.node in nodes
        if entry.record == LAUNCH:  # one move of a roll may launch hundreds
            return entry.claim in claims or (entry.move in moves and not pods.isdisjoint(entry.pods))
        if entry.record == DOWNTIME and not entry.move:
            return not nodes.isdisjoint(entry.nodes)
        return entry.record != EVICTION and entry.move in moves

    records = [entry for entry in entries if bears_on_them(entry) or name in names(entry)]
    removals = [entry for entry in records if entry.record == REMOVAL]
    ends = _ends_of_detachings(records)
    told = [entry for entry in records if entry not in ends.values()]
    if kind == WORKLOAD:
        told = [entry for entry in (_with_downtime_of(its_pods, entry) for entry in told) if entry]
    reasons = [_detaching(e, ends.get(e), removals) if e.outcome == _DETACHED else _reason(e, removals) for e in told]
    summary = _summary(evictions, entries) + _time_down(told) if evictions else ""
    return HistoryResult([ObjectHistory(kind, name, reasons, records, summary)], log.skipped)


def _workloads(entry: HistoryRecord) -> list[str]:
    """The names of an evicted pod's controller, and of whatever may control that."""
    kind, _, name = entry.owner.partition("/")
    return presumed_names(kind, entry.pod.partition("/")[0], name) if name else []


def _summary(evictions: Sequence[HistoryRecord], entries: Sequence[HistoryRecord]) -> str:
    # A pod that was evicted may later be deleted by force too, and a StatefulSet's comes back under its name.
    gone = {(one.pod, one.node): one.cause for one in reversed(evictions) if one.outcome not in _STAYED}
    causes = ", ".join(f"{count} as {cause}" for cause, count in Counter(gone.values()).most_common())
    outcomes = Counter(one.outcome for one in evictions)
    refused, detached, put_back = (outcomes[outcome] for outcome in _STAYED)
    times = [format_time(entry.time) for entry in entries if entry.time]
    period = f" in the records from {times[0]} to {times[-1]}" if times else ""
    words = f"had {len(gone)} pod{'s' * (len(gone) != 1)} evicted{period}" + f": {causes}" * bool(gone)
    words += f"; {detached} detached to start a successor first" * bool(detached)
    words += f"; {put_back} put back" * bool(put_back)
    return words + f"; {refused} eviction{'s' * (refused > 1)} met a refusal" * bool(refused)


def _with_downtime_of(pods: Collection[str], entry: HistoryRecord) -> HistoryRecord | None:
    """Returns the record without other workloads' downtime, or None if it tells of nothing else."""
    if entry.record != DOWNTIME:
        return entry
    own = tuple(one for one in entry.down if one.pod in pods)
    return msgspec.structs.replace(entry, down=own, seconds=sum(one.seconds for one in own)) if own else None


def _time_down(records: Sequence[HistoryRecord]) -> str:
    seconds = sum(one.seconds for entry in records for one in entry.down)
    return f"; moves and expiries left it with no Ready replica for {_span(seconds)}" * bool(seconds)


def _seconds(entry: HistoryRecord) -> float:
    return entry.time.timestamp() if entry.time else 0


def _ends_of_detachings(records: Sequence[HistoryRecord]) -> dict[HistoryRecord, HistoryRecord]:
    """Returns for each detaching the record of how it ended, since the two are one move of the pod."""
    ends, detached = {}, dict[str, HistoryRecord]()
    for entry in (entry for entry in records if entry.record == EVICTION and entry.outcome != "refused"):
        if entry.outcome == _DETACHED:
            detached[entry.pod] = entry
        elif start := detached.pop(entry.pod, None):
            ends[start] = entry
    return ends


def _detaching(start: HistoryRecord, end: HistoryRecord | None, removals: Sequence[HistoryRecord]) -> Reason:
    when = format_time(start.time) if start.time else ""
    message = (
        f"{when} pod {start.pod} on node {start.node} was detached from {start.owner} to start its successor first"
    )
    message += f", {_cause(start, removals)}"
    if end:
        message += f"; it was {end.outcome} {_span(_seconds(end) - _seconds(start))} later"
        message += f": {end.why}" if end.why else ""
    return Reason(_code(end or start), message, f"node/{start.node}")


def _code(eviction: HistoryRecord) -> str:
    return eviction.outcome.title().replace(" ", "")


def _span(seconds: float) -> str:
    return (
        f"{seconds:.1f}s" if 0 < seconds < 1 else format_duration(timedelta(seconds=round(min(max(seconds, 0), 1e9))))
    )


def _downtime(entry: HistoryRecord) -> str:
    who = f"move {entry.move}" if entry.move else f"the expiry of node {', '.join(entry.nodes)}"
    if not entry.down:
        return f"{who} left no workload without a Ready replica"
    each = (f"{one.workload} for {_span(one.seconds)}{_ENDINGS.get(one.ended, '')}" for one in entry.down)
    return f"{who} left workloads without a Ready replica for {_span(entry.seconds or 0)} in all: {'; '.join(each)}"


def _reason(entry: HistoryRecord, removals: Sequence[HistoryRecord]) -> Reason:
    when, why = format_time(entry.time) if entry.time else "", f": {entry.why}" if entry.why else ""
    if entry.record == EVICTION:
        whose = f" of {entry.owner}" if entry.owner else ""
        did = "was refused eviction" if entry.outcome == "refused" else f"was {entry.outcome}"
        where = "on" if entry.outcome == _PUT_BACK else "from"
        message = f"pod {entry.pod}{whose} {did} {where} node {entry.node}, {_cause(entry, removals)}{why}"
        return Reason(_code(entry), f"{when} {message}", f"node/{entry.node}")
    if entry.record == LAUNCH:
        purpose = f"move {entry.move}" if entry.move else "pods that waited"
        offering = f"{entry.offering} at ${entry.price or 0:.4f} an hour"
        message = f"nodeclaim {entry.claim} was created for {purpose}: {offering}"
        return Reason("Launched", f"{when} {message}", f"nodeclaim/{entry.claim}")
    if entry.record == REMOVAL:
        message = f"node {entry.node} was deleted as {entry.cause}{why}"
        return Reason("NodeRemoved", f"{when} {message}", f"node/{entry.node}")
    if entry.record == ROLLBACK:
        return Reason("RolledBack", f"{when} move {entry.move} was rolled back ({entry.cause}){why}")
    if entry.record in (EXTENSION, RESUMPTION):
        return Reason(
            "MoveExtended" if entry.record == EXTENSION else "MoveResumed",
            f"{when} move {entry.move} was {entry.outcome}{why}",
        )
    if entry.record == DOWNTIME:
        return Reason("Downtime", f"{when} {_downtime(entry)}")
    if entry.record == FINISH:
        return Reason("MoveFinished", f"{when} move {entry.move} finished, and changed the bill by {_change(entry)}")
    return Reason("Recorded", f"{when} {entry.record}: {entry.outcome} ({entry.cause}){why}")


def _change(entry: HistoryRecord) -> str:
    saving = entry.saving or 0
    return f"{'-' if saving > 0 else '+'}${abs(saving):.4f} an hour"


def _cause(eviction: HistoryRecord, removals: Sequence[HistoryRecord]) -> str:
    if eviction.cause != _BY_NO_MOVE:
        saving = "" if eviction.saving is None else f", planned to change the bill by {_change(eviction)}"
        return f"as {eviction.cause}" + (f" in move {eviction.move}{saving}" if eviction.move else "")
    # A node's name comes from its address, which a later node may get too.
    if before := [r for r in removals if r.node == eviction.node and _seconds(r) <= _seconds(eviction)]:
        return f"which was going because {before[-1].why}"
    return "which was going by no decision that is in this log, as when someone deletes its NodeClaim"
