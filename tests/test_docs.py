"""The manual's links lead somewhere, and its reference lists the reason codes and settings."""

import re
from dataclasses import fields
from pathlib import Path

import pytest

from nodesmith.api.pool_settings import PoolSettings
from nodesmith.api.reasons import CODES

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
AWS_DRIFTS = ("NodeClass", "AMI", "SecurityGroup", "Subnet", "CapacityReservation", "PlacementGroup")


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor of each relative link."""
    found = re.findall(r"\]\((?!https?://)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    broken = [(to, anchor) for to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = ROOT / "README.md"
    assert {page.resolve() for page in PAGES if page != readme} - {to for to, _ in links(readme)} == set()


def test_the_reference_lists_every_reason_code_and_no_other():
    first_cells = re.findall(r"^\| (`.+?) \|", prose(ROOT / "docs/reference/reason-codes.md"), re.MULTILINE)
    listed = set(re.findall(r"`(\w+)`", " ".join(first_cells)))
    of_karpenter = {"Empty", "Drifted", "Underutilized"}
    of_aws = {f"{part}Drift" for part in AWS_DRIFTS}
    assert listed == set(CODES) | of_karpenter | of_aws


def test_the_reference_lists_every_setting_and_no_other():
    listed = re.findall(r"^\| `([a-z-]+)` \|", prose(ROOT / "docs/reference/settings.md"), re.MULTILINE)
    assert {name.replace("-", "_") for name in listed} == {field.name for field in fields(PoolSettings)} - {"problems"}
