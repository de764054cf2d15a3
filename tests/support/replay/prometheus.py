"""A real Prometheus on loopback, filled by promtool."""

import os
import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

from nodesmith.sandbox.programs import free_ports

AVAILABLE = bool((shutil.which("prometheus") and shutil.which("promtool")) or os.environ.get("CI"))


def series_name(metric, labels):
    return metric + "{" + ",".join(f'{name}="{value}"' for name, value in labels.items()) + "}"


def fill(folder, lines):
    """Adds blocks to the folder's database. Each line is `SERIES VALUE SECONDS`, in order of time within a series."""
    with (path := folder / "samples.txt").open("w") as file:
        file.writelines(lines)
        file.write("# EOF\n")
    command = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=54h", "--quiet"]
    subprocess.run([*command, path, folder / "data"], check=True, capture_output=True)
    path.unlink()


@contextmanager
def serving(folder, *flags):
    """Yields the URL of a Prometheus with the folder's database."""
    (folder / "config.yaml").write_text("{}\n")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = ["prometheus", f"--config.file={folder}/config.yaml", f"--storage.tsdb.path={folder}/data"]
    command += [f"--web.listen-address={address}", "--storage.tsdb.retention.time=100y", *flags]
    with (folder / "log.txt").open("w") as log, subprocess.Popen(command, stderr=log) as process:
        try:
            _await_ready(f"http://{address}", process, folder)
            yield f"http://{address}"
        finally:
            process.kill()


def _await_ready(url, process, folder):
    opener, deadline = urllib.request.build_opener(urllib.request.ProxyHandler({})), time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), opener.open(f"{url}/-/ready", timeout=5):
            return
        time.sleep(0.05)
    raise RuntimeError((folder / "log.txt").read_text())
