"""One browser, and one gateway with traffic. A missing browser fails the tests, and never skips them."""

import os
import shutil
from collections.abc import Iterator
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import Browser, expect, sync_playwright

import rig as rigs
from console import Console
from rig import TOKENWEIR, Rig, World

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


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    chromium = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    if not chromium or not TOKENWEIR.is_file():
        pytest.fail(f"chromium or {TOKENWEIR} is missing: use tests/console/run", pytrace=False)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="session")
def world() -> Iterator[World]:
    with Rig() as rig:
        yield rigs.world(rig)


@pytest.fixture
def rig() -> Iterator[Rig]:
    with Rig() as rig:
        yield rig


@pytest.fixture
def console(browser: Browser) -> Iterator[Console]:
    """Its test also fails on a script's error, a breach of the policy, or a request elsewhere."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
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


@pytest.fixture(scope="session", autouse=True)
def no_measurements() -> Iterator[None]:
    """Most tests count what an engine gets. Those about measuring say `measure = true`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENWEIR_MEASURE", "false")
        yield
