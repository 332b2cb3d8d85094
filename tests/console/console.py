"""The console as a person reads it."""

from dataclasses import dataclass
from itertools import pairwise

from playwright.sync_api import Locator, Page, expect

from gateway import Gateway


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


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole:.1f}".removesuffix(".0") + "%"
