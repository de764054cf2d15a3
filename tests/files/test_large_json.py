"""Reading a piece at a time, with the sizes scaled down."""

import gzip
import io
import json

import msgspec
import pytest

from nodesmith.api.core.pods import Pod
from nodesmith.files import json_stream, manifests, streams
from nodesmith.files.errors import InputError
from nodesmith.files.manifests import read_objects
from tests.support.inputs import dumps
from tests.support.manifests import pod, pool

EVERYTHING = list(dumps.cluster(1))
PODS = [obj for obj in EVERYTHING if obj["kind"] == "Pod"]
# It holds what looks like the start of the next pod.
DECOY = PODS[0] | {"extra": [{}, {"apiVersion": "v1", "kind": "Pod", "metadata": {}}] * 400}
OBJECTS = [*EVERYTHING, DECOY, DECOY, *PODS[:5], pool(), pod("by-hand"), *PODS[:5]]


def as_kubectl(objects):
    dumps.write_list(objects, out := io.StringIO())
    return out.getvalue()


def as_list(objects, kind="List"):
    return json.dumps({"kind": kind, "apiVersion": "v1", "metadata": {"continue": ""}, "items": objects})


FORMS = {
    "kubectl": as_kubectl(OBJECTS).encode(),
    "windows": as_kubectl(OBJECTS).replace("\n", "\r\n").encode("utf-8-sig"),
    "compact": as_list(OBJECTS).encode(),
    "gzip": gzip.compress(as_list(OBJECTS).encode(), 1),
    "two lists": (as_kubectl(OBJECTS[:-3]) + as_list(OBJECTS[-3:]) + as_list([])).encode(),
    "lines": "".join(json.dumps(obj) + "\n" for obj in OBJECTS).encode(),
    "in a row": "".join(map(json.dumps, OBJECTS)).encode(),
    "yaml documents": "\n---\n".join(map(json.dumps, OBJECTS)).encode(),
}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(manifests, "LARGE_BYTES", 1000)
    monkeypatch.setattr(json_stream, "PIECE_BYTES", 50_000)

    def read(content):
        (tmp_path / "in.json").write_bytes(content.encode() if isinstance(content, str) else content)
        return [found for _, found in read_objects(["in.json"])]

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_objects(read, form):
    found = read(FORMS[form])
    assert [obj.name for obj in found] == [obj["metadata"]["name"] for obj in OBJECTS]
    made = [msgspec.convert(obj, Pod) for obj in OBJECTS if obj["kind"] == "Pod" and "uid" in obj["metadata"]]
    assert [obj for obj in found if isinstance(obj, Pod)] == made
    assert found[-7].body == pool()


def test_the_items_of_a_pod_list_are_pods(read):
    bare = [{part: obj[part] for part in ("metadata", "spec", "status")} for obj in PODS]
    assert read(as_list(bare, "PodList")) == [msgspec.convert(obj, Pod) for obj in PODS]


def test_lines_are_counted_across_pieces(read):
    lines = FORMS["kubectl"].decode().splitlines()
    assert (
        '"consolidateAfter": "30s"'
        in lines[read(FORMS["kubectl"])[-7].line_of("spec", "disruption", "consolidateAfter") - 1]
    )


def test_a_broken_dump_is_refused_with_its_line(read):
    lines = as_kubectl(PODS).splitlines()
    with pytest.raises(InputError, match=r"in.json:5000: not valid JSON: the file ends in the middle"):
        read("\n".join(lines[:5000]))
    with pytest.raises(InputError, match=r"in.json:5001: not valid JSON"):
        read("\n".join([*lines[:5000], "oops", *lines[5000:]]))
    with pytest.raises(InputError, match=r"in.json:1: nested more than 100 levels"):
        read(as_list([*PODS, "deep"]).replace('"deep"', "[" * 5000 + "]" * 5000))


def test_limits(read, monkeypatch):
    monkeypatch.setattr(json_stream, "MAX_OBJECT_BYTES", 60_000)
    with pytest.raises(InputError, match=r"in.json:1: this object is larger than the limit of 60,000 bytes"):
        read(as_list([{"text": "x" * 500_000}]))
    monkeypatch.setattr(streams, "MAX_FILE_BYTES", len(FORMS["gzip"]) * 2)
    with pytest.raises(InputError, match=r"in.json: larger than the limit"):
        read(FORMS["gzip"])


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("hold", [json.dumps, lambda obj: as_list([pool(), obj, pool()])])
@pytest.mark.parametrize("size", [59_000, 60_100, 99_000, 500_000])
def test_the_limit_of_an_object_is_exact(read, monkeypatch, pack, hold, size):
    monkeypatch.setattr(json_stream, "MAX_OBJECT_BYTES", 60_000)
    large = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "large"}, "data": {"a": "x" * size}}
    if size < 60_000:
        assert "large" in [found.name for found in read(pack(hold(large).encode()))]
    else:
        with pytest.raises(InputError, match=r"in.json:1: ConfigMap large is larger than the limit of 60,000 bytes"):
            read(pack(hold(large).encode()))
