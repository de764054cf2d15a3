"""Finding, installing and starting the Kubernetes programs."""

import asyncio
import os
import platform
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from nodesmith.sandbox import programs as install
from nodesmith.sandbox.control_plane import ControlPlane
from nodesmith.sandbox.programs import NAMES, VERSION_VARIABLE, SandboxError, UnsupportedPlatform, find_programs
from tests.support.processes.sandbox import live_processes


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """Programs that do nothing but wait, first on PATH."""
    folder = tmp_path / "bin"
    folder.mkdir()
    for name in NAMES:
        (folder / name).write_text('#!/bin/sh\n[ "$1" = --version ] || exec /bin/sleep 60\n')
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.delenv(VERSION_VARIABLE, raising=False)
    return folder


def test_a_platform_with_no_build_needs_every_program_on_path(on_path, monkeypatch):
    monkeypatch.setenv("PATH", str(on_path))
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    assert find_programs() == {name: on_path / name for name in NAMES}
    (on_path / "etcd").unlink()
    with pytest.raises(UnsupportedPlatform, match=r"no build .* riscv64; put these programs on PATH: etcd$"):
        find_programs()


@pytest.mark.parametrize(
    ("option", "variable", "version"), [("1.30", "1.32", "1.30"), (None, "1.32", "1.32"), ("v1.32.3", "", "1.32.3")]
)
def test_a_version_that_is_asked_for_comes_before_path(on_path, tmp_path, monkeypatch, option, variable, version):
    installs = []
    monkeypatch.setattr(install, "install_once", lambda *args: installs.append(args))
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setenv(VERSION_VARIABLE, variable)
    programs = ControlPlane(version=option).programs
    [(prefix, specs)] = installs
    assert (prefix.name, programs["kubectl"].parent) == (f"kubernetes-{version}", prefix / "bin")
    assert f"kubernetes-server {version}.*" in specs
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    with pytest.raises(UnsupportedPlatform, match="ask for no version"):
        find_programs(option)


def test_a_failed_start_shows_the_log_and_leaves_nothing(on_path, tmp_path, monkeypatch):
    def children():
        return [pid for pid, parent in live_processes().items() if parent == os.getpid()]

    (on_path / "etcd").write_text("#!/bin/sh\necho the disk is full; exit 3\n")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = children()
    with pytest.raises(SandboxError, match=r"etcd ended with status 3.*\nthe disk is full"), ControlPlane():
        pass
    assert len(children()) == len(before)
    assert list(tmp_path.iterdir()) == [on_path]


def test_an_interrupted_install_is_redone_once_by_concurrent_callers(tmp_path, monkeypatch):
    prefix, attempts = tmp_path / "cache" / "kubernetes", []

    async def download(prefix, _):
        attempts.append(prefix)
        prefix.mkdir()
        (prefix / f"attempt-{len(attempts)}").touch()
        if len(attempts) == 1:
            raise ConnectionError("connection\nreset")
        await asyncio.sleep(0.2)

    monkeypatch.setattr(install, "_download_and_link", download)
    with pytest.raises(SandboxError, match=r"could not install .*: connection reset$"):
        install.install_once(prefix, ["etcd"])
    assert not prefix.exists()
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda _: install.install_once(prefix, ["etcd"]), range(4)))
    assert [path.name for path in prefix.glob("attempt-*")] == ["attempt-2"]
