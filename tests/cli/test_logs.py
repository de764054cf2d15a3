import json
import logging
import re
from pathlib import Path

import pytest

from nodesmith.cli.logs import json_logger


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_lines_have_karpenters_shape_on_every_output(tmp_path, capfd):
    with json_logger("info", f"stdout, {tmp_path}/log", "stderr") as log:
        log.debug("hidden")
        log.warning("100% two\nlines", NodeClaim={"name": "a"}, message="a field", path=Path("/x"))
    (line,) = lines((tmp_path / "log").read_text())
    assert lines(capfd.readouterr().out) == [line]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", line.pop("time"))
    fields = {"NodeClaim": {"name": "a"}, "message_": "a field", "path": "/x"}
    assert line == {"level": "WARN", "logger": "controller", "message": "100% two\nlines", **fields}


def test_tracebacks_libraries_and_broken_text_stay_json(capfd):
    with json_logger("error", "stdout", "stderr") as log:
        try:
            raise ValueError("boom")
        except ValueError:
            log.exception("ours")
            logging.getLogger("asyncio").exception("theirs")
        log.error("odd", name="\udc80")
    ours, theirs, odd = lines(capfd.readouterr().out)
    assert (ours["level"], theirs["logger"], odd["name"]) == ("ERROR", "asyncio", "?")
    assert all("ValueError: boom" in line["stacktrace"] for line in (ours, theirs))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this platform has no /dev/full")
def test_a_full_disk_is_reported_and_stops_nothing(capfd):
    with json_logger("info", "/dev/full,stdout", "stderr") as log:
        log.info("still here")
    out, err = capfd.readouterr()
    assert (lines(out)[0]["message"], lines(err)[0]["message"]) == ("still here", "could not log")
