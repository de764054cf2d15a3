"""Our reading and writing of YAML, held against kubectl's."""

import contextlib
import json
import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodesmith.files.documents import ParseError
from nodesmith.files.json_reader import read_json
from nodesmith.files.yaml_documents import dump_documents, read_yaml

HEAD = "apiVersion: v1\nkind: Thing\nmetadata: {name: a}\n"
READINGS = {
    "y": True,
    "Off": False,
    "oFF": "oFF",
    "~": None,
    "010": 8,
    "08": 8,
    "0o10": 8,
    "0x1F": 31,
    "-0b11": -3,
    "1_000": 1000,
    "1e3": 1000,
    "-.5": -0.5,
    "._5": "._5",
    "12:30": "12:30",
    "2026-01-01": "2026-01-01",
    "=": "=",
    "12e45678": "12e45678",
    "'1'": "1",
    "!!str 1": "1",
    "!!int '3'": 3,
    "!other 3": "3",
    "!!binary aGk=": "hi",
    "{1: a, yes: b, 1.50: c}": {"1": "a", "true": "b", "1.5": "c"},
    "{<<: {a: 2, b: 3}, a: 1}": {"a": 1, "b": 3},
    "{a: 1, <<: {a: 2}}": {"a": 2},
    "{<<: [{a: 1}, {a: 2}]}": {"a": 1},
    "{'<<': {a: 1}}": {"<<": {"a": 1}},
}
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.text("0189.e_-xyn<"),
    lambda inner: st.lists(inner) | st.dictionaries(st.text("01yn<~a"), inner),
    max_leaves=10,
)


def short_words(count):
    chance = random.Random(0)
    return ["".join(chance.choices("00178._eExXob+-yn", k=chance.randint(1, 5))) for _ in range(count)]


@pytest.fixture
def kubectl_reads(kubernetes_programs):
    def reads(text):
        argv = [kubernetes_programs["kubectl"], "label", "--local", "-f", "-", "a=b", "-o", "json"]
        return json.loads(subprocess.run(argv, input=HEAD + text, text=True, capture_output=True, check=True).stdout)

    return reads


@pytest.mark.parametrize("text", READINGS)
def test_reading(text):
    assert json.dumps(read_yaml(f"v: {text}".encode())[0].value) == json.dumps({"v": READINGS[text]})


def test_kubectl_reads_as_we_do(kubectl_reads):
    words = [*READINGS, *(word for word in short_words(3000) if word != "-")]
    text = "v:\n" + "".join(f"- {word}\n" for word in words)
    ours, theirs = read_yaml(text.encode())[0].value["v"], kubectl_reads(text)["v"]
    assert [(word, a, b) for word, a, b in zip(words, ours, theirs, strict=True) if a != b] == []


def test_kubectl_reads_back_the_text_that_we_write(kubectl_reads):
    words = [*READINGS, "000038113", "two\nlines\n", "<<", *short_words(3000)]
    assert kubectl_reads(dump_documents([{"v": words}]))["v"] == words


@given(st.lists(VALUES, max_size=3))
def test_what_is_written_is_read_back(values):
    documents = [{"v": value} for value in values]
    assert [document.value for document in read_yaml(dump_documents(documents).encode())] == documents


@given(st.lists(st.sampled_from([*"{}[]:,\"'-?#|\n\t \\1a\xff", "&a ", "*a", "<<: ", "!!int ", "---\n", '"a":'])))
def test_any_input_gives_lines_within_it_or_is_refused(pieces):
    data = "".join(pieces).encode("latin-1")
    for reader in (read_yaml, read_json):
        with contextlib.suppress(ParseError):
            assert all(1 <= document.locate(["a", 0]) <= data.count(b"\n") + 2 for document in reader(data) or ())
