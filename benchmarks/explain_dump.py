"""CPU time and peak memory of `explain` on a kubectl dump, and of `--help`: `python benchmarks/explain_dump.py`.

The dump has 30 pods a node, of about 7 KB each when compact. At 5,000 nodes it takes 3 GB of the temporary folder.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

NODESMITH = ("-m", "nodesmith")
LOAD = "import sys; from nodesmith.cli.options import read_source; read_source(sys.argv[1:], None, None, None)"


def measure(*args: str | Path) -> tuple[float, float]:
    """CPU seconds and peak megabytes of a Python process."""
    process = subprocess.Popen([sys.executable, *args], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{process.args} exited with status {process.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def run(nodes: int, indented: bool) -> float:
    from tests.support.inputs import dumps

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "dump.json"
        with path.open("w") as out:
            dumps.write_list(dumps.cluster(nodes), out, indented=indented)
        loading, whole = measure("-c", LOAD, path), measure(*NODESMITH, "explain", "-f", path)
        size = f"{nodes:5}  {nodes * dumps.PODS_PER_NODE:7}  {path.stat().st_size / 1e6:7.0f}"
    print(f"{size}  {loading[0]:9.1f}  {loading[1]:10.0f}  {whole[0]:9.1f}  {whole[1]:10.0f}", flush=True)
    return whole[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000, help="the full size; a tenth of it is run too")
    parser.add_argument("--compact", action="store_true", help="without kubectl's indentation")
    options = parser.parse_args()
    print(f"--help: {min(measure(*NODESMITH, '--help')[0] for _ in range(5)):.2f} CPU seconds, the best of 5")
    print("nodes     pods  file MB  loading s  loading MB  explain s  explain MB")
    tenth, full = (run(nodes, not options.compact) for nodes in (options.nodes // 10, options.nodes))
    print(f"ten times the size takes {full / tenth:.1f} times as long")


if __name__ == "__main__":
    main()
