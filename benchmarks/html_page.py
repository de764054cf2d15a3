"""What a plan of 5,000 nodes and 150,000 pods costs as a page. Needs chromium and chromedriver on PATH."""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from nodesmith.report.html.pages import plan_page
from tests.support.report.pages import chromium, made_up_plan

FILTER = """
const box = document.querySelector("#every-node input");
box.value = arguments[0];
box.dispatchEvent(new Event("input", {bubbles: true}));
return document.body.offsetHeight;
"""


def browser_seconds(browser):
    metrics = browser.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
    return next(metric["value"] for metric in metrics if metric["name"] == "ThreadTime")


def main():
    plan, started = made_up_plan(5000), time.process_time()
    page = plan_page(plan)
    print(f"{len(page) / 1e6:.1f} MB, written in {time.process_time() - started:.1f} CPU seconds")
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        (path := Path(folder) / "plan.html").write_text(page)
        browser.execute_cdp_cmd("Performance.enable", {})
        browser.get(path.as_uri())
        spent = browser_seconds(browser)
        print(f"loaded in {spent:.2f} CPU seconds of the browser's main thread")
        for words in ("pool-1", "pool-1 m7i.8x"):
            browser.execute_script(FILTER, words)
            before, spent = spent, browser_seconds(browser)
            print(f"filtered by {words!r} in {spent - before:.2f}")


if __name__ == "__main__":
    main()
