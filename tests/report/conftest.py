import os
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from hierloss._report.pages import write_report
from hierloss._tables.output import Output

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a run's report, or a page's file, and checks what must hold for every one."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def show(run):
        path = run if isinstance(run, os.PathLike) else tmp_path / "report.html"
        if path is not run:
            write_report(Output(path), run)
        events.clear()
        page.goto(path.as_uri())
        assert events == [path.as_uri()]
        assert page.locator("script, link, [href]").count() == 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
        assert not re.search(r"\b(nan|inf|None|tensor)\b", page.inner_text("body"))
        for media, width in [("print", 670), ("screen", 320), ("screen", 1200)]:
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield show
    page.close()


@pytest.fixture(autouse=True)
def _plots_are_drawn(monkeypatch, draw_plot):
    monkeypatch.setattr("hierloss._report.pages._data_url", draw_plot)
