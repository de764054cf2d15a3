import pytest

from tests.support.processes.controller_process import Controller


@pytest.fixture
def start(tmp_path):
    started = []

    def start_one(*args):
        started.append(Controller(tmp_path / f"{len(started)}.log", *args))
        return started[-1]

    yield start_one
    for controller in started:
        controller.process.kill()
        controller.process.wait()
