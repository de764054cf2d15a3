"""The pages, in a real browser."""

from itertools import count

import pytest
from msgspec.structs import replace
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from nodesmith.analysis.plan.result import Cost, NodeCounts
from nodesmith.report.html.figures import step_chart
from nodesmith.report.html.pages import comparison_page, plan_page, simulation_page
from nodesmith.sim.outcome import TimelineEntry, Violation, WaitingObject, WorkloadHarm
from tests.support import manifests as m
from tests.support.report.pages import chromium, made_up_plan
from tests.support.report.runs import RECORD, made_up_run, made_up_sweep
from tests.support.sim.simulating import run, scenario

MARKUP = "\"'></template></script><img src=x onerror=alert(1)><blink>{{ 7*7 }}&amp;é"
NODE_ROWS = "#every-node tbody tr"


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture(scope="module")
def show(browser, tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("pages"), count()

    def load(page, width=1200, scheme="light"):
        (path := folder / f"{next(numbers)}.html").write_text(page, encoding="ascii")
        screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        wishes = [{"name": "prefers-color-scheme", "value": scheme}]
        browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": wishes})
        browser.get(path.as_uri())
        assert browser.get_log("browser") == []  # a script's error or a blocked request would be here
        return browser

    return load


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    held = m.deployment("held", 1, annotations={"karpenter.sh/do-not-disrupt": "true"})
    layout = {"nodePool": "default", "instanceType": "s8", "zone": "za"}
    nodes = [layout | {"count": 2, "pods": {"deployment/web": 1}}, layout | {"pods": {"deployment/held": 1}}]
    manifests = m.pool(), held, m.deployment("web", 2, "2"), m.deployment("huge", 2, "99"), scenario(nodes=nodes)
    return run(tmp_path_factory.mktemp("run"), *manifests, span="10m")


def texts(browser, selector):
    return browser.execute_script("return [...document.querySelectorAll(arguments[0])].map(e => e.innerText)", selector)


def press(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def test_a_simulation_shows_its_bill_nodes_moves_and_blockers(show, outcome):
    page = show(simulation_page(outcome))
    assert texts(page, "h1") == ["The bill fell from $788 to $263 a month"]
    assert texts(page, ".chart figcaption")[1] == "Nodes 3 at the start, 3 at most, 1 at the end"
    assert [len(texts(page, f".bars .{fate}")) for fate in ("kept", "removed", "launched")] == [2, 2, 0]
    assert [text.split("%")[0] for text in texts(page, f"{NODE_ROWS}.kept :is(.before, .after)")] == ["1", "52"]
    assert "karpenter.sh/do-not-disrupt" in texts(page, "#blockers td")[0]
    assert any("underutilized: remove" in text for text in texts(page, "#moves td"))
    assert texts(page, "#waiting h2") == ["2 still waiting at the end"]
    assert page.execute_script("return performance.getEntriesByType('resource')") == []


def test_a_simulation_leads_with_its_failed_jobs_and_stands_beside_the_record(show):
    page = show(simulation_page(replace(made_up_run("", 100, 9, failed=19).outcome, recorded=RECORD)))
    assert texts(page, "h1")[0].startswith("19 Jobs failed, and the bill")
    assert [text.split()[0] for text in texts(page, "#workloads tbody th")] == [
        "cronjob/shop/report",
        "deployment/shop/web",
    ]
    assert texts(page, "#workloads td.bad") == ["19 of 24"]
    assert texts(page, "#side-by-side [data-label=Change]") == ["-", "-20.0%, but Jobs failed"]
    assert texts(page, "#lifetimes tbody td")[:5] == ["0", "1", "0", "0", "0"]


def test_a_comparison_puts_each_run_where_the_axes_say(show):
    page = show(comparison_page(made_up_sweep()))
    assert texts(page, "h1") == ['Of the runs that do the most work, "as given" costs least']
    assert texts(page, "[data-label=Bill]") == ["$125.00", "$100.00", "$92.00", "$107.00", "$119.00", "failed"]
    assert texts(page, ".curve .undone") == ["B"]
    assert texts(page, "#workloads tbody tr:first-child td") == ["none", "4 failed Jobs", "none", "none"]
    centres = page.execute_script(
        "return Object.fromEntries([...document.querySelectorAll('.curve :is(.mark, .tick, .level > span)')].map(e => {"
        " const box = e.getBoundingClientRect();"
        " return [e.innerText, [box.x + box.width / 2, box.y + box.height / 2]] }))"
    )
    assert (centres["B"][0], centres["D"][0]) == pytest.approx((centres["100"][0], centres["0"][0]), abs=2)
    assert centres["A"][1] == pytest.approx(centres["$100"][1], abs=2)
    assert centres["$120"][1] < centres["D"][1] < centres["C"][1] < centres["A"][1] < centres["B"][1]


def test_a_workload_is_found_by_its_whole_name(show):
    outcome = made_up_run("", 100, 9).outcome
    many = [WorkloadHarm(f"deployment/shop/web-{number}", moves=1) for number in range(30)]
    page = show(simulation_page(replace(outcome, harm=replace(outcome.harm, workloads=many))))
    page.find_element(By.CSS_SELECTOR, "#workloads input").send_keys("shop/web-29")
    assert texts(page, "#workloads tbody th") == ["deployment/shop/web-29"]


def test_markup_stays_text_in_a_comparison(show):
    page = show(comparison_page(made_up_sweep(MARKUP)))
    assert texts(page, "img, blink, [onerror]") == []
    for part in ("h1", "#side-by-side", "#curve", "#workloads", "#over-time", "#lifetimes", "#assumptions"):
        assert MARKUP in texts(page, part)[0]


def test_bars_are_as_wide_as_their_prices(show):
    plan = made_up_plan(12)
    before, after = show(plan_page(plan)).execute_script(
        "return [...document.querySelectorAll('.bars')].map(bars =>"
        " [...bars.children].map(bar => (bar.getBoundingClientRect().width - 1) / bars.clientWidth))"
    )
    shares = sorted(node.price / plan.cost.before for node in plan.nodes if node.before)
    assert sorted(before) == pytest.approx(shares, abs=0.002)
    assert sum(after) == pytest.approx(plan.cost.settled / plan.cost.before, abs=0.005)


def test_five_thousand_nodes_by_keyboard(show):
    plan = made_up_plan(5000)
    html = plan_page(plan)
    page = show(html)
    assert len(html) < 5_000_000
    assert page.execute_script("return document.querySelectorAll('*').length") < 2000
    press(page, *[Keys.TAB] * 5, Keys.ENTER, Keys.TAB, "IP-10-0-19-249.")
    assert [text.split()[0] for text in texts(page, NODE_ROWS)] == ["ip-10-0-19-249.ec2.internal"]
    press(page, "?")
    assert texts(page, "#every-node [role=status]") == ["Nothing matches."]
    press(page, *[Keys.BACKSPACE] * 16, Keys.TAB, "R", Keys.TAB, Keys.DOWN)
    assert texts(page, "#every-node [role=status]") == ["20 of 1,667"]
    press(page, Keys.TAB, Keys.ENTER)
    assert texts(page, f"{NODE_ROWS} em") == ["removed"] * 120
    fills = [int(text.split("%")[0]) for text in texts(page, f"{NODE_ROWS} .before")]
    assert fills == sorted(fills)
    assert page.switch_to.active_element == page.find_elements(By.CSS_SELECTOR, NODE_ROWS)[20]


def test_markup_stays_text(show, outcome):
    marked = replace(
        outcome,
        prices=MARKUP,
        warnings=[MARKUP],
        waiting=[WaitingObject(MARKUP, MARKUP)],
        violations=[Violation(MARKUP, MARKUP, outcome.start)],
        nodes=[replace(node, name=MARKUP, zone=MARKUP) for node in outcome.nodes],
        timeline=[TimelineEntry(1, "step", 0, MARKUP)],
    )
    for html in (plan_page(made_up_plan(30, MARKUP)), simulation_page(marked)):
        page = show(html)
        page.execute_script("document.querySelectorAll('button:not([hidden])').forEach(button => button.click())")
        assert texts(page, "img, blink, [onerror]") == []
        assert len(texts(page, "script")) == 1
        for section in ("waiting", "moves", "every-node", "assumptions"):
            assert MARKUP in texts(page, f"#{section}")[0]
        assert MARKUP in page.execute_script(
            "return [...document.querySelectorAll('[title]')].map(e => e.title).join()"
        )


def test_a_phone_needs_no_sideways_scrolling(show, outcome):
    for html in (
        plan_page(made_up_plan(300, "x" * 200)),
        simulation_page(outcome),
        comparison_page(made_up_sweep("x" * 200)),
    ):
        root = "document.documentElement"
        assert show(html, width=360).execute_script(f"return {root}.scrollWidth - {root}.clientWidth") == 0


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_enough_contrast(show, outcome, scheme):
    def luminance(colour):
        channels = [int(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(",")]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    inks, papers = show(simulation_page(outcome), scheme=scheme).execute_script(
        "const all = (q, part) => [...new Set([...document.querySelectorAll(q)].map(e => getComputedStyle(e)[part]))];"
        "return [all('body :not(option)', 'color'), all('body, section', 'backgroundColor')]"
    )
    assert all((luminance(paper) < 0.5) == (scheme == "dark") for paper in papers)
    for ink in inks:
        for paper in papers:
            darker, lighter = sorted(map(luminance, (ink, paper)))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (ink, paper)


def test_an_empty_cluster(show):
    nothing = dict.fromkeys(("launches", "moves", "unschedulable", "blockers", "nodes"), ())
    plan = replace(made_up_plan(1), cost=Cost(0, 0, 0, 0), node_count=NodeCounts(0, 0, 0), **nothing)
    assert texts(show(plan_page(plan)), "h1") == ["This cluster's bill would stay at $0 a month"]


def test_a_chart_keeps_a_brief_peak_among_many_changes():
    chart = step_chart([(second, 40 if second == 50_001 else second % 2) for second in range(86_400)], 86_400)
    assert "V0.0" in chart.line
    assert len(chart.line) < 25_000
    assert [value for value, _ in chart.levels] == [0, 10, 20, 30, 40]
    assert [label for label, _ in chart.times] == ["0", "6h", "12h", "18h", "24h"]
