import gzip
import io
import json
import sys

import pytest

from nodesmith.files import manifests
from nodesmith.files.errors import InputError
from nodesmith.files.manifests import read_manifests
from nodesmith.files.yaml_documents import dump_documents
from tests.support.manifests import deployment, pod, pool

OBJECTS = [pool(), deployment("web", 3, annotations={"note": "café ${HOME} 🙂"})]
AS_LIST = {"apiVersion": "v1", "kind": "List", "items": OBJECTS}
HEAD = "apiVersion: v1\nkind: Thing\n"
TEXTS = {
    "documents": dump_documents(OBJECTS),
    "helm output": "---\n# Source: empty.yaml\n---\n" + dump_documents(OBJECTS) + "---\n",
    "yaml list": dump_documents([AS_LIST]),
    "json list": json.dumps(AS_LIST, indent="\t"),
    "nested lists": json.dumps(AS_LIST | {"items": [AS_LIST, AS_LIST | {"items": None}]}),
    "json in a row": "".join(json.dumps(obj, indent=2) for obj in OBJECTS),
    "json lines": "".join(json.dumps(obj) + "\n" for obj in OBJECTS),
    "json as yaml documents": "\n---\n".join(json.dumps(obj, ensure_ascii=False) for obj in OBJECTS),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        (tmp_path / "in.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_manifests(["in.yaml"])

    return read


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_way_of_saving_gives_the_same_objects(read, form, encoding, newline):
    assert [m.body for m in read(TEXTS[form].replace("\n", newline).encode(encoding))] == OBJECTS


@pytest.mark.parametrize("form", TEXTS)
def test_gzip_is_unpacked_whatever_its_name(read, form):
    assert [m.body for m in read(gzip.compress(TEXTS[form].encode("utf-16")))] == OBJECTS


def test_damaged_gzip_is_named(read):
    with pytest.raises(InputError, match=r"in\.yaml: the gzip data is damaged or cut short"):
        read(gzip.compress(HEAD.encode())[:-9])


def test_a_folder_is_read_in_order_without_other_files_or_subfolders(tmp_path):
    (tmp_path / "deeper.yaml").mkdir()
    for name in ("b.yml", "a.json", "c.yaml", "notes.txt", "deeper.yaml/d.yaml"):
        (tmp_path / name).write_text(json.dumps(pod(name)))
    assert [(m.name, m.file) for m in read_manifests([tmp_path])] == [
        (name, str(tmp_path / name)) for name in ("a.json", "b.yml", "c.yaml")
    ]


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXTS["documents"].encode())))
    assert read_manifests(["-"])[0].describe() == "standard input:1: NodePool default"


def test_whole_numbers_in_json_are_integers(read):
    [thing] = read('{"apiVersion": "v1", "kind": "Thing", "v": [2.0, 1e3, 0.5]}')
    assert json.dumps(thing.body["v"]) == "[2, 1000, 0.5]"


def test_items_of_a_typed_list_take_its_kind(read):
    [item] = read("{apiVersion: v1, kind: PodList, items: [{metadata: {name: a}}]}")
    assert item.body == {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}}


@pytest.mark.parametrize(
    "text",
    [
        "apiVersion: v1\nkind: List\nitems:\n- apiVersion: v1\n  kind: A\n  steps:\n  - one\n  - at: 1\n    do: x\n",
        '{"apiVersion": "v1",\n"kind": "List",\n"items": [\n{"apiVersion": "v1",\n"kind": "A",\n"steps": [\n"one",\n'
        '{"at": 1,\n"do": "x"}]}]}',
    ],
)
def test_lines_of_objects_fields_and_items(read, text):
    [item] = read(text)
    paths = [(), ("steps",), ("steps", 0), ("steps", 1), ("steps", 1, "do"), ("steps", 1, "absent"), ("kind", 3)]
    assert [item.line_of(*path) for path in paths] == [4, 6, 7, 8, 9, 8, 5]


def test_uses_of_an_anchor_are_separate_values(read):
    [thing] = read(HEAD + "a: &shared {k: [1]}\nb: *shared\nc: {<<: *shared}")
    thing.body["a"]["k"].append(2)
    assert thing.body["b"] == thing.body["c"] == {"k": [1]}


BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
DEEP_BY_ALIAS = "a: &a " + "[" * 60 + "]" * 60 + "\nb: " + "[" * 60 + "*a" + "]" * 60
MISTAKES = [
    (HEAD + "a:\n\tb: 1", "4: not valid YAML.*not tabs"),
    ("```yaml\n" + HEAD, "1: .*Markdown fence"),
    ("apiVersion:\N{NO-BREAK SPACE}v1\nkind: Thing", "2: .*no-break space"),
    (HEAD + "a: 1\nb: 2\na: 3", "5: the key 'a' is already on line 3"),
    (HEAD + HEAD, "3: the key 'apiVersion' is already on line 1 .is a --- missing"),
    (HEAD + "name: {{ .Values.name }}", "3: .*helm template"),
    ("{{- if .Values.on }}\n" + HEAD, "1: .*helm template"),
    ("Name:   web\nNamespace:  shop\n", "1: .*kubectl describe"),
    ("Name:   web\nLabels:  a=b\nAnnotations:  x: y\n", "1: .*kubectl describe"),
    ("Name:   web\nLabels:  a=b\nAnnotations:  x: y\n".encode("utf-16"), "1: .*kubectl describe"),
    ((HEAD + "name: {{ .Values.name }}").encode("utf-16"), "3: .*helm template"),
    (HEAD + "name: {{ .Release.Name }}-web\n", "3: .*helm template"),
    ("{{/*\nA comment.\nMore.\n*/}}\n" + HEAD, r"\d: .*helm template"),
    ('{"kind": "A", "apiVersion": "v1", "a": "\\ud800"}', "1: .*half of a character"),
    (HEAD + "metadata:\n  name: web-{{ .Release.Name }}", "4: .*helm template"),
    ('// mine\n{\n"kind": "A"}', "1: remove the comment"),
    ('Warning: v1 Endpoints is deprecated\n{\n"kind": "A"\n}', "1: this line is a message"),
    ("Pulled: charts.example/shop:1.0\nDigest: sha256:ab\n---\n" + HEAD, "1: this line is a message"),
    ('{"kind": "A",\n"b": "cut', r"2: not valid JSON: Unterminated string \(column 6"),
    ("NAME  READY\nweb   1/1\n", "1: expected a Kubernetes object"),
    (HEAD + "---\napiVersion: v1\n", "4: .*kind is missing"),
    (HEAD + "metadata:\n  name: no", "4: Thing: metadata.name is read as False; put it in quotes"),
    (HEAD + "metadata: [a]", "3: Thing: metadata must be a mapping"),
    ("apiVersion: v1\nkind: List\nitems: 3", "3: List: items must be a list"),
    (HEAD + "a: &a [*a]", r"3: \*a names no anchor"),
    (HEAD + "a: {<<: 3}", "3: << needs a mapping"),
    (HEAD + "a: .inf", "3: Kubernetes has no number"),
    (HEAD + "a: !!bool x", "3: 'x' is not a !!bool"),
    (HEAD + "a: \x00", "3: not valid YAML: control characters"),
    (HEAD.encode() + "a: café au lait".encode("latin-1"), "3: not UTF-8 text"),
    (BOMB, r"\d+: aliases expand to more than 1,000,000 values"),
    (DEEP_BY_ALIAS, "2: nested more than 100 levels"),
    ("a: " + "[" * 100 + "]" * 100, "1: nested more than 100 levels"),
    ("a: " + "[" * 100_000, "1: .*nest"),
    ('{"a": ' + "[" * 100_000, "1: nested more than 100 levels"),
    ('{"a": ' + "[" * 100 + "]" * 100 + "}", "1: nested more than 100 levels"),
    ('{"kind": "A",\n"kind": "B"}', "2: the key 'kind' is already on line 1"),
    ('{"kind": "A",\n"b": [1,\n', "3: not valid JSON"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_named_with_its_file_and_line(read, content, message):
    with pytest.raises(InputError, match=f"^in.yaml:{message}") as raised:
        read(content)
    assert "\n" not in str(raised.value)


def test_paths_with_nothing_to_read(read, tmp_path):
    with pytest.raises(InputError, match=r"the folder has no \.json"):
        read_manifests([tmp_path])
    with pytest.raises(InputError, match="URLs are not read"):
        read_manifests(["https://example.invalid/pool.yaml"])
    with pytest.raises(InputError, match=r"absent\.yaml: No such file"):
        read_manifests(["absent.yaml"])
    with pytest.raises(InputError, match=r"no Kubernetes objects in in\.yaml"):
        read("# nothing\n---\n")


def test_input_past_the_size_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(manifests, "MAX_WHOLE_BYTES", len(HEAD))
    assert len(read(HEAD)) == 1
    with pytest.raises(InputError, match="larger than the limit"):
        read(HEAD + "\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(HEAD.encode() * 2)))
    with pytest.raises(InputError, match="standard input: larger than the limit"):
        read_manifests(["-"])
