import json
from dataclasses import asdict

import pytest

from nodesmith.api import keys
from nodesmith.api.kinds import NODE_CLAIM
from nodesmith.cluster.catalogue import Offering
from nodesmith.files.errors import InputError
from nodesmith.providers.kwok.catalogue import LABEL_PREFIX, builtin_types, read_catalogue
from nodesmith.providers.kwok.nodes import choose_offering
from tests.support.manifests import GIB, among, typed

PLACE = [among(keys.ZONE, "za"), among(keys.CAPACITY_TYPE, "spot")]
SIZE = {"cpu": "2", "memory": "8Gi"}


def entry(**fields):
    offerings = [{"Price": 0.1, "Available": True, "Requirements": PLACE}]
    base = {"name": "m5.large", "architecture": "amd64", "operatingSystems": ["linux"], "resources": SIZE}
    return base | {"offerings": offerings} | fields


def offering(**fields):
    return entry(offerings=[{"Price": 0.1, "Requirements": PLACE} | fields])


@pytest.fixture
def read(tmp_path):
    def read(*entries, text=None, encoding="utf-8"):
        (tmp_path / "types.json").write_text(json.dumps(entries) if text is None else text, encoding)
        return read_catalogue(tmp_path / "types.json")

    return read


def test_the_built_in_types():
    types = {type_.name: type_ for type_ in builtin_types()}
    assert len(types) == 144
    prices = {(o.zone, o.capacity_type): o.price for o in types["c-1x-arm64-windows"].offerings}
    assert len(prices) == 8
    assert prices["test-zone-d", "on-demand"] == pytest.approx(0.027147483648, abs=1e-15)
    assert prices["test-zone-a", "spot"] == pytest.approx(0.7 * 0.027147483648, abs=1e-15)
    largest = types["m-256x-amd64-linux"]
    assert largest.capacity == {"cpu": 256_000, "memory": 2048 * GIB, "pods": 1024, "ephemeral-storage": 20 * GIB}
    assert largest.labels[LABEL_PREFIX + "memory"] == "2Ti"


def test_an_entry(read):
    (type_,) = read(entry(resources=SIZE | {"example.com/GPU": 1, "hugepages-2Mi": "1Gi"}))
    assert type_.capacity == {"cpu": 2000, "memory": 8 * GIB, "pods": 110, "example.com/GPU": 1, "hugepages-2Mi": GIB}
    assert type_.allocatable == type_.capacity | {"cpu": 1900, "memory": 7 * GIB - 10 * 2**20}
    assert type_.offerings == (Offering("za", "spot", 0.1),)


@pytest.mark.parametrize(
    ("name", "cpu", "memory", "labels"),
    [
        ("m5.2xlarge", "8", "32768Mi", ["m5", "2xlarge", "8", "32Gi"]),
        ("n2-standard-4", 4, "16000M", ["n2", "4", "4", "16G"]),
        ("s2", "2.1", 1234567891, ["s", "2100m", "2100m", "1234567891"]),
    ],
)
def test_labels(read, name, cpu, memory, labels):
    (type_,) = read(entry(name=name, resources={"cpu": cpu, "memory": memory}))
    assert [type_.labels[LABEL_PREFIX + part] for part in ("family", "size", "cpu", "memory")] == labels


@pytest.mark.parametrize(
    "variant",
    [
        {name.upper(): value for name, value in entry().items()},
        entry(offerings=[{"price": 0.1, "requirements": [{k.title(): v for k, v in r.items()} for r in PLACE]}]),
        entry(offerings=[{"price": 0.1, "zone": "za", "capacityType": "spot", "Requirements": None}]),
        offering(Available=False, ReservationCapacity=0),
        offering(Requirements=[*PLACE, {"key": "reservation", "operator": "DoesNotExist"}]),
        offering(Requirements=[among("failure-domain.beta.kubernetes.io/zone", "za"), PLACE[1]]),
    ],
)
def test_other_spellings_mean_the_same(read, variant):
    assert asdict(*read(variant)) == asdict(*read(entry()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(read, encoding):
    assert asdict(*read(entry(), encoding=encoding)) == asdict(*read(entry()))


def test_an_offering_may_list_several_values_and_further_labels(read):
    (type_,) = read(offering(Requirements=[among(keys.ZONE, "za", "zb"), PLACE[1], among("rack", "r1")]))
    assert type_.offerings == tuple(Offering(zone, "spot", 0.1, labels={"rack": "r1"}) for zone in ("za", "zb"))


@pytest.mark.parametrize("system", ["linux", "windows"])
def test_a_type_launches_as_each_of_its_systems(read, system):
    claim = typed(NODE_CLAIM, {"spec": {"requirements": [among(keys.OS, system)]}})
    type_, chosen = choose_offering(claim, read(entry(operatingSystems=["linux", "windows"])), set())
    assert type_.node_labels(chosen)[keys.OS] == system


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (3, "entry 2: expected an object"),
        (entry(name=None), "entry 2: name: it is required"),
        (entry(name="a\nb"), "entry 2: name: 'a\\nb' is not a valid label value"),
        (entry(name="first"), "entry 2 (first): name: an earlier entry"),
        (entry(architecture=""), "entry 2 (m5.large): architecture: it may not be empty"),
        (entry(operatingSystems="linux"), "operatingSystems: Expected `array`"),
        (entry(resources={"cpu": "2"}), "resources.memory: it must be given"),
        (entry(resources=SIZE | {"memory": "8GB"}), "resources.memory: '8GB' is not a quantity"),
        (entry(resources=SIZE | {"memory": 8}), "resources.memory: it must be given, and exceed the 10Mi"),
        (entry(resources=SIZE | {"pods": -1}), "resources.pods: -1 is negative"),
        (entry(offerings=[]), "offerings: it needs at least one"),
        (offering(Price=None), "offerings[0].price: it is required"),
        (offering(Price="0.1"), "offerings[0].price: Expected `float`"),
        (offering(Price=float("nan")), "offerings[0].price: nan is not"),
        (offering(Requirements=PLACE[:1]), "offerings[0].requirements: none of them gives karpenter.sh/capacity-type"),
        (offering(Requirements=PLACE * 2), "offerings[0].requirements[2].key: topology.kubernetes.io/zone is given"),
        (offering(Requirements=[PLACE[0] | {"operator": "NotIn"}]), "offerings[0].requirements[0].operator"),
    ],
)
def test_a_bad_entry_is_named_in_one_line(read, bad, complaint):
    with pytest.raises(InputError, match=r"types\.json: entry 2[^\n]*$") as caught:
        read(entry(name="first"), bad)
    assert complaint in str(caught.value)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [("", "not valid JSON"), ("[{},\n]", "line 2"), ("[]", "one or more"), ("{}", "array"), ("[" * 10**5, "not valid")],
    ids=["empty", "comma", "no types", "object", "deep"],
)
def test_a_bad_file(read, text, complaint):
    with pytest.raises(InputError, match=rf"types\.json: .*{complaint}"):
        read(text=text)


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match=r"none\.json: No such file"):
        read_catalogue(tmp_path / "none.json")
