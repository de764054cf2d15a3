"""Running `nodesmith sandbox` as a user does, and watching it from outside."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from nodesmith.files.yaml_documents import dump_documents
from nodesmith.sandbox.programs import find_programs


def eventually(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := holds()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.2)
    return value


def live_processes():
    """The parent of each process that has not ended, by its id."""
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid=,stat="], text=True)
    return {int(pid): int(parent) for pid, parent, state in map(str.split, table.splitlines()) if state[0] != "Z"}


def write_manifests(path, *manifests):
    path.write_text(dump_documents(manifests))
    return path


class Sandbox:
    def __init__(self, process, output):
        self.process, self._output = process, output

    @property
    def output(self):
        """Both stdout and stderr, so far."""
        return self._output.read_text()

    def await_output(self, pattern):
        def found():
            ended = self.process.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        return eventually(found)

    def kubectl(self, *args):
        kubeconfig = Path(self.await_output(r"Kubeconfig: (.*)\n")[1])
        argv = [find_programs()["kubectl"], "--kubeconfig", kubeconfig, "--cache-dir", kubeconfig.with_name("cache")]
        return subprocess.check_output([*argv, *args], text=True)

    def items(self, kind):
        return json.loads(self.kubectl("get", kind, "-A", "-o", "json"))["items"]

    def status(self):
        return self.process.wait(timeout=400)


def _heed():
    """Tests that run in the background, or under nohup, inherit these as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def running_sandbox(folder, *args):
    """It leads its own process group, as in a shell, and its temporary files go into `folder`."""
    output = folder / "output.txt"
    argv = [sys.executable, "-m", "nodesmith", "sandbox", *map(str, args)]
    env = os.environ | {"TMPDIR": str(folder), "TTY_COMPATIBLE": "0"}
    with output.open("w") as stream:
        process = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=stream, stderr=stream, env=env, process_group=0, preexec_fn=_heed
        )
    try:
        yield Sandbox(process, output)
    finally:
        process.kill()
        process.wait()
        print(output.read_text())  # pytest shows it if the test fails
