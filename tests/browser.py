"""Opens pages in a real browser."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

from playwright.sync_api import Page, sync_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@dataclass
class Visit:
    page: Page
    errors: list = field(default_factory=list)
    """Console errors and warnings, uncaught exceptions and dialogs."""
    requests: list = field(default_factory=list)
    """Every address that the page asked for, besides its own. None of them is fetched."""


@contextmanager
def chromium():
    """Yields `visit(path, theme="light", width=1280)`, which opens a file and returns a Visit."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "chromium is not on PATH: install it, for example with `apt-get install chromium`"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield lambda path, theme="light", width=1280: _visit(browser, path.resolve().as_uri(), theme, width)
        browser.close()


def _visit(browser, address, theme, width):
    page = browser.new_page(color_scheme=theme, viewport={"width": width, "height": 900})
    visit = Visit(page)

    def on_request(route):
        if route.request.url == address:
            route.continue_()
        else:
            visit.requests.append(route.request.url)
            route.abort()

    def on_dialog(dialog):
        visit.errors.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    page.route("**/*", on_request)
    page.on("console", lambda message: message.type in ("error", "warning") and visit.errors.append(message.text))
    page.on("pageerror", lambda error: visit.errors.append(str(error)))
    page.on("dialog", on_dialog)
    page.goto(address)
    return visit
