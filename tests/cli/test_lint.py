import json
import sys

import pytest

from nodesmith.cli.main import main
from nodesmith.files.yaml_documents import dump_documents
from tests.support import manifests as m
from tests.support.sim.simulating import write_small_catalogue


@pytest.fixture
def lint(monkeypatch, capfd, tmp_path):
    def call(text, *flags):
        monkeypatch.chdir(tmp_path)
        (tmp_path / "in.yaml").write_text(text if isinstance(text, str) else dump_documents(text))
        catalogue = f"--instance-types-file-path={write_small_catalogue(tmp_path)}"
        monkeypatch.setattr(sys, "argv", ["nodesmith", "lint", "-f", "in.yaml", catalogue, *flags])
        with pytest.raises(SystemExit) as caught:
            main()
        return (caught.value.code, *capfd.readouterr())

    return call


def test_clean_input(lint):
    assert lint([m.pool()]) == (0, "No mistakes found.\n", "")


def test_an_error_fails_and_a_warning_does_not(lint):
    status, out, _ = lint([m.pool(startupTaints=[])], "-o", "json")
    [finding] = json.loads(out)["findings"]
    assert (status, finding["severity"], finding["file"]) == (1, "error", "in.yaml")
    assert list(finding) == ["severity", "code", "message", "file", "line", "object", "field", "fix"]
    status, out, _ = lint([m.pdb("web", maxUnavailable=0)])
    assert status == 0
    assert out.startswith("in.yaml:")
    assert out.endswith("[PdbNeverAllows]\n  fix: set maxUnavailable: 1\n\n1 warning\n")


def test_workloads_alone_are_said_to_be_unchecked(lint):
    status, _, err = lint([m.deployment("web", 1)])
    assert status == 0
    assert "no usable NodePool" in err


def test_unreadable_input(lint):
    status, out, err = lint("kind: NodePool\n  spec: [")
    assert (status, out) == (2, "")
    assert err.startswith("nodesmith: in.yaml:2: ")


def test_a_terminal_is_given_only_text(lint):
    _, out, _ = lint([m.pool(**{"\x1b[31m[bold]": 1})])
    assert "\\x1b[31m[bold]" in out
    assert "\x1b" not in out


def test_a_misspelt_gate_is_named(lint):
    assert "NodeOverlays is not one of" in lint([m.pool()], "--feature-gates=NodeOverlays=true")[2]
