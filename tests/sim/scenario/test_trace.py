import math

import pytest

from nodesmith.files.errors import InputError
from nodesmith.sim.scenario.reading import TracedPod, read_trace
from nodesmith.sim.scenario.schema import ReplayTraceStep, Seconds, TraceColumns, TraceUnits

HEADER = "name,start,end,cpu,memory,gpu\n"
PODS = [
    TracedPod("a", 0, 90, {"cpu": 1500, "memory": 2**30}),
    TracedPod("b", 60, math.inf, {"cpu": 2000, "memory": 2**29, "nvidia.com/gpu": 1}),
]


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_trace(tmp_path / "t.csv", ReplayTraceStep("t.csv", **options))

    return read


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "b,60,,2,512Mi,1\na,0,90,1.5,1Gi,0\n",
        HEADER + "a,0s,1m30s,1500m,1Gi\nb,1m,,2.0,512Mi,1.0\nnever,5,5,1,1Gi,0",
        HEADER + "a,2026-01-06T12:00:00Z,2026-01-06 12:01:30,1.5,1Gi,\nb,2026-01-06T13:01:00+01:00,,2,512Mi,1\n",
        "\ufeffPods\r\n\r\nName; CPU;Memory;Start;End;GPU;\r\na; 1.5;1Gi;0;90;0;\r\n;;;;;;\r\nb;2;512Mi;60;;1;\r\n",
        '"name"\tstart\tend\tcpu\tmemory\tgpu\tnote\na\t0\t90\t1.5\t1Gi\t0\t"x\ny"\nb\t60\t\t2\t512Mi\t1\t\n',
    ],
)
def test_spellings_of_one_trace(read, text):
    assert read(text) == PODS


def test_other_columns_and_units_with_a_part_skipped(read):
    text = "name,milli,mib,cards,born,died\nold,1,1,0,0,1000\na,1500,1024,0,1000,1090\nb,2000,512,1,1060,\n"
    columns = TraceColumns(start="born", end="died", cpu="milli", memory="mib", gpu="cards")
    assert read(text, columns=columns, units=TraceUnits("m", "Mi"), skip=Seconds(1000)) == PODS


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "t.csv:1: there is no column start, cpu, memory"),
        ("born,cpu,memory\n", "t.csv:1: there is no column start among born, cpu, memory"),
        ("start,cpu,cpu,memory\n", "two columns named cpu"),
        (HEADER, "no rows"),
        (HEADER + "a,0,9,1,1Gi,0\nTotal,0,9,1,1Gi,0", "t.csv:3: this looks like a row of totals"),
        ("start,cpu,memory\n# a comment\n#REF!,1,1Gi", "t.csv:3: column start"),
        (HEADER + "a,0,9,1,1Gi,0\nb,soon,9,1,1Gi,0", "t.csv:3: column start: 'soon' is not a time"),
        (HEADER + "a,01/02/2026,,1,1Gi,0", "not a time"),
        (HEADER + "a,9,5,1,1Gi,0", "ends (5) before it starts (9)"),
        (HEADER + "a,0,9,,1Gi,0", "column cpu: it is empty"),
        (HEADER + "a,0,9,-1,1Gi,0", "negative"),
        (HEADER + 'a,0,9,"1,5",1Gi,0', "'1,5' is ambiguous"),
        (HEADER + "a,0,9,1,5,1Gi,0", "more cells than the header"),
        (HEADER + "a,0,9,1,512,0", "512 would be bytes; give the step `units: {memory: Mi}`"),
        (HEADER + "a,0,9,4000,1Gi,0", "4000 would be cores"),
        (HEADER + "a,0,9,1,1Gi,0\nb,2026-01-06T12:00:00Z,,1,1Gi,0", "cannot be mixed"),
        (HEADER.encode("utf-16"), "not a CSV file in UTF-8"),
    ],
)
def test_mistakes(read, text, words):
    with pytest.raises(InputError) as caught:
        read(text)
    assert words in str(caught.value)
