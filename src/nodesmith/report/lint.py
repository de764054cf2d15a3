"""Lint's findings as text for people."""

from collections import Counter
from collections.abc import Sequence

from nodesmith.inputs.findings import Finding
from nodesmith.report.text import counted, printable


def as_text(findings: Sequence[Finding]) -> str:
    """Prints each finding as a compiler does, so that editors and CI systems can link to the line."""
    lines = []
    for found in findings:
        lines.append(printable(f"{found.file}:{found.line}: {found.severity}: {found.message} [{found.code}]"))
        lines.append(f"  fix: {printable(found.fix)}")
    counts = Counter(found.severity for found in findings)
    totals = ", ".join(counted(counts[kind], kind) for kind in ("error", "warning", "notice") if counts[kind])
    return "\n".join([*lines, "", totals] if findings else ["No mistakes found."]) + "\n"
