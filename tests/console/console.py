"""The console as a person reads it."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from gateway import Gateway

# Chromium must reach nothing but the servers of these tests.
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
expect.set_options(timeout=30_000)


@dataclass(frozen=True)
class Console:
    page: Page
    # What went wrong in the page so far.
    faults: list[str]

    def open(self, gateway: Gateway, view: str = "") -> Locator:
        self.page.goto(f"{gateway.admin}/#{view}")
        return self.page.get_by_role("main")

    def tile(self, label: str) -> Locator:
        return self.page.locator(".tile", has=self.page.get_by_text(label, exact=True)).locator("strong")

    def plot(self, title: str) -> Locator:
        return self.page.get_by_role("img", name=f"Plot: {title}")

    def rows(self, name: str) -> list[list[str]]:
        """A table's cells. A row that continues another gets its first cell."""
        table = self.page.get_by_role("table", name=name, exact=True).first
        expect(table).to_be_visible()
        rows = table.evaluate("t => [...t.tBodies[0].rows].map(r => [...r.cells].map(c => c.textContent))")
        for above, row in pairwise(rows):
            row[0] = row[0] or above[0]
        return rows

    def press(self, button: str) -> None:
        self.page.get_by_role("button", name=button, exact=True).click()

    def select(self, label: str) -> Locator:
        return self.page.get_by_role("combobox", name=label, exact=True)

    def find(self, request_id: str) -> None:
        self.page.get_by_label("Request id").fill(request_id)
        self.press("Find")

    def explain(self, body: str, headers: str = "") -> None:
        expect(self.select("Path")).not_to_have_value("")
        self.page.get_by_label("Body").fill(body)
        self.page.get_by_label("Headers, one a line").fill(headers)
        self.press("Explain")


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    """A missing browser fails the tests, and never skips them."""
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if not program:
        pytest.fail("chromium is missing: run tests/console/install.sh", pytrace=False)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@contextlib.contextmanager
def console_in(browser: Browser, zone: str = "UTC") -> Iterator[Console]:
    """Its test also fails on a script's error, a breach of the policy, or a request elsewhere."""
    with browser.new_context(viewport={"width": 1280, "height": 800}, timezone_id=zone) as context:
        # So that the shared traffic stays in the window, however slow the machine.
        context.add_init_script("if (location.host) localStorage['tokenweir.window'] ??= 3600")
        page, faults, hosts = context.new_page(), [], set()
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda said: said.type == "error" and faults.append(said.text))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).netloc))
        yield Console(page, faults)
        assert [fault for fault in faults if not fault.startswith("Failed to load resource")] == []
        assert hosts == {urlsplit(page.url).netloc}
        assert page.locator("main img, main script").count() == 0


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}".removesuffix(".0") + "%"
