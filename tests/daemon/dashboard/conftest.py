import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture
def page():
    """A Chromium page. Fails the test on an uncaught error, a CSP violation or a request to another host."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, violations = browser.new_context(viewport={"width": 1100, "height": 900}).new_page(), []
        page.on("pageerror", violations.append)
        page.on(
            "console", lambda message: "Content Security" in message.text and violations.append(message.text)
        )
        page.on(
            "request",
            lambda request: (
                request.url.startswith(("http://127.0.0.1:", "file:", "data:"))
                or violations.append(request.url)
            ),
        )
        yield page
        browser.close()
    assert violations == []
