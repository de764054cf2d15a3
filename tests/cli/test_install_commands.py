"""nodesmith is on no index, where its name could be somebody else's, so every install command gives a path or a URL."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BY_NAME = re.compile(
    r"(?:\b(?:pip3?|pipx|uv|uv tool|poetry) (?:install|add|run)|\buvx)(?: +-[\w-]+)* +['\"]?nodesmith"
    r"(?![\w\[\],]* ?@|[/\w])"
)


@pytest.mark.parametrize(
    ("command", "by_name"),
    [
        ("pip install 'nodesmith[aws]'", True),
        ("python -m pip install -U nodesmith==0.1.0", True),
        ("uvx nodesmith plan", True),
        ("pip install '.[aws]'", False),
        ("pip install nodesmith/", False),
        ("pip install 'nodesmith[aws] @ git+file:///src/nodesmith'", False),
    ],
)
def test_a_name_is_told_from_a_path(command, by_name):
    assert bool(BY_NAME.search(command)) == by_name


def test_no_page_or_message_installs_it_by_name():
    files = [*ROOT.glob("*.md"), ROOT / "Dockerfile", ROOT / "Makefile", *ROOT.glob("src/**/*.py")]
    files += [path for folder in ("docs", "examples", "charts") for path in (ROOT / folder).rglob("*")]
    texts = {path: path.read_text(errors="replace") for path in files if path.is_file()}
    assert [path for path, text in texts.items() if BY_NAME.search(text)] == []
