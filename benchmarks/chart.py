"""Draws bills.svg from the table in docs/reference/performance.md: `python benchmarks/chart.py`."""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs" / "reference"
BILL = r" ([\d,.]+) \((\d+)\) \|"
ROW = re.compile(rf"^\| (.+?) \| (\d) \| (\w+) \| ([\d,.]+) \|{BILL}{BILL}", re.MULTILINE)
COLOURS = {"Karpenter": "#9aa3ad", "nodesmith": "#1f6feb"}
LEFT, BOUND, TOP, BAR, PITCH, WIDTH = 210, 220, 44, 11, 30, 760


def dollars(text):
    return float(text.replace(",", ""))


def label(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def shapes(rows):
    yield label(LEFT + BOUND, TOP - 10, "lower bound", "middle")
    for number, (name, colour) in enumerate(COLOURS.items()):
        yield f'<rect x="{10 + 100 * number}" y="12" width="{BAR}" height="{BAR}" fill="{colour}"/>'
        yield label(26 + 100 * number, 22, name)
    for number, (workload, seed, stage, bound, *bills) in enumerate(rows):
        y = TOP + number * PITCH
        yield label(LEFT - 8, y + BAR + 4, f"{workload}, seed {seed}, {stage}", "end")
        for colour, bill, nodes in zip(COLOURS.values(), bills[::2], bills[1::2], strict=True):
            ratio = dollars(bill) / dollars(bound)
            yield f'<rect x="{LEFT}" y="{y}" width="{ratio * BOUND:.0f}" height="{BAR}" fill="{colour}"/>'
            yield label(LEFT + ratio * BOUND + 5, y + BAR - 1, f"{ratio:.2f}×, {nodes} node{'s' * (nodes != '1')}")
            y += BAR + 1
    yield f'<path d="M{LEFT + BOUND} {TOP - 6}v{len(rows) * PITCH + 4}" stroke="#000" stroke-dasharray="3"/>'


def main():
    rows = ROW.findall((DOCS / "performance.md").read_text())
    size = f'width="{WIDTH}" height="{TOP + len(rows) * PITCH + 6}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">'
    (DOCS / "bills.svg").write_text("\n".join([head, f'<rect {size} fill="#fff"/>', *shapes(rows), "</svg>\n"]))


if __name__ == "__main__":
    main()
