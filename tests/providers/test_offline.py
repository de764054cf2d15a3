"""The commands that only read, with the offline part of another package's provider and with that of AWS."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from nodesmith.api import keys
from nodesmith.cli.main import app
from tests.support import manifests as m
from tests.support.inputs.sources import saved

CLASS = """
from datetime import timedelta
from typing import ClassVar

from nodesmith.api.karpenter import NodeClass
from nodesmith.api.kinds import Kind
from nodesmith.api.meta import Record
from nodesmith.providers.host import ProviderFactory
from nodesmith.providers.offline import OfflineProvider, ProviderCatalogue
from tests.support.manifests import instance_type

class AcmeSpec(Record, frozen=True):
    image: str = ""
    cpus: int = 4

class AcmeNodeClass(NodeClass, frozen=True):
    spec: AcmeSpec = AcmeSpec()
    repair_after: ClassVar = {("AnvilReady", "False"): timedelta(0)}

class AcmeOffline(OfflineProvider):
    def catalogue(self, request):
        by_class = {c.name: [instance_type(f"anvil-{c.spec.cpus}", c.spec.cpus, 16, 0.5)] for c in request.classes}
        return ProviderCatalogue([instance_type("anvil-4", 4, 16, 0.5)], "Acme's list prices", by_class)

    def class_hash(self, node_class):
        return str(len(node_class.spec.image))

KIND = Kind("acme.example/v1", "AcmeNodeClass", "acmenodeclasses", AcmeNodeClass)
"""
WITH_OFFLINE = CLASS + "FACTORY = ProviderFactory(print, KIND, offline=AcmeOffline(), imports=('acme_sdk',))"
REF = {"group": "acme.example", "kind": "AcmeNodeClass", "name": "default"}
POOL = m.pool(after="Never", template={"nodeClassRef": REF})
LABELS = {
    keys.NODE_POOL: "default",
    keys.INSTANCE_TYPE: "anvil-4",
    keys.ZONE: m.ZONES[0],
    keys.CAPACITY_TYPE: "on-demand",
}


def acme_class(**spec):
    return {"apiVersion": "acme.example/v1", "kind": "AcmeNodeClass", "metadata": {"name": "default"}, "spec": spec}


def node(*conditions):
    status = {"allocatable": {"cpu": "4", "memory": "16Gi", "pods": "110"}}
    status["conditions"] = [{"type": "Ready", "status": "True"}, *conditions]
    return {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n", "labels": LABELS}, "status": status}


def run(*args):
    result = CliRunner().invoke(app, list(map(str, args)))
    assert result.exit_code == 0, (result.output, result.exception)
    return result


@pytest.mark.parametrize("command", [["plan"], ["explain", "pod", "web-0"], ["simulate", "--for", "5m"]])
def test_a_providers_own_catalogue_is_used(tmp_path, install, command):
    install(WITH_OFFLINE)
    result = run(*command, "-f", saved(tmp_path, POOL, acme_class(cpus=6), m.deployment("web", 1)), "-o", "json")
    assert "anvil-6" in result.stdout
    assert result.stderr == ""


@pytest.mark.parametrize(("image", "drifts"), [("SECRET", False), ("another", True)])
def test_an_edit_to_its_class_drifts_nodes_in_a_dump_and_in_a_snapshot(tmp_path, install, image, drifts):
    install(WITH_OFFLINE)
    dump, snapshot = saved(tmp_path, POOL, acme_class(image="SECRET"), node()), tmp_path / "snapshot.json"
    snapshot.write_text(run("snapshot", "-f", dump).stdout)
    assert "SECRET" not in snapshot.read_text()
    assert "Acme's list prices" in snapshot.read_text()
    for path in (dump, snapshot):
        plan = run("plan", "-f", path, "-f", saved(tmp_path, acme_class(image=image)), "-o", "json").stdout
        assert bool(json.loads(plan)["moves"]) == drifts


def test_its_class_says_which_conditions_are_repaired(tmp_path, install):
    install(WITH_OFFLINE)
    path = saved(tmp_path, POOL, acme_class(), node({"type": "AnvilReady", "status": "False"}))
    options = "-f", path, "--feature-gates", "NodeRepair=true", "-o", "json"
    assert "AnvilReady is False" in run("explain", "node", "n", *options).stdout
    assert json.loads(run("simulate", "--for", "5m", *options).stdout)["nodes"] == []


@pytest.mark.parametrize("source", [CLASS + "FACTORY = ProviderFactory(print, KIND)", "import acme_sdk"])
def test_a_provider_without_an_offline_part_gets_the_bundled_catalogue(tmp_path, install, source):
    install(source)
    result = run("plan", "-f", saved(tmp_path, POOL, acme_class(cpus=6), m.deployment("web", 1)), "-o", "json")
    assert "EC2 list prices" in result.stdout
    assert "the spec of each AcmeNodeClass is not read" in result.stderr
    assert ("the provider acme cannot be loaded" in result.stderr) == (source == "import acme_sdk")


def test_the_bundled_providers_need_no_sdk_until_they_are_run():
    dump = Path(__file__).parents[2] / "examples" / "dump.yaml"
    code = (
        "import sys; sys.modules['boto3'] = sys.modules['botocore'] = None\n"
        "from nodesmith.inputs import load; print(load(sys.argv[1:]).catalogue.source)\n"
        "from nodesmith.providers.loading import load_factory; load_factory('aws')"
    )
    done = subprocess.run([sys.executable, "-c", code, dump], capture_output=True, text=True, check=False)
    assert done.stdout.startswith("EC2 list prices")
    assert "--provider aws needs the module boto3" in done.stderr
