import os
import shutil

import pytest

from tests.report.support import FLAGS, save
from tunekit.report import page


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        if os.environ.get("TUNEKIT_TEST_CHROMIUM") == "required":
            pytest.fail("there is no chromium on PATH")
        pytest.skip("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def write(tmp_path):
    """Report on studies, given as paths or documents, and return the page's path."""

    def write(*studies):
        paths = [
            save(tmp_path / f"{index}.json", study) if isinstance(study, dict) else study
            for index, study in enumerate(studies)
        ]
        page.write(paths, tmp_path / "report.html")
        return tmp_path / "report.html"

    return write


@pytest.fixture
def show(browser, write):
    """Open a report. The test fails if the page asks for anything or logs an error."""
    context, trouble = browser.new_context(offline=True), []
    context.set_default_timeout(120_000)

    def show(*studies, width=1280):
        url, tab = write(*studies).as_uri(), context.new_page()
        tab.set_viewport_size({"width": width, "height": 900})
        tab.on("request", lambda r: r.url == url or trouble.append(r.url))
        tab.on("console", lambda m: m.type in ("error", "warning") and trouble.append(m.text))
        tab.on("pageerror", trouble.append)
        tab.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        tab.goto(url)
        tab.wait_for_selector("[data-drawn]")
        return tab

    yield show
    context.close()
    assert trouble == []
