"""Installing a made-up provider."""

import sys

import pytest


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(source, extra=""):
        info = tmp_path / "acme_nodes-1.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: acme-nodes\nVersion: 1\n{extra}")
        (info / "entry_points.txt").write_text("[nodesmith.providers]\nacme = acme_nodes:FACTORY\n")
        (tmp_path / "acme_nodes.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("acme_nodes", None)
