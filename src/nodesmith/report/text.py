"""Small pieces of text that every report needs."""

from collections.abc import Iterable, Sequence

HOURS_A_MONTH = 730


def printable(text: str) -> str:
    """One line, with no control characters for a terminal to obey."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in " ".join(text.split()))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def table(rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> list[str]:
    """Lines up the rows' cells. `right` are the columns to align on the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in cells
    ]


def as_json(result: object) -> bytes:
    import msgspec  # `--help` imports this module

    return msgspec.json.format(msgspec.json.encode(result)) + b"\n"
