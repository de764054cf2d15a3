"""`nodesmith run --provider kwok` as a process."""

import http.client
import json
import signal
import subprocess
import sys
import time


def eventually(check):
    deadline = time.monotonic() + 90
    while not (result := check()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


class Controller:
    def __init__(self, log, kubeconfig, *flags):
        self._log = log
        command = [sys.executable, "-m", "nodesmith", "run", "--provider=kwok", f"--kubeconfig={kubeconfig}", *flags]
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, "--metrics-port=0", "--health-probe-port=0"], stdout=output, stderr=output
            )

    def lines(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    def logs(self, message):
        return eventually(lambda: next((line for line in self.lines() if message in line["message"]), None))

    def get(self, path):
        port = self.logs("starting")["metricsPort" if path == "/metrics" else "healthProbePort"]
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        connection.request("GET", path)
        with connection.getresponse() as response:
            reply = response.status, response.read().decode()
        connection.close()
        return reply

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.process.wait(60), self.lines()[-1]["message"]


def acting_as(account, control_plane, directory):
    config = json.loads(control_plane.kubeconfig.read_text())
    config["users"][0]["user"]["as"] = f"system:serviceaccount:kube-system:{account}"
    (directory / account).write_text(json.dumps(config))
    return directory / account
